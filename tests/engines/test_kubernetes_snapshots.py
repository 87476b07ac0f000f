"""Snapshots, forks and cached setups on real pods."""

import json
import os
import signal
import threading

import pytest

import sandlot
from engines.cell import BUSYBOX, IMAGES, REGISTRY
from engines.kubernetes_cluster import TRUST, Namespace, kubectl, pod_of
from sandlot import (
    CommandFailed,
    InvalidArgument,
    Sandbox,
    SandboxGone,
    Snapshot,
    TooLarge,
    Unsupported,
)
from sandlot.state import box_records
from sandlot_remote.kubernetes import archive
from sandlot_testing.conformance._base import Sleep, eventually
from support.git_repositories import sh
from support.wheels import make_wheel

pytestmark = pytest.mark.engine("kubernetes")

AWKWARD = r"""
mkdir -p locked/in/deep frozen/sub empty ~/.config /tmp/t
echo secret > locked/in/deep/file; echo ro > frozen/sub/file; echo home > ~/.config/c; echo tmp > /tmp/t/t
echo one > linked; ln linked twin; ln -s /etc/passwd absolute; ln -s ../../nowhere frozen/broken; mkfifo pipe
echo dash > ./-C; echo odd > "$(printf 'new\nline \377')"; echo long > "$(printf %0200d 1)"
echo dots > ..dots; chmod 1770 empty
echo exe > program; chmod 751 program; echo none > unreadable; touch -d '2001-02-03 04:05:06' linked program
chmod 0 unreadable locked/in/deep/file locked/in/deep; chmod 300 locked/in; chmod 600 locked
chmod 444 frozen/sub/file; chmod 555 frozen/sub frozen
"""
# It opens the locked folders as it goes, so it is each box's last command.
DESCRIBE = r"""
find /workspace ~ /tmp/t -mindepth 1 -exec stat -c '%N %A %h %U' {} ';' \
  '(' -type d -exec chmod u+rx {} ';' -o -type f -exec chmod u+r {} ';' -exec stat -c '%n %y' {} ';' \
  -exec md5sum {} ';' ')' | sed "$1" | sort
"""


@pytest.fixture
def create(sandlot_create, own_state):
    def create(options=(), **more):
        return sandlot_create("kubernetes", **more, options={**TRUST, **dict(options)})

    return create


def stored(home):
    return [*home.glob("kubernetes-*/*")]


def delete(name):
    kubectl("delete", "pod", name, "--wait=false")


@pytest.mark.parametrize("image", [None, BUSYBOX], ids=["gnu", "busybox"])
def test_every_kind_of_file_comes_back_under_another_uid(create, own_state, image):
    def describe(box):
        # BusyBox's tar keeps whole seconds.
        return (
            box.run(["sh", "-ec", DESCRIBE, "sh", r"s/\.[0-9]* +/ +/" if image else ""]).check().stdout_bytes
        )

    box = create(image=image)
    box.run(["sh", "-ec", AWKWARD]).check()
    box.run(f"{(sleep := Sleep())} >/dev/null 2>&1 &").check()
    snapshot = box.snapshot()
    before = describe(box)
    assert b"unreadable" in before and b"---------- 1 sandlot" in before and b"drw------- " in before

    box.run(
        "rm -r linked ~/.config; echo new > new; mkdir -p /tmp/t/a/b; chmod 0 /tmp/t/a; touch /dev/shm/s"
    ).check()
    box.rollback(snapshot)
    assert str(sleep) not in box.run("cat /proc/*/cmdline | tr '\\0' ' '").stdout
    assert not box.files.exists("/dev/shm/s")
    other = create(snapshot=snapshot)
    assert other.run("id -u").stdout != box.run("id -u").stdout
    snapshot.delete()
    assert stored(own_state) == []
    assert describe(box) == describe(other) == before


def test_a_busy_box_is_forked_at_one_moment(create, own_state):
    box = create()
    # Whenever it is stopped, the first file is level with the last, or one ahead.
    count = "n=0; while :; do n=$((n+1)); echo $n >> a; echo $n >> /tmp/z; done"
    box.run("head -c 20M /dev/urandom > m; truncate -s 20G sparse; touch /tmp/z").check()
    writer = box.spawn(count)
    assert eventually(lambda: box.files.stat("/tmp/z").size)
    with box.fork(1) as (fork,):
        first, last = map(int, fork.run("wc -l < a; wc -l < /tmp/z").stdout.split())
        assert last > 0 and first - last in (0, 1)
        assert eventually(lambda: int(box.run("wc -l < a").stdout) > first)
        writer.kill()
        assert fork.run("md5sum m").stdout == box.run("md5sum m").stdout
        assert fork.files.stat("sparse").size == 20 << 30
        sandlot.gc()
        assert len(stored(own_state)) == 1
    assert stored(own_state) == []


def test_a_snapshot_that_fails_changes_nothing(create, own_state, monkeypatch):
    box = create({"max_snapshot": "10MiB"})
    box.run("head -c 50M /dev/zero > large; mkdir locked; chmod 0 locked large").check()
    with pytest.raises(TooLarge, match="max_snapshot"):
        box.snapshot()
    assert box.run("stat -c %a locked large; ls -A /dev/shm; pgrep -x tar").stdout == "0\n0\n"
    assert (Snapshot.list(), stored(own_state)) == ([], [])

    box.run("rm -f large; head -c 9M /dev/zero > medium").check()
    snapshot = box.snapshot()
    with pytest.raises(TooLarge, match="disk limit"):
        create(snapshot=snapshot, disk="8MiB", approximate_limits=True)
    (file,) = stored(own_state)
    os.truncate(file, 100)
    with pytest.raises(Unsupported, match="damaged"):
        box.rollback(snapshot)
    assert box.files.exists("medium")

    async def deleted_meanwhile(*arguments, pack=archive.pack):
        kubectl("delete", "pod", box.id, "--force")
        return await pack(*arguments)

    monkeypatch.setattr(archive, "pack", deleted_meanwhile)
    with pytest.raises(SandboxGone, match="deleted"):
        box.snapshot()
    snapshot.delete()
    assert stored(own_state) == []


