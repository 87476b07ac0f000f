"""Finding tasks that need set-uid programs. Those gain nothing in a box, so a model would just score 0."""

import os

from sandlot import AsyncSandbox, Unsupported, printable

IGNORE_VARIABLE = "SANDLOT_INSPECT_IGNORE_SETUID"
# Distributions ship these with the bit, so they say nothing about a task.
_USUAL = """
at bbsuid bwrap chage chfn chrome?sandbox chsh crontab exim4 expiry fusermount* gpasswd kismet_cap_* ksu
mount mount.* newgidmap newgrp newuidmap ntfs-3g pam_timestamp_check passwd ping ping6 pkexec pppd
rsh-redone-* sg su sudo sudo.* umount unix_chkpwd userhelper
"""
_LARGE_FOLDERS = ("/proc", "/sys", "/dev", "/lib", "/usr/lib*", "/usr/share", "/usr/include", "/var/lib")
# A box with no image has the host's.
_HOST_FOLDERS = ("/usr", "/bin", "/sbin", "/opt/sandlot")
_SEARCH = """
grep -q 'NoNewPrivs:.0' /proc/self/status && exit
grep -shE '^[^#D][^#]*[=:)] */' /etc/sudoers /etc/sudoers.d/*
find / -maxdepth 4 "$@"
"""


async def refuse_setuid(box: AsyncSandbox, service: str, *, has_image: bool) -> None:
    """Raise if the box has an unusual set-uid program, or a `sudo` rule that names a command."""
    if os.environ.get(IGNORE_VARIABLE) == "1" or box.info.isolation in ("process", "simulated"):
        return
    folders = _LARGE_FOLDERS if has_image else _LARGE_FOLDERS + _HOST_FOLDERS
    tests = [word for folder in folders for word in ("-path", folder, "-prune", "-o")]
    tests += ["-type", "f", "-perm", "-4000"]
    tests += [word for name in _USUAL.split() for word in ("!", "-name", name)]
    user = None if box.info.users == "none" else "root"
    result = await box.run(["sh", "-c", _SEARCH, "sh", *tests, "-print"], user=user, cwd="/", timeout=30)
    if found := result.stdout.splitlines():
        raise Unsupported(
            f"The service {service!r} has a set-uid program or a sudo rule that gains nothing in a box: "
            f"{printable('; '.join(found)[:300])}. A model could not use it, so run this task on Docker. "
            f"If the task does not depend on it, set {IGNORE_VARIABLE}=1."
        )
