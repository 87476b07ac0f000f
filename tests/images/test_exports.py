"""Snapshots that are exported, and loaded under another state folder."""

import asyncio
import errno
import gzip
import json
import os
import signal
import subprocess
import sys
import tarfile
import threading

import pytest

import sandlot
from sandlot import Conflict, InvalidArgument, Sandbox, SandlotError, Snapshot, Unsupported
from sandlot.guest import keystore, trust
from sandlot.images import snapshot_archive
from sandlot.images.snapshot_content import SnapshotContent
from sandlot.providers.bubblewrap import exports as stored_files
from sandlot.state import snapshot_records
from support import images
from support.exports import BASE, WORK, listing, with_tools
from support.projects_to_build import project, write
from support.wheels import make_wheel

needs_images = pytest.mark.needs("skopeo", "umoci")


@pytest.fixture
def create(sandlot_create, own_state):
    return lambda **more: sandlot_create("bubblewrap", **more)


@pytest.fixture
def move(own_state, tmp_path, monkeypatch):
    """Exports a box's snapshot, ends the box, and loads the file where nothing else is stored."""

    def move(box, **more):
        home = tmp_path / f"elsewhere-{os.urandom(4).hex()}"
        snapshot = box.snapshot()
        box.close()
        archive = snapshot.export(tmp_path / "snapshot.tar", overwrite=True)
        home.mkdir(0o700)
        (home / "cache").symlink_to(own_state / "cache")
        monkeypatch.setenv("SANDLOT_HOME", str(home))
        return Snapshot.load(archive, **more)

    return move


def stored():
    """All that snapshots have in the state folder."""
    home = snapshot_records.state_home()
    folders = ("layers", "images", "image-work", "snapshots", "snapshot-baselines")
    return sorted(str(path.relative_to(home)) for name in folders for path in home.glob(f"{name}/*"))


def unpacked(archive):
    """All the bytes in an archive, without compression."""
    with tarfile.open(archive) as outer:
        parts = [outer.extractfile(member).read() for member in outer if member.isreg()]
    return b"".join(gzip.decompress(each) if each[:2] == b"\x1f\x8b" else each for each in parts)


@pytest.mark.parametrize("on_image", [False, pytest.param(True, marks=needs_images)])
def test_the_files_are_the_same_and_stay_so_when_exported_again(create, move, tmp_path, on_image):
    box = create(image=images.layout(tmp_path / "image", with_tools()) if on_image else None)
    box.run(BASE).check()
    box.snapshot()
    box.run(WORK).check()
    box.run(
        "rm /bin/which" if on_image else "rm /usr/bin/yes /etc/gitconfig; echo x > /usr/local/bin/x"
    ).check()
    before, exact = listing(box), "stat -c %y /work/script /work/relative"
    times = box.run(exact).stdout
    for _ in range(2):
        box = create(snapshot=move(box))
        assert listing(box) == before
        assert box.run(exact).stdout == times
        assert box.run("stat -c %i /work/first /work/private/third | sort -u").stdout.count("\n") == 1
        gone = ["/bin/which"] if on_image else ["/usr/bin/yes", "/etc/gitconfig"]
        assert not any(map(box.files.exists, gone))
        assert on_image or box.files.read_text("/usr/local/bin/x") == "x\n"


def test_a_sparse_file_stays_small(create, move, tmp_path):
    box = create(disk="unlimited")
    box.run("truncate -s 500G big && echo end >> big && echo start | dd of=big conv=notrunc").check()
    box = create(snapshot=move(box))
    assert (tmp_path / "snapshot.tar").stat().st_size < 100_000
    assert (
        box.run("head -c 6 big; tail -c 4 big; stat -c %s big").stdout == f"start\nend\n{(500 << 30) + 4}\n"
    )
    assert int(box.run("du -k big").stdout.split()[0]) < 200


