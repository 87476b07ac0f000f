"""The default box's own dpkg database, and its settings for apt, dpkg and debconf."""

import glob
import os
import shlex
from pathlib import Path

from ....base import public_files
from .. import host_python, image_overlays
from . import public
from .packages import DATABASE, Package

# These match `dpkg_hook_main.py`.
_HOOK = f"{host_python.RUNTIME}/dpkg-hook"
_HOST_STATUS = f"{host_python.RUNTIME}/dpkg-status"

_FOLDERS = (
    *(f"{DATABASE}/{name}" for name in ("alternatives", "info", "parts", "triggers", "updates")),
    *(f"/etc/apt/{name}" for name in ("auth.conf.d", "keyrings", "preferences.d", "sources.list.d")),
    *("/var/lib/apt/lists/partial", "/var/cache/apt/archives/partial", "/var/cache/debconf", "/var/log/apt"),
)
_APT_CONF = f"""\
{image_overlays.APT_CONF}\
APT::Update::Pre-Invoke {{ "{_HOOK}"; }};
// Its progress bars would fill a command's output.
Dpkg::Use-Pty "false";
// As in Debian's container images, to keep snapshots small.
Acquire::Languages "none";
Acquire::GzipIndexes "true";
Dir::Cache::pkgcache "";
Dir::Cache::srcpkgcache "";
DPkg::Post-Invoke {{ "rm -f /var/cache/apt/archives/*.deb"; }};
"""
_DPKG_CFG = f"""\
pre-invoke=exec {_HOOK} $PPID
force-unsafe-io
# Nobody is there to answer a question about a configuration file.
force-confdef
force-confold
"""
_DEBCONF_CONF = """\
Config: configdb
Templates: templatedb
Frontend: noninteractive

Name: configdb
Driver: File
Mode: 600
Filename: /var/cache/debconf/config.dat

Name: templatedb
Driver: File
Mode: 644
Filename: /var/cache/debconf/templates.dat
"""


def write(base: Path, packages: list[Package], users: set[str], groups: set[str], info: str) -> None:
    """Write a database of `packages`. `info` is where the box sees the host's folder of that name."""
    root = base / "root"
    for folder in _FOLDERS:
        public.make_folder(root, folder)
    public.write(root, "/etc/apt/apt.conf.d/00sandlot", _APT_CONF)
    public.write(root, "/etc/dpkg/dpkg.cfg.d/sandlot", _DPKG_CFG)
    public.write(root, "/etc/debconf.conf", _DEBCONF_CONF)
    public.write(root, "/etc/perl/PgCommon.pm", image_overlays.POSTGRESQL_TOOLS.read_bytes())

    names = {package.name for package in packages}
    if "ca-certificates-java" in names:
        # Only root may read the host's, and without it Java is not told of new certificates.
        public.write(root, "/etc/default/cacerts", "cacerts_updates=yes\n")
    status = "".join(_paragraph(root, package) for package in packages)
    public.write(root, f"{DATABASE}/status", status)
    public.write(root, f"{DATABASE}/available", "")
    for name in ("arch", "diversions", "alternatives", "info/format"):
        public.copy(root, f"{DATABASE}/{name}")
    _write_overrides(root, users, groups)
    _write_triggers(root, names)
    public.make_folder(base / "opt", info.removeprefix(host_python.RUNTIME))
    # Copies would take 35 MB or more. dpkg replaces these files, and never writes to them.
    for name in os.listdir(f"{DATABASE}/info"):
        if name.rpartition(".")[0] in names:
            os.symlink(f"{info}/{name}", f"{root}{DATABASE}/info/{name}")

    command = host_python.find().guest_command
    python = shlex.join(command[: command.index("-c")])
    files = {
        _HOST_STATUS: status,
        f"{_HOOK}.py": Path(__file__).with_name("dpkg_hook_main.py").read_text("utf-8"),
        _HOOK: f'#!/bin/sh\nexec {python} {_HOOK}.py "$@"\n',
    }
    for path, content in files.items():
        public.write(base / "opt", path.removeprefix(host_python.RUNTIME), content, executable=path == _HOOK)


def _paragraph(root: Path, package: Package) -> str:
    # dpkg would take a missing file for one that was deleted on purpose, and never install it again.
    present = {path: md5 for path, md5 in package.conffiles.items() if os.path.lexists(f"{root}{path}")}
    fields = package.fields | {
        "Status": "install ok installed",
        "Conffiles": "".join(f"\n {path} {md5}" for path, md5 in present.items()),
        **dict.fromkeys(("Triggers-Pending", "Triggers-Awaited", "Config-Version"), ""),
    }
    lines = (
        f"{name}:{'' if value[0] == chr(10) else ' '}{value}\n" for name, value in fields.items() if value
    )
    return "".join(lines) + "\n"


def _write_overrides(root: Path, users: set[str], groups: set[str]) -> None:
    """Keep the owners that packages chose in /usr. dpkg refuses to run if one of them is unknown."""
    rows = (line.split(" ", 3) for line in public_files.read_text(f"{DATABASE}/statoverride").splitlines())
    kept = [row for row in rows if len(row) == 4 and row[0] in users and row[1] in groups]
    lines = (" ".join(row) + "\n" for row in kept if row[3].startswith("/usr/"))
    public.write(root, f"{DATABASE}/statoverride", "".join(lines))


def _write_triggers(root: Path, names: set[str]) -> None:
    public.write(root, f"{DATABASE}/triggers/Unincorp", "")
    for path in glob.glob(f"{DATABASE}/triggers/*"):
        lines = [] if path.endswith("/Unincorp") else public_files.read_text(path).splitlines()
        if kept := [line for line in lines if line.rpartition(" ")[2].partition("/")[0] in names]:
            public.write(root, path, "\n".join([*kept, ""]))
