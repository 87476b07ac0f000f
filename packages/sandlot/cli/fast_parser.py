"""Parses `run` and `exec` without typer, which takes longer to import than they take to run.

It reads the same flag definitions that typer uses for `--help` and completion.
"""

from collections.abc import Callable
from typing import Any

from ..config.flags import build_groups, flags_of, given_twice, groups_of, option_name
from . import run
from .console import UsageError


def _with_typer(arguments: list[str]) -> int:
    from .app import run_app

    return run_app(arguments) or 0


def dispatch(arguments: list[str]) -> int:
    """Run the command that `arguments` ask for, and return its exit code."""
    commands: dict[str, tuple[Callable[..., int], list[str]]] = {
        "run": (run.run_in_new_box, []),
        "exec": (run.exec_in_box, ["box"]),
    }
    if arguments[0] not in commands:
        return _with_typer(arguments)
    command, missing = commands[arguments[0]]
    groups = groups_of(command)
    flags = {name: flag for group in groups.values() for name, flag in flags_of(group).items()}
    names = {word: name for name, flag in flags.items() for word in (option_name(name), *flag.short)}
    values: dict[str, Any] = {}
    words = arguments[1:]
    while words and (missing or words[0].startswith("-")):
        word = words.pop(0)
        if word == "--":
            break
        if not word.startswith("-"):
            values[missing.pop(0)] = word
            continue
        option, attached = _split(word)
        if option in ("-h", "--help"):
            return _with_typer([arguments[0], "--help"])
        if option not in names:
            raise _no_such(option, list(names))
        name = names[option]
        if flags[name].metavar is None:
            if attached is not None and option.startswith("--"):
                raise UsageError(f"{option} takes no value.")
            # The rest of a cluster, such as -it.
            words[:0] = [f"-{attached}"] if attached else []
            values[name] = True
            continue
        if attached is None and words[:1] in ([], ["--"]):
            raise UsageError(f"{option} needs a value: {option} {flags[name].metavar}.")
        if name in values and not flags[name].many:
            raise UsageError(given_twice(option_name(name)))
        value = words.pop(0) if attached is None else attached
        values[name] = [*values.get(name, ()), value] if flags[name].many else value
    if missing or not words:
        form = "exec BOX -- CMD..." if arguments[0] == "exec" else "run -- CMD..."
        raise UsageError(f"{'BOX' if missing else 'CMD'} is missing. Usage: sandlot {form}")
    return command(command=words, **build_groups(groups, values))


def _split(word: str) -> tuple[str, str | None]:
    if not word.startswith("--"):
        return word[:2], word[2:] or None
    option, equals, value = word.partition("=")
    return option, value if equals else None


def _no_such(option: str, known: list[str]) -> UsageError:
    import difflib

    guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(option, known, 1, 0.7))
    return UsageError(f"No such option: {option}.{guess}")
