"""Runs an agent in a box with either integration, and shows each step.

The frameworks take seconds to import, and `sandlot --help` loads this module, so they are imported late.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from sandlot import InvalidArgument, Sandbox, Unavailable
from sandlot_testing import ScriptedModel

from .wirings import CLAUDE, Wiring

_DEFAULT_MODEL = "claude-sonnet-5-6"
# So that a live model which goes in circles stops spending.
_MAX_STEPS = 150
# Even with an explicit key and URL, these would add headers, a proxy, a gateway or tracing.
_HIDDEN = ("ANTHROPIC_", "CLAUDE", "LANGSMITH_", "LANGCHAIN_", "OTEL_")

LiveOption = Annotated[
    bool, typer.Option("--live", help="Use Claude, with the key in ANTHROPIC_API_KEY, instead of a script.")
]
ModelOption = Annotated[
    str | None, typer.Option(metavar="NAME", help=f"The model for --live. By default {_DEFAULT_MODEL}.")
]
ProviderOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The provider. By default SANDLOT_PROVIDER, or auto.")
]
WIRING_HELP = "deepagents (only the tools run in the box) or claude (the whole agent does)."


def choose_model(*, live: bool, model: str | None) -> str | None:
    """Return the model's name, or None for the scripted one. Raises if `live` has no key."""
    if live:
        require_key()
        return model or _DEFAULT_MODEL
    if model is not None:
        raise InvalidArgument("--model needs --live. Without it the model is scripted.")
    return None


def require_key() -> None:
    if not any(os.environ.get(name, "").strip() for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")):
        raise Unavailable("--live needs a key. Set ANTHROPIC_API_KEY, or leave --live out to use a script.")


def run_agent(box: Sandbox, task: str, *, wiring: Wiring, script: Sequence[Any], model: str | None) -> str:
    """Have `model`, or else the turns of `script`, do `task` in `box`. Returns the agent's final answer."""
    from ._transcript import Transcript

    info = box.info
    wiring.check_box(box)
    transcript = Transcript()
    scripted = "scripted, not Claude; the agent, its tools and the box are real. --live uses Claude."
    transcript.heading("Wiring", f"{wiring.name}: {wiring.summary}")
    transcript.heading("Model", model or scripted)
    transcript.heading("Box", f"{info.provider} (isolation: {info.isolation}, network: {info.network})")
    transcript.heading("Task", task)
    with contextlib.nullcontext() if model else _scripted(script) as server:
        # Only now, because some of the hidden variables are read on import.
        if wiring is CLAUDE:
            from ._claude import run
        else:
            from ._deepagents import run
        try:
            return run(box, task, model or "scripted", server, transcript, _MAX_STEPS)
        finally:
            transcript.end_message()


@contextlib.contextmanager
def _scripted(script: Sequence[Any]) -> Iterator[ScriptedModel]:
    """Serve the script, and meanwhile hide the variables that could redirect a request or send a trace."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_HIDDEN)}
    try:
        with ScriptedModel(script) as server:
            yield server
    finally:
        os.environ.update(hidden)
