"""Parses `run`, `exec` and `claude` without typer, which takes longer to import than they take to run.

It reads the same flag definitions that typer uses for `--help` and completion.
"""

import importlib
import re
from collections.abc import Callable
from typing import Any

from ..config.docker_flags import is_image
from ..config.flags import build_groups, flags_of, given_twice, groups_of, option_name
from ..images.source import is_name
from . import run
from .console import UsageError, echo_error
from .habits import answer_for_option

# It is not in the core. Finding it by its entry point, as `--help` does, would take as long as typer.
_CLAUDE = "sandlot_claude._command"


class _HelpWanted(Exception):
    pass


def _with_typer(arguments: list[str]) -> int:
    from .app import run_app

    return run_app(arguments) or 0


def dispatch(arguments: list[str]) -> int:
    """Run the command that `arguments` ask for, and return its exit code."""
    try:
        if arguments[0] in ("run", "exec"):
            return _run_or_exec(arguments)
        if arguments[0] == "claude":
            return _claude(arguments[1:])
    except _HelpWanted:
        return _with_typer([arguments[0], "--help"])
    return _with_typer(arguments)


def _claude(words: list[str]) -> int:
    command: Callable[..., int] = importlib.import_module(_CLAUDE).run_claude
    groups, folders = groups_of(command), []
    values: dict[str, Any] = {}
    while words and (word := words.pop(0)) != "--":
        if word in ("-p", "--print") and re.fullmatch(r"|--?[\w=-]*", "".join(words[:1])):
            # Claude's own -p takes no value, so people leave it out when they pipe the prompt in.
            words[:1] = ["", *filter(None, words[:1])]
        if word.startswith("-"):
            _take_option("claude", groups, word, words, values)
        else:
            folders.append(word)
    return command(folders, words, **build_groups(groups, values))


def _take_option(
    command: str, groups: dict[str, Any], word: str, words: list[str], values: dict[str, Any]
) -> None:
    """Add the option `word` to `values`. Its value, if it needs one, is taken from the start of `words`."""
    flags = {name: flag for group in groups.values() for name, flag in flags_of(group).items()}
    names = {each: name for name, flag in flags.items() for each in (option_name(name), *flag.short)}
    option, attached = _split(word)
    if option in ("-h", "--help"):
        raise _HelpWanted
    if option not in names:
        raise _no_such(command, option, list(names))
    name = names[option]
    if flags[name].metavar is None:
        if attached is not None and option.startswith("--"):
            raise UsageError(f"{option} takes no value.")
        # The rest of a cluster, such as -it.
        words[:0] = [f"-{attached}"] if attached else []
        values[name] = True
        return
    if attached is None and words[:1] in ([], ["--"]):
        raise UsageError(f"{option} needs a value: {option} {flags[name].metavar}.")
    if name in values and not flags[name].many:
        raise UsageError(given_twice(option_name(name)))
    value = words.pop(0) if attached is None else attached
    values[name] = [*values.get(name, ()), value] if flags[name].many else value


def _run_or_exec(arguments: list[str]) -> int:
    command: Callable[..., int] = run.run_in_new_box if arguments[0] == "run" else run.exec_in_box
    groups, missing = groups_of(command), ["box"] * (arguments[0] == "exec")
    values: dict[str, Any] = {}
    words, separated = arguments[1:], False
    while words and (missing or words[0].startswith("-")):
        word = words.pop(0)
        if word == "--":
            separated = True
            break
        if word.startswith("-"):
            _take_option(arguments[0], groups, word, words, values)
        else:
            values[missing.pop(0)] = word
    may_be_image = arguments[0] == "run" and words and not separated and "image" not in values
    if may_be_image and is_image(words[0]):
        values["image"], may_be_image = words.pop(0), False
        words = words[words[:1] == ["--"] :]
    if not words and arguments[0] == "run":
        words = _default_command(values)
    if missing or not words:
        form = "exec BOX -- CMD..." if arguments[0] == "exec" else "run -- CMD..."
        raise UsageError(f"{'BOX' if missing else 'CMD'} is missing. Usage: sandlot {form}")
    exit_code = command(command=words, **build_groups(groups, values))
    if may_be_image and exit_code and _failed_as_an_image_would(words, exit_code):
        echo_error(f"{words[0]!r} was run as a program. For the image, use --image {words[0]}.")
    return exit_code


def _default_command(values: dict[str, Any]) -> list[str]:
    """Docker would run the image's CMD, which with a terminal is nearly always a shell."""
    from .prompt import DEFAULT_SHELL

    if "tty" in values:
        return [DEFAULT_SHELL]
    if "dry_run" in values:
        return ["true"]
    if "image" in values:
        raise UsageError(
            "CMD is missing, and an image's own CMD never runs. Name a command, add -it for a shell, "
            "or use `sandlot create`."
        )
    return []


def _failed_as_an_image_would(words: list[str], exit_code: int) -> bool:
    import shutil

    then_a_program = words[1:] and words[1].rpartition("/")[2] in ("sh", "bash", words[0])
    return is_name(words[0]) and bool(then_a_program or (exit_code == 127 and not shutil.which(words[0])))


def _split(word: str) -> tuple[str, str | None]:
    if not word.startswith("--"):
        return word[:2], word[2:] or None
    option, equals, value = word.partition("=")
    return option, value if equals else None


def _no_such(command: str, option: str, known: list[str]) -> UsageError:
    import difflib

    if answer := answer_for_option(command, option):
        return UsageError(answer)
    guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(option, known, 1, 0.7))
    if command == "claude":
        guess += f" Claude's own options go after --, as in: sandlot claude -- {option}."
    return UsageError(f"No such option: {option}.{guess}")
