"""The magics that start programs: `!command`, `%%bash` and `%pip`."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import site
import string
import subprocess
import sys
import tempfile

from .charts import RENDERERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_INSTALL = re.compile(r"(?:(?:\S*python[\d.]* -m |uv )?pip[\d.]*)(?: +-\S+)* +install\b")
_QUOTED = r"""'[^']*'|"[^"]*\""""
# A requirement such as numpy>=2, in which a shell would see a redirection, unless it is quoted.
_REQUIREMENT = re.compile(_QUOTED + r"""|(?<!\S)([A-Za-z][\w.,\[\]-]*[<>]=?\d[\w.*,<>=!]*)(?!\S)""")
# A name after a `$`, unless an odd number of single quotes follows, which puts it inside a pair.
_VARIABLE = re.compile(r"\$(\$?[\w.]+)(?=(?:[^']*'[^']*')*[^']*$)")


class CommandError(Exception):
    """A program that a magic ran has failed."""

    __module__ = "builtins"


class Lines(list[str]):
    """What `lines = !command` gives. As in IPython, `s` and `n` join it with spaces and newlines."""

    s = property(" ".join)
    n = property("\n".join)


def expand(text: str, variables: dict[str, Any]) -> str:
    """Fill in `{expression}` and `$name`. As in IPython, if any of them fails, all is left for the shell."""

    def variable(found: re.Match[str]) -> str:
        return found[1] if found[1].startswith("$") else format(eval(found[1], variables))

    formatter, parts = string.Formatter(), []
    try:
        for literal, field, after_colon, conversion in formatter.parse(text):
            parts.append(_VARIABLE.sub(variable, literal))
            if field is not None:
                value = eval(f"{field}:{after_colon}" if after_colon else field, variables)
                parts.append(format(formatter.convert_field(value, conversion)))
    except Exception:
        return text
    return "".join(parts)


def run(command: str) -> int:
    """Run a `!` line, and return its exit code. Only a failure to install is an error."""
    if _INSTALL.match(command) and not command.endswith("&"):
        code = _run_pip(command)
        _add_renderers(command)
    else:
        code = subprocess.run(_in_shell(command), check=False).returncode
    importlib.invalidate_caches()
    if code:
        print(f"[The command exited with code {code}.]", file=sys.stderr)
    return code


def capture(command: str) -> tuple[int, Lines]:
    done = subprocess.run(_in_shell(command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    return done.returncode, Lines(done.stdout.decode(errors="replace").splitlines())


def run_script(program: str, script: str, arguments: list[str]) -> None:
    # Not on stdin, where a command in the script could swallow the rest of it.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="cell-", suffix=".sh") as file:
        file.write(script)
        file.flush()
        code = subprocess.run([program, file.name, *arguments], check=False).returncode
    if code:
        raise CommandError(f"The script exited with code {code}.")


def pip(arguments: str) -> None:
    """Run the pip that belongs to this Python."""
    _run_pip(f"{_own_pip()} {arguments}")
    _add_renderers(f"pip {arguments}")


def _own_pip() -> str:
    # With -m, a file in the working folder could take the place of a module that pip needs.
    own = shutil.which("pip", path=os.path.dirname(sys.executable))
    return shlex.join([own] if own and sys.prefix != sys.base_prefix else [sys.executable, "-m", "pip"])


def _add_renderers(command: str) -> None:
    """In a box, a chart library shows nothing without the package that draws its charts."""
    words = set(re.findall(r"[\w-]+", command.lower()))
    if not _INSTALL.match(command) or words & {"--no-deps", "--no-index", "--dry-run"}:
        return
    for library, (module, package) in RENDERERS.items():
        if library in words and importlib.util.find_spec(library) and not importlib.util.find_spec(module):
            print(f"[Installing {package} too, which draws {library}'s charts in a box.]", file=sys.stderr)
            try:
                _run_pip(f"{_own_pip()} install --quiet --no-cache-dir {package}")
            except CommandError as error:
                print(f"[{package} was not installed: {error}]", file=sys.stderr)


def _run_pip(command: str) -> int:
    command = _REQUIREMENT.sub(lambda found: shlex.quote(found[1]) if found[1] else found[0], command)
    before, refused = _installed(), False
    with subprocess.Popen(_in_shell(command), stderr=subprocess.PIPE, text=True, errors="replace") as process:
        try:
            for line in process.stderr or ():
                # pip would try five more times, and then say that there is no such package.
                refused = "Retrying" in line and "403 sandlot refused" in line
                if refused:
                    process.terminate()
                    break
                sys.stderr.write(line)
        except BaseException:
            process.kill()
            raise
    _notice_changes(before)
    if refused:
        raise CommandError("pip was refused by the box's network policy.")
    # After `pip install a | grep -v satisfied`, the code is not pip's.
    if process.returncode and not re.search(r"[|;]|&&", re.sub(_QUOTED, "", command)):
        raise CommandError(f"pip exited with code {process.returncode}.")
    return process.returncode


def _installed() -> set[tuple[str, str]]:
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return {(folder, name) for folder in filter(os.path.isdir, folders) for name in os.listdir(folder)}


def _notice_changes(before: set[tuple[str, str]]) -> None:
    """Make new packages importable, as Python's start would have, and warn of those that are too late."""
    after = _installed()
    for folder, name in sorted(after - before):
        if folder not in sys.path:
            sys.path.append(folder)
        if name.endswith(".pth"):
            site.addpackage(folder, name, None)
    importlib.invalidate_caches()
    replaced = {name.partition("-")[0].lower() for _, name in before - after if name.endswith(".dist-info")}
    stale = sorted(replaced & sys.modules.keys())
    if stale:
        print(
            f"[This Python keeps the {', '.join(stale)} that it has imported already. To start a new one, "
            "without your variables, run `import os; os._exit(0)`.]",
            file=sys.stderr,
        )


def _in_shell(command: str) -> list[str]:
    return [shutil.which("bash") or "/bin/sh", "-c", command]
