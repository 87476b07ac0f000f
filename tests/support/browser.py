"""Headless Chromium, for tests of what a real browser does."""

import contextlib

from support.programs import require


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = require("chromium")
    # Only loopback can be looked up, so that neither a page nor the browser itself calls out.
    rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE *.localhost, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[rules, "--no-proxy-server"])
