"""One run of `sandlot claude`: get the project's box, start or rejoin the CLI there, and offer its work."""

import asyncio
import contextlib
import functools
import hashlib
import os
import select
import shlex
import stat
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandlot import (
    AsyncProcess,
    AsyncSandbox,
    Conflict,
    InvalidArgument,
    Process,
    Sandbox,
    SandboxGone,
    Secret,
    TransferReport,
    keep_out,
)
from sandlot.cli import connect, offer_work, say, terminal_size

from . import _project_boxes, _updates
from ._access import MEMORY, ModelAccess
from ._login import users_model_access
from ._project import Project
from ._project_boxes import LABEL, Claim, Stored
from ._project_servers import server_problems
from ._terminal_cli import LABELS, TerminalCli, delete_answer, is_printing, replay_answer

_LIMITS = {"cpus", "memory", "disk", "pids"}
# The arguments of `create` that a later run can still honour.
_CHANGEABLE = {"network", "secrets", "env", "ttl"}
_IDLE_TIMEOUT = 600
# As long as the CLI itself waits for piped input.
_INPUT_WAIT = 3


@dataclass
class Session:
    """The checked command line, and what happens for it."""

    project: Project
    arguments: Sequence[str]
    """For the CLI."""
    create: Mapping[str, Any]
    """The user's arguments for `Sandbox.create`."""
    include: Sequence[str]
    exclude: Sequence[str]
    name: str | None
    new: bool
    resume: bool
    detach: bool
    _notes: list[str] = field(default_factory=list)

    def run(self) -> int:
        """Return the CLI's exit code, or 0 if it was left running."""
        with contextlib.ExitStack() as stack:
            claim, box, process, has_pty = self._find_or_start(stack)
            name = shlex.quote(claim.name)
            folder = self.project.root / self.project.subfolder
            again = (
                f"sandlot claude {'.' if folder == Path.cwd() else shlex.quote(str(folder))} --name {name}"
            )
            stored = claim.read()
            can_show = not self.detach and (_has_terminal() or not has_pty)
            try:
                result = connect(process, tty=has_pty) if can_show else None
            except SandboxGone:
                if all(record.id != box.id for record in Sandbox.list()):
                    raise
                raise SandboxGone(
                    f"The box {name} has stopped, and keeps its work. To go on: {again}"
                ) from None
            if result is None:
                say(
                    f"Claude goes on in the box {name}.\n"
                    f"  {'Get its answer:' if not has_pty else 'Go back to it: '} {again}\n"
                    f"  See its work:   sandlot review {name}\n"
                    f"  Stop it:        sandlot stop {name}"
                )
                return 0
            # Without a terminal, this was the latest answer. One whose start was left out is still unread.
            if stored.answers and not (has_pty or process.skipped):
                folder_read = stored.answers.pop()
                claim.write(stored)
                delete_answer(box, folder_read)
            for line in filter(None, (*result.refusals, result.explanation)):
                say(line.removeprefix("sandlot "))
            if has_pty:
                # The CLI's last words are `claude --resume`, which finds nothing on this machine.
                say(f"The conversation is in the box. To resume it: {again}")
            if count := len(stored.answers):
                say(f"The box has {count} unread answer{'s' * (count > 1)}. To get the latest: {again}")
            offer_work(box, ".", prefix="claude")
            return result.exit_code

    @property
    def _push(self) -> dict[str, Any]:
        return self.project.push_arguments(self.include, self.exclude)

    @functools.cached_property
    def _access(self) -> ModelAccess:
        """The model, for a CLI that can be started. Going back to one that is running needs no key."""
        if not (self.arguments or _is_piped() or self.detach or _has_terminal()):
            raise InvalidArgument("Claude has no terminal here, so give it a task: add -p PROMPT.")
        if self.arguments == ["--print"] and not _is_piped():
            raise InvalidArgument("-p needs a prompt, after it or on standard input.")
        return users_model_access(self.create.get("env", {}), self.arguments)

    @functools.cached_property
    def _has_input(self) -> bool:
        """Whether something is piped in. Many callers pass a pipe that stays empty, or even open."""
        import fcntl
        import termios

        is_ready = _is_piped() and select.select([0], [], [], _INPUT_WAIT)[0]
        return bool(is_ready) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))

    def _find_or_start(self, stack: contextlib.ExitStack) -> tuple[Claim, Sandbox, Process, bool]:
        """Return a claim that lasts until `stack` ends, its box, its CLI, and whether that has a terminal."""
        for claim in _project_boxes.claims(self.project, name=self.name, new=self.new):
            with contextlib.ExitStack() as held:
                held.callback(claim.release)
                box = held.enter_context(self._attach(claim) if claim.record else self._create(claim))
                # A CLI that is running has the model's key, and listing takes time.
                listed = box.processes() if box.info.secrets else []
                cli = next((each for each in listed if each.running and each.labels == LABELS), None)
                if cli and (self.arguments or self._has_input):
                    if self.name is None:
                        self._note(f"Claude is still running in the box {claim.name}, so this gets another.")
                    continue
                if claim.record:
                    self._follow_flags(box, claim)
                stored = claim.read()
                if cli:
                    process, has_pty = box.process(cli.id), cli.pty
                elif (
                    stored.answers and self.resume and not (self.arguments or self.detach or self._has_input)
                ):
                    say(f"Claude has ended in the box {claim.name}. Run this again to go on with it.")
                    process, has_pty = replay_answer(box, stored.answers[-1]), False
                else:
                    can_type = not self._has_input if self.detach else _has_terminal()
                    has_pty = can_type and not is_printing(self.arguments)
                    with keep_out(self._access.real_keys):
                        starting = self._start(box.aio, stored, is_new=not claim.record, has_pty=has_pty)
                        process = Process(asyncio.run(starting))
                claim.write(stored)
                stack.push(held.pop_all())
                return claim, box, process, has_pty
        raise Conflict(f"Claude is running in the box {self.name}. Wait for it, or choose another --name.")

    def _create(self, claim: Claim) -> Sandbox:
        # The limit is sandlot's choice and not the user's, so like a default it may be approximate.
        defaults = {} if _LIMITS & self.create.keys() else {"memory": MEMORY, "approximate_limits": True}
        arguments = {"idle_timeout": _IDLE_TIMEOUT, **defaults, **self.create}
        keys = self._access.real_keys
        # A box can read its variables, and its record has them. The CLI gets placeholders for these.
        arguments["env"] = {
            name: value
            for name, value in self.create.get("env", {}).items()
            if not any(key.is_in(os.fsencode(value)) for key in keys)
        }
        arguments["push"] = [self._push, *self.create.get("push", ())]
        claim.write(Stored(_fingerprints(self.create)))
        with keep_out(keys):
            box = Sandbox.create(
                **arguments, keep=True, name=claim.name, labels={LABEL: str(self.project.root)}
            )
        if box.setup:
            say(box.setup)
        return box

    def _attach(self, claim: Claim) -> Sandbox:
        assert claim.record is not None
        given: list[Secret] = [
            each for each in self.create.get("secrets", ()) if each.name in claim.record.secrets
        ]
        missing = claim.record.secrets.keys() - {each.name for each in given}
        if missing and claim.record.state != "running":
            flags = " ".join(
                f"--secret {name}@{','.join(claim.record.secrets[name])}" for name in sorted(missing)
            )
            raise InvalidArgument(
                f"The box {claim.name} has stopped, and secrets are never stored. Add {flags}"
            )
        return Sandbox.attach(claim.record.id, secrets=given)

    def _follow_flags(self, box: Sandbox, claim: Claim) -> None:
        """Apply this run's flags to an existing box, or refuse those that only a new box can have."""
        made_with, network = claim.read().settings, self.create.get("network", [])
        changed = [name for name, value in _fingerprints(self.create).items() if made_with.get(name) != value]
        closed = [each for each in network if each.strip().lower() == "none"]
        if closed and box.info.network != "none":
            model = {host for secret in self._access.secrets for host in secret.hosts}
            changed += ["network"] * (box.info.network == "public" or not model.issuperset(box.info.network))
        if changed:
            raise InvalidArgument(
                f"The box {claim.name} was made with other settings for {', '.join(changed)}. "
                "Leave those out, or add --new to get another box."
            )
        if network and not closed:
            box.allow(network)
        if "ttl" in self.create:
            box.extend(self.create["ttl"])

    async def _start(self, box: AsyncSandbox, stored: Stored, *, is_new: bool, has_pty: bool) -> AsyncProcess:
        """Update the box, start the CLI, and note in `stored` what the next run must know."""
        head, unwatched = self.project.head(), self.detach and not has_pty
        piped = sys.stdin.buffer.read() if unwatched and self._has_input else b""
        env, subfolder = self.create.get("env", {}), self.project.subfolder
        cli = TerminalCli(box, self._access, self.arguments, subfolder, env)
        secrets = [each for each in self.create.get("secrets", ()) if each.name not in box.info.secrets]
        async with contextlib.AsyncExitStack() as stack:
            if is_new:
                update = _updates.Update()
                self._note_left_out(box.pushed[0])
                await cli.prepare(stack, secrets, self.project.author())
            else:
                # Side by side, since one waits mostly for the host and the other for the box.
                update, _ = await asyncio.gather(
                    _updates.update(box, self._push, switched=stored.head not in ("", head)),
                    cli.prepare(stack, secrets, {}),
                )
            for note in filter(None, [update.for_user, *await server_problems(box, subfolder, env)]):
                self._note(note)
            where = f"Claude works on a copy of {self.project}, in the box {box.name}."
            say(where)
            notes = [f"{where} Ctrl-Z leaves it running.", *self._notes]
            pty = has_pty and terminal_size()
            process = await cli.start(pty=pty, resume=self.resume, guidance=update.for_claude, notes=notes)
        stored.head = stored.head if update.on_old_branch else head
        stored.answers += [] if has_pty else [cli.answer_folder]
        if unwatched:
            # If the CLI has ended already, its answer says why.
            with contextlib.suppress(OSError, Conflict):
                await process.write(piped)
                await process.close_stdin()
        # A process blocks on output that its own handle has not read, and nobody reads a detached one's.
        return await box.process(process.id) if self.detach else process

    def _note_left_out(self, report: TransferReport) -> None:
        if report.secrets or report.refused:
            for line in str(report).splitlines()[1:]:
                self._note(line)
        if ".mcp.json" in report.ignored:
            self._note(
                "Git ignores .mcp.json, which may hold keys, so it is sent only with --include .mcp.json"
            )

    def _note(self, text: str) -> None:
        """Tell the user now, and again on the CLI's first screen, which hides this one."""
        say(text)
        self._notes.append(text)


def _is_piped() -> bool:
    return not stat.S_ISCHR(os.fstat(0).st_mode)


def _has_terminal() -> bool:
    return os.isatty(0) and os.isatty(1)


def _fingerprints(create: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
        for name, value in create.items()
        if name not in _CHANGEABLE
    }
