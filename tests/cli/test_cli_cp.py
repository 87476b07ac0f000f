"""`sandlot cp`, in both directions."""

import json
from pathlib import Path

import pytest

from sandlot import Sandbox
from support.trees import contents, write

BEFORE = {"there/old": "old", "taken": "old", "mixed/file/": "", "mixed/folder": "old"}
SOURCE = {"file": "new", "folder/inner": "new"}
# The source, the target, and the file that appears. None means an error.
RULES = [
    ("file", "copy", "copy"),
    ("file", "there", "there/file"),
    ("file", "there/", "there/file"),
    ("file", "missing/", None),
    ("file", "missing/copy", None),
    ("file", "mixed", None),
    ("file/", "copy", None),
    ("folder", "copy", "copy/inner"),
    ("folder", "copy/", "copy/inner"),
    ("folder", "there", "there/folder/inner"),
    ("folder/", "there", "there/folder/inner"),
    ("folder", "there/.", "there/folder/inner"),
    ("folder/.", "there", "there/inner"),
    ("folder/./", "there/", "there/inner"),
    ("folder/.", "copy", "copy/inner"),
    ("folder", "taken", None),
    ("folder", "mixed", None),
    ("folder", "missing/copy", None),
    ("missing", "copy", None),
]


@pytest.fixture
def dev(cli):
    with Sandbox.create(name="dev") as box:
        yield box


@pytest.mark.parametrize("inwards", [True, False], ids=["in", "out"])
def test_the_destination_is_dockers(cli, dev, inwards):
    for index, (source, target, appears) in enumerate(RULES):
        sources, targets = write(Path(f"from{index}"), SOURCE), write(Path(f"to{index}"), BEFORE)
        expected = contents(targets) | ({appears: "new"} if appears else {})
        placed = targets if inwards else sources
        dev.push(placed, placed)
        paths = f"{sources}/{source}", f"{targets}/{target}"
        code, _, said = cli(
            "cp", *((paths[0], f"dev:{paths[1]}") if inwards else (f"dev:{paths[0]}", paths[1]))
        )
        if inwards:
            dev.pull(targets, targets, overwrite=True)
        assert (code, contents(targets)) == (0 if appears else 1, expected), (source, target, said)


def test_a_bare_box_is_its_working_folder_and_a_dot_is_the_contents(cli, dev):
    write(Path(), {"a:b": "colon"})
    assert cli("cp", ".", "dev:/tmp")[0] == cli("cp", "./a:b", f"{dev.id[-12:-8]}:")[0] == 0
    assert dev.run("cat /tmp/a:b a:b").stdout == "coloncolon"
    assert cli("cp", "dev:", "back")[0] == 0
    assert contents(Path("back")) == {"a:b": "colon"}


def test_your_file_is_replaced_only_on_request_and_can_be_restored(cli, dev):
    dev.files.write("a", "box")
    Path("a").write_text("mine")
    code, _, said = cli("cp", "dev:a", ".")
    assert (code, "--overwrite" in said, Path("a").read_text()) == (1, True, "mine")
    assert (cli("cp", "--overwrite", "dev:a", ".")[0], Path("a").read_text()) == (0, "box")
    assert (cli("undo")[0], Path("a").read_text()) == (0, "mine")


def test_a_file_that_the_box_edited_is_not_passed_over(cli, dev):
    Path("a").write_text("mine")
    cli("cp", "a", "dev:")
    dev.files.write("a", "edited")
    code, _, said = cli("cp", "a", "dev:")
    assert (code, "--overwrite" in said, dev.run("cat a").stdout) == (1, True, "edited")
    assert (cli("cp", "--overwrite", "a", "dev:")[0], dev.run("cat a").stdout) == (0, "mine")


def test_all_that_stays_behind_is_named(cli, dev):
    write(Path("p"), {".gitignore": "dist/", "dist/a": "", ".env": "KEY=dummy", ".git/x": ""})
    code, printed, said = cli("cp", "-q", "p", "dev:")
    assert (code, printed, dev.run("ls -A p").stdout) == (0, "", ".gitignore\n")
    assert all(word in said for word in ("'dist/'", "'.env'", "'.git/'", "--include", "--git"))
    assert json.loads(cli("cp", "--include", "*", "--json", "p", "dev:")[1])["copied"] == [".env", "dist/a"]
    dev.run("cd p; touch .envrc; ln -s /etc/passwd link").check()
    said = cli("cp", "-q", "dev:p", "back")[2]
    assert ("'.envrc'" in said, "'link'" in said) == (True, True)
    assert contents(Path("back")).keys() == {".gitignore", ".env", "dist/a"}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("a b", "BOX:"),
        ("x:a y:b", "between boxes"),
        ("x:a -", "tar"),
        ("--git x:a b", "fetch"),
        ("-a x:a b", "owners"),
    ],
)
def test_what_it_does_not_do_is_explained(cli, arguments, named):
    code, _, said = cli("cp", *arguments.split())
    assert (code, named in said, said.count("\n")) == (2, True, 1)
