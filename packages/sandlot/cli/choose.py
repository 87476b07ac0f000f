"""`sandlot choose`: four answers, from flags or from a terminal, and the box that fits them."""

import dataclasses
import json
import re
import sys
import textwrap
from collections.abc import Callable
from typing import Annotated, Any, get_args

import typer

from ..base.errors import InvalidArgument
from ..model.spec import unknown
from .advice import THOUSANDS, Author, Reach, advise
from .quick import Misuse

_QUESTIONS = {
    "author": "Who wrote the code? me (and reviewed it), semi-trusted, or model",
    "reach": "What must it reach? nothing (private), private (data), or production (secrets)",
    "runs": "How many runs?",
    "egress": "Does it need to reach other hosts? yes or no",
}
_COUNTS = {"one": 1, "few": 3, "dozens": 24, "hundreds": 200, "thousands": THOUSANDS}


def choose(
    author: Annotated[
        str | None, typer.Option(metavar="WHO", help="Who wrote the code: me, semi-trusted or model.")
    ] = None,
    reach: Annotated[
        str | None, typer.Option(metavar="WHAT", help="What it can reach: nothing, private or production.")
    ] = None,
    runs: Annotated[str | None, typer.Option(metavar="COUNT", help="How many runs.")] = None,
    egress: Annotated[
        bool | None, typer.Option("--egress/--no-egress", help="Whether it needs to reach other hosts.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say which isolation some code needs, where to run it, and how.

    On a terminal, it asks for the answers that you leave out.
    """
    readers: dict[str, Callable[[str], Any]] = {
        "author": lambda given: _word("author", given, get_args(Author)),
        "reach": lambda given: _word("reach", given, get_args(Reach)),
        "runs": _count,
        "egress": lambda given: _word("answer", given, ("yes", "no")) == "yes",
    }
    flags = {"author": author, "reach": reach, "runs": runs}
    try:
        answers = {name: readers[name](given) for name, given in flags.items() if given is not None}
    except InvalidArgument as error:
        raise Misuse(str(error)) from None
    answers |= {} if egress is None else {"egress": egress}
    missing = [name for name in _QUESTIONS if name not in answers]
    if missing and not (sys.stdin and sys.stdin.isatty()):
        named = ", ".join(f"--{name}" for name in missing).replace("--egress", "--egress or --no-egress")
        raise Misuse(f"There is no terminal to ask on, so give {named}.")
    advice = advise(**answers, **{name: _ask(_QUESTIONS[name], readers[name]) for name in missing})
    if as_json:
        print(json.dumps(dataclasses.asdict(advice), indent=2))
    else:
        print(f"Rung:       {advice.rung}\nPlacement:  {advice.placement}")
        print(textwrap.fill(advice.reason, 100, initial_indent="Reason:     ", subsequent_indent=" " * 12))
        print(f"\n{advice.create}")


def _ask(question: str, read: Callable[[str], Any]) -> Any:
    while True:
        print(f"{question}\n> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            raise typer.Abort
        try:
            return read(line.strip())
        except InvalidArgument as error:
            print(error, file=sys.stderr)


def _word(what: str, given: str, known: tuple[str, ...]) -> str:
    """Any start of a word will do, if it is of only one."""
    start = re.sub(r"[\s_]+", "-", given.strip().lower())
    if len(found := [word for word in known if word.startswith(start)]) != 1:
        raise unknown(what, given[:80], known)
    return found[0]


def _count(given: str) -> int:
    text = re.sub(r"[\s,_]", "", given.lower())
    if count := _COUNTS.get(text) or (int(text) if re.fullmatch(r"[0-9]{1,18}", text) else 0):
        return count
    raise InvalidArgument(f"runs is {given[:80]!r}, and must be a count, such as 1 or 5000.")
