"""The text editor tool."""

import codecs
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlot import run_sync
from sandlot.tools.editor import EDITOR


@pytest.fixture
def edit(box):
    return lambda command, path="f", **more: run_sync(
        EDITOR.call(box, {"command": command, "path": path, **more})
    )


def test_create_and_view(edit):
    assert edit("create", "d/f", file_text="a\n\nc\n").text == "Wrote /workspace/d/f."
    assert edit("view", "d/f").text == "     1\ta\n     2\t\n     3\tc"
    assert edit("view", "d/f", view_range=[1, 1]).text == "     1\ta"
    for last in (-1, 3, 99):
        assert edit("view", "/workspace/d/f", view_range=[3, last]).text == "     3\tc"
    edit("create", file_text="")
    assert edit("view").text == "[The file is empty.]"


def test_a_long_file_says_how_to_go_on(edit, box):
    box.run("seq 50000 > f")
    *lines, note = edit("view").text.split("\n")
    assert note == f"[There is more. Continue with view_range=[{len(lines) + 1}, -1].]"
    assert lines[-1].split() == [str(len(lines))] * 2


def test_a_folder(edit, box):
    box.run("mkdir -p a/b .git empty; touch a/b/deep a/.hidden a/x .git/y z").check()
    listed = edit("view", ".").text.replace("/workspace/", "").split("\n")[1:]
    assert listed == ["a/", "a/b/", "a/x", "empty/", "z"]
    box.run("cd a; touch $(seq 6000)").check()
    assert edit("view", "/workspace/").text.endswith("/workspace/z\n[This is not all. View a subfolder.]")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (b"", "latin-1")],
)
def test_edits_keep_the_other_bytes(edit, box, mark, encoding, ending):
    def saved(text):
        return mark + text.replace("\n", ending).encode(encoding)

    box.files.write("f", saved("café\nb\x0cb\x85\nc\n"))
    for result in (
        edit("insert", insert_line=0, insert_text="zéro"),
        edit("insert", insert_line=3, insert_text="x\ny\n"),
        edit("str_replace", old_str="y\nc", new_str="ü\nd"),
    ):
        assert not result.is_error, result.text
    assert box.files.read("f") == saved("zéro\ncafé\nb\x0cb\x85\nx\nü\nd\n")
    assert edit("view", view_range=[2, 2]).text.split("\n")[0] == "     2\tcafé"


@pytest.mark.parametrize(
    ("before", "line", "text", "after"),
    [
        (b"", 0, "a", b"a\n"),
        (codecs.BOM_UTF8, 0, "a\n", codecs.BOM_UTF8 + b"a\n"),
        (b"a\r\nb", 2, "c", b"a\r\nb\r\nc"),
        (b"a", 1, "b\n", b"a\nb\n"),
        (b"a\nb\n", 1, "", b"a\n\nb\n"),
        (b"a\nb\r\nc\n", 2, "x\r\ny", b"a\nb\r\nx\r\ny\r\nc\n"),
        (b"1%\r2%\nb\n", 1, "x", b"1%\r2%\nx\nb\n"),
        (b"\xef\xbb\xbf\xff\n", 1, "é", b"\xef\xbb\xbf\xff\n\xc3\xa9\n"),
    ],
)
def test_insert(edit, box, before, line, text, after):
    box.files.write("f", before)
    edit("insert", insert_line=line, insert_text=text)
    assert box.files.read("f") == after


def test_insert_takes_new_str_and_str_replace_deletes(edit, box):
    box.files.write("f", "a b\n")
    edit("insert", insert_line=1, new_str="c")
    edit("str_replace", old_str=" b")
    assert box.files.read("f") == b"a\nc\n"


def test_inserts_at_once_all_land(edit, box):
    box.files.write("f", "")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: edit("insert", insert_line=0, insert_text=str(n)), range(20)))
    assert sorted(map(int, box.files.read("f").split())) == list(range(20))


def test_it_names_an_encoding_that_is_not_utf_8(edit, box):
    box.files.write("f", "Привет, мир\n".encode("cp1251"))
    for result in (
        edit("view"),
        edit("insert", insert_line=1, insert_text="Как дела?"),
        edit("str_replace", old_str="мир", new_str="друг"),
    ):
        assert result.text.endswith("\n[The file's encoding is taken to be cp1251.]")
    assert box.files.read("f") == "Привет, друг\nКак дела?\n".encode("cp1251")


def test_a_failure_is_explained_and_changes_nothing(edit, box):
    box.files.write("f", b"\xe9\na\na\n")
    box.run("mkfifo pipe; yes | head -c 17000000 > big").check()
    for result, said in [
        (edit("view", "nope"), "No such file"),
        (edit("view", "pipe"), "Not a regular file"),
        (edit("view", "/bin/ls"), "binary file"),
        (edit("view", view_range=[0, 2]), "count from 1"),
        (edit("view", view_range=[3, 2]), "[first, last]"),
        (edit("view", view_range=[4, 5]), "has 3 lines"),
        (edit("view", view_range=[1]), "view_range"),
        (edit("create"), "needs file_text"),
        (edit("create", ".", file_text=""), "Is a directory"),
        (edit("str_replace", old_str=""), "needs old_str"),
        (edit("str_replace", old_str="a"), "occurs 2 times"),
        (edit("str_replace", old_str="z"), "not found"),
        (edit("insert", insert_text="x"), "needs insert_line"),
        (edit("insert", insert_line=4, insert_text="x"), "from 0 to 3"),
        (edit("insert", insert_line=0, insert_text="世"), "can't hold"),
        (edit("insert", "/bin/ls", insert_line=0, insert_text="x"), "binary file"),
        (edit("insert", "big", insert_line=0, insert_text="x"), "over the 16 MiB"),
        (edit("undo_edit"), "'view', 'create'"),
    ]:
        assert (result.is_error, said in result.text) == (True, True), result.text
    assert box.files.read("f") == b"\xe9\na\na\n"
