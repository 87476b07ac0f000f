"""Loading archives that are hostile, damaged or foreign."""

import io
import json
import os
import stat
import tarfile

import pytest

from sandlot import InvalidArgument, Snapshot, TooLarge, Unsupported
from sandlot.images import file_tree
from sandlot.images.snapshot_content import SnapshotContent
from sandlot.providers.bubblewrap.exports import _system
from sandlot.providers.local import python_runtime
from support import images
from support.exports import forged
from support.images import entry, folder, link

HOST = {"system": _system(), "python": python_runtime.VERSION}


@pytest.fixture
def refused(own_state):
    """Checks that a load fails with that error, and leaves nothing."""

    def refused(archive, match, error=InvalidArgument, **more):
        with pytest.raises(error, match=match):
            Snapshot.load(archive, provider="bubblewrap", **more)
        folders = ("layers", "images", "image-work", "snapshots", "snapshot-baselines")
        assert [path for name in folders for path in own_state.glob(f"{name}/*")] == []

    return refused


def hard_link(name, target):
    return entry(name, kind=tarfile.LNKTYPE, linkname=str(target))


@pytest.mark.parametrize("on_image", [False, True])
def test_no_path_or_link_leads_outside(refused, tmp_path, on_image):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("mine")
    up = "../" * 20 + str(outside)
    cases = [
        ([entry(f"{up}/new")], "could lead outside"),
        ([entry(f"{up}/.wh.file")], "could lead outside"),
        ([entry("a/.wh...")], "could lead outside"),
        ([entry(".wh.")], "could lead outside"),
        ([link("out", outside), entry("out/file", b"theirs")], "is no folder"),
        ([link("out", outside), folder("out/new")], "is no folder"),
        ([hard_link("twin", outside / "file")], "no file in its layer"),
        ([hard_link("twin", f"{up}/file")], "no file in its layer"),
        ([link("out", outside), hard_link("twin", "out/file")], "no file in its layer"),
        ([folder("a"), hard_link("twin", "a")], "no file in its layer"),
        ([link(".", outside)], "root is not a folder"),
        ([link("empty", "")], "no proper target"),
        ([entry("owner", uid=-1)], "owner is negative"),
        ([entry("time", pax_headers={"mtime": "nan"})], "damaged"),
    ]
    for entries, match in cases:
        layers = (entries, []) if on_image else (entries,)
        refused(forged(tmp_path / "bad.tar", *layers, host=None if on_image else HOST), match)
    assert [(path.name, path.read_text(), path.stat().st_nlink) for path in outside.iterdir()] == [
        ("file", "mine", 1)
    ]


@pytest.mark.parametrize("on_image", [False, True])
def test_nothing_gains_a_privilege(own_state, sandlot_create, tmp_path, on_image):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("mine")
    attributes = {f"SCHILY.xattr.{name}": "y" for name in ("user.overlay.redirect", "security.capability")}
    hostile = [
        entry("bad/setuid", b"x", mode=0o6755, pax_headers=attributes),
        entry("bad/disk", kind=tarfile.BLKTYPE, devmajor=7, mode=0o666),
        entry("bad/zero", kind=tarfile.CHRTYPE, devmajor=1, devminor=5),
        entry(f"{outside}/absolute"),
        *(link("replaced", outside), entry("replaced", b"file")),
        *(link("now-folder", outside), folder("now-folder"), entry("now-folder/file")),
        *(link("out", outside), entry("out/.wh.file")),
        *(link(name, outside) for name in ("proc", "dev", "sys", "opt/sandlot")),
        entry("bad/.wh.nothing"),
    ]
    layers = ([*images.busybox(), *hostile], hostile) if on_image else (hostile,)
    loaded = Snapshot.load(forged(tmp_path / "bad.tar", *layers, host=None if on_image else HOST))
    box = sandlot_create("bubblewrap", snapshot=loaded)
    assert box.run("ls /bad; stat -c %a /bad/setuid; cat /replaced; test -e /proc/self").check().stdout == (
        "setuid\n755\nfile"
    )
    files = [*own_state.glob("layers/*/root/bad/*"), *own_state.glob("images/*/root/bad/*")]
    assert len(files) == len(layers)
    for path in files:
        assert path.lstat().st_mode == stat.S_IFREG | 0o755
        assert set(os.listxattr(path)) <= {"security.selinux"}
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("file", "mine")]


def test_a_default_box_keeps_its_usr(refused, tmp_path):
    for entries in ([link("usr", "/etc")], [entry(".wh.usr")], [entry("usr/.wh..wh..opq")]):
        refused(forged(tmp_path / "bad.tar", entries, host=HOST), "replaces /usr")


def test_foreign_files(refused, tmp_path):
    path = tmp_path / "file"
    refused(path, "No such file")
    refused(tmp_path, "not a file")
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "not a file")
    many = images.tar([entry(f"f{number}") for number in range(500)])
    for content in (b"", b"text\n", os.urandom(5000), images.tar([entry("a")]), many):
        path.write_bytes(content)
        refused(path, "no snapshot")
    with tarfile.open(path, "w") as archive:
        archive.add(images.layout(tmp_path / "image", [entry("a")]), ".")
    refused(path, "pass it as image=")
    refused(forged(path, [], [], format=2), "later sandlot", Unsupported)
    refused(forged(path, [], [], architecture="s390x"), "is for s390x", Unsupported)
    refused(forged(path, [], [], architecture="\x1b[2J"), "damaged")
    refused(forged(path, [], [], built=True, config={"User": "-x y"}), "must be a name")
    refused(forged(path, [], [], []), "damaged")


