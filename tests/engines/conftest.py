"""These tests need a real engine, so they run only in the cell in which scripts/test-engines started it."""

import pytest

from support.engine_marks import STARTED

collect_ignore_glob = [] if STARTED else ["*"]


def pytest_collect_file():
    # A file that is named on the command line is collected whatever is ignored.
    if not STARTED:
        raise pytest.UsageError("Run these through scripts/test-engines, which starts the engines.")
