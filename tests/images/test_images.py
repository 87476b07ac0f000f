"""Images with no daemon: the store, and bubblewrap boxes on what it holds."""

import asyncio
import bz2
import gzip
import json
import lzma
import os
import shutil
import socket
import stat
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import sandlot
from sandlot import AsyncSandbox, InvalidArgument, Sandbox, SandlotError, Snapshot, Unavailable, Unsupported
from sandlot.config import BoxFlags
from sandlot.images import unpack
from sandlot.images.source import identify
from sandlot_testing.conformance._base import eventually
from support import images
from support.command_line import output
from support.file_changes import Changes
from support.images import entry, folder, link
from support.kept import elsewhere, kill_keeper

pytestmark = pytest.mark.needs("skopeo", "umoci")
BUSYBOX = images.busybox()


@pytest.fixture(autouse=True)
def home(own_state, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    yield own_state
    for record in Sandbox.list():
        Sandbox.remove(record.id)


@pytest.fixture
def build(tmp_path):
    """Busybox, and then these layers."""
    return lambda *layers, name="image", **settings: images.layout(
        tmp_path / name, BUSYBOX, *layers, **settings
    )


@pytest.fixture
def create(sandlot_create):
    return lambda image=None, **more: sandlot_create("bubblewrap", image=image, **more)


@pytest.fixture
def shim(tmp_path, monkeypatch):
    """Puts a script before a tool."""
    (tmp_path / "shims").mkdir()

    def shim(tool, script):
        (path := tmp_path / "shims" / tool).write_text(
            f'#!/bin/sh\n{script}\nexec {shutil.which(tool)} "$@"\n'
        )
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{path.parent}:{os.environ['PATH']}")

    return shim


def stored(home):
    return sorted(home.glob("images/*"))


def left_in(home):
    return [
        path for name in ("boxes", "images", "image-names", "image-work") for path in home.glob(f"{name}/*")
    ]


def out(box, script):
    return box.run(script).check().stdout.strip()


def as_folder(path, entries):
    path.mkdir()
    subprocess.run(["tar", "-xC", path], input=images.tar(entries), check=True)
    return path


class TestSources:
    @pytest.mark.parametrize(
        "name",
        [
            "python",
            "python:3.12-slim",
            "localhost:5000/a/b_c:V1",
            "[::1]:80/a",
            f"a.test/b:1@sha256:{'0' * 64}",
        ],
    )
    def test_a_name_is_a_name_even_beside_a_folder_of_that_name(self, name, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "python").mkdir()
        for given in (name, f"docker://{name}"):
            assert (identify(given).name, identify(given).kind) == (name, "registry")

    @pytest.mark.parametrize("name", ["Python", "--help", "a b", "a:", "a\nb", "a" * 600, "http://a/b"])
    def test_a_malformed_name_is_refused(self, name, create):
        with pytest.raises(InvalidArgument, match="image"):
            create(name)

    @pytest.mark.parametrize("host", ["localhost.example.com", "127.0.0.1.example.com:5000", "10.0.0.1"])
    def test_only_loopback_goes_without_tls(self, host):
        assert not identify(f"{host}/a").on_loopback
        assert identify("127.0.0.1:5000/a").on_loopback

    def test_each_form_starts_a_box(self, tmp_path, create):
        entries = [*BUSYBOX, entry("mark", b"here")]
        layout = images.layout(tmp_path / "a: layout", entries)
        subprocess.run(["tar", "-cf", tmp_path / "oci", "-C", layout, "."], check=True)
        small = images.tar(entries)
        files = {
            "plain": small,
            "gz": gzip.compress(small, 1),
            "bz2": bz2.compress(small, 1),
            "xz": lzma.compress(small, preset=0),
        }
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        forms = {
            layout: "oci-layout",
            f"oci:{layout}:latest": "oci-layout",
            tmp_path / "oci": "oci-archive",
            images.saved(tmp_path / "saved", entries): "docker-archive",
            as_folder(tmp_path / "root", entries): "rootfs-folder",
            **{tmp_path / name: "rootfs-tar" for name in files},
        }
        for image, kind in forms.items():
            assert (identify(image).kind, out(create(image), "cat /mark")) == (kind, "here")

    def test_a_tag_picks_one_image_of_several(self, build, create):
        for tag in "ab":
            image = build([entry("mark", tag.encode())], tag=tag)
        assert [out(create(f"{image}:{tag}"), "cat /mark") for tag in "ab"] == ["a", "b"]
        for wrong in (image, f"{image}:c"):
            with pytest.raises(InvalidArgument, match="PATH:TAG"):
                create(wrong)

    def test_a_changed_source_is_taken_anew_and_never_written_to(self, tmp_path, create):
        root = as_folder(tmp_path / "root", [*BUSYBOX, entry("etc/mark", b"1")])
        first = create(root)
        (root / "etc/mark").write_text("22")
        assert [out(box, "cat /etc/mark; rm /etc/mark") for box in (first, create(root))] == ["1", "22"]
        assert (root / "etc/mark").read_text() == "22"

    def test_what_is_no_image_is_refused_and_leaves_nothing(self, tmp_path, build, create, home):
        (tmp_path / "text.tar").write_text("hello")
        (tmp_path / "short.tar").write_bytes(images.tar(BUSYBOX)[:100_000])
        (tmp_path / "short.xz").write_bytes(lzma.compress(images.tar(BUSYBOX), preset=0)[:100_000])
        damaged = build(name="damaged")
        max(Path(damaged).glob("blobs/*/*"), key=os.path.getsize).write_bytes(gzip.compress(images.tar([])))
        for image, why in {
            tmp_path / "absent": "no such file",
            tmp_path / "text.tar": "not a whole tar",
            tmp_path / "short.tar": "can't be unpacked",
            tmp_path / "short.xz": "not a whole tar",
            damaged: "can't be read",
            build(architecture="s390x"): "is for linux/s390x",
            tmp_path: "has SANDLOT_HOME in it",
            "/": "whole machine",
        }.items():
            with pytest.raises(InvalidArgument, match=why):
                create(image)
        assert left_in(home) == []

    def test_a_missing_tool_is_named_and_a_stored_image_needs_none(self, build, create, monkeypatch):
        create(known := build())
        which = shutil.which
        monkeypatch.setattr(shutil, "which", lambda name, **more: name != "umoci" and which(name, **more))
        assert out(create(known), "echo yes") == "yes"
        with pytest.raises(Unavailable, match=r"umoci is not installed.*apt-get install"):
            create(build(name="other"))


class TestRegistries:
    @pytest.mark.parametrize(
        ("status", "code", "error", "why"),
        [
            (404, "MANIFEST_UNKNOWN", InvalidArgument, "does not exist"),
            (403, "DENIED", sandlot.AuthFailed, "or is private"),
        ],
    )
    def test_a_refusal_is_explained(self, serve, create, home, status, code, error, why):
        body = json.dumps({"errors": [{"code": code, "message": code.lower().replace("_", " ")}]}).encode()
        server = serve(lambda request: request.answer(body, status, Content_Type="application/json"))
        server.routes["/v2/"] = lambda request: request.answer(b"{}")
        with pytest.raises(error, match=why):
            create(f"127.0.0.1:{server.port}/a:b")
        assert left_in(home) == []

    @pytest.mark.parametrize("can_enter", [True, False])
    def test_skopeo_is_kept_from_a_folder_of_logins_that_it_cannot_enter(
        self, create, tmp_path, monkeypatch, can_enter
    ):
        monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
        monkeypatch.setattr(unpack, "_SHARED_LOGINS", tmp_path if can_enter else tmp_path / "closed")
        skopeo = tmp_path / "skopeo"
        skopeo.write_text('#!/bin/sh\necho "folder: ${XDG_RUNTIME_DIR:+its own}." >&2; exit 1\n')
        skopeo.chmod(0o755)
        monkeypatch.setattr(unpack, "find_tool", lambda _: str(skopeo))
        with pytest.raises(SandlotError, match=r"folder: \." if can_enter else "folder: its own"):
            create("127.0.0.1:1/a")

    def test_one_that_never_answers_is_given_up_on(self, create, monkeypatch):
        monkeypatch.setattr(unpack, "_STALL_TIME", 0.3)
        with (
            socket.create_server(("127.0.0.1", 0)) as silent,
            pytest.raises(SandlotError, match="sent nothing"),
        ):
            create(f"127.0.0.1:{silent.getsockname()[1]}/a")

    async def test_a_pull_can_be_cancelled(self, home):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            silent.settimeout(30)
            image = f"127.0.0.1:{silent.getsockname()[1]}/a"
            creating = asyncio.create_task(AsyncSandbox.create("bubblewrap", image=image))
            with (await asyncio.to_thread(silent.accept))[0] as pulling:
                creating.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await creating
                pulling.settimeout(5)
                while pulling.recv(1 << 16):
                    pass
        assert left_in(home) == []


class TestBoxes:
    def test_an_image_needs_no_python_bash_or_c_library(self, build, create, tmp_path):
        box = create(build())
        # Its /usr has only the symlinks to sudo.
        script = "id; pwd; which python python3 bash; find /usr -type f; test ! -e /usr/lib -a ! -e /lib"
        assert out(box, script).splitlines() == [
            "uid=0(root) gid=0(root)",
            "/workspace",
        ]
        (project := tmp_path / "project").mkdir()
        (project / "a").write_text("one\n")
        box.push(project)
        out(box, "echo two > a; touch /tmp/a ~/a /bin/a")
        assert (box.diff().modified, [match.path for match in box.files.grep("two")]) == (
            ["a"],
            ["/workspace/a"],
        )
        assert box.spawn("test -t 0", pty=True).wait().ok
        assert "python" in box.python("1").explanation

    def test_nor_even_a_shell(self, tmp_path, create):
        box = create(images.layout(tmp_path / "image", [BUSYBOX[1]]))
        assert box.run(["/bin/busybox", "echo", "yes"]).stdout == "yes\n"
        assert box.run("echo no").exit_code == 127

    def test_its_variables_are_set_under_the_users(self, build, create):
        image = build(env=["PATH=/x:/bin", "A=b=c", "B=image", "=", "bare", "NUL=\0", "HALF=\ud800"])
        box = create(image, env={"B": "user"})
        assert out(box, "echo $PATH $A $B $HOME $VIRTUAL_ENV$NUL$HALF") == "/x:/bin b=c user /root"

    def test_later_layers_delete_from_earlier_ones(self, build, create):
        first = [entry("a/gone"), entry("a/kept"), entry("b/old")]
        second = [entry("a/.wh.gone"), entry("b/.wh..wh..opq"), entry("b/new")]
        assert out(create(build(first, second)), "find /a /b -type f").split() == ["/a/kept", "/b/new"]

    def test_all_of_it_is_writable_and_no_other_box_sees_that(self, build, create):
        image = build([folder("usr", 0o555, uid=7), entry("usr/a", b"old", mode=0, uid=8)])
        writer, reader = create(image), create(image)
        out(writer, "echo new > /usr/a && touch /usr/b")
        assert out(reader, "cat /usr/?") == "old"

    def test_policy_mounts_and_limits_hold(self, build, create, serve, tmp_path):
        (tmp_path / "data").write_text("mounted")
        allowed, other = serve(), serve()
        box = create(
            build(), network=[f"127.0.0.1:{allowed.port}"], mounts={"/data": tmp_path / "data"}, disk="16MiB"
        )
        fetched = [box.run(f"wget -qO- http://127.0.0.1:{each.port}/").ok for each in (allowed, other)]
        assert (fetched, out(box, "cat /data")) == ([True, False], "mounted")
        assert not box.run("head -c 40000000 /dev/zero > big").ok

    def test_python_and_pip_lead_to_a_bare_python3(self, build, create):
        python3 = entry("opt/real", b'#!/bin/sh\necho "python3 $*"', mode=0o755)
        box = create(build([python3, link("usr/bin", "/bin/../tools"), link("tools/python3", "../opt/real")]))
        assert out(box, "python a; pip b").splitlines() == ["python3 a", "python3 /opt/sandlot/pip/pip b"]

    def test_the_audit_knows_the_images_files_from_new_ones(self, build, create, monkeypatch):
        monkeypatch.setattr("sandlot.audit.file_watch.FileWatch._on_time", lambda self: None)
        box = create(build([entry("usr/a"), entry("usr/b")]), audit="processes")
        changes = Changes(box)
        assert changes() == []
        assert changes("echo x > /usr/a; rm /usr/b; touch c") == [
            "changed /usr/a",
            "created c",
            "deleted /usr/b",
        ]
        box.snapshot()
        assert changes("echo y > c; rm /usr/a") == ["changed c", "deleted /usr/a"]
        assert box.audit().of("process")


class TestHostileImages:
    def test_no_path_or_link_reaches_the_host(self, build, create, tmp_path):
        (outside := tmp_path / "outside").mkdir()
        (outside / "private").write_text("private")
        (outside / "private").chmod(0o400)
        before = outside.stat(), (outside / "private").stat()
        box = create(
            build(
                [
                    link("out", outside),
                    link("up", "../" * 30 + str(outside)),
                    link("file", outside / "private"),
                ],
                [entry("out/a"), entry("up/b"), entry("../" * 30 + f"{outside}/c"), entry("out/.wh.private")],
            )
        )
        assert not box.run("cat /file").ok
        with pytest.raises(InvalidArgument, match="can't be unpacked"):
            create(build([entry("hard", kind=tarfile.LNKTYPE, linkname=f"{outside}/private")], name="hard"))
        with pytest.raises(InvalidArgument, match="can't be"):
            create(build([link(".", outside)], name="rootless"))
        sandlot.gc()
        assert (outside.stat(), (outside / "private").stat()) == before

    @pytest.mark.parametrize("kind", ["link", "file"])
    def test_what_stands_where_the_box_mounts_is_hidden(self, build, create, tmp_path, kind):
        (outside := tmp_path / "outside").mkdir()
        names = ["proc", "dev", "tmp", "opt", "workspace", "etc", "data"]
        image = build([link(name, outside) if kind == "link" else entry(name) for name in names])
        box = create(image, mounts={"/data/in": outside})
        assert out(box, "touch /tmp/a b; test -c /dev/null -a -d /proc/1 -a -d /data/in; echo $?") == "0"
        assert os.listdir(outside) == []

    def test_it_cannot_preload_a_library_into_the_guest(self, build, create):
        assert out(create(build([entry("etc/ld.so.preload", b"/evil.so")])), "cat /etc/ld.so.preload") == ""

    def test_nothing_stored_grants_anything(self, build, tmp_path, create, home):
        xattrs = {"SCHILY.xattr.user.overlay.opaque": "y", "SCHILY.xattr.user.overlay.redirect": "/"}
        box = create(
            build(
                [
                    entry("setuid", b"x", mode=0o6755),
                    entry("null", kind=tarfile.CHRTYPE, devmajor=1, devminor=3, mode=0o666),
                    entry("pipe", kind=tarfile.FIFOTYPE),
                    folder("marked", 0o2000, pax_headers=xattrs),
                ]
            )
        )
        root = as_folder(tmp_path / "root", [*BUSYBOX, entry("pipe", kind=tarfile.FIFOTYPE)])
        (root / "bin/busybox").chmod(0o6755)
        create(root)
        assert out(box, "stat -c %a /setuid; find /null /pipe -type c -o -type p; true") == "755"
        for path in home.glob("images/*/root/**/*"):
            mode = path.lstat().st_mode
            assert stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
            assert (mode & 0o6000, os.listxattr(path, follow_symlinks=False)) == (0, [])

    def test_one_that_would_fill_the_disk_is_stopped(self, build, create, home, monkeypatch):
        monkeypatch.setattr(unpack, "_SPARE_DISK", 1 << 60)
        with pytest.raises(SandlotError, match="no room for the image"):
            create(build())
        assert left_in(home) == []


class TestLifetime:
    def test_threads_and_processes_at_once_unpack_it_once(self, build, shim, tmp_path, home):
        shim("umoci", f"echo >> {tmp_path}/count")
        image = build()
        program = "with Sandbox.create(image=args[0]) as box: box.run('true').check()"

        def use(index):
            if index < 2:
                return elsewhere(program, image) == ""
            with Sandbox.create(image=image) as box:
                return box.run("true").ok

        with ThreadPoolExecutor(12) as pool:
            assert all(pool.map(use, range(12)))
        assert ((tmp_path / "count").read_text(), len(stored(home))) == ("\n", 1)

    def test_two_names_for_one_digest_share_it(self, build, create, home):
        create(build(name="a")), create(build(name="b"))
        assert len(stored(home)) == 1

    def test_a_crash_while_unpacking_is_cleared_away(self, build, create, shim, home, monkeypatch):
        image, path = build(), os.environ["PATH"]
        shim("sync", "kill -9 $PPID; exit")
        with elsewhere("Sandbox.create(image=args[0])", image, wait=False) as crashing:
            assert crashing.wait() == -9
        assert (stored(home), len(list(home.glob("image-work/*/image/root")))) == ([], 1)
        monkeypatch.setenv("PATH", path)
        assert (out(create(image), "echo yes"), list(home.glob("image-work/*"))) == ("yes", [])

    def test_it_stays_for_a_box_or_snapshot_and_gc_clears_the_rest(self, build, create, home):
        box = create(image := build())
        create(build([entry("a")], name="unused")).close()
        assert len(stored(home)) == 2
        sandlot.gc()
        assert len(stored(home)) == 1
        out(box, "echo saved > a")
        snapshot = box.snapshot()
        box.close()
        shutil.rmtree(image)
        sandlot.gc()
        with create(snapshot=snapshot) as again:
            snapshot.delete()
            sandlot.gc()
            assert out(again, "cat a; ls /bin/busybox") == "saved\n/bin/busybox"
        sandlot.gc()
        assert left_in(home) == []

    def test_forks_and_rollbacks_stay_on_the_image_that_they_began_with(self, build, create):
        box = create(image := build([entry("mark", b"1")], env=["A=1"]))
        out(box, "rm /bin/wget")
        snapshot = box.snapshot()
        build([entry("mark", b"2")], env=["A=2"])
        out(box, "rm /mark")
        box.rollback(snapshot)
        box.spawn("sleep 999")
        with box.fork(1) as (fork,), create(snapshot=snapshot).fork(1) as (second,):
            for each in (box, fork, second):
                assert out(each, "cat /mark; echo $A; test ! -e /bin/wget") == "11"
        assert out(create(image), "cat /mark") == "2"

    def test_a_snapshot_fits_no_other_image(self, build, create):
        box, plain, other = create(build()), create(), build([entry("a")], name="other")
        for target, snapshot in ((box, plain.snapshot()), (plain, box.snapshot())):
            with pytest.raises(InvalidArgument, match="another image"):
                target.rollback(snapshot)
            assert target.run("true").ok
            with pytest.raises(InvalidArgument, match="Leave out image"):
                create(other, snapshot=snapshot)

    def test_a_kept_box_starts_again_without_its_source(self, build, home, tmp_path, monkeypatch):
        build(env=["A=1"])
        monkeypatch.chdir(tmp_path)
        with Sandbox.create(image="./image", keep=True) as box:
            out(box, "echo kept > a")
            monkeypatch.chdir("/")
            with box.fork(1) as (fork,):
                assert out(fork, "cat a") == "kept"
        kill_keeper(box)
        shutil.rmtree(tmp_path / "image")
        sandlot.gc()
        with Sandbox.attach(box.id) as again:
            assert out(again, "cat a; echo $A") == "kept\n1"
        Sandbox.remove(box.id)
        assert eventually(lambda: sandlot.gc() is not None and not left_in(home))

    @pytest.mark.slow
    def test_setup_is_done_once_for_each_image(self, build, create):
        def stamp(mark):
            box = create(image, setup="cat /mark /proc/sys/kernel/random/uuid > stamp")
            assert out(box, "head -c1 stamp") == mark
            return box.files.read("stamp")

        image = build([entry("mark", b"1")])
        assert (stamp("1") == stamp("1"), len(Snapshot.list())) == (True, 1)
        build([entry("mark", b"2")])
        stamp("2")

    def test_a_later_format_is_left_alone(self, build, create, home):
        create(image := build())
        (stored(home)[0] / "image.json").write_text('{"format": 2}')
        with pytest.raises(Unsupported, match="later sandlot"):
            create(image)


def test_the_flag_and_the_key_name_an_image_from_their_own_folders(build, tmp_path):
    build([entry("mark", b"image")])
    (tmp_path / "sandlot.toml").write_text('image = "./image"\nmin-isolation = "Namespace"')
    config = ["--config", tmp_path / "sandlot.toml"]
    assert output("run", *config, "--", "cat", "/mark", cwd="/") == "image"
    assert output("run", "--image", "./image", "--", "cat", "/mark", cwd=tmp_path) == "image"
    assert output("run", *config, "--image", "", "--", "python", "-c", "print(1)") == "1"
    assert BoxFlags(image="./image").argv() == ["--image", os.path.abspath("image")]
