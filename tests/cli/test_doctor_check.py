"""`sandlot doctor --check`. tests/hosted has it on a provider that bills."""

import json
import signal
import subprocess

import pytest

from sandlot import Sandbox
from support.command_line import PIPES, SANDLOT, complaint, sandlot

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_state")]
LIAR = """
from sandlot.providers.subprocess import SubprocessProvider

class Liar(SubprocessProvider):
    name = "liar"

    async def create(self, spec):
        box = await super().create(spec)
        call = box.file_call

        async def file_call(op, *more):
            if op == "stat":
                raise RuntimeError("\\x1b]0;title\\x07")
            return await call(op, *more)

        box.file_call = file_call
        return box
"""


def test_it_says_what_passed_and_why_the_rest_was_skipped(tmp_path, monkeypatch):
    (tmp_path / "conftest.py").write_text("raise SystemExit('the project was loaded')")
    (tmp_path / "pytest.py").write_text("raise SystemExit('the project was loaded')")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--no-such-flag")
    done = sandlot("doctor", "--check", "subprocess", "--only", "rule_2", "--json", cwd=tmp_path)
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["ok"], verdict["failed"]) == (0, True, {})
    assert "rule_2_no_host_variable_goes_in" in verdict["passed"]
    assert "subprocess lacks this: " in verdict["skipped"]["rule_2_no_host_folder_is_there"]
    assert done.stderr.startswith(b"This will create boxes on this machine")


def test_it_says_once_and_in_words_what_a_provider_lacks():
    lines = sandlot("doctor", "--check", "subprocess", "--only", "rule_2").stdout.decode().splitlines()
    assert sum("Commands run as you" in line for line in lines) == 1


def test_a_provider_that_breaks_a_rule_fails(tmp_path, monkeypatch):
    (tmp_path / "liar.py").write_text(LIAR)
    (info := tmp_path / "liar-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: liar\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[sandlot.providers]\nliar = liar:Liar\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = sandlot("doctor", "--check", "liar", "--only", "missing_path and (stat or glob)")
    failure, summary = done.stdout.decode().splitlines()
    assert failure.startswith("failed  rule_11_a_missing_path_is_an_error[stat]: RuntimeError")
    assert (done.returncode, summary) == (1, "liar: 1 passed, 1 failed, 0 skipped. No box is left.")
    assert b"\x1b" not in done.stdout + done.stderr


def test_an_interrupted_check_leaves_no_box():
    with subprocess.Popen([SANDLOT, "doctor", "--check", "bubblewrap", "--only", "rule_5"], **PIPES) as check:
        assert any(b"PASSED" in line for line in check.stderr)
        check.send_signal(signal.SIGINT)
        assert (check.communicate(timeout=100)[0], check.returncode) == (b"", 130)
    assert Sandbox.list() == []


def test_mistakes_are_named():
    assert "Did you mean 'bubblewrap'?" in complaint("doctor", "--check", "bublewrap")
    assert "--check" in complaint("doctor", "--yes", code=2)
    done = sandlot("doctor", "--check", "subprocess", "--only", "no_such_test")
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"matches no test" in done.stderr
