"""Random work on a host folder and in real boxes never puts the user's files at risk.

A model keeps what both sides last agreed on, from what it sees them hold. Git, on each side, says what is
ignored there. `SANDLOT_SOAK` makes the run long, and seeds it.
"""

import base64
import io
import itertools
import os
import random
import re
import subprocess
import tarfile
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from sandlot import Conflict, Sandbox
from support import trees
from support.interruptions import cancel_push
from support.kept import kill_keeper

pytestmark = pytest.mark.slow
SOAK = int(os.environ.get("SANDLOT_SOAK") or 0)
SEEDS, STEPS = (range(SOAK * 1000, SOAK * 1000 + 100), 150) if SOAK else (range(6), 60)

FOLDERS = ["", "src/", "src/util/", "src/lib/", "lib/", "build/", "docs/"]
NAMES = ["a.py", "b.py", "c.txt", "d.log", "e.pkl"]
RULES = ["lib/", "build/", "*.log", "*.pkl", "!src/lib/", "!d.log", "/docs", "util/", "c.*"]
GIT = {
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_CONFIG_NOSYSTEM": "1",
    **{
        f"GIT_{role}_{part}": value
        for role in ("AUTHOR", "COMMITTER")
        for part, value in {"NAME": "A", "EMAIL": "a@example.com", "DATE": "2020-01-01T00:00Z"}.items()
    },
}
LIST = "git ls-files -z --cached --others --exclude-standard"


def family(file):
    """Each new file gets a number that is in most of its lines, so it is known through moves and edits."""
    return file and (match := re.match(rb"file (\d+)", file[0])) and match[1]


def differing(one, other):
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


def updated(files, source, paths):
    return {path: file for path, file in (files | {path: source.get(path) for path in paths}).items() if file}


def follows_its_folder(path, lost, files):
    """Whether a lost file would be at `path`, had it gone where another file of its folder went.

    A new file there looks the same as one that was moved and then rewritten, so it has to come home.
    """
    return any(
        family(files.get(new + other.removeprefix(old))) == number
        for new in FOLDERS
        for old in FOLDERS
        if path.startswith(new) and old + path.removeprefix(new) in lost
        for other, number in lost.items()
        if number and other.startswith(old)
    )


class Host:
    def __init__(self, home):
        self.home = home

    def run(self, script):
        env = GIT | {"PATH": os.environ["PATH"]}
        done = subprocess.run(
            ["bash", "-c", script], cwd=self.home, env=env, capture_output=True, check=False
        )
        return done.stdout.decode()


@dataclass
class World:
    """A box or a snapshot, and what the model knows of its baseline."""

    box: object
    agreed: dict
    unsure: frozenset = frozenset()
    """Paths at which both sides had the same when a push was cancelled, which it may have noted or not."""
    applies: frozenset = frozenset()
    """Pairs of an apply's number and a path at which its undo moves this baseline back."""

    def run(self, script):
        return self.box.run(script, env=GIT).stdout


def files_of(side):
    """Each file's content, and whether it is executable."""
    archive = base64.b64decode(side.run("tar c --exclude=.git . | base64"))
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {
            each.name[2:]: (tar.extractfile(each).read(), bool(each.mode & 0o100))
            for each in tar
            if each.isfile()
        }


def seen_by_git(side):
    return {path for path in side.run(LIST).split("\0") if path and "__pycache__" not in path}


