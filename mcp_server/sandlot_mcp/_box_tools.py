"""The tools that create, snapshot and destroy boxes. A class's docstring is what the model reads."""

import shlex

from pydantic import Field

from sandlot import Conflict, InvalidArgument, Snapshot
from sandlot.tools import ToolResult

from ._call import Action, ToolContext, in_thread, run_to_completion
from ._owner import DEFAULT, Owner

_MAX_SNAPSHOTS = 20


class CreateSandbox(Action):
    """Start another sandbox for separate work, and get its handle. The default one starts by itself."""

    async def act(self, call: ToolContext) -> ToolResult:
        handle = (await call.state.manager.create(call.owner)).box.id
        return ToolResult(text=f"Started {handle}. Pass that as `sandbox`.", data={"sandbox": handle})


class ListSandboxes(Action):
    """List your sandboxes with their background processes, and your snapshots."""

    async def act(self, call: ToolContext) -> ToolResult:
        owner, lines, sandboxes = call.owner, [], []
        jobs = {name: each for name, each in owner.jobs.items() if each.running}
        for handle, managed in owner.boxes.items():
            running = {name: each.command for name, each in jobs.items() if each.box_id == handle}
            sandboxes.append({"sandbox": handle, "default": managed is owner.default, "processes": running})
            lines.append(handle + " (default)" * (managed is owner.default))
            lines += [f"  {name}: {command!r}" for name, command in running.items()]
        lines = lines or ["[You have no sandbox now. Any call starts the default one.]"]
        lines += [f"Snapshots: {', '.join(owner.snapshots)}"] * bool(owner.snapshots)
        data = {"sandboxes": sandboxes, "snapshots": list(owner.snapshots)}
        return ToolResult(text="\n".join(lines), data=data)


class DestroySandbox(Action):
    """End a sandbox and delete its files. If it is the default one, the next call starts a new one."""

    async def act(self, call: ToolContext) -> ToolResult:
        managed = call.owner.default if call.handle == DEFAULT else call.owner.find(call.handle)
        if managed is None:
            return ToolResult(text="There is no default sandbox now.", data={"destroyed": None})
        if managed.is_kept:
            command = shlex.join(["sandlot", "rm", managed.box.name or managed.box.id])
            raise Conflict(f"This sandbox is kept, so only the user can delete it, with: {command}")
        await call.state.manager.destroy(managed)
        return ToolResult(text=f"Destroyed {managed.box.id}.", data={"destroyed": managed.box.id})


class TakeSnapshot(Action):
    """Save all the sandbox's files, installed packages included, to roll back to later.
    Processes and Python variables are not saved."""

    name: str = Field("", max_length=100, description="By default one is generated.")

    async def act(self, call: ToolContext) -> ToolResult:
        owner, managed = call.owner, await call.target()
        async with owner.saving:
            if self.name in owner.snapshots:
                raise Conflict(f"You have a snapshot {self.name!r}. Delete it, or choose another name.")
            if len(owner.snapshots) >= _MAX_SNAPSHOTS:
                raise Conflict(f"You have {_MAX_SNAPSHOTS} snapshots. Delete one with delete_snapshot.")
            generated = (f"snapshot-{number}" for number in owner.numbers)
            name = self.name or next(name for name in generated if name not in owner.snapshots)
            stored = (
                call.state.snapshots.kept_name(name) if managed.is_kept else call.state.snapshots.new_name()
            )

            async def save() -> None:
                owner.snapshots[name] = await managed.box.snapshot(name=stored)

            # It can't be stopped half way, and must then count toward the maximum.
            await run_to_completion(save())
        return ToolResult(text=f"Saved the snapshot {name}.", data={"snapshot": name})


class Rollback(Action):
    """Put all the sandbox's files back as they are in a snapshot. This ends its processes, and its Python
    variables are lost."""

    snapshot: str

    async def act(self, call: ToolContext) -> ToolResult:
        snapshot, managed = _find(call.owner, self.snapshot), await call.target()
        await managed.box.rollback(snapshot)
        managed.last_diff = None
        return ToolResult(text=f"Rolled back to {self.snapshot}.", data={"rolled_back_to": self.snapshot})


class DeleteSnapshot(Action):
    """Delete a snapshot. No sandbox is affected."""

    snapshot: str

    async def act(self, call: ToolContext) -> ToolResult:
        snapshot = _find(call.owner, self.snapshot)
        del call.owner.snapshots[self.snapshot]
        await in_thread(snapshot.delete)
        return ToolResult(text=f"Deleted {self.snapshot}.", data={"deleted": self.snapshot})


class Fork(Action):
    """Copy a sandbox's files into new sandboxes, to try approaches side by side.
    Processes and Python variables are not copied."""

    count: int = Field(1, ge=1, le=1000)

    async def act(self, call: ToolContext) -> ToolResult:
        box = (await call.target()).box
        boxes = await call.state.manager.add(call.owner, self.count, lambda: box.fork(self.count))
        handles = [managed.box.id for managed in boxes]
        text = f"Started {', '.join(handles)}. Pass one as `sandbox`."
        return ToolResult(text=text, data={"sandboxes": handles})


def _find(owner: Owner, name: str) -> Snapshot:
    if snapshot := owner.snapshots.get(name):
        return snapshot
    raise InvalidArgument(
        f"There is no snapshot {name!r:.120}. Yours are: {', '.join(owner.snapshots) or 'none'}."
    )
