"""What a box's root and its other users may do, and the walls that hold all the same.

`scripts/test` runs these as root, as a user with subordinate ids, and as a user with none.
"""

import os
import shutil
import socket
import stat
import subprocess

import pytest

from sandlot import InvalidArgument, Sandbox, Unsupported
from sandlot.base.loop import on_loop, run_sync
from sandlot.providers import discovery
from sandlot.providers.bubblewrap import users_on_host
from sandlot.providers.local import jail
from sandlot.state import subordinate_ids
from sandlot_testing.conformance._base import Sleep, eventually
from support import images
from support.command_line import output
from support.images import entry, folder
from support.kept import elsewhere, kill_keeper

AS_BOB = "setpriv --reuid 1234 --regid 1234 --clear-groups"
TREE = (
    "mkdir -p own/sub shut && echo a > own/sub/f && cp /bin/true own/tool && echo b > shut/f"
    " && chown -R 1234:99 own && chmod 2750 own && chmod 700 own/sub && chmod 4755 own/tool && chmod 0 shut"
)
LISTING = "stat -c '%n %u:%g %a' own own/sub own/sub/f own/tool shut"


def host_has_ids():
    if os.geteuid() == 0:
        return jail.has_spare_ids()
    try:
        return bool(subordinate_ids.mappers())
    except subordinate_ids.NotMapped:
        return False


REAL = host_has_ids()
real_users = pytest.mark.skipif(not REAL, reason="this user has no subordinate ids")


def expected_listing():
    owner = "1234:99" if REAL else "0:0"
    modes = {"own": 2750, "own/sub": 700, "own/sub/f": 644, "own/tool": 4755}
    return "".join(f"{name} {owner} {mode}\n" for name, mode in modes.items()) + "shut 0:0 0\n"


def out(box, command):
    return box.run(command).check().stdout


