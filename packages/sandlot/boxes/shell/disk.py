"""A box's files, through the options that busybox and GNU's tools have in common."""

import errno
import re
import stat
from collections.abc import Awaitable, Callable

from ...guest.link import RequestRefused
from ..plain.disk import Disk, Entry
from .channel import MAX_REPLY, Reply, decoded, inline, quoted

_STAT = "stat -c '%f %s %h %u %i %Y %Z %y|%z|%n/'"
_TIME = rb"[^|.]{0,40}(?:\.(\d{9}))?[^|]{0,10}\|"
_RECORD = rb"([0-9a-f]{1,4})" + rb" (-?\d{1,20})" * 6 + b" " + _TIME * 2
_NAMED = re.compile(_RECORD + rb"\./([^/\0]{1,255})/\n")
_MAX_LISTING = MAX_REPLY // 2
# As glibc and musl word them.
_ERRORS = {
    b"no such file": errno.ENOENT,
    b"permission denied": errno.EACCES,
    b"not permitted": errno.EPERM,
    b"read-only file": errno.EROFS,
    b"no space left": errno.ENOSPC,
    b"quota exceeded": errno.EDQUOT,
    b"file too large": errno.EFBIG,
    b"not a directory": errno.ENOTDIR,
    b"is a directory": errno.EISDIR,
    b"file exists": errno.EEXIST,
    b"not empty": errno.ENOTEMPTY,
    b"resource busy": errno.EBUSY,
    b"name too long": errno.ENAMETOOLONG,
    b"invalid argument": errno.EINVAL,
    b"temporarily unavailable": errno.EAGAIN,
    b"not found": errno.ENOSYS,
}


class ShellDisk(Disk):
    """A `Disk` whose every call is one shell command."""

    user = 0
    """The uid that the shell runs as."""

    def __init__(self, request: Callable[[str, bytes | None], Awaitable[Reply]]) -> None:
        self._request = request

    async def look(self, path: str) -> Entry | None:
        try:
            output = await self._run(f"{_STAT} {quoted(path)}")
        except FileNotFoundError:
            return None
        if not (record := re.match(_RECORD, output)):
            raise OSError(errno.EIO, "")
        return self._entry(record)

    async def entries(self, folder: str) -> dict[str, Entry]:
        # A file may go while it is being listed, so the status of `find` says nothing.
        output = await self._run(
            f"find {quoted(folder.rstrip('/') + '/.')} -maxdepth 1 -name / && cd {quoted(folder)} && "
            f"find . -mindepth 1 -maxdepth 1 -exec {_STAT} {{}} + 2>/dev/null | head -c {_MAX_LISTING}"
        )
        if len(output) >= _MAX_LISTING:
            raise RequestRefused("too many")
        found, at = {}, 0
        while record := _NAMED.match(output, at):
            found[record[10].decode(errors="surrogateescape")], at = self._entry(record), record.end()
        if at < len(output) or "." in found or ".." in found:
            raise OSError(errno.EIO, "")
        return found

    async def read(self, path: str, offset: int, length: int) -> bytes:
        how = f"bs={length} skip={offset} count=1 iflag=skip_bytes,fullblock status=none"
        return await self._run(f"dd if={quoted(path)} {how}")

    async def write(self, path: str, data: bytes, *, append: bool) -> None:
        # `tee` of busybox does not say why a write failed, and `cat` does. A shell's redirection may not say
        # why an open did.
        opening = f"tee {'-a' * append} {quoted(path)}"
        await self._run(f"{opening} && _s_data | cat >>{quoted(path)}" if data else opening, data or None)

    async def make_folder(self, path: str) -> None:
        await self._run(f"mkdir {quoted(path)}")

    async def rename(self, path: str, target: str) -> None:
        # `mv` would move it into a folder that a symlink at `target` leads to.
        there = quoted(target)
        await self._run(f"{{ [ ! -L {there} ] || rm {there}; }} && mv -f {quoted(path)} {there}")

    async def delete(self, path: str) -> None:
        target = quoted(path)
        unlock = f"[ -d {target} ] && [ ! -L {target} ] && chmod -R u+rwx {target}"
        await self._run(f"rm -rf {target} 2>/dev/null || {{ {unlock}; rm -rf {target}; }}")

    async def link(self, path: str, target: str) -> None:
        await self._run(f"ln -s -- {quoted(target)} {quoted(path)}")

    async def read_link(self, path: str) -> str:
        return (await self._run(f"readlink {quoted(path)}"))[:-1][:4096].decode(errors="surrogateescape")

    async def change(self, path: str, *, permissions: int | None = None, modified: int | None = None) -> None:
        steps = [] if modified is None else [f"touch -c -d @{max(0, modified // 10**9)} {quoted(path)}"]
        steps += [] if permissions is None else [f"chmod {permissions:o} {quoted(path)}"]
        await self._run(" && ".join(steps))

    def _entry(self, record: re.Match[bytes]) -> Entry:
        mode = int(record[1], 16)
        size, links, owner, inode, modified, changed = map(int, record.groups()[1:7])
        return Entry(
            mode=mode,
            size=max(0, size),
            modified=modified * 10**9 + int(record[8] or 0),
            changed=changed * 10**9 + int(record[9] or 0),
            inode=abs(inode),
            in_place=links > 1 or owner != self.user or not mode & stat.S_IWUSR,
        )

    async def _run(self, code: str, data: bytes | None = None) -> bytes:
        if (word := inline(code)) is None:
            raw = code.encode(errors="surrogateescape")
            escapes = (chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\{byte:03o}" for byte in raw)
            word = f"\"$(printf '{''.join(escapes)}')\""
        reply = await self._request(f"_s_reply {word}", data)
        try:
            output, _, status = decoded(b"".join(reply.get(b"data", ()))).rpartition(b"\n")
        except ValueError:
            raise OSError(errno.EIO, "") from None
        if status == b"0":
            return output
        if not status:
            # The shell could not fork, or has lost its tools.
            raise OSError(errno.EAGAIN, "")
        why = output[-200:].lower().rpartition(b": ")[2]
        raise OSError(next((code for words, code in _ERRORS.items() if words in why), errno.EIO), "")
