"""The start of an id, in place of the whole."""

import pytest

from sandlot import InvalidArgument, NotFound, Sandbox
from sandlot.cli.names import match

KNOWN = [("docker-abc123000000", None), ("my-vm-abd456000000", "web"), ("docker-fff000000000", "abc1")]


@pytest.mark.parametrize(
    ("given", "index"), [("abc", 0), ("docker-a", 0), ("abd4", 1), ("my-vm-ab", 1), ("web", 1), ("abc1", 2)]
)
def test_a_prefix_finds_its_box_and_an_exact_name_wins(given, index):
    assert match(given, KNOWN) == KNOWN[index][0]


@pytest.mark.parametrize("given", ["", "d", "docker", "docker-", "we", "123", "my-vm-abc", "abc1230000000"])
def test_other_words_find_nothing(given):
    assert match(given, KNOWN) is None


def test_an_ambiguous_prefix_lists_the_candidates():
    with pytest.raises(InvalidArgument, match=r"docker-abc123000000, my-vm-abd456000000 \(web\)"):
        match("ab", KNOWN)


@pytest.mark.parametrize(("given", "destructive"), [("ff", False), ("fff", True), ("docker-f", True)])
def test_a_short_word_may_be_the_name_of_a_box_that_has_ended(given, destructive):
    with pytest.raises(NotFound, match="If you mean docker-fff000000000"):
        match(given, KNOWN, destructive=destructive)


def test_commands_take_a_prefix_and_programs_do_not(cli):
    box_id = cli("create", "--ttl", "10m")[1].strip()
    prefix = box_id[-12:-8]
    assert cli("exec", prefix, "echo", "hi") == (0, "hi\n", "")
    for call in (Sandbox.attach, Sandbox.remove):
        with pytest.raises(NotFound):
            call(prefix)
    assert (cli("rm", "-f", prefix[:3])[0], len(Sandbox.list())) == (1, 1)
    assert (cli("rm", prefix)[0], Sandbox.list()) == (0, [])


def test_a_name_does_not_become_a_prefix_during_rm(cli):
    other = cli("create", "--ttl", "10m")[1].strip()
    named = cli("create", "--ttl", "10m", "--name", other[-12:-8])[1].strip()
    assert cli("rm", named, other[-12:-8])[0] == 1
    assert [each.id for each in Sandbox.list()] == [other]


def test_a_snapshots_name_wins_over_a_prefix(cli):
    with Sandbox.create() as box:
        box.files.write("a", "then")
        box.snapshot(name=box.id[-12:-8])
        box.files.remove("a")
        assert cli("pull", box.id[-12:-8], "a")[0] == 0
