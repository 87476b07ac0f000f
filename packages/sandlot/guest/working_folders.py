"""Moving processes from a folder that has been rebuilt to its replacement.

A process whose working folder is the old one, or that has it open, would be left in a deleted folder. Only
the process itself can change that, so it is made to, with `ptrace`, as a debugger would. That is written for
x86-64 alone, and is left undone for a process that is being traced or has made itself unreadable.
"""

from __future__ import annotations

import ctypes
import os
import struct

from . import peek, processes
from .held_call import Call
from .pause import Stopped

_SYSCALL, _GET_REGISTERS, _SET_REGISTERS, _DETACH = 24, 12, 13, 17
_SEIZE, _GET_MASK, _SET_MASK = 0x4206, 0x420A, 0x420B
_MARK_SYSCALL_STOPS, _SYSCALL_STOP, _ALL_THREADS = 1, 0x85, 0x40000000
# Places in `user_regs_struct`.
_REGISTERS = "=27Q"
_RAX, _ORIG_RAX, _RIP, _CS, _ARGUMENTS = 10, 15, 16, 17, (14, 13, 12, 7, 9, 8)
_CODE_64, _INSTRUCTION = 0x33, b"\x0f\x05"
_OPEN, _CLOSE, _LSEEK, _MMAP, _MUNMAP, _CHDIR, _TGKILL, _DUP3 = 2, 3, 8, 9, 11, 80, 234, 292
_PAGE, _READ_WRITE, _PRIVATE_ANONYMOUS = 4096, 3, 0x22
# With a signal pending, this error makes the kernel start the call again.
_ERESTARTNOINTR = 513
_libc = ctypes.CDLL(None, use_errno=True)


class FolderUsers:
    """The processes that are in one of `folders`, or have one open."""

    def __init__(self, folders: set[bytes]) -> None:
        self._folders = folders
        self._links: dict[int, dict[str, bytes]] = {}

    def find(self, held: list[Call], stopped: Stopped) -> None:
        """Note them. One that is in a `held` call can't stop, so it leaves that call, to make it again."""
        if os.uname().machine != "x86_64":
            return
        for pid in processes.all_pids():
            links = {name: path for name, path in _links(pid).items() if path in self._folders}
            if not links:
                continue
            self._links[pid] = links
            for call in [call for call in held if os.path.exists(f"/proc/{pid}/task/{call.pid}")]:
                if not _libc.syscall(*map(ctypes.c_long, (_TGKILL, pid, call.pid, processes.SIGSTOP))):
                    held.remove(call)
                    call.answer(_ERESTARTNOINTR)
                    stopped.include(pid, call.pid)

    def reopen(self) -> None:
        """Put those whose folder has been replaced in the new one."""
        for pid, before in self._links.items():
            now = _links(pid)
            lost = {name: path for name, path in before.items() if now.get(name) == path + b" (deleted)"}
            # A filter of its own might kill it for these calls.
            if lost and _filters(pid) == _filters(os.getpid()):
                try:
                    with _Tracee(pid) as tracee:
                        for name, path in lost.items():
                            tracee.reopen(name, path)
                except OSError:
                    continue


def _links(pid: int) -> dict[str, bytes]:
    def read() -> dict[str, bytes]:
        names = ["cwd", *(f"fd/{number}" for number in os.listdir(f"/proc/{pid}/fd"))]
        return {name: os.readlink(f"/proc/{pid}/{name}".encode()) for name in names}

    try:
        return peek.as_owner(pid, read)
    except OSError:
        return {}


def _filters(pid: int) -> list[bytes]:
    return processes.read_proc(pid, "status").partition(b"Seccomp_filters:")[2].split()[:1]


