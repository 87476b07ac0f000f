"""What `sandlot doctor` prints, and the words of `--help`. No test here reaches a real engine."""

import json
import re
import subprocess
import sys

import pytest
import typer

from sandlot import Unavailable
from sandlot.base.loop import on_loop, run_sync
from sandlot.cli.app import make_app, run_app
from sandlot.cli.doctor import _check, _problem
from sandlot.providers import Check, Provider, discovery

OK = Check(name="engine", status="ok", detail="it runs")
ABSENT = Check(name="engine", status="not set up", detail="It is not installed", remedy="Install it.")
BROKEN = Check(name="engine", status="failed", detail="It is not running", remedy="Start it.")


@pytest.fixture
def doctor(monkeypatch, capfd):
    """Runs doctor where each named provider gives that check, or raises that error when it is loaded."""

    def run(*flags, **findings):
        def load(name):
            if isinstance(findings[name], Exception):
                raise findings[name]

            class MadeUp(Provider):
                isolation, create = "container", None
                capabilities, enforces = frozenset({"images"}), frozenset({"cpus", "disk", "pids"})
                waived = {7: "A command that uses too much memory ends its box."}  # noqa: RUF012

                async def check(self):
                    return [findings[name]]

            MadeUp.name = name
            return MadeUp()

        monkeypatch.setattr(discovery, "installed", lambda: findings)
        monkeypatch.setattr(discovery, "load", load)
        monkeypatch.setenv("SANDLOT_AUTO", "bubblewrap docker")
        return run_app(["doctor", *flags]), capfd.readouterr().out

    return run


def test_the_verdict_comes_first_and_then_the_provider_that_it_names(doctor):
    status, text = doctor(bubblewrap=ABSENT, docker=OK, boxlite=OK)
    assert status == 0
    assert text.startswith(
        "sandlot can make a box here. Sandbox.create() will use docker.\n\n"
        "docker: set up (isolation: container)\n"
    )


def test_a_provider_that_is_not_set_up_has_not_failed(doctor):
    status, text = doctor(bubblewrap=OK, docker=ABSENT, e2b=Unavailable("It needs its SDK."))
    assert (status, "failed" in text) == (0, False)
    assert "docker: not set up\n  It is not installed. Install it.\n" in text
    assert "e2b: not set up\n  It needs its SDK.\n" in text


def test_a_provider_that_is_set_up_and_broken_has_failed(doctor):
    unimportable = Unavailable("It can't be loaded.")
    unimportable.__cause__ = ImportError()
    status, text = doctor(bubblewrap=OK, docker=BROKEN, e2b=unimportable, modal=RuntimeError("a bug"))
    assert (status, re.findall(r"(?m)^(\w+): failed$", text)) == (0, ["docker", "e2b", "modal"])


@pytest.mark.parametrize(
    ("docker", "advice"),
    [
        (ABSENT, "bubblewrap: It is not installed. Install it."),
        (BROKEN, "docker: It is not running. Start it."),
    ],
)
def test_if_no_box_can_be_made_it_says_what_to_do_first(doctor, docker, advice):
    status, text = doctor(bubblewrap=ABSENT, docker=docker, subprocess=OK)
    assert (status, text.splitlines()[:2]) == (1, ["sandlot can't make a box here yet.", advice])


def test_a_wrong_variable_is_the_verdict(doctor, monkeypatch):
    monkeypatch.setattr(discovery, "_AUTO", {"bubblewrap": "namespace"})
    status, text = doctor(bubblewrap=OK)
    assert (status, "SANDLOT_AUTO" in text.splitlines()[1]) == (1, True)


def test_it_says_in_words_what_a_provider_lacks(doctor):
    text = " ".join(doctor(bubblewrap=OK, docker=ABSENT)[1].split())
    assert "ends its box. Does not support Dockerfiles, mounts, " in text
    assert "Enforces no limit on memory." in text


def test_json_has_the_verdict_and_every_check(doctor):
    status, text = doctor("--json", bubblewrap=ABSENT, docker=BROKEN)
    report = json.loads(text)
    assert (status, report["ok"], report["default"]) == (1, False, None)
    statuses = {check["section"]: check["status"] for check in report["checks"]}
    assert statuses == {"machine": "ok", "bubblewrap": "not set up", "docker": "failed"}


def test_help_explains_every_option_without_jargon():
    for name, command in typer.main.get_command(make_app()).commands.items():
        options = [each for each in command.params if each.param_type_name == "option"]
        assert all(each.help for each in options), name
        text = " ".join([command.help, *(f"{each.metavar} {each.help}" for each in options)])
        assert not re.search(r"(?i)\b(rungs?|walls?|waived?|egress|keeper|tenant|strays?)\b", text), name


@pytest.mark.usefixtures("own_state")
def test_docker_is_not_set_up_until_it_is_named(monkeypatch, tmp_path):
    def status():
        return _problem(run_sync(on_loop(_check(["docker"])))["docker"]).status

    for name in ("DOCKER_HOST", "DOCKER_CONTEXT"):
        monkeypatch.delenv(name, raising=False)
    # Its client alone, with no engine, is not a Docker that has been set up.
    (tmp_path / "docker").touch(0o755)
    for name in ("PATH", "DOCKER_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr("sandlot.providers.docker.address._usual_sockets", lambda _: [f"{tmp_path}/absent"])
    assert status() == "not set up"
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    assert status() == "failed"


@pytest.mark.parametrize("name", ["daytona", "e2b", "kubernetes", "modal"])
def test_a_provider_whose_extra_is_missing_is_not_set_up(name):
    program = f"""if True:
        import sys
        sys.modules[{name!r}] = None
        from sandlot.base.loop import on_loop, run_sync
        from sandlot.cli.doctor import _check
        (check,) = run_sync(on_loop(_check([{name!r}])))[{name!r}]
        print(check.status, check.detail)"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.startswith("not set up") and f"pip install '.[{name}]'" in printed
