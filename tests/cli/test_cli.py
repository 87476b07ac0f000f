import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandlot.base.loop import on_loop, run_sync
from sandlot.cli import doctor
from sandlot_testing.conformance._base import Sleep, eventually
from support.command_line import PIPES, SANDLOT, complaint, output, sandlot


def test_run_passes_on_bytes_and_the_exit_code():
    done = sandlot("run", "--", "sh", "-c", r"cat; printf '\377' >&2; exit 7", stdin=b"\xff\x1b" * 3_000_000)
    assert (done.returncode, done.stdout, done.stderr) == (7, b"\xff\x1b" * 3_000_000, b"\xff")


def test_one_argument_is_a_script_and_later_flags_are_the_commands():
    assert sandlot("run", "echo a | tr a b").stdout == b"b\n"
    assert sandlot("run", "echo", "--memory", "$HOME").stdout == b"--memory $HOME\n"


def test_run_streams():
    with subprocess.Popen([SANDLOT, "run", "echo first; read; echo second"], **PIPES) as process:
        assert process.stdout.readline() == b"first\n"
        assert process.communicate(b"\n") == (b"second\n", b"")


def test_flags_reach_the_box(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("file ")
    monkeypatch.setenv("MINE", "passed")
    flags = ["--mount", f"{tmp_path}:/data", "--cwd", "/data", "-e", "A=b=c", "-e", "MINE", "--pids", "23"]
    assert sandlot("run", *flags, "--", "cat a; echo $A $MINE").stdout == b"file b=c passed\n"


def test_a_timeout_says_so():
    done = sandlot("run", "--timeout", "0.2", "sleep 50")
    assert (done.returncode, b"timed out after 0.2 s" in done.stderr) == (124, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_box(number, boxes):
    sleep = Sleep()
    with subprocess.Popen([SANDLOT, "run", f"echo; {sleep}"], **PIPES) as process:
        process.stdout.readline()
        assert eventually(sleep.count_on_host)
        process.send_signal(number)
        assert (process.wait(), process.stderr.read()) == (128 + number, b"")
    assert (sleep.count_on_host(), list(boxes.glob("*"))) == (0, [])


def test_a_closed_pipe_ends_it_quietly():
    with subprocess.Popen([SANDLOT, "run", "yes"], **PIPES) as process:
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")


def test_closed_streams_are_like_dev_null():
    script = f"{SANDLOT} run 'cat; echo out; echo error >&2; exit 6' <&- >&- 2>&-"
    assert subprocess.run(script, shell=True, timeout=100, check=False).returncode == 6


def test_non_blocking_pipes_lose_nothing():
    (stdin, feed), (drain, stdout) = os.pipe(), os.pipe()
    os.set_blocking(stdin, False)
    os.set_blocking(stdout, False)
    with subprocess.Popen([SANDLOT, "run", "head -c 500000 /dev/zero; cat"], stdin=stdin, stdout=stdout):
        os.close(stdin)
        os.close(stdout)
        with open(drain, "rb") as output:
            assert output.read(500_000) == bytes(500_000)
            os.write(feed, b"late")
            os.close(feed)
            assert output.read() == b"late"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("run --provider nope true", "'nope'"),
        ("run --memory lots true", "'lots'"),
        ("run --timeout -1 true", "timeout=-1"),
        ("run --timeout soon true", "--timeout"),
        ("run --cwd /nope true", "'/nope'"),
        ("run --mount /tmp true", "--mount /tmp"),
        ("run -e NOT_SET_ANYWHERE true", "NOT_SET_ANYWHERE"),
        ("run --memroy 1g true", "Did you mean --memory?"),
        ("run --audit -- true", "--audit needs a value"),
        ("run --diff=yes true", "--diff takes no value"),
        ("run --diff true", "--push DIR"),
        ("run --push /nope true", "/nope"),
        ("run --setup a --setup b true", "--setup was given more than once"),
        ("run -e A=1 --env A=2 true", "--env gives 'A' two different values"),
        ("run --mount /usr:/a --mount /etc:/a/ true", "--mount gives '/a' two different values"),
        ("exec nobody -e A=1 -e A=2 true", "--env gives 'A' two different values"),
        ("diff nobody --remote a --remote=b", "--remote was given more than once"),
        ("fork nobody -n 2 --count 3", "--count was given more than once"),
        ("mcp --root a --root b", "--root was given more than once"),
        ("run --config /nope.toml true", "/nope.toml"),
        ("run --secret NOT_SET_ANYWHERE@a.test true", "NOT_SET_ANYWHERE is missing"),
        ("run", "CMD"),
        ("exec", "BOX"),
        ("exec nobody true", "nobody"),
        ("pull nobody", "REMOTE"),
        ("ls --jsno", "--json"),
        ("frobnicate", "frobnicate"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_one_line(arguments, named):
    assert named in complaint(*arguments.split(), code=125 if arguments.startswith(("run", "exec")) else 2)


def test_every_spelling_of_a_flag():
    assert output("run", "-ieA=1", "--env=B=2", "-e", "C=--", "--timeout=1m", "echo $A $B $C") == "1 2 --"
    assert "--memory SIZE" in output("run", "--cwd", "/", "-h")


def test_run_loads_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "sandlot", "run", "--", "true"]
    lines = subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "sandlot.cli" in loaded
    assert not loaded & {"typer", "pydantic", "rich", "cryptography", "jinja2", "h11"}


def test_a_command_may_tidy_up_after_ctrl_c():
    script = "trap 'echo tidied; exit 3' INT; echo; while :; do sleep 0.05; done"
    with subprocess.Popen([SANDLOT, "run", script], **PIPES) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == (b"tidied\n", 3)


def test_a_second_ctrl_c_ends_a_command_that_goes_on(boxes):
    script = "trap 'echo no' INT; echo; while :; do sleep 0.05; done"
    with subprocess.Popen([SANDLOT, "run", script], **PIPES) as process:
        for line in (b"\n", b"no\n"):
            assert process.stdout.readline() == line
            process.send_signal(signal.SIGINT)
        assert (process.wait(), list(boxes.glob("*"))) == (130, [])


def test_a_secret_reaches_its_host_and_not_the_box(serve, tmp_path):
    server = serve()
    (tmp_path / "keys.env").write_text("TOKEN=dummy-value-of-the-token\n")
    flags = ["--secret", f"TOKEN@127.0.0.1:{server.port}", "--env-file", tmp_path / "keys.env"]
    script = f'echo $TOKEN; curl -so /dev/null -H "X-Key: $TOKEN" http://127.0.0.1:{server.port}/'
    assert output("run", *flags, script).startswith("sandlot-placeholder-")
    assert server.header("x-key") == "dummy-value-of-the-token"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "a.txt").write_text("old\n")
    return folder


def git_apply(folder, patch):
    subprocess.run(["git", "apply"], cwd=folder, input=patch, check=True)


def test_diff_gives_a_pipe_the_patch_and_nothing_else(project):
    (project / ".env").write_text("KEY=dummy\n")
    done = sandlot("run", "--push", project, "--diff", r"ls -A; printf '\033[2J\377\r\n' >a.txt; exit 4")
    assert (done.returncode, (project / "a.txt").read_text()) == (4, "old\n")
    assert done.stdout.startswith(b"diff --git")
    assert done.stderr.endswith(b"likely secrets: '.env'\na.txt\n")
    git_apply(project, done.stdout)
    assert (project / "a.txt").read_bytes() == b"\033[2J\377\r\n"


def test_a_label_may_not_have_two_values():
    assert "--label gives 'a' two different values" in complaint("create", "--label=a=1", "--label=a=2")


class TestSeveralPushes:
    @pytest.fixture
    def data(self, tmp_path):
        (folder := tmp_path / "data").mkdir()
        (folder / "rows.csv").write_text("1,2\n")
        return folder

    def test_all_arrive(self, project, data, tmp_path):
        (file := tmp_path / "at 12:30").write_text("noon\n")
        flags = ["--push", project, "--push", data, "--push", file, "--push", f"{file}:notes"]
        assert output("run", *flags, "cat a.txt rows.csv at* notes/at*") == "old\n1,2\nnoon\nnoon"

    @pytest.mark.parametrize("path", ["a.txt", "a.txt/inside"])
    def test_one_may_not_replace_anothers_file(self, project, data, path):
        (data / path).parent.mkdir(exist_ok=True)
        (data / path).write_text("other\n")
        said = complaint("run", "--push", project, "--push", data, "true", code=125)
        assert "'/workspace/a.txt'" in said
        remedy = said.removesuffix(".").split()[-1]
        assert output("run", "--push", project, "--push", remedy, f"cat a.txt data/{path}") == "old\nother"

    def test_each_folder_gets_its_own_changes(self, project, data):
        script = "echo new | tee a.txt data/rows.csv"
        output("run", "--push", project, "--push", f"{data}:data", "--apply", script)
        assert [file.name for file in project.iterdir()] == ["a.txt"]
        assert (project / "a.txt").read_text() == (data / "rows.csv").read_text() == "new\n"

    def test_an_edit_does_not_land_in_the_other_folder(self, project, data):
        done = sandlot("run", "--push", project, "--push", data, "--apply", "echo new | tee a.txt rows.csv")
        assert {file.name: file.read_text() for file in project.iterdir()} == {"a.txt": "new\n"}
        assert b"another --push: 'rows.csv'" in done.stderr and b"It is saved" in done.stderr


def test_apply_writes_the_changes(project):
    assert output("run", "--push", project, "--apply", "mv a.txt b.txt; echo done") == "done"
    assert [file.name for file in project.iterdir()] == ["b.txt"]


@pytest.mark.parametrize(("ending", "code"), [("exit 1", 1), ("true", 125)], ids=["failure", "conflict"])
def test_what_is_not_applied_is_saved(project, ending, code):
    command = [SANDLOT, "run", "--push", project, "--apply", f"echo new >a.txt; echo; read; {ending}"]
    with subprocess.Popen(command, **PIPES) as process:
        process.stdout.readline()
        (project / "a.txt").write_text("mine\n")
        said = process.communicate(b"\n")[1].decode()
    assert (process.returncode, (project / "a.txt").read_text()) == (code, "mine\n")
    (project / "a.txt").write_text("old\n")
    git_apply(project, Path(re.search(r"saved as a patch: (\S+)", said)[1]).read_bytes())
    assert (project / "a.txt").read_text() == "new\n"


def test_work_that_was_interrupted_is_not_applied(project):
    script = "trap 'exit 0' INT; echo half >a.txt; echo; while :; do sleep 0.05; done"
    with subprocess.Popen([SANDLOT, "run", "--push", project, "--apply", script], **PIPES) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert b"nothing was applied" in process.communicate()[1]
    assert (project / "a.txt").read_text() == "old\n"


def test_a_broken_plug_in_breaks_only_itself(tmp_path, monkeypatch):
    (tmp_path / "plugs.py").write_text(
        "import typer\n"
        "group = typer.Typer()\n"
        "group.command('inner')(lambda: print('inside'))\n"
        "def odd(value: dict[int, dict]): ...\n"
    )
    (tmp_path / "faulty.py").write_text("1 / 0")
    (info := tmp_path / "plugs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugs\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[sandlot.commands]\ngroup = plugs:group\nodd = plugs:odd\nfaulty = faulty:main\nls = faulty:main\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert {"run", "ls", "group", "odd", "faulty"} <= set(output("--help").split())
    assert output("group", "inner") == "inside"
    assert output("ls").startswith("ID")
    assert "ZeroDivisionError" in complaint("faulty", "--flag", "word")


@pytest.mark.slow
def test_doctor_and_setup_on_a_working_machine():
    done = sandlot("doctor")
    verdict = b"sandlot can make a box here. Sandbox.create() will use bubblewrap."
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, verdict)
    report = json.loads(sandlot("doctor", "--json").stdout)
    assert (report["ok"], report["default"]) == (True, "bubblewrap")
    assert {tuple(check) for check in report["checks"]} == {("section", "name", "status", "detail", "remedy")}
    assert b"already installed" in sandlot("setup").stdout


def test_doctor_does_not_wait_for_one_provider_before_it_asks_the_next(monkeypatch):
    both_asked = asyncio.Barrier(2)

    async def check():
        await asyncio.wait_for(both_asked.wait(), 30)
        return []

    monkeypatch.setattr("sandlot.providers.discovery.load", lambda _: SimpleNamespace(check=check))
    assert run_sync(on_loop(doctor._check(["one", "other"]))) == {"one": [], "other": []}


def test_doctor_gives_the_remedy(monkeypatch):
    monkeypatch.setenv("SANDLOT_BWRAP", "/bin/false")
    done = sandlot("doctor", "--json")
    (failed,) = (check for check in json.loads(done.stdout)["checks"] if check["section"] == "bubblewrap")
    assert (done.returncode, failed["status"]) == (1, "failed")
    assert "0.8 or later is needed" in failed["remedy"]
