"""Programs that are installed on the host outside its system folders, for use in a box."""

import functools
import re
import subprocess
from pathlib import Path

from support.programs import require

_PATH = "/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def with_programs(*programs):
    """The `mounts` and `env` of a box in which these programs can be run."""
    paths = [path for path in map(_locate, programs) if str(path.parent) not in _PATH.split(":")]
    mounts = {str(path.parent.parent): path.parent.parent for path in paths}
    for path in paths:
        # What scripts/_programs.sh unpacked is started by a script, which names its folder.
        if path.stat().st_size < 1 << 16 and (found := re.search(r"exec (\S+?)/usr/", path.read_text())):
            mounts[found[1]] = found[1]
    return {"mounts": mounts, "env": {"PATH": ":".join([*(str(path.parent) for path in paths), _PATH])}}


@functools.cache
def _locate(program):
    path = Path(require(program))
    if path.with_name("rustup").exists() and program == "cargo":
        # What rustup puts on PATH only chooses a toolchain.
        return Path(subprocess.check_output([path.with_name("rustup"), "which", program], text=True).strip())
    return path
