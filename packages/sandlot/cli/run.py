"""`sandlot run` and `sandlot exec`. Start-up time counts here, so nothing imports typer."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..api.sandbox import Sandbox
from ..base.durations import parse_duration
from ..base.errors import InvalidArgument, SandlotError
from ..config.box_flags import BoxFlags, parse_variable
from ..config.flags import flag, unique_pairs
from ..config.loader import load
from ..model.results import Result
from ..project.pushes import make_pushes
from .console import SANDLOT_FAILED, echo_error, echo_stderr
from .names import find_box
from .streams import run_attached


@dataclass(frozen=True, kw_only=True)
class CommandFlags:
    """The flags that say how a command runs."""

    cwd: str | None = flag("DIR", "The folder to start in.")
    timeout: str | None = flag("TIME", "Kill the command after this long, such as 90s or 2h.")
    tty: bool = flag(None, "Give the command a terminal. It can then send escape sequences to yours.", "-t")
    interactive: bool = flag(None, "Forward what you type. Piped input is always forwarded.", "-i")

    @property
    def seconds(self) -> float | None:
        return None if self.timeout is None else parse_duration("--timeout", self.timeout)


@dataclass(frozen=True, kw_only=True)
class ContentFlags:
    """The flags that say which files a new box starts with."""

    snapshot: str | None = flag("NAME", "Start with the files of this snapshot.")


@dataclass(frozen=True, kw_only=True)
class ChangeFlags:
    """The flags that say what happens to a temporary box's changes."""

    diff: bool = flag(None, "Print changes to the pushed folder as a patch. Other output goes to stderr.")
    apply: bool = flag(None, "Write those changes to your folder if the command succeeds.")
    discard: bool = flag(None, "Don't save a copy of changes that were not applied.")


@dataclass(frozen=True, kw_only=True)
class ExecFlags:
    """The flags that only `exec` has."""

    env: Sequence[str] = flag("NAME[=VALUE]", "Set an environment variable, or copy yours.", "-e", many=True)
    user: str | None = flag("USER[:GROUP]", "Run the command as this user, by name or number.", "-u")
    workdir: str | None = flag("DIR", "The same as --cwd.", "-w")
    detach: bool = flag(None, "Run the command in the background, and discard its output.", "-d")


def run_in_new_box(
    command: list[str], box_flags: BoxFlags, content: ContentFlags, flags: CommandFlags, on_exit: ChangeFlags
) -> int:
    """Run a command in a new temporary box.

    Output is streamed, piped input is forwarded, and sandlot exits with the command's exit code.
    """
    _ = flags.seconds  # Reject a bad --timeout before a box is created.
    box, origins = create_box(box_flags, content, needs_folder=on_exit.diff or on_exit.apply)
    with box:
        if box.pushed:
            exit_code = _run_on_pushed(box, origins, command, flags, on_exit)
        else:
            exit_code = _run_command(box, command, flags).exit_code
        if box_flags.audit not in (None, "off"):
            echo_stderr(f"sandlot: for what it did, run: sandlot audit {box.id}")
    return exit_code


def _run_on_pushed(
    box: Sandbox, origins: dict[str, str], command: list[str], flags: CommandFlags, on_exit: ChangeFlags
) -> int:
    from .pushed import PushedWork

    work = PushedWork(box, origins)
    try:
        result = _run_command(box, command, flags, stdout=2 if on_exit.diff else 1)
        if on_exit.diff or on_exit.apply:
            work.deliver(show=on_exit.diff, apply=on_exit.apply, succeeded=result.ok)
    except (SandlotError, OSError) as error:
        # Printed now, so that the hint on recovering the work comes last.
        echo_error(error)
        return SANDLOT_FAILED
    finally:
        saved = on_exit.discard or work.save_unapplied()
    return result.exit_code or (0 if saved else SANDLOT_FAILED)


