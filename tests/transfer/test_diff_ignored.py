"""The diff is what git would say in the box, moved content arrives, and what is left out is listed."""

import pytest

from sandlot import Conflict
from support import trees


def module(name, lines=12):
    return "".join(f"def {name}_{number}(): return {number}\n" for number in range(lines))


FILES = {
    ".gitignore": "lib/\nbuild/\nnode_modules/\n*.pkl\n*.bak\n",
    "src/main.py": module("main"),
    "src/other.py": module("other"),
    "src/utils/__init__.py": "",
    "src/utils/text.py": module("text"),
    "src/utils/icon.bin": b"\0\1\2" * 50,
}
UTILS = ["__init__.py", "icon.bin", "text.py"]


@pytest.fixture
def home(tmp_path):
    home = trees.write(tmp_path / "home", FILES)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        trees.git(home, *command)
    return home


@pytest.fixture
def box(sandlot_create, home):
    box = sandlot_create("bubblewrap")
    box.push(home, git=True)
    return box


def after(box, script):
    box.run(f"set -e; {script}").check()
    return box.diff()


@pytest.mark.parametrize(
    "move",
    [
        "mv src/utils src/lib",
        "git mv src/utils src/lib",
        "cp -r src/utils src/lib; rm src/utils/*; rmdir src/utils",
        "mv src/utils src/lib; sed -i s/_1/_one/ src/lib/text.py; echo more >> src/lib/icon.bin",
        "cp -r src/utils src/lib; rm src/utils/*; echo edited >> src/lib/text.py",
    ],
)
def test_content_that_moves_to_an_ignored_folder_arrives(box, home, move):
    changes = after(box, move)
    assert changes.added == [f"src/lib/{name}" for name in UTILS]
    assert (changes.deleted, changes.ignored) == ([f"src/utils/{name}" for name in UTILS], [])
    changes.apply()
    for name in UTILS:
        assert (home / "src/lib" / name).read_bytes() == box.files.read(f"src/lib/{name}")
    assert not box.diff()
    assert after(box, "echo later >> src/lib/text.py").modified == ["src/lib/text.py"]


@pytest.mark.parametrize("provider", ["bubblewrap", "subprocess", "simulated"])
@pytest.mark.parametrize("name", ["kept.pkl", "build/deep/er/renamed", "excluded/main.py"])
def test_a_moved_file_arrives_whatever_its_new_name(sandlot_create, home, provider, name):
    box = sandlot_create(provider)
    box.push(home, exclude=["excluded/"])
    changes = after(box, f"mkdir -p $(dirname {name}); mv src/main.py {name}; echo x > junk.pkl")
    assert (changes.added, changes.deleted, changes.ignored) == ([name], ["src/main.py"], ["junk.pkl"])


def test_a_file_that_is_copied_edited_and_given_another_ending_arrives(box):
    assert after(box, "mkdir lib; sed 1d src/main.py > lib/core.pyx; rm src/main.py").added == [
        "lib/core.pyx"
    ]


def test_a_moved_file_that_is_then_rewritten_arrives(box):
    assert after(box, "mkdir lib; mv src/main.py lib; echo new > lib/main.py").added == ["lib/main.py"]


def test_a_file_of_the_same_name_does_not_hide_where_one_has_really_gone(box):
    changes = after(
        box,
        "mkdir lib build; mv src/other.py lib; echo unrelated > lib/main.py;"
        "sed 1d src/main.py > build/app.py; rm src/main.py",
    )
    assert (changes.added, changes.ignored) == (["build/app.py", "lib/other.py"], ["lib/main.py"])


def test_a_move_is_found_in_a_fork_and_behind_a_stub(box):
    with box.fork(1) as (fork,):
        changes = after(fork, "mv src/utils lib; cp src/main.py lib/core.py; echo 'import lib' > src/main.py")
    assert changes.added == sorted(f"lib/{name}" for name in [*UTILS, "core.py"])


