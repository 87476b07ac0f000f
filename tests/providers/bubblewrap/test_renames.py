"""Renaming folders that come from a snapshot, which an overlay alone refuses."""

import errno
import json
import re
from pathlib import Path

import pytest

from sandlot import Sandbox, guest

TREE = """
mkdir -p d/sub/deep d/empty d/locked
echo one > d/file; echo two > d/sub/deep/file; echo three > d/locked/file
ln d/file d/sub/twin; ln -s ../file d/sub/link; ln -s nowhere d/broken; mkfifo d/fifo
truncate -s 1G d/sparse; echo end >> d/sparse; touch d/$'odd \\n\\xff name'
python -c 'import os; [os.setxattr(p, "user.note", b"kept") for p in ("d", "d/sub", "d/file")]'
chown -h 12:34 d/sub d/file d/broken; chmod 4750 d/file; chmod 3775 d/sub; chmod 0 d/locked
find d -exec touch -h -d '2001-02-03 04:05:06.789' {} +
"""
DESCRIBE = """
import json, os, sys
os.chdir(sys.argv[1])
found = {}
for folder, folders, files in os.walk("."):
    for path in (folder, *(f"{folder}/{name}" for name in files)):
        s = os.lstat(path)
        found[path] = [s.st_mode, s.st_uid, s.st_gid, s.st_mtime_ns]
        found[path] += [os.getxattr(path, n).hex() for n in os.listxattr(path, follow_symlinks=False)]
        if os.path.islink(path):
            found[path] += [os.readlink(path)]
        elif os.path.isfile(path):
            found[path] += [s.st_size, s.st_nlink, s.st_blocks < 1000, open(path, "rb").read(9).hex()]
print(json.dumps(found))
"""
RENAME = """
import ctypes, sys
libc = ctypes.CDLL(None, use_errno=True)
failed = libc.renameat2(-100, sys.argv[1].encode(), -100, sys.argv[2].encode(), int(sys.argv[3]))
sys.exit(ctypes.get_errno() if failed else 0)
"""
NO_REPLACE, EXCHANGE = 1, 2
only_on_x86 = pytest.mark.skipif("__import__('platform').machine() != 'x86_64'", reason="it is x86 code")


def describe(box, path):
    return json.loads(box.run(["python", "-c", DESCRIBE, path]).check().stdout)


def rename(box, source, target, flags=0, **more):
    """The errno of a bare system call, which has nothing to fall back on."""
    return box.run(["python", "-c", RENAME, source, target, str(flags)], timeout=120, **more).exit_code


def listing(box, path="."):
    return box.run(["ls", "-A", path]).check().stdout.split()


def real_users(box):
    if box.run("touch /tmp/owned; chown 12 /tmp/owned; stat -c %u /tmp/owned").stdout != "12\n":
        pytest.skip("the box has one id")


@pytest.fixture
def layered(sandlot_create):
    def make(script, **arguments):
        box = sandlot_create(**arguments)
        box.run(f"set -e; {script}", timeout=300).check()
        box.snapshot()
        return box

    return make


@pytest.mark.parametrize("how", ["parent", "fork", "rollback", "setup", "audited"])
def test_a_folder_keeps_everything(sandlot_create, how):
    box = (
        sandlot_create(setup=TREE)
        if how == "setup"
        else sandlot_create(audit="processes" if how == "audited" else None)
    )
    if how != "setup":
        box.run(f"set -e; {TREE}").check()
    before = describe(box, "d")
    if how == "fork":
        box = sandlot_create(snapshot=box.snapshot())
    elif how != "setup":
        snapshot = box.snapshot()
        if how == "rollback":
            box.run("rm -r d/sub").check()
            box.rollback(snapshot)
    assert rename(box, "d", "e") == 0
    assert describe(box, "e") == before and listing(box) == ["e"]
    box.snapshot()
    assert rename(box, "e/sub", "/tmp/sub") == rename(box, "/tmp/sub/", "e/sub") == rename(box, "e", "d") == 0
    assert describe(box, "d").keys() == before.keys() and listing(box) == ["d"]


def test_the_snapshot_and_other_forks_are_untouched(sandlot_create):
    box = sandlot_create()
    box.run("mkdir d; echo x > d/f").check()
    snapshot = box.snapshot()
    box.run('python -c \'import os; os.rename("d", "e")\'; echo y > e/f').check()
    assert sandlot_create(snapshot=snapshot).run("ls; cat d/f").stdout == "d\nx\n"


