"""The typer application: the built-in commands, and those of plugins."""

import signal
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import Annotated, Any

import typer

from ..base.errors import Unavailable
from ..config.flags import expand, refuse_repeats
from . import allow, audit, boxes, doctor, fetch, lifetime, processes, run, snapshots, transfer
from .arguments import Box, Command, completion
from .choose import choose
from .console import UsageError, one_line
from .copy import cp
from .habits import answer_for_option
from .review_command import review

_Command = Callable[..., Any] | typer.Typer
_COMMANDS: dict[str, _Command] = {
    "run": run.run_in_new_box,
    "create": boxes.create,
    "ls": boxes.ls,
    "exec": run.exec_in_box,
    "shell": boxes.shell,
    "ps": processes.ps,
    "logs": processes.logs,
    "attach": processes.attach,
    "write": processes.write,
    "kill": processes.kill,
    "cp": cp,
    "push": transfer.push,
    "pull": transfer.pull,
    "diff": transfer.diff,
    "apply": transfer.apply,
    "fetch": fetch.fetch,
    "review": review,
    "undo": transfer.undo,
    "snapshot": snapshots.snapshot,
    "snapshots": snapshots.snapshots,
    "rollback": snapshots.rollback,
    "fork": boxes.fork,
    "allow": allow.allow,
    "expose": boxes.expose,
    "start": boxes.start,
    "stop": lifetime.stop,
    "extend": lifetime.extend,
    "rm": boxes.rm,
    "gc": boxes.gc,
    "audit": audit.audit,
    "choose": choose,
    "doctor": doctor.doctor,
    "setup": doctor.setup,
    "completion": completion,
}


def run_app(arguments: list[str]) -> Any:
    """Parse `arguments` with typer, run the command, and return its exit code."""
    try:
        command = refuse_repeats(typer.main.get_command(make_app(arguments[0])))
        return command(arguments, prog_name="sandlot", standalone_mode=False)
    except typer.Abort:
        return 128 + signal.SIGINT
    except Exception as error:
        # A usage error. Its class is click's in some versions of typer, and private in others.
        if not hasattr(error, "format_message"):
            raise
        option = getattr(error, "option_name", None)
        message = answer_for_option(arguments[0], option) or error.format_message()
        raise UsageError(message if message.endswith((".", "?", ")")) else f"{message}.") from None


def make_app(wanted: str | None = None) -> typer.Typer:
    """Build the application. If `wanted` names a command, only that is added, which saves start-up time."""
    app = typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    added = (
        {} if wanted in _COMMANDS else {each.name: each for each in entry_points(group="sandlot.commands")}
    )
    names = list(dict.fromkeys([*_COMMANDS, *sorted(added)]))
    for name in [wanted] if wanted in names else names:
        if (command := _COMMANDS.get(name)) is None:
            _add_plugin(app, added[name])
        else:
            # `run.py` can't import typer, so the arguments of its commands are described here.
            described = {"box": Box, "command": Command} if name in ("run", "exec") else {}
            _add(app, name, command if isinstance(command, typer.Typer) else expand(command, **described))
    return app


def _add(app: typer.Typer, name: str, command: _Command) -> None:
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=name)
    else:
        app.command(name)(command)


def _add_plugin(app: typer.Typer, entry: EntryPoint) -> None:
    try:
        command = entry.load()
        # A signature that typer can't read would otherwise fail later, and take every command with it.
        trial = typer.Typer(add_completion=False)
        _add(trial, entry.name, command)
        typer.main.get_command(trial)
    except (Exception, SystemExit) as error:
        reason = str(error) if isinstance(error, ImportError) else repr(error)
        problem = Unavailable(
            one_line(f"The command {entry.name!r}, from {entry.module}, can't be loaded: {reason}")
        )

        def broken() -> None:
            raise problem

        needs_extra = isinstance(error, ImportError) and " extra." in reason
        summary = (
            "Needs an extra. Run it to see which." if needs_extra else "Can't be loaded. Run it to see why."
        )
        anything = {"ignore_unknown_options": True, "allow_extra_args": True, "help_option_names": []}
        app.command(entry.name, help=summary, context_settings=anything)(broken)
    else:
        _add(app, entry.name, command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from .. import __version__

        print(f"sandlot {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run commands in boxes: disposable, isolated computers for AI agents.

    Start with `sandlot doctor`, and then `sandlot run -- uname -a`.
    """
