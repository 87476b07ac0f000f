"""The helper that puts the host's certificates, and the box's authority, in the box's own stores.

It takes out what it added for an earlier box, from whose snapshot this one may have started.
"""

from __future__ import annotations

import binascii
import marshal
import os

from . import managed_files as files
from .pinned import Pinned

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

JAVA_TRUSTS = b"java"
"""The output, if the box has a JDK and each one now trusts the certificates."""

_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"
_ADDED = b"# Added by sandlot\n"
_ALIAS = b"sandlot-"
# Debian and Alpine; Fedora and its kin; SUSE; Alpine's LibreSSL and Arch. The first is made if none is there.
_BUNDLES = (
    *("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"),
)
# `update-ca-certificates` and `update-ca-trust` build the bundles again from these folders.
_ANCHOR = "/usr/local/share/ca-certificates/sandlot.crt"
_OTHER_ANCHORS = ("/etc/pki/ca-trust/source/anchors", "/etc/pki/trust/anchors")
_HASHED = "/etc/ssl/certs"
_POLICY_FOLDERS = ("/etc/chromium", "/etc/opt/chrome", "/etc/opt/chrome_for_testing")
_JDK_FOLDERS = ("/usr/lib/jvm", "/usr/java", "/opt/java")


def main() -> None:
    with open(0, "rb") as source:
        request: dict[str, Any] = marshal.loads(source.read())
    os.umask(0o022)
    for path, content in request["settings"].items():
        _attempt(files.write_settings, path, content)
    if request["trusted"] or request["authority"]:
        _update_stores(request)


def _update_stores(request: dict[str, Any]) -> None:
    authority: bytes = request["authority"]
    wanted = certificates(request["trusted"] + authority)
    stale = certificates(_attempt(files.read, f"{_HASHED}/sandlot.pem") or b"")
    bundles = dict.fromkeys(os.path.realpath(path) for path in _BUNDLES if os.path.isfile(path))
    for path in bundles or _BUNDLES[:1]:
        _attempt(_update_bundle, path, wanted, stale)
    _attempt(_update_hashed, authority, request["hash"])
    for path in (_ANCHOR, *(f"{each}/sandlot.crt" for each in _OTHER_ANCHORS if os.path.isdir(each))):
        _attempt(_set, path, authority)
    for folder in _POLICY_FOLDERS:
        _attempt(_set, f"{folder}/policies/managed/sandlot.json", request["chromium"])
    _attempt(files.in_each_home, lambda home: _update_nss(home, authority, request["nss"]))
    done = [_attempt(_update_keystore, path, wanted, stale) for path in _keystores(request["env"])]
    if done and all(done):
        os.write(1, JAVA_TRUSTS)


def certificates(pem: bytes) -> list[bytes]:
    """The DER of each certificate in a PEM file."""
    found = (_decode(part.partition(_END)[0]) for part in pem.split(_BEGIN)[1:])
    return list(dict.fromkeys(filter(None, found)))


def _attempt(step: Callable[..., Any], *arguments: object) -> Any:
    # A store may be read-only, or damaged by the box. The others must be done even so.
    try:
        return step(*arguments)
    except (OSError, ValueError):
        return None


def _decode(text: bytes) -> bytes:
    return _attempt(binascii.a2b_base64, text) or b""


def _encode(der: bytes) -> bytes:
    lines = (binascii.b2a_base64(der[at : at + 48]) for at in range(0, len(der), 48))
    return b"%s\n%s%s\n" % (_BEGIN, b"".join(lines), _END)


def _set(path: str, content: bytes) -> None:
    if content:
        files.write(path, content)
    else:
        files.remove(path)


def without_added(bundle: bytes, stale: list[bytes]) -> bytes:
    """A bundle without the certificates that sandlot added. If it was rebuilt, `stale` ones have no mark."""
    *blocks, rest = bundle.split(_END + b"\n")
    kept = b"".join(
        block + _END + b"\n"
        for block in blocks
        if _ADDED not in block and _decode(block.rpartition(_BEGIN)[2]) not in stale
    )
    return kept + (rest + b"\n" if rest and not rest.endswith(b"\n") else rest)


def without_added_entries(store: dict[bytes, bytes], stale: list[bytes]) -> dict[bytes, bytes]:
    """`without_added`, for a Java keystore."""
    return {alias: der for alias, der in store.items() if not alias.startswith(_ALIAS) and der not in stale}


def _update_bundle(path: str, wanted: list[bytes], stale: list[bytes]) -> None:
    kept = without_added(files.read(path) or b"", stale)
    present = set(certificates(kept))
    files.write(path, kept + b"".join(_ADDED + _encode(der) for der in wanted if der not in present))


def _update_hashed(authority: bytes, name: str) -> None:
    """Keep the authority where OpenSSL finds it by the hash of its name."""
    own = f"{_HASHED}/sandlot.pem"
    if os.path.lexists(own):
        for entry in os.scandir(_HASHED):
            if entry.is_symlink() and os.readlink(entry.path) == "sandlot.pem":
                os.unlink(entry.path)
        os.unlink(own)
    if authority:
        files.write(own, authority)
        os.symlink("sandlot.pem", f"{_HASHED}/{name}.0")


def _update_nss(home: str, authority: bytes, database: bytes) -> None:
    """Give a user an NSS database, which is all that Chromium's headless shell reads. Their own is left."""
    folder = f"{home}/.pki/nssdb"
    ours = files.read(f"{folder}/sandlot.pem")
    theirs = (folder, f"{home}/.local/share/pki/nssdb")
    if ours == authority or (ours is None and any(os.path.exists(f"{each}/cert9.db") for each in theirs)):
        return
    if ours is not None:
        # The second has signatures of what is in the first.
        for name in ("cert9.db", "key4.db", "sandlot.pem"):
            files.remove(f"{folder}/{name}")
    if database:
        files.write(f"{folder}/sandlot.pem", authority)
        files.write(f"{folder}/cert9.db", database)


def _keystores(env: dict[str, str]) -> list[str]:
    """The stores of the JDKs that are in the usual folders, or that the box's variables lead to."""
    jdks = [f"{folder}/{name}" for folder in _JDK_FOLDERS for name in _attempt(os.listdir, folder) or ()]
    for each in (os.environ, env):
        programs = (os.path.realpath(f"{folder}/java") for folder in each.get("PATH", "").split(":"))
        jdks += [path.removesuffix("/bin/java") for path in programs if os.path.isfile(path)]
        jdks += filter(None, [each.get("JAVA_HOME")])
    stores = (f"{jdk}{jre}/lib/security/cacerts" for jdk in jdks for jre in ("", "/jre"))
    return list(dict.fromkeys(os.path.realpath(path) for path in stores if os.path.isfile(path)))


def _update_keystore(path: str, wanted: list[bytes], stale: list[bytes]) -> bool:
    from . import keystore

    # A user may own a folder on the box's PATH, and so choose where this leads.
    with Pinned(os.fsencode(os.path.dirname(path))) as folder:
        store = os.fsdecode(folder) + os.path.basename(path)
        old = keystore.load(files.read(store) or b"")
        new = without_added_entries(old, stale)
        present = set(new.values())
        new.update((b"%s%d" % (_ALIAS, n), der) for n, der in enumerate(wanted) if der not in present)
        if set(new.values()) != set(old.values()):
            files.replace(store, keystore.dump(new))
    return True
