"""Exporting a snapshot to a file, and loading one from such a file."""

import contextlib
import functools
import logging
import os
import stat
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any

from ..base.errors import Conflict, InvalidArgument, SandlotError, TooLarge, Unsupported
from ..base.loop import in_thread, uncancelled
from ..images import local_settings, snapshot_archive
from ..images.settings import ImageSettings
from ..images.snapshot_archive import Extras, Reader
from ..images.snapshot_content import SnapshotContent
from ..model import users
from ..model.spec import Spec
from ..providers import discovery
from ..providers.base import Provider
from ..state import snapshot_records
from ..state.owned_folder import scratch_folder
from ..state.snapshot_records import Record
from ..transfer.baselines import portable
from ..transfer.baselines import snapshots as stored_baselines
from ..transfer.baselines.baseline import BaselineMap

_TAG = "localhost/sandlot-export"
_LISTED = 10
_log = logging.getLogger("sandlot")


async def export(record: Record, path: Path, *, overwrite: bool) -> None:
    """Write a snapshot to `path`, which appears whole or not at all."""
    provider, state = discovery.load(record["provider"]), record["state"]
    with _explained("The snapshot can't be exported"), _Draft(path, overwrite) as draft:
        baselines = await in_thread(lambda: stored_baselines.load(record["id"]).baselines)
        async with _content(float("inf")) as content:
            await provider.export_snapshot(state, content)
            if built := state.get("built"):
                env = [f"{name}={value}" for name, value in (content.env | built["env"]).items()]
                content.config |= {"Env": env, "User": built["user"], "WorkingDir": built["workdir"]}
                started = built.get("config") or {}
                content.config |= {key: started.get(key) for key in ("Entrypoint", "Cmd") if started}

            def write() -> None:
                edited = local_settings.leave_out(content)
                content.tidy()
                _warn("The box edited or copied %s, so the export may name your package mirrors.", edited)
                stripped = [f"/{name}" for name, entry in content.changes.entries() if entry.stripped]
                _warn(
                    "The export lacks the setuid or setgid bits, or the extended attributes of %s.", stripped
                )
                with (content.folder / "baselines").open("w+b") as packed:
                    portable.write(baselines, packed)
                    extras = Extras(
                        bool(built), bool(built and built.get("keep_owners")), packed if baselines else None
                    )
                    snapshot_archive.write(content, extras, f"{_TAG}:{record['id']}", draft.file)
                draft.file.flush()
                os.fsync(draft.file.fileno())

            await content.run(write)
        draft.publish()


async def load(
    path: Path, name: str | None, providers: list[Provider], options: Mapping[str, object], max_size: float
) -> Record:
    """Store the snapshot in the untrusted file `path`, with the first of `providers` that works here."""
    await in_thread(lambda: snapshot_records.check_name(name))
    with _explained(f"{str(path)!r} can't be loaded"), _open(path) as file:

        async def attempt(provider: Provider) -> Record:
            return await _load(provider, file, name, options, max_size)

        return await discovery.first(providers, Spec(options=options), attempt)


async def _load(
    provider: Provider, file: IO[bytes], name: str | None, options: Mapping[str, object], max_size: float
) -> Record:
    snapshot_id, state = f"snapshot-{os.urandom(6).hex()}", None

    async def undo() -> None:
        await in_thread(lambda: snapshot_records.forget(snapshot_id))
        with contextlib.suppress(SandlotError):
            if state is not None:
                await provider.delete_snapshot(state)
            await provider.collect()

    try:
        async with _content(max_size) as content:
            with (content.folder / "archive").open("w+b") as scratch:
                reader = await content.run(lambda: Reader(file, scratch, content))
                await _require_support(provider, content, options)
                built = _build_settings(content, reader) if reader.built else {}
                content.user = built.get("user")
                baselines = await content.run(lambda: _read_files(reader, content))
            state = await provider.load_snapshot(content, options)
            if built:
                state["built"] = built | {"user": content.user}
            register = functools.partial(snapshot_records.save, snapshot_id, name, provider.name, state)
            return await in_thread(lambda: stored_baselines.store(snapshot_id, baselines, None, register))
    except BaseException:
        await uncancelled(undo())
        raise


