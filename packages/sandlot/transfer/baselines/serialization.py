"""Baselines as JSON. Each record has what differs from the one before, and the first starts from none."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ...guest.sync_ignore import Rules
from .baseline import Baseline, Version, WriteIntent
from .content_pack import ContentPack

T = TypeVar("T")
_EMPTY = Baseline(b"", {}, None, {})


def encode(before: Mapping[bytes, Baseline], after: Mapping[bytes, Baseline]) -> dict[str, object]:
    """The differences from `before` to `after`. Both are immutable, so identical objects are skipped."""
    return _differences(before, after, lambda root, baseline: _record(before.get(root, _EMPTY), baseline))


def decode(baselines: dict[bytes, Baseline], records: dict[str, Any], pack: ContentPack) -> None:
    """Update `baselines` with what `encode` gave. Their content is in `pack`."""

    def entry(_: bytes, row: list[Any]) -> Version:
        mode, size, digest, host, box, offset, *equivalent = row
        stamps = (None if stamp is None else _bytes(stamp) for stamp in (host, box))
        content = (None, 0) if offset is None else (pack, offset)
        return Version._make((mode, size, _bytes(digest), *stamps, *content, _bytes("".join(equivalent))))

    def baseline(root: bytes, record: dict[str, Any]) -> Baseline:
        old = baselines.get(root, _EMPTY)
        return Baseline(
            _bytes(record["local"]),
            _update(dict(old.entries), record["entries"], entry),
            _rules(record["rules"]) if "rules" in record else old.rules,
            _update(dict(old.others), record["others"], entry),
            _update(dict(old.pending), record.get("pending", {}), lambda _, row: WriteIntent(*row)),
            {key: tuple(map(_bytes, paths)) for key, paths in record["applies"].items()}
            if "applies" in record
            else old.applies,
        )

    _update(baselines, records, baseline)


def _record(old: Baseline, new: Baseline) -> dict[str, object]:
    record: dict[str, object] = {
        "local": _text(new.local),
        "entries": _differences(old.entries, new.entries, _row),
        "others": _differences(old.others, new.others, _row),
        "pending": _differences(old.pending, new.pending, lambda _, intent: intent),
    }
    if new.applies != old.applies:
        record["applies"] = {key: list(map(_text, paths)) for key, paths in new.applies.items()}
    if new.rules is not old.rules:
        record["rules"] = new.rules and [
            [_text(kind), _text(folder), _text(above), list(map(_text, patterns))]
            for kind, folder, above, patterns in new.rules.sources
        ]
    return record


def _row(_: bytes, entry: Version) -> list[object]:
    return [
        entry.mode,
        entry.size,
        *(None if part is None else _text(part) for part in (entry.digest, entry.host, entry.box)),
        None if entry.pack is None else entry.offset,
        _text(entry.equivalent),
    ]


def _rules(sources: list[Any] | None) -> Rules | None:
    if sources is None:
        return None
    return Rules(
        (_bytes(kind), _bytes(folder), _bytes(above), list(map(_bytes, patterns)))
        for kind, folder, above, patterns in sources
    )


def _differences(
    old: Mapping[bytes, T], new: Mapping[bytes, T], convert: Callable[[bytes, T], object]
) -> dict[str, object]:
    """The keys whose values differ, with None for one that was removed."""
    found = {_text(key): convert(key, value) for key, value in new.items() if old.get(key) is not value}
    return found | dict.fromkeys(map(_text, old.keys() - new.keys()))


def _update(
    target: dict[bytes, T], differences: dict[str, Any], convert: Callable[[bytes, Any], T]
) -> dict[bytes, T]:
    for name, value in differences.items():
        key = _bytes(name)
        if value is None:
            del target[key]
        else:
            target[key] = convert(key, value)
    return target


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
