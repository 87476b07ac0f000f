"""`max_output=None`."""

import hashlib

import pytest

from sandlot import Sandbox, TooLarge
from sandlot.keeper import job

NOISE = "head -c 5M /dev/urandom | tee data; sha256sum data >&2"


@pytest.mark.parametrize("attached", [False, True])
def test_all_of_it_is_kept(box, attached):
    with Sandbox.attach(box.id) if attached else box as handle:
        for result in (handle.run(NOISE, max_output=None), handle.spawn(NOISE, max_output=None).wait()):
            assert (len(result.stdout_bytes), result.truncated) == (5 << 20, False)
            assert result.stderr.split()[0] == hashlib.sha256(result.stdout_bytes).hexdigest()


@pytest.mark.parametrize("on_output", [None, lambda chunk: None])
def test_endless_output_is_stopped(box, monkeypatch, on_output):
    monkeypatch.setattr(job, "_MAX_WHOLE_OUTPUT", 1 << 20)
    assert len(box.run("head -c 1M /dev/zero", max_output=None).stdout) == 1 << 20
    with pytest.raises(TooLarge, match="over 1 MiB to stderr, and was stopped"):
        box.run("yes >&2", max_output=None, on_output=on_output)
    assert box.run("pgrep -x yes").exit_code == 1
