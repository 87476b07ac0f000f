"""File calls, beyond what the contract asks of every provider."""

import asyncio

import pytest

from sandlot import InvalidArgument, TooLarge
from sandlot.api import async_files


class TestWrite:
    @pytest.fixture
    def small_disk(self, sandlot_create):
        """Its /dev/shm holds 16 MiB."""
        return sandlot_create("bubblewrap", memory="64MiB", approximate_limits=True)

    def test_it_keeps_modes_and_links(self, box):
        box.run("echo a > script; chmod 750 script; ln -s script soft; echo a > one; ln one two").check()
        box.files.write("soft", "b")
        box.files.edit("one", "a", "c")
        assert box.run("stat -c '%a %F' script soft; cat script two").stdout == (
            "750 regular file\n777 symbolic link\nbc\n"
        )

    def test_it_respects_a_read_only_file(self, box):
        box.run("echo a > a; chmod 444 a").check()
        with pytest.raises(PermissionError):
            box.files.write("a", "b")
        with pytest.raises(PermissionError):
            box.files.edit("a", "a", "b")

    def test_root_by_name_writes_to_a_read_only_file_and_keeps_its_mode(self, box):
        box.run("echo a > a; chmod 444 a").check()
        box.files.write("a", "b", user="root")
        assert box.run("stat -c %a a; cat a").stdout == "444\nb"

    def test_a_write_in_place_that_fails_loses_nothing(self, small_disk):
        small_disk.run("echo old > /dev/shm/a; ln /dev/shm/a /dev/shm/b").check()
        # The first doesn't fit at all, and the second not beside its draft.
        for size in (20 << 20, 10 << 20):
            with pytest.raises(OSError, match="No space"):
                small_disk.files.write("/dev/shm/a", bytes(size))
            assert small_disk.run("cd /dev/shm; ls -A; cat b").stdout == "a\nb\nold\n"

    @pytest.mark.usefixtures("bound_by_modes")
    def test_a_file_in_a_read_only_folder(self, box):
        box.run("mkdir d; echo longer > d/a; chmod 555 d").check()
        for content in ("b", "longer again", ""):
            box.files.write("d/a", content)
            assert box.run("cat d/a; ls -A /tmp | grep sandlot-").stdout == content

    def test_it_says_where_the_file_is(self, box):
        assert box.files.write("./a//b", "") == "/workspace/a/b"


class TestRead:
    def test_a_huge_file_is_refused_whole_and_read_in_parts(self, box):
        box.run("truncate -s 1G big; echo end >> big").check()
        with pytest.raises(TooLarge, match=r"256 MiB.*offset"):
            box.files.read("big")
        assert box.files.read("big", offset=1 << 30) == b"end\n"
        with pytest.raises(TooLarge, match="sed"):
            box.files.edit("big", "end", "x")

    def test_a_device_is_refused_and_proc_is_read(self, box):
        with pytest.raises(OSError, match="regular file"):
            box.files.read("/dev/zero")
        assert b"MemTotal" in box.files.read("/proc/meminfo")

    @pytest.mark.parametrize(("count", "total"), [(10, 10), (500_000, 500_000), (5_000_000, None)])
    def test_pages_of_any_size_of_file(self, box, count, total):
        box.run(f"seq {count} > a").check()
        page = box.files.read_lines("a", offset=7, limit=2)
        assert (page.lines, page.total) == (["8", "9"], total)

    def test_a_page_ends_before_a_line_that_does_not_fit(self, box):
        box.files.write("a", f"first\n{'x' * 3_000_000}\nlast")
        pages = [box.files.read_lines("a", offset=offset) for offset in range(3)]
        assert [page.lines for page in pages] == [["first"], ["x" * 512_000], ["last"]]
        assert [(page.clipped, page.total) for page in pages] == [(False, 3), (True, 3), (False, 3)]


class TestMemory:
    """No file call can kill its box."""

    @pytest.fixture
    def small(self, sandlot_create):
        box = sandlot_create("bubblewrap", memory="64MiB", approximate_limits=True)
        assert box.info.isolation != "process"
        yield box
        assert box.run("echo alive").stdout == "alive\n"

    def test_an_edit_whose_result_is_too_large(self, sandlot_create):
        box = sandlot_create("bubblewrap", memory="256MiB", approximate_limits=True)
        assert box.info.isolation != "process"
        box.files.write("a", "x\n" * 300_000)
        with pytest.raises(TooLarge, match=r"would take 'a' over 10\.67 MiB"):
            box.files.edit("a", "x", "y" * 1000, replace_all=True)
        assert box.run("uniq -c a").stdout.split() == ["300000", "x"]

    @pytest.mark.parametrize(
        ("content", "old", "new", "said"),
        [
            ("a\r\n" * 800_000, "a\n", "b", "200,000 times"),
            ("a", "a", "\x01" * (8 << 20), "box's memory"),
        ],
        ids=["matches", "request"],
    )
    def test_an_edit_that_is_too_much_work(self, small, content, old, new, said):
        small.files.write("a", content)
        with pytest.raises(TooLarge, match=said):
            small.files.edit("a", old, new, replace_all=True)

    def test_millions_of_replacements(self, small):
        small.files.write("a", "a" * (2 << 20))
        assert small.files.edit("a", "a", "b", replace_all=True) == 2 << 20

    def test_a_long_match_across_line_endings(self, small):
        small.files.write("a", "line\r\n" * 150_000)
        assert small.files.edit("a", "line\n" * 150_000, "a\n") == 1
        assert small.files.read("a") == b"a\r\n"

    def test_many_reads_at_once(self, small):
        async def sizes():
            return {len(data) for data in await asyncio.gather(*(files.read("a") for _ in range(80)))}

        files = small.aio.files
        small.files.write("a", bytes(1 << 20))
        assert asyncio.run(sizes()) == {1 << 20}


