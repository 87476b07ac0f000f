"""The command line of `sandlot claude`. Start-up time counts here, so nothing imports typer or the SDK."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sandlot import InvalidArgument
from sandlot.config import BoxFlags, flag, parse_duration

from ._project import find_project
from ._session import Session


@dataclass(frozen=True, kw_only=True)
class ClaudeFlags:
    """The flags that only `sandlot claude` has."""

    print: str | None = flag("PROMPT", "Have Claude do this, print its answer, and exit.", "-p")
    detach: bool = flag(None, "Start Claude in the background, and return.", "-d")
    name: str | None = flag("NAME", "Use or make the box of this name.")
    new: bool = flag(None, "Make another box, even if the project has one that is free.")
    new_conversation: bool = flag(None, "Keep the box, but don't go on with its last conversation.")
    include: Sequence[str] = flag("PATTERN", "Send these even if ignored, or like secrets.", many=True)
    exclude: Sequence[str] = flag("PATTERN", "Don't send paths that match.", many=True)
    ttl: str | None = flag("TIME", "Remove the box, and any work in it, after this long. By default never.")
    idle_timeout: str | None = flag("TIME", "Stop the box if idle this long. Its files stay. Default: 10m.")


def run_claude(words: list[str], passed_on: list[str], flags: ClaudeFlags, box_flags: BoxFlags) -> int:
    """Run the command. `words` came before `--`, and `passed_on` after it."""
    if len(words) > 1:
        raise InvalidArgument("Name only one folder. A prompt and Claude's own arguments go after --.")
    create = box_flags.create_arguments()
    if "/" not in create.get("workdir", "/"):
        raise InvalidArgument("--workdir is a path in the box. Claude's own -w goes after --.")
    for name, text in (("ttl", flags.ttl), ("idle_timeout", flags.idle_timeout)):
        if text is not None:
            seconds = parse_duration("--" + name.replace("_", "-"), text)
            create[name] = None if seconds == math.inf else seconds
    arguments = passed_on
    if flags.print is not None:
        # After --, the prompt is taken neither for an option nor for one more value of the last option.
        arguments = ["--print", *passed_on, *["--", flags.print] * bool(flags.print)]
    session = Session(
        project=find_project(words[0] if words else "."),
        arguments=arguments,
        create=create,
        include=flags.include,
        exclude=flags.exclude,
        name=flags.name,
        new=flags.new,
        resume=not flags.new_conversation,
        detach=flags.detach,
    )
    return session.run()
