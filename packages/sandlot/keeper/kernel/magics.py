"""The IPython magics that notebooks commonly use. Any other is refused by name."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import re
import runpy
import shlex
import sys
import tempfile
import time
import timeit

from . import shell
from .autoreload import Reloader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_PROGRAMS = ("cat", "cp", "ls", "mkdir", "mv", "rm", "rmdir")
# The rest of their line is Python, in which braces mean something else.
_NOT_EXPANDED = ("time", "timeit", "config")
_TIMEIT_OPTION = re.compile(r"-([nr]) *(\d+)\s*")


class UsageError(Exception):
    """A magic is unknown, or was given something that it does not take."""

    __module__ = "builtins"


class _Captured:
    """What a cell printed under `%%capture`."""

    stdout = stderr = ""

    def show(self) -> None:
        print(self.stdout + self.stderr, end="")

    __call__ = show


class Magics:
    """Runs magics. `_line_NAME` is `%NAME`, and `_cell_NAME` is `%%NAME`."""

    def __init__(self, namespace: dict[str, Any], run_python: Callable[[str], object]) -> None:
        self._namespace = namespace
        self._run_python = run_python
        self._locals: Any = namespace
        self._previous_folder = "."
        self.reloader: Reloader | None = None

    def line(self, name: str, rest: str) -> object:
        """Run a line magic, or a `!` line. Translated code calls this."""
        self._locals = sys._getframe(1).f_locals
        if name.startswith("%"):
            raise UsageError(f"%{name} must be the first line of its cell.")
        if name not in _NOT_EXPANDED:
            rest = shell.expand(rest, {**self._namespace, **self._locals})
        _flush()
        if name == "!!":
            self._namespace["_exit_code"], lines = shell.capture(rest)
            return lines
        if name == "!" or name in _PROGRAMS:
            self._namespace["_exit_code"] = shell.run(rest if name == "!" else f"{name} {rest}")
            return None
        return self._find("line", name)(rest)

    def cell(self, name: str, rest: str, body: str) -> object:
        self._locals = self._namespace
        if name not in _NOT_EXPANDED:
            rest = shell.expand(rest, dict(self._namespace))
        return self._find("cell", name)(rest, body)

    def _find(self, kind: str, name: str) -> Any:
        prefix, sign = f"_{kind}_", "%" if kind == "line" else "%%"
        if hasattr(self, prefix + name):
            return getattr(self, prefix + name)
        known = [each[len(prefix) :] for each in dir(self) if each.startswith(prefix)]
        listed = ", ".join(sign + each for each in sorted([*known, *(_PROGRAMS if kind == "line" else ())]))
        raise UsageError(f"{sign}{name} is not available: a box's Python is not IPython. It has {listed}.")

    def _line_pip(self, rest: str) -> None:
        shell.pip(rest)

    def _line_matplotlib(self, rest: str) -> None:
        if _words(rest) not in ([], ["inline"]):
            print("[Figures are shown as images, as with %matplotlib inline.]", file=sys.stderr)

    def _line_config(self, rest: str) -> None:
        if not rest.startswith(("InlineBackend.", "Completer.", "IPCompleter.")):
            raise UsageError("%config can't change this: a box's Python is not IPython. Remove the line.")

    def _line_load_ext(self, rest: str) -> None:
        if _words(rest) != ["autoreload"]:
            raise UsageError("A box's Python is not IPython, and its only extension is autoreload.")

    _line_reload_ext = _line_load_ext

    def _line_autoreload(self, rest: str) -> None:
        mode = " ".join(_words(rest))
        if mode not in ("0", "off", "2", "all", "3", "complete"):
            raise UsageError("Use `%autoreload 2` to reload changed modules before each cell, or 0 to stop.")
        self.reloader = None if mode in ("0", "off") else self.reloader or Reloader()

    def _line_pwd(self, rest: str) -> str:
        return os.getcwd()

    def _line_cd(self, rest: str) -> None:
        words = _words(rest)
        folder = " ".join(word for word in words if word != "-q") or "~"
        try:
            leaving = os.getcwd()
        except FileNotFoundError:
            leaving = self._previous_folder
        os.chdir(self._previous_folder if folder == "-" else os.path.expanduser(folder))
        self._previous_folder = leaving
        if "-q" not in words:
            print(os.getcwd())

    def _line_env(self, rest: str) -> object:
        if not rest:
            return dict(os.environ)
        name, *value = re.split(r"\s*=\s*|\s+", rest, maxsplit=1)
        if value:
            os.environ[name] = value[0]
            print(f"env: {name}={value[0]}")
            return None
        if name not in os.environ:
            raise UsageError(f"The environment has no variable {name}.")
        return os.environ[name]

    _line_set_env = _line_env

    def _line_run(self, rest: str) -> None:
        words = _words(rest)
        shared = words[:1] == ["-i"]
        words = words[shared:]
        if not words or words[0].startswith("-") or words[0].endswith((".ipynb", ".ipy")):
            raise UsageError("%run takes a Python file and its arguments, and no option but -i.")
        file = os.path.expanduser(words[0])
        file += ".py" if not os.path.exists(file) and os.path.exists(f"{file}.py") else ""
        folder, arguments = os.path.dirname(os.path.abspath(file)), sys.argv
        sys.argv = [file, *words[1:]]
        sys.path.insert(0, folder)
        try:
            defined = runpy.run_path(file, self._namespace if shared else None, "__main__")
            self._namespace.update({name: defined[name] for name in defined if not name.startswith("__")})
        except SystemExit as ended:
            if ended.code:
                raise
        finally:
            sys.argv = arguments
            with contextlib.suppress(ValueError):
                sys.path.remove(folder)

    def _line_time(self, rest: str) -> object:
        from .syntax import translate

        source = "".join(translate([f"{rest}\n"]))
        try:
            code = compile(source, "<timed>", "eval", dont_inherit=True)
        except SyntaxError:
            code = None
        code = code or compile(source, "<timed>", "exec", dont_inherit=True)
        in_function = self._locals is not self._namespace
        if in_function and _assigns(code):
            raise UsageError("In a function, write `name = %time expression`.")
        with _timed():
            return eval(code, {**self._namespace, **self._locals} if in_function else self._namespace)

    def _cell_time(self, rest: str, body: str) -> object:
        if _words(rest):
            raise UsageError("%%time takes nothing on its own line.")
        with _timed():
            return self._run_python(body)

    def _line_timeit(self, rest: str) -> None:
        self._cell_timeit(rest, "")

    def _cell_timeit(self, rest: str, body: str) -> None:
        import statistics

        options = {"n": 0, "r": 7}
        while found := _TIMEIT_OPTION.match(rest):
            options[found[1]], rest = int(found[2]), rest[found.end() :]
        if re.match(r"-[a-z]\s", rest):
            raise UsageError("%timeit takes no option but -n and -r.")
        statement, setup = (body, rest) if body else (rest, "")
        timer = timeit.Timer(statement, setup or "pass", globals={**self._namespace, **self._locals})
        loops, runs = options["n"] or timer.autorange()[0], max(options["r"], 1)
        times = [each / loops for each in timer.repeat(runs, loops)]
        mean, deviation = _duration(statistics.mean(times)), _duration(statistics.pstdev(times))
        print(f"{mean} ± {deviation} per loop (mean ± std. dev. of {runs} runs, {loops:,} loops each)")

    def _cell_capture(self, rest: str, body: str) -> None:
        words = _words(rest)
        names = [word for word in words if word not in ("--no-stdout", "--no-stderr", "--no-display")]
        if len(names) > 1 or not all(map(str.isidentifier, names)):
            raise UsageError("%%capture takes a variable's name, --no-stdout and --no-stderr.")
        captured = _Captured()
        try:
            with contextlib.ExitStack() as stack:
                for fd, stream in ((1, "stdout"), (2, "stderr")):
                    if f"--no-{stream}" not in words:
                        stack.enter_context(_redirected(fd, captured, stream))
                self._run_python(body)
        except Exception:
            # It may be all that says why.
            captured.show()
            raise
        finally:
            self._namespace.update(dict.fromkeys(names, captured))

    def _cell_bash(self, rest: str, body: str, program: str = "bash") -> None:
        words = _words(rest)
        if words and words[0] != "-s":
            raise UsageError(f"%%{program} takes only -s, followed by the script's arguments.")
        shell.run_script(program, body, words[1:])

    def _cell_sh(self, rest: str, body: str) -> None:
        self._cell_bash(rest, body, "sh")

    def _cell_writefile(self, rest: str, body: str) -> None:
        words = _words(rest)
        files = [word for word in words if word not in ("-a", "--append")]
        if len(files) != 1:
            raise UsageError("%%writefile takes one file's name, and -a to append.")
        path, appending = os.path.expanduser(files[0]), words != files
        verb = "Writing" if not os.path.exists(path) else "Appending to" if appending else "Overwriting"
        with open(path, "a" if appending else "w", encoding="utf-8") as file:
            file.write(body if body.endswith("\n") or not body else f"{body}\n")
        print(verb, files[0])

    _cell_file = _cell_writefile

    def _cell_html(self, rest: str, body: str) -> None:
        vars(builtins)["display"]({"text/plain": body, "text/html": body}, raw=True)

    def _cell_markdown(self, rest: str, body: str) -> None:
        vars(builtins)["display"]({"text/plain": body, "text/markdown": body}, raw=True)


def _words(rest: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"""(?:^|\s)#[^'"]*$|^#.*""", "", rest))
    except ValueError as error:
        raise UsageError(f"{error}.") from None


def _assigns(code: Any) -> bool:
    import dis

    return any(each.opname == "STORE_NAME" for each in dis.get_instructions(code))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError):
            stream.flush()


@contextlib.contextmanager
def _timed() -> Iterator[None]:
    began, used = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - began, time.process_time() - used
    print(f"CPU times: total: {_duration(cpu)}\nWall time: {_duration(wall)}")


def _duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("μs", 1e-6), ("ns", 1e-9)):
        if seconds >= size or unit == "ns":
            break
    count = seconds / size
    return f"{count:.0f} {unit}" if count >= 100 else f"{count:.3g} {unit}"


@contextlib.contextmanager
def _redirected(fd: int, target: object, attribute: str) -> Iterator[None]:
    """Keep all that is written to `fd`, by child processes too, as an attribute of `target`."""
    _flush()
    with tempfile.TemporaryFile() as file, io.FileIO(os.dup(fd), "w") as original:
        os.dup2(file.fileno(), fd)
        try:
            yield
        finally:
            _flush()
            os.dup2(original.fileno(), fd)
            file.seek(0)
            setattr(target, attribute, file.read().decode(errors="replace"))
