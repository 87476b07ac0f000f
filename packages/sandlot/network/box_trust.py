"""Makes the programs in a box trust the host's certificates and the box's own authority.

Variables lead most programs to one file. The box's own stores serve the others: Java, Chromium, GnuTLS, and
any program whose environment was cleared.
"""

from __future__ import annotations

import asyncio
import base64
import hashlib
import json
import logging
import marshal
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ..base.errors import Unsupported
from ..base.loop import in_thread
from ..boxes.interface import Box, Command, Output
from ..model.spec import Spec
from . import late_settings
from .access import is_on_image

if TYPE_CHECKING:
    from .proxy.authority import Authority

_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "DENO_CERT", "CARGO_HTTP_CAINFO", "CONDA_SSL_VERIFY", "PERL_LWP_SSL_CA_FILE"),
    *("AWS_CA_BUNDLE", "HTTPLIB2_CA_CERTS", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
_SYSTEM_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_HELPER_TIME = 30.0
# The guest may run on another Python.
_MARSHAL_VERSION = 2


class BoxTrust:
    """The certificates in one box, and the variables that lead its programs to them."""

    def __init__(self, box: Box) -> None:
        self.bundle = ""
        """The path in the box of a file that has all the certificates."""
        self.env: dict[str, str] = {}
        self.env_before_network: dict[str, str] = {}
        """For a box with no network yet. These lead to files that `install` updates."""
        self._bundle_name = ""
        self._late: dict[str, str] = {}
        self._box_env: dict[str, str] = {}
        """Those of the user's variables that may lead to a JDK."""
        self._has_hosts_stores = False
        """The box's stores are copies of the host's, to which nothing has been added."""
        self._box = box
        self._trusted = b""
        self._authority: Authority | None = None
        """Set once the box has had a secret. Until then its stores need no change on most hosts."""
        self._settings: dict[str, bytes] = {}

    async def note_origin(self, spec: Spec, *, restarted: bool) -> None:
        """Note what the box started from."""
        self._box_env = {name: spec.env[name] for name in ("PATH", "JAVA_HOME") if name in spec.env}
        is_new = not (restarted or spec.snapshot or spec.image)
        self._has_hosts_stores = is_new and self._box.info.provider == "bubblewrap"
        if restarted or spec.snapshot:
            # No process that needed these is left.
            self._settings = dict.fromkeys(late_settings.TEMPORARY, b"")
        if self._box.info.provider != "bubblewrap":
            return
        # Empty until there is a network, since Node reads all of it at each start.
        self._bundle_name = "certificates.pem"
        self.env_before_network = {"NODE_EXTRA_CA_CERTS": await self._box.put(self._bundle_name, b"")}
        # An image may lack this file. These clients fail on one that is missing or empty.
        if not is_on_image("bubblewrap", spec) and _has_system_bundle():
            self.env_before_network |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), _SYSTEM_BUNDLE)

    async def install(
        self, trusted: bytes, authority: Authority, *, has_secrets: bool, settings: Mapping[str, str]
    ) -> None:
        """Put the certificates in the box, and with them `settings`, which is `ResolvedAccess.placed`."""
        from .proxy import trust

        content = trusted + authority.certificate
        # It keeps its first name, which the processes that are running have in their variables.
        self._bundle_name = self._bundle_name or _name_for(content, ".pem")
        self.bundle = await self._box.put(self._bundle_name, content)
        # wget reads none of the variables.
        wgetrc = await put_file(self._box, f"ca_certificate={self.bundle}\n".encode(), ".conf")
        self.env |= dict.fromkeys(_BUNDLE_VARIABLES, self.bundle) | {"SYSTEM_WGETRC": wgetrc}
        self._trusted = trusted
        self._authority = authority if has_secrets else self._authority
        # This spares most boxes a process at their start.
        unchanged = self._has_hosts_stores and not (self._authority or any(settings.values()))
        if not (unchanged and trust.is_in_system_store(trusted)):
            await self.write_settings(settings)

    async def write_settings(self, settings: Mapping[str, str]) -> None:
        self._settings |= {path: content.encode() for path, content in settings.items()}
        await self.update_stores()

    async def write_late(self, settings: Mapping[str, str]) -> None:
        """Write files of `late_settings`, which win over a preset's own."""
        self._late |= settings
        await self.update_stores()
        self._late.pop(late_settings.GO, None)

    async def remove_late(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._late.pop(path, None)
            self._settings[path] = b""
        await self.update_stores()

    async def update_stores(self) -> None:
        """Bring the box's own stores up to date, as after its files were replaced."""
        from ..guest import trust

        self._has_hosts_stores = False
        java_trusts = await self._run_helper(await in_thread(self._request)) == trust.JAVA_TRUSTS
        if self._authority:
            store = await put_file(self._box, await in_thread(self._keystore), ".jks")
            option = f"-Djavax.net.ssl.trustStore={store}"
            # These two also serve a JDK that is installed later.
            self.env |= dict.fromkeys(("MAVEN_OPTS", "GRADLE_OPTS", "JAVA_TOOL_OPTIONS"), option)
            if java_trusts:
                # Every JVM prints a line about this one.
                del self.env["JAVA_TOOL_OPTIONS"]

    def _request(self) -> bytes:
        late = {path: content.encode() for path, content in self._late.items()}
        request = {"trusted": self._trusted, "env": self._box_env, "settings": self._settings | late}
        request |= {"authority": b"", "hash": "", "chromium": b"", "nss": b""}
        if self._authority:
            from ..guest import trust
            from .proxy import nss

            pem = self._authority.certificate
            policy = {"CACertificates": [base64.b64encode(der).decode() for der in trust.certificates(pem)]}
            request |= {"authority": pem, "hash": self._authority.name_hash}
            request |= {"chromium": json.dumps(policy).encode(), "nss": nss.database(pem)}
        return marshal.dumps(request, _MARSHAL_VERSION)

    def _keystore(self) -> bytes:
        from ..guest import keystore, trust

        assert self._authority is not None
        found = trust.certificates(self._trusted + self._authority.certificate)
        return keystore.dump({b"%d" % number: der for number, der in enumerate(found)})

    async def _run_helper(self, request: bytes) -> bytes:
        """Run the guest's `trust`, and return its output. If it fails, the variables still serve."""
        try:
            helper = await self._box.start(Command(command="trust", helper=True, stdin=True), confirm=False)
        except Unsupported:
            return b""
        output = b""
        try:
            async with asyncio.timeout(_HELPER_TIME):
                await helper.write(request)
                await helper.close_stdin()
                while isinstance(event := await helper.read(), Output):
                    output = (output + event.data)[:300]
            if event.status:
                raise OSError(f"{output!r}, status {event.status}")
        except OSError as error:
            log = logging.getLogger("sandlot")
            log.warning("The certificate stores of %s could not be updated: %r", self._box.id, error)
        finally:
            await helper.close()
        return output


async def put_file(box: Box, content: bytes, suffix: str) -> str:
    """Keep a file of settings in the box, and return its path."""
    return await box.put(_name_for(content, suffix), content)


def _has_system_bundle() -> bool:
    return os.path.isfile(_SYSTEM_BUNDLE)


def _name_for(content: bytes, suffix: str) -> str:
    return hashlib.sha256(content).hexdigest()[:16] + suffix
