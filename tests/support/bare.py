"""A `StreamProvider` whose boxes have no Python: a root folder in namespaces, with sh as PID 1."""

import asyncio
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from sandlot import Info, Limit, NotFound, Unsupported, state_folder
from sandlot.providers import GUEST_CAPABILITIES, Exit, Output, Running, StreamBox, StreamProvider, discovery

_GNU = """base64 cat chmod cmp dd env find grep head id ln ls mkdir mkfifo mv printf readlink rm seq
setsid sleep stat tee touch tr true wc yes"""


def busybox(root):
    program = shutil.which("busybox")
    applets = subprocess.run([program, "--list"], capture_output=True, text=True, check=True).stdout.split()
    for name in applets:
        (root / "bin" / name).symlink_to("/opt/busybox")
    return ["--ro-bind", program, "/opt/busybox"]


def debian(root):
    """dash and GNU's tools, from the host."""
    for name, program in {"sh": "dash", **{name: name for name in _GNU.split()}}.items():
        (root / "bin" / name).symlink_to("/opt/usr/bin/" + program)
    libraries = [part for name in ("/lib", "/lib64") for part in ("--ro-bind-try", name, name)]
    return ["--ro-bind", "/usr/bin", "/opt/usr/bin", *libraries]


class Process(Running):
    def __init__(self, popen):
        self.popen, self.events = popen, asyncio.Queue()
        self.open = {popen.stdout: "stdout", popen.stderr: "stderr"}
        os.set_blocking(popen.stdin.fileno(), False)
        for pipe in self.open:
            asyncio.get_running_loop().add_reader(pipe, self.take, pipe)

    def take(self, pipe):
        if data := os.read(pipe.fileno(), 65536):
            self.events.put_nowait(Output(self.open[pipe], data))
            return
        asyncio.get_running_loop().remove_reader(pipe)
        del self.open[pipe]
        if not self.open:
            self.events.put_nowait(Exit(status=-9))

    async def read(self):
        return await self.events.get()

    async def write(self, data):
        # As some services do, it carries only text.
        assert data.isascii()
        while data:
            try:
                data = data[os.write(self.popen.stdin.fileno(), data) :]
            except BlockingIOError:
                await asyncio.sleep(0.001)

    async def kill(self):
        await self.close()

    async def close(self):
        while self.open:
            asyncio.get_running_loop().remove_reader(self.open.popitem()[0])
        with self.popen:
            # At the end of its input the shell exits, and with it goes every process in the box.
            self.popen.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(2)
            self.popen.kill()


class BareBox(StreamBox):
    process = None

    async def execute(self, argv):
        own = ["--bind", self.root, "/", "--proc", "/proc", "--dev", "/dev", *self.mounts]
        walls = ["--unshare-all", "--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [shutil.which("bwrap"), *walls, *own, *argv]
        self.process = Process(subprocess.Popen(command, env={"PATH": "/bin"}, **pipes))  # noqa: ASYNC220
        return self.process

    async def why_gone(self):
        return None if self.root.exists() else "it was deleted"

    async def free(self):
        await self.disconnect()
        await BareProvider().remove(self.id)

    async def disconnect(self):
        if self.process:
            await self.process.close()

    async def capture(self):
        copy = state_folder("bare") / os.urandom(6).hex()
        async with self.paused():
            shutil.copytree(self.root, copy, symlinks=True)
        return {"path": str(copy)}

    async def restore(self, state):
        async with self.restart():
            shutil.rmtree(self.root)
            shutil.copytree(state["path"], self.root, symlinks=True)


class BareProvider(StreamProvider):
    name = "bare"
    isolation = "namespace"
    capabilities = GUEST_CAPABILITIES | {"egress", "images", "snapshots", "keep"}

    async def provision(self, box_id, spec):
        if spec.mounts or (spec.limits and not spec.approximate_limits):
            raise Unsupported(f"It has no mounts, and can't enforce {', '.join(spec.limits)}.")
        (state_folder("bare") / box_id).mkdir()
        return await self.connect(box_id, spec)

    async def connect(self, box_id, spec):
        if not (root := state_folder("bare") / box_id).exists():
            raise NotFound(f"There is no box {box_id}.")
        limits = dict.fromkeys(("cpus", "memory", "disk", "pids"), Limit())
        for name, value in spec.limits.items():
            limits[name] = Limit(value=value, enforcement="approximate", how="by the guest")
        info = Info(
            provider=self.name,
            isolation=self.isolation,
            network="none",
            capabilities=self.capabilities,
            limits=limits,
            waived={},
            native_id=box_id,
        )
        if spec.snapshot:
            shutil.copytree(spec.snapshot["path"], root, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(root / "bin", ignore_errors=True)
        (root / "bin").mkdir()
        (root / "tmp").mkdir(exist_ok=True)
        box = BareBox(box_id, info, spec)
        box.root, box.mounts = root, {"busybox": busybox, "debian": debian}[spec.image](root)
        return box

    async def remove(self, box_id):
        if (root := Path(state_folder("bare"), box_id)).exists():
            subprocess.run(["chmod", "-R", "u+rwX", root], check=True)  # noqa: ASYNC221
            shutil.rmtree(root)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    """For a test module to import."""
    monkeypatch.setitem(discovery._providers, "bare", BareProvider())
