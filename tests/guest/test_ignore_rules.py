"""The matcher of ignore rules, on its own."""

import itertools

import pytest

from sandlot.guest.sync_ignore import Patterns, Rules

KINDS = [b"caches", b"excludesFile", b"info/exclude", b".gitignore", b".sandlotignore"]


@pytest.mark.parametrize(("lower", "higher"), list(itertools.combinations(KINDS, 2)))
def test_a_kind_outranks_those_below_it_in_any_order_and_at_any_depth(lower, higher):
    sources = [(lower, b"d/", b"", [b"a", b"!b"]), (higher, b"", b"", [b"!a", b"b"])]
    for rules in (Rules(sources), Rules(reversed(sources))):
        assert (rules.decide(b"d/", b"a", None), rules.decide(b"d/", b"b", None)) == (None, False)


def test_ignorecase_holds_from_its_folder_down_and_is_among_the_sources():
    rules = Rules()
    rules.add(b"ignorecase", b"", b"", [b"true"])
    rules.add(b"ignorecase", b"strict/", b"", [b"false"])
    for folder in (b"loose/", b"strict/"):
        rules.add(b".gitignore", folder, b"", [b"private/"])
    for each in (rules, Rules(rules.sources)):
        assert each.decide(b"loose/", b"Private/", None) is False
        assert each.decide(b"strict/", b"Private/", None) is None


def test_no_path_makes_a_double_star_take_for_ever():
    patterns = Patterns([b"**/a/" * 30 + b"**/b"])
    assert patterns.verdict(b"a/" * 120 + b"c", b"c") is None
    assert patterns.verdict(b"a/" * 120 + b"b", b"b") is True
