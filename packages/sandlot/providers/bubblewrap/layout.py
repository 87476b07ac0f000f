"""What a box sees of the host, and the bubblewrap command that confines it."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...base.errors import InvalidArgument
from ...base.sizes import GIB
from ...state.home import state_home
from . import base_layer, host_python, shared, usr_mirror
from .launch import CAPABILITIES, GUEST_CAPABILITY, INFO_FD, SECCOMP_FD, STAGE

_RESERVED = ("/proc", "/dev", "/sys", host_python.RUNTIME)
_TOOLS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include")
_PROJECT_MARKS = (".git", "pyproject.toml", "package.json")
_MAX_MOUNTS = 100


def check_mounts(mounts: Mapping[str, Path]) -> None:
    if len(mounts) > _MAX_MOUNTS:
        raise InvalidArgument(f"mounts has {len(mounts)} entries, and may have {_MAX_MOUNTS}.")
    for target in map(Path, mounts):
        for kept in map(Path, _RESERVED):
            if target.is_relative_to(kept) or kept.is_relative_to(target):
                raise InvalidArgument(
                    f"mounts: {str(target)!r} clashes with the box's own {kept}. Try a path such as '/data'."
                )


def shares(
    base: Path,
    box_folder: Path,
    mounts: Mapping[str, Path],
    *,
    privileged: bool,
    on_image: bool,
    mirror: Path | None,
) -> list[dict[str, object]]:
    """List the read-only mounts to make, in order."""

    empty = base / "empty"

    def share(target: str, source: Path, *, owned: bool = False) -> dict[str, object]:
        # Root's boxes run as another user, who could not otherwise read what root asked to share.
        status = source.stat() if owned and privileged else None
        owner = status and [status.st_uid, status.st_gid]
        return {"target": target, "source": str(source), "owner": owner, "cover": source is empty}

    python = host_python.find()
    system = [
        Path(path) for path in base_layer.SYSTEM_FOLDERS if not os.path.islink(path) and os.path.isdir(path)
    ]
    private = [] if on_image else _private_folders()
    # A cover is read-only, and `make install` writes to /usr/local/etc.
    private = [path for path in private if not (mirror and usr_mirror.is_emptied(mirror, path))]
    has_packages = not on_image and os.path.isdir(f"{base}/opt/{os.path.basename(base_layer.DPKG_INFO)}")
    return [
        *(share(str(path), path) for path in system if not on_image),
        share(host_python.RUNTIME, base / "opt"),
        *([share(base_layer.DPKG_INFO, Path("/var/lib/dpkg/info"))] if has_packages else []),
        share(shared.BOX_PATH, shared.folder_of(box_folder)),
        *(share(target, source, owned=python.private) for target, source in python.shares.items()),
        *(share(target, empty) for target in (*python.hidden, *private)),
        *(share(target, mounts[target], owned=True) for target in sorted(mounts)),
    ]


def covers(base: Path, hidden: Mapping[str, list[tuple[str, bool]]]) -> list[dict[str, object]]:
    """List the mounts that hide paths below each target. A folder seems empty, and a file can't be opened."""
    return [
        {
            "target": os.path.normpath(f"{target}/{name}"),
            "source": str(base / "empty") if is_folder else os.devnull,
            "owner": None,
            "cover": True,
        }
        for target, found in hidden.items()
        for name, is_folder in found
        # Another mount may lie over it already.
        if not any(
            other != target
            and Path(other).is_relative_to(target)
            and Path(target, name).is_relative_to(other)
            for other in hidden
        )
    ]


def usr_can_be_overlaid() -> bool:
    """Whether the kernel allows an overlay on /usr. Not if something is mounted below it, as under WSL."""
    with open("/proc/self/mountinfo", "rb") as mounts:
        return not any(line.split(b" ")[4].startswith(b"/usr/") for line in mounts)


def shared_memory(memory: float | None) -> int:
    """The size of /dev/shm. Files there count as memory but can't be killed, so they get only part of it."""
    return int((memory or 4 * GIB) // 4)


def command(bwrap: str, binds: list[str]) -> list[str]:
    return [
        # The launcher has made the user and network namespaces.
        *(bwrap, "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
        *("--assert-userns-disabled", "--cap-drop", "ALL"),
        *(word for name in (*CAPABILITIES, GUEST_CAPABILITY[0]) for word in ("--cap-add", name)),
        *("--die-with-parent", "--new-session", "--as-pid-1", "--clearenv"),
        # For the guest alone, which would otherwise look for a locale among the box's files.
        *("--setenv", "LC_ALL", "C"),
        *("--hostname", base_layer.HOSTNAME, "--seccomp", str(SECCOMP_FD), "--info-fd", str(INFO_FD)),
        *("--bind", f"{STAGE}/root", "/", "--chdir", "/"),
        *("--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys", *binds),
        # It would list the names of the user's kernel keys.
        *(("--ro-bind", "/dev/null", "/proc/keys") if os.path.exists("/proc/keys") else ()),
        *("--dev-bind", f"{STAGE}/dev", "/dev", "--", *host_python.find().guest_command),
    ]


def _private_folders() -> list[str]:
    """What belongs to the user but lies in /usr, such as a project in /usr/src/app."""
    # Strings, since `pathlib` would make this a tenth of a box's start.
    system = {f"/usr/{name}".rstrip("/") for name in usr_mirror.INSTALL_FOLDERS}
    tools = tuple(f"{top}/{name}/" for top in ("/usr", "/usr/local") for name in _TOOLS)
    found = {
        path
        for path in map(os.path.realpath, _users_folders())
        if path.startswith("/usr/")
        and (path not in system or path.endswith("/src"))
        and not f"{path}/".startswith(tools)
        and not host_python.find().executable.startswith(f"{path}/")
        and os.path.isdir(path)
    }
    return sorted(path for path in found if not any(path.startswith(f"{other}/") for other in found))


def _users_folders() -> Iterator[str | Path]:
    yield from (f"/usr/{name}" for name in usr_mirror.EMPTIED)
    yield from (os.path.expanduser("~"), state_home(), sys.prefix)
    with contextlib.suppress(FileNotFoundError):
        here = Path.cwd()
        if here.is_relative_to("/usr"):
            yield here
            yield from (
                up for up in here.parents if any(os.path.exists(up / mark) for mark in _PROJECT_MARKS)
            )
