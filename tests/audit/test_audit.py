"""The audit of real boxes: commands, files, requests and programs."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
from datetime import UTC, datetime

import pytest

from sandlot import InvalidArgument, InvalidCwd, Sandbox, Secret, Unsupported, state_folder
from sandlot.audit import file_changes, file_scan, log
from sandlot.audit.timeline import read
from sandlot.tools.shell import Shell
from sandlot_testing.conformance._base import eventually
from support.file_changes import Changes
from support.kept import kill_keeper

KEY = "dummy-Key/0123'456789+abcdef"


def details(box, kind):
    return [event.detail for event in box.audit().of(kind)]


def stored(box):
    return "".join(path.read_text() for path in (state_folder("audit") / box.id).iterdir())


def commands(audit):
    return [(e.detail["command"], e.detail["exit_code"], e.detail["reason"]) for e in audit.of("command")]


def gaps(audit):
    return " ".join(event.detail["why"] for event in audit.of("gap"))


@pytest.fixture
def changes(box, monkeypatch):
    # Only the looks that the test asks for, so that none falls in the middle of a script.
    monkeypatch.setattr("sandlot.audit.file_watch.FileWatch._on_time", lambda self: None)
    return Changes(box)


@pytest.fixture(params=["bubblewrap", "subprocess"])
def watched(request, sandlot_create):
    return sandlot_create(request.param, audit="processes")


def programs(box):
    return [detail["argv"] for detail in details(box, "process")]


async def test_a_command_is_one_event_with_its_end(box):
    before = datetime.now(UTC)
    done = box.run("echo out; exit 3")
    box.run(["sleep", "60"], timeout=0.05)
    with pytest.raises(InvalidCwd):
        box.run("true", cwd="/nope")
    started = asyncio.Event()
    task = asyncio.create_task(box.aio.run("echo; sleep 61", on_output=lambda _: started.set()))
    await started.wait()
    assert commands(await box.aio.audit())[-1] == ("echo; sleep 61", None, "running")
    task.cancel()
    await asyncio.wait([task])
    box.spawn("sleep 62")
    box.close()

    audit = box.audit()
    assert commands(audit) == [
        ("echo out; exit 3", 3, "exited"),
        (["sleep", "60"], 124, "timeout"),
        ("true", None, "not started"),
        ("echo; sleep 61", 137, "signal"),
        ("sleep 62", None, "unfinished"),
    ]
    first = audit.of("command")[0]
    assert (first.source, first.detail["output"]) == ("host", "out\n")
    assert first.detail["duration"] == pytest.approx(done.duration, abs=1e-5)
    assert before <= first.time <= audit[-1].time <= datetime.now(UTC)
    assert (audit[0].kind, audit[-1].kind, audit.live, gaps(audit)) == ("create", "destroy", False, "")


async def test_a_cancelled_run_says_so(box):
    task = asyncio.create_task(box.aio.run("touch begun; sleep 60"))
    assert await asyncio.to_thread(eventually, lambda: box.files.exists("begun"))
    task.cancel()
    await asyncio.wait([task])
    assert commands(box.audit()) == [("touch begun; sleep 60", None, "cancelled")]


def test_transfers_snapshots_and_forks_are_in_it(box, tmp_path):
    (tmp_path / "a").write_text("1")
    box.push(tmp_path / "a", "a")
    box.rollback(snapshot := box.snapshot())
    with box.fork(1) as (fork,):
        fork.run("rm a")
    snapshot.delete()
    audit = box.audit().of("transfer", "snapshot", "rollback", "fork", "command")
    assert [event.kind for event in audit] == ["transfer", "snapshot", "rollback", "fork"]
    assert (audit[0].detail["op"], audit[0].detail["copied"], audit[1].detail["id"]) == (
        "push",
        1,
        snapshot.id,
    )
    assert Changes(fork)() == ["deleted a"]


def test_files_are_created_changed_and_deleted(changes):
    assert changes() == []
    assert changes("mkdir -p d/e empty; echo 1 > d/e/a; ln -s / l; mkfifo p; touch /usr/local/bin/t") == [
        *("created /usr/local/bin/t", "created d/e/a", "created empty", "created l", "created p")
    ]
    assert changes("cat d/e/a") == []
    assert changes("echo 2 > d/e/a; echo >> /etc/hosts; rm /etc/gitconfig; mv p q") == [
        *("changed /etc/hosts", "changed d/e/a", "created q", "deleted /etc/gitconfig", "deleted p")
    ]
    assert changes("rm -r d empty l; mkdir l; touch /etc/gitconfig") == [
        *("created /etc/gitconfig", "created l", "deleted d/e/a", "deleted empty", "deleted l")
    ]


def test_files_from_a_snapshot_are_told_from_new_ones(box, changes):
    box.run("mkdir -p d/e gone; touch a d/b d/c d/e/f gone/g; ln -s /etc l").check()
    snapshot = box.snapshot()
    assert len(changes()) == 6
    assert changes("echo 1 > a; rm -r d gone l; mkdir -p d/e l; touch d/b d/new l/passwd") == [
        *("changed a", "changed d/b", "created d/new", "created l/passwd"),
        *("deleted d/c", "deleted d/e/f", "deleted gone", "deleted l"),
    ]
    box.snapshot().delete()
    assert changes("touch d/c d/new") == ["changed d/new", "created d/c"]
    box.rollback(snapshot)
    snapshot.delete()
    assert changes() == []
    assert changes("rm gone/g") == ["deleted gone/g"]


@pytest.mark.parametrize("arguments", [{"provider": "subprocess"}, {"disk": "32MiB"}], ids=str)
def test_files_are_seen_wherever_they_are_kept(sandlot_create, arguments):
    changes = Changes(sandlot_create(**arguments))
    assert changes("touch a") == ["created a"]
    assert changes("rm a") == ["deleted a"]


def test_mounts_are_not_taken_for_changes(sandlot_create, tmp_path):
    (tmp_path / "f").touch()
    assert Changes(sandlot_create(mounts={"/data/in": tmp_path, "/workspace/f": tmp_path / "f"}))() == []


def test_a_file_has_the_time_of_its_change_whatever_its_mtime_says(box, changes):
    box.run("touch -d 2001-01-01 old")
    box.run("sleep 0.05")
    box.run("true")
    audit = box.audit()
    (file,) = audit.of("file")
    assert audit.of("command")[0].time < file.time < audit.of("command")[2].time
    assert (file.source, file.detail["size"]) == ("host", 0)


def test_a_background_process_is_seen_without_anyone_asking(box):
    box.run("mkfifo go; (cat go; touch late) > /dev/null 2>&1 &")
    box.run("echo > go")
    assert eventually(lambda: "/workspace/late" in stored(box))


def test_a_huge_folder_does_not_crowd_out_a_file(box, changes, monkeypatch):
    monkeypatch.setattr(file_changes, "MAX_EVENTS", 50)
    assert changes("mkdir -p big/{1..40} flat src; touch big/{1..40}/{1..5} flat/{1..99} src/a b") == [
        *("created b", "created big", "created flat", "created src/a")
    ]
    assert sum(detail.get("count", 1) for detail in details(box, "file")) == 301


def test_what_the_host_could_not_look_at_is_a_gap(box, changes, monkeypatch):
    assert len(changes("mkdir d; touch d/{1..30}; mkdir -p $(printf 'x/%.0s' {1..70})")) == 31
    assert "over 64 folders deep" in gaps(box.audit())
    monkeypatch.setattr(file_scan, "MAX_ENTRIES", 10)
    assert changes() == []
    assert "too many files" in gaps(box.audit())
    monkeypatch.setattr(file_scan, "MAX_ENTRIES", 1000)
    assert changes("rm d/1") == ["deleted d/1"]


def test_a_closed_folder_is_seen_into(box, changes):
    assert changes("mkdir d; touch d/a; chmod 0 d") == ["created d/a"]
    assert "the host can't read it" not in gaps(box.audit())


def test_without_a_user_namespace_a_closed_folder_is_a_gap(box, changes, monkeypatch):
    monkeypatch.setattr("sandlot.state.subordinate_ids.run", lambda _: None)
    found = changes("mkdir d; touch d/a; chmod 0 d")
    assert found == (["created d/a"] if os.geteuid() == 0 else ["created d"])
    assert ("/workspace/d: the host can't read it" in gaps(box.audit())) == (os.geteuid() != 0)


def test_requests_have_their_host_bytes_and_secrets(sandlot_create, serve):
    api, files = (
        serve(name="api.test"),
        serve(lambda request: request.answer(bytes(70_000)), name="files.test"),
    )
    secret = Secret("KEY", KEY, hosts=[f"api.test:{api.port}"])
    box = sandlot_create(network=[f"files.test:{files.port}", "unknown.example"], secrets=[secret])
    url = f"https://api.test:{api.port}"
    box.run(
        f'head -c 5000 /dev/zero | tr "\\0" a | curl -sfH "X-Key: $KEY" -d @- "{url}/v1?token=hush"'
    ).check()
    box.run(f"curl -sf {url}/one {url}/two https://files.test:{files.port}/ > /dev/null").check()
    box.run("curl -s https://elsewhere.test/; curl -s http://unknown.example/")

    post, one, two, tunnel, refused, failed = details(box, "network")
    assert (post["host"], post["port"], post["method"], post["path"]) == ("api.test", api.port, "POST", "/v1")
    assert (post["allowed"], post["status"], post["secrets"], one["secrets"]) == (True, 200, ["KEY"], [])
    assert 5000 < post["sent"] < 5500
    assert (one["path"], two["path"], one["sent"], one["received"] > 0) == ("/one", "/two", two["sent"], True)
    assert (tunnel["method"], tunnel["sent"] > 0, 70_000 < tunnel["received"] < 80_000) == ("CONNECT", 1, 1)
    assert (refused["host"], refused["allowed"], refused["sent"]) == ("elsewhere.test", False, 0)
    assert "network policy" in refused["error"]
    assert (failed["host"], failed["allowed"], "can't reach" in failed["error"]) == ("unknown.example", 1, 1)


def test_a_request_shows_while_it_is_under_way(sandlot_create, serve):
    go = threading.Event()
    server = serve(
        lambda request: request.stream(b"x" * 999 + b"\n" for wait in (0, 60) if go.wait(wait) or 1)
    )
    box = sandlot_create(network=[server.host])
    process = box.spawn(f"curl -sN {server.url}")
    next(iter(process))
    (early,) = details(box, "network")
    go.set()
    process.wait()
    assert (early["duration"], 1000 < early["received"] < 2000) == (None, True)
    assert eventually(lambda: details(box, "network")[0]["duration"])
    assert details(box, "network")[0]["received"] > 2000


def test_no_secret_reaches_the_log_even_if_it_is_typed(sandlot_create, caplog):
    caplog.set_level("DEBUG", "sandlot.events")
    box = sandlot_create(audit="processes", secrets=[Secret("KEY", KEY, hosts=["api.test"])])
    later = "dummy-granted-for-a-while"
    with box.grant(secrets=[Secret("LATER", later, hosts=["api.test"])]):
        pass
    box.run(
        f'echo "{KEY}" {later}; echo "{KEY}" | base64; touch {later}; curl -s http://{later}.test/{later}'
    )
    box.run(["echo", KEY, KEY.replace("'", "'\\''"), shlex.quote(f"x {KEY} x")])
    box.files.write(later + ".txt", "")
    # Wherever something is cut short, a secret lies across the cut.
    for before in (490, 1980, 3985):
        box.run(["echo", "a" * before + KEY + "b" * 9000])
    box.close()
    for text in (stored(box), caplog.text):
        assert not [part for part in (KEY[:9], KEY[-12:], later, "ZHVtbXktS2V5LzAx") if part in text]
    assert details(box, "command")[0]["command"].startswith('echo "[secret KEY]" [secret LATER];')


def test_every_program_is_reported(watched):
    script = (
        "cd /; env -i /bin/true 'a b'; (setsid nice true bg &) | cat; python -c 'import os; os.system(\":\")'"
    )
    watched.run(script).check()
    events = watched.audit().of("process")
    for argv in (["bash", "-c", "--", script], ["/bin/true", "a b"], ["true", "bg"], ["sh", "-c", ":"]):
        # Once each, though a search along PATH tries several.
        assert [[w for w in e.detail["argv"] if w != "--"] for e in events].count(
            [w for w in argv if w != "--"]
        ) == 1
    shell, env, true = (event.detail for event in events[:3])
    assert (true["program"], true["cwd"], true["pid"], true["parent"]) == (
        "/bin/true",
        "/",
        env["pid"],
        shell["pid"],
    )
    assert {event.source for event in events} == {"box"}


def test_static_programs_and_those_without_a_name_are_reported(watched):
    # ldconfig is linked statically on the usual systems. The other is run from memory, by execveat.
    hidden = "import ctypes, os; f = ctypes.CDLL(None).memfd_create(b'm', 0); "
    hidden += "os.write(f, open('/bin/true', 'rb').read()); os.execve(f, ['x'], {})"
    watched.run('env -i /sbin/ldconfig --version; python -c "$CODE"', env={"CODE": hidden}).check()
    assert ["/sbin/ldconfig", "--version"] in programs(watched)
    assert details(watched, "process")[-1]["program"].startswith("/memfd:m")


def test_none_of_many_short_programs_is_lost(watched):
    # Long arguments, so that the reports are more than the link's window holds.
    watched.run(f"seq 400 | xargs -P 8 -I @ /bin/true @ {'x' * 3500}").check()
    assert sorted(int(argv[1]) for argv in programs(watched) if argv[0] == "/bin/true") == list(range(1, 401))


def test_commands_behave_the_same_while_programs_are_watched(watched):
    plain = (
        "ls /proc/self/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status; [ $$ = $(cut -d' ' -f6 /proc/$$/stat) ]"
    )
    with Sandbox.create(watched.info.provider) as unwatched:
        assert watched.run(plain).check().stdout.split()[:4] == unwatched.run(plain).stdout.split()[:4]
    assert watched.run("yes | head -1; cat", stdin="in").output == "y\nin"
    assert watched.run(f": {'x' * 200_000}; echo long").stdout == "long\n"
    assert "/dev/pts/" in watched.spawn("tty < /dev/stdin; : < /dev/tty", pty=True).wait().check().stdout
    watched.files.write("text", "")
    outcomes = [watched.run([name]) for name in ("nope", "./nope", "./text")]
    assert [(done.exit_code, done.stderr.count("sandlot: ")) for done in outcomes] == [
        (127, 1),
        (127, 1),
        (126, 1),
    ]
    assert watched.run("sleep 60 & sleep 60", timeout=0.1).reason == "timeout"
    process = watched.spawn(["sleep", "60"])
    process.send_signal("SIGTERM")
    assert process.wait().exit_code == 128 + signal.SIGTERM


def test_watching_goes_on_after_snapshots_and_in_forks(sandlot_create, guard):
    box = sandlot_create(audit="processes")
    box.run("touch a")
    upper = box.aio._keeper.box.written()[0]
    snapshot = box.snapshot()
    # Watching must not make an idle box look busy, which would have it copied.
    assert box.aio._keeper.box.written() != [upper] and not list(upper.folder.glob("workspace/a"))
    box.run("/bin/true 1")
    box.rollback(snapshot)
    snapshot.delete()
    box.run(guard + "kill -9 -1; /bin/true 2")
    with box.fork(1) as (fork,):
        fork.run("/bin/true 3")
    assert [argv[1] for argv in programs(box) + programs(fork) if argv[0] == "/bin/true"] == ["1", "2", "3"]
    assert gaps(box.audit()) == ""


def test_watching_is_refused_where_it_cannot_be_had(sandlot_create):
    """A process can have only one seccomp listener over it, so a box within a watched box gets none."""
    outer = sandlot_create("subprocess", audit="processes")
    program = "import sandlot; sandlot.Sandbox.create('subprocess', audit='processes')"
    done = outer.run([sys.executable, "-c", program], env={"SANDLOT_HOME": os.environ["SANDLOT_HOME"]})
    assert 'Unsupported: audit="processes" is not possible in this box' in done.stderr


def test_what_a_box_reports_cannot_pass_for_the_hosts(sandlot_create, monkeypatch):
    lie = {
        "argv": ["x" * 99_999, 5, {}],
        "pid": 10**99,
        "cwd": [],
        "source": "host",
        "kind": "command",
        "of": 1,
    }
    monkeypatch.setattr("sandlot.boxes.link.guest_box.decode", lambda _: lie)
    box = sandlot_create(audit="processes")
    box.run("true")
    (event,) = box.audit().of("process")
    assert (event.source, event.detail["pid"], event.detail["cwd"]) == ("box", None, None)
    assert len(str(event.detail)) < 5000
    assert commands(box.audit()) == [("true", 0, "exited")]


def test_floods_push_out_nothing_but_their_own_kind(sandlot_create, serve, monkeypatch):
    monkeypatch.setattr(log, "SEGMENT", 8000)
    server = serve()
    box = sandlot_create(audit="processes", network=[server.host])
    for turn in range(3):
        box.run(f"touch {turn}; curl -s {server.url}/{turn}").check()
        box.run("for i in {1..80}; do /bin/true $i; done; curl -s 'http://refused.test/[1-60]' > /dev/null")
        for _ in range(80):
            box.files.exists("a")
    box.close()
    audit = box.audit()
    assert len(audit.of("command")) == 6
    assert [e.detail["path"] for e in audit.of("network") if e.detail["allowed"]] == ["/0", "/1", "/2"]
    assert len(Changes(box)()) == 3
    refused = [event for event in audit.of("network") if not event.detail["allowed"]]
    dropped = {
        event.detail["why"].split("log of ")[1].split()[0]: event.detail["dropped"]
        for event in audit.of("gap")
    }
    assert dropped.keys() == {"refused", "reports", "file"}
    assert (len(refused) + dropped["refused"], refused[0].detail["path"], refused[-1].detail["path"]) == (
        180,
        "/1",
        "/60",
    )
    assert len(stored(box)) < 8000 * 3 * 4


def test_the_log_outlives_a_crash_of_its_owner():
    program = """if True:
        import os, sandlot
        box = sandlot.Sandbox.create("bubblewrap")
        print(box.id, flush=True)
        box.spawn("sleep 60")
        box.run("exit 4")
        os.kill(os.getpid(), 9)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    audit = read(done.stdout.strip())
    assert commands(audit) == [("sleep 60", None, "unfinished"), ("exit 4", 4, "exited")]
    assert (audit.live, "breaks off here" in gaps(audit), "cut short" in audit.summary()) == (
        False,
        True,
        True,
    )


