import shutil

import pytest

FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-quic"),
    "--enable-unsafe-swiftshader",  # Model Explorer draws with WebGL.
]


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
