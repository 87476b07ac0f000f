"""The part of DNS's wire format that a resolver needs if it only makes up addresses."""

import re
import struct
from typing import NamedTuple

A, AAAA = 1, 28
NO_ERROR, FORMAT_ERROR, NO_SUCH_NAME, NOT_IMPLEMENTED = 0, 1, 3, 4

_HEADER = struct.Struct("!6H")
_RESPONSE, _OPCODE, _AUTHORITATIVE, _RECURSION_DESIRED, _RECURSION_AVAILABLE = (
    0x8000,
    0x7800,
    0x400,
    0x100,
    0x80,
)
_INTERNET = 1
_MAX_LABEL, _MAX_NAME = 63, 255
_LABEL = re.compile(rb"[A-Za-z0-9_-]+")
_NAME_IN_QUESTION = 0xC000 | _HEADER.size


class Question(NamedTuple):
    """What a query asks. `name` is in lower case, and empty if no host could have it."""

    name: str
    kind: int
    wire: bytes
    """The question as it was sent, which the response must repeat."""


class BadQuery(Exception):
    """A query that gets only an error code."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


def is_query(packet: bytes) -> bool:
    """Whether `packet` deserves a response. Answering a response could start an endless exchange."""
    return len(packet) >= _HEADER.size and not _HEADER.unpack_from(packet)[1] & _RESPONSE


def parse(query: bytes) -> Question:
    """Read the question of a packet that passed `is_query`. What follows it, such as EDNS, is ignored."""
    _, flags, questions, *_ = _HEADER.unpack_from(query)
    if flags & _OPCODE:
        raise BadQuery(NOT_IMPLEMENTED)
    labels, at = [], _HEADER.size
    # A longer "label" is a pointer, and nothing comes before the first name for it to point to.
    while at < min(len(query), _HEADER.size + _MAX_NAME) and 0 < query[at] <= _MAX_LABEL:
        labels.append(query[at + 1 : at + 1 + query[at]])
        at += 1 + query[at]
    if questions != 1 or at >= _HEADER.size + _MAX_NAME or at + 5 > len(query) or query[at]:
        raise BadQuery(FORMAT_ERROR)
    kind, family = struct.unpack_from("!HH", query, at + 1)
    if family != _INTERNET:
        raise BadQuery(NOT_IMPLEMENTED)
    name = b".".join(labels).decode().lower() if all(map(_LABEL.fullmatch, labels)) else ""
    return Question(name, kind, query[_HEADER.size : at + 5])


def response(query: bytes, code: int, question: Question | None = None, record: bytes = b"") -> bytes:
    """Build a response with at most one record. With an address it always fits in 512 bytes."""
    number, asked, *_ = _HEADER.unpack_from(query)
    flags = _RESPONSE | _AUTHORITATIVE | _RECURSION_AVAILABLE | asked & (_OPCODE | _RECURSION_DESIRED) | code
    packet = _HEADER.pack(number, flags, bool(question), bool(record), 0, 0)
    if question:
        packet += question.wire
    if question and record:
        # With no time to live, since a grant may end at any moment.
        packet += struct.pack("!HHHIH", _NAME_IN_QUESTION, question.kind, _INTERNET, 0, len(record)) + record
    return packet
