"""The variables that a box's commands need, and that E2B does not give them."""

import base64
import json
from collections.abc import Mapping

import e2b

from .native import VARIABLES, shell
from .network import Network

_FILE = "/etc/sandlot-image-env"
# E2B gives an image's ENV to build steps alone, and runs them in a login shell, whose profile resets PATH.
# So the variables are taken as that shell got them. It would exec a last command, and `$$` would be that.
SAVE_IMAGE_ENV = f"cat /proc/$$/environ > {_FILE} && chmod 600 {_FILE}"
_MOST_BYTES = 1 << 17
_OF_THE_BUILD = ("E2B_", "PWD=", "OLDPWD=", "SHLVL=", "_=")
# E2B adds the authority of its header rules to this file, which Node, requests, httpx and uv don't read.
_TRUST = dict.fromkeys(
    ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    "/etc/ssl/certs/ca-certificates.crt",
)


async def image_env(native: e2b.AsyncSandbox) -> dict[str, str]:
    """The ENV of the image that a sandbox comes from. Empty if sandlot did not build its template."""
    # In base64, since the SDK mangles bytes over 127.
    text = await shell(native, f"head -c {_MOST_BYTES} {_FILE} 2>/dev/null | base64")
    try:
        *entries, _ = base64.b64decode(text).decode(errors="replace").split("\0")
    except ValueError:
        # The box has replaced its own programs.
        return {}
    pairs = (entry.partition("=") for entry in entries if not entry.startswith(_OF_THE_BUILD))
    return {name: value for name, _, value in pairs if name}


def guest_env(image: Mapping[str, str], labels: Mapping[str, str]) -> dict[str, str]:
    """What the guest is started with. It leaves out `env` and the secrets, which the sandbox has already."""
    secrets = Network.from_labels(labels).secrets
    given = {*json.loads(labels.get(VARIABLES, "[]")), *secrets}
    wanted = {**image, **(_TRUST if secrets else {})}
    return {name: value for name, value in wanted.items() if name not in given}
