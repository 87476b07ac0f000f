"""A project's CLAUDE.md, rules and skills, read from a box as plain text for an agent on the host.

The host's CLI is never pointed at these files. It would run their commands and hooks, and follow their
imports, on the host.
"""

import contextlib
import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

import yaml

from sandlot import AsyncSandbox, InvalidArgument, NotText, TooLarge, internal
from sandlot.tools import MOST_TEXT, Arguments, Tool, ToolResult

_MAX_FILE_SIZE = 1 << 20
_MAX_TOTAL_SIZE = 16 << 20
_MAX_IMPORTS = 500
_MAX_ENTRIES = 200
_MAX_IMPORT_DEPTH = 5
_MAX_FRONT_MATTER = 8000
_MAX_BRACKETS = 60
_MAX_DESCRIPTION = 1024
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_IMPORT = re.compile(r"(?<!\S)@((?:\\ |[^\s`#]){1,500})")
_INTRODUCTION = (
    "# The project\n\nThe project is in the sandbox, in {root}. Follow its instructions below. If a folder "
    "that you work in has a CLAUDE.md of its own, read that too."
)
_LEFT_OUT = "## More\n\nThese were too large, or not plain text. Read them when you need them:"
_SKILLS = "## Skills\n\nWhen one of these suits the task, first load it with the skill tool:"
_RULES = "## Rules for some files\n\nRead each of these before you work on a file that it matches:"


@dataclass
class ProjectContext:
    """The text for the system prompt, and the path in the box of each skill's file."""

    prompt: str = ""
    skills: dict[str, str] = field(default_factory=dict)


async def load(box: AsyncSandbox, folder: str, skills: Collection[str] | None, size: int) -> ProjectContext:
    """Read the project in `folder`, for a prompt of at most `size` bytes. `skills` are those to offer."""
    root = posixpath.normpath(posixpath.join(box.workdir, folder))
    with internal("read the project's instructions"):
        if not (await box.files.exists(root) and (await box.files.stat(root)).is_dir):
            raise InvalidArgument(
                f"project={folder!r:.200} is not a folder in the box. Push the project first."
            )
        reader = _Reader(box, root)
        await reader.read_instructions()
        await reader.read_skills(skills)
    return ProjectContext(reader.prompt(size), reader.skills)


