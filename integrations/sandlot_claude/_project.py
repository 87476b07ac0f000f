"""The folder that `sandlot claude` works on, and which of its files go into the box."""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandlot import InvalidArgument

# Many projects have git ignore these, and Claude would work differently without them.
_INSTRUCTIONS = (
    *("/CLAUDE.md", "/CLAUDE.local.md", "/AGENTS.md", "/.claude/CLAUDE.md"),
    *(f"/.claude/{name}/" for name in ("agents", "commands", "output-styles", "rules", "skills")),
)
# One user's settings for one machine, where keys are often kept.
_LOCAL_SETTINGS = ".claude/settings.local.json"
# Whole copies of the project, which the CLI on the host has made.
_WORKTREES = "/.claude/worktrees/"


@dataclass(frozen=True)
class Project:
    """A repository, or a plain folder."""

    root: Path
    subfolder: str
    """Where Claude starts, relative to `root`."""
    has_git: bool

    def __str__(self) -> str:
        home = Path.home()
        return f"~/{self.root.relative_to(home)}" if self.root.is_relative_to(home) else str(self.root)

    def push_arguments(self, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> dict[str, Any]:
        """Return the arguments of `Sandbox.push` for this project, with the user's own patterns."""
        private = [] if any(_LOCAL_SETTINGS in each for each in include) else [f"**/{_LOCAL_SETTINGS}"]
        return {
            "local": str(self.root),
            "include": [*_INSTRUCTIONS, *include],
            "exclude": [*private, _WORKTREES, *exclude],
            "git": self.has_git,
        }

    def author(self) -> dict[str, str]:
        """Return the `user.name` and `user.email` that the user commits with here, if they are set."""
        env = {
            name: value for name, value in os.environ.items() if not name.startswith(("GIT_DIR", "GIT_WORK"))
        }
        command = ["git", "-C", str(self.root), "config", "--null", "--get-regexp", r"^user\.(name|email)$"]
        with contextlib.suppress(OSError):
            listed = os.fsdecode(subprocess.run(command, env=env, capture_output=True, check=False).stdout)
            return dict(entry.partition("\n")[::2] for entry in listed.split("\0")[:-1])
        return {}

    def head(self) -> str:
        """Return git's `HEAD` file, which names the branch. Running git for it would slow every start."""
        folder = self.root / ".git"
        with contextlib.suppress(OSError):
            if folder.is_file():
                folder = self.root / os.fsdecode(folder.read_bytes()).removeprefix("gitdir:").strip()
            return os.fsdecode((folder / "HEAD").read_bytes()).strip()
        return ""


def find_project(given: str) -> Project:
    """Return the repository that the folder `given` is in, or else that folder itself."""
    folder = Path(os.path.realpath(os.path.expanduser(given)))
    if not os.path.isdir(folder):
        raise InvalidArgument(
            f"{given[:100]!r} is not a folder. A prompt goes after --, as in: sandlot claude -- 'Fix it'"
        )
    home = Path(os.path.realpath(Path.home()))
    if home.is_relative_to(folder):
        raise InvalidArgument(f"{folder} has your whole home folder in it. Name a project's folder instead.")
    top = next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)
    # A home folder may be a repository of dotfiles, which is not the project that was meant.
    if top is None or home.is_relative_to(top):
        return Project(folder, ".", has_git=False)
    return Project(top, folder.relative_to(top).as_posix(), has_git=True)