class TestSearch:
    @pytest.fixture
    def tree(self, box):
        box.run(
            "mkdir -p s/t .h; for f in a.py b.md .e s/c.py s/t/d.py .h/e.py; do echo hit > $f; done"
        ).check()
        box.run("ln -s .. s/loop").check()
        return box.files

    @pytest.mark.parametrize(
        ("pattern", "any_depth", "names"),
        [
            ("*", False, "a.py b.md s"),
            ("*/", False, "s"),
            ("*.py", False, "a.py"),
            ("*.py", True, "a.py e.py c.py d.py"),
            ("**/*.py", False, "a.py c.py d.py"),
            ("./s/*.py", False, "c.py"),
            ("/workspace/s/**/d.*", False, "d.py"),
            ("{a,b}.{py,md}", False, "a.py b.md"),
            ("[!a].??", False, "b.md"),
            (".*", False, ".e .h"),
            ("s/*.none", False, ""),
        ],
    )
    def test_glob(self, tree, pattern, any_depth, names):
        assert [entry.name for entry in tree.glob(pattern, any_depth=any_depth)] == names.split()

    def test_a_pattern_may_spell_out_the_root_but_not_a_missing_folder(self, tree):
        assert [entry.name for entry in tree.glob("/workspace/s/*.py", "/workspace")] == ["c.py"]
        with pytest.raises(FileNotFoundError, match="none"):
            tree.glob("none/*")

    def test_a_progress_bar_is_one_line(self, box):
        box.files.write("log", "start\n1%\r2%\r3%\ndone\n")
        box.files.write("classic", "a\rb\rdone")
        assert [match.line for match in box.files.grep("done")] == [3, 3]

    def test_grep_is_literal_unless_asked(self, tree):
        assert tree.grep("h.t") == []
        assert len(tree.grep("h.t", regex=True)) == 6
        assert [match.path for match in tree.grep("hit", "s", glob="t/*.py")] == ["/workspace/s/t/d.py"]
        with pytest.raises(InvalidArgument, match="not a regular expression"):
            tree.grep("(", regex=True)

    @pytest.mark.usefixtures("bound_by_modes")
    def test_a_search_is_complete_or_says_that_it_is_not(self, tree, box, monkeypatch):
        assert (tree.grep("hit", limit=6).incomplete, tree.grep("hit", limit=5).incomplete) == (None, "limit")
        box.run("chmod 0 s/t").check()
        assert tree.glob("**/*").incomplete == "unreadable"
        monkeypatch.setattr(async_files, "MAX_ENTRIES", 2)
        for call in (lambda: tree.grep("hit"), tree.list):
            with pytest.raises(TooLarge):
                call()

    def test_a_pattern_that_never_ends_is_stopped(self, box, monkeypatch):
        monkeypatch.setattr(async_files, "SEARCH_SECONDS", 0.3)
        box.files.write("a", "a" * 60 + "!")
        with pytest.raises(TooLarge, match=r"0\.3 s"):
            box.files.grep("(a+)+$", regex=True)

    def test_a_match_deep_in_a_huge_line(self, box):
        box.files.write("a", "x" * ((1 << 20) - 3) + "needle" + "x" * 5_000_000 + "\nneedle")
        found = box.files.grep("needle")
        assert [(match.line, len(match.text), "needle" in match.text) for match in found] == [
            (1, 2000, True),
            (2, 6, True),
        ]


def test_a_large_folder_is_listed(box):
    box.run("touch {1..5000}").check()
    assert len(box.files.list()) == 5000


def test_links_are_described_and_removed_not_followed(box):
    box.run("mkdir d; touch d/a; ln -s d link; ln -s nowhere broken").check()
    broken, _, link = box.files.list()
    assert (broken.link_target, broken.is_file, link.is_dir, link.is_symlink) == (
        "nowhere",
        False,
        True,
        True,
    )
    box.files.remove(link, recursive=True)
    assert box.files.exists("d/a")


def test_a_path_that_names_a_folder_is_not_taken_for_another(box):
    box.files.write("a/b", "")
    with pytest.raises(OSError, match="Invalid argument"):
        box.files.remove("a/..", recursive=True)
    with pytest.raises(IsADirectoryError):
        box.files.write("out/", "")
    assert [entry.name for entry in box.files.list()] == ["a"]


def test_a_move_crosses_file_systems(box):
    box.files.write("a/b", "c")
    box.files.move("a", "/dev/shm/x")
    assert (box.files.read("/dev/shm/x/b"), box.files.exists("a")) == (b"c", False)


@pytest.mark.parametrize("path", ["d/up/d", "d/e/../../d"])
def test_a_folder_is_removed_or_moved_by_a_path_that_leads_through_it(box, path):
    assert box.info.isolation != "process"
    make = "mkdir -p d/e/f; touch d/a d/e/f/b; ln -s .. d/up; chmod 555 d/e/f"
    box.run(make).check()
    box.files.remove(path, recursive=True)
    assert box.files.list() == []
    box.run(make).check()
    box.files.move(path, "/dev/shm/d")
    assert (box.files.list(), box.files.exists("/dev/shm/d/e/f/b")) == ([], True)


def test_a_tree_deeper_than_a_path_is_long_is_removed(box):
    assert box.info.isolation != "process"
    box.run(f"for n in $(seq 30); do mkdir {'d' * 200} && cd {'d' * 200} && touch a; done").check()
    box.files.remove("d" * 200, recursive=True)
    assert box.files.list() == []
