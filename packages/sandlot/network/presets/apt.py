"""`@apt`: the mirrors that this machine's apt uses."""

import contextlib
import re
from pathlib import Path
from urllib.parse import urlsplit

from .preset import Preset
from .settings import host_of, http_urls, query, read_netrc


def configure(preset: Preset) -> None:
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
    preset.files["APT_AUTH_CONF"] = "".join(lines)
    preset.files["APT_CONFIG"] = (
        'Dir::Etc::netrc "$APT_AUTH_CONF";\nAcquire::https::CaInfo "$SSL_CERT_FILE";\n'
    )
