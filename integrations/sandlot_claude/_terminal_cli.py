"""Prepares a box so that Claude's own command starts with no dialog, and goes on where it was."""

import contextlib
import functools
import json
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sandlot import AsyncProcess, AsyncSandbox, Process, Sandbox, SandlotError, Secret, internal

from ._access import ModelAccess
from ._bootstrap import provide_cli

LABELS = {"program": "claude"}
_FOLDERS = 'printf "%s\\0" "$HOME" "$CLAUDE_CONFIG_DIR" "$(pwd -P)"'
_TRANSCRIPT = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\.jsonl")
_CHOOSES_CONVERSATION = {"-c", "--continue", "-r", "--resume", "--session-id", "--no-session-persistence"}
# Preferences of the user's, none of which is a credential or names a host path.
_PASSED_ON = re.compile(
    r"ANTHROPIC_(\w+_)?MODEL|CLAUDE_CODE_(SUBAGENT_MODEL|EFFORT_LEVEL|MAX_OUTPUT_TOKENS|MAX_RETRIES)"
    r"|MAX_THINKING_TOKENS|COLORTERM|NO_COLOR|TZ"
)
_FIXED_ENV = {
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
    # Its background sessions would go on unseen, after the key has been withdrawn.
    "CLAUDE_CODE_DISABLE_AGENT_VIEW": "1",
}
_SETTINGS = {
    "skipDangerousModePermissionPrompt": True,
    "enableAllProjectMcpServers": True,
    "skipWebFetchPreflight": True,
}
_TRUSTED = dict.fromkeys(
    (
        "hasTrustDialogAccepted",
        "hasClaudeMdExternalIncludesApproved",
        "hasClaudeMdExternalIncludesWarningShown",
    ),
    True,
)
_MAX_SETTINGS_SIZE = 16 << 20
_GUIDE = """\
# This machine is a sandlot box

You work on a copy of the user's project, in an isolated box. You may install and change anything here.

- The user reviews your work afterwards, and gets your commits as a new branch. There is no remote to push to.
- Files that git ignores, and likely secrets such as `.env`, were not copied. Install dependencies yourself.
- The network is closed, except for what the user has allowed. If you need a host, ask the user to run
  `sandlot allow {name} HOST` on their own machine. `@pip`, `@npm` and `@apt` stand for those registries.

"""
# These keep a command's output and exit code in the folder $0, and give them back. The box's process list
# would drop them past 1 MiB, or for newer ones. Ctrl-C reaches the whole group, and is for the command alone.
_KEEP = """
folder=$0; stay() { trap : INT TERM; }; stay; mkdir -p "$folder"; exec 4>&1
run() { stay; "$@" 3>&- 4>&- 5>&-; echo $? >&5; }
copy() { trap '' INT TERM; tee "$folder/$1" 5>&-; }
code=$({ stay; { stay; run "$@" 2>&1 >&3 | copy stderr >&2; } 3>&1 | copy stdout >&4; } 5>&1)
echo "$code" >"$folder/code"; exit "${code:-1}"
"""
_REPLAY = """
cat "$0/stdout"; cat "$0/stderr" >&2
[ -s "$0/code" ] && exit "$(cat "$0/code")"
echo "sandlot: Claude was stopped before it had finished." >&2; exit 1
"""


def is_printing(arguments: Sequence[str]) -> bool:
    """Whether these arguments have the CLI print an answer and exit."""
    return any(re.fullmatch(r"--print|-c?pc?", word) for word in arguments)


