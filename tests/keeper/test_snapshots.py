"""Snapshots, rollbacks, forks and cached set-up, on real boxes."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlot import CommandFailed, Conflict, InvalidArgument, Sandbox, Secret, Snapshot, Unsupported
from sandlot.keeper.recipe import Recipe
from sandlot.network.access import AccessRequest
from sandlot.providers import Spec, discovery
from sandlot.providers.bubblewrap import box as _bubblewrap_box
from sandlot_testing.conformance._base import Sleep, eventually
from support.paths import STORED

ODDITIES = """
python -m venv --without-pip venv; echo a > one; ln one two; mkfifo pipe; ln -s nowhere link
echo a > locked; mkdir -p shut/in; chmod 0 locked shut; truncate -s 5G sparse; touch -d @1000 one
rm /usr/bin/yes /etc/hosts; rm -r /etc/alternatives; mkdir /etc/alternatives; touch /etc/alternatives/new
"""
LOOK = """
venv/bin/python -c 'print(42)'; stat -c '%n %F %a' pipe link locked shut; stat -c '%s %b' sparse
stat -c %Y one
[ one -ef two ] && echo linked; ls /etc/alternatives; ls /usr/bin/yes /etc/hosts 2>&1 | wc -l
"""
SEEN = (
    "42\npipe fifo 644\nlink symbolic link 777\nlocked regular file 0\nshut directory 0\n"
    "5368709120 0\n1000\nlinked\nnew\n2\n"
)


@pytest.fixture(autouse=True)
def _apart(own_state):
    pass


@pytest.fixture(params=["idle", "busy", "own disk"])
def subject(request, sandlot_create):
    """An idle box is snapshotted by a rename, and the others by a copy."""
    box = sandlot_create(**({"disk": "64MiB"} if request.param == "own disk" else {}))
    if request.param == "busy":
        box.spawn(str(Sleep()))
    return box


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)


def test_every_kind_of_file_survives(subject, sandlot_create, guard):
    subject.run(f"set -e; {guard}{ODDITIES}").check()
    snapshot = subject.snapshot()
    assert subject.run(LOOK).output == SEEN
    assert sandlot_create(snapshot=snapshot).run(LOOK).output == SEEN
    subject.run(guard + "rm -r venv one pipe; touch later")
    subject.rollback(snapshot)
    assert (subject.run(LOOK).output, subject.files.exists("later")) == (SEEN, False)


@pytest.mark.slow
def test_merged_layers_keep_what_was_deleted_deleted(subject, guard, monkeypatch):
    monkeypatch.setattr(_bubblewrap_box, "_MAX_LAYERS", 2)
    steps = [
        "mkdir -p d/old e; touch d/old/a gone f",
        ODDITIES,
        "rm -r d gone e f",
        "mkdir d f; touch d/new e",
        ":",
    ]
    for step in steps:
        subject.run(guard + step).check()
        subject.rollback(subject.snapshot())
    assert subject.run(LOOK + "find d e f gone -printf '%p %y '").stdout == SEEN + "d d d/new f e f f d "


def test_a_busy_box_is_caught_at_one_moment_and_goes_on(box, sandlot_create):
    count = """
import os
for n in range(10**7):
    for name in ("a", "z"):
        os.pwrite(fd := os.open(name, os.O_WRONLY | os.O_CREAT), b"%09d" % n, 0)
        os.close(fd)