@pytest.mark.parametrize(
    ("script", "left"),
    [
        ("mkdir build; cp -rp src build/out; rm src/main.py", "build/"),
        ("mkdir build; cp -p src/main.py build; mv src/main.py src/app.py", "build/"),
        ("mkdir -p node_modules/x; cp src/main.py node_modules/x; rm src/main.py", "node_modules/"),
        ("mkdir build; touch build/empty; rm src/utils/__init__.py", "build/"),
        (
            "mkdir build; for m in main other; do sed 1d src/$m.py > build/$m.js; done; rm src/main.py",
            "build/",
        ),
        ("sed -i.bak s/def/fun/ src/main.py", "src/main.py.bak"),
    ],
)
def test_copies_that_tools_make_are_no_moves(box, script, left):
    changes = after(box, script)
    assert (changes.ignored, [path for path in changes.added if path != "src/app.py"]) == ([left], [])


def test_half_of_a_move_is_not_applied(box, home):
    changes = after(box, "mkdir .husky; mv src/main.py .husky/pre-commit")
    assert changes.apply().flagged == [".husky/pre-commit", "src/main.py"]
    assert (home / "src/main.py").exists()
    assert changes.apply([".", ".husky"]).deleted == ["src/main.py"]


@pytest.mark.parametrize(
    "script",
    [
        "echo '!src/lib/' >> .gitignore",
        "echo '!lib/' > src/.gitignore",
        "rm .gitignore",
        "git add -f src/lib/new.py",
        "git add -f src/lib/new.py; git -c user.name=A -c user.email=a@example.com commit -qm new",
    ],
)
def test_what_git_in_the_box_no_longer_ignores_is_a_change(box, script):
    assert after(box, "mkdir src/lib; echo new > src/lib/new.py").ignored == ["src/lib/"]
    changes = after(box, script)
    assert "src/lib/new.py" in changes.added and changes.ignored == []


def test_the_boxs_new_rules_hide_new_paths_but_not_edits(box):
    changes = after(
        box,
        "echo '*.py' >> .gitignore; echo notes > .git/info/exclude; echo 1 | tee -a {n,src/main}.py notes",
    )
    assert (changes.added, changes.modified) == ([], [".gitignore", "src/main.py"])
    assert changes.ignored == ["n.py", "notes"]


def test_rules_whose_deletion_was_applied_hide_nothing(box):
    after(box, "rm .gitignore").apply()
    assert after(box, "touch new.pkl").added == ["new.pkl"]


def test_include_reaches_into_an_ignored_folder(sandlot_create, home):
    box = sandlot_create("bubblewrap")
    box.push(home, include=["build/out/*.js"])
    changes = after(box, "mkdir -p build/out; touch build/out/a.js build/out/a.map build/log")
    assert (changes.added, changes.ignored) == (["build/out/a.js"], ["build/log", "build/out/a.map"])


def test_a_cache_hides_neither_a_move_nor_a_new_file(box, home):
    box.push(trees.write(home, {".hypothesis/old": ""}), git=True)
    changes = after(box, "touch .hypothesis/new; mv src/main.py .hypothesis")
    assert (changes.added, changes.caches) == ([".hypothesis/main.py"], [".hypothesis/new"])


def test_an_ignored_file_that_is_being_rewritten_does_not_stop_the_diff(box):
    rewrite = "f = open('db.pkl', 'wb', 0)\nwhile True: f.seek(0); f.write(b'x' * 300); print(flush=True)"
    box.run("rm src/main.py").check()
    with box.spawn(f'python3 -c "{rewrite}" | {{ head -n 1; cat > /dev/null; }}') as writer:
        next(iter(writer))
        assert [box.diff().deleted for _ in range(10)] == [["src/main.py"]] * 10


def test_after_an_undo_a_move_is_still_a_move(box):
    changes = after(box, "mkdir build; cp src/other.py build; mv src/main.py build")
    changes.apply().undo()
    assert box.diff().added == changes.added == ["build/main.py"]


