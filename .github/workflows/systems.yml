name: Other systems

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  core:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-15, windows-2025, ubuntu-24.04-arm]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: python -m pip install ".[test]"
      - name: Core tests
        run: python -m pytest -q -n 2 -m core
      - name: Core ML, on Apple's runtime
        if: runner.os == 'macOS'
        run: |
          python -m pip install ".[coreml]"
          python -m ettap check-backend coreml --no-simulate
          python -m pytest -q -m backends tests/backends/test_apple_runtime.py
