"""`sandlot doctor --check`: the conformance suite, on the user's own machine or account."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from ..api.sandbox import Sandbox
from ..base.errors import InvalidArgument, SandlotError, Unavailable
from ..providers import discovery
from .console import echo, echo_json, echo_stderr

LABEL = "doctor-check"
_TEARDOWN_TIMEOUT = 120
_INTERRUPTED, _NO_TESTS = 2, 5
_SUITE = """\
from sandlot_testing import ProviderConformance


class TestContract(ProviderConformance):
    provider = {provider!r}
    create_args = {{"labels": {labels!r}}}
"""


@dataclass
class SuiteResult:
    """The outcome of the suite. The field names are the keys of `--json`."""

    provider: str
    ok: bool = False
    passed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """Like `failed`, this maps a test's name to the reason."""


def check_provider(name: str, *, only: str | None, yes: bool, as_json: bool) -> bool:
    """Run the suite on a provider, print the result, and return whether it passed."""
    provider = discovery.choose(name)[0].name
    if not find_spec("pytest"):
        raise Unavailable("--check needs pytest. In your sandlot clone: pip install '.[testing]'")
    labels = {LABEL: secrets.token_hex(6)}
    _confirm(provider, labels, yes=yes)
    try:
        # So that a missing key is one line, and not a failure of every test.
        Sandbox.create(provider, labels=labels).close()
        result = _run_suite(provider, labels, only)
    finally:
        for box in Sandbox.list(provider=provider, labels=labels):
            Sandbox.remove(box.id)
    if as_json:
        echo_json(asdict(result))
    else:
        for reason, count in Counter(result.skipped.values()).items():
            echo(f"skipped {count} test{'s' * (count != 1)}: {reason}")
        for test, reason in result.failed.items():
            echo(f"failed  {test}: {reason}")
        counts = f"{len(result.passed)} passed, {len(result.failed)} failed, {len(result.skipped)} skipped"
        echo(f"{provider}: {counts}. No box is left.")
    return result.ok


def _confirm(provider: str, labels: dict[str, str], *, yes: bool) -> None:
    hosted = discovery.load(provider).billed
    where = f"in your {provider} account, which bills you for them" if hosted else "on this machine"
    echo_stderr(
        f"This will create boxes {where}: up to three at a time, and about 50 for the whole suite. "
        f"They are labelled {LABEL}={labels[LABEL]}, and are deleted at the end."
    )
    if yes or not hosted:
        return
    if not os.isatty(0):
        raise InvalidArgument("Nothing was created. Pass --yes to agree to that.")
    echo_stderr("Continue? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SandlotError("Nothing was created.")


def _run_suite(provider: str, labels: dict[str, str], only: str | None) -> SuiteResult:
    with tempfile.TemporaryDirectory(prefix="sandlot-check-") as scratch:
        folder = Path(scratch)
        (folder / "test_contract.py").write_text(_SUITE.format(provider=provider, labels=labels))
        # With these, none of the user's own settings and plug-ins take part.
        (folder / "pytest.ini").touch()
        env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        command = [
            *(sys.executable, "-P", "-m", "pytest", "-p", "sandlot_testing.plugin", "-p", "no:cacheprovider"),
            *("-v", "--no-header", "--color=no", "--tb=short"),
            *(f"--basetemp={folder}/tmp", f"--junitxml={folder}/report.xml"),
            *(["-k", only] if only else []),
            f"{folder}/test_contract.py",
        ]
        status = _run_pytest(command, env)
        if status == _NO_TESTS:
            raise InvalidArgument(f"--only {only!r} matches no test. Try a rule, such as rule_5.")
        if not 0 <= status < _INTERRUPTED:
            raise SandlotError(f"The tests did not finish: pytest exited with {status}.")
        return _read_report(folder / "report.xml", SuiteResult(provider, ok=status == 0))


def _run_pytest(command: list[str], env: dict[str, str]) -> int:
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
                echo_stderr(
                    re.sub(r"^\S+::TestContract::test_", "", line.decode(errors="replace").rstrip("\n"))
                )
            return suite.wait()
        finally:
            suite.send_signal(signal.SIGINT)
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    suite.communicate(timeout=_TEARDOWN_TIMEOUT)
            finally:
                suite.kill()


def _read_report(report: Path, result: SuiteResult) -> SuiteResult:
    for case in ElementTree.parse(report).iter("testcase"):
        name = case.get("name", "").removeprefix("test_")
        outcome = next((each for each in case if each.get("message")), None)
        if outcome is None:
            result.passed.append(name)
        else:
            tests = result.skipped if outcome.tag == "skipped" else result.failed
            tests[name] = outcome.get("message", "").partition("\n")[0]
    return result
