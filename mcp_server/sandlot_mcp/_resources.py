"""Files in a box as MCP resources, and the links to them in tools' results."""

import base64
import contextlib
import mimetypes
import posixpath
import re
import time
from collections.abc import Iterable
from urllib.parse import quote, unquote, urlsplit

from mcp import MCPError, types

from sandlot import FileInfo, SandlotError, internal, printable
from sandlot.tools import Arguments, ToolResult

from ._boxes import BoxManager
from ._jobs import Reply
from ._owner import DEFAULT, ManagedBox, Owner

TEMPLATE = types.ResourceTemplate(
    name="file",
    uri_template="sandlot://{sandbox}/{+path}",
    description="A file in a sandbox, by its absolute path. `sandbox` is a handle, or `default`.",
)
# Its base64 stays under the 10 MiB that the TypeScript SDK allows a message.
_MAX_SIZE = 7 << 20
_MAX_LINKS = 10
_MAX_LISTED = 200
_MAX_ENTRIES = 2000
_MAX_FOLDERS = 8
# Files that a user would open. Source code comes home through `diff`.
_RESULT = (
    r"\.(?:png|jpe?g|gif|webp|svg|pdf|html?|md|txt|csv|tsv|xlsx?|ods|docx|pptx|parquet|ipynb|zip|mp3|wav|mp4)"
)
_IS_RESULT = re.compile(rf"{_RESULT}\Z", re.IGNORECASE)
_NAMED_RESULT = re.compile(rf"(?<![\w./-])[\w./-]{{1,300}}{_RESULT}\b", re.IGNORECASE)
_NOT_SEARCHED = {"node_modules", "venv", "__pycache__", "site-packages"}
# A program that draws or computes takes longer than this. What a quicker one writes is linked next time.
_QUICK = 0.01
# A file system's clock runs in steps.
_CLOCK_STEP = 0.02
# Only the built-in table, so that a type is the same on every machine.
_TYPES = mimetypes.MimeTypes()
_TYPES.add_type("image/webp", ".webp")
_TYPES.add_type("text/markdown", ".md")
_TYPES.add_type("application/vnd.openxmlformats-officedocument.spreadsheetml.sheet", ".xlsx")
_TYPES.add_type("application/vnd.openxmlformats-officedocument.wordprocessingml.document", ".docx")
_TYPES.add_type("application/vnd.openxmlformats-officedocument.presentationml.presentation", ".pptx")


async def link_named_file(managed: ManagedBox, arguments: Arguments, result: ToolResult) -> ToolResult:
    """Add a link to the file that a file tool has written, or could not show as text."""
    path = getattr(arguments, "path", None)
    is_shown = {"content", "entries", "matches"} & result.data.keys()
    if path and not is_shown and (not result.is_error or _IS_RESULT.search(path)):
        return _with_links(managed, result, await _stat_all(managed, [path]))
    return result


async def link_new_files(managed: ManagedBox, code: str, result: ToolResult, took: float) -> ToolResult:
    """Add links to the charts, tables and documents that have been written since the last such result.

    A walk of the whole project would slow every command. So this looks at the paths that `code` or its
    output names, in the working folder, and in the folders there that have changed.
    """
    named = list(dict.fromkeys(_NAMED_RESULT.findall(f"{code[-10_000:]}\n{result.text[-2000:]}")))
    if not named and took < _QUICK:
        return result
    since, managed.scanned = managed.scanned - _CLOCK_STEP, time.time()
    found, folders = await _stat_all(managed, named[-_MAX_LINKS:]), [managed.box.workdir]
    for _ in range(_MAX_FOLDERS):
        for info in await _entries(managed, folders.pop(0)) if folders else ():
            if info.is_file and _IS_RESULT.search(info.name):
                found.append(info)
            elif info.is_dir and info.mtime >= since and info.name not in _NOT_SEARCHED:
                folders.append(info.path)
    new = {each.path: each for each in found if each.mtime >= since and managed.linked.get(each.path) != each}
    return _with_links(managed, result, sorted(new.values(), key=lambda each: each.mtime)[-_MAX_LINKS:])