def break_newgidmap(folder, monkeypatch):
    (folder / "newgidmap").write_text("#!/bin/sh\necho no way >&2; exit 1\n")
    (folder / "newgidmap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


@pytest.fixture
def one_id(monkeypatch):
    """Call it, and later boxes of this process have one id, as on a host that can map no more."""

    def refuse():
        raise subordinate_ids.NotMapped("newuidmap is not installed")

    def switch(patch=monkeypatch):
        patch.setattr(subordinate_ids, "mappers", refuse)
        patch.setattr(jail, "has_spare_ids", lambda: False)
        patch.setattr(discovery.load("bubblewrap"), "_launchers", {})

    return switch


class TestRoot:
    def test_it_passes_over_modes(self, box):
        script = "mkdir -p a/b && echo 1 > a/b/c && chmod -R 0 a && cat a/b/c && rm -rf a && ls -A"
        assert out(box, script) == "1\n"

    def test_any_user_listens_on_a_low_port(self, box):
        listen = """/usr/bin/env python -c 'import socket; socket.create_server(("", 80))'"""
        box.run(f"{listen} && {AS_BOB} {listen}").check()

    def test_chroot_leads_no_higher_than_the_boxs_root(self, box):
        climb = "import os; os.mkdir('j'); os.chroot('j'); os.chdir('../' * 20); os.chroot('.')"
        assert out(box, ["python", "-c", f"{climb}; print(open('/etc/hostname').read())"]) == "sandlot\n\n"

    @pytest.mark.parametrize(
        "attempt",
        [
            "unshare -Ur true",
            "unshare -n true",
            "mount -t tmpfs none /mnt",
            "mount -o remount,rw /opt/sandlot",
            "hostname other",
            "mknod disk b 8 0",
            "echo 9 > /proc/sys/user/max_user_namespaces",
            "chmod 666 /dev/null",
            "python -c 'import socket as s; s.socket(s.AF_INET, s.SOCK_RAW, 1)'",
            # SIOCSIFFLAGS, to take the loopback interface down.
            """python -c 'import fcntl, socket; fcntl.ioctl(socket.socket(), 0x8914, b"lo" + bytes(38))'""",
        ],
    )
    def test_what_it_may_not_do(self, box, attempt):
        result = box.run(attempt)
        assert result.exit_code not in (0, 127), result.output

    def test_boxes_share_no_user_namespace(self, sandlot_create):
        assert len({out(sandlot_create(), "readlink /proc/self/ns/user") for _ in range(2)}) == 2


class TestTheGuest:
    @pytest.mark.parametrize(
        "attempt",
        [
            "renice 19 1",
            "taskset -p 1 1",
            "chrt --idle -p 0 1",
            "ionice -c 3 -p 1",
            "prlimit --pid 1 --nofile=1",
            "cat /proc/1/environ",
            "head -c1 /proc/1/mem",
            "ls /proc/1/root/",
            "python -c 'import ctypes; exit(-ctypes.CDLL(None).ptrace(0x4206, 1, 0, 0))'",
        ],
    )
    def test_root_cannot_read_trace_or_starve_it(self, box, attempt):
        assert box.run(attempt).exit_code == 1 + attempt.startswith("ls")

    def test_root_cannot_signal_it(self, box, guard):
        box.run(guard + "kill -STOP 1; kill -TERM 1; kill -KILL 1").check()
        assert out(box, "echo alive") == "alive\n"


class TestMounts:
    @pytest.fixture
    def data(self, tmp_path):
        (data := tmp_path / "data" / "deep").mkdir(parents=True)
        (data / "shut").mkdir()
        for name in ("open", "secret", "shut/secret"):
            (data / name).write_text(name)
        for name in ("secret", "shut"):
            (data / name).chmod(0)
        yield data.parent
        (data / "shut").chmod(0o700)

    def test_root_changes_nothing(self, sandlot_create, data):
        box = sandlot_create(mounts={"/data": data})
        shared = box.share(data / "deep/open")
        for path in ("/data/deep/open", shared):
            for attempt in ("echo x >> {}", "chmod 777 {}", "rm {}", "touch {}", "ln {} /tmp/link"):
                assert not box.run(attempt.format(path)).ok
            box.run(f"chown 1234 {path}")
        status = (data / "deep/open").stat()
        assert ((data / "deep/open").read_text(), status.st_uid) == ("open", os.geteuid())

    def test_what_its_mode_hides_stays_hidden(self, sandlot_create, data):
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(str(data / "s"))
            server.listen()
            (data / "s").chmod(0o400)
            box = sandlot_create(mounts={"/data": data, "/one": data / "deep/secret"})
            dial = "import socket; socket.socket(socket.AF_UNIX).connect('/data/s')"
            with box.fork(1) as (fork,):
                for each in (box, fork):
                    assert each.run("cd /data/deep; cat open secret shut/secret /one").stdout == "open"
                    assert not each.run(["python", "-c", dial]).ok

    def test_too_much_to_hide_is_refused(self, data, monkeypatch):
        monkeypatch.setattr(users_on_host, "_MAX_HIDDEN", 1)
        with pytest.raises(Unsupported, match="files that their permissions hide"):
            Sandbox.create(mounts={"/data": data})

    @pytest.mark.skipif(os.geteuid() == 0, reason="root may read any file")
    def test_a_file_that_the_user_cannot_read_is_not_shared(self, box, data):
        with pytest.raises(InvalidArgument, match="Permission denied"):
            box.share(data / "deep/secret")

    @real_users
    def test_another_users_private_files_stay_so(self, sandlot_create, tmp_path):
        (volume := tmp_path / "data" / "volume").mkdir(0o700, parents=True)
        (volume / "rows").write_text("rows")
        give = ["chown", "-R", "999:999", str(volume)]
        assert subordinate_ids.run(give) is not None if os.geteuid() else subprocess.call(give) == 0
        try:
            box = sandlot_create(mounts={"/data": volume.parent})
            read = "cat /data/volume/rows"
            assert box.run(f"{read}; setpriv --reuid 999 {read}").stdout == ""
        finally:
            subordinate_ids.run(["rm", "-r", str(volume)])


@real_users
class TestRealUsers:
    def test_they_are_kept_apart(self, box):
        box.run("useradd -m bob && echo secret > /root/f && chmod 600 /root/f").check()
        assert (
            out(box, "su bob -c 'id -un; touch ~/a; stat -c %U ~/a'; runuser -u bob -- id -un") == "bob\n" * 3
        )
        for attempt in (
            "cat /root/f",
            "touch /etc/x",
            "chown 0 /tmp",
            "kill -0 $PPID",
            "setpriv --reuid 0 id",
        ):
            assert not box.run(f"{AS_BOB} sh -c '{attempt}'; exit $?").ok
        assert (
            out(box, f"{AS_BOB} grep -E 'Cap(Prm|Eff|Amb)' /proc/self/status").split()[1::2] == ["0" * 16] * 3
        )

    def test_none_is_an_account_of_the_hosts(self, box, boxes):
        box.run("touch a b && chown 1:1 a && chown 65535:65535 b").check()
        assert "Invalid argument" in box.run("chown 65536 a").stderr
        ids = users_on_host.HostIds.subordinate() if os.geteuid() else users_on_host.HostIds.after(2 * 10**9)
        owners = [(boxes / box.id / "layer/root/workspace" / name).stat().st_uid for name in "ab"]
        assert owners == [ids.users[0][0], ids.users[-1][-1]]

    def test_a_timeout_a_kill_and_the_end_reach_them(self, box):
        first, second, third = Sleep(), Sleep(), Sleep()
        assert box.run(f"{AS_BOB} setsid {first} & wait", timeout=0.5).reason == "timeout"
        assert first.count_on_host() == 0
        process = box.spawn(f"{AS_BOB} setsid {second} & wait")
        box.spawn(f"{AS_BOB} {third}")
        assert eventually(lambda: second.count_on_host() == third.count_on_host() == 1)
        process.kill()
        assert eventually(lambda: second.count_on_host() == 0)
        box.close()
        assert third.count_on_host() == 0

    def test_a_snapshot_pauses_them(self, box):
        # A copy that is not of one moment would have b ahead of a.
        count = "i=0; while :; do i=$((i+1)); echo $i > t; mv t a; echo $i > t; mv t b; done"
        box.run("mkdir -m 777 d && head -c 30M /dev/urandom > d/aa").check()
        box.spawn(f"cd d; {AS_BOB} sh -c '{count}'")
        assert eventually(lambda: box.files.exists("d/b"))
        with box.fork(1) as (fork,):
            first, second = map(int, out(fork, "cat d/a d/b").split())
        assert first - second in (0, 1)

    def test_the_memory_watch_reaches_them(self, sandlot_create, guard):
        box = sandlot_create(memory="100MiB", approximate_limits=True, options={"cgroups": False})
        hog = "python -c 'import time; a = b\"x\" * (300 << 20); time.sleep(20)'"
        assert box.run(f"{guard}{AS_BOB} {hog}").reason == "memory"

    def test_the_output_of_their_filters_is_waited_for(self, box):
        assert box.run("exec > >(sleep 0.3; sort); echo b; echo a", user="1234").stdout == "a\nb\n"

    def test_they_share_one_limit_on_processes(self, sandlot_create, guard):
        box = sandlot_create(pids=30, options={"cgroups": False})
        script = """
import os, time
for uid in range(1, 61):
    try:
        if not os.fork():
            os.setuid(uid)
            time.sleep(20)
    except BlockingIOError:
        break
    while os.stat(f"/proc/{max(int(n) for n in os.listdir('/proc') if n.isdigit())}").st_uid != uid:
        time.sleep(0.001)
print(uid)
"""
        box.files.write("many.py", script)
        assert 20 < int(out(box, f"{guard}exec python many.py")) <= 30


class TestOneId:
    def test_changes_of_owner_and_user_succeed_and_box_info_says_so(self, sandlot_create, one_id):
        one_id()
        box = sandlot_create()
        assert box.info.users == "approximate"
        calls = "os.setgroups([5]); os.setgid(5); os.setresgid(5, 5, 5); os.setreuid(5, 5); os.setuid(5)"
        box.run(["python", "-c", f"import os; {calls}"]).check()
        script = (
            "useradd -m bob && install -o bob -g 50 -d a && tar cf t --owner=7 a && tar xf t && cp -a a b"
        )
        assert out(box, f"{script} && stat -c %u a b") == "0\n0\n"

    def test_the_doctor_gives_the_reason(self, one_id):
        one_id()
        provider = discovery.load("bubblewrap")
        (users,) = [check for check in run_sync(on_loop(provider.check())) if check.name == "users"]
        assert users.status == "warning"
        assert ("newuidmap" if os.geteuid() else "user namespace") in users.remedy

    @real_users
    def test_a_snapshot_opens_unless_it_has_other_users_files(self, sandlot_create, one_id):
        box = sandlot_create()
        box.run("echo a > f").check()
        plain = box.snapshot()
        box.run("chown 1234 f").check()
        owned = box.snapshot()
        one_id()
        other = sandlot_create(snapshot=plain)
        for attempt in (lambda: sandlot_create(snapshot=owned), lambda: other.rollback(owned)):
            with pytest.raises(Unsupported, match=r"'workspace/f'.*have one user, since"):
                attempt()
        assert out(other, "echo b >> f; cat f") == "a\nb\n"
        plain.delete()
        owned.delete()

    @real_users
    @pytest.mark.skipif(os.geteuid() == 0, reason="a keeper is another process, and root's has every id")
    def test_a_kept_box_says_why_it_cannot_start_and_stays_whole(self, own_state, tmp_path, monkeypatch):
        box = Sandbox.create(keep=True)
        try:
            box.run(TREE).check()
            kill_keeper(box)
            with monkeypatch.context() as patch:
                break_newgidmap(tmp_path, patch)
                with pytest.raises(Unsupported, match="have one user, since no way"):
                    Sandbox.attach(box.id)
            assert out(Sandbox.attach(box.id), LISTING) == expected_listing()
        finally:
            Sandbox.remove(box.id)

    @real_users
    def test_its_snapshot_opens_with_real_users(self, sandlot_create, one_id, monkeypatch):
        with monkeypatch.context() as patch:
            one_id(patch)
            snapshot = sandlot_create(setup="echo a > f").snapshot()
        assert out(sandlot_create(snapshot=snapshot), "chown 1234 f; stat -c %u f") == "1234\n"
        snapshot.delete()


class TestOwnersLast:
    @pytest.mark.parametrize("busy", [False, True], ids=["renamed", "copied"])
    def test_through_a_fork_and_a_rollback(self, box, busy):
        box.run(f"{TREE} && chown 1234 / /usr && chmod 1711 /").check()
        if busy:
            box.spawn("sleep 100")
        snapshot = box.snapshot()
        with box.fork(1) as (fork,):
            box.run("chown -R 0:0 own; chmod -R 777 own shut").check()
            box.rollback(snapshot)
            for each in (box, fork):
                assert out(each, LISTING) == expected_listing()
                assert out(each, "stat -c %u:%a /") == f"{1234 * REAL}:1711\n"
        snapshot.delete()

    def test_through_a_merge(self, box, monkeypatch):
        monkeypatch.setattr("sandlot.providers.bubblewrap.box._MAX_LAYERS", 2)
        # CAP_NET_BIND_SERVICE.
        capability = "os.{}xattr('own/sub/f', 'security.capability'{})"
        value = ", bytes.fromhex('0100000200040000' + '0' * 24)"
        for step in ("touch a", TREE, f'python -c "import os; {capability.format("set", value)}"'):
            box.run(step).check()
            box.snapshot().delete()
        box.spawn("sleep 100")
        box.run("touch own/sub/f").check()
        with box.fork(1) as (fork,):
            assert out(fork, LISTING) == expected_listing()
            assert (
                out(fork, ["python", "-c", f"import os; print({capability.format('get', '')}[5])"]) == "4\n"
            )

    def test_through_a_kept_boxs_restart_and_nothing_is_left(self, own_state):
        box = Sandbox.create(keep=True)
        try:
            box.run(TREE).check()
            box.snapshot().delete()
            box.run("chown 1234 /workspace; cp -a own more").check()
            kill_keeper(box)
            assert out(Sandbox.attach(box.id), LISTING) == expected_listing()
        finally:
            Sandbox.remove(box.id)
        output("gc")
        assert [*own_state.glob("boxes/*"), *own_state.glob("layers/*")] == []


class TestNothingIsLeftOrMissed:
    def test_after_a_crash(self, own_state):
        program = "b = Sandbox.create(); b.run(args[0]).check(); b.fork(1); b.run('cp -a own more')"
        owner = elsewhere(f"{program}; print(flush=True); input()", TREE, wait=False)
        with owner:
            owner.stdout.readline()
            owner.kill()
        assert list(own_state.glob("layers/*"))

        def cleared():
            output("gc")
            return not [*own_state.glob("boxes/*"), *own_state.glob("layers/*")]

        assert eventually(cleared)

    def test_the_disk_watch_sees_into_closed_folders(self, sandlot_create, guard, monkeypatch):
        monkeypatch.setattr("sandlot.providers.bubblewrap.provider._DEFAULT_DISK", 64 << 20)
        box = sandlot_create()
        box.run("mkdir -m 0 shut && mkdir -m 700 shut/own && chown 1234 shut/own").check()
        # Many files, since one is capped at the limit itself.
        fill = "for i in $(seq 100); do head -c 8M /dev/zero > f$i; sleep 0.05; done; sleep 20"
        assert box.run(f"{guard}cd shut/own && {AS_BOB} sh -c '{fill}'").reason == "disk"

    def test_the_audit_sees_into_closed_folders(self, sandlot_create):
        box = sandlot_create(audit=True)
        box.run(TREE).check()
        paths = {event.detail["path"] for event in box.audit().of("file")}
        assert {"/workspace/own/sub/f", "/workspace/shut/f"} <= paths
        assert not box.audit().of("gap")


@pytest.mark.needs("skopeo", "umoci")
class TestImages:
    @pytest.fixture
    def image(self, tmp_path, own_state):
        layer = [
            folder("data", 0o2700, uid=999, gid=70),
            entry("data/rows", b"rows", mode=0o400, uid=999, gid=70),
            entry("tool", b"x", mode=0o6755, uid=999),
            entry("far", uid=200_000, gid=300),
        ]
        return images.layout(tmp_path / "image", images.busybox(), layer)

    def test_they_keep_their_owners_and_lose_their_setuid_bits(self, image, own_state):
        with Sandbox.create(image=image) as box:
            listing = out(box, "stat -c '%u:%g %a' /data /data/rows /tool /far").splitlines()
            assert box.run("echo more >> /data/rows", user="999:70").ok != REAL
            (tool,) = own_state.glob("images/*/root/tool")
            assert not tool.stat().st_mode & (stat.S_ISUID | stat.S_ISGID)
        real = ["999:70 700", "999:70 400", "999:0 755", "65534:300 644"]
        assert listing == (real if REAL else ["0:0 700", "0:0 600", "0:0 755", "0:0 644"])
        output("gc")
        assert list(own_state.glob("images/*")) == []

    @pytest.mark.skipif(os.geteuid() != 0, reason="only root can make such a folder")
    def test_so_does_a_folder(self, tmp_path, own_state):
        (root := tmp_path / "root").mkdir()
        subprocess.run(["tar", "x", "-C", root], input=images.tar(images.busybox()), check=True)
        (root / "data").mkdir(0o700)
        shutil.chown(root / "data", 999, 70)
        with Sandbox.create(image=str(root)) as box:
            assert out(box, "stat -c '%u:%g %a' /data /bin") == "999:70 700\n0:0 755\n"


class TestSubordinateIds:
    @pytest.fixture
    def ranges(self, monkeypatch):
        def ranges(text):
            with monkeypatch.context() as patch:
                patch.setattr("pathlib.Path.read_text", lambda *_: text)
                patch.setattr(os, "geteuid", lambda: 4321)
                return subordinate_ids.ranges("uid")

        return ranges

    def test_several_lines_add_up(self, ranges):
        text = (
            "# note\nother:1:9\n4321:100000:1000\r\n4321:100500:9\n4321:4000:400\n4321:x:1\n4321:300000:99999"
        )
        assert ranges(text) == [(0, 4321, 1), (1, 100000, 1000), (1001, 300000, 64535)]

    @pytest.mark.parametrize(("text", "has"), [("", "no"), ("4321:100000:1000\n", "1000")])
    def test_too_few_are_named(self, ranges, text, has):
        with pytest.raises(subordinate_ids.NotMapped, match=f"/etc/subuid gives this user {has} ids"):
            ranges(text)

    @pytest.mark.skipif(os.geteuid() == 0 or not REAL, reason="needs a user with subordinate ids")
    def test_a_newuidmap_that_fails_leaves_one_id(self, sandlot_create, tmp_path, monkeypatch):
        break_newgidmap(tmp_path, monkeypatch)
        monkeypatch.setattr(discovery.load("bubblewrap"), "_launchers", {})
        assert sandlot_create().info.users == "approximate"
