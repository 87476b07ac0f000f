"""Runs a cell's code, with its last expression as its value, top-level `await`, and source in tracebacks."""

from __future__ import annotations
import __future__

import _signal  # type: ignore[import-not-found]
import ast
import linecache
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from types import CodeType, FrameType
    from typing import Any

_CO_COROUTINE = 0x80


class CellExecutor:
    """Compiles and runs cells in one namespace."""

    def __init__(self) -> None:
        # The real `__main__`, so that pickle and multiprocessing find what cells define.
        main = sys.modules["__main__"] = type(sys)("__main__")
        self.namespace = vars(main)
        self._count = 0
        self._flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self._loop: AbstractEventLoop | None = None

    def run(self, source: str) -> object:
        """Run a cell, and return the value of its last expression, or None."""
        codes = self._compile(source)
        if any(code.co_flags & _CO_COROUTINE for code in codes):
            return self._run_in_loop(codes)
        return [eval(code, self.namespace) for code in codes][-1]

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

    def _compile(self, source: str) -> list[CodeType]:
        self._count += 1
        name = f"<cell {self._count}>"
        source = source.lstrip("\ufeff").replace("\r\n", "\n")
        if source.lstrip("\n")[:1] in (" ", "\t"):
            import textwrap

            source = textwrap.dedent(source)
        lines = [line + "\n" for line in source.split("\n")]
        linecache.cache[name] = (len(source), None, lines, name)
        tree: Any = compile(source, name, "exec", self._flags | ast.PyCF_ONLY_AST, dont_inherit=True)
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


def _rest_of_line(node: Any, lines: list[str]) -> bytes:
    line: str = lines[min(node.end_lineno, len(lines)) - 1]
    return line.encode()[node.end_col_offset :].lstrip()
