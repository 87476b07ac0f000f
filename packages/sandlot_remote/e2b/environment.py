"""The variables that a box's commands need, and that E2B does not give them."""

import base64
import json
from collections.abc import Collection, Mapping

from .network import Network

_LABEL = "sandlot-env"
_FILE = "/etc/sandlot-image-env"
# E2B gives an image's ENV to build steps alone, and runs them in a login shell, whose profile resets PATH.
# So the variables are taken as that shell got them. It would exec a last command, and `$$` would be that.
SAVE_IMAGE_ENV = f"cat /proc/$$/environ > {_FILE} && chmod 600 {_FILE}"
# In base64, since the SDK mangles bytes over 127.
READ_IMAGE_ENV = f"head -c {1 << 17} {_FILE} 2>/dev/null | base64"
_SET_BY_THE_BUILD = ("E2B_", "PWD=", "OLDPWD=", "SHLVL=", "_=")
# E2B adds the authority of its header rules to this file, which Node, requests, httpx and uv don't read.
_TRUST = dict.fromkeys(
    ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    "/etc/ssl/certs/ca-certificates.crt",
)


def label(env: Mapping[str, str]) -> dict[str, str]:
    """The label that lists the names in the user's `env`, without their values."""
    return {_LABEL: json.dumps(sorted(env))} if env else {}


def names_in(labels: Mapping[str, str]) -> list[str]:
    return list(json.loads(labels.get(_LABEL, "[]")))


def pick(listing: str, names: Collection[str]) -> dict[str, str]:
    """Read some variables from the output of `env -0`."""
    pairs = (entry.partition("=") for entry in listing.split("\0"))
    return {name: value for name, _, value in pairs if name in names}


def parse_image_env(text: str) -> dict[str, str]:
    """An image's ENV, from what `READ_IMAGE_ENV` printed. Empty if sandlot did not build the template."""
    try:
        *entries, _ = base64.b64decode(text).decode(errors="replace").split("\0")
    except ValueError:
        # The box has replaced its own programs.
        return {}
    pairs = (entry.partition("=") for entry in entries if not entry.startswith(_SET_BY_THE_BUILD))
    return {name: value for name, _, value in pairs if name}


def guest_env(image: Mapping[str, str], labels: Mapping[str, str]) -> dict[str, str]:
    """What the guest is started with. It leaves out `env` and the secrets, which the sandbox has already."""
    secrets = Network.from_labels(labels).secrets
    given = {*names_in(labels), *secrets}
    wanted = {**image, **(_TRUST if secrets else {})}
    return {name: value for name, value in wanted.items() if name not in given}
