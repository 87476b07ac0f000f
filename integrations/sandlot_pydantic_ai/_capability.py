"""The capability that gives each conversation of an agent a box."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapRunHandler
from pydantic_ai.messages import Authority
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.workspaces import (
    AuthorityWorkspace,
    ReadOnlyWorkspace,
    Workspace,
    WorkspaceBackend,
    WorkspaceRef,
)

from sandlot import AsyncSandbox, KeptBoxes, Sandbox

from ._backend import PROVIDER, SandlotWorkspaceBackend, box_id_of, box_source


@dataclass(init=False, eq=False)
class SandlotWorkspace(AbstractCapability[AgentDepsT]):
    """Gives an agent's runs a box as their workspace, `ctx.workspace`. It adds no tools.

    Without `sandbox`, a conversation gets a kept box when it first uses the workspace, and a later run with
    its messages continues there, in any process. When a run ends, the box stops unless something is still
    running in it. It keeps its files until you call `destroy`.

    Args:
        sandbox: A box of yours for all runs to work in. You still have to close it.
        namespace: Your application's name. A ref opens only a box that was made with the same one.
        read_only: Refuse commands and changes to files.
        authority: How far the model may trust the box's files, as in Pydantic AI's `LocalWorkspace`.
        id: A later capability with the same id replaces this one.
        **create_args: The arguments of `Sandbox.create`, with the defaults of `sandlot.KeptBoxes`.

    Example:
        ```python
        agent = Agent(model, capabilities=[SandlotWorkspace(push="my-project")], tools=[shell])
        ```
    """

    id: str | None = "sandlot_workspace"

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox | None = None,
        *,
        namespace: str = "default",
        read_only: bool = False,
        authority: Authority | Mapping[str, Authority] = "operator",
        id: str | None = "sandlot_workspace",
        **create_args: Any,
    ) -> None:
        self.id = id
        self._source = box_source(sandbox, namespace, create_args)
        self._namespace = namespace
        self._read_only = read_only
        self._file_authority = authority

    @classmethod
    def from_spec(cls, **arguments: Any) -> "SandlotWorkspace[Any]":
        """Make one from an agent spec, which can have every argument but `sandbox` and `secrets`."""
        return cls(**arguments)

    @classmethod
    def combine(
        cls, capabilities: Sequence[AbstractCapability[AgentDepsT]]
    ) -> AbstractCapability[AgentDepsT]:
        """Let the last replace the others whole, so that it gets none of their hosts or secrets."""
        return capabilities[-1]

    def get_ordering(self) -> CapabilityOrdering:
        """Go outermost, so that other capabilities have finished with the box before it is released."""
        return CapabilityOrdering(position="outermost")

    def backend(self, ref: WorkspaceRef | None = None) -> SandlotWorkspaceBackend:
        """Return a backend for the workspace `ref`, or for a new one, to use outside a run."""
        if isinstance(self._source, KeptBoxes):
            return SandlotWorkspaceBackend(ref=ref, namespace=self._namespace, **self._source.create_args)
        return SandlotWorkspaceBackend(self._source, ref=ref)

    async def refs(self) -> list[WorkspaceRef]:
        """List the workspaces in this namespace, oldest first."""
        boxes = await self._source.list() if isinstance(self._source, KeptBoxes) else [self._source]
        return [WorkspaceRef(provider=PROVIDER, id=box.id) for box in boxes]

    async def destroy(self, ref: WorkspaceRef | None) -> None:
        """End the box of `ref` and delete its files, without starting it.

        It does nothing if the box has ended, or for None, which is the ref of a run that made no box.
        """
        if ref is not None:
            await self.backend(ref).destroy()

    def get_workspace(
        self, ctx: RunContext[AgentDepsT], *, ref: WorkspaceRef | None
    ) -> WorkspaceBackend | None:
        """Return a run's workspace, or None if `ref` is of another provider, or of another box than yours."""
        if ref is not None and ref.provider != PROVIDER:
            return None
        if ref is not None and isinstance(self._source, AsyncSandbox) and box_id_of(ref) != self._source.id:
            return None
        backend = self.backend(ref)
        backend._run_id = ctx.run_id
        workspace: WorkspaceBackend = backend
        if self._read_only:
            workspace = ReadOnlyWorkspace(Workspace(workspace))
        if self._file_authority != "operator":
            workspace = AuthorityWorkspace(Workspace(workspace), authority=self._file_authority)
        return workspace

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        """Release the run's box when the run ends, however it ends."""
        backend = ctx.workspace.backend
        # A sub-agent may have been lent the workspace of a run that goes on.
        if not isinstance(backend, SandlotWorkspaceBackend) or backend._run_id != ctx.run_id:
            return await handler()
        async with backend._connection.hold():
            return await handler()
