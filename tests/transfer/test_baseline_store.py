"""Baselines on disk: they don't grow for ever, and nobody loses content when it moves."""

import pytest

from sandlot import Sandbox, Unsupported
from support import trees


@pytest.fixture
def project(tmp_path):
    return trees.write(tmp_path / "project", {"steady": "same\n"})


@pytest.fixture
def handles(own_state, sandlot_create, monkeypatch):
    """Two on one box, each with its own view of the files, as two processes would have."""
    monkeypatch.setattr("sandlot.transfer.baselines.store._SLACK", 0)
    box = sandlot_create()
    with Sandbox.attach(box.id) as other:
        yield box, other


def push_version(box, project, number):
    (project / "busy").write_text(f"version {number}\n" * 100 + "\n" * number)
    assert "busy" in box.push(project).copied


def contents(own_state):
    return list(own_state.glob("baselines/*/content*"))


def test_old_versions_are_dropped_whoever_pushes(own_state, handles, project):
    for number in range(7):
        push_version(handles[number % 2], project, number)
        (content,) = contents(own_state)
        assert content.stat().st_size < 2100
    handles[0].run("echo new | tee steady > busy")
    for handle in handles:
        patch = handle.diff().patch
        assert b"-same\n" in patch and patch.count(b"-version 6\n") == 100


def test_a_diff_a_fork_and_a_snapshot_outlast_a_move(own_state, handles, project):
    box, other = handles
    push_version(box, project, 0)
    box.run("echo new > steady")
    changes, snapshot, first = box.diff(), box.snapshot(), contents(own_state)
    with box.fork(1) as (fork,):
        for number in 1, 2:
            push_version(other, project, number)
        assert contents(own_state) != first
        assert b"-same\n+new\n" in changes.patch and fork.diff().patch == changes.patch
    assert (changes.apply().copied, bool(other.diff())) == (["steady"], False)
    box.rollback(snapshot)
    box.run("rm busy")
    assert other.diff().patch.count(b"-version 0\n") == 100


def test_lost_content_is_told_and_the_advice_works(own_state, handles, project):
    box, other = handles
    push_version(box, project, 0)
    (content,) = contents(own_state)
    content.unlink()
    with pytest.raises(Unsupported, match=r"index\.jsonl is damaged"):
        other.diff()
    content.with_name("index.jsonl").unlink()
    box.run("rm *")
    push_version(box, project, 1)
    box.run("rm busy")
    assert other.diff().patch.count(b"-version 1\n") == 100
