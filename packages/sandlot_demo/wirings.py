"""The two places where an agent's loop can sit, and how a script speaks to each one's tools."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

from sandlot import InvalidArgument, Sandbox, Unavailable, Unsupported
from sandlot_testing import ToolCall


@dataclass(frozen=True, kw_only=True)
class Wiring:
    name: str
    """Also the name of the extra that it needs."""
    aliases: tuple[str, ...]
    summary: str
    modules: tuple[str, ...]
    write_tool: str
    run_tool: str
    failure: str
    """A pattern for what the run tool says of a command that failed."""
    remarks: str
    """A pattern for all that the run tool adds to a command's output."""

    def require(self) -> None:
        if not all(find_spec(module) for module in self.modules):
            raise Unavailable(
                f"The {self.name} wiring needs its extra. In your sandlot clone: pip install '.[{self.name}]'"
            )

    def require_of(self, box: Sandbox) -> None:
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
        return re.sub(self.remarks, "", result).strip()


DEEPAGENTS = Wiring(
    name="deepagents",
    aliases=("tool-backend", "backend", "tools"),
    summary="the agent's loop runs here, and its tools run in the box.",
    modules=("deepagents", "langchain_anthropic"),
    write_tool="write_file",
    run_tool="execute",
    failure=r"(?<!exit code 0\])\Z",
    remarks=r"(?ms)^\[stderr\] |\n\[Command .*",
)
CLAUDE = Wiring(
    name="claude",
    aliases=("agent-in-the-box", "in-box"),
    summary="Claude's CLI runs in the box, loop and all, with only a placeholder for the key.",
    modules=("claude_agent_sdk",),
    write_tool="Write",
    run_tool="Bash",
    failure=r"\A(Exit code \d+|<tool_use_error>)",
    remarks=r"(?s)\AExit code \d+|<system-reminder>.*",
)
WIRINGS = (DEEPAGENTS, CLAUDE)


def named(name: str) -> Wiring:
    for wiring in WIRINGS:
        if name.strip().lower().replace("_", "-") in (wiring.name, *wiring.aliases):
            return wiring
    raise InvalidArgument(f"--wiring must be {DEEPAGENTS.name} or {CLAUDE.name}, not {name!r}.")
