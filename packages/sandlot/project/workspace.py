"""The pushed and mounted files of a box whose setup is cached.

The cached snapshot does not hold the project. It is pushed for the setup, and then withdrawn, except for what
the setup changed. Every box gets a first push on top of that snapshot, so no old file can remain.
"""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from ..base.loop import in_thread
from ..boxes.interface import Command, Exit
from ..guest import sync_wire as wire
from ..transfer.box.channel import SupportsTransfers
from ..transfer.box.queries import kind_of
from ..transfer.transfers import Transfers
from . import inputs
from .inputs import Inputs, Usage
from .pushes import Push
from .trees import MountedTree, PushedTree, Tree, in_git
from .watch import watching

_Stamps = dict[bytes, bytes]
_REFRESH = ["git", "-c", "safe.directory=*", "update-index", "-q", "--refresh"]


class SupportsPushes(SupportsTransfers, Protocol):
    """What a workspace needs from a box's keeper."""

    transfers: Transfers


class Workspace:
    """The host's files that one setup can see. `command` is the text of all that it runs."""

    def __init__(self, pushes: Sequence[Push], mounts: Mapping[str, Path], command: str) -> None:
        self.inputs: list[Inputs] = []
        """What the setup depended on, once it has run: in each push, and then in each mount."""
        self._pushes = pushes
        self._targets = sorted(mounts)
        self._trees: list[Tree] = [*map(PushedTree, pushes)]
        self._trees += [MountedTree(str(mounts[target])) for target in self._targets]
        self._command = command

    def find_change(self, recorded: Sequence[Inputs]) -> str | None:
        """Say why a setup with these inputs is out of date, or return None. This blocks."""
        pairs = zip(self._trees, recorded, strict=True)
        return next(filter(None, (inputs.find_change(*pair, self._command) for pair in pairs)), None)

    @contextlib.asynccontextmanager
    async def present(self, keeper: SupportsPushes) -> AsyncIterator[None]:
        """Have the pushed files in the box during the block, and note what is done with them."""
        transfers, started = keeper.transfers, time.time_ns()
        roots = [push.root(keeper.workdir) for push in self._pushes]
        trees = self._trees[: len(roots)]
        histories = await in_thread(lambda: [tree.history() for tree in self._trees])
        paths = await in_thread(lambda: [set(map(os.fsencode, tree.stamps(None))) for tree in trees])
        before = [await transfers.stamps(*each) for each in zip(roots, paths, strict=True)]
        copied = []
        for push, root in zip(self._pushes, roots, strict=True):
            copied.append(set(map(os.fsencode, (await push.send(transfers)).copied)))
            if push.git:
                await _refresh_index(keeper, root)
        for known, sent in zip(paths, copied, strict=True):
            known.update(sent, {parent for path in sent - known for parent in wire.parents(path)})
        pushed = [await transfers.stamps(*each) for each in zip(roots, paths, strict=True)]
        async with watching(keeper, [*roots, *self._targets]) as usages:
            yield
        after = [await transfers.stamps(*each) for each in zip(roots, paths, strict=True)]
        for index, root in enumerate(roots):
            usage, existing = usages[index], {path for path, stamp in before[index].items() if stamp}
            changed = _changed(pushed[index], after[index], usage)
            usage.changed = set(map(os.fsdecode, changed))
            # What replaced a file of the image stays too. A withheld secret may yet be pushed, once edited.
            withheld = {path for path, stamp in pushed[index].items() if not stamp}
            usage.read |= set(map(os.fsdecode, existing & copied[index] | withheld))
            staying = changed | existing | withheld
            await transfers.withdraw(root, {k: v for k, v in after[index].items() if k not in staying})
        await transfers.forget()
        self.inputs = await in_thread(
            lambda: [
                inputs.record(tree, usage, self._command, started, history)
                for tree, usage, history in zip(self._trees, usages, histories, strict=True)
            ]
        )


def _changed(pushed: _Stamps, now: _Stamps, usage: Usage) -> set[bytes]:
    """The pushed paths that the setup has edited, deleted, or given another owner or mode."""
    changed = set()
    for path, stamp in pushed.items():
        if kind_of(stamp) != wire.FOLDER:
            differs = stamp != now[path]
        else:
            differs = stamp.split()[:1] != now[path].split()[:1] or os.fsdecode(path) in usage.written
        if differs:
            changed.add(path)
    # Git rewrites its index in passing. Only a setup that has stored something has one of its own.
    if not any(in_git(path) and "/objects/" in path for path in usage.written):
        changed = {path for path in changed if not (b"/" + path).endswith(b"/.git/index")}
    return changed


async def _refresh_index(keeper: SupportsPushes, root: str) -> None:
    """Have git read every file now, as it must once. Later, that would count as the setup's reading."""
    running = await keeper.start(Command(command=_REFRESH, cwd=root), confirm=False)
    while not isinstance(await running.read(), Exit):
        pass
