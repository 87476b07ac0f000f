"""The packages that dpkg has installed on the host, and which of them count as installed in a box."""

import functools
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from ....base import public_files

DATABASE = "/var/lib/dpkg"
_FIELD = re.compile(r"^([\w-]+):[ \t]*(.*(?:\n[ \t].*)*)", re.MULTILINE)
_IN_ETC_OR_VAR = re.compile(r"\n(/(?:etc|var)/.+)")
_STARTS_AT_BOOT = re.compile(r"^# *Default-Start:.*2", re.MULTILINE)
_MAKES_ACCOUNT = re.compile(
    r"^[^#\n]*\b(?:adduser|addgroup|useradd|groupadd|systemd-sysusers) ", re.MULTILINE
)


@dataclass(eq=False)
class Package:
    """One paragraph of dpkg's status file."""

    fields: dict[str, str]

    @property
    def name(self) -> str:
        """Its name in the database's file names and triggers."""
        same = self.fields.get("Multi-Arch") == "same"
        return self.fields["Package"] + (f":{self.fields.get('Architecture')}" if same else "")

    @functools.cached_property
    def conffiles(self) -> dict[str, str]:
        """Each configuration file's path, and the MD5 sum that it had in the package."""
        lines = re.findall(r"^ ?(/.+) ([0-9a-f]{32})$", self.fields.get("Conffiles", ""), re.MULTILINE)
        return dict(lines)

    @property
    def init_scripts(self) -> list[str]:
        return [path for path in self.conffiles if path.startswith("/etc/init.d/")]

    @functools.cached_property
    def paths(self) -> list[str]:
        """The files and folders that it has in /etc and /var."""
        return _IN_ETC_OR_VAR.findall(self.control_file("list"))

    def control_file(self, kind: str) -> str:
        # `installed` has checked the folder, and there are thousands of these.
        try:
            with open(f"{DATABASE}/info/{self.name}.{kind}", "rb") as file:
                return os.fsdecode(file.read()) if os.fstat(file.fileno()).st_mode & 0o004 else ""
        except OSError:
            return ""

    def relations(self, *names: str) -> list[frozenset[str]]:
        """The packages that these fields name. Each item is a set of alternatives."""
        items = ",".join(self.fields.get(name, "") for name in names).split(",")
        return [frozenset(re.findall(r"(?:^|\|)\s*([^\s:(|]+)", item)) for item in items if item.strip()]

    @functools.cached_property
    def provides(self) -> set[str]:
        return {self.fields["Package"]}.union(*self.relations("Provides"))


def installed() -> list[Package]:
    """List the host's packages. There are none unless it is of Debian's family."""
    if not os.path.exists("/etc/debian_version") or public_files.read(f"{DATABASE}/info/format") is None:
        return []
    paragraphs = (
        dict(_FIELD.findall(text)) for text in public_files.read_text(f"{DATABASE}/status").split("\n\n")
    )
    present = (" installed", " triggers-pending", " triggers-awaited")
    return [Package(fields) for fields in paragraphs if fields.get("Status", "").endswith(present)]


def without_servers(packages: list[Package]) -> list[Package]:
    """Leave out servers, and what depends on them.

    Installing a server makes its keys, its database and their owners, and a box gets none of the host's. If
    it counted as installed, `apt-get install postgresql` would do nothing, and leave no cluster. Servers
    that the system itself depends on, such as D-Bus, stay.
    """
    needed_by: dict[str, list[tuple[Package, frozenset[str]]]] = defaultdict(list)
    for package in packages:
        for alternatives in package.relations("Depends", "Pre-Depends"):
            for name in alternatives:
                needed_by[name].append((package, alternatives))
    providers = Counter(name for package in packages for name in package.provides)
    left_out: set[Package] = set()

    for server in filter(_is_server, packages):
        lost: set[Package] = set()
        remaining, pending = providers.copy(), [server]
        while pending:
            package = pending.pop()
            if package not in lost and package not in left_out:
                lost.add(package)
                remaining.subtract(package.provides)
                for name in package.provides:
                    pending += [
                        other for other, anyof in needed_by[name] if not any(map(remaining.get, anyof))
                    ]
        if not any(map(_is_part_of_the_system, lost)):
            left_out |= lost
            providers = remaining
    return [package for package in packages if package not in left_out]


def _is_server(package: Package) -> bool:
    return any(_STARTS_AT_BOOT.search(public_files.read_text(path)) for path in package.init_scripts) or any(
        _MAKES_ACCOUNT.search(package.control_file(kind)) for kind in ("preinst", "postinst")
    )


def _is_part_of_the_system(package: Package) -> bool:
    fields = package.fields
    return (
        "yes" in (fields.get("Essential"), fields.get("Protected"))
        or fields.get("Priority") in ("required", "important", "standard")
        or fields.get("Section", "").rpartition("/")[2] == "libs"
    )
