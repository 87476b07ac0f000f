"""`sandlot doctor --check`: the conformance suite, on the user's own machine or account."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from ..api.sandbox import Sandbox
from ..base.errors import InvalidArgument, SandlotError, Unavailable
from ..providers import discovery
from .output import note, say, say_json

LABEL = "doctor-check"
_PATIENCE = 120
_INTERRUPTED, _NONE_CHOSEN = 2, 5
_SUITE = """\
from sandlot_testing import ProviderConformance


class TestContract(ProviderConformance):
    provider = {provider!r}
    create_args = {{"labels": {labels!r}}}
"""


@dataclass
class Verdict:
    provider: str
    ok: bool = False
    passed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """Each test's name, and why."""


def check_provider(name: str, *, only: str | None, yes: bool, as_json: bool) -> bool:
    provider = discovery.choose(name)[0].name
    if not find_spec("pytest"):
        raise Unavailable("--check needs pytest. In your sandlot clone: pip install '.[testing]'")
    labels = {LABEL: secrets.token_hex(6)}
    _announce(provider, labels, yes=yes)
    try:
        # So that a missing key is one line, and not a failure of every test.
        Sandbox.create(provider, labels=labels).close()
        verdict = _run(provider, labels, only)
    finally:
        _clean_up(provider, labels)
    if as_json:
        say_json(asdict(verdict))
    else:
        for title, tests in (("skipped", verdict.skipped), ("failed", verdict.failed)):
            for test, why in tests.items():
                say(f"{title:<8}{test}: {why}")
        counts = f"{len(verdict.passed)} passed, {len(verdict.failed)} failed, {len(verdict.skipped)} skipped"
        say(f"{provider}: {counts}. No box is left.")
    return verdict.ok


def _announce(provider: str, labels: dict[str, str], *, yes: bool) -> None:
    hosted = discovery.load(provider).billed
    where = f"in your {provider} account, which bills you for them" if hosted else "on this machine"
    note(
        f"This will create boxes {where}: up to three at a time, and about 50 for the whole suite. "
        f"They are labelled {LABEL}={labels[LABEL]}, and are deleted at the end."
    )
    if yes or not hosted:
        return
    if not os.isatty(0):
        raise InvalidArgument("Nothing was created. Pass --yes to agree to that.")
    note("Go on? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SandlotError("Nothing was created.")


def _run(provider: str, labels: dict[str, str], only: str | None) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="sandlot-check-") as scratch:
        folder = Path(scratch)
        (folder / "test_contract.py").write_text(_SUITE.format(provider=provider, labels=labels))
        # With these, none of the user's own settings and plug-ins take part.
        (folder / "pytest.ini").touch()
        env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        command = [
            *(sys.executable, "-P", "-m", "pytest", "-p", "sandlot_testing.plugin", "-p", "no:cacheprovider"),
            *(
                "-v",
                "--no-header",
                "--color=no",
                "--tb=short",
                f"--basetemp={folder}/tmp",
                f"--junitxml={folder}/report.xml",
            ),
            *(["-k", only] if only else []),
            f"{folder}/test_contract.py",
        ]
        status = _follow(command, env)
        if status == _NONE_CHOSEN:
            raise InvalidArgument(f"--only {only!r} matches no test. Try a rule, such as rule_5.")
        if not 0 <= status < _INTERRUPTED:
            raise SandlotError(f"The suite did not run to its end: pytest exited with {status}.")
        return _read(folder / "report.xml", Verdict(provider, ok=status == 0))


def _follow(command: list[str], env: dict[str, str]) -> int:
    # In a session of its own, so that however often Ctrl-C is pressed, pytest hears it once and tears down.
    with subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as suite:
        assert suite.stdout is not None
        try:
            for line in suite.stdout:
                # A failure's report quotes what a box printed.
                note(re.sub(r"^\S+::TestContract::test_", "", line.decode(errors="replace").rstrip("\n")))
            return suite.wait()
        finally:
            suite.send_signal(signal.SIGINT)
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    suite.communicate(timeout=_PATIENCE)
            finally:
                suite.kill()


def _read(report: Path, verdict: Verdict) -> Verdict:
    for case in ElementTree.parse(report).iter("testcase"):
        name = case.get("name", "").removeprefix("test_")
        if (outcome := next((each for each in case if each.get("message")), None)) is None:
            verdict.passed.append(name)
        else:
            tests = verdict.skipped if outcome.tag == "skipped" else verdict.failed
            tests[name] = outcome.get("message", "").partition("\n")[0]
    return verdict


def _clean_up(provider: str, labels: dict[str, str]) -> None:
    for box in Sandbox.list(provider=provider, labels=labels):
        Sandbox.remove(box.id)
