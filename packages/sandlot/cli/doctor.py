"""`sandlot doctor` and `sandlot setup`: check which providers work here, and install what they need."""

import asyncio
import dataclasses
import platform
from importlib.util import find_spec
from typing import Annotated

import typer

from ..base.errors import SandlotError, Unavailable
from ..base.loop import in_thread, on_loop, run_sync
from ..base.printable import printable
from ..model.results import Check
from ..providers import discovery
from ..state.home import state_home
from .advice import limitations
from .arguments import Json
from .console import UsageError, echo, echo_json, echo_wrapped

_EXTRAS = {
    "deepagents": "deepagents",
    "claude": "claude_agent_sdk",
    "anthropic": "anthropic",
    "langchain": "langchain_core",
    "mcp": "mcp",
    "notebook": "IPython",
    "testing": "pytest",
}
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


def doctor(
    as_json: Json = False,
    check: Annotated[
        str | None, typer.Option(metavar="PROVIDER", help="Test this provider with real boxes.")
    ] = None,
    only: Annotated[
        str | None, typer.Option(metavar="WORDS", help="With --check: select tests, as pytest -k does.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="With --check: don't ask before making boxes.")] = False,
) -> None:
    """Check whether you can make a box here, and how to fix it if not.

    Exits with 1 if no box can be made by default, or with --check, if a test fails.
    """
    if check is not None:
        from .conformance import check_provider

        raise typer.Exit(not check_provider(check, only=only, yes=yes, as_json=as_json))
    if only is not None or yes:
        raise UsageError("--only and --yes go with --check PROVIDER.")
    providers = run_sync(on_loop(_check(sorted(discovery.installed()))))
    machine = _machine()
    try:
        candidates = {each.name: providers[each.name] for each in discovery.choose(None)}
    except SandlotError as error:
        wrong_variable = Check(
            name="default", status="failed", detail=str(error), remedy="Unset the variable."
        )
        machine.append(wrong_variable)
        candidates = {"default": [wrong_variable]}
    default = next((name for name, checks in candidates.items() if not _problem(checks)), None)
    if as_json:
        sections = {"machine": machine, **providers}
        checks = [
            {"section": name, **dataclasses.asdict(each)} for name in sections for each in sections[name]
        ]
        echo_json({"ok": bool(default), "default": default, "checks": checks})
    else:
        _print_verdict(default, candidates)
        _print_providers(default, providers)
        _print_section("This machine", machine)
    raise typer.Exit(not default)


def setup(
    provider: Annotated[
        str, typer.Argument(help="bubblewrap, or qemu to get a kernel for it.")
    ] = "bubblewrap",
) -> None:
    """Install what a provider needs, without root if possible."""
    chosen = discovery.load(provider.strip().lower())
    done = run_sync(on_loop(chosen.setup()))
    if done:
        print(done)
    if problem := _problem(run_sync(on_loop(_check([chosen.name])))[chosen.name]):
        raise Unavailable(_with_remedy(problem))
    if not done:
        print(f"{chosen.name} is already installed.")
    if chosen.name == "bubblewrap":
        print("A box starts and runs. Try: sandlot run -- uname -a")
    else:
        print(f"Try: sandlot run --provider {chosen.name} -- uname -a")


async def _check(names: list[str]) -> dict[str, list[Check]]:
    """Check these providers concurrently: one may wait for a VM to boot, and another for a dead engine."""
    importing = asyncio.Lock()

    async def check(name: str) -> list[Check]:
        try:
            async with importing:
                provider = await in_thread(lambda: discovery.load(name))
            return await provider.check()
        except Exception as error:
            if isinstance(error, Unavailable) and error.__cause__ is None:
                # The provider's own word that its SDK is not installed, as opposed to a failed import.
                return [Check(name="load", status="not set up", detail=str(error))]
            # One broken provider, perhaps someone else's, must not hide the others.
            return [Check(name="load", status="failed", detail=str(error), remedy="Reinstall its package.")]

    return dict(zip(names, await asyncio.gather(*map(check, names)), strict=True))


def _problem(checks: list[Check]) -> Check | None:
    """The check that keeps a provider from working, if there is one. A failure comes first."""
    return next(
        (each for status in ("failed", "not set up") for each in checks if each.status == status), None
    )


def _with_remedy(check: Check) -> str:
    return f"{check.detail.removesuffix('.')}. {check.remedy}".rstrip()


def _machine() -> list[Check]:
    system = f"{platform.system()} {platform.release()}, Python {platform.python_version()}"
    checks = [Check(name="system", status="ok", detail=system)]
    checks.append(Check(name="state", status="ok", detail=str(state_home())))
    for extra, module in _EXTRAS.items():
        missing = f"optional, and not installed. In your sandlot clone: pip install '.[{extra}]'"
        checks.append(
            Check(name=extra, status="ok", detail="extra installed" if find_spec(module) else missing)
        )
    return checks


def _print_verdict(default: str | None, candidates: dict[str, list[Check]]) -> None:
    if default:
        typer.secho(f"sandlot can make a box here. Sandbox.create() will use {default}.", bold=True)
        return
    typer.secho("sandlot can't make a box here yet.", bold=True)
    problems = {name: problem for name, checks in candidates.items() if (problem := _problem(checks))}
    # A provider that the user has set up is the one that they meant to use.
    name = min(problems, key=lambda name: problems[name].status != "failed")
    echo(f"{name}: {_with_remedy(problems[name])}")


def _print_providers(default: str | None, providers: dict[str, list[Check]]) -> None:
    not_set_up = {}
    for name in sorted(providers, key=lambda name: name != default):
        problem = _problem(providers[name])
        if problem is None:
            provider = discovery.load(name)
            _print_section(f"{name}: set up (isolation: {provider.isolation})", providers[name])
            echo_wrapped("  caveats ", " ".join(limitations(provider)))
        elif problem.status == "failed":
            _print_section(f"{name}: failed", providers[name])
        else:
            not_set_up[name] = problem
    for name, problem in not_set_up.items():
        _print_section(f"{name}: not set up", [])
        echo(f"  {_with_remedy(problem)}")


def _print_section(title: str, checks: list[Check]) -> None:
    typer.secho(f"\n{title}", bold=True)
    for check in checks:
        status = typer.style(f"{check.status:<7}", fg=_COLOURS.get(check.status))
        typer.echo(f"  {status} {check.name:<12}{printable(check.detail)}")
        if check.remedy:
            typer.echo(f"  {'':<20}{printable(check.remedy)}")
