"""The sandbox client, which creates, resumes and deletes sessions."""

import uuid
from typing import Any

from agents.sandbox import Manifest
from agents.sandbox.session import (
    BaseSandboxClient,
    Dependencies,
    Instrumentation,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from sandlot import AsyncSandbox, InvalidArgument, KeptBoxes, Sandbox

from ._lifecycle import BorrowedBox, OwnBox
from ._session import SandlotSandboxSession
from ._state import SandlotSandboxClientOptions, SandlotSandboxSessionState


class SandlotSandboxClient(BaseSandboxClient[SandlotSandboxClientOptions | None]):
    """An OpenAI Agents SDK sandbox client that gives each session a box.

    As with the SDK's Docker client, closing a session stops its box, and `delete` removes it. `Runner` does
    both for the sessions that it creates.

    Args:
        sandbox: A box of yours for all sessions to work in. You still have to close it.
        approximate_users: Accept `run_as`, `user=` and a manifest's users in a box that can't keep users
            apart, so that permissions hide nothing from them.
        instrumentation: As for the SDK's own clients.
        dependencies: As for the SDK's own clients.
        **create_args: The arguments of `Sandbox.create`, with the defaults of `sandlot.KeptBoxes`. The
            working folder is the manifest's `root`.

    Example:
        ```python
        config = RunConfig(sandbox=SandboxRunConfig(client=SandlotSandboxClient(packages=["pytest"])))
        ```
    """

    backend_id = "sandlot"
    supports_default_options = True

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox | None = None,
        *,
        approximate_users: bool = False,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
        **create_args: Any,
    ) -> None:
        if not isinstance(sandbox, Sandbox | AsyncSandbox | None):
            raise InvalidArgument(
                f"sandbox={sandbox!r:.80} is not a box. To have one made, name each argument, as in image=."
            )
        if sandbox is not None and create_args:
            raise InvalidArgument(
                f"You passed a box, so there is none to make with {', '.join(create_args)}."
            )
        if "workdir" in create_args:
            raise InvalidArgument(
                "The working folder is the manifest's. Use Manifest(root=...), not workdir."
            )
        self._sandbox = None if sandbox is None else sandbox.aio
        # This checks them now, and has `rebuild` apply to the first box only.
        self._create_args = KeptBoxes("openai-agents", **create_args).create_args
        self._approximate_users = approximate_users
        self._instrumentation = instrumentation
        self._dependencies = dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: SandlotSandboxClientOptions | None = None,
    ) -> SandboxSession:
        """Make a session and its box. Starting the session, as with `async with`, applies the manifest."""
        if not isinstance(options, SandlotSandboxClientOptions | None):
            raise TypeError(f"options must be SandlotSandboxClientOptions, not {type(options).__name__}.")
        manifest = manifest or Manifest()
        if self._sandbox and "root" not in manifest.model_fields_set:
            manifest = manifest.model_copy(update={"root": self._sandbox.workdir})
        session_id = uuid.uuid4()
        state = SandlotSandboxSessionState(
            session_id=session_id,
            manifest=manifest,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            exposed_ports=options.exposed_ports if options else (),
        )
        return await self._open(state, is_new=True)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Return a session in the box of `state`. If that has ended, a new one gets the state's snapshot."""
        if not isinstance(state, SandlotSandboxSessionState):
            raise TypeError(f"state must be a SandlotSandboxSessionState, not {type(state).__name__}.")
        state.assert_path_grants_rebound()
        return await self._open(state, is_new=False)

    async def _open(self, state: SandlotSandboxSessionState, *, is_new: bool) -> SandboxSession:
        lifecycle = (
            BorrowedBox(self._sandbox, state.manifest)
            if self._sandbox
            else OwnBox(self._create_args, state, is_new=is_new)
        )
        self._validate_manifest_for_create(state.manifest)
        inner = SandlotSandboxSession(state, lifecycle, approximate_users=self._approximate_users)
        session = self._wrap_session(inner, instrumentation=self._instrumentation)
        await inner._open()
        return session

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """End the session's box and delete its files, unless it is your own. Its snapshot stays."""
        await _inner(session)._delete()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        """Read what `serialize_session_state` returned."""
        return self._deserialize_session_state_payload(payload, SandlotSandboxSessionState)

    def get_sandbox(self, session: SandboxSession) -> AsyncSandbox:
        """Return the box of an open session, for calls such as `diff`, `pull` and `audit`."""
        return _inner(session)._box


def _inner(session: SandboxSession) -> SandlotSandboxSession:
    inner = getattr(session, "_inner", None)
    if not isinstance(inner, SandlotSandboxSession):
        raise TypeError("session must be one that a SandlotSandboxClient has returned.")
    return inner
