"""Reads and writes Java's stores of trusted certificates, without Java."""

from __future__ import annotations

import hashlib

Entries = dict[bytes, bytes]
"""Each certificate's alias, and its DER."""

_JKS = b"\xfe\xed\xfe\xed\0\0\0\2"
_TRUSTED = b"\0\0\0\2"
_X509 = b"\0\5X.509"
# The password that every JDK's store has, and the fixed words that the format hashes after it.
_SALT = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
_DIGEST_SIZE = 20
# The object identifiers of PKCS #12's certificates and keys.
_CERTIFICATE_BAG = bytes.fromhex("060a2a864886f70d01091601")
_KEY_BAGS = (bytes.fromhex("060b2a864886f70d010c0a0101"), bytes.fromhex("060b2a864886f70d010c0a0102"))


def dump(entries: Entries) -> bytes:
    """Write a store in the JKS format, which every Java reads."""
    parts = [_JKS, len(entries).to_bytes(4, "big")]
    for alias, der in entries.items():
        parts += [_TRUSTED, len(alias).to_bytes(2, "big"), alias, bytes(8)]
        parts += [_X509, len(der).to_bytes(4, "big"), der]
    body = b"".join(parts)
    return body + _digest(body)


def load(data: bytes) -> Entries:
    """Read a store. Raises ValueError for one that has keys, or a password of its own."""
    return _load_jks(data) if data.startswith(_JKS) else _load_pkcs12(data)


def _load_jks(data: bytes) -> Entries:
    body, entries, at = data[:-_DIGEST_SIZE], {}, len(_JKS) + 4
    if _digest(body) != data[-_DIGEST_SIZE:]:
        raise ValueError("it has another password")
    while at < len(body):
        if not body.startswith(_TRUSTED, at):
            raise ValueError("it has a key")
        alias, at = _sized(body, at + len(_TRUSTED), 2)
        _, at = _sized(body, at + 8, 2)
        entries[alias], at = _sized(body, at, 4)
    return entries


def _load_pkcs12(data: bytes) -> Entries:
    # Since Java 18 the JDK's own store is of this format, with nothing encrypted.
    certificates = [_content(_content(part)) for part in data.split(_CERTIFICATE_BAG)[1:]]
    if not certificates or any(bag in data for bag in _KEY_BAGS):
        raise ValueError("it is encrypted, or has a key")
    return {b"root-%d" % number: der for number, der in enumerate(certificates)}


def _sized(data: bytes, at: int, width: int) -> tuple[bytes, int]:
    """The field at `at`, which starts with its size, and where the next one starts."""
    end = at + width + int.from_bytes(data[at : at + width], "big")
    return data[at + width : end], end


def _content(der: bytes) -> bytes:
    """The content of the DER element that `der` starts with."""
    size = int.from_bytes(der[1:2], "big")
    return der[2 : 2 + size] if size < 0x80 else _sized(der, 2, size - 0x80)[0]


def _digest(body: bytes) -> bytes:
    return hashlib.sha1(_SALT + body, usedforsecurity=False).digest()
