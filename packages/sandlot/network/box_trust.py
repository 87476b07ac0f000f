"""Makes the programs in a box trust the host's certificates and the box's own authority."""

import hashlib

from ..boxes.interface import Box

_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS"),
)


class BoxTrust:
    """The certificates in one box, and the variables that lead its programs to them."""

    def __init__(self, box: Box) -> None:
        self.bundle = ""
        """The path in the box of a file that has all the certificates."""
        self.env: dict[str, str] = {}
        self._box = box

    async def install(self, trusted: bytes, authority: bytes) -> None:
        self.bundle = await put_file(self._box, trusted + authority, ".pem")
        # wget reads none of the variables.
        wgetrc = await put_file(self._box, f"ca_certificate={self.bundle}\n".encode(), ".conf")
        self.env = dict.fromkeys(_BUNDLE_VARIABLES, self.bundle) | {"SYSTEM_WGETRC": wgetrc}


async def put_file(box: Box, content: bytes, suffix: str) -> str:
    """Keep a file of settings in the box, and return its path."""
    return await box.put(hashlib.sha256(content).hexdigest()[:16] + suffix, content)
