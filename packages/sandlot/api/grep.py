"""The host's side of grep, which takes a second pass over the files that are not UTF-8."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from ..base.loop import in_thread, on_loop
from ..model import decoding, file_replies
from ..model.results import Match

Call = Callable[..., Awaitable[tuple[dict[str, Any], bytes]]]

# Their samples make an answer of 8 MiB at most.
_BATCH = 256
_BOUNDS = ("limit", "seconds", "most")


async def grep_files(call: Call, request: dict[str, Any]) -> tuple[list[Match], object]:
    """Return the matches in the order of their files, and the reason why there may be more.

    The box searches UTF-8 files, and returns only the paths of the others. Those are searched again once the
    host has detected their encodings. `call` takes an operation and a request.
    """
    deadline, limit = time.monotonic() + request["seconds"], request["limit"]
    outcome, payload = await call("grep", **request)
    why, room = outcome.get("incomplete"), request["most"] - len(payload)
    items = file_replies.items(payload)
    pending = [item for item in items if isinstance(item, str)]
    later: dict[str, list[Match]] = {}
    for start in range(0, len(pending), _BATCH):
        files = await _with_encodings(call, request, pending[start : start + _BATCH])
        seconds = deadline - time.monotonic()
        if seconds <= 0:
            why = "time"
            break
        if not files:
            continue
        outcome, payload = await call("grep", **{**request, "files": files, "seconds": seconds, "most": room})
        room -= len(payload)
        for item in file_replies.items(payload):
            match = file_replies.grep_match(item, files)
            later.setdefault(match.path, []).append(match)
        stopped = outcome.get("incomplete")
        if room < 0 or sum(map(len, later.values())) > limit:
            stopped = "limit"
        if stopped in ("limit", "time"):
            why = stopped
            break
        why = why or stopped
    found: list[Match] = []
    for item in items:
        if isinstance(item, str):
            found += later.pop(item, ())
        else:
            found.append(file_replies.grep_match(item, {}, request["encoding"] or "utf-8"))
    return found[:limit], "limit" if len(found) > limit else why


async def _with_encodings(call: Call, request: dict[str, Any], paths: list[str]) -> dict[str, str]:
    """The encoding of each of these files that is text."""
    _, payload = await call("sample", files=paths, **{key: request[key] for key in _BOUNDS})
    samples = [file_replies.sample(item) for item in file_replies.items(payload)]

    def name() -> dict[str, str]:
        # One that has no sample has changed or gone meanwhile, which the search will find out.
        found = (decoding.detect(sample) if sample else "utf-8" for sample in samples)
        return {path: encoding for path, encoding in zip(paths, found, strict=False) if encoding}

    return await on_loop(in_thread(name))
