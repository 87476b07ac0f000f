"""Getting programs from the system's package manager, for `sandlot setup`. All of this blocks."""

import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...base.errors import Unavailable
from ...base.printable import printable


def has_apt() -> bool:
    return bool(shutil.which("apt-get") and shutil.which("dpkg-deb"))


@dataclass(frozen=True)
class PackageTools:
    """Runs a package manager's commands. Errors say that `wanted` could not be had, and end with `hint`."""

    wanted: str
    hint: str = ""

    def run(self, *command: str, cwd: Path | None = None, check: bool = True) -> str:
        env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C"}
        try:
            done = subprocess.run(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=600,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Unavailable(f"{command[0]} gave no answer in ten minutes. Check the network.") from None
        if done.returncode and check:
            stderr = printable(done.stderr.decode(errors="replace").strip()[-1000:])
            raise Unavailable(f"{command[0]} could not get {self.wanted}: {stderr}{self.hint}")
        return done.stdout.decode(errors="replace")

    def unpack(self, scratch: Path, packages: Callable[..., list[str]]) -> Path:
        """Download and unpack Debian packages in `scratch`, without root. Returns the folder of their files.

        `packages` returns their names. Its arguments are the options that any apt command of its own needs.
        """
        try:
            self.run("apt-get", "download", *packages(), cwd=scratch)
        except Unavailable:
            # The system's package lists are missing or stale, and only root may update those.
            (scratch / "lists/partial").mkdir(parents=True)
            own_lists = "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"
            self.run("apt-get", *own_lists, "update", check=False)
            self.run("apt-get", *own_lists, "download", *packages(*own_lists), cwd=scratch)
        for package in scratch.glob("*.deb"):
            self.run("dpkg-deb", "-x", package.name, "files", cwd=scratch)
        return scratch / "files"
