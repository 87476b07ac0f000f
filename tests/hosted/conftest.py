"""These tests run real SDKs, which know their real services. So they only run where there is no way out."""

import pytest

from hosted.control import is_offline

collect_ignore_glob = [] if is_offline() else ["*"]


def pytest_runtest_setup(item):
    # A file that is named on the command line is collected whatever is ignored.
    if not is_offline():
        pytest.fail("Run these through scripts/test-hosted, which takes the network away.", pytrace=False)