def test_a_kept_box_goes_on_in_the_same_log_after_its_keeper_is_killed(sandlot_create):
    box = sandlot_create(keep=True, audit="processes")
    assert Changes(box)("touch before") == ["created before"]
    box.spawn("sleep 60")
    kill_keeper(box)
    with contextlib.closing(Sandbox.attach(box.id)) as again:
        assert Changes(again)("rm before") == ["created before", "deleted before"]
        assert ["rm", "before"] in programs(again)
        audit = again.audit()
        again.destroy()
    assert [event.kind for event in audit.of("create", "gap")] == ["create", "gap", "create"]
    assert [reason for _, _, reason in commands(audit)] == ["exited", "unfinished", "exited"]


def test_python_cells_are_in_it_before_what_they_did(box):
    box.python("open('made', 'w').close(); 1 / 0")
    cell, file = box.audit().of("python", "file")
    assert (cell.detail["ok"], file.detail["path"]) == (False, "/workspace/made")
    assert "1 / 0 (ZeroDivisionError: division by zero, " in str(cell)


async def test_the_lasting_shell_shows_its_commands_and_not_its_variables(sandlot_create):
    box = sandlot_create(env={"AAA": "not-for-the-log", "zzz": "not-for-the-log"})
    await Shell(box).call({"command": "echo 'it is'; cd /"})
    (event,) = box.audit().of("command")
    assert " command echo 'it is'; cd / (exit 0, " in str(event)
    assert event.detail["output"] == "it is\n"
    assert "not-for-the-log" not in stored(box)


