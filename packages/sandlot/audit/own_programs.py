"""Recognises sandlot's own commands among the programs that a box reports."""

from collections import deque
from collections.abc import Sequence
from typing import Literal

# A command that fails to start is never reported.
_MAX_EXPECTED = 100
_MAX_PIDS = 1000


class OwnPrograms:
    """Matches each of sandlot's commands with one report, and follows the children of its helpers."""

    def __init__(self) -> None:
        self._expected: deque[tuple[str, bool]] = deque(maxlen=_MAX_EXPECTED)
        self._helper_pids: deque[object] = deque(maxlen=_MAX_PIDS)

    def expect(self, command: str | Sequence[str], *, is_helper: bool) -> None:
        """Note a command before it starts. A helper's children are sandlot's too, and a CLI's are not."""
        self._expected.append((command if isinstance(command, str) else " ".join(command), is_helper))
        # A script that wraps a CLI passes its arguments on, and those may hold a prompt.
        if not is_helper and list(command[:2]) == ["sh", "-c"] and command[4:] and '"$@"' in command[2]:
            self.expect(command[4:], is_helper=False)

    def match(
        self, argv: list[str], pid: object, parent: object, *, is_cut: bool
    ) -> Literal["command", "child"] | None:
        """Say whether a program that has started is an expected command, or descends from a helper."""
        # A box could send anything as a pid.
        pid = pid if type(pid) is int and pid.bit_length() < 32 else None
        if pid in self._helper_pids:
            # The number may be another process's by now.
            self._helper_pids.remove(pid)
        if parent is not None and parent in self._helper_pids:
            self._helper_pids.append(pid)
            return "child"
        text = " ".join(argv[3:] if argv[1:3] == ["-c", "--"] else argv)
        for command, is_helper in self._expected if text else ():
            if command.startswith(text) if is_cut else command == text:
                self._expected.remove((command, is_helper))
                self._helper_pids.extend([pid] * is_helper)
                return "command"
        return None
