"""The walls and the furniture of a bubblewrap box."""

import errno
import os
import platform
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandlot import InvalidArgument, Sandbox, SandboxGone, Unavailable
from sandlot.providers import discovery
from sandlot.providers.bubblewrap import host, layout
from sandlot.providers.local import jail
from sandlot_testing.conformance._base import Sleep, eventually
from support.programs import require
from support.wheels import make_wheel


def host_pid(sleep):
    def find():
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                if path.read_bytes() == f"sleep\0{sleep.seconds}\0".encode():
                    return int(path.parent.name)
            except OSError:
                continue
        return None

    assert eventually(find)
    return find()


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def test_it_is_the_default():
    with Sandbox.create() as box:
        assert (box.info.provider, box.info.isolation, box.info.network) == (
            "bubblewrap",
            "namespace",
            "none",
        )
        assert box.workdir == "/workspace"


def test_the_host_sees_an_unprivileged_process_in_its_own_namespaces(box):
    sleep = Sleep()
    box.spawn(str(sleep))
    pid = host_pid(sleep)
    seen = status(pid)
    assert "0" not in seen["Uid"] + seen["Gid"] + seen["Groups"]
    # Docker's 0xa80425fb, less NET_RAW, MKNOD and AUDIT_WRITE.
    assert {int(seen[name][0], 16) for name in ("CapPrm", "CapEff", "CapBnd")} == {0x800405FB}
    assert (seen["NoNewPrivs"], seen["Seccomp"]) == (["1"], ["2"])
    for name in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup"):
        inside = box.run(["readlink", f"/proc/self/ns/{name}"]).check().stdout.strip()
        assert inside != os.readlink(f"/proc/self/ns/{name}")


def test_it_sees_only_its_own_processes_and_loopback(box):
    assert box.run("echo /proc/[0-9]*").stdout.count("/proc/") == 2
    assert box.run("cat /proc/net/route").stdout.count("\n") <= 1
    serve = (
        "import socket as s; a = s.create_server(('localhost', 3000)); s.create_connection(a.getsockname())"
    )
    box.run(["python", "-c", serve]).check()


def test_the_hosts_abstract_sockets_are_out_of_reach(box):
    name = f"\0sandlot-test-{secrets.token_hex(4)}"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(name)
        server.listen()
        dial = f"import socket; socket.socket(socket.AF_UNIX).connect({name!r})"
        assert "ConnectionRefusedError" in box.run(["python", "-c", dial]).stderr


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("libc.unshare(0x10000000)", errno.EPERM),
        ("libc.syscall(425, 1, 0)", errno.ENOSYS),
        ("libc.syscall(435, 0, 0)", errno.ENOSYS),
        ("libc.syscall({keyctl}, 0, -3, 0)", errno.EPERM),
        ("libc.socket(40, 1, 0)", errno.EAFNOSUPPORT),
        ("libc.socket(38, 5, 0)", errno.EAFNOSUPPORT),
        ("libc.socket(16, 3, 12)", errno.EAFNOSUPPORT),
        ("libc.ioctl(1, 0x5412, b'x')", errno.EPERM),
        ("libc.prlimit(1, 7, bytes(16), None)", errno.EPERM),
    ],
    ids=["user namespace", "io_uring", "clone3", "keyctl", "vsock", "alg", "netfilter", "tiocsti", "prlimit"],
)
def test_the_filter_refuses(box, call, expected):
    call = call.format(keyctl={"x86_64": 250, "aarch64": 219}[platform.machine()])
    probe = f"import ctypes as c; libc = c.CDLL(None, use_errno=True); print({call}, c.get_errno())"
    assert box.run(["python", "-c", probe]).check().stdout == f"-1 {expected}\n"


