"""What a box gets of each toolchain: a list of what it needs, so that no file of settings can slip in."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from .names import PROGRAMS, UV_PYTHON

_NPM = ("bin", "lib", "dist", "shims", "node_modules", "package.json", "index.js", "man", "docs")
_NODE_PROGRAMS = ("npm", "npx", "corepack", "yarn", "pnpm")
_NOT_STDLIB = re.compile(
    r"(site|dist)-packages|(site|user)customize.*|test|EXTERNALLY-MANAGED|.*\.(conf|cfg)"
)
_JAVA = (
    *("bin", "lib", "include", "jmods", "release", "jre/bin", "jre/lib"),
    *("conf/security/java.*", "conf/security/nss.cfg", "conf/security/policy"),
    *("conf/logging.properties", "conf/sound.properties", "conf/jaxp.properties"),
)
# The host's may name a private proxy, with its password.
_GO_ENV = "GOPROXY=https://proxy.golang.org,direct\nGOSUMDB=sum.golang.org\nGOTOOLCHAIN=auto\n"


@dataclass
class Contents:
    """One toolchain's files. The keys are paths in its folder in the box."""

    prefix: Path
    """The folder on the host that this one stands for."""
    parts: dict[str, Path] = field(default_factory=dict)
    """Files and folders of the host."""
    links: dict[str, str] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    archives: dict[str, Path] = field(default_factory=dict)
    """Zip files to unpack."""
    linked: list[Path] = field(default_factory=list)
    """Programs and modules whose shared libraries it needs too, if those are in `prefix`."""

    def add(self, *patterns: str, start: Path | None = None, at: str = "") -> None:
        """Add what these patterns match in `start`, or else in `prefix`, to the folder `at`."""
        start = start or self.prefix
        for pattern in patterns:
            self.parts |= {str(at / path.relative_to(start)): path for path in start.glob(pattern)}


def contents_of(tool: str, program: Path) -> Contents:
    """List a toolchain's files, given the real path of its main program. This blocks."""
    contents = Contents(program.parent.parent)
    _LISTERS["python" if tool.startswith(UV_PYTHON) else tool](contents, program)
    return contents


def _cargo(contents: Contents, program: Path) -> None:
    contents.add(*(f"bin/{name}" for name in (*PROGRAMS["cargo"], "rust-analyzer")))
    contents.linked += contents.parts.values()
    contents.add("lib/rustlib", "libexec/rust-analyzer-*", "lib/libLLVM*-rust-*")


def _node(contents: Contents, program: Path) -> None:
    contents.parts["bin/node"] = program
    contents.linked.append(program)
    contents.add("include/node")
    for name in _NODE_PROGRAMS:
        script = program.with_name(name).resolve()
        package = next((each for each in script.parents[:2] if (each / "package.json").is_file()), None)
        if script.is_file() and package and package.name in _NODE_PROGRAMS:
            place = f"lib/node_modules/{package.name}"
            contents.add(*_NPM, start=package, at=place)
            contents.links[f"bin/{name}"] = f"../{place}/{script.relative_to(package)}"


def _python(contents: Contents, program: Path) -> None:
    prefix = contents.prefix
    libraries = [found.parent for found in sorted(prefix.glob("lib*/python3*/os.py"))]
    stdlib = next((each for each in libraries if each.name == program.name), None)
    contents.parts[f"bin/{program.name}"] = program
    contents.linked.append(program)
    for folder in [stdlib] if stdlib else libraries[-1:]:
        wanted = (path for path in folder.iterdir() if not _NOT_STDLIB.fullmatch(path.name))
        contents.parts |= {str(path.relative_to(prefix)): path for path in wanted}
        contents.add(f"include/{folder.name}*", f"lib/lib{folder.name}*.so*")
        contents.texts[f"{folder.relative_to(prefix)}/site-packages/README.txt"] = (
            "Use a virtual environment.\n"
        )
        contents.linked += folder.glob("lib-dynload/*.so")
        wheels = [*folder.glob("ensurepip/_bundled/pip-*.whl"), *prefix.glob("share/python-wheels/pip-*.whl")]
        if wheels:
            contents.archives["pip"] = wheels[0]
        contents.links |= {f"bin/{name}": program.name for name in ("python", "python3", folder.name)}
    contents.links.pop(f"bin/{program.name}", None)


def _uv(contents: Contents, program: Path) -> None:
    contents.parts["bin/uv"] = program
    contents.add("uvx", start=program.parent, at="bin")


def _go(contents: Contents, program: Path) -> None:
    if not (contents.prefix / "pkg/tool").is_dir() and (contents.prefix / "go/pkg/tool").is_dir():
        # conda-forge keeps the programs apart from the rest.
        contents.prefix /= "go"
    contents.parts["bin/go"] = program
    contents.add("gofmt", start=program.parent, at="bin")
    contents.add("VERSION", "src", "lib", "api", "misc/wasm", "pkg/tool", "pkg/include", "pkg/linux_*")
    contents.texts["go.env"] = _GO_ENV


def _java(contents: Contents, program: Path) -> None:
    if contents.prefix.name == "jre" and (contents.prefix.parent / "bin/javac").exists():
        contents.prefix = contents.prefix.parent
    # Anything else is a wrapper in a folder such as ~/.local, whose `bin` and `lib` are not Java's.
    if (contents.prefix / "release").is_file() or (contents.prefix / "lib/modules").is_file():
        contents.add(*_JAVA)


def _maven(contents: Contents, program: Path) -> None:
    if (contents.prefix / "bin/m2.conf").exists():
        contents.add("bin/mvn*", "bin/m2.conf", "boot", "lib/*.jar", "lib/j*-native", "conf/logging")
        contents.texts["conf/settings.xml"] = "<settings/>\n"


def _gradle(contents: Contents, program: Path) -> None:
    if any(contents.prefix.glob("lib/gradle-*.jar")):
        contents.add("bin/gradle", "lib")


_LISTERS: dict[str, Callable[[Contents, Path], None]] = {
    "cargo": _cargo,
    "node": _node,
    "python": _python,
    "uv": _uv,
    "go": _go,
    "java": _java,
    "maven": _maven,
    "gradle": _gradle,
}
