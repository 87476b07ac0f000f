"""What the SDK stores. It says which box a session had, and never what a box may reach."""

from typing import Annotated, Literal

from agents.sandbox.session import BaseSandboxClientOptions, SandboxSessionState
from pydantic import ConfigDict, Field


class SandlotSandboxClientOptions(BaseSandboxClientOptions):
    """The options of one session. The arguments of `Sandbox.create`, such as `image`, go to the client."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["sandlot"] = "sandlot"
    exposed_ports: tuple[Annotated[int, Field(ge=1, le=65535)], ...] = ()
    """The ports of HTTP servers in the box for which `resolve_exposed_port` gives a URL."""


class SandlotSandboxSessionState(SandboxSessionState):
    """What it takes to resume a session. It has none of the client's arguments or secrets."""

    type: Literal["sandlot"] = "sandlot"
    sandbox_id: str | None = None
    """The id of the session's box, for `Sandbox.attach` and the command line."""
