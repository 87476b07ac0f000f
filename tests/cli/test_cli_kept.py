"""Kept boxes, driven from the shell. Each command is a process of its own."""

import json
import os
import signal
import subprocess
import urllib.request

import pytest

from sandlot import Sandbox, Snapshot
from sandlot_testing.conformance._base import Sleep, eventually
from support.command_line import PIPES, SANDLOT, Terminal, complaint, output, sandlot
from support.programs import require


@pytest.fixture(autouse=True)
def _nothing_stays(own_state):
    yield
    for record in Sandbox.list():
        Sandbox.remove(record.id)
    for snapshot in Snapshot.list():
        snapshot.delete()


@pytest.fixture
def dev():
    """A kept box named dev. The ttl is for a test run that is killed."""
    with Sandbox.create(keep=True, name="dev", ttl=600) as box:
        yield box


@pytest.fixture
def project(dev, tmp_path):
    (folder := tmp_path / "project").mkdir()
    for name in "ab":
        (folder / name).write_text("old\n")
    dev.push(folder)
    return folder


def contents(folder):
    return {file.name: file.read_text().strip() for file in folder.iterdir()}


def test_create_list_exec_and_remove(tmp_path):
    (tmp_path / "a.txt").write_text("pushed")
    flags = [
        "--name",
        "dev",
        "--label",
        "team=a=b",
        "--ttl",
        "10m",
        "-e",
        "A=kept",
        "--push",
        tmp_path / "a.txt",
    ]
    made = output("create", *flags)
    (record,) = json.loads(output("ls", "--json"))
    assert list(record) == [
        "id",
        "name",
        "provider",
        "labels",
        "keep",
        "state",
        "created",
        "expires",
        "secrets",
    ]
    assert (record["id"], record["labels"], record["state"]) == (made, {"team": "a=b"}, "running")
    assert output("ls").splitlines()[1].split()[:3] == [made, "dev", "running"]
    assert (output("ls", "-q", "--label", "team=a=b"), output("ls", "-q", "--label", "team=c")) == (made, "")
    assert "dev" in complaint("create", "--name", "dev")

    done = sandlot("exec", made, "-e", "B=new", "--", "cat - a.txt; echo $A $B >&2; exit 3", stdin=b"\xff")
    assert (done.returncode, done.stdout, done.stderr) == (3, b"\xffpushed", b"kept new\n")
    assert output("exec", "--cwd", "/tmp", "dev", "pwd", "-P") == "/tmp"

    assert "nobody" in complaint("rm", "nobody", "dev")
    assert (output("ls", "--json"), output("gc", "--json")) == ("[]", "[]")


def test_a_create_that_fails_leaves_no_box():
    assert "/nope" in complaint("create", "--push", "/nope")
    assert "--label" in complaint("create", "--label", "team")
    assert "--ttl" in complaint("create", "--ttl", "soon")
    assert Sandbox.list() == []


def test_what_is_left_running_goes_on_but_ctrl_c_ends_a_command(dev):
    behind, detached, interrupted = Sleep(), Sleep(), Sleep()
    output("exec", "dev", f"{behind} &")
    output("exec", "dev", "-d", f"head -c 20000000 /dev/zero; {detached}")
    with subprocess.Popen([SANDLOT, "exec", "dev", f"echo; {interrupted} & wait"], **PIPES) as process:
        process.stdout.readline()
        assert eventually(interrupted.count_on_host)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"")
    assert eventually(detached.count_on_host)
    assert (behind.count_on_host(), interrupted.count_on_host()) == (1, 0)


def test_a_shell_leaves_the_box_and_survives_its_end(dev):
    with Terminal(SANDLOT, "shell", "dev", size=(30, 100)) as terminal:
        terminal.type("stty size >size; exit 4\n")
        assert terminal.wait() == 4
    assert dev.files.read("size") == b"30 100\n"
    assert "only --cwd, --env and --user" in complaint("shell", "dev", "--memory", "1g", code=125)
    with Terminal(SANDLOT, "shell", "dev") as terminal:
        terminal.type("echo $((6 * 7))\n")
        terminal.expect("42")
        dev.destroy()
        assert (terminal.wait(), terminal.settings()) == (125, terminal.before)
    assert b"Traceback" not in terminal.screen


