"""`@apt`: the mirrors that this machine's apt uses, and for an image, Debian's and Ubuntu's own."""

import contextlib
import dataclasses
import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from ...base.errors import Unsupported
from ...model import apt_sources
from ..hosts import HostRule, parse_rule
from .preset import MARK, Preset
from .settings import host_of, http_urls, query, read_netrc

# What the sources of those systems' images name. An image is not trusted to choose its own hosts.
_ARCHIVES = (
    *("deb.debian.org", "security.debian.org"),
    *("archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com"),
)
_CONFIG = """\
Dir::Etc::netrc "$APT_AUTH_CONF";
Acquire::https::CaInfo "$SSL_CERT_FILE";
Dpkg::Options { "--force-confdef"; "--force-confold"; };
"""


def configure(preset: Preset) -> None:
    logins = ""
    if shutil.which("apt-get"):
        logins = _follow_host(preset)
    elif not preset.on_image:
        raise Unsupported(
            "network: @apt is for a box with apt. The default box has this machine's programs, and apt is "
            'not installed here. Use an image that has it, such as image="debian:stable".'
        )
    if preset.on_image:
        preset.rules += archives(preset.proxy)
    else:
        preset.placed |= apt_sources.other_files(MARK)
    # Nobody is there to answer a question.
    preset.env["DEBIAN_FRONTEND"] = "noninteractive"
    preset.files["APT_AUTH_CONF"] = logins
    preset.files["APT_CONFIG"] = _CONFIG


def archives(proxy: str | None) -> list[HostRule]:
    """The rules for Debian's and Ubuntu's own archives."""
    urls = (f"{scheme}://{host}" for host in _ARCHIVES for scheme in ("http", "https"))
    return [dataclasses.replace(parse_rule("@apt", url), proxy=proxy) for url in urls]


def _follow_host(preset: Preset) -> str:
    """Allow this machine's mirrors. Returns the box's `auth.conf`, which has placeholders."""
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    urls = set(query(preset, command).split())
    for listed in [url for url in urls if url.startswith("mirror+file:")]:
        with contextlib.suppress(OSError):
            urls |= set(Path(urlsplit(listed).path).read_text().split())
    wanted = ["PROXY", "Acquire::http::Proxy", "FILE", "Dir::Etc::netrc/f", "PARTS", "Dir::Etc::netrcparts/d"]
    settings = dict(re.findall(r"(\w+)='(.*)'", query(preset, ["apt-config", "shell", *wanted])))
    preset.proxy = next(iter(http_urls([settings.get("PROXY", "")])), None)
    files = [settings.get("FILE", ""), *map(str, sorted(Path(settings.get("PARTS", "/-")).glob("*.conf")))]
    logins = {
        host_of(key if "://" in key else f"x://{key}"): login
        for f in files
        for key, login in read_netrc(f).items()
    }
    lines = []
    for url in http_urls(sorted(urls)):
        parts = urlsplit(preset.allow(url, logins.get(host_of(url))))
        if parts.username is not None:
            lines.append(
                f"machine {parts.scheme}://{host_of(url)} login {parts.username} password {parts.password}\n"
            )
    return "".join(lines)
