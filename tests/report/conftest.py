import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    """It does not outlive a module, since Playwright's event loop would stop later tests from running their own."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
