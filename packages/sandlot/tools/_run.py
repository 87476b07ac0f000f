"""The shell tool."""

from pydantic import Field

from ..api.async_sandbox import AsyncSandbox
from ._tool import MOST_TEXT, Arguments, Tool, ToolResult


class Run(Arguments):
    """Run a bash command in the sandbox, and get its output and exit code. Each call starts afresh in the
    working folder: cd and export don't last, but files and background processes do. There is no stdin.
    Start a server with `cmd > log 2>&1 &`. Of long output only the start and the end are shown."""

    command: str = Field(description="A bash script.")
    timeout: float = Field(120, gt=0, le=86400, description="Seconds until it is killed.")

    async def do(self, box: AsyncSandbox) -> ToolResult:
        result = await box.run(self.command, timeout=self.timeout, max_output=(MOST_TEXT - 3000) // 2)
        notes = [*result.refusals, result.explanation]
        if result.truncated:
            notes.append("The output was cut. To see it all, send it to a file, and read or search that.")
        data = {
            "exit_code": result.exit_code,
            "reason": result.reason,
            "stdout": result.stdout,
            "stderr": result.stderr,
            "truncated": result.truncated,
            "notes": [note for note in notes if note],
        }
        if not result.ok or not result.output:
            notes.append(f"Exit code {result.exit_code}.")
        lines = [result.output.removesuffix("\n"), *(f"[{note}]" for note in notes if note)]
        return ToolResult(text="\n".join(filter(None, lines)), is_error=not result.ok, data=data)


RUN = Tool("run", Run, read_only=False)
