"""Conformance tests of `box.files`."""

import codecs
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlot import EditFailed, Sandbox

from ._base import Base, own_box, skip_if_simulation_waives

_ENCODINGS = [
    ("utf-8", b""),
    ("utf-8", codecs.BOM_UTF8),
    ("latin-1", b""),
    ("utf-16-le", codecs.BOM_UTF16_LE),
    ("utf-16-be", codecs.BOM_UTF16_BE),
    ("utf-32-le", codecs.BOM_UTF32_LE),
]
_ON_A_MISSING_PATH: dict[str, Callable[[Sandbox], object]] = {
    "read": lambda box: box.files.read("/nope"),
    "read_text": lambda box: box.files.read_text("/nope"),
    "read_lines": lambda box: box.files.read_lines("/nope"),
    "edit": lambda box: box.files.edit("/nope", "a", "b"),
    "list": lambda box: box.files.list("/nope"),
    "stat": lambda box: box.files.stat("/nope"),
    "move": lambda box: box.files.move("/nope", "b"),
    "copy": lambda box: box.files.copy("/nope", "b"),
    "remove": lambda box: box.files.remove("/nope", recursive=True),
    "glob": lambda box: box.files.glob("*", "/nope"),
    "grep": lambda box: box.files.grep("a", "/nope"),
}


