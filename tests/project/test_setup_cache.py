"""`create(push=..., setup=...)`: what the box holds, when the setup runs again, and what comes home."""

import os
import shutil
import time

import pytest

from sandlot import CommandFailed, InvalidArgument, Pool, Sandbox, Snapshot, save_unapplied
from sandlot.project import watch
from sandlot.project.inputs import Usage
from sandlot.project.manifests import is_manifest
from sandlot.state.home import state_folder
from support import command_line, git_repositories, trees

# Like `pip install -e .`: it reads the manifest, looks through the folders, and leaves the source alone.
INSTALL = "cp pyproject.toml /tmp/installed; find . >/dev/null; mkdir -p deps; date +%N > deps/stamp"
FILES = {
    "pyproject.toml": "one\n",
    ".gitignore": "deps/\n",
    "src/a.py": "a\n",
    "src/b.py": "b\n",
    "old/c.py": "c\n",
}


@pytest.fixture(autouse=True)
def home(kept_state):
    return kept_state


@pytest.fixture
def project(tmp_path):
    return trees.write(tmp_path / "project", FILES)


@pytest.fixture
def start(sandlot_create, project):
    return lambda setup=INSTALL, **more: sandlot_create(**{"push": project, "setup": setup, **more})


def files_in(box):
    return sorted(box.run("find . -name .git -prune -o -mindepth 1 -printf '%P\\n'").check().stdout.split())


class TestPush:
    @pytest.mark.parametrize("provider", ["bubblewrap", "subprocess"])
    def test_it_needs_no_setup(self, sandlot_create, project, provider):
        (project / ".env").write_text("KEY=1")
        box = sandlot_create(provider, push=project)
        box.run("echo new > src/a.py")
        assert (box.setup, box.pushed[0].secrets, box.diff().apply().copied) == (None, [".env"], ["src/a.py"])

    def test_several_with_options(self, start, project, tmp_path):
        (tmp_path / "note").write_text("note\n")
        push = [{"local": project, "remote": "app", "exclude": "old"}, tmp_path / "note"]
        for cached in (False, True):
            box = start("cat note app/src/a.py > /tmp/both; echo more >> note", push=push)
            assert (
                box.run("cat /tmp/both note; ls app").stdout == "note\na\nnote\nmore\npyproject.toml\nsrc\n"
            )
            assert box.setup.cached is cached

    @pytest.mark.parametrize(
        ("push", "error", "message"),
        [
            ("no-such-folder", FileNotFoundError, "no-such-folder"),
            ("/dev/null", InvalidArgument, "neither a folder"),
            (3, InvalidArgument, "push must be a path"),
            ({"local": ".", "exlude": "a"}, InvalidArgument, "Did you mean 'exclude'"),
            ({"remote": "a"}, InvalidArgument, 'needs "local"'),
        ],
    )
    def test_a_mistake_is_found_before_a_box_is_made(self, push, error, message):
        with pytest.raises(error, match=message):
            Sandbox.create(push=push)
        assert Sandbox.list() == []

    def test_the_files_are_the_users(self, start):
        for _ in range(2):
            box = start(user="1234")
            box.run("touch src/new deps/new src/a.py && test -O src/a.py && test $(id -u) = 1234").check()
            assert box.diff().added == ["src/new"]

    def test_onto_a_snapshot_that_has_the_project(self, start, project):
        first = start(None)
        first.run("echo theirs > src/a.py")
        snapshot = first.snapshot()
        (project / "src/b.py").write_text("ours\n")
        for cached in (False, True):
            box = start("cat src/?.py > /tmp/seen", snapshot=snapshot)
            assert box.run("cat /tmp/seen src/?.py").stdout == "theirs\nours\n" * 2
            assert (box.setup.cached, box.diff().modified) == (cached, ["src/a.py"])


