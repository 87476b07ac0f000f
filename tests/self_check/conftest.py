"""Inspect AI has an environment of its own. `scripts/test-inspect` runs these there, without this file."""

collect_ignore_glob = ["*"]
