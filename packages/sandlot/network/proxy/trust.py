"""The certificates that the host trusts, for the proxy and for the box alike."""

import contextlib
import functools
import os
import re
import ssl
from collections.abc import Iterable
from pathlib import Path

_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
)
_SYSTEM = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
# Certificates alone: some people keep a private key in the same file.
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def host_bundle(more: Iterable[str] = ()) -> bytes:
    files = [os.environ.get(name) for name in _VARIABLES]
    if not os.environ.get("SSL_CERT_FILE"):
        # Named or not, the system's own is the starting point, unless that one variable replaces it.
        default = (ssl.get_default_verify_paths().openssl_cafile, *_SYSTEM)
        files.append(next(filter(os.path.isfile, default), None))
    for folder in filter(None, os.environ.get("SSL_CERT_DIR", "").split(os.pathsep)):
        files += map(str, Path(folder).glob("*.[0-9]"))
    stamps = {}
    for file in filter(None, (*files, *more)):
        with contextlib.suppress(OSError):
            stamps[file] = os.stat(file).st_mtime_ns
    return _read(tuple(stamps.items()))


def is_in_system_store(bundle: bytes) -> bool:
    """Whether the host's own system store has all of these certificates."""
    path = next(filter(os.path.isfile, _SYSTEM), None)
    return path is not None and _includes(_read(((path, os.stat(path).st_mtime_ns),)), bundle)


@functools.lru_cache(maxsize=8)
def _includes(outer: bytes, inner: bytes) -> bool:
    return set(_CERTIFICATE.findall(inner)) <= set(_CERTIFICATE.findall(outer))


@functools.lru_cache(maxsize=8)
def _read(files: tuple[tuple[str, int], ...]) -> bytes:
    found = []
    for file, _ in files:
        with contextlib.suppress(OSError):
            found += _CERTIFICATE.findall(Path(file).read_bytes().replace(b"\r\n", b"\n"))
    return b"".join(certificate + b"\n" for certificate in dict.fromkeys(found))


@functools.lru_cache(maxsize=8)
def client_context(bundle: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    for certificate in _CERTIFICATE.findall(bundle):
        # One at a time, so that one that is damaged doesn't take the others with it.
        with contextlib.suppress(ssl.SSLError):
            context.load_verify_locations(cadata=certificate.decode())
    return context
