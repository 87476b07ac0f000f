"""`%sandbox` and `%%sandbox`."""

import atexit
import contextlib
import enum
import keyword
import shlex
import sys
import unicodedata
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import publish_display_data

from sandlot import Cell, Display, Result, Sandbox, SandlotError, printable
from sandlot.config import parse_duration, refuse_repeats

from . import _advice, _sanitize, _views
from ._commands import LineCommands
from ._live_output import LiveOutput, flush

_loaded: dict[InteractiveShell, "Magics"] = {}


class CellFailed(SandlotError):
    """The code in a `%%sandbox` cell failed, which stops "Run all" as any error does."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of the host's frames, which have nothing to do with it.
        return str(self).splitlines()


class Language(enum.StrEnum):
    """What a `%%sandbox` cell is written in."""

    bash = "bash"
    python = "python"


class Magics:
    """The two magics of one IPython shell."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self.commands = LineCommands(shell.user_ns)
        # A kernel sets `exit_now` while threads can still be started. IPython in a terminal does not.
        shell.observe(self._at_exit, "exit_now")
        atexit.register(self._at_exit)
        self._code = ""
        self._line_app, self._cell_app = _app(self.commands.all()), _app([self._run])

    def sandbox(self, line: str, cell: str | None = None) -> object:
        """`%sandbox COMMAND` manages the current box, and `%%sandbox [bash|python]` runs a cell in it.

        Both take `--help`.
        """
        with _short_errors():
            if cell is None:
                return _call(self._line_app, "%sandbox", _split_line(line) or ["status"])
            self._code = cell
            return _call(self._cell_app, "%%sandbox", _split_line(line))

    def _at_exit(self, *_: object) -> None:
        """Save the work in the magics' own box, before sandlot ends every box."""
        try:
            # Jupyter ends a kernel that has not exited within 2.5 s.
            self.commands.close_created(hurried=True)
        except (SandlotError, OSError, RuntimeError) as error:
            print(printable(f"sandlot: The box's work could not be saved: {error}"), file=sys.stderr)

    def _run(
        self,
        language: Annotated[Language, typer.Argument()] = Language.bash,
        box: Annotated[str | None, typer.Option(metavar="VARIABLE", help="Use this box.")] = None,
        timeout: Annotated[str | None, typer.Option(help="Such as 90s. By default there is none.")] = None,
        out: Annotated[str | None, typer.Option(metavar="VARIABLE", help="Keep the Result or Cell.")] = None,
        check: Annotated[bool, typer.Option(help="Raise CellFailed if it fails.")] = True,
        inputs: Annotated[
            list[str] | None,
            typer.Option("-i", "--input", metavar="NAME[,NAME]", help="Copy these variables into the box."),
        ] = None,
        outputs: Annotated[
            list[str] | None,
            typer.Option("-o", "--output", metavar="NAME[,NAME]", help="Copy these out of it afterwards."),
        ] = None,
    ) -> None:
        """Run this cell in the current box, which is made if there is none."""
        limit = None if timeout is None else parse_duration("--timeout", timeout)
        if out is not None and not out.isidentifier():
            raise UsageError(f"--out {out!r} can't be a variable's name.")
        namespace, going, coming = self._shell.user_ns, _names("-i", inputs), _names("-o", outputs)
        if (going or coming) and language is not Language.python:
            raise UsageError("-i and -o are for `%%sandbox python`. To keep a bash cell's result, use --out.")
        if undefined := [name for name in going if name not in namespace]:
            raise UsageError(f"-i {undefined[0]}: this notebook has no such variable.")
        if out in coming:
            raise UsageError(f"--out and -o would both set {out}. --out keeps the Cell, and -o a variable.")
        target = self.commands.find(box) if box else self.commands.current(make=True)
        outcome: Result | Cell
        if language is Language.python:
            outcome = _python(target, self._code, limit, {name: namespace[name] for name in going}, coming)
            failure = outcome.error or ""
            namespace.update(outcome.outputs)
        else:
            outcome, failure = _bash(target, self._code, limit)
        if out:
            namespace[out] = outcome
        message = _advice.about_ending(failure, outcome.notes, box)
        if check and not outcome.ok:
            raise CellFailed(message)
        if message:
            print(message, file=sys.stderr)


def _names(flag: str, lists: list[str] | None) -> list[str]:
    # Python normalises the names in its source in the same way.
    names = [unicodedata.normalize("NFKC", name.strip()) for each in lists or () for name in each.split(",")]
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(
                f"{flag} {name!r} can't be a variable's name. Write {flag} a,b or {flag} a {flag} b."
            )
    return names


def _bash(box: Sandbox, code: str, timeout: float | None) -> tuple[Result, str]:
    with contextlib.closing(LiveOutput()) as live:
        result = box.run(code, timeout=timeout, on_output=live.show)
    exited_badly = result.reason == "exited" and not result.ok
    return result, f"The command exited with code {result.exit_code}." if exited_badly else ""


def _python(
    box: Sandbox, code: str, timeout: float | None, inputs: dict[str, Any], outputs: list[str]
) -> Cell:
    with contextlib.closing(LiveOutput()) as live:
        cell = box.python(
            code, inputs=inputs, outputs=outputs, timeout=timeout, on_output=live.show, on_display=_publish
        )
    if cell.value is not None and not any(display.is_value for display in cell.displays):
        _publish(Display({"text/plain": cell.value}))
    return cell


def _publish(display: Display) -> None:
    flush()
    publish_display_data(_sanitize.bundle(display))  # type: ignore[no-untyped-call]


def _app(commands: list[Callable[..., object]]) -> typer.Typer:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    for command in commands:
        app.command()(command)
    return app


def _call(app: typer.Typer, name: str, words: list[str]) -> object:
    # Not its `main`, which would turn an interrupt into an exit code.
    command = refuse_repeats(typer.main.get_command(app))
    try:
        with command.make_context(name, words) as context:
            return command.invoke(context)
    except typer.Exit:
        return None
    except Exception as error:
        # typer keeps the class of these to itself.
        if explain := getattr(error, "format_message", None):
            raise UsageError(f"{explain()} See {name} --help.") from None
        raise


def _split_line(line: str) -> list[str]:
    """Split as a shell would. shlex's own comments may also begin in the middle of a word."""
    lexer: Any = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words = []
    try:
        while line[lexer.instream.tell() :].lstrip()[:1] not in ("", "#"):
            words.append(lexer.get_token())
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    return words


@contextlib.contextmanager
def _short_errors() -> Iterator[None]:
    """Make IPython show sandlot's errors as one line, without a traceback."""
    try:
        yield
    except (SandlotError, OSError, KeyboardInterrupt) as error:
        if not isinstance(error, CellFailed):
            line = printable(f"{type(error).__name__}: {str(error) or 'it was stopped.'}")
            vars(error)["_render_traceback_"] = line.splitlines
        raise


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Register the magics and the views. `%load_ext sandlot_notebook` calls this."""
    magics = _loaded[shell] = _loaded.get(shell) or Magics(shell)
    shell.register_magic_function(magics.sandbox, "line_cell")
    _views.register(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    """Remove the magics and the views, and close the box that the magics created."""
    _views.register(shell, remove=True)
    manager: Any = shell.magics_manager
    for table in manager.magics.values():
        table.pop("sandbox", None)
    if magics := _loaded.pop(shell, None):
        magics.commands.close_created()
