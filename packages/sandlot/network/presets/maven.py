"""`@maven`: the public repositories of Maven and Gradle, or the mirrors in this machine's `settings.xml`."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from ...base.errors import Unsupported
from ..registries import PUBLIC_HOSTS
from .preset import MARK, Preset
from .settings import http_urls, parse_file, without_token

_CENTRAL = ("repo.maven.apache.org", "repo1.maven.org")
_GRADLE_ITSELF = ("services.gradle.org", "downloads.gradle.org")
_EVERYTHING = {"*", "external:*"}
# Gradle has no setting for a mirror, so each repository is redirected as a build declares it.
_GRADLE_SCRIPT = """// {mark}
def mirror = {{ repositories ->
    repositories.withType(MavenArtifactRepository).configureEach {{ repository ->
        if (repository.url?.host in {hosts}) {{
            repository.url = {url}
            repository.allowInsecureProtocol = repository.url.scheme == 'http'
            {login}
        }}
    }}
}}
beforeSettings {{ settings ->
    mirror(settings.buildscript.repositories)
    mirror(settings.pluginManagement.repositories)
    mirror(settings.dependencyResolutionManagement.repositories)
}}
settingsEvaluated {{ settings ->
    def plugins = settings.pluginManagement.repositories
    if (plugins.empty) plugins.gradlePluginPortal()
}}
allprojects {{
    mirror(buildscript.repositories)
    mirror(repositories)
}}
"""


class _Repository(NamedTuple):
    """A mirror or a repository as the box gets it, with placeholders for its credentials."""

    url: str
    user: str
    password: str
    headers: dict[str, str]


def files() -> list[Path]:
    return [Path("~/.m2/settings.xml").expanduser()]


def configure(preset: Preset) -> None:
    found = parse_file(preset, files()[0], _parse)
    host = Element("settings") if found is None else found
    box = Element("settings")
    servers, mirrors = SubElement(box, "servers"), SubElement(box, "mirrors")
    replaced: tuple[str, ...] = ()
    gradle = ""
    for mirror in host.iterfind("mirrors/mirror"):
        copy = None if _text(mirror, "blocked") == "true" else _copy(preset, host, mirror, mirrors, servers)
        if copy and not replaced:
            replaced = _mirrored_hosts(_text(mirror, "mirrorOf"))
            gradle = _gradle_script(copy, replaced) if replaced else ""
    profile = _add(SubElement(box, "profiles"), "profile", id="sandlot")
    _add(box, "activeProfiles", activeProfile="sandlot")
    for group in ("repositories", "pluginRepositories"):
        copies = SubElement(profile, group)
        for repository in (each for own in _active_profiles(host) for each in own.iterfind(f"{group}/*")):
            # Its own URL is often a dummy, such as http://central, which only a mirror answers for.
            _copy(preset, host, repository, copies, servers)
    ElementTree.indent(box)
    settings = f"<!-- {MARK} -->\n{ElementTree.tostring(box, 'unicode')}\n" if preset.rules else ""
    preset.placed |= {"~/.m2/settings.xml": settings, "~/.gradle/init.d/sandlot.gradle": gradle}
    preset.allow_public(but=replaced)


def _copy(
    preset: Preset, host: Element, entry: Element, parent: Element, servers: Element
) -> _Repository | None:
    """Allow a mirror or a repository, and add it and its login to the box's settings."""
    name, url = _text(entry, "id"), _text(entry, "url")
    if not http_urls([url]):
        return None
    server = next(
        (each for each in host.iterfind("servers/server") if _text(each, "id") == name), Element("")
    )
    if re.fullmatch(r"\{.+\}", _text(server, "password")):
        raise Unsupported(
            f"network: @maven can't decrypt the password of the server {name!r} in {files()[0]}. "
            "Write it there as ${env.NAME}, or name the mirror's host."
        )
    account = _text(server, "username"), _text(server, "password")
    parts = urlsplit(preset.allow(without_token(preset, url), account))
    headers = {
        _text(header, "name"): preset.add_credential(_text(header, "value"), url)
        for header in server.iterfind("configuration/httpHeaders/property")
        if _text(header, "value")
    }
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    copy = _Repository(bare, parts.username or "", parts.password or "", headers)
    added = _add(parent, entry.tag, id=name, url=copy.url, mirrorOf=_text(entry, "mirrorOf"))
    added.extend(each for each in entry if each.tag in ("releases", "snapshots"))
    if (copy.user or copy.password or headers) and all(_text(each, "id") != name for each in servers):
        login = _add(servers, "server", id=name, username=copy.user, password=copy.password)
        listed = SubElement(SubElement(login, "configuration"), "httpHeaders") if headers else login
        for header, value in headers.items():
            _add(listed, "property", name=header, value=value)
    return copy


def _mirrored_hosts(mirror_of: str) -> tuple[str, ...]:
    """The public hosts that a mirror stands for."""
    names = {name.strip() for name in mirror_of.split(",")}
    if names & _EVERYTHING:
        kept = _GRADLE_ITSELF + _CENTRAL * ("!central" in names)
        return tuple(host for host in PUBLIC_HOSTS["@maven"] if host not in kept)
    return _CENTRAL * ("central" in names)


def _active_profiles(host: Element) -> list[Element]:
    named = {_text(each, ".") for each in host.iterfind("activeProfiles/activeProfile")}
    return [
        profile
        for profile in host.iterfind("profiles/profile")
        if _text(profile, "id") in named or _text(profile, "activation/activeByDefault") == "true"
    ]


def _gradle_script(mirror: _Repository, hosts: tuple[str, ...]) -> str:
    login = ""
    if mirror.user or mirror.password:
        login = f"repository.credentials {{ username = {mirror.user!r}; password = {mirror.password!r} }}"
    elif mirror.headers:
        name, value = next(iter(mirror.headers.items()))
        login = (
            f"repository.credentials(HttpHeaderCredentials) {{ it.name = {name!r}; it.value = {value!r} }}; "
            "repository.authentication.create('header', HttpHeaderAuthentication)"
        )
    return _GRADLE_SCRIPT.format(mark=MARK, hosts=list(hosts), url=repr(mirror.url), login=login)


def _parse(text: str) -> Element:
    root = ElementTree.fromstring(text.strip() or "<settings/>")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _text(element: Element, path: str) -> str:
    text = element.findtext(path, "").strip()
    return re.sub(r"\$\{env\.(\w+)\}", lambda variable: os.environ.get(variable[1], ""), text)


def _add(parent: Element, tag: str, **children: str) -> Element:
    element = SubElement(parent, tag)
    for name, text in children.items():
        if text:
            SubElement(element, name).text = text
    return element