def test_a_file_with_more_holes_than_a_header_can_list(create, move):
    box = create(disk="unlimited")
    script = "f = open('many', 'wb')\nfor n in range(21000): f.seek(n * 8192 + n // 99 * 9999); f.write(b'x')"
    box.run(["python", "-c", script]).check()
    before = box.run("cksum many").stdout
    assert create(snapshot=move(box)).run("cksum many").stdout == before


@pytest.mark.slow
def test_a_loaded_snapshot_serves_as_any_other(create, move, tmp_path):
    wheel = make_wheel(tmp_path, "carried")
    box = create()
    box.push(wheel)
    box.run(f"pip install --no-index {wheel.name}").check()
    loaded = move(box, name="carried")
    assert Snapshot.get("carried") == loaded
    outcomes = sandlot.map(lambda box, _: box.run("python -c 'import carried'").ok, [1, 2], snapshot=loaded)
    assert [each.value for each in outcomes] == [True, True]
    with Sandbox.create(snapshot="carried", setup="echo more > /more") as box:
        with box.fork(1) as (fork,):
            assert fork.run("python -c 'import carried' && cat /more").stdout == "more\n"
        box.rollback(loaded)
        assert not box.files.exists("/more")
        sandlot.gc()
        for snapshot in Snapshot.list():
            snapshot.delete()
        assert box.run("python -c 'import carried'").ok
    sandlot.gc()
    assert stored() == []


@needs_images
def test_a_build_keeps_its_settings_and_its_archive_is_an_image(create, move, tmp_path):
    project(tmp_path / "project", "ENV BUILT=yes\nWORKDIR /app\nUSER app\n")
    box = create(image=tmp_path / "project", env={"GIVEN": "a-value-from-env"})
    box.run("echo made > file").check()
    show = "echo $BUILT $(id -u) $(pwd) $(cat /app/file)"
    before = box.run(show).stdout
    assert before.startswith("yes")
    box = create(snapshot=(loaded := move(box)))
    assert box.run(f"{show} $GIVEN").stdout == before
    box.rollback(loaded)
    archive = tmp_path / "snapshot.tar"
    assert not any(word in unpacked(archive) for word in (b"a-value-from-env", os.fsencode(tmp_path)))
    assert create(image=archive).run("echo $BUILT; cat /app/file").stdout == "yes\nmade\n"
    config = subprocess.check_output(["skopeo", "inspect", "--config", f"oci-archive:{archive}"])
    assert {"User": "app", "WorkingDir": "/app"}.items() <= json.loads(config)["config"].items()
    # As through a registry.
    command = [
        "skopeo",
        "--insecure-policy",
        "copy",
        "-q",
        f"oci-archive:{archive}",
        f"oci-archive:{archive}.2",
    ]
    subprocess.run(command, check=True)
    assert create(snapshot=Snapshot.load(f"{archive}.2")).run(show).stdout == before
    # One for both loads, and one for `image=`.
    assert len([each for each in stored() if each.startswith("images/")]) == 2


def test_a_diff_gives_the_same_patch_and_nothing_is_applied(create, move, tmp_path, monkeypatch):
    pushed = tmp_path / "project"
    write(pushed, {"a.txt": "one\n", "sub/b.txt": "two\n", "gone": "x\n", ".gitignore": "*.log\n"})
    box = create(push=pushed, setup="echo made > made-by-setup; echo x > setup.log")
    box.push(pushed / "sub", "sub")
    box.run("echo before >> a.txt").check()
    start, work = (
        box.snapshot(),
        "echo after >> a.txt; rm gone; echo n > new; echo i > new.log; echo c >> sub/b.txt",
    )
    box.run(work).check()
    expected = [(changes.patch, changes.ignored) for changes in map(box.diff, (".", "sub"))]
    box.rollback(start)
    box = create(snapshot=move(create(snapshot=move(box))))
    assert os.fsencode(tmp_path) not in unpacked(tmp_path / "snapshot.tar")
    box.run(work).check()
    assert [(changes.patch, changes.ignored) for changes in map(box.diff, (".", "sub"))] == expected
    changes = box.diff(".")
    assert (changes.local, changes.flagged, changes.modified) == ("", [], ["a.txt"])
    monkeypatch.chdir(pushed)
    with pytest.raises(InvalidArgument, match="no folder on this machine"):
        changes.apply()
    with pytest.raises(InvalidArgument, match="no repository on this machine"):
        box.fetch(branch="x", remote=".")
    assert (pushed / "a.txt").read_text() == "one\n"


