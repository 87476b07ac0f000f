"""Resolves `@pip`, `@npm` and `@apt` to the registries that this machine's own package clients use."""

import base64
import contextlib
import dataclasses
import json
import netrc
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ..base.errors import Unsupported
from ..model.decoding import read_settings
from .hosts import HostRule, parse_rule
from .policy import BoxSecret
from .secret import Secret

# pip has no public way to give its settings together with its defaults.
_PIP_QUERY = """
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
command = create_command("install")
options = command.parse_args([])[0]
print(json.dumps({
    "index": options.index_url, "extra": options.extra_index_urls, "links": options.find_links,
    "default": PyPI.simple_url, "downloads": PyPI.file_storage_domain, "cert": options.cert,
    "proxy": options.proxy, "trusted": options.trusted_hosts,
    "files": [file for _, files in command.parser.config.iter_config_files() for file in files],
}))
"""
_NPM_CREDENTIAL = re.compile(r"(//.+):(_authToken|_auth|_password|username)")


@dataclass
class Preset:
    """The hosts, credentials and settings that one package client needs in a box."""

    name: str
    rules: list[HostRule] = field(default_factory=list)
    secrets: list[BoxSecret] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """As in `ResolvedAccess`."""
    certificates: list[str] = field(default_factory=list)
    proxy: str | None = field(default=None, repr=False)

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

    def add_credential(self, value: str, url: str, *, masked: bool = True) -> str:
        # For reading only: a token that can install can often publish too.
        name = f"{self.name[1:].upper()}_CREDENTIAL_{len(self.secrets) + 1}"
        self.secrets.append(BoxSecret(Secret(name, value, [url], methods=["GET", "HEAD"]), masked=masked))
        return self.secrets[-1].placeholder


def resolve_preset(name: str) -> Preset:
    """Read a client's settings. This blocks, and each call makes new placeholders."""
    preset = Preset(name)
    {"@pip": _pip, "@npm": _npm, "@apt": _apt}[name](preset)
    if not preset.rules:
        raise Unsupported(f"network: {name} found no web address in this machine's settings. Name the hosts.")
    return preset


def _pip(preset: Preset) -> None:
    found = json.loads(
        _query(preset, [sys.executable, "-P", "-c", _PIP_QUERY], lambda out: json.loads(out)["files"])
    )
    index = found["index"]
    if index == found["default"]:
        index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL") or index
    preset.proxy = found["proxy"] or None
    preset.certificates += filter(None, [found["cert"]])
    logins = _netrc(os.environ.get("NETRC", "~/.netrc"))

    def allow(urls: Iterable[str]) -> str:
        return " ".join(
            preset.allow(url, logins.get(urlsplit(url).hostname or "")) for url in _http_urls(urls)
        )

    settings = {
        ("PIP_INDEX_URL", "UV_DEFAULT_INDEX"): allow([index]),
        ("PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL"): allow(found["extra"]),
        ("PIP_FIND_LINKS",): allow(found["links"]),
        ("PIP_TRUSTED_HOST", "UV_INSECURE_HOST"): " ".join(found["trusted"]),
    }
    preset.env |= {name: value for names, value in settings.items() if value for name in names}
    if urlsplit(found["default"]).hostname in {rule.host for rule in preset.rules}:
        preset.allow(f"https://{found['downloads']}")


def _npm(preset: Preset) -> None:
    def files(output: str) -> list[str]:
        return [json.loads(output)[key] for key in ("globalconfig", "userconfig")]

    # --global leaves out a project's own .npmrc, with which a repository could widen its sandbox.
    output = _query(preset, ["npm", "config", "list", "--json", "--global"], files)
    found = json.loads(output)
    # npm won't print credentials, nor a URL that has them, so those are read from its files.
    written = {key: value for file in files(output) for key, value in _npmrc(file).items()}
    written |= {k[11:].lower() if k[11] != "/" else k[11:]: v for k, v in os.environ.items() if _is_npm(k)}
    preset.proxy = written.get("https-proxy") or written.get("https_proxy") or written.get("proxy")
    preset.certificates += filter(None, [found.get("cafile")])
    registries = {
        key: url for key, url in (found | written).items() if re.fullmatch(r"(@[\w.-]+:)?registry", key)
    }
    lines = [f"{key}={preset.allow(url)}" for key, url in registries.items() if _http_urls([url])]
    for key, value in written.items():
        match = _NPM_CREDENTIAL.fullmatch(key)
        url = match and next((u for u in registries.values() if _host(u) == _host(f"x:{match[1]}")), None)
        if match and url and value:
            lines.append(f"{key}={_add_npm_credential(preset, match[2], value, url)}")
    preset.files["NPM_CONFIG_GLOBALCONFIG"] = "\n".join([*lines, ""])