def test_a_command_holds_nothing_of_the_guests(box):
    assert box.run("ls /proc/$$/fd; :").stdout.split() == ["0", "1", "2"]
    masks = box.run("grep -E 'SigIgn|SigBlk' /proc/self/status").stdout.split()[1::2]
    # Signals from 32 up are the C library's own.
    assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]
    for way in ("cat /proc/1/environ", "head -c1 /proc/1/mem", "readlink -v /proc/1/fd/3"):
        assert "Permission denied" in box.run(way).stderr
    assert "Read-only" in box.run("touch /opt/sandlot/guest/x").stderr


def test_etc_is_made_up(box):
    for pattern in ("ssh/*key*", "ssl/private/*", "pip.conf", "npmrc", "apt/auth.conf*/*", "shadow-"):
        assert box.files.glob(f"/etc/{pattern}") == []
    assert box.run("cat /etc/machine-id /etc/environment").check().stdout == ""
    assert box.run("cut -d: -f2 /etc/shadow /etc/gshadow | sort -u").check().stdout == "*\n"
    assert box.run("whoami; hostname; ls -A ~").check().stdout == "root\nsandlot\n"


def test_the_base_interpreters_own_packages_are_hidden(box):
    assert box.run("pip list --format=freeze").check().stdout.count("==") == 1
    assert box.files.glob("/opt/sandlot/python/lib*/python*/site-packages/*") == []


def test_changes_stay_in_the_box(sandlot_create, box, guard):
    name = f"sandlot-{secrets.token_hex(4)}"
    paths = [f"{folder}/{name}" for folder in ("/usr/bin", "/usr/local/bin", "/etc", "/tmp", "/opt", "")]
    box.run(["touch", *paths]).check()
    box.run(guard + "rm /usr/bin/yes").check()
    other = sandlot_create()
    assert not any(os.path.exists(path) or other.files.exists(path) for path in paths)
    assert os.path.exists("/usr/bin/yes")
    assert other.files.exists("/usr/bin/yes")
    assert not box.files.exists("/usr/bin/yes")


@pytest.mark.parametrize(
    ("tool", "script"),
    [
        ("git", "git init -q . && touch a && git add a && git commit -qm 42 && git log --format=%s"),
        ("cc", """echo 'int puts(const char*); int main() { puts("42"); }' > a.c && cc a.c && ./a.out"""),
        ("node", """node -e 'require("fs").readFile("/etc/hosts", () => console.log(6 * 7))'"""),
        ("tar", "echo 42 > a && tar cf t --owner=7 a && rm a && tar xf t && cp -p /bin/ls . && cat a"),
        ("awk", "awk 'BEGIN { print 6 * 7 }'"),
    ],
)
def test_the_hosts_tools_work(box, tool, script):
    require(tool)
    assert box.run(script).check().stdout == "42\n"


def test_pythons_own_parts_work(box):
    script = "import ctypes, multiprocessing as m, sqlite3, ssl, zlib; print(m.Pool(2).map(abs, [-4, -2]))"
    assert box.run(["python", "-c", script]).check().stdout == "[4, 2]\n"
    version = box.run("env -i /opt/venv/bin/python -V").check().stdout
    assert version == f"Python {platform.python_version()}\n"


@pytest.mark.parametrize("provider", ["bubblewrap", "subprocess"])
def test_pip_installs_a_wheel_for_this_box_alone(sandlot_create, tmp_path, provider):
    wheel = make_wheel(tmp_path)
    box = sandlot_create(provider)
    box.files.write(wheel.name, wheel.read_bytes())
    assert box.run(f"pip install -q --no-index {wheel.name} && greet").check().output == "hello\n"
    assert not sandlot_create(provider).run("python -c 'import greeter'").ok
    assert subprocess.run(
        [sys.executable, "-c", "import greeter"], capture_output=True, check=False
    ).returncode


