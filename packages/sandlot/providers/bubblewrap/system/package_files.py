"""Copies what the host's packages put in /etc and /var, as far as it is still as they shipped it.

Such a file says nothing about the host, except that the package is installed.
"""

import hashlib
import os
import re
from pathlib import Path

from ....base import public_files
from . import public
from .packages import Package

_UCF = "/var/lib/ucf"
# A box has its own settings for apt, dpkg and the loader. The rest hold logins, even in a company's package.
_NEVER = re.compile(
    r"/etc/(apt|dpkg/dpkg\.cfg\.d)/.*|/etc/ld\.so\.preload|.*/(pip\.conf|\.?npmrc|\.?netrc|.*\.key)"
)


def copy(root: Path, packages: list[Package], in_box: list[Package]) -> None:
    """Copy the files and folders of `packages`. Only those that are `in_box` get their services."""
    listed = {path for package in packages for path in package.paths}
    folders = {path for path in listed if os.path.isdir(path) and os.path.realpath(path) == path}
    for folder in folders:
        public.make_folder(root, folder)

    sums: dict[str, str] = {}
    for package in packages:
        if not all(path in folders or path in package.conffiles for path in package.paths):
            sums |= _sums(package.control_file("md5sums"))
        sums |= package.conffiles
    for package in set(packages) - set(in_box):
        for path in package.init_scripts:
            sums.pop(path, None)
    # Files that packages install through ucf, such as php.ini, are in its records instead of dpkg's.
    by_ucf = _sums(public_files.read_text(f"{_UCF}/hashfile"))
    copied = {path for path, md5 in (by_ucf | sums).items() if _copy_unchanged(root, path, md5)}
    for name in ("hashfile", "registry"):
        lines = public_files.read_text(f"{_UCF}/{name}").splitlines(keepends=True)
        public.write(root, f"{_UCF}/{name}", "".join(x for x in lines if copied.intersection(x.split())))

    present = copied | folders
    # What was shipped as a file may be a symlink now.
    shipped_links = listed - sums.keys()
    for folder in sorted(folders | {"/etc"}):
        _copy_symlinks(root, folder, shipped_links, present)


def _sums(text: str) -> dict[str, str]:
    found = re.findall(r"^([0-9a-f]{32}) +/?((?:etc|var)/.+)", text, re.MULTILINE)
    return {f"/{path}": md5 for md5, path in found}


def _copy_unchanged(root: Path, path: str, md5: str) -> bool:
    if not path.startswith(("/etc/", "/var/")) or _NEVER.fullmatch(path) or os.path.realpath(path) != path:
        return False
    content = public_files.read(path)
    if content is None or hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        return False
    if public.holds_credential(content):
        return False
    public.write(root, path, content, executable=os.access(path, os.X_OK))
    return True


def _copy_symlinks(root: Path, folder: str, shipped: set[str], present: set[str]) -> None:
    """Copy the links that packages ship, and those that turn on a packaged file, as in `conf.d`."""
    try:
        if os.stat(folder).st_mode & 0o005 != 0o005 or not public_files.is_reachable(folder):
            return
        with os.scandir(folder) as entries:
            links = {entry.path: os.readlink(entry) for entry in entries if entry.is_symlink()}
    except OSError:
        return
    for path, text in links.items():
        if not os.path.lexists(f"{root}{path}") and not _NEVER.fullmatch(path):
            target = os.path.normpath(os.path.join(folder, text))
            if path in shipped or target.startswith("/etc/alternatives/") or _enables(path, target, present):
                public.link(root, path, text)


def _enables(link: str, target: str, present: set[str]) -> bool:
    """Whether a link leads to a packaged file and has its name. Any other name was chosen on the host."""
    name, target_name = os.path.basename(link), os.path.basename(target)
    if target_name not in (name, re.sub(r"^[SK]?\d+-?", "", name)):
        return False
    return target in present or (target.startswith("/usr/share/") and public_files.read(target) is not None)