def test_git_a_file_call_and_other_places(layered):
    box = layered(
        "mkdir -p src/a lib ~/d /usr/local/d; touch src/a/f lib/f ~/d/f /usr/local/d/f; ln lib/f lib/g;"
        "git init -q; git add .; git commit -qm first"
    )
    assert box.run("git mv src pkg && git status --short").check().stdout == "R  src/a/f -> pkg/a/f\n"
    box.files.move("lib", "vendor/lib")
    assert box.run("stat -c %h vendor/lib/f").stdout == "2\n"
    for path in ("/home/agent/d", "/usr/local/d", "/opt/venv/lib"):
        assert rename(box, path, f"{path}2") == 0


def test_the_hosts_own_files_in_usr(box):
    before = box.run("cd /usr/share/common-licenses; ls -l | cut -c1-10; md5sum *").check().stdout
    assert rename(box, "/usr/share/common-licenses", "/usr/share/moved") == 0
    assert box.run("cd /usr/share/moved; ls -l | cut -c1-10; md5sum *").stdout == before
    assert rename(box, "/usr/bin/tac", "/usr/bin/backwards") == 0
    assert box.run("seq 2 | backwards").stdout == "2\n1\n"


def test_flags_and_errors_are_the_kernels(layered):
    box = layered("mkdir -p a/in b/in c/in empty; touch a/in/a b/in/b file")
    assert rename(box, "a", "b") == errno.ENOTEMPTY
    assert rename(box, "a", "empty", NO_REPLACE) == errno.EEXIST
    assert rename(box, "a", "file") == errno.ENOTDIR
    assert rename(box, "a", "a/in/itself") == errno.EINVAL
    assert rename(box, "a", "missing/a") == rename(box, "a", "missing", EXCHANGE) == errno.ENOENT
    assert rename(box, "a", "/dev/shm/a") == errno.EXDEV
    assert rename(box, "a/.", "z") == errno.EBUSY
    assert rename(box, "a", "a") == rename(box, "a", "b", EXCHANGE) == rename(box, "file", "c", EXCHANGE) == 0
    assert rename(box, "a", "empty") == rename(box, "b", "new", NO_REPLACE) == 0
    found = box.run("find . -mindepth 1 -printf '%P%y\\n' | sort").stdout.split()
    assert sorted(found) == sorted(
        ["cf", "filed", "file/ind", "emptyd", "empty/ind", "empty/in/bf", "newd", "new/ind", "new/in/af"]
    )


def test_a_folder_with_a_mount_in_it_stays_whole(layered, tmp_path):
    (tmp_path / "shared").mkdir()
    box = layered("touch /data/file", mounts={"/data/shared": tmp_path / "shared"})
    assert rename(box, "/data", "/moved") == errno.EXDEV
    assert listing(box, "/data") == ["file", "shared"]


def test_a_user_may_do_what_the_kernel_allows_and_no_more(layered):
    box = layered(
        "mkdir -p closed/d sticky/roots mine/d/secret; chmod 1777 sticky; chown nobody mine mine/d;"
        "touch closed/d/f sticky/roots/f mine/d/secret/f; chmod 700 mine/d/secret"
    )
    real_users(box)
    stamps = "stat -c '%i %z' closed/d closed/d/f sticky/roots sticky/roots/f"
    before, mine = box.run(stamps).stdout, describe(box, "mine/d")
    assert rename(box, "closed/d", "mine/e", user="nobody") == errno.EACCES
    assert rename(box, "sticky/roots", "sticky/e", user="nobody") == errno.EPERM
    assert rename(box, "mine/d", "closed/e", user="nobody") == errno.EACCES
    with pytest.raises(PermissionError):
        box.files.move("closed/d", "mine/e", user="nobody")
    assert box.run(stamps).stdout == before
    assert rename(box, "mine/d", "mine/e", user="nobody") == 0
    assert describe(box, "mine/e") == mine
    assert not box.run("cat /proc/1/environ", user="nobody").ok and not box.run("cat /proc/1/environ").ok


@only_on_x86
@pytest.mark.parametrize("user", [None, "nobody"])
def test_processes_inside_move_with_it(layered, user):
    box = layered("mkdir -p d/sub; echo x > d/sub/f; chmod -R a+rwX .")
    shell = box.spawn(
        "cd d/sub; exec 5< .. 6>> f; echo; read; pwd -P; echo y >&6; cat f; ls /dev/fd/5/", user=user
    )
    sleeper = box.spawn(
        ["python", "-c", "import os, time; os.chdir('d'); print(); time.sleep(99)"], user=user
    )
    next(iter(shell)), next(iter(sleeper))
    caller = "import os; os.rename('../../d', '../../e'); print(os.getcwd(), os.listdir())"
    assert box.run(["python", "-c", caller], cwd="d/sub", user=user).stdout == "/workspace/e/sub ['f']\n"
    shell.write("\n")
    assert shell.wait().stdout == "\n/workspace/e/sub\nx\ny\nsub\n"
    sleeper.send_signal("SIGINT")
    assert "KeyboardInterrupt" in sleeper.wait().stderr