class Machine:
    def __init__(self, seed, home, create):
        self.chance, self.numbers, self.log = random.Random(seed), itertools.count(1), []
        self.host, self.home, self.create = Host(home), home, create
        self.keep = seed % 3 == 0
        self.snapshots, self.undoable, self.written_over = [], [], {}
        (home / ".gitignore").write_text("lib/\n*.pkl\n")
        self.host.run(
            ";".join(["git init -q", *(self.new_file({}) for _ in range(12)), "git add -A; git commit -qm x"])
        )
        self.worlds = [World(create(keep=self.keep), {})]
        self.world.box.push(home, git=True)
        self.world.agreed = files_of(self.world)
        assert self.world.agreed.keys() == seen_by_git(self.host)

    @property
    def world(self):
        return self.worlds[-1]

    def step(self, weights):
        (name,) = self.chance.choices(list(weights), list(weights.values()))
        self.log.append(name)
        before = files_of(self.host)
        getattr(self, name)()
        if name not in ("work_on_host", "cancelled_push", "apply", "undo"):
            assert files_of(self.host) == before, "the host's files changed without an apply"

    # What a user or an agent types.

    def path(self):
        return self.chance.choice(FOLDERS) + self.chance.choice(NAMES)

    def new_file(self, files):
        path, number = self.path(), next(self.numbers)
        self.written_over[b"%d" % number] = family(files.get(path))
        lines = self.chance.randint(10, 30)
        return f"mkdir -p ./{os.path.dirname(path)}; seq -f 'file {number} has this line %g' {lines} > {path}"

    def lineage(self, file):
        """A file's family, and those that it had before `>` rewrote it in place."""
        number = family(file)
        while number:
            yield number
            number = self.written_over.get(number)

    def script(self, files):
        chance, target = self.chance, self.path()
        path = chance.choice(sorted(each for each in files if family(files[each])) or [target])
        old, new = (folder.rstrip("/") for folder in chance.sample(FOLDERS[1:], 2))
        room = f"mkdir -p ./{os.path.dirname(target)}"
        rules = f"{chance.choice(['', '', 'src/'])}.gitignore"
        return chance.choice(
            [
                self.new_file(files),
                self.new_file(files),
                f"[ -f {path} ] && echo {next(self.numbers)} >> {path}",
                f"sed -i '$a {next(self.numbers)}' {path}",
                f"rm {path}",
                f"{room}; mv {path} {target}",
                f"{room}; [ {path} = {target} ] || {{ cp {path} {target} && rm {path}; }}",
                f"{room}; git mv {path} {target}",
                f"mkdir -p ./{os.path.dirname(new)}; mv -T {old} {new}",
                f"chmod {chance.choice(['755', '644'])} {path}",
                f"echo '{chance.choice(RULES)}' >> {rules}",
                f"sed -i {chance.randint(1, 3)}d {rules}",
                f"git add -f {path}",
                "git add -A; git commit -qm x",
                chance.choice(
                    ["git checkout -q .", "git reset -q --hard", "git stash -q && git stash pop -q"]
                ),
                chance.choice([f"git rm -q --cached {path}", "git clean -qfd", "rm src/.gitignore"]),
            ]
        )

    def work_on_host(self):
        self.log.append(script := self.script(files_of(self.host)))
        self.host.run(script)

    def work_in_box(self):
        self.log.append(script := self.script(files_of(self.world)))
        self.world.run(script)

    def run_tools(self):
        self.world.run(
            "mkdir -p .venv/bin src/__pycache__; echo '*' > .venv/.gitignore;"
            f"echo {next(self.numbers)} | tee .venv/bin/activate src/__pycache__/a.pyc"
        )

    # What they ask of sandlot.

    def push(self, cancel_at=None):
        world, ours = self.world, files_of(self.host)
        options = self.chance.choice([{}, {}, {}, {"overwrite": True}, {"delete": True}])
        self.log.append(options)
        before, pushable, cancelled = files_of(world), seen_by_git(self.host) & ours.keys(), False
        theirs, mine = differing(world.agreed, before), differing(world.agreed, ours)
        count, reports = itertools.count(), []

        async def push(*arguments, **more):
            reports.append(await world.box.aio.push(*arguments, **more))

        try:
            box = SimpleNamespace(aio=SimpleNamespace(push=push))
            cancelled = cancel_push(box, self.home, lambda _: next(count) == cancel_at, git=True, **options)
        except Conflict as error:
            assert ".git/" in str(error) or theirs & mine or world.unsure, "a push conflicts with nothing"
            assert files_of(world) == before, "a push that conflicts changed the box"
            return
        after = files_of(world)
        assert files_of(self.host) == ours, "a push changed the host"
        written = differing(before, after)
        for path in written:
            assert after.get(path) == (ours[path] if path in pushable else None), f"a push garbled {path}"
            assert options or path not in theirs - world.unsure, f"a push destroyed the box's edit of {path}"
        alike = {path for path in pushable if ours[path] == after.get(path)}
        alike |= {path for path in world.agreed if path not in pushable and path not in after}
        if cancelled:
            world.unsure |= alike & differing(world.agreed, after) - written
            world.agreed = updated(world.agreed, after, written)
            return
        held = self.held_back(reports[0])
        assert not held & written, "a push wrote a file that it says it held back"
        alike -= held
        assert not (mine & pushable) - theirs - alike - held - world.unsure, "a push left out a change"
        world.agreed, world.unsure = (
            updated(world.agreed, after, written | alike),
            world.unsure - alike - written,
        )

    def held_back(self, report):
        """The files that wait for a merge. There may be some only if each side has a commit of its own."""
        held = {path for path, why in report.refused.items() if "Merge 'host/" in why} - {".git/HEAD"}
        if held:
            ours, theirs = (side.run("git rev-list HEAD").split() for side in (self.host, self.world))
            assert ours[0] not in theirs, "a push held back files for commits that the box has"
            assert theirs[0] not in ours, "a push held back files from a box with no commits of its own"
            shared = next(commit for commit in ours if commit in theirs)
            changed = self.host.run(f"git diff-tree -r -z --name-only {shared} HEAD").split("\0")
            assert held <= set(changed), "a push held back a file that no commit of the host's changes"
        return held

    def cancelled_push(self):
        self.work_on_host()
        edited = sorted(path for path, file in files_of(self.host).items() if family(file))[::2]
        self.host.run(";".join(f"echo {next(self.numbers)} >> {path}" for path in edited))
        self.push(cancel_at=self.chance.randint(0, len(edited)))

    def diff(self):
        world = self.world
        changes, files, seen = world.box.diff(), files_of(world), seen_by_git(world)
        agreed, sure = world.agreed, lambda paths: set(paths) - world.unsure
        assert not {path for path in changes.refused if path != ".git"}
        assert sure(changes.deleted) == sure(agreed.keys() - files.keys()), "wrong deletions"
        assert sure(changes.modified) == sure(differing(agreed, files) & agreed.keys() & files.keys()), (
            "wrong edits"
        )
        new = sure(files.keys() - agreed.keys())
        assert new & seen <= set(changes.added), "git sees a new file that the diff lacks"
        lost = {
            path: family(file) for path, file in agreed.items() if family(files.get(path)) != family(file)
        }
        for path in sure(changes.added) - seen:
            moved = {*lost.values()} & {*self.lineage(files[path])} or follows_its_folder(path, lost, files)
            rules = path.endswith(".gitignore") and ".venv" not in path
            assert moved or rules or world.unsure, f"{path} is ignored, and was not moved there"
        arrives = {family(files[path]) for path in files.keys() - new | set(changes.added)}
        deleted = {family(agreed[path]) for path in sure(agreed.keys() - files.keys())}
        in_place = {family(files[path]) for path in files.keys() & agreed.keys()} - {None}
        # Git or a push can restore a folder that was moved. The ignored one is then a copy, as a build's is.
        copies = {os.path.dirname(path) for path in new - seen if family(files[path]) in in_place} - {""}
        for path in new - set(changes.added):
            moved = family(files[path]) in deleted - arrives - {None} and os.path.dirname(path) not in copies
            assert not moved, f"what moved to {path} does not arrive"
            listed = any(
                path == each or (each[-1] == "/" and path.startswith(each)) for each in changes.ignored
            )
            assert listed, f"{path} is left out silently"
        return changes

    def unreadable_diff(self):
        if self.world.run('[ -n "$(git ls-files src)" ] && ls src/*.* && chmod 644 src'):
            try:
                # The box's root reads the folder all the same, so nothing in it may seem to be deleted.
                self.diff()
            finally:
                self.world.run("chmod 755 src")

    def apply(self):
        world, changes, before = self.world, self.diff(), files_of(self.host)
        shown, files = {*changes.added, *changes.modified, *changes.deleted}, files_of(world)
        clashes = shown & differing(world.agreed, before) & differing(files, before)
        try:
            report = changes.apply()
        except Conflict:
            assert clashes or shown & world.unsure, "an apply conflicts with nothing"
            assert files_of(self.host) == before, "an apply that conflicts wrote something"
            return
        assert not clashes - world.unsure, "an apply overwrote the user's edit"
        after = files_of(self.host)
        assert after == updated(before, files, shown), "an apply did not do what its diff showed"
        world.agreed, world.unsure = updated(world.agreed, files, shown), world.unsure - shown
        if before != after:
            self.undoable.append((next(self.numbers), report, before, after))
        # What the host had already counts for the earlier apply that wrote it.
        for number, _, was, became in self.undoable:
            paths = differing(was, became) & shown
            mine = paths if became is after else paths - differing(before, after)
            world.applies |= {
                (number, path) for path in mine if content(became, path) == content(files, path)
            }

    def undo(self):
        if not self.undoable:
            return
        (number, report, was, became), before = self.undoable[-1], files_of(self.host)
        paths = differing(was, became)
        edited = paths & differing(became, before) & differing(was, before)
        try:
            report.undo()
        except Conflict:
            assert edited, "an undo conflicts with nothing"
            assert files_of(self.host) == before, "an undo that conflicts wrote something"
            return
        assert not edited, "an undo overwrote the user's edit"
        assert files_of(self.host) == updated(before, was, paths), "an undo did not put everything back"
        self.undoable.pop()
        for world in self.worlds + self.snapshots:
            moved = {path for path in paths if (number, path) in world.applies}
            back = {path for path in moved if content(world.agreed, path) == content(became, path)}
            world.agreed = updated(world.agreed, was, back)

    def snapshot(self):
        self.snapshots.append(replace(self.world, box=self.world.box.snapshot()))

    def rollback(self):
        if self.snapshots:
            snapshot = self.chance.choice(self.snapshots)
            self.world.box.rollback(snapshot.box)
            self.worlds[-1] = replace(snapshot, box=self.world.box)

    def start_from_snapshot(self):
        if self.snapshots:
            snapshot = self.chance.choice(self.snapshots)
            self.add(replace(snapshot, box=self.create(snapshot=snapshot.box, keep=self.keep)))

    def fork(self):
        self.add(replace(self.world, box=self.world.box.fork(1, keep=self.keep)[0]))

    def switch(self):
        self.worlds.reverse()

    def restart(self):
        if self.keep:
            kill_keeper(self.world.box)
            self.world.box.close()
            self.world.box = Sandbox.attach(self.world.box.id)

    def add(self, world):
        self.worlds.append(world)
        if len(self.worlds) > 2:
            self.worlds.pop(0).box.destroy()

    def close(self):
        for world in self.worlds:
            world.box.destroy()
        for snapshot in self.snapshots:
            snapshot.box.delete()


def content(files, path):
    return files[path][0] if path in files else None


WEIGHTS = {
    "work_on_host": 8,
    "work_in_box": 30,
    "run_tools": 1,
    "push": 6,
    "cancelled_push": 3,
    "diff": 10,
    "unreadable_diff": 1,
    "apply": 7,
    "undo": 3,
    "snapshot": 2,
    "rollback": 2,
    "start_from_snapshot": 1,
    "fork": 1,
    "switch": 2,
    "restart": 1,
}


@pytest.mark.needs("git")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", SEEDS)
def test_the_users_files_are_never_at_risk(own_state, sandlot_create, tmp_path, seed):
    machine = Machine(seed, trees.write(tmp_path / "home", {}), sandlot_create)
    try:
        for _ in range(STEPS):
            machine.step(WEIGHTS)
        machine.apply()
    except BaseException as error:
        error.add_note("\n".join(map(str, machine.log)))
        raise
    finally:
        machine.close()