def test_what_is_left_out_is_named_and_can_be_fetched(box, home):
    changes = after(box, "mkdir models runs; echo m | tee models/m.pkl runs/1.pkl runs/2.pkl src/x.pkl")
    assert not changes and changes.ignored == ["models/m.pkl", "runs/", "src/x.pkl"]
    report = changes.apply()
    assert report.ignored == changes.ignored and "'models/m.pkl'" in str(report)
    assert not (home / "models").exists()
    assert box.pull("models", home / "models").copied == ["m.pkl"]


def test_folders_that_ignore_themselves_and_caches_are_no_change(sandlot_create, tmp_path):
    home = trees.write(tmp_path / "plain", {"app.py": "", "__pycache__/app.old.pyc": "stale"})
    box = sandlot_create("bubblewrap")
    box.push(home)
    changes = after(
        box,
        "mkdir -p .venv/bin .pytest_cache/v pkg; echo '*' > .venv/.gitignore;"
        "touch .venv/bin/activate pkg/m.py; env -u PYTHONDONTWRITEBYTECODE python3 -c 'import pkg.m';"
        "echo new | tee __pycache__/app.old.pyc app.py",
    )
    assert (changes.added, changes.modified) == (["pkg/m.py"], ["app.py"])
    assert changes.caches == [".pytest_cache/", "pkg/__pycache__/"]
    assert changes.ignored == [".pytest_cache/", ".venv/", "pkg/__pycache__/"]
    assert changes.apply().ignored == [".venv/"]
    assert sorted(path.name for path in home.iterdir()) == ["__pycache__", "app.py", "pkg"]


@pytest.mark.parametrize(
    "script",
    [
        "chmod -R 644 . || true",
        "chmod 0 .",
        "chmod 0 src/utils",
        "chmod 444 src",
        "echo 1 >> src/main.py; chmod 0 src/main.py",
        "mv src/utils lib; chmod 0 lib",
    ],
)
@pytest.mark.parametrize("remote", [".", "proj"])
@pytest.mark.usefixtures("bound_by_modes")
def test_what_cannot_be_read_is_an_error_and_never_a_deletion(sandlot_create, home, remote, script):
    box = sandlot_create("bubblewrap")
    box.push(home, remote)
    box.run(script, cwd=remote).check()
    with pytest.raises(PermissionError, match="in the box"):
        box.diff()
    box.run(["chmod", "-R", "u+rwX", box.workdir], cwd="/").check()
    assert set(box.diff().deleted) <= {f"src/utils/{name}" for name in UTILS if "mv" in script}


@pytest.mark.usefixtures("bound_by_modes")
def test_a_working_folder_that_cannot_be_entered_does_not_send_a_push_elsewhere(sandlot_create, home):
    box = sandlot_create("bubblewrap")
    box.push(home, "proj")
    box.run("chmod 644 .").check()
    for call in (box.diff, lambda: box.push(home, "proj")):
        with pytest.raises(PermissionError, match="proj"):
            call()
    assert not box.files.exists("/proj/src")


def test_a_pushed_folder_that_was_renamed_is_an_error(sandlot_create, home):
    box = sandlot_create("bubblewrap")
    box.push(home, "proj")
    with pytest.raises(FileNotFoundError, match="moved or deleted in the box"):
        after(box, "mv proj project")


def test_a_move_onto_an_ignored_file_of_the_users_is_a_conflict(box, home):
    trees.write(home, {"lib/main.py": "mine"})
    with pytest.raises(Conflict, match=r"lib/main\.py"):
        after(box, "mkdir lib; mv src/main.py lib").apply()


def test_a_private_file_that_git_rewrites_stays_private(sandlot_create, home):
    for name in ("main", "other"):
        (home / f"src/{name}.py").chmod(0o600)
    box = sandlot_create("bubblewrap")
    box.push(home, git=True)
    changes = after(box, "rm src/main.py src/other.py; git checkout -q .; echo 1 >> src/other.py")
    assert changes.apply().copied == ["src/other.py"]
    assert (home / "src/other.py").stat().st_mode & 0o777 == 0o600
    assert after(box, "chmod 755 src/main.py").modified == ["src/main.py"]
