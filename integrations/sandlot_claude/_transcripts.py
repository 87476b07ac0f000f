"""Conversation transcripts, stored on the host so that a conversation can be resumed in another box.

The CLI reports each line as it writes it. Those reports come from the box, so they decide only what
is appended, and to which session's file.
"""

import contextlib
import dataclasses
import json
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions

from sandlot import AsyncSandbox, TooLarge, state_folder

from ._sdk_internals import materialize_resume_session, project_name

_ID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_TRANSCRIPT = re.compile(rf"{_ID}(?:/subagents/[\w-]{{1,100}})?\.jsonl", re.ASCII)
_RETENTION = 30 * 86400
_MAX_BYTES = 512 << 20
_MIN_REPORT_BYTES = 4096


def _folder() -> Path:
    # The name carries the format's version.
    return state_folder("claude-sessions-1")


class Transcripts:
    """Stores the transcripts of one run, and copies earlier ones into its box."""

    def __init__(self, box: AsyncSandbox, config_dir: str, cwd: str) -> None:
        self._box = box
        self._projects = f"{config_dir}/projects"
        self._project = project_name(cwd)
        self._bytes_left = _MAX_BYTES

    async def restore(self, options: ClaudeAgentOptions) -> ClaudeAgentOptions:
        """Copy the conversation that `options` resumes to where the box's CLI will look for it."""
        _delete_expired()
        if options.session_store is not None:
            return await self._restore_from_store(options)
        if options.resume and re.fullmatch(_ID, options.resume):
            files = [_folder() / f"{options.resume}.jsonl", *(_folder() / options.resume).glob("*/*.jsonl")]
            for file in filter(Path.is_file, files):
                await self._put(f"{self._project}/{file.relative_to(_folder()).as_posix()}", file)
        return options

    def append(self, report: Mapping[str, Any]) -> None:
        name = str(report.get("filePath")).removeprefix(f"{self._projects}/").partition("/")[2]
        entries = report.get("entries")
        if not _TRANSCRIPT.fullmatch(name) or not isinstance(entries, list):
            return
        lines = "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries).encode()
        self._bytes_left -= max(len(lines), _MIN_REPORT_BYTES)
        if self._bytes_left < 0:
            raise TooLarge("This run's transcript is over 512 MiB. Start a new conversation.")
        (_folder() / name).parent.mkdir(parents=True, exist_ok=True)
        with (_folder() / name).open("ab") as file:
            file.write(lines)

    def is_for_this_project(self, report: Mapping[str, Any]) -> bool:
        """Whether a report is about this project. A user's store may hold others."""
        project, *rest = str(report.get("filePath")).removeprefix(f"{self._projects}/").split("/")
        return project == self._project and ".." not in rest

    async def _restore_from_store(self, options: ClaudeAgentOptions) -> ClaudeAgentOptions:
        # The SDK would gather the host's login and settings too. It is pointed at a folder with none.
        env = {**options.env, "CLAUDE_CONFIG_DIR": str(_folder())}
        loaded = await materialize_resume_session(dataclasses.replace(options, env=env))
        if loaded is None:
            return options
        try:
            projects = loaded.config_dir / "projects"
            for file in filter(Path.is_file, projects.rglob("*")):
                await self._put(file.relative_to(projects).as_posix(), file)
        finally:
            await loaded.cleanup()
        return dataclasses.replace(options, resume=loaded.resume_session_id, continue_conversation=False)

    async def _put(self, name: str, file: Path) -> None:
        path, content = f"{self._projects}/{name}", file.read_bytes()  # noqa: ASYNC240
        # The box's copy may be longer, if its CLI was killed before it could report.
        if not await self._box.files.exists(path) or (await self._box.files.stat(path)).size < len(content):
            await self._box.files.write(path, content)


def _delete_expired() -> None:
    for path in _folder().glob("*.jsonl"):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - _RETENTION:
                shutil.rmtree(path.with_suffix(""), ignore_errors=True)
                path.unlink()
