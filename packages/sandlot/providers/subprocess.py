"""The `subprocess` provider: a scratch folder and a clean environment, and no isolation at all."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from ..base.errors import SandlotError, Unavailable, Unsupported
from ..base.loop import in_thread
from ..boxes.interface import Box, Written
from ..boxes.limits import settle_limit
from ..boxes.link.guest_box import GUEST_CAPABILITIES
from ..guest import linux
from ..model.info import Info
from ..model.results import Check
from ..model.spec import LIMIT_NAMES, Spec
from ..state.owned_folder import OwnedFolder
from .base import Provider
from .local import python_runtime
from .local.local_box import LocalBox, Pidfd
from .reporting import box_info

_WAIVED = {
    2: "Commands run as you, with your files and your network. Only the environment is clean.",
    7: "There is no memory limit, unless one is approximated.",
    8: "A command can end its box, and can harm the host.",
}


class SubprocessProvider(Provider):
    """Runs commands as ordinary processes of this user. For trusted code only."""

    name = "subprocess"
    isolation = "process"
    capabilities = GUEST_CAPABILITIES | {"keep"}
    waived = _WAIVED
    tested_on = "the real thing"

    async def create(self, spec: Spec) -> Box:
        return await self._start(spec, None)

    async def revive(self, box_id: str, spec: Spec) -> Box:
        return await self._start(spec, box_id)

    async def _start(self, spec: Spec, stopped_id: str | None) -> Box:
        if sys.platform != "linux":
            raise Unavailable("The subprocess provider needs Linux.")
        if spec.mounts:
            raise Unsupported(
                "The subprocess provider can't make read-only mounts: its commands see the host's files as "
                'they are. Leave out mounts, or use "bubblewrap".'
            )
        remedy = 'the subprocess provider has no isolation. Use "bubblewrap".'
        limits = {
            name: settle_limit(name, spec, default=None, enforced_by=None, remedy=remedy)
            for name in LIMIT_NAMES
        }
        info = box_info(self, limits, network="host")
        runtime = await python_runtime.cached("runtime", None, python_runtime.install)
        folder = (
            await in_thread(lambda: OwnedFolder.reopen(stopped_id))
            if stopped_id
            else OwnedFolder.create(self.name)
        )
        box = _SubprocessBox(folder, info, spec, runtime)
        await box.boot()
        return box

    async def check(self) -> list[Check]:
        return [Check(name="isolation", status="ok", detail="none; for trusted code, and only when named")]


class _SubprocessBox(LocalBox):
    """A folder, and a guest that is a plain child process."""

    def __init__(self, folder: OwnedFolder, info: Info, spec: Spec, runtime: Path) -> None:
        path = folder.path.resolve()
        env = python_runtime.environment(home=f"{path}/home", venv=f"{path}/venv")
        env["TMPDIR"] = f"{path}/tmp"
        env["SHELL"] = shutil.which("bash", path=python_runtime.SYSTEM_PATH) or "/bin/sh"
        super().__init__(
            folder, info, workdir=f"{path}/workspace", env=env | dict(spec.env), spare_root=f"{path}/root"
        )
        self.shared_folder = path / "shared", f"{path}/shared"
        self._runtime = str(runtime)
        self._guest: tuple[subprocess.Popen[bytes], Pidfd] | None = None

    def written(self) -> list[Written]:
        path = self._folder.path.resolve()
        return [
            Written(str(path / name), path / name) for name in ("workspace", "home", "tmp", "root", "venv")
        ]

    async def _launch(self, link: int, errors: int) -> None:
        path, python = self._folder.path, str(python_runtime.EXECUTABLE)
        self._folder.record()
        for name in ("workspace", "home", "tmp", "root", "shared"):
            (path / name).mkdir(exist_ok=True)
        # A kept box stays on the Python that it began with, for as long as the host has that.
        if not (path / "venv/bin/python").exists():
            python_runtime.make_venv(
                path / "venv", seen_at=f"{path}/venv", python=python, runtime=self._runtime
            )
        if (path / "venv/bin/python").resolve() == python_runtime.EXECUTABLE:
            self.venv = f"{path}/venv", python_runtime.VERSION
        for pip_path_file in path.glob("venv/lib/*/site-packages/sandlot-pip.pth"):
            # The runtime that it named may have been cleared from the cache since.
            pip_path_file.write_text(f"{self._runtime}/pip\n")
        # It returns as soon as the program is loaded; asyncio's own would want a thread for each child.
        process = subprocess.Popen(  # noqa: ASYNC220
            python_runtime.guest_command(python, self._runtime),
            stdin=link,
            stdout=link,
            stderr=errors,
            env={},
            cwd="/",
            start_new_session=True,
        )
        self._guest = process, Pidfd(linux.pidfd_open(process.pid))

    async def _stop(self) -> None:
        if self._guest:
            process, pidfd = self._guest
            await pidfd.exited(timeout=1)
            pidfd.kill()
            await pidfd.exited()
            pidfd.close()
            process.poll()
            await in_thread(self._kill_orphans)

    def _kill_orphans(self) -> None:
        """Kill the commands that a killed guest has left running."""
        from ..guest import processes

        deadline = time.monotonic() + 5
        marks = range(self._first_mark, self._first_mark + processes.MARKS_PER_BOX)
        while processes.kill(marks) and time.monotonic() < deadline:
            time.sleep(0.002)

    def _boot_failure(self, errors: str) -> SandlotError:
        return Unavailable(f"The subprocess provider could not start {python_runtime.EXECUTABLE}: {errors}")