class TestMounts:
    def test_a_private_folder_and_a_single_file(self, sandlot_create, tmp_path):
        (tmp_path / "odd: name,").mkdir(0o700)
        secret = tmp_path / "odd: name," / "a.txt"
        secret.write_text("one")
        secret.chmod(0o600)
        box = sandlot_create(mounts={"/data": secret.parent, "/workspace/in/b.txt": str(secret)})
        assert box.run("cat /data/a.txt in/b.txt").check().stdout == "oneone"
        secret.write_text("two")
        assert box.files.read("/data/a.txt") == b"two"

    def test_a_link_in_it_leads_nowhere_on_the_host(self, sandlot_create, tmp_path):
        (tmp_path / "shared").mkdir()
        (tmp_path / "key").write_text("key")
        (tmp_path / "shared/absolute").symlink_to(tmp_path / "key")
        (tmp_path / "shared/relative").symlink_to("../key")
        box = sandlot_create(mounts={"/data": tmp_path / "shared"})
        assert box.run("cat /data/absolute /data/relative").stdout == ""

    @pytest.mark.parametrize(
        "target", ["/", "/proc/x", "/dev", "/opt", "/opt/sandlot/x", "/var/run/x", "/etc/hosts"]
    )
    def test_an_impossible_place_is_named_and_leaves_nothing(self, tmp_path, boxes, target):
        with pytest.raises(InvalidArgument, match=f"mounts.*'{target}'"):
            Sandbox.create(mounts={target: tmp_path})
        assert list(boxes.glob("*")) == []


def test_a_project_under_usr_is_covered(monkeypatch):
    monkeypatch.chdir("/usr/share/misc")
    with Sandbox.create() as box:
        assert box.files.list("/usr/share/misc") == []
    monkeypatch.chdir("/usr/bin")
    with Sandbox.create() as box:
        assert box.run("ls /usr/bin/ls").ok


def test_usr_is_read_only_where_it_cannot_be_overlaid(monkeypatch):
    monkeypatch.setattr(layout, "usr_can_be_overlaid", lambda: False)
    with Sandbox.create() as box:
        assert "Read-only" in box.run("touch /usr/bin/x").stderr
        assert box.run("python -c 'print(1)' > /x && cat /x").stdout == "1\n"


def test_a_box_outlives_the_thread_that_made_it():
    made = []
    thread = threading.Thread(target=lambda: made.append(Sandbox.create()))
    thread.start()
    thread.join()
    with made[0] as box:
        assert box.run("sleep 0.2; echo alive").stdout == "alive\n"


@pytest.mark.parametrize("generations", [1, 2, 3], ids=["guest", "bubblewrap", "launcher"])
def test_a_box_killed_from_outside_is_gone_at_once(box, boxes, generations):
    sleep = Sleep()
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(box.run, ["sleep", sleep.seconds])
        pid = host_pid(sleep)
        for _ in range(generations):
            pid = int(status(pid)["PPid"][0])
        assert pid not in (1, os.getpid())
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(SandboxGone):
            pending.result(20)
    assert eventually(lambda: not (boxes / box.id).exists() and sleep.count_on_host() == 0)
    with Sandbox.create() as fresh:
        assert fresh.run("true").ok


def test_a_frozen_box_does_not_hang_a_timeout(box, monkeypatch):
    monkeypatch.setattr("sandlot.keeper.context.WATCHDOG_TIMEOUT", 0.5)
    sleep = Sleep()
    process = box.spawn(["sleep", sleep.seconds])
    os.kill(guest := int(status(host_pid(sleep))["PPid"][0]), signal.SIGSTOP)
    assert eventually(lambda: status(guest)["State"][0] == "T")
    with pytest.raises(SandboxGone, match="did not answer"):
        process.wait(0.1)
    assert eventually(lambda: sleep.count_on_host() == 0)


def test_any_tree_that_a_tenant_leaves_is_removed(box, boxes, tmp_path):
    (tmp_path / "keep").touch()
    deep = "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')"
    box.run(["python", "-c", deep]).check()
    box.run(f"mkdir -p a/b; ln -s {tmp_path} a/b/link; chmod 0 a/b a").check()
    box.close()
    assert not (boxes / box.id).exists()
    assert (tmp_path / "keep").exists()


