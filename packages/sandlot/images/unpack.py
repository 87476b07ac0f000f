"""From a source to a root filesystem that is safe to keep on the host. All of this blocks.

skopeo turns every source but a folder into an OCI layout, and umoci unpacks that. They check each
layer's digest, apply whiteouts, and keep every path and symlink of a hostile layer inside the root.
"""

import bz2
import contextlib
import errno
import hashlib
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
from typing import IO, Any

from ..base.architectures import ARCHITECTURES
from ..base.errors import AuthFailed, InvalidArgument, ProviderError, SandlotError, Unavailable
from ..base.printable import printable
from ..state import subordinate_ids
from ..state.files import save_json
from .owners import FILE as OWNERS_FILE
from .owners import Owners, give_away, in_box, noted_by_umoci
from .settings import ImageSettings
from .source import ImageSource, unreadable, walk

# A file's uid, gid and mode in its image.
_Original = tuple[int, int, int]
_SHARED_LOGINS = "/run/containers"
_STALL_TIME = 120.0
_MAX_MANIFEST = 4 << 20
_SPARE_DISK = 256 << 20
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


class ImageUnpacker:
    """Fetches and unpacks one image in the folder `draft`. It gives up soon after `stop` is set."""

    def __init__(self, source: ImageSource, draft: Path, stop: threading.Event) -> None:
        self._source = source
        self._draft = draft
        self._stop = stop

    def fetch(self) -> tuple[str, dict[str, Any]]:
        """Download or convert the image. Returns its digest and its settings."""
        if self._source.kind == "rootfs-folder":
            return f"sha256:{self._source.stamp()}", {}
        skopeo, _ = find_tool("skopeo"), find_tool("umoci")
        source = self._source
        has_policy = not source.path and any(os.path.exists(os.path.expanduser(each)) for each in _POLICIES)
        command = [skopeo, "--override-os=linux", *(() if has_policy else ["--insecure-policy"]), "copy"]
        command += ["--quiet", "--remove-signatures"]
        # Older releases of umoci read only gzip.
        command += ["--dest-compress-format=gzip", "--dest-compress-level=1"]
        command += ["--src-tls-verify=false"] if source.on_loopback else []
        if error_text := self._run(
            [*command, self._address(), "oci:layout:image"], may_stall=not source.path
        ):
            raise self._failure(error_text)
        try:
            index = json.loads((self._draft / "layout/index.json").read_bytes())
            digest = self._blob(index["manifests"][0]["digest"])["config"]["digest"]
            described = self._blob(digest)
            wanted = described.get("os"), described.get("architecture")
            config = dict(described.get("config") or {})
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InvalidArgument(f"image={source.name!r} is not a container image.") from None
        here = ARCHITECTURES.get(platform.machine())
        if source.kind != "rootfs-tar" and (wanted[0] != "linux" or (here and wanted[1] != here)):
            raise InvalidArgument(
                f"image={source.name!r} is for {printable(f'{wanted[0]}/{wanted[1]}')}, and this machine "
                f"runs linux/{here or platform.machine()}."
            )
        return digest, config

    def pin(self, digest: str) -> str | None:
        """Return NAME@DIGEST for the image that `fetch` gave as `digest`, if its registry confirms that."""
        source = self._source
        if source.path or "@" in source.name:
            return None if source.path else source.name

        def inspect(what: str, name: str) -> bytes:
            command = [find_tool("skopeo"), "--override-os=linux", "inspect", what]
            command += ["--tls-verify=false"] if source.on_loopback else []
            with (self._draft / "answer").open("w+b") as answer:
                failed = self._run([*command, f"docker://{name}"], may_stall=True, output=answer)
                answer.seek(0)
                return b"" if failed else answer.read(_MAX_MANIFEST)

        if manifest := inspect("--raw", source.name):
            pinned = f"{source.repository}@sha256:{hashlib.sha256(manifest).hexdigest()}"
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                # The tag may have moved since the pull.
                theirs, ours = json.loads(inspect("--config", pinned)), self._blob(digest)
                same_env = ImageSettings("", theirs["config"]).env == ImageSettings("", ours["config"]).env
                return pinned if same_env and theirs["rootfs"] == ours["rootfs"] else None
        return None

    def unpack(self, folder: Path, owners: Owners) -> None:
        """Write the fetched image's files to `root` in `folder`, and the list of their owners beside it."""
        root, originals = folder / "root", {}
        if self._source.kind == "rootfs-folder":
            originals = self._copy_folder(root)
        else:
            command = [find_tool("umoci"), "raw", "unpack", "--rootless", "--image", "layout:image"]
            # Or it could not note the owner of a file that is read-only.
            if error_text := self._run([*subordinate_ids.overriding_modes(), *command, str(root)]):
                raise InvalidArgument(f"image={self._source.name!r} can't be unpacked: {error_text}")
        try:
            if root.is_symlink():
                raise OSError(errno.ELOOP, "its root is a symlink")
            _sanitize(str(root), root.lstat(), owners.root)
            listed = []
            for name, status in walk(root):
                self._check_cancelled()
                if original := _sanitize(f"{root}/{name}", status, owners.root, originals.get(name)):
                    listed.append([name, *original])
            save_json(folder / OWNERS_FILE, listed, durable=False)
            if owners.others:
                give_away(folder, owners)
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
        link = self._draft / "source"
        link.symlink_to(source.path)
        if source.kind == "rootfs-tar":
            self._decompress(link)
        transport = {"oci-layout": "oci", "rootfs-tar": "tarball"}.get(source.kind, source.kind)
        return f"{transport}:source" + (f":{source.tag}" if source.tag else "")

    def _decompress(self, link: Path) -> None:
        """Replace a bzip2 or xz tar with a plain copy, since skopeo reads only gzip."""
        with link.open("rb") as file:
            magic = file.read(4)
            file.seek(0)
            if magic != b"\xfd7zX" and not re.fullmatch(rb"BZh\d", magic):
                return
            link.unlink()
            with bz2.open(file) if b"BZh" in magic else lzma.open(file) as plain, link.open("wb") as copy:
                try:
                    while chunk := plain.read(1 << 20):
                        self._check_disk_space()
                        copy.write(chunk)
                except (EOFError, lzma.LZMAError):
                    raise InvalidArgument(f"image={self._source.name!r} is not a whole tar file.") from None

    def _copy_folder(self, root: Path) -> dict[str, _Original]:
        """Copy a root filesystem, and return its files' owners and modes. Its own owner stands for root."""
        top = self._source.path
        assert top is not None
        if root.resolve().is_relative_to(top.resolve()):
            raise InvalidArgument(f"image={str(top)!r} has SANDLOT_HOME in it, so it can't be copied there.")
        root.mkdir()
        copies: dict[int, Path] = {}
        originals, own = {}, top.stat()
        for name, status in walk(top):
            self._check_disk_space()
            source, target = top / name, root / name
            uid = 0 if status.st_uid == own.st_uid else in_box(status.st_uid)
            gid = 0 if status.st_gid == own.st_gid else in_box(status.st_gid)
            originals[name] = uid, gid, status.st_mode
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
        return originals

    def _blob(self, digest: str) -> Any:
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            raise ValueError(digest)
        return json.loads((self._draft / "layout/blobs" / digest.replace(":", "/")).read_bytes())

    def _run(self, command: list[str], *, may_stall: bool = False, output: IO[bytes] | None = None) -> str:
        """Run a tool. Returns its last line of output if it failed, and otherwise nothing."""
        env = {**os.environ, "TMPDIR": str(self._draft)}
        if not env.get("XDG_RUNTIME_DIR") and not os.access(_SHARED_LOGINS, os.X_OK):
            # skopeo would look for logins there, and fails if root's Podman has made that folder private.
            env["XDG_RUNTIME_DIR"] = str(self._draft)
        with (self._draft / "errors").open("w+b") as errors:
            process = subprocess.Popen(
                command,
                cwd=self._draft,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output or errors,
                stderr=errors,
            )
            try:
                size, grew_at = 0, time.monotonic()
                while process.poll() is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(0.2)
                    self._check_disk_space()
                    if may_stall and (now := self._downloaded_size()) != size:
                        size, grew_at = now, time.monotonic()
                    if may_stall and time.monotonic() > grew_at + _STALL_TIME:
                        return f"the registry sent nothing for {_STALL_TIME:g} seconds."
            finally:
                process.kill()
                process.wait()
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
            error_text = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        error_text = (
            re.sub(r'^time=.*? msg="(.*)"\s*$', r"\1", error_text).replace('\\"', '"').lstrip(" \u2a2f")
        )
        return printable(error_text or "it was killed.") if process.returncode else ""

    def _downloaded_size(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return sum(status.st_size for _, status in walk(self._draft / "layout"))
        return 0

    def _check_cancelled(self) -> None:
        if self._stop.is_set():
            raise SandlotError("Getting the image was cancelled.")

    def _check_disk_space(self) -> None:
        self._check_cancelled()
        if shutil.disk_usage(self._draft).free < _SPARE_DISK:
            raise SandlotError(
                f"There is no room for the image {self._source.name}. Free some space on the disk of "
                "SANDLOT_HOME. `sandlot gc` deletes the images that nothing uses."
            )

    def _failure(self, error_text: str) -> SandlotError:
        name = self._source.name
        if self._source.path:
            return InvalidArgument(
                f"image={name!r} can't be read: {error_text}\nIf it has several images, name one as PATH:TAG."
            )
        hint = f' For the local path, write "./{name}".' if os.path.exists(name) else ""
        if _DENIED.search(error_text.replace(name, "")):
            return AuthFailed(
                f"The image {name} does not exist, or is private. Check the name, or run `skopeo login`."
                f"{hint}\n{error_text}"
            )
        if _MISSING.search(error_text.replace(name, "")):
            return InvalidArgument(
                f"The image {name} does not exist. Check its name and tag.{hint}\n{error_text}"
            )
        return ProviderError(f"The image {name} could not be pulled.{hint}\n{error_text}", transient=True)


def _sanitize(
    path: str, status: os.stat_result, owner: int | None, original: _Original | None = None
) -> _Original | None:
    """Delete a special file. Strip any other of setuid bits and xattrs, and let its owner read it.

    Returns what it should have in a box that has real users, if that differs. `original` is what it has in
    the image, where umoci has not noted that.
    """
    wanted = None
    if not stat.S_ISLNK(status.st_mode):
        if stat.S_ISDIR(status.st_mode):
            mode, harmless = status.st_mode & 0o1777 | 0o700, 0o1777
        elif stat.S_ISREG(status.st_mode):
            mode, harmless = status.st_mode & 0o777 | 0o600, 0o777
        else:
            os.unlink(path)
            return None
        if mode != stat.S_IMODE(status.st_mode):
            os.chmod(path, mode)
        uid, gid, own_mode = original or (*noted_by_umoci(path), status.st_mode)
        if (uid, gid, own_mode & harmless) != (0, 0, mode):
            wanted = uid, gid, own_mode & harmless
        # They could hold capabilities, or marks that an overlay obeys.
        if sys.platform == "linux":
            for name in set(os.listxattr(path)) - {"security.selinux"}:
                os.removexattr(path, name)
    if owner is not None:
        os.chown(path, owner, owner, follow_symlinks=False)
    return wanted
