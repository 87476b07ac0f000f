"""The box's own /proc/meminfo: its limit as the total, and what its processes hold as used."""

from __future__ import annotations

import os

# Programs expect these lines, and the box has nothing to say in them.
_UNUSED = """SwapCached Inactive Inactive(anon) Active(file) Inactive(file) Unevictable Mlocked SwapTotal
SwapFree Dirty Writeback Mapped Slab SReclaimable SUnreclaim PageTables""".split()  # noqa: SIM905


def render(total: int, private: int, shared: int) -> bytes:
    """The file's content. It always has the same length, so that it can be overwritten while it is read."""
    free, used = max(0, total - private - shared), min(total, private + shared)
    sizes = {"MemTotal": total, "MemFree": free, "MemAvailable": free, "Buffers": 0, "Cached": shared}
    sizes |= {"Active": used, "Active(anon)": used, "AnonPages": private, "Shmem": shared}
    sizes |= {"CommitLimit": total, "Committed_AS": used, **dict.fromkeys(_UNUSED, 0)}
    return "".join(f"{name + ':':<16}{size >> 10:>12} kB\n" for name, size in sizes.items()).encode()


def update(fd: int, total: int) -> None:
    """Measure the box, and write the result to `fd`."""
    from . import processes

    pages = 0
    for pid in (os.getpid(), *processes.all_pids()):
        fields = processes.read_proc(pid, "statm").split()
        # Resident pages, less those of files, which the kernel can take back.
        pages += int(fields[1]) - int(fields[2]) if fields else 0
    try:
        folder = os.statvfs("/dev/shm")
        shared = min(total, (folder.f_blocks - folder.f_bfree) * folder.f_frsize)
        os.pwrite(fd, render(total, min(total - shared, pages * os.sysconf("SC_PAGE_SIZE")), shared), 0)
    except OSError:
        pass
