"""`sandlot run` and `sandlot exec`. Start-up time counts here, so nothing imports typer."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..api.process import Process
from ..api.sandbox import Sandbox
from ..base.durations import parse_duration
from ..base.errors import InvalidArgument, NotFound, SandboxGone, SandlotError
from ..config.box_flags import BoxFlags, parse_variable
from ..config.create_flags import IdentityFlags
from ..config.docker_flags import DockerFlags
from ..config.flags import flag, unique_pairs
from ..config.loader import load
from ..config.pulls import Pull
from ..model.results import Result
from .console import SANDLOT_FAILED, echo, echo_error, echo_json, echo_stderr
from .names import find_box, short_id
from .new_box import ContentFlags, create_box, describe, echo_created, preview_pushes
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
    detach: bool = flag(None, "Run the command in the background, and print its id for `logs`.", "-d")


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    """The flags that say how long the box of `run` lasts."""

    detach: bool = flag(None, "Run the command in the background, keep the box, and print its id.", "-d")
    rm: bool = flag(None, "Remove the box at the end. That is the default, unless it has a --name.")


def run_in_new_box(
    command: list[str],
    box_flags: BoxFlags,
    docker: DockerFlags,
    content: ContentFlags,
    flags: CommandFlags,
    on_exit: ChangeFlags,
    identity: IdentityFlags,
    life: RunFlags,
) -> int:
    """Run a command in a new temporary box.

    Output is streamed, piped input is forwarded, and sandlot exits with the command's exit code.
    """
    _ = flags.seconds  # Reject a bad --timeout before a box is created.
    box_flags = docker.added_to(box_flags)
    config = load(box_flags.config)
    keep = life.detach or (identity.name is not None and not life.rm)
    _check_run(content, on_exit, identity, life, keep=keep)
    pulls = list(dict.fromkeys([*config.pull, *content.pulls]))
    if content.dry_run:
        preview_pushes(box_flags, content, config)
        return 0
    needs_folder = on_exit.diff or on_exit.apply
    box, origins = create_box(
        box_flags, content, config=config, needs_folder=needs_folder, keep=keep, **identity.arguments()
    )
    with box:
        if life.detach:
            return _run_detached(box, command, flags, content)
        try:
            if box.pushed or pulls or content.json:
                # A box that stays still has the work.
                on_exit = dataclasses.replace(on_exit, discard=on_exit.discard or keep)
                exit_code = _run_with_files(box, origins, pulls, command, content, flags, on_exit)
            else:
                exit_code = _run_command(box, command, flags).exit_code
        finally:
            if keep:
                _stop(box)
        if box_flags.audit not in (None, "off"):
            echo_stderr(f"sandlot: for what it did, run: sandlot audit {box.id}")
    return exit_code


def _check_run(
    content: ContentFlags, on_exit: ChangeFlags, identity: IdentityFlags, life: RunFlags, *, keep: bool
) -> None:
    if life.detach and life.rm:
        raise InvalidArgument(
            "With -d the box stays, so leave out --rm. Use --ttl TIME, or `sandlot rm` later."
        )
    if life.detach and (on_exit.diff or on_exit.apply or content.pulls):
        raise InvalidArgument("With -d nothing waits for the end. Use `sandlot diff`, `apply` or `cp` later.")
    if content.json and on_exit.diff:
        raise InvalidArgument("--json and --diff both print to stdout. Leave one out.")
    if identity.idle_timeout and not keep:
        raise InvalidArgument("--idle-timeout is for a box that stays. Add -d, or use `sandlot create`.")


def _run_detached(box: Sandbox, command: list[str], flags: CommandFlags, content: ContentFlags) -> int:
    try:
        _spawn_detached(box, command, flags)
    except BaseException:
        box.destroy()
        raise
    echo_created(box, content)
    return 0


def _spawn_detached(
    box: Sandbox,
    command: list[str],
    flags: CommandFlags,
    env: dict[str, str] | None = None,
    user: str | None = None,
) -> Process:
    process = _spawner(box, command, flags, env, user)(pty=flags.tty, max_output=0)
    if not (flags.tty or flags.interactive):
        process.close_stdin()
    return process


def _stop(box: Sandbox) -> None:
    """Stop a named box whose command has ended, as Docker does. It may have been removed meanwhile."""
    with contextlib.suppress(SandboxGone, NotFound):
        box.stop()
        echo_stderr(f"sandlot: Without --rm, a named box stays. To remove it: sandlot rm {short_id(box.id)}")


def _run_with_files(
    box: Sandbox,
    origins: dict[str, str],
    pulls: Sequence[Pull],
    command: list[str],
    content: ContentFlags,
    flags: CommandFlags,
    on_exit: ChangeFlags,
) -> int:
    from .pulled import PulledWork
    from .pushed import PushedWork, ignoring_first_signal

    work = PushedWork(box, origins)
    pulled = PulledWork(box, pulls, overwrite=content.overwrite, cwd=flags.cwd)
    succeeded = False
    try:
        result = _run_command(box, command, flags, stdout=2 if on_exit.diff or content.json else 1)
        succeeded, exit_code = result.ok, result.exit_code
        if on_exit.diff or on_exit.apply:
            work.deliver(show=on_exit.diff, apply=on_exit.apply, succeeded=succeeded)
    except (SandlotError, OSError) as error:
        # Printed now, so that the hint on recovering the work comes last.
        echo_error(error)
        exit_code = SANDLOT_FAILED
    finally:
        with ignoring_first_signal():
            arrived = pulled.pull(succeeded=succeeded)
            saved = on_exit.discard or work.save_unapplied(pulled.arrived, pulled.left)
    exit_code = exit_code or (0 if arrived and saved else SANDLOT_FAILED)
    if content.json:
        echo_json(describe(box, pulled.reports) | {"exit_code": exit_code})
    return exit_code


def exec_in_box(box: str, command: list[str], flags: CommandFlags, extra: ExecFlags) -> int:
    """Run a command in an existing box, and exit with its exit code."""
    _ = flags.seconds  # Reject a bad --timeout before a stopped box is started.
    env = unique_pairs("--env", map(parse_variable, extra.env))
    if extra.workdir is not None:
        if flags.cwd is not None:
            raise InvalidArgument("--workdir and --cwd mean the same here. Leave one out.")
        flags = dataclasses.replace(flags, cwd=extra.workdir)
    with attach(box) as attached:
        if not extra.detach:
            return _run_command(attached, command, flags, env, user=extra.user).exit_code
        echo(_spawn_detached(attached, command, flags, env, extra.user).id)
        return 0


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


def _spawner(
    box: Sandbox, command: list[str], flags: CommandFlags, env: dict[str, str] | None, user: str | None
) -> Callable[..., Process]:
    if flags.tty:
        from .prompt import with_prompt

        command, for_prompt = with_prompt(command, box.name, box.id)
        env = for_prompt | (env or {})
    script = command[0] if len(command) == 1 else command
    return functools.partial(box.spawn, script, cwd=flags.cwd, env=env, user=user, timeout=flags.seconds)


def _run_command(
    box: Sandbox,
    command: list[str],
    flags: CommandFlags,
    env: dict[str, str] | None = None,
    stdout: int = 1,
    user: str | None = None,
) -> Result:
    spawn = _spawner(box, command, flags, env, user)
    result, interrupted = run_attached(spawn, tty=flags.tty, interactive=flags.interactive, stdout=stdout)
    for refusal in result.refusals:
        echo_stderr(refusal)
    if result.explanation and not (interrupted and result.reason == "signal"):
        echo_error(result.explanation)
    if result.hint:
        echo_error(result.hint)
    # A command that tidies up after Ctrl-C may exit with 0, and its work is still half done.
    return dataclasses.replace(result, reason="signal") if interrupted else result