@pytest.mark.slow
def test_a_stopped_box_gets_its_secrets_again(serve, own_state, tmp_path, monkeypatch):
    server = serve()
    monkeypatch.setenv("TOKEN", "the-first-dummy-value")
    made = output("create", "--ttl", "10m", "--secret", f"TOKEN@{server.host}")
    monkeypatch.delenv("TOKEN")

    def stop():
        os.kill(json.loads((own_state / "records" / f"{made}.json").read_text())["pid"], signal.SIGKILL)
        assert eventually(lambda: Sandbox.list()[0].state == "stopped")

    def value_sent():
        output("exec", made, f'curl -s -H "X-Key: $TOKEN" {server.url}')
        return server.header("x-key")

    assert value_sent() == "the-first-dummy-value"
    stop()
    assert complaint("exec", made, "true", code=125).endswith(f"sandlot start {made} --secret TOKEN")
    (keys := tmp_path / "keys.env").write_text("TOKEN=the-second-dummy-value")
    output("start", made, "--secret", "TOKEN", "--env-file", keys)
    assert value_sent() == "the-second-dummy-value"

    stop()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "sandlot").mkdir()
    settings = f"[secrets]\nTOKEN = {{ hosts = '{server.host}', file = '../keys.env' }}\nUNSET = ['a.test']"
    (tmp_path / "sandlot" / "sandlot.toml").write_text(settings)
    keys.write_text("TOKEN=the-third-dummy-value")
    assert value_sent() == "the-third-dummy-value"


def test_run_says_where_its_audit_is():
    said = sandlot("run", "--audit", "processes", "/bin/echo one; /bin/echo two").stderr.decode()
    assert "/bin/echo two" in output(*said.split()[-2:])


def test_push_and_pull(dev, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "a").write_text("one")
    (source / "b.log").write_text("two")
    assert output("push", "dev", source, "in", "--dry-run").startswith("copy\ta\ncopy\tb.log\nWould copy 2")
    assert json.loads(output("push", "dev", source, "in", "--exclude", "*.log", "--json"))["copied"] == ["a"]
    dev.files.write("in/a", "changed")
    assert "pass --overwrite." in complaint("pull", "dev", "in", source)
    assert output("pull", "dev", "in", source, "--overwrite").startswith("Copied 1")
    assert contents(source) == {"a": "changed", "b.log": "two"}
    assert "missing" in complaint("pull", "dev", "missing\n\x1b", source)


@pytest.mark.slow
def test_apply_writes_only_what_diff_showed(dev, project):
    dev.run("echo seen >a; echo seen >b").check()
    assert output("diff", "dev").count("+seen") == 2
    dev.run("echo evil >b; echo evil >c").check()
    assert output("diff", "dev", "--name-status") == "M\ta\nM\tb\nA\tc"
    assert "changed since your last diff, at 'b', 'c'" in complaint("apply", "dev")
    assert contents(project) == {"a": "old", "b": "old"}

    output("apply", "dev", "./a")
    assert "'b', 'c'" in complaint("apply", "dev")
    assert contents(project) == {"a": "seen", "b": "old"}
    assert output("diff", "dev").count("+evil") == 2
    output("apply", "dev")
    assert contents(project) == {"a": "seen", "b": "evil", "c": "evil"}


@pytest.mark.parametrize("since", ["chmod +x a", "echo old >a"])
@pytest.mark.slow
def test_a_new_mode_or_an_undone_change_counts(dev, project, since):
    dev.run("echo seen >a; rm b").check()
    output("diff", "dev")
    dev.run(since).check()
    assert "at 'a'" in complaint("apply", "dev")
    assert json.loads(output("apply", "dev", "--unreviewed", "--json"))["deleted"] == ["b"]