async def list_files(owner: Owner) -> types.ListResourcesResult:
    """List the files that results have linked to, and those in each box's working folder."""
    resources = []
    for managed in list(owner.boxes.values()):
        with internal("list the files for an MCP client"):
            found = await _stat_all(managed, list(reversed(managed.linked)))
            found += [each for each in await _entries(managed, ".") if each.is_file]
        links = {info.path: _link(managed, info) for info in found}.values()
        resources += [types.Resource(**link.model_dump(exclude={"type"})) for link in links][:_MAX_LISTED]
    return types.ListResourcesResult(resources=resources)


async def read_file(manager: BoxManager, owner: Owner, uri: str) -> types.ReadResourceResult:
    try:
        parts = urlsplit(uri)
        if parts.scheme != "sandlot":
            raise ValueError(f"A URI has the form {TEMPLATE.uri_template}.")
        managed = owner.default if parts.netloc == DEFAULT else owner.find(parts.netloc)
        if managed is None:
            raise ValueError("There is no default sandbox now.")
        path = unquote(parts.path, errors="surrogateescape")
        with manager.using(managed):
            data = await managed.box.files.read(path, length=_MAX_SIZE + 1)
        if len(data) > _MAX_SIZE:
            raise ValueError("It is over 7 MiB. Have the model save it with the pull tool.")
    except (SandlotError, OSError, ValueError) as error:
        why = f"{error.strerror}." if isinstance(error, OSError) and error.strerror else str(error)
        raise MCPError(types.INVALID_PARAMS, printable(f"{uri:.300} can't be read. {why}")) from None
    kind = _media_type(path)
    if not kind or kind.startswith("text/") or kind == "application/json":
        # In any other encoding, it must arrive byte for byte. JSON would make control characters six-fold.
        with contextlib.suppress(UnicodeDecodeError):
            if not re.search(rb"[\0-\x08\x0e-\x1f]", data) and len(data) <= _MAX_SIZE // 2:
                text = types.TextResourceContents(uri=uri, mime_type=kind or "text/plain", text=data.decode())
                return types.ReadResourceResult(contents=[text])
    encoded, kind = base64.b64encode(data).decode(), kind or "application/octet-stream"
    return types.ReadResourceResult(
        contents=[types.BlobResourceContents(uri=uri, mime_type=kind, blob=encoded)]
    )


def _with_links(managed: ManagedBox, result: ToolResult, files: list[FileInfo]) -> ToolResult:
    if not files:
        return result
    for info in files:
        managed.linked.pop(info.path, None)
        managed.linked[info.path] = info
    for path in list(managed.linked)[:-_MAX_LISTED]:
        del managed.linked[path]
    return Reply(**vars(result), links=tuple(_link(managed, info) for info in files))


def _link(managed: ManagedBox, info: FileInfo) -> types.ResourceLink:
    return types.ResourceLink(
        uri=f"sandlot://{managed.box.id}{quote(info.path, errors='surrogateescape')}",
        name=printable(info.path.removeprefix(managed.box.workdir + "/")).replace("\n", "\\n"),
        mime_type=_media_type(info.path),
        size=info.size,
        annotations=types.Annotations(audience=["user"]),
    )


def _media_type(path: str) -> str | None:
    kind = _TYPES.types_map[True].get(posixpath.splitext(path)[1].lower())
    # A client that rendered these would run the box's scripts, or load its URLs.
    return "text/plain" if kind and re.search(r"html|[/+]xml|javascript|markdown|rfc822", kind) else kind


async def _stat_all(managed: ManagedBox, paths: Iterable[str]) -> list[FileInfo]:
    found = []
    for path in paths:
        with contextlib.suppress(SandlotError, OSError):
            found.append(await managed.box.files.stat(path))
    return [info for info in found if info.is_file]


async def _entries(managed: ManagedBox, folder: str) -> list[FileInfo]:
    with contextlib.suppress(SandlotError, OSError):
        return await managed.box.files.glob("*", folder, limit=_MAX_ENTRIES)
    return []