def test_a_push_gives_a_loaded_folder_a_place_on_this_machine(create, move, tmp_path):
    write(tmp_path / "theirs", {"a.txt": "one\n"})
    write(tmp_path / "mine", {"a.txt": "one\n"})
    box = create(snapshot=move(create(push=tmp_path / "theirs")), push=tmp_path / "mine")
    box.run("echo two > a.txt").check()
    box.diff().apply()
    assert [(tmp_path / name / "a.txt").read_text() for name in ("mine", "theirs")] == ["two\n", "one\n"]


def test_secrets_and_this_machines_mirrors_stay_behind(create, move, tmp_path, serve, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"http://mirror.test:{serve(lambda request: None).port}/simple")
    write(tmp_path / "data", {"f": "only-mounted"})
    secret = sandlot.Secret("TOKEN", value="the-real-value", hosts=["api.test"])
    box = create(
        secrets=[secret],
        mounts={"/data": tmp_path / "data"},
    )
    box.allow("@pip")
    assert "mirror.test" in box.files.read_text("/etc/pip.conf")
    box.run("echo '# Written by sandlot' > mine; echo $TOKEN > placeholder").check()
    loaded = move(box)
    content = unpacked(tmp_path / "snapshot.tar")
    assert not [
        word
        for word in (b"the-real-value", b"PRIVATE KEY", b"mirror.test", b"only-mounted")
        if word in content
    ]
    assert create(snapshot=loaded).files.exists("mine")


def test_a_users_own_settings_are_not_taken_for_sandlots(create, move, serve, monkeypatch, caplog):
    monkeypatch.setenv("PIP_INDEX_URL", f"http://mirror.test:{serve(lambda request: None).port}/simple")
    box = create()
    box.allow("@pip")
    box.run("echo 'timeout = 99' >> /etc/pip.conf; echo '# Written by sandlot fans' > ~/.notes").check()
    box.run("mkdir -p /opt/app/etc; cp /etc/uv/uv.toml /opt/app/etc").check()
    box = create(snapshot=move(box))
    assert box.files.exists("/opt/app/etc/uv.toml") and not box.files.exists("/etc/uv/uv.toml")
    box.allow("@pip")
    assert (
        box.run("tail -n1 /etc/pip.conf; cat ~/.notes").stdout == "timeout = 99\n# Written by sandlot fans\n"
    )
    assert "'/etc/pip.conf'" in caplog.text and "package mirror" in caplog.text


@pytest.mark.parametrize("on_image", [False, pytest.param(True, marks=needs_images)])
def test_the_certificates_that_sandlot_added_stay_behind(create, move, tmp_path, on_image):
    def pem(text):
        return f"-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n"

    bundle, java = "/etc/ssl/certs/ca-certificates.crt", "/opt/java/17/lib/security/cacerts"
    stores = [images.entry(bundle, pem("AAAA").encode()), images.entry(java, keystore.dump({b"a": b"a"}))]
    image = images.layout(tmp_path / "image", [*with_tools(), *stores]) if on_image else None
    secrets = [sandlot.Secret("TOKEN", value="the-real-value", hosts=["api.test"])]
    box = create(image=image, secrets=secrets)
    authority = box.files.read_text("/etc/ssl/certs/sandlot.pem")
    (der,) = trust.certificates(authority.encode())
    assert not on_image or der in box.files.read(java)
    box.snapshot().export(tmp_path / "plain.tar")
    content = unpacked(tmp_path / "plain.tar")
    # Only the image's own, so not those of this machine.
    assert content.count(b"BEGIN CERTIFICATE") == on_image
    assert der not in content and b"sandlot.json" not in content
    box.run(f"printf %s '{pem('BBBB')}' >> {bundle}").check()
    loaded = move(box)
    carried = create(snapshot=loaded).files.read_text(bundle)
    assert carried.endswith(pem("BBBB")) and authority not in carried
    box = create(snapshot=loaded, secrets=secrets)
    assert box.files.read_text("/etc/ssl/certs/sandlot.pem") in box.files.read_text(bundle)


