"""The bottom layer of every box: a small generated root, built once and cached.

root/   the box's `/`: symlinks, empty folders, an /etc without secrets, and a venv
usr/    empty folders that lie over the host's /usr
opt/    /opt/sandlot: the guest, pip, and places to mount Python
empty/  mounted over what a box must not see

A box with an image has only the last two, and the layers in `image_overlays`.
"""

import contextlib
import functools
import glob
import os
import shutil
import stat
from pathlib import Path

from ..local import python_runtime
from . import host_python, image_overlays

WORKDIR = "/workspace"
HOME = "/home/agent"
VENV = "/opt/venv"
HOSTNAME = "sandlot"
SYSTEM_FOLDERS = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")

_FOLDERS = (
    *(WORKDIR, HOME, "/tmp", "/var/tmp", "/var/log", "/var/cache", "/var/lib", "/run/lock"),
    *("/root", "/mnt", "/srv", "/usr", "/etc", "/proc", "/dev", host_python.RUNTIME),
)
# An overlay takes a folder's owner from its top layer. So a box can add to these, and delete from
# them, while the host's files in them stay as readable as they are to any other user. Mapping the
# host's root to the box's would make all of /usr writable, but would also open root's private files.
WRITABLE_IN_USR = (
    *("bin", "sbin", "lib", "lib/node_modules", "libexec", "include", "share", "src", "local", "local/bin"),
    *("local/sbin", "local/lib", "local/lib/node_modules", "local/include", "local/share", "local/src"),
    *("local/share/man", "local/share/doc", "local/libexec"),
)
# What system tools need from /etc. None of it describes users, the network or credentials.
_FROM_ETC = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "ld-musl-*.path", "os-release"),
    *("debian_version", "protocols", "services", "mime.types", "magic", "inputrc", "terminfo", "fonts"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates/extracted", "crypto-policies"),
    *("pki/tls/certs/ca-bundle*", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "pki/ca-trust/extracted"),
    *("java*/*.properties", "java*/*.cfg", "java*/security", "maven/m2.conf", "maven/logging"),
    *("perl/Net", "groff", "texmf", "ImageMagick-*", "R/Renviron", "R/Makeconf", "R/ldpaths"),
)
_GENERATED_ETC = {
    "passwd": f"root:x:0:0:root:{HOME}:/bin/bash\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hostname": f"{HOSTNAME}\n",
    "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "resolv.conf": "",
    "gitconfig": "[user]\nname = sandlot\nemail = sandlot@localhost\n[safe]\ndirectory = *\n",
}


async def get(uid: int | None) -> Path:
    """Return the base's folder, built if need be. `uid` is the box's user, if that is not the caller."""
    return await python_runtime.cached("base", (uid, _stamps()), functools.partial(_build, uid))


def _stamps() -> list[int]:
    """Times that change when the host's packages do, or the code that builds the base."""
    paths: tuple[str, ...] = ("/etc/ld.so.cache", "/etc/alternatives", "/etc/ssl/certs")
    paths += (__file__, host_python.__file__, image_overlays.__file__)
    return [os.stat(path).st_mtime_ns if os.path.exists(path) else 0 for path in paths]


def _build(uid: int | None, base: Path) -> None:
    python = host_python.find()
    _build_root(base / "root", python)
    for name in ("", *WRITABLE_IN_USR):
        host = Path("/usr", name)
        if host.resolve() == host and host.is_dir() and host.stat().st_mode & 0o005 == 0o005:
            with contextlib.suppress(FileNotFoundError):
                (base / "usr" / name).mkdir()
    (base / "empty").mkdir()
    python_runtime.install(base / "opt")
    (base / "opt" / "shared").mkdir()
    image_overlays.build(base, WORKDIR, _GENERATED_ETC)
    for target, source in python.shares.items():
        point = base / "opt" / os.path.relpath(target, host_python.RUNTIME)
        point.parent.mkdir(parents=True, exist_ok=True)
        point.mkdir() if source.is_dir() else point.touch()

    # Whatever the caller's umask. The cache folder above keeps other users out.
    for folder, folders, files in os.walk(base):
        for path in (folder, *(f"{folder}/{name}" for name in folders + files)):
            mode = os.lstat(path).st_mode
            if not stat.S_ISLNK(mode):
                os.chmod(path, 0o755 if mode & 0o100 else 0o644)
            if uid is not None:
                os.chown(path, uid, uid, follow_symlinks=False)
    for name in ("root/tmp", "root/var/tmp", "over/tmp"):
        (base / name).chmod(0o1777)


def _build_root(root: Path, python: host_python.SharedPython) -> None:
    for folder in _FOLDERS:
        (root / folder[1:]).mkdir(parents=True)
    for folder in SYSTEM_FOLDERS:
        if os.path.islink(folder):
            (root / folder[1:]).symlink_to(os.readlink(folder))
    for pattern in _FROM_ETC:
        for source in map(Path, glob.glob(f"/etc/{pattern}")):
            if all(parent.stat().st_mode & 0o001 for parent in source.parents):
                _copy_public(source, root / source.relative_to("/"))
    for name, content in _GENERATED_ETC.items():
        (root / "etc" / name).write_text(content)
    (root / "etc/mtab").symlink_to("../proc/self/mounts")
    (root / "var/run").symlink_to("../run")
    python_runtime.make_venv(
        root / VENV[1:], seen_at=VENV, python=python.executable, runtime=host_python.RUNTIME
    )
    for alias in map(Path, python.aliases):
        link = root / alias.relative_to("/")
        through_symlink = link.parent.resolve() != root.resolve() / alias.parent.relative_to("/")
        if not alias.is_relative_to(WORKDIR) and not through_symlink and not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(host_python.PREFIX)


def _copy_public(source: Path, target: Path) -> None:
    """Copy what any user may read, and no more."""
    mode = source.lstat().st_mode
    if not mode & 0o004:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISLNK(mode):
        target.symlink_to(os.readlink(source))
    elif stat.S_ISREG(mode):
        shutil.copy(source, target)
    elif stat.S_ISDIR(mode) and mode & 0o001:
        target.mkdir(exist_ok=True)
        for child in source.iterdir():
            _copy_public(child, target / child.name)
