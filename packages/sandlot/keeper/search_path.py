"""Expanding `$PATH` in a command's PATH. Only the box knows its own, so it is asked, on any provider."""

import dataclasses
import os
import re
from collections.abc import Callable

from ..base.errors import SandlotError
from ..boxes.interface import Box, Command, Exit
from ..model.search_path import expand_path, uses_own_path
from ..model.spec import Spec

_QUESTION = 'printf "\\n%s\\n%s" "$HOME" "$PATH"'
_MAX_ANSWER = 256 << 10
_HOME = re.compile(r"(?<![^:])~(?=/)")


def without_relative_path(spec: Spec) -> Spec:
    """Return the spec for the provider, which must not replace the PATH that the user's one extends."""
    if not uses_own_path(spec.env.get("PATH", "")):
        return spec
    return dataclasses.replace(spec, env={name: value for name, value in spec.env.items() if name != "PATH"})


def needs_expanding(spec: Spec, command: Command) -> bool:
    return not command.helper and uses_own_path(command.env.get("PATH", spec.env.get("PATH", "")))


class SearchPath:
    """One box's own PATH and home folder, for each user that has needed them."""

    def __init__(self, before_command: Callable[[str], None]) -> None:
        self._before_command = before_command
        self._known: dict[str | None, tuple[str, str]] = {}

    async def expand(self, box: Box, spec: Spec, command: Command) -> Command:
        """Give a command its full PATH. As in bash, a folder that starts with `~/` is in the home folder."""
        user = command.user
        if user not in self._known:
            env = {name: value for name, value in spec.env.items() if name == "HOME"}
            question = Command(command=_QUESTION, cwd="/", env=env, user=user)
            self._before_command(_QUESTION)
            self._known[user] = await _ask(box, question)
        home, path = self._known[user]
        for value in (spec.env.get("PATH"), command.env.get("PATH")):
            if value is not None:
                path = expand_path(value, path)
        return dataclasses.replace(command, env={**command.env, "PATH": _HOME.sub(lambda _: home, path)})


async def _ask(box: Box, question: Command) -> tuple[str, str]:
    answer, running = b"", await box.start(question, confirm=False)
    try:
        while len(answer) <= _MAX_ANSWER:
            event = await running.read()
            if isinstance(event, Exit):
                if event.status or answer.count(b"\n") < 2 or b"\0" in answer:
                    break
                home, path = os.fsdecode(answer).split("\n")[-2:]
                return home, path
            answer += event.data if event.stream == "stdout" else b""
    except BaseException:
        await running.kill()
        raise
    await running.kill()
    raise SandlotError("The box's shell did not say what its PATH is. In env, give PATH in full.")
