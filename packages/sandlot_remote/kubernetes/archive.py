"""Copying a pod's writable folders to a file on this machine, and back.

The pod's own `tar` packs and unpacks them, so an image needs no Python. The host only compresses the stream.

`tar` runs as the box's user, who can't read a file of mode 000, unpack into a read-only folder, or give a
read-only file its extended attributes. So such entries get the missing permissions for the copy. They are
listed in `MODES`, which is in the archive too, and lose those permissions again afterwards, in both pods.
"""

import asyncio
import contextlib
import secrets
import shutil
import zlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import IO

from sandlot import Conflict, ProviderError, SandlotError, TooLarge, printable
from sandlot.providers import Exit, Output, retry

from .api import Api
from .exec import CONTAINER, Exec

MODES = "dev/shm/.sandlot-modes"
"""A folder with the files r, w and x. Each lists the paths whose owner lacks that permission."""
TOOLS = ("chmod", "find", "gzip", "sha256sum", "sort", "tar", "xargs")
GZIP = 16 + zlib.MAX_WBITS
# An image's PATH may start with a folder that the box can write to.
SET_PATH = "PATH=/usr/bin:/bin:$PATH"
_CHUNK = 1 << 18
_MAX_SILENCE = 300.0
_MAX_TIME = 3600.0
_CLEAN_UP_TIME = 30.0
_MIN_FREE = 256 << 20
_MAX_ERRORS = 1000

_PRELUDE = f"""
{SET_PATH}
export LC_ALL=C
unset TAR_OPTIONS GZIP
cd / || exit
modes={MODES}
close_again() {{
  [ -d $modes ] || return 0
  xargs -0r chmod u-w <$modes/w && xargs -0r chmod u-r <$modes/r && sort -rz $modes/x | xargs -0r chmod u-x
  set -- $?
  rm -rf $modes
  return $1
}}
"""
# The script outlives its output, since a runtime may drop the last output of a process that has ended.
_PACK = f"""{_PRELUDE}
end=$1
shift
close_again 2>/dev/null
mkdir $modes && : >$modes/r && : >$modes/w && : >$modes/x || exit
trap close_again EXIT
find "$@" -mindepth 1 -type d ! -perm -500 -exec sh -c '
  [ -r "$1" ] || printf "%s\\0" "$1" >>$0/r || exit
  [ -x "$1" ] || printf "%s\\0" "$1" >>$0/x || exit
  chmod u+rx "$1"' $modes {{}} ';' &&
  find "$@" -mindepth 1 -type f ! -perm -400 -print0 >>$modes/r && xargs -0r chmod u+r <$modes/r &&
  find "$@" -mindepth 1 '(' -type d -o -type f ')' ! -perm -200 -print0 >$modes/w &&
  xargs -0r chmod u+w <$modes/w || exit
exec 3<&0
case $(tar --version 2>/dev/null) in
  # The folders themselves are root's, and GNU tar would fail to set their times.
  *GNU*) find "$@" -mindepth 1 -maxdepth 1 -print0 |
    tar -cf - --format=posix --pax-option=delete=atime,delete=ctime --sparse \\
      --xattrs --xattrs-include='user.*' $modes --null -T - & ;;
  *) tar -cf - $modes "$@" & ;;
esac
tar=$!
# The input ends when the host has the whole archive, gives up, or dies.
{{ read -r _ <&3; [ ! -d $modes ] || kill $tar; }} >/dev/null 2>&1 &
host=$!
if wait $tar && close_again; then
  trap - EXIT
  printf %s "$end"
  wait $host
else
  kill $host
  exit 1
fi
"""
_UNPACK = f"""{_PRELUDE}
# All but PID 1, including what an earlier keeper left running.
kill -9 -1 2>/dev/null
clear() {{ find "$@" /dev/shm -mindepth 1 -maxdepth 1 -exec rm -rf {{}} +; }}
if ! clear "$@" 2>/dev/null; then
  find "$@" /dev/shm -mindepth 1 -type d ! -perm -500 -exec chmod u+rwx {{}} ';'
  find "$@" /dev/shm -mindepth 1 -type d ! -perm -200 -exec chmod u+w {{}} +
  clear "$@" || exit
fi
# BusyBox's tar applies it in spite of -p.
umask 0
case $(tar --version 2>/dev/null) in *GNU*) set -- --xattrs ;; *) set -- ;; esac
tar -xzpf - "$@" && close_again
"""


