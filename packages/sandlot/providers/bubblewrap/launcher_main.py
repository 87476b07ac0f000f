"""The launcher: a small process, one for each owner, that forks to start each box.

It is run as a script, and imports nothing of sandlot. A fork of it joins the box's cgroups, mounts
the box's root, and becomes bubblewrap. Doing that here costs about a millisecond, where a chain of
`unshare`, `sh` and `mount` costs several and a fork of the owner is unsafe. It also works the same
with every bubblewrap, of which only the newest can mount an overlay.

When its owner disconnects or dies, it exits, and the kernel kills every box that it started.

It needs privilege to mount. Root has that. For anyone else it runs as root of a user namespace,
which bubblewrap makes, or which it makes itself if it is given OWN_NAMESPACE.
"""

from __future__ import annotations

# The C halves of `signal` and `socket`, and marshal for JSON: the full modules would double this
# process's memory, and slow every fork. Both ends of the socket are trusted, and the same Python.
import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import errno
import marshal
import os
import resource
import select
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    Plan = dict[str, Any]

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_MS_NOSUID_NODEV, _MS_REC, _MS_PRIVATE = 0x6, 0x4000, 0x40000
_READ_ONLY, _NOSUID_NODEV, _IDMAP = 0x1, 0x6, 0x100000
_OPEN_TREE, _MOVE_MOUNT, _PIDFD_OPEN, _MOUNT_SETATTR = 428, 429, 434, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_TREE_CLONE, _FROM_FD, _TO_FD = 0x1, 0x4, 0x40
# Mounts are put together here, in a mount namespace that nothing else sees.
STAGE = "/tmp"
# Where bubblewrap finds its filter and its report, and the guest a socket to send its proxy's listener on.
PASSED_FDS = (3, 4, 5)
# These match `launcher.py`.
IN_NAMESPACE, OWN_NAMESPACE = "--in-namespace", "--own-namespace"
NO_CAPABILITIES = "its children are denied their capabilities"

_libc = ctypes.CDLL(None, use_errno=True)
_namespaces: dict[tuple[int, int], int] = {}


def _checked(what: str, function: Any, *arguments: object) -> int:
    # Variadic functions need their integers as longs.
    result = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)
    return int(result)


def _mount(kind: str, target: str, options: str) -> None:
    arguments = kind.encode(), os.fsencode(target), kind.encode(), _MS_NOSUID_NODEV, options.encode()
    _checked(f"mounting {kind}", _libc.mount, *arguments)


def _set_attributes(tree: int, attributes: int, namespace: int = 0) -> None:
    # Private, or a mount made on this copy would appear on the original too.
    request = struct.pack("=4Q", attributes, 0, _MS_PRIVATE, namespace)
    flags = _AT_EMPTY_PATH | _AT_RECURSIVE
    _checked("mount_setattr", _libc.syscall, _MOUNT_SETATTR, tree, b"", flags, request, len(request))


def _clone_mounts(path: str, *, writable: bool = False, owner: list[int] | None = None) -> int:
    """Return a detached copy of the mounts at `path`. With `owner`, that user's files are the box's own."""
    flags = _TREE_CLONE | os.O_CLOEXEC | _AT_RECURSIVE
    tree = _checked(path, _libc.syscall, _OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags)
    _set_attributes(tree, _NOSUID_NODEV | (0 if writable else _READ_ONLY))
    if owner:
        try:
            _set_attributes(tree, _IDMAP, _namespaces[owner[0], owner[1]])
        except OSError as error:
            # Not every file system can. The box then reads what any user may, if that is anything.
            if not os.stat(path).st_mode & 0o004:
                why = "only its owner may read it, and its file system can't show it under another"
                raise OSError(error.errno, why, path) from None
    return tree


def _attach(tree: int, root: str, target: str, *, repair: bool = False) -> None:
    """Mount at `target`, making it if need be. No symlink is followed: one could lead out of `root`.

    With `repair`, whatever the box left in the way is moved aside, so that any snapshot can boot.
    """
    names = target.strip("/").split("/")
    is_folder = os.path.isdir(f"/proc/self/fd/{tree}")
    parent_fd = os.open(root, os.O_PATH)
    try:
        for index, name in enumerate(names, 1):
            folder = is_folder or index < len(names)
            if repair:
                _move_obstacle(parent_fd, name, folder)
            if not os.access(name, os.F_OK, dir_fd=parent_fd, follow_symlinks=False):
                if folder:
                    os.mkdir(name, dir_fd=parent_fd)
                else:
                    os.mknod(name, dir_fd=parent_fd)
            parent_fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent_fd)
            if os.stat(parent_fd).st_mode & 0o170000 == 0o120000:
                raise OSError(errno.ELOOP, f"/{'/'.join(names[:index])} is a symlink in the box")
        _checked(target, _libc.syscall, _MOVE_MOUNT, tree, b"", parent_fd, b"", _FROM_FD | _TO_FD)
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from None


