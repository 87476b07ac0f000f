"""Runs in the default box, before dpkg changes anything and before `apt-get update`: `dpkg-hook [DPKG_PID]`.

It is a script, and imports nothing of sandlot. It has no more rights than the command that started dpkg.
"""

import os
import re
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_DATABASE = Path("/var/lib/dpkg")
_HOST_STATUS = Path("/opt/sandlot/dpkg-status")
# The host's packages as they were when the box's database last followed them.
_LAST_HOST_STATUS = Path("/var/lib/sandlot/dpkg-status")


def follow_host() -> None:
    """Record what the host has installed, upgraded or removed since the box got a database of its own.

    The box sees those changes in /usr, except in the packages that it has installed or removed itself.
    """
    host_text = _HOST_STATUS.read_bytes()
    if not _LAST_HOST_STATUS.exists():
        _LAST_HOST_STATUS.parent.mkdir(parents=True, exist_ok=True)
        _keep_known_overrides()
    elif _LAST_HOST_STATUS.read_bytes() == host_text:
        return
    host, box = _paragraphs(host_text), _paragraphs((_DATABASE / "status").read_bytes())
    before = _paragraphs(_LAST_HOST_STATUS.read_bytes()) if _LAST_HOST_STATUS.exists() else dict(box)
    for name in host.keys() | before.keys():
        listing = _DATABASE / "info" / f"{name}.list"
        installed_here = listing.exists() and not listing.is_symlink()
        removed_here = name in before and name not in box
        if host.get(name) != before.get(name) and not installed_here and not removed_here:
            box[name] = host.get(name, b"")
    _replace(_DATABASE / "status", b"".join(text + b"\n\n" for text in box.values() if text))
    _replace(_LAST_HOST_STATUS, host_text)


def _keep_known_overrides() -> None:
    """Drop the owners that the host has and the box's own accounts lack, since dpkg would refuse to run."""
    users, groups = (re.findall(r"(?m)^[^:\n]+", _read(Path("/etc", name))) for name in ("passwd", "group"))
    rows = (line.split(" ", 2) for line in _read(_DATABASE / "statoverride").splitlines(keepends=True))
    known = (row for row in rows if (row[0] in users and row[1] in groups) or "#" in row[0] + row[1])
    _replace(_DATABASE / "statoverride", os.fsencode("".join(map(" ".join, known))))


def _paragraphs(status: bytes) -> dict[str, bytes]:
    found = {}
    for text in filter(bytes.strip, status.split(b"\n\n")):
        fields = dict(re.findall(rb"^(Package|Architecture|Multi-Arch): (.*)", text, re.MULTILINE))
        suffix = b":" + fields[b"Architecture"] if fields.get(b"Multi-Arch") == b"same" else b""
        found[os.fsdecode(fields[b"Package"] + suffix)] = text.strip(b"\n")
    return found


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.write_bytes(content)
    draft.chmod(0o644)
    draft.replace(path)


def take_over_for(action: str, arguments: list[str]) -> None:
    """Take over the host's files that dpkg is about to replace or remove.

    It makes a hard link to a file that it replaces, and changes the mode of a setuid file that it removes.
    Only the file's owner may do either, and no user of the box is the host's root.
    """
    words = [word for word in arguments if not word.startswith("-")]
    replaced: set[str] = set()
    packages: list[str] = []
    if action in ("install", "unpack"):
        for archive in _archives(words):
            packages += _output("dpkg-deb", "--field", archive, "Package").split()
            replaced.update(_contents(archive))
    elif action in ("remove", "purge"):
        selections = _output("dpkg", "--get-selections")
        packages = words + re.findall(r"^(\S+)\s+(?:deinstall|purge)$", selections, re.MULTILINE)
    listed = {path for package in packages for path in _listed(package)}
    lines = _read(_DATABASE / "diversions").splitlines()
    diverted = dict(zip(lines[::3], lines[1::3], strict=False))
    unmapped = [int(_read(Path(f"/proc/sys/kernel/overflow{kind}")) or 65534) for kind in ("uid", "gid")]
    for path in replaced | listed:
        for place in {path, diverted.get(path, path)}:
            try:
                status = os.lstat(place)
            except OSError:
                continue
            the_hosts = status.st_uid == unmapped[0] or status.st_gid == unmapped[1]
            needed = path in replaced or status.st_mode & (stat.S_ISUID | stat.S_ISGID)
            in_usr = the_hosts and needed and os.path.realpath(os.path.dirname(place)).startswith("/usr/")
            if in_usr and stat.S_ISREG(status.st_mode):
                _take_over(place, status)


def _archives(words: list[str]) -> Iterator[str]:
    for word in words:
        if os.path.isdir(word):
            yield from map(str, Path(word).rglob("*.deb"))
        elif os.path.isfile(word):
            yield word


def _contents(archive: str) -> list[str]:
    # The sums are optional, but far quicker to read than the whole archive.
    if sums := _output("dpkg-deb", "--info", archive, "md5sums"):
        return ["/" + line[34:].removeprefix("./") for line in sums.splitlines()]
    script = 'dpkg-deb --fsys-tarfile "$0" | tar --list --quoting-style=literal'
    return [
        os.path.join("/", name.removeprefix("./"))
        for name in _output("sh", "-c", script, archive).splitlines()
    ]


def _listed(package: str) -> list[str]:
    name = package.partition(":")[0]
    if not re.fullmatch(r"[\w.+-]+", name):
        return []
    lists = (_DATABASE / "info" / f"{name}.list", *(_DATABASE / "info").glob(f"{name}:*.list"))
    return [path for listing in lists for path in _read(listing).splitlines()]


def _take_over(path: str, status: os.stat_result) -> None:
    """Put a copy in a file's place. One that the box may not read becomes empty."""
    draft = f"{path}.sandlot-new"
    try:
        if os.access(path, os.R_OK):
            shutil.copyfile(path, draft)
        else:
            Path(draft).touch()
        os.chmod(draft, stat.S_IMODE(status.st_mode))
        os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.replace(draft, path)
    except OSError as error:
        # dpkg may not need it after all, and will fail with its own message if it does.
        print(f"sandlot: {path} can't be replaced: {error.strerror}", file=sys.stderr)
        if os.path.lexists(draft):
            os.unlink(draft)


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes()) if path.exists() else ""


def _output(*command: str) -> str:
    """Run a command. A damaged archive gives no output here, and is left for dpkg to report."""
    return os.fsdecode(
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    )


if __name__ == "__main__":
    # Anyone else may only be working on a database of their own, with --root.
    if os.access(_DATABASE, os.W_OK):
        follow_host()
        if sys.argv[1:]:
            command_line = _read(Path(f"/proc/{sys.argv[1]}/cmdline")).split("\0")[1:-1]
            take_over_for(os.environ.get("DPKG_HOOK_ACTION", ""), command_line)
        elif not (os.path.exists("/etc/apt/sources.list") or any(Path("/etc/apt").glob("sources.list.d/*"))):
            sys.exit('sandlot: apt has no sources. A box gets those of the host with network="@apt".')
