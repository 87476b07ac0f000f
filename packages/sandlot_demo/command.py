"""`sandlot demo`."""

from functools import partial
from typing import Annotated, Any

import typer

from sandlot import Sandbox, Unsupported, printable
from sandlot_testing import Reply, Request

from .walkthrough import WIRING_HELP, LiveOption, ModelOption, ProviderOption, choose_model, run_agent
from .wirings import CLAUDE, WIRINGS, Wiring, named

_TASK = "Write a Python script that prints the first 50 primes, run it, and tell me what it printed."
_KEY_TASK = "Then print ANTHROPIC_API_KEY, which should be only a placeholder in your box."
_DIFFERENCE = "Now the other wiring. Above, only the tools were in the box; below, the whole agent is."
_PROGRAM = """\
from itertools import count, islice
from math import isqrt


def is_prime(n):
    return all(n % divisor for divisor in range(2, isqrt(n) + 1))


print(*islice(filter(is_prime, count(2)), 50))
"""


def demo(
    wiring: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{WIRING_HELP} By default, one and then the other.")
    ] = None,
    live: LiveOption = False,
    model: ModelOption = None,
    provider: ProviderOption = None,
) -> None:
    """Watch an agent write and run a script in a box, with deepagents and with Claude's SDK."""
    wanted = WIRINGS if wiring is None else [named(wiring)]
    model = choose_model(live=live, model=model)
    shown = False
    left_out = []
    for each in wanted:
        try:
            each.require()
            with Sandbox.create(provider) as box:
                each.check_box(box)
                if shown:
                    print(f"\n{_DIFFERENCE}\n", flush=True)
                task = f"{_TASK} {_KEY_TASK}" if each is CLAUDE else _TASK
                run_agent(box, task, wiring=each, script=_script(each), model=model)
            shown = True
        except Unsupported as error:
            left_out.append(str(error))
    if not shown:
        raise Unsupported(" ".join(dict.fromkeys(left_out)))
    for why in left_out:
        print(f"\nOne wiring was skipped. {printable(why)}")


def _script(wiring: Wiring) -> list[Any]:
    start = [
        Reply("I'll write the script.", [wiring.write("primes.py", _PROGRAM)]),
        Reply("Now I'll run it.", [wiring.run("python primes.py")]),
    ]
    if wiring is not CLAUDE:
        return [*start, partial(_sum_up, wiring)]
    look = wiring.run("printenv ANTHROPIC_API_KEY")
    return [*start, lambda request: Reply(_sum_up(wiring, request), [look]), _compare_keys]


def _sum_up(wiring: Wiring, request: Request) -> str:
    (result,) = request.tool_results
    if wiring.failed(result):
        raise RuntimeError("primes.py failed in the box. `sandlot doctor` may say why.")
    primes = [int(word) for word in wiring.printed(result).split()]
    return (
        f"It printed {len(primes)} primes, from {primes[0]} to {primes[-1]}. They add up to {sum(primes):,}."
    )


def _compare_keys(request: Request) -> str:
    (result,) = request.tool_results
    # Only the scripted model's own dummy key gets as far as this.
    arrived = request.headers["x-api-key"]
    if CLAUDE.failed(result) or arrived in result:
        raise RuntimeError("The box holds no placeholder for the key.")
    return f"That is a placeholder. The host swapped it on the way out: I was sent {arrived}."
