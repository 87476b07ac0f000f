"""Folders with a Dockerfile, and what was run to build them."""

import logging
import textwrap

from support import images

BASE = "FROM scratch AS base\nADD rootfs.tar /\n"
"""Two lines that make a stage of busybox, with no registry."""
_MORE_APPLETS = "chmod chown cut grep ls readlink sort tar tr wc"
_ACCOUNTS = {
    "etc/passwd": b"root:x:0:0::/root:/bin/sh\napp:x:1200:1300::/home/app:/bin/sh\n",
    "etc/group": b"root:x:0:\napp:x:1300:\nstaff:x:50:\n",
}


def rootfs():
    more = [images.link(f"bin/{name}", "busybox") for name in _MORE_APPLETS.split()]
    accounts = [images.entry(name, content) for name, content in _ACCOUNTS.items()]
    return images.tar([*images.busybox(), *more, *accounts, images.folder("tmp", 0o1777)])


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def project(folder, dockerfile, files=None, *, base=BASE):
    """Write a Dockerfile that starts with `base`, and the other files. Returns the Dockerfile's path."""
    if "rootfs.tar" in base and not (folder / "rootfs.tar").exists():
        write(folder, {"rootfs.tar": rootfs()})
    write(folder, {"Dockerfile": base + textwrap.dedent(dockerfile).lstrip("\n"), **(files or {})})
    return str(folder / "Dockerfile")


def steps_run(caplog):
    """The instructions that have been run since the last call, by the log."""
    found = [r.getMessage() for r in caplog.records if (r.name, r.levelno) == ("sandlot.build", logging.INFO)]
    caplog.clear()
    return [line.partition("] ")[2] for line in found]