"""
    box.files.write("middle", bytes(20_000_000))
    writer, stopped = box.spawn(["python", "-c", count], timeout=100), box.spawn("kill -STOP $$; touch woke")
    assert eventually(
        lambda: box.files.exists("z") and "T" in box.run("cut -d' ' -f3 /proc/[0-9]*/stat").stdout
    )
    for _ in range(5):
        first, last = map(
            int, sandlot_create(snapshot=box.snapshot()).run("cat a; echo; cat z").stdout.split()
        )
        assert first - last in (0, 1)
    assert eventually(lambda: int(box.files.read("a")) > first)
    assert (writer.result, stopped.result, box.files.exists("woke")) == (None, None, False)


def test_calls_go_on_around_snapshots(box):
    def work(n):
        box.files.write(f"f{n}", str(n))
        return box.run(f"cat f{n}").check().stdout

    with ThreadPoolExecutor(3) as pool:
        snapshots = [pool.submit(box.snapshot) for _ in range(6)]
        assert list(pool.map(work, range(60))) == [str(n) for n in range(60)]
    assert len({snapshot.result().id for snapshot in snapshots}) == 6


def test_an_idle_box_keeps_all_that_it_had(sandlot_create, serve, tmp_path):
    server = serve()
    (tmp_path / "a").write_text("a")
    box = sandlot_create(network=[server.host], env={"A": "a"}, mounts={"/data": tmp_path}, pids=50)
    shared, old = box.share(tmp_path / "a"), box.spawn("true")
    old.wait()
    before = box.id, box.info
    box.snapshot()
    fresh = box.spawn("read")
    old.kill()
    assert (
        box.run(f"echo $A; cat /data/a {shared}; curl -sfo /dev/null {server.url}").check().stdout == "a\naa"
    )
    assert ((box.id, box.info), fresh.result) == (before, None)
    fresh.kill()
    box.run("echo a > /dev/shm/a")
    box.snapshot()
    assert box.files.exists("/dev/shm/a")


def test_rollback_ends_every_process(box):
    snapshot, sleep = box.snapshot(), Sleep()
    process = box.spawn(f"setsid {sleep} & wait")
    assert eventually(lambda: sleep.count(box))
    box.rollback(snapshot.id)
    assert (process.wait().reason, sleep.count_on_host()) == ("signal", 0)


@pytest.mark.slow
def test_rollback_after_deleting_everything(box, sandlot_create, guard):
    box.files.write("a", "precious")
    before = box.snapshot()
    # The rest of /usr would only take a minute longer.
    everything = "/[!u]* /usr/*bin /usr/lib64 /usr/lib/*-linux-*/lib[a-f]*"
    assert box.run(guard + f"rm -rf {everything} 2>&-", timeout=120).exit_code != 99
    assert not box.run("true").ok
    ruined = sandlot_create(snapshot=box.snapshot())
    assert ruined.files.list() == []
    box.rollback(before)
    assert box.run("python -c 'print(open(\"a\").read())'").stdout == "precious\n"


def test_nothing_that_a_tenant_does_keeps_a_snapshot_from_booting(sandlot_create, tmp_path, guard):
    box = sandlot_create(mounts={"/workspace/in/data": tmp_path})
    box.run(guard + "mv in out; ln -s /etc in; echo /no/such > /etc/ld.so.preload; chmod 0 /opt").check()
    box.snapshot()
    assert (box.files.stat("in/data").is_dir, box.files.stat("in.moved").link_target) == (True, "/etc")


@pytest.mark.slow
def test_hundreds_in_a_row(box, sandlot_create):
    taken = []
    for n in range(220):
        box.files.write(f"f{n}", "")
        taken.append(box.snapshot())
    assert [len(sandlot_create(snapshot=taken[n]).files.list()) for n in (0, 100, 219)] == [1, 101, 220]


class TestKeeping:
    def test_they_are_named_listed_and_deleted(self, box, own_state):
        first, second = box.snapshot(name="base 1"), box.snapshot()
        assert (Snapshot.list(), Snapshot.get("base 1")) == ([first, second], first)
        with pytest.raises(Conflict, match="'base 1' already"):
            box.snapshot(name="base 1")
        with pytest.raises(InvalidArgument, match="Did you mean 'base 1'"):
            box.rollback("base1")
        with pytest.raises(InvalidArgument, match="name="):
            box.snapshot(name="a\x1b")
        for snapshot in (first, first, second):
            snapshot.delete()
        with pytest.raises(InvalidArgument, match="deleted"):
            Sandbox.create(snapshot=first)
        box.close()
        assert (Snapshot.list(), os.listdir(own_state / "layers"), os.listdir(own_state / "boxes")) == (
            [],
            [],
            [],
        )

    def test_deleting_one_spares_what_came_from_it(self, sandlot_create):
        with Sandbox.create() as first:
            first.files.write("a", "a")
            parent = first.snapshot()
        box = sandlot_create(snapshot=parent)
        parent.delete()
        child = box.snapshot()
        box.close()
        assert sandlot_create(snapshot=child).files.read("a") == b"a"

    def test_they_outlive_a_killed_owner_and_its_forks_do_not(self, sandlot_create, own_state):
        script = """