class TestWhenItCannotWork:
    def test_a_missing_bubblewrap_names_the_remedy(self, monkeypatch):
        monkeypatch.delenv("SANDLOT_BWRAP", raising=False)
        monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
        with pytest.raises(Unavailable, match="sandlot setup"):
            Sandbox.create()

    def test_an_old_one_is_named_and_leaves_nothing(self, tmp_path, monkeypatch, boxes):
        bwrap = shutil.copy("/bin/false", tmp_path / "bwrap")
        monkeypatch.setattr(host, "version", lambda _: (0, 6, 1))
        with pytest.raises(Unavailable, match=r"is 0\.6\.1, and 0\.8 or later"):
            Sandbox.create(options={"bwrap": bwrap})
        assert list(boxes.glob("*")) == []

    @pytest.mark.parametrize(
        ("setting", "value", "remedy"),
        [
            ("kernel/apparmor_restrict_unprivileged_userns", "1", "apparmor_parser"),
            ("kernel/unprivileged_userns_clone", "0", "sysctl kernel.unprivileged_userns_clone=1"),
            ("user/max_user_namespaces", "0", "sysctl user.max_user_namespaces="),
        ],
    )
    def test_each_restriction_has_its_remedy(self, monkeypatch, setting, value, remedy):
        monkeypatch.setattr(host, "_setting", {setting: value}.get)
        assert remedy in host.remedy(jail.find_bwrap(), "Permission denied")


class TestUnderUbuntusProfileForBubblewrap:
    """`bwrap-userns-restrict` denies capabilities to bubblewrap's children. Root's launcher is not one."""

    @pytest.fixture
    def restrict(self, monkeypatch):
        """Imitates the profile, and if asked the sysctl that leaves other programs no usable namespace."""
        real, bwrap = subprocess.Popen, jail.find_bwrap()
        no_namespaces = [bwrap, "--unshare-user", "--disable-userns", "--dev-bind", "/", "/", "--"]

        def restrict(*, sysctl):
            def popen(command, **more):
                if "--cap-add" in command:
                    command = ["--cap-drop" if word == "--cap-add" else word for word in command]
                elif sysctl and any(str(word).endswith("launcher_main.py") for word in command):
                    command = [*no_namespaces, *command]
                return real(command, **more)

            settings = {"kernel/apparmor_restrict_unprivileged_userns": str(int(sysctl))}
            monkeypatch.setattr(subprocess, "Popen", popen)
            monkeypatch.setattr(host, "_setting", settings.get)
            monkeypatch.setattr(discovery.load("bubblewrap"), "_launchers", {})

        return restrict

    def test_where_any_program_may_have_a_namespace_a_box_has_the_same_walls(self, sandlot_create, restrict):
        walls = "id; grep -E '^(Cap|NoNew|Seccomp:)' /proc/self/status; cut -d: -f1 /proc/net/dev; ls / /home"
        walls += "; unshare -U true"
        usual = sandlot_create().run(walls)
        restrict(sysctl=False)
        box = sandlot_create()
        box.files.write("/usr/local/a.txt", "kept")
        with box.fork(1) as (fork,):
            assert [each.run(walls).output for each in (box, fork)] == [usual.output] * 2
            assert fork.files.read("/usr/local/a.txt") == b"kept"

    def test_elsewhere_the_profile_is_named_with_its_remedy(self, restrict, monkeypatch):
        monkeypatch.setattr(jail, "box_uid", lambda: None)
        restrict(sysctl=True)
        with pytest.raises(
            Unavailable, match=r"bwrap-userns-restrict.*sudo install.*SANDLOT_BWRAP="
        ) as failure:
            Sandbox.create("bubblewrap")
        assert "sysctl" not in str(failure.value)