def test_any_damage_is_found(refused, tmp_path):
    path = forged(tmp_path / "good.tar", [entry("a", os.urandom(3000))], host=HOST, baselines=b"{}\n")
    whole = path.read_bytes()
    with tarfile.open(path) as archive:
        members = archive.getmembers()
    for member in members:
        middle = member.offset_data + member.size // 2
        path.write_bytes(whole[:middle])
        refused(path, "cut short")
        path.write_bytes(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
        refused(path, "damaged")


def test_bombs(refused, tmp_path, monkeypatch):
    path, zeros = tmp_path / "bomb.tar", [entry("zeros", bytes(20 << 20))]
    refused(forged(path, zeros, host=HOST), "raise max_size", TooLarge, max_size="1MiB")
    refused(forged(path, zeros, host=HOST, sizes=[1 << 50]), "raise max_size", TooLarge)
    refused(forged(path, zeros, host=HOST, sizes=[10240]), "larger than it says")
    refused(forged(path, images.tar([]) + bytes(20 << 20), host=HOST, sizes=[10240]), "larger than it says")
    refused(forged(path, [entry("a", pax_headers={"x": "y" * (2 << 20)})], host=HOST), "header", TooLarge)
    refused(forged(path, [entry("a/" * 2020 + "b")], host=HOST), "too long", TooLarge)
    fields = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": "10"}
    beyond = entry("holes", b"1\n99\n1\n".ljust(513, b"\0"), pax_headers=fields)
    refused(forged(path, [beyond], host=HOST), "map of its holes")
    refused(forged(path, [], host=HOST, baselines=b"[" + b"[]," * 6_000_000), "were pushed", TooLarge)
    monkeypatch.setattr(file_tree, "_MAX_EXTENTS", 2)
    scattered = entry("holes", b"3\n0\n1\n2\n1\n4\n1\n".ljust(512, b"\0") + b"abc", pax_headers=fields)
    refused(forged(path, [scattered], host=HOST), "between their holes", TooLarge)
    monkeypatch.setattr(file_tree, "MAX_FILES", 50)
    for name in ("{}", ".wh.{}", "{}/a/b"):
        refused(
            forged(path, [entry(name.format(n)) for n in range(60)], host=HOST), "over 50 files", TooLarge
        )


def baselines(local="0", path="a", row=(0o100644, 2, "00", None, None, 0, ""), **more):
    record = {"local": local, "entries": {path: row}, "others": {}, "rules": [], **more}
    return json.dumps({".": record}).encode() + b"\nab"


def test_baselines_name_no_folder_on_the_host(refused, sandlot_create, tmp_path, monkeypatch):
    path, twice = tmp_path / "bad.tar", {"b": (0o100644, 2, "00", None, None, 0, "")}
    for bad in (
        *(baselines(local=name) for name in (str(tmp_path), f"../../..{tmp_path}", "", ".")),
        *(baselines(path=name) for name in ("../a", "/a", "")),
        baselines(row=(0o100644, 99, "00", None, None, 0, "")),
        baselines(row=("x", 2, "00", None, None, 0, "")),
        baselines(others=twice),
        baselines(rules=[["unknown", "", "", ["a"]]]),
        baselines(rules=[["exclude", "", "", ["a*" * 3_000_000]]]),
        b"[1]\n",
    ):
        refused(forged(path, [], host=HOST, baselines=bad), "record of what was pushed")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").mkdir()
    odd = baselines(local="project", applies={"../../x": ["a"]}, pending={"../b": [1, 2, 3, True]})
    loaded = Snapshot.load(forged(path, [entry("workspace/new", b"x")], host=HOST, baselines=odd))
    changes = sandlot_create("bubblewrap", snapshot=loaded).diff()
    assert (changes.added, changes.deleted, changes.local) == (["new"], ["a"], "")
    with pytest.raises(InvalidArgument, match="no folder on this machine"):
        changes.apply()
    assert os.listdir(tmp_path / "project") == []


@pytest.mark.timeout(60)
def test_a_small_file_cannot_ask_for_terabytes_of_zeros(refused, tmp_path):
    count, gap = 30_000, 1 << 29
    holes = "".join([f"{count}\n", *(f"{number * gap}\n1\n" for number in range(count))]).encode()
    fields = {"major": "1", "minor": "0", "name": "holes", "realsize": str(count * gap)}
    headers = {f"GNU.sparse.{name}": value for name, value in fields.items()}
    file = entry("holes", holes + bytes(-len(holes) % 512) + b"x" * count, pax_headers=headers)
    refused(forged(tmp_path / "bad.tar", [file], []), "too many holes", TooLarge)


def test_a_folder_that_a_box_packed_badly_is_refused(tmp_path):
    with (tmp_path / "spool").open("w+b") as spool:
        content = SnapshotContent(tmp_path, spool, 1 << 20)
        for packed in (b"no tar", images.tar([entry("a", bytes(9999))])[:999], images.tar([link("a", "")])):
            with pytest.raises(InvalidArgument, match="/workspace"):
                content.add_folder("/workspace", io.BytesIO(packed))
