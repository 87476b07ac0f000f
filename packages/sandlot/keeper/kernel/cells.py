"""Runs a cell's code: its last expression as its value, top-level `await`, magics, source in tracebacks."""

from __future__ import annotations
import __future__

import _signal  # type: ignore[import-not-found]
import ast
import builtins
import linecache
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from types import CodeType, FrameType
    from typing import Any

    from .magics import Magics

_CO_COROUTINE = 0x80


class CellExecutor:
    """Compiles and runs cells in one namespace."""

    def __init__(self) -> None:
        # The real `__main__`, so that pickle and multiprocessing find what cells define.
        main = sys.modules["__main__"] = type(sys)("__main__")
        self.namespace = vars(main)
        self._count = 0
        self._lines: list[str] = []
        self._flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self._loop: AbstractEventLoop | None = None
        self._magics: Magics | None = None

    def run(self, source: str) -> object:
        """Run a cell, and return the value of its last expression, or None."""
        self._count += 1
        source = source.lstrip("\ufeff").replace("\r\n", "\n")
        if source.lstrip("\n")[:1] in (" ", "\t"):
            import textwrap

            source = textwrap.dedent(source)
        self._lines = [line + "\n" for line in source.split("\n")]
        linecache.cache[self._name] = (len(source), None, self._lines, self._name)
        if self._magics and self._magics.reloader:
            self._magics.reloader.reload_changed()
        try:
            return self._run_end(source)
        finally:
            if self._magics and self._magics.reloader:
                self._magics.reloader.note_imports()

    def idle(self, fd: int) -> None:
        """Run the tasks that cells have left behind, until `fd` is readable."""
        loop = self._loop
        if loop is not None and not loop.is_closed():
            loop.add_reader(fd, loop.stop)
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt):
                # A task raised it, and keeps it for whoever awaits that task.
                pass
            finally:
                loop.remove_reader(fd)

    @property
    def _name(self) -> str:
        return f"<cell {self._count}>"

    def _run_end(self, source: str) -> object:
        """Run the current cell's last lines: all of them, or those below a cell magic."""
        first, _, body = _without_leading_comments(source).partition("\n")
        if first.startswith("%%") and first[2:3].isalpha():
            name, *rest = first[2:].split(None, 1)
            return self._load_magics().cell(name, "".join(rest).strip(), body)
        codes = self._compile("\n" * (len(self._lines) - 1 - source.count("\n")) + source)
        if any(code.co_flags & _CO_COROUTINE for code in codes):
            return self._run_in_loop(codes)
        return [eval(code, self.namespace) for code in codes][-1]

    def _load_magics(self) -> Magics:
        if self._magics is None:
            from . import magics, syntax

            self._magics = magics.Magics(self.namespace, self._run_end)
            setattr(builtins, syntax.CALL, self._magics.line)
        return self._magics

    def _parse(self, source: str) -> tuple[Any, list[str]]:
        """Return the syntax tree, and the lines of Python that it was made from."""
        flags, lines = self._flags | ast.PyCF_ONLY_AST, [line + "\n" for line in source.split("\n")]
        try:
            return compile(source, self._name, "exec", flags, dont_inherit=True), lines
        except SyntaxError:
            # No magic is valid Python, so what is valid Python is never touched.
            from . import syntax

            python = syntax.translate(lines)
            if python == lines:
                raise
        try:
            tree: Any = compile("".join(python), self._name, "exec", flags, dont_inherit=True)
        except SyntaxError as error:
            if error.lineno and syntax.CALL in (error.text or ""):
                error.text, error.offset = lines[min(error.lineno, len(lines)) - 1], None
            raise
        self._load_magics()
        syntax.point_at_lines(tree, lines)
        return tree, python

    def _compile(self, source: str) -> list[CodeType]:
        name = self._name
        tree, lines = self._parse(source)
        if "IPython" in source and not _is_installed("IPython"):
            from .ipython import ReplaceImports

            tree = ReplaceImports().visit(tree)
        last = tree.body[-1] if tree.body else None
        # As in Jupyter, a semicolon hides the value.
        has_value = isinstance(last, ast.Expr) and not _rest_of_line(last, lines).startswith(b";")
        expression = tree.body.pop().value if has_value else None
        codes = [compile(tree, name, "exec", self._flags, dont_inherit=True)]
        self._flags |= codes[0].co_flags & __future__.annotations.compiler_flag
        if expression is not None:
            codes.append(compile(ast.Expression(expression), name, "eval", self._flags, dont_inherit=True))
        return codes

    def _run_in_loop(self, codes: list[CodeType]) -> object:
        """Run a cell that awaits. The loop runs only for these, so that others can call `asyncio.run`."""
        import asyncio

        async def run_and_catch() -> tuple[object, BaseException | None]:
            try:
                for code in codes:
                    value = eval(code, self.namespace)
                    if code.co_flags & _CO_COROUTINE:
                        value = await value
                return value, None
            except BaseException as error:
                return None, error

        def on_interrupt(_: int, frame: FrameType | None) -> None:
            while frame and not frame.f_code.co_flags & _CO_COROUTINE:
                frame = frame.f_back
            if frame or deferred:
                raise KeyboardInterrupt
            # Raised in the loop's own code, it could lose a task's next step. So a callback raises it.
            deferred.append(loop.call_soon_threadsafe(_signal.default_int_handler, _signal.SIGINT, None))

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        loop = self._loop
        deferred: list[asyncio.Handle] = []
        asyncio.set_event_loop(loop)
        _signal.signal(_signal.SIGINT, on_interrupt)
        task = loop.create_task(run_and_catch())
        try:
            value, error = loop.run_until_complete(task)
        except BaseException as outside:
            # It came while the cell was waiting. The cancellation's traceback shows where.
            task.cancel()
            try:
                value, cancelled = loop.run_until_complete(task)
            except (asyncio.CancelledError, RuntimeError):
                # It had not begun yet, or had just ended and asked the loop to stop.
                value, cancelled = None, None
            error = outside.with_traceback(cancelled.__traceback__ if cancelled else None)
        finally:
            _signal.signal(_signal.SIGINT, _signal.default_int_handler)
            for handle in deferred:
                handle.cancel()
        if error is not None:
            raise error
        return value


def format_error(error: BaseException) -> str:
    """Format a traceback, without the kernel's own frames."""
    try:
        import traceback

        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith("<sandlot")]
        return "".join(report.format())
    except Exception:
        # A cell has broken the standard library, or left no memory.
        return f"{type(error).__name__}\n"


def _without_leading_comments(source: str) -> str:
    at = 0
    while source.startswith(("#", "\n"), at):
        at = source.find("\n", at) + 1 or len(source)
    return source[at:]


def _is_installed(package: str) -> bool:
    from importlib.util import find_spec

    return package in sys.modules or find_spec(package) is not None


def _rest_of_line(node: Any, lines: list[str]) -> bytes:
    line: str = lines[min(node.end_lineno, len(lines)) - 1]
    return line.encode()[node.end_col_offset :].lstrip()