def test_a_snapshot_keeps_its_image_and_its_volume_when_the_tag_moves(create, tmp_path):
    def publish(variant):
        layout = f"{tmp_path}/{variant}:latest"
        sh(tmp_path, f"skopeo copy -q oci:{IMAGES}/oci:busybox oci:{layout}")
        sh(tmp_path, f"umoci config --image {layout} --config.env VARIANT={variant} --config.volume /data")
        sh(tmp_path, f"mkdir -p -m 777 data && umoci insert --image {layout} data /data")
        sh(tmp_path, f"skopeo copy -q --dest-tls-verify=false oci:{layout} docker://{REGISTRY}/moving:latest")
        return create(image=f"{REGISTRY}/moving:latest")

    old = publish("old")
    old.run("echo in a volume > /data/a").check()
    snapshot = old.snapshot()
    new = publish("new")
    assert create(snapshot=snapshot).run("echo $VARIANT; cat /data/a").stdout == "old\nin a volume\n"
    with pytest.raises(InvalidArgument, match=r"was made on .*moving@sha256:"):
        new.rollback(snapshot)
    assert new.run("echo $VARIANT").stdout == "new\n"


def test_a_rollback_whose_keeper_is_killed_is_finished_by_the_next(create, kept_state):
    box = create(keep=True, setup="echo good > a")
    snapshot = box.snapshot()
    box.run("echo bad > a; echo bad > b").check()
    box.rollback(snapshot)
    assert "sandlot-restoring" not in pod_of(box)["metadata"]["annotations"]

    box.run("rm a; echo half > b").check()
    state = json.loads((kept_state / f"snapshots/{snapshot.id}.json").read_text())["state"]
    kubectl("annotate", "pod", box.id, f"sandlot-restoring={json.dumps(state)}")
    os.kill(box_records.look_up(box.id)["pid"], signal.SIGKILL)
    assert eventually(lambda: Sandbox.list()[0].state == "stopped")
    with Sandbox.attach(box.id) as again:
        assert again.run("ls; cat a").stdout == "a\ngood\n"
    assert "sandlot-restoring" not in pod_of(box)["metadata"]["annotations"]


def test_a_setup_that_needs_root_says_what_to_do(create):
    with pytest.raises(CommandFailed, match=r"can write only in /workspace.*an image that already has this"):
        create(setup="apt-get update && apt-get install -y jq")

    def relax(objects):
        objects["Namespace"]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = "baseline"

    with pytest.raises(Unsupported, match="put what needs root in the image"):
        create(Namespace(change=relax).options(user=0), setup="true")
    assert Snapshot.list() == []


def test_a_setup_needs_no_python(create):
    assert create(image=BUSYBOX, setup="echo made > ~/a").run("cat ~/a").stdout == "made\n"


@pytest.mark.timeout(600)
def test_rollouts_score_as_they_do_locally_though_pods_are_deleted(own_state, tmp_path, serve, monkeypatch):
    wheel = make_wheel(tmp_path)
    page = f'<a href="/{wheel.name}">{wheel.name}</a>'.encode()
    index, downloads = serve(lambda request: request.answer(page, Content_Type="text/html")), []
    index.routes[f"/{wheel.name}"] = lambda request: downloads.append(request.answer(wheel.read_bytes()))
    monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/simple/")
    (project := tmp_path / "project").mkdir()
    (project / "answer.txt").write_text("0\n")
    doomed, starting = {1}, threading.Event()

    def rollout(box, number):
        box.run(f"greet >> /tmp/log && echo {number} > answer.txt").check()
        if box.info.provider == "kubernetes" and number in doomed:
            doomed.remove(number)
            waiting = box.spawn(str(Sleep()))
            delete(box.id)
            waiting.wait()
        score = box.run("test $(($(cat answer.txt) % 2)) = 0").ok
        return score, box.run("cat /tmp/log").stdout, box.diff().patch, box.info.network

    async def deleted_once(api, pod, *arguments, unpack=archive.unpack):
        # The first is the setup's own pod, and the second one starts from its snapshot.
        restored.append(pod)
        if len(restored) == 2:
            kubectl("delete", "pod", pod, "--force")
            starting.set()
        await unpack(api, pod, *arguments)

    restored = []
    monkeypatch.setattr(archive, "unpack", deleted_once)
    arguments = {"push": project, "packages": ["greeter"], "setup": "echo set up > /tmp/log", "retries": 2}
    there = sandlot.map(rollout, range(4), provider="kubernetes", options=TRUST, concurrency=4, **arguments)
    assert [outcome.error for outcome in there] == [None] * 4
    assert starting.is_set() and sum(outcome.attempts for outcome in there) == 6
    assert len(downloads) == len(Snapshot.list()) == 1
    assert [outcome.value[0] for outcome in there] == [True, False, True, False]
    assert there[3].value[1] == "set up\nhello\n" and b"-0\n+3\n" in there[3].value[2]

    here = sandlot.map(rollout, range(4), provider="bubblewrap", **arguments)
    assert [outcome.value for outcome in here] == [outcome.value for outcome in there]
