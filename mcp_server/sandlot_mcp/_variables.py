"""The variables that a server needs. Clients start it with few of the user's, so its settings name them."""

import os
import re
from collections.abc import Sequence

# Written as absolute paths, since the server starts in another folder.
_PATHS = (
    *("SANDLOT_HOME", "SANDLOT_BWRAP", "SANDLOT_KERNEL"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR"),
    *("DOCKER_CONFIG", "DOCKER_CERT_PATH", "KUBECONFIG"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "NETRC"),
)
_SETTINGS = (
    *("SANDLOT_PROVIDER", "SANDLOT_AUTO", "SANDLOT_KUBERNETES_CONTEXT", "SANDLOT_KUBERNETES_NAMESPACE"),
    *("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY", "CONTAINER_HOST"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
)
# A provider's own variables start with its name. These are for the login plugins of a kubeconfig.
_PREFIXES = {
    "kubernetes": ("AWS_", "AZURE_", "CLOUDSDK_", "GOOGLE_APPLICATION_CREDENTIALS"),
    "@pip": ("PIP_", "UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "@npm": ("NPM_CONFIG_",),
}
_REQUIRED = {"e2b": "E2B_API_KEY", "daytona": "DAYTONA_API_KEY"}
# A login or a query in a URL, or what a client would take for one of its own variables.
_UNSAFE_TO_WRITE = re.compile(r"[@?$]")
_SSH_USER = re.compile(r"^ssh://[\w.-]+@")


def needed(provider: str | None, presets: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables whose values may be written down, and the names of those that may be secret."""
    chosen = (provider or os.environ.get("SANDLOT_PROVIDER", "")).strip().lower()
    if chosen in ("", "auto"):
        chosen = os.environ.get("SANDLOT_AUTO", "").lower()
    providers = chosen.replace(",", " ").split()
    prefixes = [f"{name.upper().replace('-', '_')}_" for name in providers]
    prefixes += [prefix for name in (*providers, *presets) for prefix in _PREFIXES.get(name, ())]
    written: dict[str, str] = {}
    named = [_REQUIRED[name] for name in providers if name in _REQUIRED]
    for name, value in sorted(os.environ.items()):
        if not value:
            continue
        if name in _PATHS:
            written[name] = os.pathsep.join(map(_absolute, filter(None, value.split(os.pathsep))))
        elif name in _SETTINGS and not _UNSAFE_TO_WRITE.search(_SSH_USER.sub("", value)):
            written[name] = value
        elif name in _SETTINGS or name.upper().startswith(tuple(prefixes)):
            named.append(name)
    over_ssh = any(os.environ.get(name, "").startswith("ssh:") for name in ("DOCKER_HOST", "CONTAINER_HOST"))
    if over_ssh and os.environ.get("SSH_AUTH_SOCK"):
        # It is no secret, but changes with each login.
        named.append("SSH_AUTH_SOCK")
    return written, named


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
