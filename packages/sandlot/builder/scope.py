"""What one instruction can refer to: variables, the working folder, the context, and earlier stages."""

import posixpath
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass

from e2b_dockerfile_utils import DockerfileHeredoc, DockerfileInstruction, ShellLex, chomp_heredoc_content

from ..base.errors import InvalidArgument
from ..base.loop import in_thread
from ..model import arguments
from ..model.spec import unknown
from . import wildcards
from .context import BuildContext
from .steps import ContextFiles, Stage, StageFiles


@dataclass(frozen=True)
class Scope:
    """Expands an instruction's words, and finds the files that it names."""

    escape: str
    variables: Mapping[str, str]
    workdir: str = "/"
    context: BuildContext | None = None
    find_stage: Callable[[str], Awaitable[Stage]] | None = None

    def expand(self, word: str) -> str:
        lexer = ShellLex(self.escape, env=self.variables, skip_unset_env=False)
        return _checked(lexer.process_word(word))

    def expand_heredoc(self, heredoc: DockerfileHeredoc) -> str:
        lexer = ShellLex("\\", skip_process_quotes=True, env=self.variables, skip_unset_env=False)
        return lexer.process_word(content_of(heredoc)) if heredoc.expand else content_of(heredoc)

    def absolute(self, path: str) -> str:
        return "/" + posixpath.normpath(posixpath.join("/", self.workdir, path)).lstrip("/")

    def flags(self, instruction: DockerfileInstruction, known: Collection[str]) -> dict[str, list[str]]:
        """Map each flag's name to its expanded values. A flag with no value is "true"."""
        found: dict[str, list[str]] = {}
        for flag in instruction.flags:
            name, has_value, value = flag.removeprefix("--").partition("=")
            if name not in known:
                raise unknown(f"flag of {instruction.name}:", f"--{name}", [f"--{each}" for each in known])
            found.setdefault(name, []).append(self.expand(value) if has_value else "true")
        return found

    async def files(
        self, source: str, stage: str | None, *, recursive: bool = False
    ) -> ContextFiles | StageFiles:
        """Find a path or a wildcard in `stage`, or else in the context."""
        context = self.context
        assert context is not None
        assert self.find_stage is not None
        if stage:
            return StageFiles(await self.find_stage(stage), posixpath.normpath(f"/{source}").lstrip("/"))
        pattern = posixpath.normpath(source.lstrip("/"))
        pattern = "" if pattern == "." else pattern
        paths = await wildcards.expand(
            pattern, lambda folder: in_thread(lambda: context.list_folder(folder)), recursive=recursive
        )

        def read() -> ContextFiles:
            trees = [tree for tree in map(context.tree, paths) if tree]
            if not trees and not wildcards.has_wildcard(pattern):
                raise context.missing(pattern)
            return ContextFiles(trees, context.digest(trees))

        return await in_thread(read)


def content_of(heredoc: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content


def is_true(name: str, value: str) -> bool:
    if value.lower() not in ("true", "false", "1", "0"):
        raise InvalidArgument(f"{name} must be true or false, not {value!r:.80}.")
    return value.lower() in ("true", "1")


def _checked(word: str) -> str:
    # This also stops a few lines that each double a variable from filling the host's memory.
    return arguments.env({"value": word})["value"]
