"""Keeping out of an export what sandlot wrote in a box for this machine's network. All of this blocks.

Those files name its package mirrors, hold its certificates, and make the box trust its proxy. A box that has
a network gets its own. What a command has added to one of them stays.
"""

import contextlib
import io
import re
import stat

from ..guest import keystore, managed_files, trust
from .file_tree import WHITEOUT, Entry
from .snapshot_content import SnapshotContent

_MAX_SIZE = 16 << 20
_MAX_SETTINGS = 1 << 20
_AUTHORITY = re.compile(
    r"etc/ssl/certs/sandlot\.pem|(usr/local/share/ca-certificates|etc/pki/.*/anchors)/sandlot\.crt"
    r"|etc/.*/policies/managed/sandlot\.json"
)
_BUNDLE = re.compile(
    r"etc/(ssl|pki|ca-certificates)/(.*/)?(ca-certificates|(tls-)?ca-bundle|cert)\.(crt|pem)"
)
_NSS = "/.pki/nssdb/sandlot.pem"


def leave_out(content: SnapshotContent) -> list[str]:
    """Take them out of `content.changes`. Returns the edited or copied settings files, which stay."""
    changes, edited = content.changes, []

    def read(entry: Entry | None) -> bytes | None:
        if entry is None or entry.kind != stat.S_IFREG or entry.size > _MAX_SIZE:
            return None
        return b"".join(content.spool.chunks(entry, [(0, entry.size)]))

    def original(path: str) -> bytes | None:
        if content.host_path is None:
            return read(content.image.find(path))
        with contextlib.suppress(OSError):
            return managed_files.read(content.host_path(path))
        return None

    def remove(path: str) -> None:
        changes.remove(path)
        # sandlot replaces no file of the image, so the box had deleted that one.
        if content.image.find(path):
            changes.add(path, Entry(WHITEOUT))

    def rewrite(path: str, entry: Entry, text: bytes, *, as_it_was: bool) -> None:
        if as_it_was and not changes.hides(path):
            changes.remove(path)
        else:
            entry.size, entry.extents = len(text), content.spool.add(io.BytesIO(text).read, [(0, len(text))])

    own = ("etc/ssl/certs/sandlot.pem", "usr/local/share/ca-certificates/sandlot.crt")
    authorities = trust.certificates(b"".join(read(changes.find(path)) or b"" for path in own))
    for path, entry in list(changes.entries()):
        if _AUTHORITY.fullmatch(path) or (path.startswith("etc/ssl/certs/") and entry.link == "sandlot.pem"):
            remove(path)
        elif path.endswith(_NSS):
            # With keys, it has been in use, and may have the user's certificates too.
            if not changes.find(path.replace("/sandlot.pem", "/key4.db")):
                remove(path)
                remove(path.replace("/sandlot.pem", "/cert9.db"))
        elif _BUNDLE.fullmatch(path) and (text := read(entry)):
            text = trust.without_added(text, authorities)
            same = trust.certificates(text) == trust.certificates(original(path) or b"")
            rewrite(path, entry, text, as_it_was=same)
        elif path.endswith("/cacerts") and (found := _keystore(read(entry))):
            kept = trust.without_added_entries(found, authorities)
            if kept != found:
                same = set(kept.values()) == set(_keystore(original(path)).values())
                rewrite(path, entry, keystore.dump(kept), as_it_was=same)
        elif entry.size < _MAX_SETTINGS:
            text = read(entry) or b""
            if not (name := managed_files.written_as(text)):
                continue
            # A copy elsewhere is the user's.
            in_place = f"/{path}".endswith(name[1:]) if name.startswith("~/") else f"/{path}" == name
            if in_place and not managed_files.is_edited(text):
                remove(path)
            else:
                edited.append(f"/{path}")
    return edited


def _keystore(data: bytes | None) -> keystore.Entries:
    try:
        return keystore.load(data or b"")
    except ValueError:
        return {}