def test_an_export_names_what_it_cannot_carry(create, tmp_path, caplog):
    box = create()
    box.run("mkdir -m 2775 shared; touch plain; rm /usr/bin/yes").check()
    box.snapshot().export(tmp_path / "plain.tar")
    assert not caplog.text
    box.run("touch setuid noted; chmod 4755 setuid").check()
    box.run(["python", "-c", "import os; os.setxattr('noted', 'user.a', b'b')"]).check()
    box.snapshot().export(tmp_path / "other.tar")
    assert "extended attributes of '/workspace/noted', '/workspace/setuid'." in caplog.text


def test_a_compressed_or_renamed_file_loads(create, tmp_path):
    box = create()
    box.run("echo one > a").check()
    packed = gzip.compress(box.snapshot().export(tmp_path / "one.tar").read_bytes())
    (renamed := tmp_path / "caf\xe9 (1)").write_bytes(packed)
    assert create(snapshot=Snapshot.load(renamed)).run("cat a").stdout == "one\n"
    renamed.write_bytes(packed[:-99])
    with pytest.raises(InvalidArgument, match="cut short"):
        Snapshot.load(renamed)
    renamed.write_bytes(gzip.compress(bytes(9 << 20)))
    with pytest.raises(sandlot.TooLarge, match="max_size"):
        Snapshot.load(renamed, max_size="1MiB")


def test_a_default_box_is_refused_where_it_would_differ(create, tmp_path, monkeypatch, caplog):
    box = create()
    box.run("touch $(python -c 'import site; print(site.getsitepackages()[0])')/mine.py").check()
    archive = box.snapshot().export(tmp_path / "default.tar")
    box.run("mkdir -p /var/lib/dpkg; echo >> /var/lib/dpkg/status").check()
    with_packages, before = box.snapshot().export(tmp_path / "packages.tar"), stored()
    with pytest.raises(Unsupported, match=r"default bubblewrap box.*image="):
        Snapshot.load(archive, provider="docker")
    with pytest.raises(InvalidArgument, match="holds no image"):
        create(image=archive)
    with monkeypatch.context() as patch:
        patch.setattr(stored_files.python_runtime, "VERSION", "3.99")
        with pytest.raises(Unsupported, match="pip packages are for Python"):
            Snapshot.load(archive)
    monkeypatch.setattr(stored_files, "_system", lambda: "other 1")
    with pytest.raises(Unsupported, match="system packages for"):
        Snapshot.load(with_packages)
    assert stored() == before
    Snapshot.load(archive)
    assert "programs of other 1" in caplog.text


def test_a_provider_that_cannot_says_so(create, tmp_path):
    archive = create().snapshot().export(tmp_path / "one.tar")
    with pytest.raises(Unsupported, match="simulated provider can't load"):
        Snapshot.load(archive, provider="simulated")
    record = snapshot_records.save("snapshot-0123456789ab", None, "qemu", {})
    with pytest.raises(Unsupported, match="qemu provider can't export"):
        Snapshot.get(record["id"]).export(tmp_path / "two.tar")
    assert not (tmp_path / "two.tar").exists()


