"""A project's files can't make a build read other folders, or use the host's memory without limit."""

import asyncio
import gzip
import io
import tarfile

import pytest

from sandlot import InvalidArgument, TooLarge
from sandlot.builder import trees, wildcards
from sandlot.builder.context import BuildContext
from sandlot.builder.packed_stage import PackedStage
from sandlot.images import archives
from sandlot.images.build_file import find_build_file
from support.trees import write


def tar_of(names, form=tarfile.GNU_FORMAT, headers=None):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=form) as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.pax_headers = headers or {}
            archive.addfile(member)
    return data.getvalue()


@pytest.fixture(params=["ADD", "a box", "an image"])
def read(request, tmp_path):
    """Lists a tar file's members, as a build does when it comes from there."""

    def read(data):
        (tmp_path / "a.tar").write_bytes(data)
        if request.param == "ADD":
            tree = trees.from_archive("a.tgz", lambda: io.BytesIO(gzip.compress(data, 1)))
        elif request.param == "a box":
            tree = trees.from_box("a", tmp_path / "a.tar")
        else:
            tree = asyncio.run(PackedStage(tmp_path / "a.tar").tree(""))
        return [member.name for member, _ in tree.members()]

    return read


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_name_may_be_as_long_as_a_path_and_no_longer(read, form):
    assert "a" * 4000 in read(tar_of([".", "a" * 4000], form))
    with pytest.raises(TooLarge, match="name of over 4096"):
        read(tar_of([".", "a" * 5000], form))


def test_a_huge_header_is_not_read(read):
    with pytest.raises(TooLarge, match="header of over"):
        read(tar_of(["."], tarfile.PAX_FORMAT, {"comment": "a" * (2 << 20)}))


@pytest.mark.parametrize("names", [["a"] * 3000, ["a/" * 2000 + "a"]])
def test_the_list_of_files_and_their_folders_has_a_limit(read, names, monkeypatch):
    monkeypatch.setattr(archives, "_MAX_LISTING", 1 << 20)
    with pytest.raises(TooLarge, match="too many files"):
        read(tar_of([".", *names]))


def test_repeated_wildcards_find_each_path_once(tmp_path):
    write(tmp_path, {"a/b/c/d/file": ""})
    context = BuildContext(tmp_path, tmp_path / "Dockerfile", {})

    async def list_folder(folder):
        return context.list_folder(folder)

    assert asyncio.run(wildcards.expand("**/**/**/file", list_folder, recursive=True)) == ["a/b/c/d/file"]


def test_a_context_may_be_as_deep_as_the_limit_and_no_deeper(build):
    deepest = "a/" * 128
    box = build("COPY . /app/", {f"{deepest}file": "found"})
    assert box.run(f"cat /app/{deepest}file").stdout == "found"
    with pytest.raises(TooLarge, match="'a' in the build context is over 128 folders deep"):
        build("COPY . /app/", {f"{deepest}a/file": ""})


@pytest.mark.parametrize("name", ["Dockerfile", "devcontainer.json", "python/devcontainer.json"])
def test_a_folder_does_not_lead_to_another_projects_file(tmp_path, name):
    other = write(tmp_path / "other", {name: "FROM scratch\nCOPY . .", ".env": "A=1"})
    (tmp_path / "project").mkdir()
    (tmp_path / "project/.devcontainer").symlink_to(other)
    with pytest.raises(InvalidArgument, match="leads outside"):
        find_build_file(str(tmp_path / "project"))
