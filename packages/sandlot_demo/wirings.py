"""The two ways to connect an agent to a box ("wirings", as in `--wiring`): its tools, or all of it."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

from sandlot import InvalidArgument, Sandbox, Unavailable, Unsupported
from sandlot_testing import ToolCall


@dataclass(frozen=True, kw_only=True)
class Wiring:
    """One integration, and how a scripted model calls its tools and reads their results."""

    name: str
    """Also the name of the extra that it needs."""
    aliases: tuple[str, ...]
    summary: str
    modules: tuple[str, ...]
    write_tool: str
    run_tool: str
    failure: str
    """A pattern for what the run tool says of a command that failed."""
    decoration: str
    """A pattern for all that the run tool adds to a command's output."""

    def require(self) -> None:
        if not all(find_spec(module) for module in self.modules):
            raise Unavailable(
                f"The {self.name} wiring needs its extra. In your sandlot clone: pip install '.[{self.name}]'"
            )

    def check_box(self, box: Sandbox) -> None:
        if self is CLAUDE and "egress" not in box.info.capabilities:
            raise Unsupported(
                f"The {self.name} wiring keeps the key out of the box, which the {box.info.provider} "
                "provider can't do. Use --provider bubblewrap."
            )

    def write(self, path: str, content: str) -> ToolCall:
        return ToolCall(self.write_tool, {"file_path": path, "content": content})

    def run(self, command: str) -> ToolCall:
        return ToolCall(self.run_tool, {"command": command})

    def failed(self, result: str) -> bool:
        return re.search(self.failure, result) is not None

    def printed(self, result: str) -> str:
        return re.sub(self.decoration, "", result).strip()


DEEPAGENTS = Wiring(
    name="deepagents",
    aliases=("tool-backend", "backend", "tools"),
    summary="the agent's loop runs here, and its tools run in the box.",
    modules=("deepagents", "langchain_anthropic"),
    write_tool="write_file",
    run_tool="execute",
    failure=r"(?<!exit code 0\])\Z",
    decoration=r"(?ms)^\[stderr\] |\n\[Command .*",
)
CLAUDE = Wiring(
    name="claude",
    aliases=("agent-in-the-box", "in-box"),
    summary="Claude's CLI runs in the box, loop and all, with only a placeholder for the key.",
    modules=("claude_agent_sdk",),
    write_tool="Write",
    run_tool="Bash",
    failure=r"\A(Exit code \d+|<tool_use_error>)",
    decoration=r"(?s)\AExit code \d+|<system-reminder>.*",
)
WIRINGS = (DEEPAGENTS, CLAUDE)


def named(name: str) -> Wiring:
    for wiring in WIRINGS:
        if name.strip().lower().replace("_", "-") in (wiring.name, *wiring.aliases):
            return wiring
    raise InvalidArgument(f"--wiring must be {DEEPAGENTS.name} or {CLAUDE.name}, not {name!r}.")
