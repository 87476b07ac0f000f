"""The contract that every provider keeps, as tests. Each is named for its rule."""

import pkgutil

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)))

from ._commands import CommandTests  # noqa: E402
from ._files import FileTests  # noqa: E402
from ._isolation import IsolationTests  # noqa: E402
from ._lifecycle import LifecycleTests  # noqa: E402
from ._shell_idioms import ShellIdiomTests  # noqa: E402
from ._transfers import TransferTests  # noqa: E402
from ._users import UserTests  # noqa: E402


class ProviderConformance(
    IsolationTests, CommandTests, FileTests, LifecycleTests, ShellIdiomTests, TransferTests, UserTests
):
    """The tests that every provider must pass. Subclass this in a test module, and set `provider`.

    A test is skipped only for what the box's `info` declares: a waived rule or a missing capability.
    Destructive tests never run without isolation, and check for it again in the command itself.

    Attributes:
        provider: The name of the provider to test.
        create_args: More arguments for every `Sandbox.create`.

    Example:
        ```python
        class TestMine(ProviderConformance):
            provider = "mine"
        ```
    """
