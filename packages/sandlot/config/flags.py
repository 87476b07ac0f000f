"""Groups of flags as dataclasses, so that commands can share them and `run` can read them without typer."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple, TypeVar

from ..base.errors import InvalidArgument

T = TypeVar("T")


class Flag(NamedTuple):
    """How one flag is typed, and its help."""

    metavar: str | None
    """None for a switch."""
    help: str
    short: tuple[str, ...]
    many: bool


def flag(metavar: str | None, help: str, *short: str, many: bool = False) -> Any:
    """Declare a dataclass field that is a flag. `many` means that it can be repeated."""
    default = () if many else None if metavar else False
    return dataclasses.field(default=default, metadata={"flag": Flag(metavar, help, short, many)})


def option_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_of(group: Any) -> dict[str, Flag]:
    return {field.name: field.metadata["flag"] for field in dataclasses.fields(group)}


def groups_of(command: Callable[..., Any]) -> dict[str, Any]:
    """Those of the command's parameters that are groups, and the class of each."""
    return {
        name: parameter.annotation
        for name, parameter in inspect.signature(command, eval_str=True).parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }


def build_groups(groups: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """`values`, with each group's flags made into that group."""
    rest = dict(values)
    made = {
        name: group(**{key: value for key in flags_of(group) if (value := rest.pop(key, None)) is not None})
        for name, group in groups.items()
    }
    return rest | made


def expand(command: Callable[..., Any], /, **annotations: object) -> Callable[..., Any]:
    """`command` as typer should see it: with options in place of groups, and `annotations` for its own."""
    import typer

    groups = groups_of(command)
    parameters = []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        keyword = parameter.replace(kind=parameter.KEYWORD_ONLY)
        if name not in groups:
            parameters.append(keyword.replace(annotation=annotations.get(name, parameter.annotation)))
            continue
        for key, each in flags_of(groups[name]).items():
            kind: Any = list[str] | None if each.many else str | None if each.metavar else bool
            option = typer.Option(option_name(key), *each.short, metavar=each.metavar, help=each.help)
            default = None if each.metavar else False
            parameters.append(keyword.replace(name=key, default=default, annotation=Annotated[kind, option]))

    @functools.wraps(command)
    def expanded(**values: Any) -> Any:
        return command(**build_groups(groups, values))

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def given_twice(option: str) -> str:
    return f"{option} was given more than once, and takes one value."


def unique_pairs(option: str, pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The names and values of a repeated flag. Two values for one name are refused."""
    table: dict[str, str] = {}
    for name, value in pairs:
        if table.setdefault(name, value) != value:
            raise InvalidArgument(f"{option} gives {name!r} two different values. Leave one out.")
    return table


def refuse_repeats(command: T) -> T:
    """Make a command that typer has built, and its subcommands, refuse a repeated single-value option.

    typer would silently keep the last value. This changes `command` in place, and returns it.
    """
    built: Any = command
    parse = built.parse_args

    def parse_args(context: Any, words: list[str]) -> Any:
        if not context.resilient_parsing:
            given = built.make_parser(context).parse_args(list(words))[2]
            for each in given:
                if given.count(each) > 1 and not (each.multiple or each.is_flag or each.count):
                    context.fail(given_twice(max(each.opts, key=len)))
        return parse(context, words)

    built.parse_args = parse_args
    for subcommand in getattr(built, "commands", {}).values():
        refuse_repeats(subcommand)
    return command