class TestWhenItRuns:
    def test_source_is_current_without_a_rebuild(self, start, project):
        first = start()
        (project / "src/a.py").write_text("edited\n")
        (project / "src/b.py").rename(project / "src/renamed.py")
        shutil.rmtree(project / "old")
        box = start()
        assert (first.setup.cached, box.setup.cached, box.setup.snapshot) == (
            False,
            True,
            first.setup.snapshot,
        )
        assert files_in(box) == [
            *(".gitignore", "deps", "deps/stamp", "pyproject.toml", "src", "src/a.py", "src/renamed.py")
        ]
        assert (box.files.read("src/a.py"), bool(box.diff())) == (b"edited\n", False)
        assert [event.detail["cached"] for event in box.audit() if event.kind == "setup"] == [True]

    def test_a_manifest_counts_even_if_it_was_not_read(self, start, project):
        start()
        lock = project / "old/Cargo.lock"
        for change, why in [
            (lambda: lock.write_text("1"), "'old/Cargo.lock' is new"),
            (lambda: lock.write_text("2"), "'old/Cargo.lock' has changed"),
            (lock.unlink, "'old/Cargo.lock' is gone"),
        ]:
            change()
            assert start().setup.reason == why

    @pytest.mark.parametrize(
        "path",
        [
            *("uv.lock", "poetry.lock", "pylock.toml", "requirements-dev.txt"),
            *("requirements/base.in", "web/package-lock.json", "yarn.lock", "pnpm-lock.yaml"),
            *("pnpm-workspace.yaml", "a/Cargo.toml", ".cargo/config.toml", "go.mod"),
            *("go.sum", "pom.xml", "app/build.gradle.kts", "gradle/libs.versions.toml"),
            *("Gemfile.lock", "a.gemspec", "environment.yml"),
        ],
    )
    def test_which_files_are_manifests(self, path):
        assert is_manifest(path) and not is_manifest(f"{path}.py")

    def test_touching_is_no_edit_and_an_edit_with_the_old_time_is(self, start, project):
        manifest = project / "pyproject.toml"
        start()
        manifest.touch()
        assert start().setup.cached
        status = manifest.stat()
        manifest.write_text("two\n")
        os.utime(manifest, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert start().files.read("/tmp/installed") == b"two\n"

    def test_scripts_and_what_they_look_for(self, start, project):
        trees.write(project, {"run": ". ./old/inner", "old/inner": "test -e src/flag && echo on > /tmp/x; :"})
        start("sh run")
        (project / "src/flag").touch()
        assert start("sh run").files.read("/tmp/x") == b"on\n"
        (project / "old/inner").write_text("echo edited > /tmp/x")
        assert start("sh run").files.read("/tmp/x") == b"edited\n"

    @pytest.mark.parametrize("copy", ["cp -r src /tmp", "tar c src | tar x -C /tmp"])
    @pytest.mark.slow
    def test_a_copy_of_the_source_is_never_stale(self, start, project, copy):
        setup = f"cat pyproject.toml; {copy}"
        (project / "src/empty").touch()
        (project / "src/link").symlink_to("a.py")
        start(setup)
        for script in ("echo 1 > a.py", "echo 1 > empty", "mkdir d; touch d/n", "rm b.py", "ln -sf d/n link"):
            git_repositories.sh(project / "src", script)
            start(setup).run("diff -r --no-dereference src /tmp/src").check()
        (project / "old/c.py").write_text("not copied")
        assert start(setup).setup.cached

    @pytest.mark.needs("make")
    def test_compiled_output_is_never_stale(self, start, project):
        makefile = "out: $(wildcard c/*.c)\n\tcc -o $@ $^\n"
        source = '#include "n.h"\nint main() { return N; }\n'
        trees.write(project, {"Makefile": makefile, "c/main.c": source, "c/n.h": "#define N 3\n"})
        assert start("make").run("./out").exit_code == 3
        (project / "c/n.h").write_text("#define N 4\n")
        assert start("make").run("./out").exit_code == 4
        (project / "src/a.py").write_text("other\n")
        box = start("make")
        assert (box.setup.cached, box.run("make -q").ok, bool(box.diff())) == (True, True, False)

    def test_beside_an_extension_a_new_module_does_not_count(self, start, project):
        trees.write(project, {"src/fast.c": "1", "src/faster.c": "2"})
        setup = f"{INSTALL}; cat $(find . -name '*.c') > /tmp/built"
        start(setup)
        trees.write(project, {"src/new.py": "", "src/inner/new.py": ""})
        assert start(setup).setup.cached
        (project / "src/inner/fastest.c").write_text("3")
        assert sorted(start(setup).files.read_text("/tmp/built")) == ["1", "2", "3"]

    def test_where_packages_are_copied_a_new_one_counts(self, start, project):
        (project / "noxfile.py").write_text("not copied")
        setup = "cat pyproject.toml; cp -r */ /tmp"
        start(setup)
        trees.write(project, {"second/new.py": "new"})
        assert start(setup).files.read("/tmp/second/new.py") == b"new"

    def test_a_setup_that_ends_the_watcher_depends_on_everything(self, start, project, guard):
        setup = f"{guard}\nkill -KILL -1; cp src/a.py /tmp"
        start(setup)
        assert start(setup).setup.cached
        (project / "src/a.py").write_text("edited\n")
        assert start(setup).files.read("/tmp/a.py") == b"edited\n"

    def test_mounts(self, sandlot_create, tmp_path):
        data = trees.write(tmp_path / "data", {"in/a": "a\n", "unread/b": "b\n"})
        (single := tmp_path / "single").write_text("s\n")

        def start():
            box = sandlot_create(
                mounts={"/data": data, "/single": single}, setup="cat /data/in/* /single > x"
            )
            return box.setup.cached, box.files.read_text("x").split()

        start()
        (data / "unread/b").write_text("edited\n")
        assert start() == (True, ["a", "s"])
        (data / "in/a").write_text("A\n")
        assert start() == (False, ["A", "s"])
        (data / "in/c").write_text("c\n")
        assert start() == (False, ["A", "c", "s"])
        single.write_text("S\n")
        assert start() == (False, ["A", "c", "S"])

    def test_git_is_current_and_counts_only_if_it_was_asked(self, start, project, git_home):
        git_repositories.sh(project, "git init -q; git add -A; git commit -qm one; git tag v1")
        push, describe = {"local": project, "git": True}, "git describe --tags > /tmp/version"
        start(push=push), start(describe, push=push)
        git_repositories.sh(project, "git mv old new; git commit -qm two; git tag v2; git rm -q src/b.py")
        box = start(push=push)
        assert box.setup.cached
        assert box.run("git log -1 --format=%s; git status --short").stdout == "two\nD  src/b.py\n"
        assert start(describe, push=push).files.read("/tmp/version") == b"v2\n"

    def test_rebuild(self, start, project):
        first, again = start(), start(rebuild=True)
        assert first.files.read("deps/stamp") != again.files.read("deps/stamp")
        assert [each.id for each in Snapshot.list()] == [again.setup.snapshot] == [start().setup.snapshot]
        with Pool(3, push=project, setup=INSTALL, rebuild=True) as pool:
            stamps = set()
            for _ in range(3):
                with pool.take() as box:
                    stamps.add(box.files.read("deps/stamp"))
        assert len(stamps) == 1 and again.files.read("deps/stamp") not in stamps


class TestWhatIsCached:
    def test_it_holds_no_pushed_file_and_serves_no_other_project(self, start, project, sandlot_create):
        (project / ".env").write_text("KEY=1")
        first = start(push={"local": project, "include": ".env"})
        assert first.files.exists(".env")
        assert files_in(sandlot_create(snapshot=first.setup.snapshot)) == ["deps", "deps/stamp"]
        assert not start().files.exists(".env")
        assert not start(push=shutil.copytree(project, project.with_name("other"))).setup.cached

    def test_what_it_made_of_a_file_goes_with_that_file(self, start, project):
        (project / ".env").write_text("KEY=1")
        start("cp .e?v copy || :", push={"local": project, "include": ".env"})
        assert not start("cp .e?v copy || :").files.exists("copy")

    def test_superseded_and_unused_ones_are_deleted(self, start, project, home):
        unused = start("true", push=None)
        unused.close()
        (note,) = state_folder("setups").iterdir()
        os.utime(note, (0, time.time() - 31 * 86400))
        made = []
        for version in "1234":
            (project / "pyproject.toml").write_text(version)
            with start() as box:
                made.append(box.setup.snapshot)
        assert [each.id for each in Snapshot.list()] == made[2:]
        assert len(os.listdir(home / "layers")) == 2
        (project / "pyproject.toml").write_text("3")
        assert start().setup.cached

    def test_a_failure_shows_both_streams_and_is_not_cached(self, start):
        with pytest.raises(CommandFailed, match=r"(?s)setup failed.*the error") as failure:
            start("echo the error; echo a warning >&2; exit 2")
        assert "a warning" in str(failure.value) and Snapshot.list() == []


class TestWhatComesHome:
    SETUP = f"{INSTALL}; echo made > generated; echo patched >> src/a.py; rm -r old; chmod 700 src"

    def test_none_of_the_setups_work(self, start, project):
        for _ in range(2):
            box = start(self.SETUP)
            assert (
                box.run("cat src/a.py; stat -c %a src; test ! -e old").check().stdout == "a\npatched\n700\n"
            )
            for each in (box, *box.fork(1)):
                changes = each.diff()
                assert (bool(changes), changes.ignored, save_unapplied(each)) == (False, [], None)
                each.close()

    def test_all_that_is_done_afterwards(self, start, project):
        start(self.SETUP)
        box = start(self.SETUP)
        box.run("echo mine >> src/a.py; echo mine > generated; rm src/b.py; echo mine > deps/work").check()
        changes = box.diff()
        assert (changes.added, changes.deleted, changes.ignored) == (["generated"], ["src/b.py"], ["deps/"])
        changes.apply()
        assert (project / "src/a.py").read_text() == "a\npatched\nmine\n" and (project / "old/c.py").exists()

    def test_in_a_kept_box_after_a_restart(self, start, project):
        start()
        box = Sandbox.create(push=project, setup=INSTALL, keep=True)
        assert (box.setup.cached, len(box.pushed[0].copied)) == (True, len(FILES))
        box.run("echo new > src/a.py")
        box.stop()
        changes = Sandbox.attach(box.id).diff()
        assert (changes.modified, changes.added, changes.ignored) == (["src/a.py"], [], [])


@pytest.mark.slow
def test_the_command_line_and_its_settings(project):
    settings = project.parent / "sandlot.toml"
    settings.write_text('push = "project"\nsetup = "cp pyproject.toml copy"\n')

    def run(*flags):
        done = command_line.sandlot("run", *flags, "--", "cat copy")
        return done.stdout, done.stderr.decode().strip().removeprefix("sandlot: The setup ")

    flags = ("--push", project, "--setup", "cp pyproject.toml copy")
    assert run(*flags) == (b"one\n", "ran, because it was not in the cache.")
    assert run("--config", settings) == (b"one\n", "came from the cache.")
    assert run(*flags, "--rebuild") == (b"one\n", "ran, because a rebuild was asked for.")


def test_a_report_whose_folders_would_fill_the_hosts_memory_counts_as_none():
    usages = [Usage(known=False)]
    watch._fill(usages, [b"r0 a/b"])
    assert usages == [Usage(read={"a/b"})]
    usages = [Usage(known=False)]
    watch._fill(usages, [b"r0 " + b"a/" * 100_000])
    assert usages == [Usage(known=False)]