def exec_in_box(box: str, command: list[str], flags: CommandFlags, extra: ExecFlags) -> int:
    """Run a command in an existing box, and exit with its exit code."""
    seconds, env = flags.seconds, unique_pairs("--env", map(parse_variable, extra.env))
    if extra.detach and (flags.tty or flags.interactive):
        raise InvalidArgument("--detach can't be used with -t or -i, since it takes no input.")
    if extra.workdir is not None:
        if flags.cwd is not None:
            raise InvalidArgument("--workdir and --cwd mean the same here. Leave one out.")
        flags = dataclasses.replace(flags, cwd=extra.workdir)
    with attach(box) as attached:
        if not extra.detach:
            return _run_command(attached, command, flags, env, user=extra.user).exit_code
        attached.spawn(
            _script(command), cwd=flags.cwd, env=env, user=extra.user, timeout=seconds, max_output=0
        ).close_stdin()
        return 0


def create_box(
    box_flags: BoxFlags, content: ContentFlags, *, needs_folder: bool = False, **options: Any
) -> tuple[Sandbox, dict[str, str]]:
    """Create a box with its files. If there are several `--push`es, also return each file's source."""
    arguments = box_flags.create_arguments()
    pushes = make_pushes(arguments.get("push"))
    if needs_folder and all(os.path.isfile(push.local) for push in pushes):
        raise InvalidArgument("--diff and --apply compare the box with a folder. Add --push DIR.")
    if "image" in arguments:
        from .build_progress import show_builds

        show_builds()
    box = Sandbox.create(**arguments, snapshot=content.snapshot, **options)
    try:
        if box.setup:
            echo_stderr(f"sandlot: {box.setup}")
        if not pushes:
            return box, {}
        from .pushed import check_pushes

        return box, check_pushes(box, pushes)
    except BaseException:
        box.destroy()
        raise


def attach(box: str, given: BoxFlags | None = None) -> Sandbox:
    """Attach to a box. A stopped one restarts, with the secrets that are `given` or in `sandlot.toml`."""
    given = given or BoxFlags()
    boxes = Sandbox.list()
    box_id = find_box(box, boxes)
    record = next((each for each in boxes if each.id == box_id), None)
    if record is None or record.state == "running" or not (record.secrets or given.secret):
        return Sandbox.attach(box_id)
    config = load(given.config)
    # The box knows each secret's hosts, so its name is enough.
    with_hosts = [
        f"{name}@{','.join(record.secrets[name])}" if name in record.secrets else name
        for name in given.secret
    ]
    known = tuple(each for each in config.secrets if each.name in record.secrets)
    references = dataclasses.replace(given, secret=with_hosts).secret_references(
        dataclasses.replace(config, secrets=known)
    )
    if missing := sorted(record.secrets.keys() - {each.name for each in references}):
        flags = " ".join(f"--secret {name}" for name in missing)
        raise InvalidArgument(
            f"That box has stopped, and secrets are never stored. Run: sandlot start {box} {flags}"
        )
    return Sandbox.attach(box_id, secrets=[each.read() for each in references])


def _script(command: list[str]) -> str | list[str]:
    return command[0] if len(command) == 1 else command


def _run_command(
    box: Sandbox,
    command: list[str],
    flags: CommandFlags,
    env: dict[str, str] | None = None,
    stdout: int = 1,
    user: str | None = None,
) -> Result:
    spawn = functools.partial(
        box.spawn, _script(command), cwd=flags.cwd, env=env, user=user, timeout=flags.seconds
    )
    result, interrupted = run_attached(spawn, tty=flags.tty, interactive=flags.interactive, stdout=stdout)
    for refusal in result.refusals:
        echo_stderr(refusal)
    if result.explanation and not (interrupted and result.reason == "signal"):
        echo_error(result.explanation)
    if result.hint:
        echo_error(result.hint)
    # A command that tidies up after Ctrl-C may exit with 0, and its work is still half done.
    return dataclasses.replace(result, reason="signal") if interrupted else result
