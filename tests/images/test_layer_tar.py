"""Layers as tar files, and the folders that a provider adds or takes."""

import io
import subprocess
import tarfile

import pytest

from sandlot import InvalidArgument
from sandlot.images import layer_tar
from sandlot.providers import SnapshotContent
from support import images
from support.images import entry, folder, link


@pytest.fixture
def content(tmp_path):
    with (tmp_path / "spool").open("w+b") as spool:
        yield SnapshotContent(tmp_path, spool, 1 << 30)


def lay(tree, *entries):
    layer_tar.read_layer(tree, io.BytesIO(images.tar(entries)))


def names_in(content, path):
    content.write_folder(path, packed := io.BytesIO(), inside="top")
    with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as archive:
        return archive.getnames()


def test_a_whiteout_is_for_the_layers_below_wherever_it_comes(content):
    lay(content.image, entry("a/old"), entry("b/old"), entry("c"), link("d", "a"))
    lay(
        content.image, entry("a/new"), entry("a/.wh..wh..opq"), entry("b/new"), entry(".wh.b"), entry("d/new")
    )
    lay(content.image, entry(".wh.c"), entry(".wh.never"))
    assert [path for path, _ in content.image.entries()] == ["", "a", "a/new", "b", "b/new", "d", "d/new"]


def test_a_folder_is_written_as_a_box_sees_it(content):
    lay(content.image, folder("home", 0o711), entry("home/me/kept"), entry("home/me/gone"), entry("tmp/old"))
    lay(content.changes, entry("home/me/.wh.gone"), entry("home/me/new"), entry("etc/changed"))
    content.add_folder("/tmp", io.BytesIO(images.tar([entry("x/new"), entry("other")])), inside="x")
    content.tidy()
    assert names_in(content, "/home/me") == ["top", "top/kept", "top/new"]
    assert names_in(content, "/tmp") == ["top", "top/new"]
    assert content.changes.find("home").mode == 0o711
    assert content.changes_outside(["/home/me", "/tmp"]) == ["/etc/changed"]
    with pytest.raises(InvalidArgument, match="is a deletion"):
        content.add_folder("/tmp", io.BytesIO(images.tar([entry(".wh.mine")])))


@pytest.mark.parametrize("size_in_header", [True, False])
def test_tar_and_sandlot_read_a_sparse_file_alike(content, tmp_path, monkeypatch, size_in_header):
    if not size_in_header:
        # As for one with over 8 GiB of data.
        monkeypatch.setattr(layer_tar, "_MAX_PLAIN_SIZE", 10)
    data = b"start".ljust(1 << 20, b"\0") + b"middle".ljust(1 << 20, b"\0")
    lay(content.changes, entry("holes", data), entry("next", b"after"))
    packed = b"".join(layer_tar.write_layer(content.spool, content.changes.entries(), sparse=True))
    assert len(packed) < len(data) // 10
    assert (
        subprocess.run(["tar", "xO"], input=packed, capture_output=True, check=True).stdout == data + b"after"
    )
    layer_tar.read_layer(content.image, io.BytesIO(packed))
    files = map(content.image.find, ("holes", "next"))
    assert [b"".join(content.spool.chunks(each, [(0, each.size)])) for each in files] == [data, b"after"]
