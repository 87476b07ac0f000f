"""Makes an NSS database that trusts one authority, for Chromium. NSS's own tools are seldom installed."""

import contextlib
import hashlib

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

# NSS has a column for each PKCS #11 attribute, named by its number in hexadecimal.
_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE = 0, 1, 2, 3, 0x11
_CERTIFICATE_TYPE, _ISSUER, _SERIAL, _SUBJECT, _ID, _MODIFIABLE = 0x80, 0x81, 0x82, 0x101, 0x102, 0x170
_SERVERS, _CLIENTS, _CODE, _EMAIL, _STEP_UP = 0xCE536358, 0xCE536359, 0xCE53635A, 0xCE53635B, 0xCE536360
_SHA1, _MD5 = 0xCE5363B4, 0xCE5363B5
_CERTIFICATE, _TRUST = 1, 0xCE534353
_MAY_ISSUE, _MUST_VERIFY = 0xCE534352, 0xCE534353
_YES, _NO = b"\1", b"\0"


def database(authority: bytes) -> bytes:
    """The content of a `cert9.db` in which `authority`, a PEM certificate, may vouch for servers.

    It is empty on a Python that lacks SQLite, or has an old one. Chromium itself still has its policy.
    """
    try:
        import sqlite3
    except ImportError:
        return b""
    if not hasattr(sqlite3.Connection, "serialize"):
        return b""
    certificate = x509.load_pem_x509_certificate(authority)
    der, name = certificate.public_bytes(Encoding.DER), certificate.subject.public_bytes()
    serial = certificate.serial_number.to_bytes(certificate.serial_number.bit_length() // 8 + 1)
    common = {_TOKEN: _YES, _PRIVATE: _NO, _MODIFIABLE: _YES, _LABEL: b"sandlot", _ISSUER: name}
    common[_SERIAL] = bytes([2, len(serial)]) + serial
    sha1, md5 = (hashlib.new(kind, der, usedforsecurity=False).digest() for kind in ("sha1", "md5"))
    rows: list[dict[int, bytes | int]] = [
        {**common, _CLASS: _CERTIFICATE, _CERTIFICATE_TYPE: 0, _VALUE: der, _SUBJECT: name, _ID: sha1},
        {**common, _CLASS: _TRUST, _SHA1: sha1, _MD5: md5, _SERVERS: _MAY_ISSUE, _STEP_UP: _NO},
    ]
    rows[1].update(dict.fromkeys((_CLIENTS, _CODE, _EMAIL), _MUST_VERIFY))
    columns = sorted({attribute for row in rows for attribute in row})
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        names = ", ".join(f"a{attribute:x}" for attribute in columns)
        db.execute(f"CREATE TABLE nssPublic (id PRIMARY KEY UNIQUE ON CONFLICT ABORT, {names})")
        for number, row in enumerate(rows, 1):
            values = [each.to_bytes(4) if isinstance(each, int) else each for each in map(row.get, columns)]
            db.execute(f"INSERT INTO nssPublic VALUES (?{', ?' * len(columns)})", [number, *values])
        db.commit()
        return db.serialize()
