"""The pytest plugin, which pytest loads wherever sandlot is installed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from sandlot import Sandbox


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sandlot-provider", metavar="NAME", help="the provider of sandlot's fixtures")


@pytest.fixture
def _sandlot_cleanup() -> Iterator[contextlib.ExitStack]:
    with contextlib.ExitStack() as cleanup:
        yield cleanup


@pytest.fixture
def sandlot_create(
    request: pytest.FixtureRequest, _sandlot_cleanup: contextlib.ExitStack
) -> Callable[..., Sandbox]:
    """A function like `Sandbox.create`, whose boxes are destroyed when the test ends."""
    from sandlot import Sandbox

    def create(provider: str | None = None, **arguments: Any) -> Sandbox:
        box = Sandbox.create(provider or request.config.getoption("--sandlot-provider"), **arguments)
        _sandlot_cleanup.callback(box.destroy)
        return box

    return create


@pytest.fixture
def sandlot_box(sandlot_create: Callable[..., Sandbox]) -> Sandbox:
    """A new box, destroyed when the test ends. Async tests use its `aio`."""
    return sandlot_create()
