"""`sandlot doctor` and `sandlot setup`: what works on this machine, and getting the rest."""

import asyncio
import dataclasses
import json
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
from .quick import Misuse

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
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    check: Annotated[
        str | None, typer.Option(metavar="PROVIDER", help="Run the conformance suite on this provider.")
    ] = None,
    only: Annotated[
        str | None, typer.Option(metavar="WORDS", help="With --check: only these tests, as for pytest -k.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="With --check: don't ask before making boxes.")] = False,
) -> None:
    """Say what works on this machine, and the remedy for what doesn't.

    Exits with 1 if no box can be made by default, or with --check, if a test fails.
    """
    if check is not None:
        from .check import check_provider

        raise typer.Exit(not check_provider(check, only=only, yes=yes, as_json=as_json))
    if only is not None or yes:
        raise Misuse("--only and --yes go with --check PROVIDER.")
    providers = run_sync(on_loop(_check(sorted(discovery.installed()))))
    machine = _machine()
    try:
        usable = [each.name for each in discovery.choose(None) if not _failed(providers[each.name])]
    except SandlotError as error:
        usable = []
        machine.append(
            Check(name="default", status="failed", detail=str(error), remedy="Unset the variable.")
        )
    sections = {"machine": machine, **providers}
    if as_json:
        checks = [
            {"section": name, **dataclasses.asdict(each)} for name in sections for each in sections[name]
        ]
        print(
            json.dumps({"ok": bool(usable), "default": next(iter(usable), None), "checks": checks}, indent=2)
        )
    else:
        for title, section in sections.items():
            _print(title, section)
        print(f"Sandbox.create() will use {usable[0]}." if usable else "Sandbox.create() will not work yet.")
    raise typer.Exit(not usable)


def setup(
    provider: Annotated[str, typer.Argument(help="bubblewrap, or qemu for its kernel.")] = "bubblewrap",
) -> None:
    """Get what a provider needs from the system's packages, without root where the system allows."""
    chosen = discovery.load(provider.strip().lower())
    done = run_sync(on_loop(chosen.setup()))
    if done:
        print(done)
    for check in _failed(run_sync(on_loop(_check([chosen.name])))[chosen.name]):
        raise Unavailable(f"{check.detail}. {check.remedy}")
    if not done:
        print(f"{chosen.name} is already installed.")
    if chosen.name == "bubblewrap":
        print("A box starts and runs. Try: sandlot run -- uname -a")
    else:
        print(f"Try: sandlot run --provider {chosen.name} -- uname -a")


async def _check(names: list[str]) -> dict[str, list[Check]]:
    """All at once, since one may wait for a VM to boot, and another for an engine that doesn't answer."""
    importing = asyncio.Lock()

    async def check(name: str) -> list[Check]:
        try:
            async with importing:
                provider = await in_thread(lambda: discovery.load(name))
            return await provider.check()
        except Exception as error:
            # One broken provider, perhaps someone else's, must not hide the others.
            return [Check(name="load", status="failed", detail=str(error), remedy="Reinstall its package.")]

    return dict(zip(names, await asyncio.gather(*map(check, names)), strict=True))


def _failed(checks: list[Check]) -> list[Check]:
    return [check for check in checks if check.status == "failed"]


def _machine() -> list[Check]:
    system = f"{platform.system()} {platform.release()}, Python {platform.python_version()}"
    checks = [Check(name="system", status="ok", detail=system)]
    checks.append(Check(name="state", status="ok", detail=str(state_home())))
    for extra, module in _EXTRAS.items():
        missing = f"extra not installed; in your sandlot clone: pip install '.[{extra}]'"
        checks.append(
            Check(name=extra, status="ok", detail="extra installed" if find_spec(module) else missing)
        )
    return checks


def _print(title: str, checks: list[Check]) -> None:
    typer.secho(title, bold=True)
    for check in checks:
        status = typer.style(f"{check.status:<8}", fg=_COLOURS[check.status])
        typer.echo(f"  {status}{check.name:<12}{printable(check.detail)}")
        if check.remedy:
            typer.echo(f"  {'':<20}{printable(check.remedy)}")
    typer.echo()
