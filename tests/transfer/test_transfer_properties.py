"""Seeded random trees and ignore rules, checked against the file system and against git."""

import inspect
import os
import random
import shutil
import subprocess

import pytest

from support import trees

pytestmark = pytest.mark.slow
NAMES = [
    "a",
    "b",
    "c.txt",
    "with space",
    "end ",
    "new\nline",
    "tab\t",
    "é日本",
    "\udcff\udcfe",
    "-rf",
    'q"\\',
    "*",
]


def mutate(root, seed, steps, names):
    """It runs on the host and, from its source, in the box."""
    import os
    import random
    import shutil

    chance = random.Random(seed)

    def lines():
        count = chance.choice([0, 1, 5, 40, 300])
        return [
            b"%d%s" % (chance.randrange(count * 2), chance.choice([b"\n", b"\r\n"])) for _ in range(count)
        ]

    for _ in range(steps):
        folders, paths = [root], []
        for folder in folders:
            children = [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
            paths += children
            folders += [path for path in children if os.path.isdir(path) and not os.path.islink(path)]
        path = os.path.join(chance.choice(folders), chance.choice(names))
        path = chance.choice(paths) if paths and chance.random() < 0.3 else path
        action = chance.choice(
            ["text", "text", "edit", "edit", "binary", "folder", "folder", "link", "mode", "rm"]
        )
        regular = os.path.isfile(path) and not os.path.islink(path)
        if regular and action == "mode":
            os.chmod(path, chance.choice([0o600, 0o644, 0o755, 0o700]))
            continue
        content = lines()
        if regular and action == "edit":
            with open(path, "rb") as file:
                content = file.readlines()
            for _ in range(3):
                at = chance.randint(0, len(content))
                content[at : at + chance.randrange(3)] = lines()[:2]
        if path in folders:
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)
        if action == "folder":
            os.mkdir(path, chance.choice([0o755, 0o700]))
        elif action == "link":
            # No loops, since `git apply` can't put a folder in the place of one.
            os.symlink(chance.choice([".", chance.choice(names) + " gone"]), path)
        elif action != "rm":
            data = (
                b"\0" + chance.randbytes(chance.randrange(500)) if action == "binary" else b"".join(content)
            )
            with open(path, "wb") as file:
                file.write(data[: len(data) - chance.randrange(2)])


def mutate_in(box, remote, seed, steps):
    script = f"{inspect.getsource(mutate)}\nmutate({remote!r}, {seed}, {steps}, {NAMES!a})"
    box.run(["python", "-S", "-c", script]).check()


def files_of(root, **options):
    return {path: facts for path, facts in trees.read(root, **options).items() if facts[1] is not False}


@pytest.mark.parametrize(("route", "first"), [("bubblewrap", 0), ("subprocess", 100), ("link only", 200)])
def test_random_trees_survive_push_change_diff_and_apply(sandlot_create, tmp_path, route, first):
    box = sandlot_create("subprocess" if route == "subprocess" else "bubblewrap")
    if route == "link only":
        box.aio._keeper.box.shared_folder = None
    for seed in range(first, first + 12):
        remote, home = f"tree{seed}", trees.write(tmp_path / f"{seed}/home", {})
        mutate(str(home), seed, 50, NAMES)
        box.push(home, remote)
        assert box.pull(remote, home.with_name("back")).refused == {}
        assert trees.read(home.with_name("back"), times=True) == trees.read(home, times=True)

        before, patched = files_of(home), shutil.copytree(home, home.with_name("patched"), symlinks=True)
        mutate_in(box, remote, seed + 1, 25)
        box.pull(remote, expected := home.with_name("expected"))
        after, changes = files_of(expected), box.diff(remote)
        assert changes.added == sorted(after.keys() - before.keys())
        assert changes.deleted == sorted(before.keys() - after.keys())
        assert changes.modified == sorted(
            path for path in before if after.get(path, before[path]) != before[path]
        )
        # A patch can't speak of empty folders, and a checkout has none.
        subprocess.run(["find", patched, "-mindepth", "1", "-type", "d", "-empty", "-delete"], check=True)
        trees.git(patched, "apply", "--whitespace=nowarn", stdin=changes.patch)
        assert files_of(patched, modes=0o100) == files_of(expected, modes=0o100)
        changes.apply()
        assert files_of(home) == after
        assert trees.read(home).keys() == trees.read(expected).keys()
        assert not box.diff(remote)
        assert box.push(home, remote).copied == []

        mutate(str(home), seed + 2, 25, NAMES)
        box.push(home, remote, delete=True)
        box.pull(remote, mirrored := home.with_name("mirrored"))
        assert trees.read(mirrored) == trees.read(home)
        assert not box.diff(remote)


WORDS = ["a", "b", "ab", "a.c", "b.o", "A", "é", "x y", "x ", "#h", "!n", "[a]", "a-b", "1", "\udcff", "a\nb"]
GLOBS = [
    *(
        "*",
        "**",
        "?",
        "??",
        "a*",
        "*b",
        "*.o",
        "*.[co]",
        "[ab]",
        "[!a]",
        "[^a]*",
        "[a-c]*",
        "[c-a]",
        "[]a]",
        "*a*b*",
    ),
    *(
        "[[:upper:]]",
        "[[:digit:]a]",
        "[[:nope:]]",
        "[a",
        "\\[a]",
        "\\#h",
        "\\!n",
        "x\\ ",
        "a\\",
        "*.*",
        "[a-]*",
        "***",
    ),
]


def random_rules(chance):
    def pattern():
        parts = [chance.choice(chance.choice([WORDS, GLOBS, ["**", "*", "a"]])) for _ in range(3)]
        body = "/".join(parts[: chance.choice([1, 1, 1, 2, 2, 3])])
        return (
            chance.choice(["", "", "", "!", "!", "/", "!/"]) + body + chance.choice(["", "", "", "/", "  "])
        )

    ending = chance.choice(["\n", "\r\n"])
    text = ending.join(pattern() for _ in range(chance.randint(1, 5))) + chance.choice(["", ending])
    return chance.choice([b"", b"\xef\xbb\xbf"]) + os.fsencode(text)


@pytest.mark.parametrize("seed", range(6))
def test_a_push_takes_what_git_would(box, tmp_path, seed):
    chance, root = random.Random(seed), trees.write(tmp_path / "repository", {})
    trees.git(root, "init", "-q")
    (root / ".git/info/exclude").write_text("1\n")
    for case in range(25):
        folders = [root / f"case{case}"]
        for folder in folders:
            folder.mkdir()
            if folder.parent == root or chance.random() < 0.3:
                (folder / ".gitignore").write_bytes(random_rules(chance))
            for name in chance.sample(WORDS, 6):
                if len(folder.relative_to(root).parts) < 4 and chance.random() < 0.22:
                    folders.append(folder / name)
                else:
                    (folder / name).touch()
    listing = trees.git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    expected = sorted(os.fsdecode(path) for path in listing.split(b"\0")[:-1])
    assert box.push(root).copied == expected
    # The box prunes by the same rules, and must find neither more nor less.
    assert not box.diff()
    inner = os.path.dirname(max(expected, key=lambda path: path.count("/"))) + "/"
    below = [path.removeprefix(inner) for path in expected if path.startswith(inner)]
    assert box.push(root / inner, "/tmp/inner").copied == below