@pytest.mark.parametrize("unnamed", [True, False])
def test_an_export_replaces_no_file_unasked(create, tmp_path, monkeypatch, unnamed):
    if not unnamed:
        monkeypatch.delattr(os, "O_TMPFILE")
    (out := tmp_path / "out").mkdir()
    snapshot, target, real = create().snapshot(name="one"), out / "file.tar", snapshot_archive.write

    def write_late(*arguments):
        target.write_text("mine")
        real(*arguments)

    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(snapshot_archive, "write", write_late)
        for _ in ("it appears meanwhile", "it is there"):
            with pytest.raises(Conflict, match="overwrite=True"):
                snapshot.export(target)
        patch.setattr(snapshot_archive, "write", fill_the_disk)
        with pytest.raises(SandlotError, match="No space left"):
            snapshot.export(target, overwrite=True)
    assert target.read_text() == "mine"
    for bad in (out, out / "missing/file.tar", "/dev/null"):
        with pytest.raises(InvalidArgument):
            snapshot.export(bad, overwrite=True)
    assert snapshot.export(target, overwrite=True) == target
    assert os.listdir(out) == ["file.tar"]
    with pytest.raises(Conflict, match="named 'one' already"):
        Snapshot.load(target, name="one")
    snapshot.delete()
    with pytest.raises(InvalidArgument, match="has been deleted"):
        snapshot.export(out / "again.tar")


def test_a_name_that_an_image_would_take_for_a_deletion_is_refused(create, tmp_path):
    box = create()
    box.run("touch file .wh.file").check()
    with pytest.raises(InvalidArgument, match=r"can't be exported.*\.wh\.file"):
        box.snapshot().export(tmp_path / "out.tar")


@pytest.mark.parametrize("call", ["export", "load"])
def test_a_cancelled_call_leaves_nothing(create, tmp_path, monkeypatch, call):
    (out := tmp_path / "out").mkdir()
    snapshot = create().snapshot()
    archive, before, reached = snapshot.export(tmp_path / "one.tar"), stored(), threading.Event()

    def wait(content):
        reached.set()
        assert content._stop.wait(30)
        content.check()

    async def cancel():
        task = asyncio.create_task(
            snapshot.aexport(out / "x") if call == "export" else Snapshot.aload(archive)
        )
        assert await asyncio.to_thread(reached.wait, 30)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    monkeypatch.setattr(SnapshotContent, "tidy", wait)
    asyncio.run(cancel())
    assert (stored(), os.listdir(out)) == (before, [])


def test_a_load_whose_record_cannot_be_written_leaves_nothing(create, tmp_path, monkeypatch):
    archive, before = create().snapshot().export(tmp_path / "one.tar"), stored()

    def refuse(_):
        raise Conflict("Another process took the name.")

    monkeypatch.setattr(snapshot_records, "write", refuse)
    with pytest.raises(Conflict):
        Snapshot.load(archive)
    assert stored() == before


@pytest.mark.slow
@pytest.mark.parametrize("call", ["Snapshot.list()[0].export('out/two.tar')", "Snapshot.load('one.tar')"])
def test_what_a_killed_call_leaves_is_collected(create, tmp_path, call):
    (tmp_path / "out").mkdir()
    create().snapshot().export(tmp_path / "one.tar")
    before = stored()
    script = f"""if True:
        import os
        from sandlot import Snapshot
        os.fsync = lambda _: os.kill(os.getpid(), 9)
        {call}
    """
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode
        == -signal.SIGKILL
    )
    sandlot.gc()
    assert (stored(), os.listdir(tmp_path / "out")) == (before, [])


@pytest.mark.slow
def test_the_command_line(create, tmp_path):
    def run(*words):
        command = [sys.executable, "-m", "sandlot", "snapshots", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    create().snapshot(name="one")
    assert run("export", "one", "one.tar").returncode == 0
    assert "--overwrite" in run("export", "one", "one.tar").stderr
    assert "--max-size" in run("load", "one.tar", "--max-size", "10").stderr
    assert run("load", "one.tar", "--name", "two").stdout.strip() == Snapshot.get("two").id
