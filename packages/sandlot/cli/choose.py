"""`sandlot choose`: four answers, from flags or from a terminal, and the box that fits them."""

import dataclasses
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any, get_args

import typer

from ..base.errors import InvalidArgument
from ..model.spec import unknown
from ..providers import discovery
from .advice import THOUSANDS, Author, Reach, advise, limitations
from .arguments import Json
from .console import UsageError, echo, echo_json, echo_wrapped

_QUESTIONS = {
    "author": "Who wrote the code? me (reviewed), semi-trusted (such as a dependency), or model",
    "reach": "What sensitive things does it need? nothing, private (data), or production (secrets)",
    "runs": "How many runs?",
    "egress": "Does it need the network, to reach other hosts? yes or no",
}
_COUNTS = {"one": 1, "few": 3, "dozens": 24, "hundreds": 200, "thousands": THOUSANDS}


def choose(
    author: Annotated[
        str | None, typer.Option(metavar="WHO", help="Who wrote the code: me, semi-trusted or model.")
    ] = None,
    reach: Annotated[
        str | None,
        typer.Option(metavar="WHAT", help="It needs: nothing, private (data) or production (secrets)."),
    ] = None,
    runs: Annotated[str | None, typer.Option(metavar="COUNT", help="How many times it will run.")] = None,
    egress: Annotated[
        bool | None, typer.Option("--egress/--no-egress", help="Whether it needs network access.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Recommend an isolation level and a place to run your code.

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
        raise UsageError(str(error)) from None
    answers |= {} if egress is None else {"egress": egress}
    missing = [name for name in _QUESTIONS if name not in answers]
    if missing and not (sys.stdin and sys.stdin.isatty()):
        named = ", ".join(f"--{name}" for name in missing).replace("--egress", "--egress or --no-egress")
        raise UsageError(f"There is no terminal to ask on, so give {named}.")
    advice = advise(**answers, **{name: _ask(_QUESTIONS[name], readers[name]) for name in missing})
    if as_json:
        echo_json(dataclasses.asdict(advice))
    else:
        echo(f"Isolation:  {advice.rung}\nRun it:     {advice.placement.replace('this', 'on this')}")
        echo_wrapped("Reason:     ", advice.reason)
        if advice.rung == "process":
            echo_wrapped("Caveats:    ", " ".join(limitations(discovery.load("subprocess"))))
        echo(f"\n{advice.create}")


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
    """The word in `known` that `given` is an unambiguous prefix of."""
    start = re.sub(r"[\s_]+", "-", given.strip().lower())
    found = [word for word in known if word.startswith(start)]
    if len(found) != 1:
        raise unknown(what, given[:80], known)
    return found[0]


def _count(given: str) -> int:
    text = re.sub(r"[\s,_]", "", given.lower())
    count = int(text) if re.fullmatch(r"[0-9]{1,18}", text) else _COUNTS.get(text)
    if count:
        return count
    raise InvalidArgument(f"runs is {given[:80]!r}, and must be a count, such as 1 or 5000.")
