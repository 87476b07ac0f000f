"""Inspect AI and Harbor have an environment of their own, in which scripts/test-evals runs these tests."""

import os

collect_ignore_glob = [] if os.environ.get("SANDLOT_TEST_EVALS") else ["*"]