def test_a_box_cannot_reach_its_log(box):
    assert box.run(["ls", str(state_folder("audit") / box.id)]).exit_code != 0
    assert {path.stat().st_mode & 0o077 for path in (state_folder("audit") / box.id).iterdir()} == {0}


def test_it_says_what_it_does_not_observe(box, sandlot_create):
    assert 'audit="processes"' in box.audit().summary()
    (opening,) = details(sandlot_create("subprocess", audit="processes"), "create")
    assert [note.split()[0] for note in opening["unobserved"]] == ["File", "Network", "The"]


def test_the_level_is_checked_and_can_be_off(sandlot_create):
    with pytest.raises(InvalidArgument, match="Did you mean 'processes'"):
        sandlot_create(audit="process")
    with pytest.raises(InvalidArgument, match="audit must be"):
        sandlot_create(audit=["processes"])
    box = sandlot_create(audit=" OFF")
    box.run("touch a").check()
    with pytest.raises(Unsupported, match='audit="off"'):
        box.audit()
    assert not (state_folder("audit") / box.id).exists()


def test_a_secrets_new_value_is_kept_out_of_the_log_too(own_state):
    first, second = (Secret("KEY", f"dummy-{word}-value", ["a.test"]) for word in ("first", "second"))
    box = Sandbox.create(keep=True, secrets=[first])
    try:
        with Sandbox.attach(box.id, secrets=[second]) as again:
            again.run("echo dummy-first-value dummy-second-value")
            assert "-value" not in stored(again)
            assert details(again, "command")[-1]["command"] == "echo [secret KEY] [secret KEY]"
    finally:
        box.destroy()