def _move_obstacle(parent_fd: int, name: str, folder: bool) -> None:
    try:
        mode = os.lstat(name, dir_fd=parent_fd).st_mode
    except FileNotFoundError:
        return
    if folder and mode & 0o170000 != 0o040000:
        os.rename(name, f"{name}.moved", src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
    elif folder and not mode & 0o100:
        os.chmod(name, mode | 0o100, dir_fd=parent_fd)


def _enter_new_user_namespace() -> None:
    """Enter a user namespace in which this process's user and group are root's."""
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    _checked("making a user namespace", _libc.unshare, _NEW_USER)
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())


def _limit_processes(limit: int) -> None:
    """Set RLIMIT_NPROC. The guest does too, but it may have loaded a snapshot's /etc/ld.so.preload.

    The limit is counted in the namespace that holds it, so the box first gets one of its own.
    """
    _enter_new_user_namespace()
    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    # One more for bubblewrap's own process.
    limit = limit + 1 if hard == resource.RLIM_INFINITY else min(limit + 1, hard)
    resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))


def _overlay(stored: list[str], base: list[str], name: str, target: str, *, kept: bool) -> None:
    lower = ":".join([*(f"{layer}/{name}" for layer in stored), *base])
    for folder in (f"layer/{name}", f"layer/{name}-work"):
        os.makedirs(folder, exist_ok=True)
    # `volatile` skips syncs. Without it, closing a box waits for all the dirty data on the disk.
    layers = f"lowerdir={lower},upperdir=layer/{name},workdir=layer/{name}-work"
    _mount("overlay", target, f"{layers},userxattr{'' if kept else ',volatile'}")


def _mount_disk(plan: Plan) -> None:
    if plan["tmpfs"]:
        _mount("tmpfs", plan["layer"], plan["tmpfs"])
    elif plan["mount_image"]:
        command = plan["mount_image"]
        if os.waitpid(os.posix_spawn(command[0], command, {}), 0)[1]:
            raise OSError(errno.EIO, "mount failed", "the box's disk")


