"""The bytes in which a variable crosses between the host and a box. Both sides run this module.

A value is a tag of one byte and its content. Only None, numbers, text, bytes and lists have tags. Every other
type is a record: the name of a kind, and fields that are values again. `values.py` has the fixed table of
kinds. So the bytes can't name a class, a module or a function, and reading them runs nothing.
"""

from __future__ import annotations

import io
import itertools
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

from .wire import MAX_VARIABLE_BYTES, VARIABLE_CHUNK

MAX_DEPTH = 100
OBJECT_SIZE = 64
"""What each Python object counts for, so that a few bytes can't ask for a lot of memory."""

_COUNT, _INT, _FLOAT = struct.Struct("<I"), struct.Struct("<q"), struct.Struct("<d")
_CONSTANTS = {b"N": None, b"T": True, b"F": False}
_CONSTANT_TAGS = {value: tag for tag, value in _CONSTANTS.items()}
# In a list this long, the items of these types are converted together, which is many times faster.
_MIN_GROUPED = 32
_GROUPED = (str, Decimal, float, int, date)
_GROUP_NUMBERS = {kind: number for number, kind in enumerate(_GROUPED, 1)}
_MIN_UNCOPIED = 1 << 14
_MAX_PLACE = 200
_MAX_QUICK_INT = 64


class CannotCross(Exception):
    """A value can't be written or read. The message is a clause about it, such as "is a function"."""

    def __init__(self, clause: str) -> None:
        super().__init__(clause)
        self.place = ""
        """The way from the variable to the part, such as `['a'][3]`."""

    def describe(self, name: str) -> str:
        if not self.place:
            return f"it {self}"
        return f"`{name}{self.place[:_MAX_PLACE]}{'...' * (len(self.place) > _MAX_PLACE)}` {self}"


class OverLimit(CannotCross):
    """A cell's variables are too large."""

    def __init__(self) -> None:
        super().__init__(
            f"is too large. A cell's variables may take {MAX_VARIABLE_BYTES >> 30} GiB each way, with "
            f"{OBJECT_SIZE} bytes for each string or other object. Copy it as a file instead"
        )

    def describe(self, name: str) -> str:
        return f"it {self}"


class Budget:
    """How many more bytes a cell's variables may take."""

    def __init__(self, size: float = MAX_VARIABLE_BYTES) -> None:
        self.left = size
        self.cancelled = False
        """Another thread may set this, to end the work."""
        self.trial: Callable[[], None] | None = None
        """Decodes the same bytes in another process, and raises if a step is too slow."""

    def before_slow_step(self) -> None:
        """Call this before work that hostile content can make quadratic."""
        trial, self.trial = self.trial, None
        if trial:
            trial()

    def check(self, size: int) -> None:
        if size > self.left or self.cancelled:
            raise OverLimit

    def spend(self, size: int) -> None:
        if size > self.left or self.cancelled:
            raise OverLimit
        self.left -= size


class Parts:
    """A record's field that is written as a list. `place(i)` names item `i` in an error, as in `.index`."""

    def __init__(self, values: Sequence[Any], place: Callable[[int], str] = "[{}]".format) -> None:
        self.values = values
        self.place = place


class Stream(io.RawIOBase):
    """A file made of buffers. Each is freed once it has been read, so a value is not in memory twice."""

    def __init__(self, buffers: Iterable[Any] = ()) -> None:
        self.size = 0
        self._buffers: deque[memoryview] = deque()
        for buffer in buffers:
            self.append(buffer)

    def append(self, buffer: Any) -> None:
        if len(buffer):
            self._buffers.append(memoryview(buffer))
            self.size += len(buffer)

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._buffers:
            return 0
        buffer = self._buffers.popleft()
        size = min(len(buffer), len(target))
        target[:size] = buffer[:size]
        if size < len(buffer):
            self._buffers.appendleft(buffer[size:])
        return size

    def chunks(self) -> Iterator[bytes]:
        file = io.BufferedReader(self)
        return iter(lambda: file.read(VARIABLE_CHUNK), b"")


