"""The records for the standard library's types: containers, dates and times, and numbers."""

from __future__ import annotations

import collections
import datetime as dt
import decimal
import re
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

from .value_format import Budget, CannotCross, Parts, key_place, require, unsupported

_SETS = (set, frozenset)
_DICTS = (dict, collections.OrderedDict, collections.Counter)
ZONE_NAME = re.compile(r"[A-Za-z][\w+-]{0,39}(/[\w+-]{1,40}){0,3}", re.ASCII)
NONE = type(None)
ZONE = (dt.tzinfo, NONE)
# A set or a dict takes more room than a list of its items.
_TABLE_SIZE, _ENTRY_SIZE = 200, 32


def split(value: Any, budget: Budget) -> tuple[Any, ...]:
    kind = type(value)
    if kind is tuple:
        return "tuple", Parts(value)
    if kind in _SETS:
        budget.check(len(value) * _ENTRY_SIZE)
        return kind.__name__, Parts(list(value), lambda _: "{...}")
    if kind in _DICTS:
        keys = list(value)
        values = Parts(list(value.values()), lambda at: key_place(keys[at]))
        return kind.__name__, Parts(keys, ".keys()[{}]".format), values
    if kind is dt.datetime:
        value = _with_standard_zone(value)
        return "datetime", _clock(value.replace(tzinfo=None)), value.tzinfo, value.fold
    if kind is dt.time:
        return "time", _clock(value.replace(tzinfo=None)), value.tzinfo, value.fold
    if kind is dt.date:
        return "date", value.toordinal()
    if kind is dt.timedelta:
        return "timedelta", value.days, value.seconds, value.microseconds
    if kind is complex:
        return "complex", value.real, value.imag
    if kind is range:
        return "range", value.start, value.stop, value.step
    if kind is decimal.Decimal:
        return "Decimal", str(value)
    if kind is uuid.UUID:
        return "UUID", value.bytes
    if isinstance(value, dt.tzinfo):
        return _split_zone(value)
    for base in (dict, tuple, list, set, str, bytes, int, float):
        if isinstance(value, base):
            raise unsupported(value, f"Convert it to a plain {base.__name__}")
    raise unsupported(value)


def overhead(value: Any) -> int:
    """The memory that a value stands for, beyond its fields."""
    kind = type(value)
    return _TABLE_SIZE + _ENTRY_SIZE * len(value) if kind in _SETS or kind in _DICTS else 0


def _clock(naive: dt.datetime | dt.time) -> str:
    return naive.isoformat(timespec="microseconds")


def _with_standard_zone(value: dt.datetime) -> dt.datetime:
    """Give a time in a zone of pytz or dateutil the standard library's zone, at the same instant."""
    if value.tzinfo is None or type(value.tzinfo) in (dt.timezone, zoneinfo.ZoneInfo):
        return value
    kind, *fields = _split_zone(value.tzinfo)
    zone, offset = BUILDERS[kind][0](*fields), value.utcoffset() or dt.timedelta()
    # pytz has no `fold`. And it may have an offset that the zone did not have then.
    for same in (value.replace(tzinfo=zone, fold=fold) for fold in (value.fold, 1 - value.fold)):
        if same.utcoffset() == offset:
            return same
    return value.replace(tzinfo=dt.timezone(offset))


def _split_zone(zone: dt.tzinfo) -> tuple[Any, ...]:
    # These are where zoneinfo, pytz and dateutil keep the name.
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    name = name or str(getattr(zone, "_filename", "")).rpartition("zoneinfo/")[2]
    offset = zone.utcoffset(None)
    if offset is not None and type(zone) is dt.timezone:
        return "timezone", offset, None if str(zone) == str(dt.timezone(offset)) else str(zone)
    if offset is not None and type(zone) is not zoneinfo.ZoneInfo and name in ("", "UTC"):
        return "timezone", offset, None
    if ZONE_NAME.fullmatch(name):
        return "ZoneInfo", name
    raise CannotCross("has a time zone with no name. Convert it to UTC, or to a zoneinfo.ZoneInfo")


def _zone(name: str) -> zoneinfo.ZoneInfo:
    require(ZONE_NAME.fullmatch(name), "that is not a time zone's name")
    try:
        return zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError:
        raise ModuleNotFoundError(f"the time zone {name}", name="tzdata") from None


def _timezone(offset: dt.timedelta, name: str | None) -> dt.timezone:
    return dt.timezone(offset) if name is None else dt.timezone(offset, name)


def _time_of(kind: type[dt.datetime] | type[dt.time]) -> Callable[..., object]:
    return lambda clock, zone, fold: kind.fromisoformat(clock).replace(tzinfo=zone, fold=fold)


def _dict_of(kind: type) -> Callable[..., object]:
    def build(keys: list[Any], values: list[Any]) -> object:
        require(len(keys) == len(values), "its counts differ")
        items = dict(zip(keys, values))
        return items if kind is dict else kind(items)

    return build


BUILDERS: dict[str, tuple[Any, ...]] = {
    **{kind.__name__: (kind, list) for kind in (tuple, *_SETS)},
    **{kind.__name__: (_dict_of(kind), list, list) for kind in _DICTS},
    "datetime": (_time_of(dt.datetime), str, ZONE, int),
    "time": (_time_of(dt.time), str, ZONE, int),
    "date": (dt.date.fromordinal, int),
    "timedelta": (dt.timedelta, int, int, int),
    "timezone": (_timezone, dt.timedelta, (str, NONE)),
    "ZoneInfo": (_zone, str),
    "complex": (complex, float, float),
    "range": (range, int, int, int),
    "Decimal": (decimal.Decimal, str),
    "UUID": (lambda data: uuid.UUID(bytes=data), bytes),
}
"""For each kind of record: the function that builds the value, and the type of each of its arguments."""