import os, sandlot
box = sandlot.Sandbox.create()
box.files.write("a", "kept")
box.snapshot(name="last")
box.files.write("a", "lost")
box.fork(2)
os.kill(os.getpid(), 9)
"""
        assert python(script).returncode == -9
        assert sandlot_create(snapshot="last").files.read("a") == b"kept"
        assert eventually(lambda: Sandbox.create().close() or len(os.listdir(own_state / "layers")) == 1)

    def test_format_1_opens(self, sandlot_create, own_state):
        (layer := own_state / "layers/0123456789abcdef").mkdir(parents=True)
        for name in ("root/workspace", "usr"):
            (layer / name).mkdir(parents=True)
        (layer / "root/workspace/a").write_text("from format 1")
        (layer / "ref").touch()
        (own_state / "snapshots").mkdir()
        shutil.copy(STORED / "snapshot-0123456789ab.json", own_state / "snapshots")
        assert sandlot_create(snapshot="first format").files.read_text("a") == "from format 1"

    def test_a_record_from_a_later_version_protects_every_layer(self, box, own_state):
        snapshot = box.snapshot()
        record = own_state / f"snapshots/{snapshot.id}.json"
        record.write_text(json.dumps({"format": 2}))
        box.close()
        assert (Snapshot.list(), len(os.listdir(own_state / "layers"))) == ([], 1)
        with pytest.raises(Unsupported, match="later sandlot"):
            Sandbox.create(snapshot=snapshot.id)

    def test_a_provider_without_them_says_so(self, sandlot_create):
        box = sandlot_create("subprocess")
        for call in (box.snapshot, lambda: box.fork(1), lambda: Sandbox.create("subprocess", setup="true")):
            with pytest.raises(Unsupported, match="snapshots"):
                call()


class TestFork:
    def test_forks_are_apart_and_outlive_their_parent(self, subject, own_state):
        subject.files.write("a", "parent")
        with subject.fork(3) as forks:
            assert (len({box.id for box in (subject, *forks)}), forks[0].info) == (4, subject.info)
            forks[0].files.write("a", "first")
            assert subject.files.read("a") == b"parent"
            subject.close()
            assert [fork.run("cat a").stdout for fork in forks] == ["first", "parent", "parent"]
            with forks[0].fork(1) as (grandchild,):
                assert grandchild.files.read("a") == b"first"
        assert (os.listdir(own_state / "boxes"), os.listdir(own_state / "layers"), Snapshot.list()) == (
            [],
            [],
            [],
        )

    async def test_a_cancelled_fork_leaves_only_the_parent(self, box, own_state):
        for delay in (0, 0.005, 0.03):
            task = asyncio.create_task(box.aio.fork(3))
            await asyncio.sleep(delay)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                async with await task:
                    pass
            assert (os.listdir(own_state / "boxes"), box.run("true").ok) == ([box.id], True)

    def test_the_policy_is_inherited_but_no_grant(self, sandlot_create, serve):
        listed, secrets, granted = serve(), serve(), serve()
        box = sandlot_create(network=[listed.host], secrets=[Secret("KEY", "real-value", [secrets.host])])
        box.run("echo $KEY > saved")

        def reached(fork):
            ask = 'curl -sfo /dev/null -H "A: $(cat saved)" '
            return [fork.run(ask + server.url).ok for server in (listed, secrets, granted)]

        with box.grant(network=[granted.host]), box.fork(1) as (fork,):
            assert (reached(fork), secrets.header("A")) == ([True, True, False], "real-value")
        with box.fork(1, network=[listed.host]) as (fork,):
            assert (reached(fork), fork.info.secrets) == ([True, False, False], {})
        with box.fork(1, network=[secrets.host]) as (fork,):
            assert (reached(fork), fork.info.secrets) == ([False, True, False], {"KEY": "host"})
        with box.fork(1, network="none") as (fork,):
            assert (reached(fork), fork.info.network) == ([False] * 3, "none")

    @pytest.mark.parametrize(
        ("parent", "child"),
        [
            (None, "a.test"),
            ("a.test:80", "a.test"),
            ("*.a.test", "a.test"),
            ("*.a.test", "*.test"),
            ("a.test", "public"),
        ],
    )
    def test_it_cannot_be_widened(self, sandlot_create, parent, child):
        with pytest.raises(InvalidArgument, match="not widen"):
            sandlot_create(network=parent).fork(1, network=child)

    def test_naming_a_host_wins_no_private_address(self, sandlot_create, serve):
        server = serve()
        with sandlot_create(network=["*.app.test"]).fork(1, network=["inner.app.test"]) as (fork,):
            assert "private address" in fork.run(f"curl inner.app.test:{server.port}").stdout


class TestSetUp:
    @pytest.mark.slow
    def test_packages_are_installed_once_and_the_network_is_closed(self, sandlot_create):
        arguments = {"packages": ["six"], "setup": "pip install -q iniconfig; date +%N > stamp; sleep 99 &"}
        first, second = sandlot_create(**arguments), sandlot_create(**arguments)
        for box in (first, second):
            assert (
                box.run("python -c 'import six, iniconfig'; echo /proc/[0-9]*").check().stdout.count("/proc")
                == 2
            )
            assert (box.info.network, box.run("pip download --retries 0 idna").ok) == ("none", False)
        assert first.files.read("stamp") == second.files.read("stamp")

    @pytest.mark.slow
    def test_many_at_once_do_it_once_and_deleting_the_snapshot_does_it_anew(self, sandlot_create):
        def stamp(_=None):
            return sandlot_create(setup="date +%N > stamp").files.read("stamp")

        with ThreadPoolExecutor(4) as pool:
            (only,) = set(pool.map(stamp, range(4)))
        (cached,) = Snapshot.list()
        cached.delete()
        assert stamp() != only

    def test_a_placeholder_that_it_saved_is_good_in_every_box(self, sandlot_create):
        for _ in range(2):
            box = sandlot_create(setup="echo $KEY > saved", secrets=[Secret("KEY", "real-value", ["a.test"])])
            assert box.run("echo $KEY | cmp - saved").ok

    def test_another_env_is_another_set_up(self, sandlot_create):
        made = [
            sandlot_create(setup="printf $A > a", env={"A": value}).files.read_text("a") for value in "12"
        ]
        assert made == ["1", "2"]

    @pytest.mark.parametrize("suffix", ["", "-and-more-that-makes-it-long"])
    @pytest.mark.slow
    def test_it_is_not_shared_between_secrets_or_policies(self, sandlot_create, serve, suffix):
        server = serve(lambda request: request.answer(request.headers["X-Key"][:2].encode()))
        setup = f'curl -sf --noproxy "" -H "X-Key: $KEY-" {server.url}/me > me; true'

        def key(value, **more):
            return {"secrets": [Secret("KEY", value + suffix, [server.host], **more)]}

        cases = [key("alice"), key("bob"), {"network": "none"}, {"network": [server.host]}]
        cases += [key("alice", methods=["POST"]), key("alice")]
        got = [sandlot_create(setup=setup, **case).files.read_text("me") for case in cases]
        assert (got, len(server.seen)) == (["al", "bo", "", "-", "", "al"], 3)

    def test_it_is_not_shared_between_engines_accounts_or_mirrors(self, monkeypatch):
        def identify(provider, **options):
            recipe = Recipe((), "true", AccessRequest())
            return recipe.family(discovery.load(provider), Spec(options=options))

        assert identify("docker") == identify("docker", pull=True) != identify("docker", host="unix:///b")
        for provider, name in [
            ("docker", "DOCKER_HOST"),
            ("e2b", "E2B_API_KEY"),
            ("daytona", "DAYTONA_API_KEY"),
            ("modal", "MODAL_TOKEN_ID"),
            ("bubblewrap", "PIP_INDEX_URL"),
        ]:
            before = identify(provider)
            monkeypatch.setenv(name, "unix:///other")
            assert identify(provider) != before

    @pytest.mark.slow
    def test_nothing_stored_confirms_a_guess_at_a_short_secret(self):
        program = """import sys; from sandlot import *
