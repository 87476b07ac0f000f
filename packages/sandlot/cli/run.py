"""`sandlot run` and `sandlot exec`. Start-up time counts here, so nothing imports typer."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..api.sandbox import Sandbox
from ..base.durations import parse_duration
from ..base.errors import InvalidArgument, SandlotError
from ..config.box_flags import BoxFlags, parse_variable
from ..config.flags import as_table, flag
from ..config.settings import load
from ..model.results import Result
from .output import OWN_FAILURE, complain, note
from .streams import follow


@dataclass(frozen=True, kw_only=True)
class CommandFlags:
    cwd: str | None = flag("DIR", "Where in the box to start.")
    timeout: str | None = flag("TIME", "Such as 90s or 2h. By default, none.")
    tty: bool = flag(None, "Give the command a terminal. Its escapes then reach yours.", "-t")
    interactive: bool = flag(None, "Pass on what you type, as well as piped input.", "-i")

    @property
    def seconds(self) -> float | None:
        return None if self.timeout is None else parse_duration("--timeout", self.timeout)


@dataclass(frozen=True, kw_only=True)
class ContentFlags:
    push: Sequence[str] = flag(
        "LOCAL[:DIR]", "Copy a file, or a folder's contents, into the box first.", many=True
    )
    snapshot: str | None = flag("NAME", "Start with the files of this snapshot.")


@dataclass(frozen=True, kw_only=True)
class ChangeFlags:
    diff: bool = flag(None, "Print a patch of what changed in --push's folder. Other output goes to stderr.")
    apply: bool = flag(None, "Write those changes to the folder, if the command succeeds.")
    discard: bool = flag(None, "Don't save the work that is left in --push's folder.")


@dataclass(frozen=True, kw_only=True)
class ExecFlags:
    env: Sequence[str] = flag("NAME[=VALUE]", "Set a variable, or pass on yours.", "-e", many=True)
    detach: bool = flag(None, "Leave the command running, and drop its output.", "-d")


def run(
    command: list[str], made: BoxFlags, content: ContentFlags, how: CommandFlags, then: ChangeFlags
) -> int:
    """Run a command in a fresh box, and exit with its exit code.

    Output is streamed, and piped input is passed on.
    """
    seconds = how.seconds
    if then.diff or then.apply:
        from .fresh import check_has_folder

        check_has_folder(content.push)
    box, origins = make(made, content)
    with box:
        if content.push:
            exit_code = _run_on_pushed(box, origins, command, how, then)
        else:
            exit_code = _see_through(box, command, how, seconds).exit_code
        if made.audit not in (None, "off"):
            note(f"sandlot: for what it did, run: sandlot audit {box.id}")
    return exit_code


def _run_on_pushed(
    box: Sandbox, origins: dict[str, str], command: list[str], how: CommandFlags, then: ChangeFlags
) -> int:
    from .fresh import Outcome

    outcome = Outcome(box, origins)
    try:
        result = _see_through(box, command, how, how.seconds, stdout=2 if then.diff else 1)
        if then.diff or then.apply:
            outcome.deliver(show=then.diff, apply=then.apply, succeeded=result.ok)
    except (SandlotError, OSError) as error:
        # Here, so that how to fetch the work is the last thing said.
        complain(error)
        return OWN_FAILURE
    finally:
        is_safe = then.discard or outcome.save_the_rest()
    return result.exit_code or (0 if is_safe else OWN_FAILURE)


def execute(box: str, command: list[str], how: CommandFlags, more: ExecFlags) -> int:
    """Run a command in a kept box, and exit with its exit code."""
    seconds, env = how.seconds, as_table("--env", map(parse_variable, more.env))
    if more.detach and (how.tty or how.interactive):
        raise InvalidArgument("--detach leaves nobody to type. Leave out -t and -i.")
    with attach(box) as attached:
        if not more.detach:
            return _see_through(attached, command, how, seconds, env=env).exit_code
        attached.spawn(_script(command), cwd=how.cwd, env=env, timeout=seconds, max_output=0).close_stdin()
        return 0


def make(made: BoxFlags, content: ContentFlags, **more: Any) -> tuple[Sandbox, dict[str, str]]:
    """A new box with its content, and which `--push` each file came from if there are several."""
    box = Sandbox.create(**made.create_arguments(), snapshot=content.snapshot, **more)
    if not content.push:
        return box, {}
    try:
        from .fresh import push_all

        return box, push_all(box, content.push)
    except BaseException:
        box.destroy()
        raise


def attach(box: str, given: BoxFlags | None = None) -> Sandbox:
    """A stopped box is started again, with the secrets that are `given` or in the user's settings."""
    given = given or BoxFlags()
    record = next((each for each in Sandbox.list() if box in (each.id, each.name)), None)
    if record is None or record.state == "running" or not (record.secrets or given.secret):
        return Sandbox.attach(box)
    config = load(given.config)
    # The box knows each secret's hosts, so its name is enough.
    spelled = [
        f"{name}@{','.join(record.secrets[name])}" if name in record.secrets else name
        for name in given.secret
    ]
    known = tuple(each for each in config.secrets if each.name in record.secrets)
    references = dataclasses.replace(given, secret=spelled).secret_references(
        dataclasses.replace(config, secrets=known)
    )
    if missing := sorted(record.secrets.keys() - {each.name for each in references}):
        flags = " ".join(f"--secret {name}" for name in missing)
        raise InvalidArgument(
            f"That box has stopped, and secrets are never stored. Run: sandlot start {box} {flags}"
        )
    return Sandbox.attach(box, secrets=[each.read() for each in references])


def _script(command: list[str]) -> str | list[str]:
    return command[0] if len(command) == 1 else command


def _see_through(
    box: Sandbox,
    command: list[str],
    how: CommandFlags,
    seconds: float | None,
    *,
    env: dict[str, str] | None = None,
    stdout: int = 1,
) -> Result:
    result, interrupted = follow(
        lambda pty: box.spawn(_script(command), cwd=how.cwd, env=env, pty=pty, max_output=0, timeout=seconds),
        tty=how.tty,
        typed=how.interactive,
        stdout=stdout,
    )
    for refusal in result.refusals:
        note(refusal)
    if result.explanation and not (interrupted and result.reason == "signal"):
        complain(result.explanation)
    # A command that tidies up after Ctrl-C may exit with 0, and its work is still half done.
    return dataclasses.replace(result, reason="signal") if interrupted else result
