"""Searches that skip `.git` and ignored paths. The expected results are ripgrep's, except where noted."""

import pytest

from sandlot import SandlotError, Unsupported, run_sync
from sandlot.tools import TOOLS
from support.bare import registered  # noqa: F401
from support.programs import require

RULES = {
    ".gitignore": "node_modules/\n/build\ndist/\n*.log\n!keep.log\n.env\ndata/*\n!data/README\nreopened\n",
    ".ignore": "vendor/\n!reopened\n",
    ".git/info/exclude": "scratch\n",
    ".venv/.gitignore": "*\n",
    "src/.gitignore": "/generated.py\r\n!debug.log\r\n",
    "inner/.gitignore": "own\n",
}
KEPT = [".env.example", ".github/ci.yml", "data/README", "inner/dist/a.js", "keep.log", "reopened"]
KEPT += ["src/a.py", "src/build/b.py", "src/debug.log", "src/deep/generated.py"]
IGNORED = [".env", ".git/config", ".venv/lib/c.py", "a.log", "build/d.js", "data/big.csv", "inner/.git"]
IGNORED += ["inner/own", "inner/vendor/e", "node_modules/p/dist/f.js", "node_modules/p/g.js", "scratch"]
IGNORED += ["src/deep/h.log", "src/dist/i.js", "src/generated.py", "vendor/j"]
KINDS = {"bubblewrap": None, "subprocess": None, "simulated": None, "bare": "busybox"}
SEARCHES = [
    (".", None, KEPT),
    ("src", None, ["src/a.py", "src/build/b.py", "src/debug.log", "src/deep/generated.py"]),
    ("src/deep/../deep", None, ["src/deep/../deep/generated.py"]),
    (".", "*.js", ["inner/dist/a.js"]),
    (".", "*.log", ["a.log", "keep.log", "src/debug.log", "src/deep/h.log"]),
    (".", ".env", [".env"]),
    ("a.log", None, ["a.log"]),
    (".git", None, [".git/config"]),
    ("build", None, ["build/d.js"]),
    # Here ripgrep finds less, since it goes on applying rules inside a folder that was asked for.
    ("node_modules", None, ["node_modules/p/dist/f.js", "node_modules/p/g.js"]),
    ("node_modules/p", None, ["node_modules/p/dist/f.js", "node_modules/p/g.js"]),
    (".venv", None, [".venv/lib/c.py"]),
    (".venv/lib", None, [".venv/lib/c.py"]),
    (".", ".venv/**", [".venv/lib/c.py"]),
    (".", "node_modules/**/*.js", ["node_modules/p/dist/f.js", "node_modules/p/g.js"]),
    (".", "**/dist/*.js", ["inner/dist/a.js", "src/dist/i.js"]),
    (".", "{build,src/dist}/*", ["build/d.js", "src/dist/i.js"]),
    # And here it finds more, since a glob that matches everything overrides all its rules.
    (".", "src/**", ["src/a.py", "src/build/b.py", "src/debug.log", "src/deep/generated.py"]),
]


def fill(box):
    for path, content in {**RULES, **dict.fromkeys(KEPT + IGNORED, "needle\n")}.items():
        box.files.write(path, content)
    return box


def names(box, found):
    return sorted(each.path.removeprefix(box.workdir + "/") for each in found)


def grep(box, path=".", glob=None):
    return names(box, box.files.grep("needle", path, glob=glob, skip_ignored=True))


def call(box, name, **arguments):
    return run_sync(next(tool for tool in TOOLS if tool.name == name).call(box, arguments))


@pytest.mark.parametrize("provider", [*list(KINDS)[:3], pytest.param("bare", marks=pytest.mark.slow)])
def test_every_kind_of_box_skips_what_is_not_named(sandlot_create, provider):
    if KINDS[provider]:
        require(KINDS[provider])
    box = fill(sandlot_create(provider, image=KINDS[provider]))
    for path, glob, expected in SEARCHES:
        assert grep(box, path, glob) == expected, (path, glob)
        if glob:
            found = box.files.glob(glob, path, any_depth=True, skip_ignored=True)
            assert names(box, (each for each in found if each.is_file)) == expected, (path, glob)


def test_a_program_gets_everything_unless_it_asks(box):
    found = fill(box).files.grep("needle")
    assert (names(box, found), found.skipped) == (sorted(KEPT + IGNORED), [])
    assert len(box.files.glob("**/*.js")) == 5