def test_apply_needs_no_diff_and_rm_forgets_one(dev, project, own_state):
    dev.run("echo new >a; echo run >.envrc").check()
    assert "'.envrc'" in output("apply", "dev")
    assert contents(project) == {"a": "new", "b": "old"}
    assert json.loads(output("diff", "dev", "--json"))["flagged"] == [".envrc"]
    output("rm", "dev")
    assert list((own_state / "reviews").iterdir()) == []


def test_names_stay_text(dev, project):
    dev.files.write(name := "x\x1b[2J\nD\tfake\x9b", "\x1b[2J")
    assert output("diff", "dev", "--name-status") == "A\t" + r"x\x1b[2J\nD\tfake\x9b"
    assert json.loads(listing := output("diff", "dev", "--json"))["added"] == [name]
    assert listing.replace("\n", "").isprintable()
    assert "+\x1b[2J" in output("diff", "dev")
    with Terminal(SANDLOT, "diff", "dev") as terminal:
        assert (terminal.wait(), b"\x1b[2J" in terminal.screen) == (0, False)


@pytest.mark.slow
def test_snapshot_rollback_and_fork(dev):
    dev.files.write("a", "saved")
    made = output("snapshot", "dev", "--name", "good")
    dev.files.write("a", "spoilt")
    output("rollback", "dev", "good")
    forks = output("fork", "dev", "-n", "2", "--ttl", "10m", "--label", "of=dev").split()
    assert sorted(output("ls", "-q", "--label", "of=dev").split()) == sorted(forks)
    output("rm", "dev")
    assert [output("exec", fork, "cat a") for fork in forks] == ["saved", "saved"]
    assert output("run", "--snapshot", "good", "cat a") == "saved"
    assert output("snapshots").splitlines()[1].split()[:2] == [made, "good"]
    assert list(json.loads(output("snapshots", "--json"))[0]) == ["id", "name", "provider", "created"]
    output("snapshots", "rm", "good")
    assert Snapshot.list() == []


def test_an_exposed_port_outlives_the_command(dev):
    dev.run("echo served >index.html; python -m http.server 3000 &").check()
    dev.run("until (: </dev/tcp/127.0.0.1/3000); do sleep 0.02; done", timeout=60).check()
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
    )
    with opener.open(output("expose", "dev", 3000), timeout=60) as answer:
        assert answer.read() == b"served\n"


_SHELLS = {
    "bash": (["--norc"], 'eval "$(sandlot completion bash)"'),
    "zsh": (["--no-globalrcs"], 'autoload -U compinit; compinit -uD; eval "$(sandlot completion zsh)"'),
    "fish": (["--no-config"], "sandlot completion fish | source"),
}


@pytest.mark.slow
@pytest.mark.parametrize("shell", _SHELLS)
def test_tab_completes_commands_and_box_names(dev, shell, tmp_path):
    require(shell)
    # Or zsh would offer to make one.
    (tmp_path / ".zshrc").touch()
    flags, set_up = _SHELLS[shell]
    path = os.pathsep.join([os.path.dirname(SANDLOT), os.environ["PATH"]])
    with Terminal(
        shell, *flags, env=os.environ | {"PATH": path, "HOME": str(tmp_path), "TERM": "xterm"}
    ) as terminal:
        terminal.type(f"{set_up}; echo lo''aded\n")
        terminal.expect("loaded")
        terminal.type("sandlot exe\td\t--tim\t1m echo com''pleted\n")
        terminal.expect("completed")


def test_an_idle_box_stops_and_starts_again_on_use():
    made = output("create", "--idle-timeout", "1s").strip()
    assert eventually(lambda: Sandbox.list()[0].state == "stopped")
    assert output("exec", made, "echo", "awake").strip() == "awake"