def test_writers_lose_nothing_and_signals_do_no_harm(layered):
    box = layered("for n in $(seq 30); do mkdir -p d/$n; (cd d/$n; touch log $(seq 30)); done")
    script = """
import os, signal, threading
stop, counts = threading.Event(), {}
def write(n):
    counts[n] = 0
    while not stop.is_set():
        try:
            with open(f"d/{n}/log", "a") as file:
                file.write("x")
        except FileNotFoundError:
            assert os.path.exists("e")
            return
        counts[n] += 1
threads = [threading.Thread(target=write, args=[n]) for n in (1, 15, 30)]
[thread.start() for thread in threads]
signal.signal(signal.SIGALRM, lambda *_: None)
signal.siginterrupt(signal.SIGALRM, False)
signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
try:
    os.rename("d", "e")
finally:
    signal.setitimer(signal.ITIMER_REAL, 0)
    stop.set()
    [thread.join() for thread in threads]
assert counts == {n: os.path.getsize(f"e/{n}/log") for n in counts}
"""
    assert box.run(["python", "-c", script], timeout=120).check().stderr == ""
    assert box.run("find . -type f | wc -l").stdout == "930\n"


def test_several_renames_at_once(layered):
    box = layered("for n in $(seq 8); do mkdir -p d$n/a/b; touch d$n/a/b/f; done")
    box.run("for n in $(seq 8); do perl -e \"rename 'd$n', 'e$n' or die\" & done; wait").check()
    assert box.run("echo */a/b/f").stdout.split() == [f"e{n}/a/b/f" for n in range(1, 9)]


def test_a_full_disk_leaves_the_folder_whole(sandlot_create):
    box = sandlot_create(disk="32MiB")
    box.run("mkdir d; for n in 1 2 3 4; do head -c 5M /dev/urandom > d/$n; done").check()
    fork = sandlot_create(snapshot=box.snapshot(), disk="32MiB")
    before = fork.run("md5sum d/*").stdout
    fork.run("head -c 20M /dev/zero > filler").check()
    assert rename(fork, "d", "e") == errno.ENOSPC
    assert fork.run("md5sum d/*").stdout == before and listing(fork) == ["d", "filler"]
    fork.files.remove("filler")
    assert rename(fork, "d", "e") == 0


def test_a_box_that_ended_half_way_is_repaired_at_its_next_start(layered):
    box = layered("mkdir d; touch d/moved d/left")
    # What the guest leaves if it is killed between two entries.
    box.run(
        "mkdir .sandlot-1; mv d/moved .sandlot-1; ln -s .sandlot-1:/workspace/d /.sandlot-rebuilding"
    ).check()
    box.snapshot()
    assert listing(box) == ["d"] and listing(box, "d") == ["left", "moved"]
    assert ".sandlot-rebuilding" not in listing(box, "/")


@pytest.mark.slow
def test_a_large_tree_is_whole_whenever_it_is_looked_at(layered, sandlot_create):
    box = layered("for n in $(seq 100); do mkdir -p d/$n; (cd d/$n; touch $(seq 100)); done")
    count = "find . -type f | wc -l; find . -name '.sandlot*' -type f"
    mover = box.spawn(["python", "-c", RENAME, "d", "e", "0"])
    while box.files.exists("d"):
        assert box.run("echo answered").stdout == "answered\n"
        for folder in ("1", "50", "100"):
            try:
                assert len(box.files.list(f"d/{folder}")) == 100
            except FileNotFoundError:
                assert box.files.exists("e")
    assert mover.wait().ok and box.run(count).stdout == "10000\n"


def test_the_guest_itself_makes_no_rename_that_would_wait_for_it():
    call = re.compile(r"\bos\.(rename|replace)\b|shutil\.move")
    sources = Path(guest.__file__).parent.glob("*.py")
    # The first does so only in a worker, and the second passes the folder that exempts it.
    assert {path.name for path in sources if call.search(path.read_text())} == {"files.py", "linux.py"}


def test_diff_apply_and_the_audit_see_a_move(sandlot_create, tmp_path):
    (tmp_path / "project/src").mkdir(parents=True)
    (tmp_path / "project/src/a.py").write_text("a\n")
    box: Sandbox = sandlot_create()
    box.push(tmp_path / "project")
    box.snapshot()
    seen = len(box.audit())
    assert rename(box, "src", "pkg") == 0
    events = {(each.detail["op"], each.detail["path"]) for each in box.audit()[seen:] if each.kind == "file"}
    assert {("deleted", "/workspace/src"), ("created", "/workspace/pkg/a.py")} <= events
    box.diff().apply()
    assert [path.parent.name for path in (tmp_path / "project").rglob("*.py")] == ["pkg"]
