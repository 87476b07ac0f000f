"""Prepares a box so that Claude's own command starts with no dialog, and goes on where it was."""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sandlot import Process, Sandbox, SandlotError, Secret, internal, run_sync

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


def is_printing(arguments: Sequence[str]) -> bool:
    """Whether these arguments have the CLI print an answer and exit."""
    return any(re.fullmatch(r"--print|-c?pc?", word) for word in arguments)


def start_cli(
    box: Sandbox,
    access: ModelAccess,
    arguments: Sequence[str],
    *,
    cwd: str,
    env: Mapping[str, str],
    secrets: Sequence[Secret],
    pty: bool | tuple[int, int],
    resume: bool,
    author: Mapping[str, str],
    guidance: str,
    notes: Sequence[str],
) -> Process:
    """Start the CLI. It has the model and `secrets` until it ends, and its first screen shows `notes`."""
    with internal("start Claude Code"):
        own = {name: env[name] for name in ("HOME", "CLAUDE_CONFIG_DIR") if name in env}
        home, chosen, cwd = box.run(_FOLDERS, cwd=cwd, env=own, timeout=60).check().stdout.split("\0")[:3]
        config = chosen or f"{home}/.claude"
        cli = run_sync(provide_cli(box.aio, home))
        box.files.write(f"{config}/rules/sandlot.md", _GUIDE.format(name=box.name) + guidance)
        for key, value in author.items():
            box.run(["git", "config", "--global", "--", key, value], timeout=60)
        settings = _read_object(box, f"{config}/settings.json") | _SETTINGS
        settings["companyAnnouncements"] = ["\n".join(notes)]
        box.files.write(f"{config}/settings.json", json.dumps(settings, indent=2))
        given = {word.partition("=")[0] for word in arguments}
        options = _permission_options(given)
        if (
            resume
            and not given & _CHOOSES_CONVERSATION
            and (latest := _latest_conversation(box, config, cwd))
        ):
            options.append(f"--resume={latest}")
        granting = box.grant(secrets=[*access.secrets, *secrets])
        with granting as granted:
            passed_on = {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}
            env = _FIXED_ENV | passed_on | access.env(granted)
            _skip_dialogs(box, f"{chosen or home}/.claude.json", cwd, env.get("ANTHROPIC_API_KEY", ""))
            command = [cli, *options, *(access.scrub(word, granted) for word in arguments)]
            return box.spawn(command, cwd=cwd, env=env, pty=pty, max_output=0, labels=LABELS, grant=granting)


def _permission_options(given: set[str]) -> list[str]:
    if "--permission-mode" in given:
        return []
    # At its exit the CLI prints a command to resume with. That repeats this flag, and could be run on the host.
    if "--settings" in given:
        return ["--permission-mode=bypassPermissions"]
    return ["--settings=" + json.dumps({"permissions": {"defaultMode": "bypassPermissions"}})]


def _skip_dialogs(box: Sandbox, path: str, cwd: str, placeholder: str) -> None:
    state = _read_object(box, path)
    projects = _as_object(state.get("projects"))
    for folder in (box.workdir, cwd):
        projects[folder] = _as_object(projects.get(folder)) | _TRUSTED
    # The CLI knows a key by its last 20 characters.
    approved = {"approved": [placeholder[-20:]], "rejected": []}
    state |= {"hasCompletedOnboarding": True, "projects": projects, "customApiKeyResponses": approved}
    box.files.write(path, json.dumps(state, indent=2))


def _latest_conversation(box: Sandbox, config: str, cwd: str) -> str | None:
    """Return the id of the latest conversation in `cwd`. `--continue` fails if there is none."""
    with contextlib.suppress(OSError):
        files = box.files.list(posixpath.join(config, "projects", re.sub(r"[^A-Za-z0-9]", "-", cwd)))
        for file in sorted(files, key=lambda file: file.mtime, reverse=True):
            match = _TRANSCRIPT.fullmatch(file.name)
            # The CLI also writes a file for a start in which nothing was said, and can't resume that.
            if match and box.files.grep('"type":"user"', file.path, limit=1):
                return match[1]
    return None


def _read_object(box: Sandbox, path: str) -> dict[str, Any]:
    """Return what a JSON file in the box holds, or nothing if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, RecursionError, SandlotError):
        return _as_object(json.loads(box.files.read(path, length=_MAX_SETTINGS_SIZE)))
    return {}


def _as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
