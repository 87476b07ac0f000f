"""What a VM starts from: BusyBox, the kernel's drivers, `init.sh`, and one box's settings."""

import os
import shlex
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .kernel import LinuxKernel

_APPLETS = "cp env fsfreeze insmod ip ln mkdir mount nsenter reboot rm sh sleep unshare usleep"
_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}
_LINKS = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
_PERIOD = 100_000
_EVERY_BOX = """
none /box/proc proc nosuid,nodev,noexec
{devices}
none /box/dev/pts devpts newinstance,ptmxmode=0666,mode=0620
none /box/dev/shm tmpfs nosuid,nodev,mode=1777,size={shared_memory}
"""
_PRIVILEGED = """
none /box/sys sysfs defaults
/sys/fs/cgroup /box/sys/fs/cgroup none bind
"""
# Root in the box owns these files of the kernel too. So `init.sh` makes them read-only, or they are hidden.
_ORDINARY = """
/sys /box/sys none bind
/sys/fs/cgroup/box /box/sys/fs/cgroup none bind
/box/proc/sys /box/proc/sys none bind
/dev/null /box/proc/sysrq-trigger none bind
"""

_CpioEntry = tuple[str, int, bytes, tuple[int, int]]


@dataclass(frozen=True, kw_only=True)
class InitSettings:
    """What `init.sh` is told about one box."""

    argv: Sequence[str] = ()
    """With none, the VM only shows that it boots."""
    env: Mapping[str, str] = field(default_factory=dict)
    layers: Sequence[str] = ()
    """The names of the disks between the image and the box's own, from the top down."""
    memory: int = 0
    pids: int | None = None
    cpus: float | None = None
    privileged: bool = False


def build(kernel: LinuxKernel, busybox: Path, settings: InitSettings) -> bytes:
    """Return the initrd, a cpio archive in the "newc" format. This blocks."""
    parts = []
    entries = [*_entries(kernel, busybox, settings), _file("TRAILER!!!", b"")]
    for number, (name, mode, content, device) in enumerate(entries, 1):
        fields = number, mode, 0, 0, 1, 0, len(content), 0, 0, *device, len(name) + 1, 0
        head = b"070701" + b"".join(b"%08x" % value for value in fields) + name.encode() + b"\0"
        parts += [head, bytes(-len(head) % 4), content, bytes(-len(content) % 4)]
    return b"".join(parts)


def _entries(kernel: LinuxKernel, busybox: Path, settings: InitSettings) -> Iterator[_CpioEntry]:
    disks = [f"disks/{name}" for name in ("", "own", "image", *settings.layers)]
    own = ["box", "devices", "devices/pts", "devices/shm", *disks]
    for name in ("bin", "dev", "etc", "proc", "sys", "modules", *own):
        yield name.rstrip("/"), stat.S_IFDIR | 0o755, b"", (0, 0)
    yield "dev/console", stat.S_IFCHR | 0o600, b"", (5, 1)
    for name, device in _DEVICES.items():
        yield f"devices/{name}", stat.S_IFCHR | 0o666, b"", device
    links = {f"devices/{name}": target for name, target in _LINKS.items()}
    for name, target in (links | {f"bin/{name}": "busybox" for name in _APPLETS.split()}).items():
        yield name, stat.S_IFLNK | 0o777, target.encode(), (0, 0)
    for index, module in enumerate(kernel.driver_files.values()):
        yield _file(f"modules/{index:02}.ko", module)
    yield _file("bin/busybox", busybox.read_bytes())
    yield _file("init", Path(__file__).with_name("init.sh").read_bytes())
    yield _file("settings", os.fsencode(_script(settings)))
    yield _file("etc/fstab", _mounts(settings).encode())


def _file(name: str, content: bytes) -> _CpioEntry:
    return name, stat.S_IFREG | 0o755, content, (0, 0)


def _script(settings: InitSettings) -> str:
    values = {
        "layers": " ".join(settings.layers),
        "privileged": "yes" if settings.privileged else "",
        "memory": settings.memory,
        "pids": settings.pids or "max",
        "quota": f"{int(settings.cpus * _PERIOD) if settings.cpus else 'max'} {_PERIOD}",
    }
    command = []
    if settings.argv:
        # BusyBox would take a bare name for its own program of that name.
        program = "/bin/sh" if settings.argv[0] == "sh" else settings.argv[0]
        command = [f"{name}={value}" for name, value in settings.env.items() if not name.startswith("-")]
        command += ["/bin/nsenter", "-F", "-r.", "-w.", *(() if settings.privileged else ["-U/users"])]
        command += ["--", program, *settings.argv[1:]]
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]
    return "\n".join([*lines, f"set -- {shlex.join(command)}\n"])


def _mounts(settings: InitSettings) -> str:
    # Files in /dev/shm count as memory but can't be killed, so they get only part of it.
    return _EVERY_BOX.format(
        devices="none /box/dev devtmpfs defaults" if settings.privileged else "/devices /box/dev none bind",
        shared_memory=settings.memory // 4,
    ) + (_PRIVILEGED if settings.privileged else _ORDINARY)