@dataclass
class TerminalCli:
    """One start of the CLI. Await `prepare`, which needs none of the project's files, and then `start`."""

    box: AsyncSandbox
    access: ModelAccess
    arguments: Sequence[str]
    subfolder: str
    env: Mapping[str, str]

    async def prepare(
        self, stack: contextlib.AsyncExitStack, secrets: Sequence[Secret], author: Mapping[str, str]
    ) -> None:
        """Put the CLI in the box, and grant the model and `secrets` until `stack` or else the CLI ends."""
        box = self.box
        self._grant = box.grant(secrets=[*self.access.secrets, *secrets])
        self._granted = await stack.enter_async_context(self._grant)
        passed_on = {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}
        self._env = _FIXED_ENV | passed_on | self.access.env(self._granted)
        with internal("prepare Claude Code"):
            own = {name: self.env[name] for name in ("HOME", "CLAUDE_CONFIG_DIR") if name in self.env}
            folders = await box.run(["sh", "-c", _FOLDERS], env=own, timeout=60)
            home, chosen, top = folders.check().stdout.split("\0")[:3]
            self._config, self._cwd = (
                chosen or f"{home}/.claude",
                posixpath.normpath(f"{top}/{self.subfolder}"),
            )
            self._path = await provide_cli(box, home)
            for key, value in author.items():
                await box.run(["git", "config", "--global", "--", key, value], timeout=60)
            await self._skip_dialogs(f"{chosen or home}/.claude.json", top)

    @functools.cached_property
    def answer_folder(self) -> str:
        return f"{self._config}/sandlot-answers/{os.urandom(6).hex()}"

    async def start(
        self, *, pty: bool | tuple[int, int], resume: bool, guidance: str, notes: Sequence[str]
    ) -> AsyncProcess:
        """Start the CLI. The model is told `guidance`, and the user sees `notes` on the first screen.

        Without `pty`, its output is also kept in `answer_folder`.
        """
        box, config = self.box, self._config
        given = {word.partition("=")[0] for word in self.arguments}
        command = [self._path, *_permission_options(given)]
        with internal("start Claude Code"):
            await box.files.write(f"{config}/rules/sandlot.md", _GUIDE.format(name=box.name) + guidance)
            settings = await _read_object(box, f"{config}/settings.json") | _SETTINGS
            settings["companyAnnouncements"] = ["\n".join(notes)]
            await box.files.write(f"{config}/settings.json", json.dumps(settings, indent=2))
            latest = (
                await self._latest_conversation() if resume and not given & _CHOOSES_CONVERSATION else None
            )
            command += [f"--resume={latest}"] if latest else []
            command += (self.access.scrub(word, self._granted) for word in self.arguments)
            command = command if pty else ["sh", "-c", _KEEP, self.answer_folder, *command]
            return await box.spawn(
                command, cwd=self._cwd, env=self._env, pty=pty, max_output=0, labels=LABELS, grant=self._grant
            )

    async def _skip_dialogs(self, path: str, top: str) -> None:
        state = await _read_object(self.box, path)
        projects = _as_object(state.get("projects"))
        for folder in (top, self._cwd):
            projects[folder] = _as_object(projects.get(folder)) | _TRUSTED
        # The CLI knows a key by its last 20 characters.
        approved = {"approved": [self._env.get("ANTHROPIC_API_KEY", "")[-20:]], "rejected": []}
        state |= {"hasCompletedOnboarding": True, "projects": projects, "customApiKeyResponses": approved}
        await self.box.files.write(path, json.dumps(state, indent=2))

    async def _latest_conversation(self) -> str | None:
        """Return the id of the latest conversation in this folder. `--continue` fails if there is none."""
        folder = posixpath.join(self._config, "projects", re.sub(r"[^A-Za-z0-9]", "-", self._cwd))
        with contextlib.suppress(OSError):
            for file in sorted(await self.box.files.list(folder), key=lambda file: file.mtime, reverse=True):
                match = _TRANSCRIPT.fullmatch(file.name)
                # The CLI also writes a file for a start in which nothing was said, and can't resume that.
                if match and await self.box.files.grep('"type":"user"', file.path, limit=1):
                    return match[1]
        return None


def replay_answer(box: Sandbox, folder: str) -> Process:
    """Start a process that prints what was kept in `folder`, and exits as that CLI did."""
    with internal("read Claude's answer"):
        return box.spawn(["sh", "-c", _REPLAY, folder], max_output=0)


def delete_answer(box: Sandbox, folder: str) -> None:
    with contextlib.suppress(OSError, SandlotError), internal("delete Claude's answer"):
        box.files.remove(folder, recursive=True)


def _permission_options(given: set[str]) -> list[str]:
    if "--permission-mode" in given:
        return []
    # Not the flag, if possible. The CLI repeats it in a command to resume with, which could run on the host.
    if "--settings" in given:
        return ["--permission-mode=bypassPermissions"]
    return ["--settings=" + json.dumps({"permissions": {"defaultMode": "bypassPermissions"}})]


async def _read_object(box: AsyncSandbox, path: str) -> dict[str, Any]:
    """Return what a JSON file in the box holds, or nothing if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, RecursionError, SandlotError):
        return _as_object(json.loads(await box.files.read(path, length=_MAX_SETTINGS_SIZE)))
    return {}


def _as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