def _add_npm_credential(preset: Preset, kind: str, value: str, url: str) -> str:
    if kind in ("_authToken", "username"):
        return preset.add_credential(value, url, masked=kind != "username")
    try:
        return base64.b64encode(
            preset.add_credential(base64.b64decode(value).decode(), url).encode()
        ).decode()
    except ValueError:
        raise Unsupported(
            f"network: @npm can't use the {kind} for {_host(url)}, which isn't base64."
        ) from None


def _apt(preset: Preset) -> None:
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    urls = set(_query(preset, command).split())
    for listed in [url for url in urls if url.startswith("mirror+file:")]:
        with contextlib.suppress(OSError):
            urls |= set(Path(urlsplit(listed).path).read_text().split())
    wanted = ["PROXY", "Acquire::http::Proxy", "FILE", "Dir::Etc::netrc/f", "PARTS", "Dir::Etc::netrcparts/d"]
    settings = dict(re.findall(r"(\w+)='(.*)'", _query(preset, ["apt-config", "shell", *wanted])))
    preset.proxy = next(iter(_http_urls([settings.get("PROXY", "")])), None)
    files = [settings.get("FILE", ""), *map(str, sorted(Path(settings.get("PARTS", "/-")).glob("*.conf")))]
    logins = {
        _host(key if "://" in key else f"x://{key}"): login for f in files for key, login in _netrc(f).items()
    }
    lines = []
    for url in _http_urls(sorted(urls)):
        parts = urlsplit(preset.allow(url, logins.get(_host(url))))
        if parts.username is not None:
            lines.append(
                f"machine {parts.scheme}://{_host(url)} login {parts.username} password {parts.password}\n"
            )
    preset.files["APT_AUTH_CONF"] = "".join(lines)
    preset.files["APT_CONFIG"] = (
        'Dir::Etc::netrc "$APT_AUTH_CONF";\nAcquire::https::CaInfo "$SSL_CERT_FILE";\n'
    )


_cache: dict[object, tuple[str, list[str], list[int]]] = {}


def _query(preset: Preset, command: list[str], files: Callable[[str], list[str]] | None = None) -> str:
    """Run a client and return its output, which is cached until the environment or its `files` change."""
    key = (tuple(command), hash(frozenset(os.environ.items())))
    if key in _cache and _mtimes(_cache[key][1]) == _cache[key][2]:
        return _cache[key][0]
    try:
        output = subprocess.run(
            [shutil.which(command[0]) or command[0], *command[1:]],
            cwd=os.path.abspath(os.sep),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
            check=True,
        ).stdout
        if files:
            _cache[key] = output, files(output), _mtimes(files(output))
    except (OSError, ValueError, KeyError, subprocess.SubprocessError) as error:
        # The client's own output is left out, since it may quote a URL with its password.
        reason = (
            "is not installed"
            if isinstance(error, FileNotFoundError)
            else "fails when asked for its settings"
        )
        raise Unsupported(
            f"network: {preset.name} follows this machine's {preset.name[1:]}, which {reason}. "
            "Fix that, or name the registry's hosts."
        ) from None
    return output


def _is_token(user: str, password: str) -> bool:
    """Whether a user name is really a token. A real one is not masked: package names often contain it."""
    return not password or len(user) >= 32


def _mtimes(files: list[str]) -> list[int]:
    return [os.stat(file).st_mtime_ns if os.path.exists(file) else 0 for file in files]


def _http_urls(urls: Iterable[str]) -> list[str]:
    return [url for url in urls if url.lower().startswith(("http://", "https://"))]


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2].lower()


def _is_npm(name: str) -> bool:
    return len(name) > 11 and name.lower().startswith("npm_config_")


def _netrc(file: str) -> dict[str, tuple[str, str]]:
    try:
        hosts = netrc.netrc(os.path.expanduser(file)).hosts
    except (OSError, ValueError, netrc.NetrcParseError):
        return {}
    return {host: (login, password or "") for host, (login, _, password) in hosts.items()}


def _npmrc(file: str) -> dict[str, str]:
    try:
        content = read_settings(Path(file).read_bytes(), file)
    except (OSError, ValueError):
        return {}
    content = re.sub(r"\$\{(\w+)\??\}", lambda match: os.environ.get(match[1], ""), content)
    pairs = (line.partition("=") for line in content.splitlines() if not line.lstrip().startswith(("#", ";")))
    return {key.strip(): value.strip().strip("\"'") for key, _, value in pairs if value}
