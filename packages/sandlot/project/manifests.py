"""Telling a project's manifests, lock files and documents from its source, by name."""

import posixpath
import re

_LOCKS = re.compile(
    r"""(?x)
    .*\.lock | .*\.lockb | .*\.lockfile | .*[-.]lock\.(?:json|ya?ml) | npm-shrinkwrap\.json | pylock\..*toml
    | go\.sum | go\.work\.sum | gems\.locked | Package\.resolved
    """
)
_MANIFESTS = re.compile(
    r"""(?x)
    pyproject\.toml | setup\.py | setup\.cfg | MANIFEST\.in | Pipfile | (?:uv|poetry|pdm|hatch|pixi)\.toml
    | (?:.*[-_.])? (?:requirements|constraints) (?:[-_.].*)? \.(?:txt|in) | \.python-version
    | package\.json | \.npmrc | \.yarnrc(?:\.yml)? | pnpm-workspace\.yaml | \.pnpmfile\.cjs | bunfig\.toml
    | \.nvmrc | \.node-version | deno\.jsonc? | lerna\.json | binding\.gyp
    | Cargo\.toml | build\.rs | rust-toolchain(?:\.toml)? | go\.mod | go\.work
    | pom\.xml | .*\.gradle(?:\.kts)? | gradle(?:-wrapper)?\.properties | .*\.versions\.toml | build\.sbt
    | Gemfile | gems\.rb | .*\.gemspec | \.ruby-version | composer\.json | mix\.exs | .*\.csproj
    | (?:environment|conda)(?:[-_.].*)?\.ya?ml | \.condarc | \.tool-versions | \.?mise\.toml
    """
)
_BY_FOLDER = re.compile(
    r"""(?x) (?:.*/)? (?:
    requirements/[^/]+\.(?:txt|in) | \.cargo/config(?:\.toml)? | \.mvn/.+\.(?:xml|config|properties)
    | \.bundle/config | patches/[^/]+\.patch )
    """
)
_DOCUMENTS = re.compile(
    r"""(?ix)
    (?:readme|licen[cs]e|copying|notice|authors|change(?:s|log)|history|version)
    (?:[-_][a-z0-9-]+)? (?:\.(?:md|rst|txt|apache|bsd|mit))? | PKG-INFO
    | \.(?:git|hg|npm)(?:ignore|attributes)
    """
)


def is_lock_file(path: str) -> bool:
    return bool(_LOCKS.fullmatch(posixpath.basename(path)))


def is_manifest(path: str) -> bool:
    """Whether a file tells a package manager what to install. Lock files count."""
    name = posixpath.basename(path)
    return bool(_LOCKS.fullmatch(name) or _MANIFESTS.fullmatch(name) or _BY_FOLDER.fullmatch(path))


def is_document(path: str) -> bool:
    """Whether a file is one that build tools read for a package's description, such as a README."""
    return bool(_DOCUMENTS.fullmatch(posixpath.basename(path)))