class Writer:
    """Writes one value. `split` turns a value that has no tag into a kind and fields."""

    def __init__(self, budget: Budget, split: Callable[[Any, Budget], tuple[Any, ...]]) -> None:
        self._budget = budget
        self._split = split
        self._done: list[Any] = []
        self._out = bytearray()

    def write(self, value: object) -> Stream:
        self._value(value, 0)
        return Stream([*self._done, self._out])

    def _value(self, value: Any, depth: int, *, is_field: bool = False) -> None:
        kind = type(value)
        if kind is str:
            self._budget.check(len(value))
            self._blob(b"s", value.encode("utf-8", "surrogatepass"))
        elif kind is float:
            self._out += b"f" + _FLOAT.pack(value)
        elif kind is int and value.bit_length() < 64:
            self._out += b"i" + _INT.pack(value)
        elif kind is int:
            self._blob(b"I", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
        elif value is None or kind is bool:
            self._out += _CONSTANT_TAGS[value]
        elif kind is bytes:
            self._blob(b"b", value)
        elif kind is bytearray:
            self._blob(b"B", bytes(value))
        elif kind is memoryview and is_field:
            self._blob(b"B", value)
        elif kind is Parts:
            self._list(value, depth)
        elif depth >= MAX_DEPTH:
            raise CannotCross(f"contains itself, or is nested more than {MAX_DEPTH} deep")
        elif kind is list:
            self._list(Parts(value), depth + 1)
        else:
            name, *fields = self._split(value, self._budget)
            self._budget.spend(OBJECT_SIZE)
            self._out += b"r%c%c%b" % (len(fields), len(name), name.encode())
            for field in fields:
                self._value(field, depth + 1, is_field=True)

    def _blob(self, tag: bytes, data: bytes | memoryview) -> None:
        self._budget.spend(len(data))
        self._out += tag + _COUNT.pack(len(data))
        if len(data) < _MIN_UNCOPIED:
            self._out += data
        else:
            self._done += [self._out, data]
            self._out = bytearray()

    def _list(self, parts: Parts, depth: int) -> None:
        self._budget.spend(OBJECT_SIZE * len(parts.values))
        # A copy, so that the count stays true if another thread changes the list.
        values = list(parts.values)
        rest = self._groups(values) if len(values) >= _MIN_GROUPED else None
        if rest is None:
            self._out += b"l" + _COUNT.pack(len(values))
        for at in range(len(values)) if rest is None else rest:
            try:
                self._value(values[at], depth)
            except CannotCross as error:
                error.place = parts.place(at) + error.place
                raise

    def _groups(self, values: list[Any]) -> Iterable[int] | None:
        """Write a list's items of the `_GROUPED` types, and return where the rest are. None if it can't."""
        groups = bytes(map(_GROUP_NUMBERS.get, map(type, values), itertools.repeat(0)))

        def members(group: int, items: Iterable[Any]) -> list[Any]:
            mask = groups.translate(bytes(group) + b"\1" + bytes(255 - group))
            return list(itertools.compress(items, mask)) if group in groups else []

        strings, decimals, floats, ints, dates = (members(group, values) for group in _GROUP_NUMBERS.values())
        strings += map(str, decimals)
        ints += map(date.toordinal, dates)
        self._budget.check(sum(map(len, strings)))
        text = "\0".join(strings)
        if strings and text.count("\0") != len(strings) - 1:
            return None
        try:
            numbers = struct.pack(f"<{len(floats)}d{len(ints)}q", *floats, *ints)
        except struct.error:
            return None
        self._blob(b"g", groups)
        self._blob(b"", text.encode("utf-8", "surrogatepass"))
        self._blob(b"", numbers)
        return members(0, range(len(values)))


class Reader:
    """Reads one value, from bytes that are not trusted. `builder(kind)` makes values from fields."""

    def __init__(self, budget: Budget, builder: Callable[[str], Callable[..., Any]], source: Stream) -> None:
        self._budget = budget
        self._builder = builder
        self._left = source.size
        self._file = io.BufferedReader(source)

    def read(self) -> Any:
        value = self._value(0)
        require(not self._left, "bytes follow its end")
        return value

    def _value(self, depth: int) -> Any:
        tag = self._take(1)
        if tag == b"s":
            return self._blob().decode("utf-8", "surrogatepass")
        if tag == b"f":
            return _FLOAT.unpack(self._take(8))[0]
        if tag == b"i":
            return _INT.unpack(self._take(8))[0]
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag == b"I":
            digits = self._blob()
            if len(digits) > _MAX_QUICK_INT:
                # Dividing it, or comparing it with a Decimal, takes quadratic time.
                self._budget.before_slow_step()
            return int.from_bytes(digits, "little", signed=True)
        if tag == b"b":
            return self._blob()
        if tag == b"B":
            buffer = bytearray(self._count(1))
            self._left -= self._file.readinto(buffer)
            return buffer
        # To the writer, a record and a list that is its field are one level.
        require(depth < 2 * MAX_DEPTH, "it is nested too deeply")
        if tag == b"l":
            return [self._value(depth + 1) for _ in range(self._count(OBJECT_SIZE))]
        if tag == b"g":
            return self._groups(depth + 1)
        require(tag == b"r", "it has an unknown tag")
        count, size = self._take(2)
        build = self._builder(self._take(size).decode())
        self._budget.spend(OBJECT_SIZE)
        fields, costs = [], []
        for _ in range(count):
            before = self._budget.left
            fields.append(self._value(depth + 1))
            costs.append(before - self._budget.left)
        return build(fields, costs, self._budget)

    def _groups(self, depth: int) -> list[Any]:
        groups = self._take(self._count(OBJECT_SIZE + 1))
        counts = [groups.count(group) for group in range(len(_GROUPED) + 1)]
        others, strings, decimals, floats, ints, dates = counts
        text = self._blob()
        require(sum(counts) == len(groups) and text.count(0) == max(strings + decimals - 1, 0), "bad counts")
        self._budget.spend(decimals * OBJECT_SIZE)
        texts = text.decode("utf-8", "surrogatepass").split("\0")
        numbers = struct.unpack(f"<{floats}d{ints + dates}q", self._blob())
        runs: list[Iterable[Any]] = [
            [self._value(depth) for _ in range(others)],
            texts,
            map(Decimal, texts[strings:]),
            numbers,
            numbers[floats:],
            map(date.fromordinal, numbers[floats + ints :]),
        ]
        return list(map(next, map([iter(run) for run in runs].__getitem__, groups)))

    def _blob(self) -> bytes:
        return self._take(self._count(1))

    def _count(self, size_of_each: int) -> int:
        """Read how many items follow, and pay for them before anything is allocated."""
        count: int = _COUNT.unpack(self._take(4))[0]
        require(count <= self._left, "it ends early")
        self._budget.spend(count * size_of_each)
        return count

    def _take(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0:
            raise malformed("it ends early")
        return self._file.read(size)


def malformed(why: str) -> CannotCross:
    return CannotCross(f"is malformed ({why})")


def require(condition: object, why: str) -> None:
    if not condition:
        raise malformed(why)


def unsupported(value: object, advice: str = "") -> CannotCross:
    kind = type(value)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.").removeprefix("__main__.")
    return CannotCross(f"has the type {name}, which can't cross{advice and '. '}{advice}")


def key_place(key: object) -> str:
    """Name the item with this key, as in `['a']`."""
    try:
        return f"[{key!r:.60}]"
    except ValueError:
        # An int with too many digits to print.
        return "[...]"
