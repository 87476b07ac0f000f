"""A list of the files in a box that could be someone's work, to tell later which of them have changed."""

import json
import math
import posixpath

from ..audit.activity import internal
from ..base.errors import SandboxGone, SandlotError
from .sandbox import Sandbox

Stamps = dict[str, tuple[int, float]]
"""The size and modification time of each file, by its absolute path."""

_MAX_LISTING = 64 << 20
_TIMEOUT = 120
# It leaves out the system's programs, installed packages, caches, mounts, and what `allow` writes.
_PROGRAM = r"""
import json, os, re, sys
skipped = re.compile(
    r"/(proc|sys|dev|run|usr|s?bin|lib(x?32|64)?|opt/(sandlot|venv)|etc/(apt|ssl))$"
    r"|/var/(cache|log|lib/(apt|dpkg))$"
    r"|/etc/(.*/)?(pip\.conf|uv\.toml|npmrc)$"
    r"|.*/(__pycache__|\.cache|\.npm|\.pki|node_modules|(site|dist)-packages|\.local/etc|\.config/go)$"
)
venv = re.compile(r"bin|etc|include|lib(64)?|share|pyvenv\.cfg|CACHEDIR\.TAG|\.gitignore|\.lock")
found, folders, seen = {}, ["/", sys.argv[1]], set()
while folders:
    folder = folders.pop()
    try:
        if folder in seen or (folder != "/" and os.statvfs(folder).f_flag & os.ST_RDONLY):
            continue
        seen.add(folder)
        entries = list(os.scandir(folder))
    except OSError:
        continue
    names = [each.name for each in entries if folder != sys.argv[1]]
    if "pyvenv.cfg" in names:
        entries = [each for each in entries if not venv.fullmatch(each.name)]
    elif "CACHEDIR.TAG" in names:
        continue
    for each in entries:
        try:
            if skipped.match(each.path):
                continue
            if each.is_dir(follow_symlinks=False):
                folders.append(each.path)
            elif each.is_symlink() or each.is_file():
                status = each.stat(follow_symlinks=False)
                if status.st_ctime < float(sys.argv[2]):
                    found[each.path] = status.st_size, status.st_mtime
        except OSError:
            continue
json.dump(found, sys.stdout)
"""


def list_files(box: Sandbox, *, before: float = math.inf) -> Stamps | None:
    """List the whole box, or only its working folder if it has no Python or no files of its own.

    Returns None if they can't be listed, for example because there are too many. In the whole box, `before`
    leaves out the files that were written or moved since then, whatever time they were given.
    """
    try:
        with internal("list the box's files"):
            if box.info.isolation != "process" and "python" in box.info.capabilities:
                user = "root" if box.info.users != "none" else None
                command = ["python", "-I", "-S", "-c", _PROGRAM, box.workdir, str(before)]
                result = box.run(command, cwd="/", user=user, timeout=_TIMEOUT, max_output=_MAX_LISTING)
                listed = json.loads(result.check().stdout).items()
            else:
                found = box.files.glob("{*,.*}", any_depth=True)
                listed = [(each.path, (each.size, each.mtime)) for each in found if not each.is_dir]
        return {
            posixpath.normpath(posixpath.join(box.workdir, path)): (int(size), float(time))
            for path, (size, time) in listed
        }
    except SandboxGone:
        raise
    except (SandlotError, OSError, ValueError, TypeError, AttributeError, OverflowError):
        return None
