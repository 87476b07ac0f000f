"""The names of the presets, and the public hosts of each."""

import re
from collections.abc import Collection

from .hosts import HostRule, Target

PUBLIC_HOSTS = {
    "@pip": ("pypi.org", "files.pythonhosted.org"),
    "@npm": ("registry.npmjs.org", "registry.yarnpkg.com", "repo.yarnpkg.com"),
    "@apt": (
        *("deb.debian.org", "security.debian.org"),
        *("archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com"),
    ),
    "@cargo": ("index.crates.io", "static.crates.io", "crates.io", "static.rust-lang.org"),
    "@go": ("proxy.golang.org", "sum.golang.org"),
    "@maven": (
        *("repo.maven.apache.org", "repo1.maven.org", "maven.google.com", "dl.google.com"),
        *(
            "plugins.gradle.org",
            "plugins-artifacts.gradle.org",
            "services.gradle.org",
            "downloads.gradle.org",
        ),
    ),
    "@conda": ("conda.anaconda.org", "binstar-cio-packages-prod.s3.amazonaws.com", "repo.anaconda.com"),
    "@github": (
        *("github.com", "api.github.com", "codeload.github.com", "gist.github.com"),
        *("raw.githubusercontent.com", "gist.githubusercontent.com", "media.githubusercontent.com"),
        *("objects.githubusercontent.com", "release-assets.githubusercontent.com"),
        "github-cloud.githubusercontent.com",
    ),
    # Its storage hosts differ by region, and change.
    "@huggingface": ("huggingface.co", "hf.co", "*.hf.co"),
}
PRESETS = tuple(PUBLIC_HOSTS)
_ALWAYS = ("@pip", "@npm", "@apt")
# The programs that show a need for each of the others. Some have hosts to which anyone can upload.
_PROGRAMS = {
    "@cargo": r"cargo|rustup|maturin",
    "@go": r"go\s+(?:-C\s+\S+\s+)?(?:build|generate|get|install|list|mod|run|test|tool|vet|work)",
    "@maven": r"mvn[dw]?|gradlew?",
    "@conda": r"conda|mamba|micromamba",
}
_TOOLS = {"cargo": "@cargo", "go": "@go", "maven": "@maven", "gradle": "@maven"}


def package_presets(script: str, tools: Collection[str] = ()) -> tuple[str, ...]:
    """The presets that a setup or a build step is granted, given its commands and its box's `tools`."""
    for_tools = set(map(_TOOLS.get, tools))
    wanted = (
        name
        for name, programs in _PROGRAMS.items()
        if name in for_tools or re.search(rf"(?<![\w.-])(?:{programs})(?![\w./-])", script)
    )
    return (*_ALWAYS, *wanted)


def preset_of(target: Target) -> str | None:
    """The preset to which a public host's web ports belong."""
    for name, hosts in PUBLIC_HOSTS.items():
        if any(HostRule(host, frozenset({80, 443})).matches(target) for host in hosts):
            return name
    return None
