"""Shows an agent's steps on the terminal."""

import json
import sys
import textwrap
from collections.abc import Mapping

from rich.console import Console, RenderableType
from rich.panel import Panel
from rich.syntax import Syntax
from rich.text import Text

from sandlot import printable

_MAX_LINES = 24
_MAX_CHARACTERS = 4000


class Transcript:
    """Prints the model's words, tool calls and results. It interprets no markup or escapes in them."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stdout)
        self._console.width = min(self._console.width, 100)
        self._in_message = False

    def heading(self, label: str, value: str) -> None:
        lines = textwrap.wrap(self._plain(value), max(20, self._console.width - 7))
        self._console.print(Text.assemble((f"{label:<7}", "bold"), "\n       ".join(lines)), soft_wrap=True)

    def say(self, words: str) -> None:
        """Add a piece of what the model is saying."""
        if words and not self._in_message:
            self._console.print(Text("\nAgent  ", "bold magenta"), end="")
            self._in_message = True
        self._console.print(Text(self._plain(words)), end="", soft_wrap=True)

    def end_message(self) -> None:
        if self._in_message:
            self._console.print()
            self._in_message = False

    def call(self, tool: str, arguments: Mapping[str, object]) -> None:
        body: RenderableType
        match arguments:
            case {"command": str(command)}:
                body = Text(self._excerpt(f"$ {command}"), "bold")
            case {"file_path": str(path), "content": str(content)}:
                tool = f"{tool} {path}"
                body = Syntax(
                    self._excerpt(content), Syntax.guess_lexer(path), theme="ansi_dark", word_wrap=True
                )
            case _:
                body = Text(self._excerpt(json.dumps(arguments, ensure_ascii=False)))
        self._panel(tool, body, "cyan")

    def result(self, output: str) -> None:
        self._panel("from the box", Text(self._excerpt(output)), "dim")

    def _panel(self, title: str, body: RenderableType, style: str) -> None:
        self.end_message()
        self._console.print(
            Panel(body, title=Text(self._plain(title)), title_align="left", border_style=style)
        )

    def _excerpt(self, text: str) -> str:
        text = text.strip("\n")
        shown = "\n".join(text[:_MAX_CHARACTERS].split("\n")[:_MAX_LINES])
        rest = f"\n... and {len(text) - len(shown):,} more characters" if shown != text else ""
        return self._plain(shown) + rest

    def _plain(self, text: str) -> str:
        encoding = self._console.encoding
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)
