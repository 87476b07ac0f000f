"""`files.copy`, `files.realpath` and `files.exists`, with a guest and without one."""

import errno
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sandlot.guest.files import real_path


@pytest.fixture(params=["bubblewrap", "simulated"])
def box(request, sandlot_create):
    return sandlot_create(request.param)


def names(box, folder="."):
    return [entry.name for entry in box.files.list(folder)]


class TestCopy:
    def test_a_file_keeps_its_bytes_mode_and_time(self, box):
        data = os.urandom(3 << 20)
        box.files.write("a", data)
        box.run("chmod 751 a").check()
        box.files.copy("a", "new/b")
        old, new = box.files.stat("a"), box.files.stat("new/b")
        assert (box.files.read("new/b"), new.mode, int(new.mtime)) == (data, old.mode, int(old.mtime))

    def test_a_symlink_is_followed_as_the_source_and_replaced_as_the_target(self, box):
        box.run("echo a > a; echo b > b; ln -s a from; ln -s b to").check()
        box.files.copy("from", "to")
        assert not box.files.stat("to").is_symlink
        assert (box.files.read("to"), box.files.read("b")) == (b"a\n", b"b\n")

    def test_a_tree_keeps_empty_and_read_only_folders_and_broken_symlinks(self, box):
        box.run(
            "mkdir -p a/empty a/fixed; echo x > a/fixed/x; ln -s /nowhere a/broken; chmod 555 a/fixed"
        ).check()
        box.files.copy("a", "b")
        assert names(box, "b") == ["broken", "empty", "fixed"]
        assert box.files.stat("b/broken").link_target == "/nowhere"
        assert (box.files.stat("b/fixed").mode & 0o777, box.files.read("b/fixed/x")) == (0o555, b"x\n")

    @pytest.mark.parametrize(
        ("source", "target", "code"),
        [
            ("file", "file", errno.EINVAL),
            ("file", "full", errno.EISDIR),
            ("file", "file/below", errno.EINVAL),
            ("folder", "file", errno.ENOTDIR),
            ("folder", "file/below", errno.ENOTDIR),
            ("folder", "full", errno.ENOTEMPTY),
            ("folder", "folder/new/inner", errno.EINVAL),
            ("folder", "alias/inner", errno.EINVAL),
            ("/", "root", errno.EINVAL),
        ],
    )
    def test_a_refusal_changes_nothing(self, box, source, target, code):
        box.run("mkdir folder full; echo a > file; echo b > full/b; ln -s folder alias").check()
        with pytest.raises(OSError) as raised:
            box.files.copy(source, target)
        assert raised.value.errno == code
        assert (names(box), names(box, "folder")) == (["alias", "file", "folder", "full"], [])
        assert (box.files.read("file"), names(box, "full")) == (b"a\n", ["b"])

    def test_a_fifo_is_named_and_no_part_of_the_copy_stays(self, sandlot_create):
        box = sandlot_create("bubblewrap")
        box.run("mkdir -p a/b; echo x > a/x; mkfifo a/b/pipe").check()
        with pytest.raises(OSError, match=r"FIFO.*a/b/pipe"):
            box.files.copy("a", "b")
        assert names(box) == ["a"]

    def test_a_full_disk_leaves_the_old_file(self, sandlot_create):
        box = sandlot_create("bubblewrap", memory="128MiB", approximate_limits=True)
        box.run("head -c 50M /dev/zero > big; echo old > /dev/shm/a").check()
        with pytest.raises(OSError, match="No space"):
            box.files.copy("big", "/dev/shm/a")
        assert (names(box, "/dev/shm"), box.files.read("/dev/shm/a")) == (["a"], b"old\n")

    def test_it_has_the_users_permissions(self, sandlot_create):
        box = sandlot_create("bubblewrap")
        if box.info.users != "enforced":
            pytest.skip(box.info.waived[15])
        box.run("cd /tmp; echo a > private; chmod 600 private; echo b > setuid; chmod 4755 setuid").check()
        with pytest.raises(PermissionError):
            box.files.copy("/tmp/private", "/tmp/stolen", user="nobody")
        box.files.copy("/tmp/setuid", "/tmp/mine", user="nobody")
        assert (
            box.run("stat -c '%U %a' /tmp/mine; ls -A /tmp").stdout == "nobody 755\nmine\nprivate\nsetuid\n"
        )


class TestRealpath:
    def test_symlinks_come_before_the_dots_that_follow_them(self, box):
        box.run("mkdir -p a/b; ln -s a/b link; ln -s /elsewhere/x broken").check()
        assert box.files.realpath("link/../c/d") == f"{box.workdir}/a/c/d"
        assert box.files.realpath("broken") == "/elsewhere/x"
        assert box.files.realpath("/../..") == "/"

    def test_a_loop_is_an_error(self, box):
        box.run("ln -s a b; ln -s b a").check()
        with pytest.raises(OSError) as raised:
            box.files.realpath("a/../outside")
        assert raised.value.errno == errno.ELOOP

    @settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
    @given(st.lists(st.sampled_from(["a", "b", "up", "root", "file", "broken", "missing", "..", ".", ""])))
    def test_it_agrees_with_python(self, tmp_path, steps):
        if not (tmp_path / "a").exists():
            (tmp_path / "a/b").mkdir(parents=True)
            (tmp_path / "file").touch()
            for link, target in {"b": "a/b", "a/b/up": "../..", "a/root": tmp_path, "broken": "x/y"}.items():
                (tmp_path / link).symlink_to(target)
        path = "/".join([str(tmp_path), *steps])
        assert real_path(path) == os.path.realpath(path)


def test_exists_can_follow_symlinks(box):
    box.run("touch a; ln -s a good; ln -s nowhere broken; ln -s loop loop").check()
    paths = ["good", "broken", "loop", "loop/below"]
    assert [box.files.exists(path) for path in paths] == [True, True, True, False]
    assert [box.files.exists(path, follow_symlinks=True) for path in paths] == [True, False, False, False]
