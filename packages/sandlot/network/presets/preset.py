"""`Preset`: what a package client needs in a box."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from ...guest import managed_files
from ..hosts import HostRule, parse_rule
from ..policy import BoxSecret
from ..registries import PUBLIC_HOSTS
from ..secret import Secret

MARK = managed_files.MARK.decode()
"""A file in `Preset.placed` must have these words."""


@dataclass
class Preset:
    """The hosts, credentials and settings that one package client needs in a box."""

    name: str
    rules: list[HostRule] = field(default_factory=list)
    secrets: list[BoxSecret] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """As in `ResolvedAccess`."""
    placed: dict[str, str] = field(default_factory=dict)
    """As in `ResolvedAccess`."""
    certificates: list[str] = field(default_factory=list)
    proxy: str | None = field(default=None, repr=False)
    on_image: bool = False
    """Whether the box has a system of its own, instead of this machine's."""

    def allow(self, url: str, login: tuple[str, str] | None = None) -> str:
        """Allow a URL's host. Returns the URL for the box, with a placeholder for any password."""
        parts = urlsplit(url)
        self.rules.append(dataclasses.replace(parse_rule(self.name, url), proxy=self.proxy))
        host = parts.netloc.rpartition("@")[2]
        if parts.username is not None:
            login = unquote(parts.username), unquote(parts.password or "")
        if not login or not any(login):
            return url
        # The user's name is hidden too, since that is where some mirrors take their token.
        user = self.add_credential(login[0], url, masked=_is_token(*login)) if login[0] else ""
        password = self.add_credential(login[1], url) if login[1] else ""
        return parts._replace(netloc=f"{user}:{password}@{host}").geturl()

    def allow_public(self, *, but: Collection[str] = ()) -> None:
        """Allow the registry's public hosts."""
        for host in PUBLIC_HOSTS[self.name]:
            if host not in but:
                self.allow(f"https://{host}")

    def add_credential(self, value: str, url: str, *, masked: bool = True) -> str:
        # For reading only: a token that can install can often publish too.
        name = f"{self.name[1:].upper()}_CREDENTIAL_{len(self.secrets) + 1}"
        self.secrets.append(BoxSecret(Secret(name, value, [url], methods=["GET", "HEAD"]), masked=masked))
        return self.secrets[-1].placeholder


def _is_token(user: str, password: str) -> bool:
    """Whether a user name is really a token. A real one is not masked: package names often contain it."""
    return not password or len(user) >= 32