class _Reader:
    """Collects one project's files, within limits on their number and size."""

    def __init__(self, box: AsyncSandbox, root: str) -> None:
        self.skills: dict[str, str] = {}
        self._box = box
        self._root = root
        # A project in a subfolder also has the instructions of the folders above it.
        self._top = box.workdir if PurePosixPath(root).is_relative_to(box.workdir) else root
        self._seen: set[str] = set()
        self._size = 0
        self._instructions: dict[str, str] = {}
        self._lists: dict[str, list[str]] = {_SKILLS: [], _RULES: [], _LEFT_OUT: []}

    async def read_instructions(self) -> None:
        folders = [self._root]
        while folders[0] != self._top:
            folders.insert(0, posixpath.dirname(folders[0]))
        for names in (("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md"), ("AGENTS.md",)):
            for path in (posixpath.join(folder, name) for folder in folders for name in names):
                await self._add(path, await self._read(path))
            if self._instructions or self._lists[_LEFT_OUT]:
                break
        for path in await self._rule_files():
            fields, text = _split(await self._read(path))
            patterns = fields.get("paths")
            patterns = (
                [patterns] if isinstance(patterns, str) else patterns if isinstance(patterns, list) else []
            )
            if listed := ", ".join(_line(each) for each in patterns[:50] if isinstance(each, str) and each):
                self._lists[_RULES].append(f"- {_line(path)}: {_line(listed)}")
            else:
                await self._add(path, text)

    async def read_skills(self, wanted: Collection[str] | None) -> None:
        for entry in await self._list(posixpath.join(self._root, ".claude/skills")):
            path = f"{entry}/SKILL.md"
            fields, text = _split(await self._read(path))
            name = _line(posixpath.basename(entry))
            strings = {key: value for key, value in fields.items() if isinstance(value, str)}
            if not (text or fields) or strings.get("disable-model-invocation", "").lower() in ("true", "yes"):
                continue
            if wanted is None or name in wanted or strings.get("name") in wanted:
                about = strings.get("description") or text.partition("\n\n")[0]
                self.skills[name] = path
                self._lists[_SKILLS].append(
                    f"- {name}: {_line(about + ' ' + strings.get('when_to_use', ''))}"
                )

    def prompt(self, size: int) -> str:
        """Return what was read. A file that does not fit is named instead, and never cut."""
        if not (self._instructions or any(self._lists.values())):
            return ""
        parts = [_INTRODUCTION.format(root=_line(self._root))]
        lists = [_listing(title, self._lists[title], size // 4) for title in (_SKILLS, _RULES)]
        room = size - size // 16 - sum(map(_size, [*parts, *lists]))
        left_out = list(self._lists[_LEFT_OUT])
        for path, text in self._instructions.items():
            section = f"## Contents of {_line(path)}\n\n{text}"
            if _size(section) <= room:
                parts.append(section)
                room -= _size(section)
            else:
                left_out.append(f"- {_line(path)}")
        return "\n\n".join(filter(None, [*parts, *lists, _listing(_LEFT_OUT, left_out, size // 16)]))

    async def _add(self, path: str, text: str, depth: int = 0) -> None:
        # CLAUDE.md is often a symlink to a file that is imported too.
        if text and text not in self._instructions.values():
            self._instructions[path] = text
        for name in islice(_imports(text), _MAX_IMPORTS) if depth < _MAX_IMPORT_DEPTH else ():
            imported = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
            if len(self._seen) >= _MAX_IMPORTS:
                break
            # A box's other folders may be the host's, by a mount or on the subprocess provider.
            if PurePosixPath(imported).is_relative_to(self._top):
                await self._add(imported, await self._read(imported), depth + 1)

    async def _read(self, path: str) -> str:
        """Return a file's text, or nothing if it can't be read or has been already."""
        if path in self._seen:
            return ""
        self._seen.add(path)
        try:
            if self._size > _MAX_TOTAL_SIZE and await self._box.files.exists(path):
                raise TooLarge(path)
            text = await _read_text(self._box, path)
        except (TooLarge, NotText):
            self._lists[_LEFT_OUT].append(f"- {_line(path)}")
            return ""
        except (OSError, InvalidArgument):
            return ""
        self._size += len(text)
        return text

    async def _rule_files(self) -> list[str]:
        # Not by glob, which does not enter the symlinks by which rules are often shared.
        paths = [posixpath.join(self._root, ".claude/rules")]
        for path in paths:
            if len(paths) <= _MAX_ENTRIES and not path.endswith(".md"):
                paths += await self._list(path)
        if len(paths) > _MAX_ENTRIES + 1:
            self._lists[_LEFT_OUT].append(f"- the rest of {_line(paths[0])}")
        return [path for path in paths[: _MAX_ENTRIES + 1] if path.endswith(".md")]

    async def _list(self, folder: str) -> list[str]:
        try:
            names = [entry.name for entry in await self._box.files.list(folder)]
        except (OSError, TooLarge, InvalidArgument):
            return []
        if len(names) > _MAX_ENTRIES:
            self._lists[_LEFT_OUT].append(f"- the rest of {_line(folder)}")
        return [f"{folder}/{name}" for name in names[:_MAX_ENTRIES]]


def skill_tool(skills: dict[str, str]) -> Tool:
    """Return the tool that gives the model one of `skills`, as its file is at that moment."""

    class Skill(Arguments):
        """Load one of the project's skills by its name, and then follow its instructions."""

        name: str
        arguments: str = ""

        async def do(self, box: AsyncSandbox) -> ToolResult:
            if self.name not in skills:
                return ToolResult(
                    text=f"There is no such skill. There are: {', '.join(skills)}.", is_error=True
                )
            path = skills[self.name]
            folder = posixpath.dirname(path)
            text = _split(await _read_text(box, path))[1][:MOST_TEXT]
            text = text.replace("${CLAUDE_SKILL_DIR}", folder)[:MOST_TEXT]
            notes = [f"This skill's files and scripts are in the sandbox, in {folder}."]
            if self.arguments:
                notes.append(f"Its arguments, for $ARGUMENTS, $0 and so on, are: {self.arguments[:2000]}")
            if "!`" in text or "```!" in text:
                notes.append("Its commands that are marked with ! have not been run. Run them first.")
            if len(text) > (room := MOST_TEXT - sum(map(len, notes)) - 200):
                notes.append("Only its start is here. Read the rest in its SKILL.md.")
                text = text[:room]
            return ToolResult(text="\n\n".join([" ".join(notes), text]))

    return Tool("skill", Skill, read_only=True)


async def _read_text(box: AsyncSandbox, path: str) -> str:
    info = await box.files.stat(path)
    if not info.is_file:
        return ""
    if info.size > _MAX_FILE_SIZE:
        raise TooLarge(f"{path} is over 1 MiB.")
    text = (await box.files.read_text(path))[:_MAX_FILE_SIZE]
    return _CONTROL.sub("", re.sub(r"\r\n?", "\n", text)).lstrip("\ufeff").strip()


def _split(text: str) -> tuple[dict[str, Any], str]:
    """Return a file's front matter, and the rest."""
    found = _FRONT_MATTER.match(text, 0, _MAX_FRONT_MATTER)
    if not found:
        return {}, text
    # Claude Code also takes what is not YAML, such as a description with a colon, or a bare `paths: *.py`.
    fields: object = dict(re.findall(r"(?m)^([\w-]+):[ \t]*(.*)", found[1]))
    # The parser takes seconds over deep nesting.
    if found[1].count("[") + found[1].count("{") <= _MAX_BRACKETS:
        with contextlib.suppress(yaml.YAMLError, RecursionError, ValueError, OverflowError):
            # This loader makes only strings, lists and dicts.
            fields = yaml.load(found[1], yaml.BaseLoader)
    return fields if isinstance(fields, dict) else {}, text[found.end() :].strip()


def _imports(text: str) -> Iterator[str]:
    """Yield the paths that `text` imports with an @, outside its code."""
    is_code = False
    for line in text.splitlines():
        if line.lstrip().startswith(("```", "~~~")):
            is_code = not is_code
        elif not is_code:
            for name in _IMPORT.findall(" ".join(line.split("`")[::2])):
                yield name.replace("\\ ", " ").rstrip(".,;:)")


def _listing(title: str, lines: list[str], size: int) -> str:
    """Return `lines` under `title`, in at most `size` bytes. If need be, the longest are cut short."""
    for width in (None, 400, 200, 100, 50):
        text = "\n".join([title, *(line[:width] for line in lines)])
        if _size(text) <= size:
            break
    return text.encode()[: max(0, size - 2)].decode(errors="ignore") if lines else ""


def _line(text: str) -> str:
    return " ".join(_CONTROL.sub(" ", text[:_MAX_DESCRIPTION]).split())


def _size(section: str) -> int:
    return len(section.encode()) + 2
