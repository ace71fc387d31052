# A gate for GitHub Actions. Put it into .github/workflows/, beside your export.py and inputs.pt.
#
# The baseline is a report in the repository. To make the first, or to accept a change, run the
# Diagnose step's command and commit its report.json as baseline.json. A failed job keeps its own
# report.json as an artifact, which will do too.
name: Model gate

on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install -r requirements.txt # With executorch and ettap in it.
      - name: Diagnose
        # 1 and 3 are verdicts, which the gate holds against the baseline's. 2 is an error.
        run: ettap diagnose --inputs inputs.pt --json report.json -- python export.py || [ $? = 1 -o $? = 3 ]
      - name: Gate
        run: ettap diff baseline.json report.json --markdown diff.md
      - name: Summary
        if: ${{ !cancelled() && hashFiles('diff.md') != '' }}
        run: cat diff.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: report
          path: report.json
