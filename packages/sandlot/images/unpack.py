"""From a source to a root filesystem that is safe to keep on the host. All of this blocks.

skopeo turns every source but a folder into an OCI layout, and umoci unpacks that. They check each
layer's digest, apply whiteouts, and keep every path and link of a hostile layer inside the root.
"""

import bz2
import contextlib
import errno
import json
import lzma
import os
import platform
import re
import shutil
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from ..base.errors import AuthFailed, InvalidArgument, ProviderError, SandlotError, Unavailable
from ..base.printable import printable
from .source import Source, unreadable, walk

_STALL_TIME = 120.0
_SPARE_DISK = 256 << 20
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_POLICIES = ("~/.config/containers/policy.json", "/etc/containers/policy.json")
_MISSING = re.compile(r"manifest unknown|name unknown|not found|\b404\b", re.IGNORECASE)
_DENIED = re.compile(r"unauthorized|denied|authentication required|\b40[13]\b", re.IGNORECASE)


def find_tool(name: str) -> str:
    if not (found := shutil.which(name)):
        raise Unavailable(
            f"{name} is not installed, and an image needs it where there is no container engine. Install "
            "skopeo and umoci, as with `sudo apt-get install skopeo umoci`."
        )
    return os.path.abspath(found)


class Unpacking:
    """Works in the folder `draft`, and gives up soon after `stop` is set."""

    def __init__(self, source: Source, draft: Path, stop: threading.Event) -> None:
        self._source = source
        self._draft = draft
        self._stop = stop

    def fetch(self) -> tuple[str, dict[str, Any]]:
        """The image's digest, and its settings."""
        if self._source.kind == "rootfs-folder":
            return f"sha256:{self._source.stamp()}", {}
        skopeo, _ = find_tool("skopeo"), find_tool("umoci")
        source = self._source
        has_policy = not source.path and any(os.path.exists(os.path.expanduser(each)) for each in _POLICIES)
        command = [skopeo, "--override-os=linux", *(() if has_policy else ["--insecure-policy"]), "copy"]
        # Older releases of umoci read only gzip.
        command += [
            "--quiet",
            "--remove-signatures",
            "--dest-compress-format=gzip",
            "--dest-compress-level=1",
        ]
        command += ["--src-tls-verify=false"] if source.on_loopback else []
        if said := self._run([*command, self._address(), "oci:layout:image"], may_stall=not source.path):
            raise self._failure(said)
        try:
            index = json.loads((self._draft / "layout/index.json").read_bytes())
            digest = self._blob(index["manifests"][0]["digest"])["config"]["digest"]
            described = self._blob(digest)
            wanted = described.get("os"), described.get("architecture")
            config = dict(described.get("config") or {})
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InvalidArgument(f"image={source.name!r} is not a container image.") from None
        here = _ARCHITECTURES.get(platform.machine())
        if source.kind != "rootfs-tar" and (wanted[0] != "linux" or (here and wanted[1] != here)):
            raise InvalidArgument(
                f"image={source.name!r} is for {printable(f'{wanted[0]}/{wanted[1]}')}, and this machine "
                f"runs linux/{here or platform.machine()}."
            )
        return digest, config

    def unpack(self, root: Path, owner: int | None) -> None:
        if self._source.kind == "rootfs-folder":
            self._copy_folder(root)
        else:
            command = [find_tool("umoci"), "raw", "unpack", "--rootless", "--image", "layout:image"]
            if said := self._run([*command, str(root)]):
                raise InvalidArgument(f"image={self._source.name!r} can't be unpacked: {said}")
        try:
            if root.is_symlink():
                raise OSError(errno.ELOOP, "its root is a link")
            _tame(str(root), root.lstat(), owner)
            for name, status in walk(root):
                self._check()
                _tame(f"{root}/{name}", status, owner)
        except OSError as error:
            raise InvalidArgument(f"image={self._source.name!r} can't be used: {error.strerror}.") from None
        # Or a crash of the host could leave an image that has its name but not its files.
        self._run(["sync", "-f", str(root)])

    def _address(self) -> str:
        source = self._source
        if source.path is None:
            # skopeo refuses a name with both a tag and a digest.
            return "docker://" + re.sub(r":[\w.-]+@", "@", source.name)
        # It also can't take a path with a colon.
        (link := self._draft / "source").symlink_to(source.path)
        if source.kind == "rootfs-tar":
            self._decompress(link)
        transport = {"oci-layout": "oci", "rootfs-tar": "tarball"}.get(source.kind, source.kind)
        return f"{transport}:source" + (f":{source.tag}" if source.tag else "")

    def _decompress(self, link: Path) -> None:
        """In a root filesystem's tar, skopeo knows only gzip."""
        with link.open("rb") as file:
            magic = file.read(4)
            file.seek(0)
            if magic != b"\xfd7zX" and not re.fullmatch(rb"BZh\d", magic):
                return
            link.unlink()
            with bz2.open(file) if b"BZh" in magic else lzma.open(file) as plain, link.open("wb") as copy:
                try:
                    while chunk := plain.read(1 << 20):
                        self._check_room()
                        copy.write(chunk)
                except (EOFError, lzma.LZMAError):
                    raise InvalidArgument(f"image={self._source.name!r} is not a whole tar file.") from None

    def _copy_folder(self, root: Path) -> None:
        top = self._source.path
        assert top is not None
        if root.resolve().is_relative_to(top.resolve()):
            raise InvalidArgument(f"image={str(top)!r} has SANDLOT_HOME in it, so it can't be copied there.")
        root.mkdir()
        copies: dict[int, Path] = {}
        for name, status in walk(top):
            self._check_room()
            source, target = top / name, root / name
            if stat.S_ISDIR(status.st_mode):
                target.mkdir()
                target.chmod(stat.S_IMODE(status.st_mode) | 0o700)
            elif stat.S_ISLNK(status.st_mode):
                target.symlink_to(os.readlink(source))
            elif status.st_nlink > 1 and status.st_ino in copies:
                os.link(copies[status.st_ino], target)
            elif stat.S_ISREG(status.st_mode):
                try:
                    copies[status.st_ino] = shutil.copyfile(source, target)
                except PermissionError as error:
                    raise unreadable(self._source.name, error) from None
                target.chmod(status.st_mode & 0o777)
                os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _blob(self, digest: str) -> Any:
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            raise ValueError(digest)
        return json.loads((self._draft / "layout/blobs" / digest.replace(":", "/")).read_bytes())

    def _run(self, command: list[str], *, may_stall: bool = False) -> str:
        """What it said, if it failed."""
        env = {**os.environ, "TMPDIR": str(self._draft)}
        with (self._draft / "errors").open("w+b") as errors:
            process = subprocess.Popen(
                command, cwd=self._draft, env=env, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors
            )
            try:
                size, grew = 0, time.monotonic()
                while process.poll() is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(0.2)
                    self._check_room()
                    if may_stall and (now := self._fetched()) != size:
                        size, grew = now, time.monotonic()
                    if may_stall and time.monotonic() > grew + _STALL_TIME:
                        return f"the registry sent nothing for {_STALL_TIME:g} seconds."
            finally:
                process.kill()
                process.wait()
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
            said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        said = re.sub(r'^time=.*? msg="(.*)"\s*$', r"\1", said).replace('\\"', '"').lstrip(" \u2a2f")
        return printable(said or "it was killed.") if process.returncode else ""

    def _fetched(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return sum(status.st_size for _, status in walk(self._draft / "layout"))
        return 0

    def _check(self) -> None:
        if self._stop.is_set():
            raise SandlotError("Getting the image was cancelled.")

    def _check_room(self) -> None:
        self._check()
        if shutil.disk_usage(self._draft).free < _SPARE_DISK:
            raise SandlotError(
                f"There is no room for the image {self._source.name}. Free some space on the disk of "
                "SANDLOT_HOME. `sandlot gc` deletes the images that nothing uses."
            )

    def _failure(self, said: str) -> SandlotError:
        name = self._source.name
        if self._source.path:
            return InvalidArgument(
                f"image={name!r} can't be read: {said}\nIf it has several images, name one as PATH:TAG."
            )
        hint = f' For the local path, write "./{name}".' if os.path.exists(name) else ""
        if _DENIED.search(said.replace(name, "")):
            return AuthFailed(
                f"The image {name} does not exist, or is private. Check the name, or run `skopeo login`."
                f"{hint}\n{said}"
            )
        if _MISSING.search(said.replace(name, "")):
            return InvalidArgument(f"The image {name} does not exist. Check its name and tag.{hint}\n{said}")
        return ProviderError(f"The image {name} could not be pulled.{hint}\n{said}", transient=True)


def _tame(path: str, status: os.stat_result, owner: int | None) -> None:
    """Leave only folders, links and plain files, which grant nothing and which their owner can read."""
    if not stat.S_ISLNK(status.st_mode):
        if stat.S_ISDIR(status.st_mode):
            mode = status.st_mode & 0o1777 | 0o700
        elif stat.S_ISREG(status.st_mode):
            mode = status.st_mode & 0o777 | 0o600
        else:
            os.unlink(path)
            return
        if mode != stat.S_IMODE(status.st_mode):
            os.chmod(path, mode)
        # They could hold capabilities, or marks that an overlay obeys.
        if sys.platform == "linux":
            for name in set(os.listxattr(path)) - {"security.selinux"}:
                os.removexattr(path, name)
    if owner is not None:
        os.chown(path, owner, owner, follow_symlinks=False)