class _Tracee:
    """A stopped process that makes system calls for the guest. Afterwards it is as it was, and stopped."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._registers = ctypes.create_string_buffer(struct.calcsize(_REGISTERS))
        self._mask = ctypes.create_string_buffer(8)
        self._changed = False
        self._memory = -1

    def __enter__(self) -> _Tracee:
        if processes.stat_fields(self._pid)[:1] != [b"T"]:
            raise ProcessLookupError
        self._seize()
        try:
            self._wait()
            self._ptrace(_GET_REGISTERS, 0, self._registers)
            self._ptrace(_GET_MASK, 8, self._mask)
            self._memory = peek.open_in(self._pid, "mem", os.O_RDWR)
            self._instruction = self._find_instruction()
            self._changed = True
            self._ptrace(_SET_MASK, 8, b"\xff" * 8)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._memory >= 0:
            os.close(self._memory)
        if self._changed:
            self._ptrace(_SET_REGISTERS, 0, self._registers)
            self._ptrace(_SET_MASK, 8, self._mask)
        self._ptrace(_DETACH, 0, 0)

    def reopen(self, name: str, path: bytes) -> None:
        """Make "cwd" or "fd/N" the folder that is now at `path`."""
        page = self._call(_MMAP, 0, _PAGE, _READ_WRITE, _PRIVATE_ANONYMOUS, -1, 0)
        try:
            os.pwrite(self._memory, path[: _PAGE - 1], page)
            if name == "cwd":
                self._call(_CHDIR, page)
                return
            number = int(name[3:])
            with open(peek.open_in(self._pid, f"fdinfo/{number}", os.O_RDONLY), "rb") as file:
                _, position, _, flags = file.read().split()[:4]
            new = self._call(_OPEN, page, int(flags, 8))
            self._call(_DUP3, new, number, int(flags, 8) & os.O_CLOEXEC)
            self._call(_CLOSE, new)
            if int(position):
                # Places in the old listing mean nothing in the new. Most folders are read in one call.
                self._call(_LSEEK, number, 0, os.SEEK_END)
        finally:
            self._call(_MUNMAP, page, _PAGE)

    def _seize(self) -> None:
        # Attaching goes by the real ids.
        owner, uid, gid = os.stat(f"/proc/{self._pid}"), os.getuid(), os.getgid()
        try:
            os.setresgid(owner.st_gid, -1, -1)
            os.setresuid(owner.st_uid, -1, -1)
            self._ptrace(_SEIZE, 0, _MARK_SYSCALL_STOPS)
        finally:
            os.setresuid(uid, -1, -1)
            os.setresgid(gid, -1, -1)

    def _find_instruction(self) -> int:
        """The address of a `syscall` instruction, in the code that the kernel gives every process."""
        with open(peek.open_in(self._pid, "maps", os.O_RDONLY), "rb") as file:
            spans = [line.split()[0].split(b"-") for line in file if line.endswith(b" [vdso]\n")]
        if spans and struct.unpack(_REGISTERS, self._registers.raw)[_CS] == _CODE_64:
            start, end = (int(address, 16) for address in spans[-1])
            offset = os.pread(self._memory, min(end - start, 16 * _PAGE), start).find(_INSTRUCTION)
            if offset >= 0:
                return start + offset
        raise ProcessLookupError

    def _call(self, number: int, *arguments: int) -> int:
        registers = list(struct.unpack(_REGISTERS, self._registers.raw))
        given = {_RAX: number, _ORIG_RAX: -1, _RIP: self._instruction, **dict(zip(_ARGUMENTS, arguments))}
        for place, value in given.items():
            registers[place] = value % (1 << 64)
        state = ctypes.create_string_buffer(struct.pack(_REGISTERS, *registers))
        self._ptrace(_SET_REGISTERS, 0, state)
        # It stops on its way into the call and on its way out, and perhaps for a SIGSTOP that was pending.
        stops = 0
        while stops < 2:
            self._ptrace(_SYSCALL, 0, 0)
            reason = self._wait()
            stops += reason == _SYSCALL_STOP
            if reason & 0xFF not in (_SYSCALL_STOP, processes.SIGSTOP):
                raise ProcessLookupError
        self._ptrace(_GET_REGISTERS, 0, state)
        result: int = struct.unpack_from("=q", state.raw, 8 * _RAX)[0]
        if -_PAGE < result < 0:
            raise OSError(-result, "")
        return result

    def _wait(self) -> int:
        # If it has died, its status is left for whoever waits for it.
        event = os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT | _ALL_THREADS)
        if event is None or event.si_code != os.CLD_TRAPPED:
            raise ProcessLookupError
        return event.si_status

    def _ptrace(self, request: int, address: int, data: object) -> None:
        given = ctypes.c_long(data) if isinstance(data, int) else data
        if _libc.ptrace(ctypes.c_long(request), self._pid, ctypes.c_long(address), given) < 0:
            raise OSError(ctypes.get_errno(), "")