for keep in (False, True) if sys.argv[1] == "postgres" else (False,):
    Sandbox.create(setup="true", keep=keep, secrets=[Secret("KEY", sys.argv[1], ["a.test"])]).destroy()"""

        def cached_after(value):
            subprocess.run([sys.executable, "-c", program, value], check=True)
            (snapshot,) = Snapshot.list()
            return snapshot.id

        assert cached_after("postgres") != cached_after("postgres")
        long = "a-token-of-the-usual-length"
        assert cached_after(long) == cached_after(long)

    def test_an_id_is_of_no_use_without_the_state_folder(self, tmp_path, monkeypatch):
        def identify(home):
            monkeypatch.setenv("SANDLOT_HOME", str(tmp_path / home))
            return Recipe((), "true", AccessRequest()).family(discovery.load("bubblewrap"), Spec())

        assert identify("a") == identify("a") != identify("b")

    def test_a_failure_leaves_nothing(self, own_state):
        with pytest.raises(CommandFailed, match=r"(?s)setup failed.*half way"):
            Sandbox.create(setup="touch a; echo half way; exit 1")
        with pytest.raises(InvalidArgument, match="packages: '--index-url'"):
            Sandbox.create(packages=["--index-url"])
        assert (os.listdir(own_state / "boxes"), Snapshot.list()) == ([], [])