def test_a_pushed_project_needs_no_repository(box, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/.gitignore").write_text("out/\n")
    (tmp_path / "app/a.txt").write_text("needle")
    box.push(tmp_path / "app", "app")
    box.run("mkdir app/out; cp app/a.txt app/out").check()
    assert grep(box) == ["app/a.txt"]


def test_rules_come_from_above_the_working_folder_and_the_far_side_of_a_symlink(box):
    box.run("echo '*.tmp' > /.gitignore; mkdir -p a/b; echo c > a/.gitignore; ln -s a/b link").check()
    box.run("echo needle | tee a/b/c a/b/d a/b/e.tmp").check()
    assert grep(box, "link") == ["link/d"]


def test_the_hosts_rules_do_not_reach_into_a_box_that_is_a_folder_there(sandlot_create):
    box = sandlot_create("subprocess")
    box.files.write("../.gitignore", "a.txt\n")
    box.files.write("a.txt", "needle")
    assert grep(box) == ["a.txt"]


def test_a_list_of_exceptions_holds_in_the_folder_that_is_searched(box):
    box.run(r"printf '/*\n!/src\n' > .gitignore; mkdir src out; echo needle | tee src/a out/a").check()
    assert grep(box) == ["src/a"]


def test_ignore_files_that_cannot_be_read_have_no_rules(box):
    box.run("mkdir -p a b/.gitignore c; mkfifo a/.gitignore; ln -s gone c/.gitignore").check()
    box.run("yes x | head -c 2000000 > .gitignore; echo needle | tee a/x b/x c/x").check()
    assert grep(box) == ["a/x", "b/x", "c/x"]


def test_files_in_other_encodings_keep_the_list_of_what_was_skipped(box):
    fill(box).files.write("wide.txt", "needle", encoding="utf-16")
    found = box.files.grep("needle", skip_ignored=True)
    assert names(box, found) == [*KEPT, "wide.txt"]
    assert f"{box.workdir}/node_modules/" in found.skipped


def test_many_ignored_files_and_caches_do_not_hide_a_folder(box):
    box.files.write(".gitignore", "*.o\ncache\nout")
    box.run("touch {1..2500}.o; mkdir -p {10..40}/cache z/z/out").check()
    skipped = box.files.grep("needle", skip_ignored=True).skipped
    assert (len(skipped), skipped[:2]) == (20, ["/workspace/10/cache/", "/workspace/z/z/out/"])


@pytest.mark.parametrize(
    ("outcome", "error", "words"),
    [({}, Unsupported, "older sandlot.*sandlot stop"), ({"skipped": [1]}, SandlotError, "malformed")],
)
def test_a_reply_that_does_not_say_what_was_skipped(box, monkeypatch, outcome, error, words):
    async def file_call(*_):
        return outcome, b"[]"

    monkeypatch.setattr(box.aio.files._keeper, "file_call", file_call)
    with pytest.raises(error, match=words):
        grep(box)


class TestTools:
    def test_a_result_has_only_the_project(self, box):
        assert call(fill(box), "search", pattern="needle", glob="*.js").text == "inner/dist/a.js:1:needle"
        assert call(box, "list_files", pattern="*.js").text == "inner/dist/a.js\t7 bytes"
        assert "node_modules/" in call(box, "list_files").text.split()

    @pytest.mark.parametrize(("name", "pattern"), [("search", "pin"), ("list_files", "*.js")])
    def test_nothing_found_says_what_was_skipped_and_how_to_search_it(self, box, name, pattern):
        box.run("echo lib > .gitignore; mkdir .git lib; echo pin > lib/a.js").check()
        result = call(box, name, pattern=pattern)
        assert result.text == (
            "[Nothing found. These are ignored, and were not searched: .git/, lib/. "
            "To search one, give it as the path.]"
        )
        assert (result.is_error, result.data["skipped"]) == (False, [".git/", "lib/"])
        assert call(box, name, pattern=pattern, path="lib/").text.startswith("lib/a.js")

    def test_the_note_is_one_short_line_whatever_the_names(self, box):
        box.run(r"echo '*.d' > .gitignore; mkdir $'\e[2J\n\xff.d' {10..40}.d").check()
        text = call(box, "search", pattern="needle").text
        assert r": \x1b[2J\n\udcff.d/, 10.d/," in text
        assert "18.d/ and more. To search" in text