class FileTests(Base):
    """Rules 3, 9 and 11 for files, and text as people save it."""

    @pytest.mark.parametrize("size", [0, 256, 5_000_000])
    def test_rule_3_file_bytes_are_exact(self, box: Sandbox, size: int) -> None:
        data = random.Random(size).randbytes(size)
        box.files.write("new/folder/a.bin", data)
        assert box.files.read(f"{box.workdir}/new/folder/a.bin") == data
        assert box.files.read("new/folder/a.bin", offset=100, length=7) == data[100:107]
        assert box.run("cat new/folder/a.bin", max_output=size).stdout_bytes == data

    @pytest.mark.parametrize(
        "name", ["a:b:c", "two\nlines", "-rf", "$(x) '\"*", "\u4e16\u754c", "\udcff"], ids=ascii
    )
    def test_rule_3_any_name_is_exact(self, box: Sandbox, name: str) -> None:
        if not name.isprintable():
            skip_if_simulation_waives(box, 3)
        path = f"{box.workdir}/{name}"
        box.files.write(name, "hay\nneedle\n")
        assert [(m.path, m.line, m.text) for m in box.files.grep("needle")] == [(path, 2, "needle")]
        assert [entry.name for entry in box.files.list()] == [name]
        assert [entry.path for entry in box.files.glob("*")] == [path]
        assert box.run(["cat", path]).stdout == "hay\nneedle\n"

    @pytest.mark.parametrize(("encoding", "mark"), _ENCODINGS)
    @pytest.mark.parametrize("ending", ["\n", "\r\n"], ids=["lf", "crlf"])
    def test_rule_3_an_edit_keeps_the_other_bytes(
        self, box: Sandbox, encoding: str, mark: bytes, ending: str
    ) -> None:
        def saved(text: str) -> bytes:
            return mark + text.replace("\n", ending).encode(encoding)

        box.files.write("a.txt", saved("caf\u00e9\na\nb\nz"))
        assert box.files.read_text("a.txt") == f"caf\u00e9{ending}a{ending}b{ending}z"
        assert box.files.read_lines("a.txt", limit=2).lines == ["caf\u00e9", "a"]
        assert [(m.line, m.text) for m in box.files.grep("f\u00e9")] == [(1, "caf\u00e9")]
        assert [m.line for m in box.files.grep("^b$", regex=True)] == [3]
        assert box.files.edit("a.txt", "a\nb", "\u00fc\nv\nw") == 1
        assert box.files.read("a.txt") == saved("caf\u00e9\n\u00fc\nv\nw\nz")

    def test_rule_4_a_long_edit(self, box: Sandbox) -> None:
        long = "\u043f\u0440\u0438\u0432\u0435\u0442" * 3000
        box.files.write("a.txt", f"<{long}>")
        assert box.files.edit("a.txt", long, long.upper()) == 1
        assert box.files.read_text("a.txt") == f"<{long.upper()}>"

    def test_an_edit_that_is_not_sure_changes_nothing(self, box: Sandbox) -> None:
        box.files.write("a.txt", "a a")
        for old, matches in (("a", 2), ("b", 0)):
            with pytest.raises(EditFailed) as failure:
                box.files.edit("a.txt", old, "c")
            assert failure.value.matches == matches
        assert box.files.read("a.txt") == b"a a"
        assert box.files.edit("a.txt", "a", "c", replace_all=True) == 2

    def test_rule_8_a_fifo_is_an_error_not_a_hang(self, box: Sandbox) -> None:
        box.run("mkfifo pipe").check()
        files = box.files
        for call in (
            files.read,
            files.read_lines,
            lambda p: files.write(p, "a"),
            lambda p: files.grep("a", p),
        ):
            with pytest.raises(OSError, match="regular file"):
                call("pipe")
        assert files.grep("a") == []

    @own_box
    def test_rule_8_the_workspace_cannot_shadow_the_tools(self, box: Sandbox) -> None:
        for module in ("json", "re", "os", "shutil", "sitecustomize"):
            box.files.write(f"{module}.py", "raise SystemExit(1)")
        box.run("true")
        assert len(box.files.grep("Exit.1", regex=True)) == len(box.files.glob("*.py")) == 5

    def test_rule_9_edits_at_once_all_land(self, box: Sandbox) -> None:
        box.files.write("a.txt", "".join(f"<{n}>" for n in range(40)))
        with ThreadPoolExecutor(8) as pool:
            assert sum(pool.map(lambda n: box.files.edit("a.txt", f"<{n}>", f"[{n}]"), range(40))) == 40
        assert box.files.read_text("a.txt") == "".join(f"[{n}]" for n in range(40))

    @pytest.mark.parametrize("call", _ON_A_MISSING_PATH)
    def test_rule_11_a_missing_path_is_an_error(self, box: Sandbox, call: str) -> None:
        with pytest.raises(FileNotFoundError, match="/nope"):
            _ON_A_MISSING_PATH[call](box)

    def test_rule_11_the_wrong_kind_of_path_is_an_error(self, box: Sandbox) -> None:
        box.files.write("folder/file", "a")
        for call in (box.files.read, lambda path: box.files.write(path, "a")):
            with pytest.raises(IsADirectoryError):
                call("folder")
        with pytest.raises(NotADirectoryError):
            box.files.list("folder/file")
        with pytest.raises(NotADirectoryError):
            box.files.write("folder/file/below", "a")

    def test_a_folder_is_copied_and_symlinks_are_resolved(self, box: Sandbox) -> None:
        box.files.write("original/deep/a.txt", "abc")
        box.run("ln -s deep original/link && chmod 750 original/deep/a.txt").check()
        box.files.copy("original", "new/copy")
        box.files.remove("original", recursive=True)
        copy = box.files.realpath("new/copy")
        assert box.files.realpath("new/copy/link/../link/missing") == f"{copy}/deep/missing"
        assert box.files.read("new/copy/link/a.txt") == b"abc"
        assert box.files.stat("new/copy/deep/a.txt").mode & 0o777 == 0o750

    def test_folders_are_made_moved_and_removed(self, box: Sandbox) -> None:
        box.files.mkdir("a/b")
        box.files.write("a/b/c.txt", "abc")
        box.files.move("a", "x/y")
        assert (box.files.exists("a"), box.files.stat("x/y/b").is_dir) == (False, True)
        assert box.files.stat("x/y/b/c.txt").size == 3
        with pytest.raises(OSError, match="not empty"):
            box.files.remove("x")
        box.files.remove("x", recursive=True)
        assert box.files.list() == []
