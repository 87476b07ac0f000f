"""Folders of the checkout."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests"
STORED = TESTS / "contracts" / "stored"