def _exec_box(plan: Plan, link: int, passed: tuple[int, ...]) -> NoReturn:
    """In a fork: join the cgroups, mount the box's root, and become bubblewrap."""
    os.setsid()
    os.umask(0o022)
    for join_file in plan["cgroups"]:
        os.write(os.open(join_file, os.O_WRONLY), b"0")
    bwrap = os.open(plan["argv"][0], os.O_PATH)

    _checked("unshare", _libc.unshare, _NEW_MOUNTS)
    _checked("making mounts private", _libc.mount, None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    _mount_disk(plan)
    # Everything is cloned first: the stage hides a host folder, and privilege is about to go.
    staged = {"layer": _clone_mounts(plan["layer"], writable=True), "base": _clone_mounts(plan["base"])}
    stored = {str(index): _clone_mounts(path) for index, path in enumerate(plan["lowers"])}
    if plan["image"]:
        staged["image"] = _clone_mounts(plan["image"])
    usr = None if plan["image"] or plan["overlay_usr"] else _clone_mounts("/usr")
    shares = [(share, _clone_mounts(share["source"], owner=share["owner"])) for share in plan["shares"]]
    if plan["uid"] is not None:
        os.setgroups([])
        _checked("entering a user namespace", _libc.setns, _namespaces[0, 0], _NEW_USER)
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
        # A change of uid clears this, and /proc/self would then belong to someone else.
        _checked("prctl", _libc.prctl, 4, 1, 0, 0, 0)
        _checked("unshare", _libc.unshare, _NEW_MOUNTS)

    _mount("tmpfs", STAGE, "mode=755,size=64k")
    os.chdir(STAGE)
    for name, tree in (staged | stored).items():
        _attach(tree, ".", name)
    os.mkdir("root")
    _overlay(list(stored), plan["bottom"], "root", "root", kept=plan["keep"])
    if plan["overlay_usr"]:
        _overlay(list(stored), ["base/usr", "/usr"], "usr", "root/usr", kept=plan["keep"])
    elif usr is not None:
        _attach(usr, "root", "usr")
    for share, tree in shares:
        try:
            _attach(tree, "root", share["target"], repair=plan["used"])
        except PermissionError:
            # What the box can't reach need not be hidden.
            if not share["cover"]:
                raise
    if plan["used"] and plan["pids"]:
        _limit_processes(plan["pids"])

    for source, target in ((link, 0), (link, 1), *zip(passed, PASSED_FDS, strict=True)):
        os.dup2(source, target)
    _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
    os.execve(bwrap, plan["argv"], {})


def _make_namespace(inside: tuple[int, int], outside: int) -> int:
    """Make a user namespace in which the uid and gid `inside` are the host's `outside`."""
    ours, theirs = _socket.socketpair()
    pid = os.fork()
    if not pid:
        ours.close()
        theirs.send(b"%d" % (ctypes.get_errno() if _libc.unshare(_NEW_USER) else 0))
        theirs.recv(1)
        os._exit(0)
    theirs.close()
    try:
        if code := int(ours.recv(16) or errno.ESRCH):
            raise OSError(code, os.strerror(code), "making a user namespace")
        for name, number in zip(("uid_map", "gid_map"), inside, strict=True):
            with open(f"/proc/{pid}/{name}", "w") as file:
                file.write(f"{number} {outside} 1")
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        ours.close()
        os.waitpid(pid, 0)


def _launch(plan: Plan, link: int, errors: int, *passed: int) -> int:
    if plan.get("uid") is not None:
        for uid, gid in [(0, 0), *(share["owner"] for share in plan["shares"] if share["owner"])]:
            if (uid, gid) not in _namespaces:
                _namespaces[uid, gid] = _make_namespace((uid, gid), plan["uid"])
    pid = os.fork()
    if pid:
        return pid
    try:
        os.dup2(errors, 2)
        if "run" in plan:
            os.setsid()
            os.dup2(errors, 1)
            os.execve(plan["run"][0], plan["run"], {})
        _exec_box(plan, link, passed)
    except BaseException as error:
        os.write(2, _describe(error).encode(errors="replace"))
    finally:
        os._exit(1)


def _describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return repr(error)


def _kill_and_reap(pid: int) -> None:
    # If bubblewrap is killed as it starts, its child waits for it for ever, still in its group.
    # Until the leader is reaped, that group's number can't have been reused.
    for target in (pid, -pid):
        try:  # noqa: SIM105
            os.kill(target, _signal.SIGKILL)
        except ProcessLookupError:
            pass
    os.waitpid(pid, 0)


def _serve(children: dict[int, int]) -> None:
    owner = _socket.socket(fileno=0)
    # Kept occupied, so that nothing which must survive the dup2 calls is ever given these numbers.
    for fd in PASSED_FDS:
        os.dup2(1, fd)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    poller = select.poll()
    poller.register(owner, select.POLLIN)
    owner.send(marshal.dumps({"pid": os.getpid()}))
    while True:
        for ready, _ in poller.poll():
            if ready in children:
                _kill_and_reap(children.pop(ready))
                poller.unregister(ready)
                os.close(ready)
                continue
            message, rights, _, _ = owner.recvmsg(1 << 18, _socket.CMSG_SPACE(32), _socket.MSG_CMSG_CLOEXEC)
            if not message:
                return
            fds = [fd for _, _, data in rights for (fd,) in struct.iter_unpack("i", data)]
            try:
                pid = _launch(marshal.loads(message), *fds)
                # Not every Python has `os.pidfd_open`.
                pidfd = _checked("pidfd_open", _libc.syscall, _PIDFD_OPEN, pid, 0)
            except (OSError, TypeError) as error:
                owner.send(marshal.dumps({"error": _describe(error)}))
            else:
                children[pidfd] = pid
                poller.register(pidfd, select.POLLIN)
                owner.sendmsg(
                    [marshal.dumps({"pid": pid})],
                    [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", pidfd))],
                )
            finally:
                for fd in fds:
                    os.close(fd)


def _require_capabilities(how: str) -> None:
    """Exit unless this process may mount. AppArmor denies capabilities that the kernel says it has."""
    try:
        if how == OWN_NAMESPACE:
            _enter_new_user_namespace()
        _checked("unshare", _libc.unshare, _NEW_MOUNTS)
    except OSError as error:
        denied = how == IN_NAMESPACE and isinstance(error, PermissionError)
        sys.exit(NO_CAPABILITIES if denied else _describe(error))


def main() -> None:
    if sys.argv[1:]:
        _require_capabilities(sys.argv[1])
    children: dict[int, int] = {}
    try:
        _serve(children)
    except ConnectionError:
        pass
    finally:
        for pid in children.values():
            _kill_and_reap(pid)


if __name__ == "__main__":
    main()