def _warn(message: str, paths: list[str]) -> None:
    if paths:
        more = f" and {len(paths) - _LISTED:,} more" if paths[_LISTED:] else ""
        _log.warning(message, ", ".join(f"{path!r:.200}" for path in paths[:_LISTED]) + more)


async def _require_support(
    provider: Provider, content: SnapshotContent, options: Mapping[str, object]
) -> None:
    """Refuse what can be refused before the files are read."""
    if type(provider).load_snapshot is Provider.load_snapshot:
        await provider.load_snapshot(content, options)
    if content.host and provider.name != "bubblewrap":
        raise Unsupported(
            "It is of a default bubblewrap box, which stands on its machine's own programs, and "
            f'{provider.name} does not have those. Load it with provider="bubblewrap". For a snapshot that '
            'other providers can load, make the box from an image, such as image="python:3.12-slim".'
        )


def _read_files(reader: Reader, content: SnapshotContent) -> BaselineMap:
    reader.read_files()
    content.tidy()
    with (content.folder / "baselines").open("w+b") as packed:
        return portable.read(packed) if reader.read_baselines(packed) else MappingProxyType({})


def _build_settings(content: SnapshotContent, reader: Reader) -> dict[str, Any]:
    settings = ImageSettings("", content.config)
    user, workdir = users.check_user(settings.text("User")), users.check_workdir(settings.text("WorkingDir"))
    built = {"file": None, "env": settings.env, "user": user, "workdir": workdir, "config": content.config}
    return built | ({"keep_owners": True} if reader.keep_owners else {})


@contextlib.asynccontextmanager
async def _content(max_size: float) -> AsyncIterator[SnapshotContent]:
    stack = contextlib.ExitStack()
    try:
        folder = await in_thread(lambda: stack.enter_context(scratch_folder("image-work")))
        yield SnapshotContent(folder, stack.enter_context((folder / "spool").open("w+b")), max_size)
    finally:
        await uncancelled(in_thread(stack.close))


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (InvalidArgument, TooLarge, Unsupported) as error:
        error.args = (f"{what}. {error}",)
        raise
    except OSError as error:
        raise SandlotError(f"{what}: {error.strerror or error}.") from None


def _open(path: Path) -> IO[bytes]:
    try:
        # A FIFO would keep `open` waiting.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidArgument("It is not a file.")
        return path.open("rb")
    except OSError as error:
        raise InvalidArgument(f"{error.strerror}.") from None


class _Draft:
    """The file of an export. On Linux it has no name until it is whole, so a kill leaves nothing."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._overwrite = path, overwrite
        self._temporary = path.parent / f".sandlot-export-{os.urandom(6).hex()}"
        if path.is_dir():
            raise InvalidArgument(
                f"{str(path)!r} is a folder. Give the name of a file, such as 'snapshot.tar'."
            )
        self._check_free()
        if path.exists() and not path.is_file():
            raise InvalidArgument(f"{str(path)!r} is not a regular file.")
        try:
            self.file = self._open_unnamed() or self._temporary.open("xb")
        except OSError as error:
            raise InvalidArgument(f"{str(path)!r} can't be written: {error.strerror}.") from None

    def __enter__(self) -> "_Draft":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        self._temporary.unlink(missing_ok=True)

    def publish(self) -> None:
        source = str(self._temporary) if self._temporary.exists() else f"/proc/self/fd/{self.file.fileno()}"
        try:
            # Unlike a rename, this never replaces a file that has appeared meanwhile.
            _link(source, self._path)
        except OSError:
            # Or the disk has no hard links.
            self._check_free()
            if not self._temporary.exists():
                _link(source, self._temporary)
            self.file.close()
            self._temporary.replace(self._path)

    def _check_free(self) -> None:
        if os.path.lexists(self._path) and not self._overwrite:
            raise Conflict(f"{str(self._path)!r} exists. Choose another path, or pass overwrite=True.")

    def _open_unnamed(self) -> IO[bytes] | None:
        with contextlib.suppress(OSError):
            if (flag := getattr(os, "O_TMPFILE", 0)) and os.path.isdir("/proc/self/fd"):
                return open(os.open(self._path.parent, flag | os.O_WRONLY, 0o666), "wb")
        return None


def _link(source: str, target: Path) -> None:
    # Python has the kernel follow a link in /proc only if it is given a descriptor, which this path ignores.
    os.link(source, target, src_dir_fd=0 if source.startswith("/proc/") else None)