async def pack(api: Api, pod: str, folders: Sequence[str], path: Path, limit: int) -> int:
    """Save `folders` in `path`, as a compressed tar file. Returns its size before compression."""
    end, tail, size, errors = secrets.token_hex(16).encode(), b"", 0, b""
    compressor = zlib.compressobj(1, wbits=GZIP)

    def write(data: bytes) -> None:
        if shutil.disk_usage(path).free < _MIN_FREE:
            raise SandlotError(f"There is no room for the snapshot in {path.parent}. Free some space there.")
        file.write(compressor.compress(data))

    with await asyncio.to_thread(path.open, "wb") as file:
        async with _running(api, pod, _PACK, [end.decode(), *_relative(folders)]) as process:
            try:
                while not tail.endswith(end):
                    async with asyncio.timeout(_MAX_SILENCE):
                        event = await process.read()
                    if isinstance(event, Exit):
                        raise _failure("packed", event, errors)
                    if event.stream == "stderr":
                        errors = (errors + event.data)[-_MAX_ERRORS:]
                        continue
                    tail, size = tail + event.data, size + len(event.data)
                    if size - len(end) > limit:
                        raise TooLarge(
                            f"The box's files come to more than {limit:,} bytes. Delete some, or raise "
                            "options['max_snapshot']."
                        )
                    if len(tail) > _CHUNK:
                        await asyncio.to_thread(write, tail[: -len(end)])
                        tail = tail[-len(end) :]
            except (SandlotError, OSError):
                await _let_finish(process)
                raise
        await asyncio.to_thread(write, tail[: -len(end)])
        file.write(compressor.flush())
    return size - len(end)


async def unpack(api: Api, pod: str, folders: Sequence[str], file: IO[bytes]) -> None:
    """End a pod's processes, and replace what is in `folders` with the archive. It is safe to repeat."""

    async def send(process: Exec, silence: asyncio.Timeout) -> None:
        file.seek(0)
        while data := await asyncio.to_thread(file.read, _CHUNK):
            await process.write(data)
            silence.reschedule(asyncio.get_running_loop().time() + _MAX_SILENCE)
        await process.close_stdin()

    errors = b""
    async with (
        _running(api, pod, _UNPACK, _relative(folders)) as process,
        asyncio.timeout(_MAX_SILENCE) as silence,
    ):
        sending = asyncio.create_task(send(process, silence))
        try:
            while isinstance(event := await process.read(), Output):
                errors = (errors + event.data)[-_MAX_ERRORS:]
        finally:
            sending.cancel()
            await asyncio.wait([sending])
            if not sending.cancelled():
                sending.result()
    if event.status:
        raise _failure("restored", event, errors)


@contextlib.asynccontextmanager
async def _running(api: Api, pod: str, script: str, arguments: Sequence[str]) -> AsyncIterator[Exec]:
    process = Exec(await retry(lambda: api.open_exec(pod, CONTAINER, ["sh", "-c", script, "sh", *arguments])))
    try:
        async with asyncio.timeout(_MAX_TIME):
            yield process
    except TimeoutError:
        raise ProviderError(f"The pod {pod} took too long to copy its files. Look at its node.") from None
    finally:
        await process.close()


async def _let_finish(process: Exec) -> None:
    """Stop a copy, and wait for the script to put the modes back, before the box's processes go on."""
    with contextlib.suppress(SandlotError, TimeoutError):
        async with asyncio.timeout(_CLEAN_UP_TIME):
            await process.close_stdin()
            while isinstance(await process.read(), Output):
                pass


def _relative(folders: Sequence[str]) -> list[str]:
    return [folder.lstrip("/") for folder in folders]


def _failure(done: str, end: Exit, errors: bytes) -> SandlotError:
    why = printable(errors.decode(errors="replace")).strip().rstrip(".") or f"status {end.status}"
    message = f"The box's files could not be {done}: {why}."
    if b"as we read it" in errors or b"before we read it" in errors:
        return Conflict(f"{message} End the process that writes there, which sandlot can't pause.")
    # A full node or a kill is the cluster's doing. Anything else would fail again.
    return (
        ProviderError(message) if b"No space" in errors or (end.status or 0) > 128 else SandlotError(message)
    )
