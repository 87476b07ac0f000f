"""Fixtures and probes that the suite's parts share."""

import contextlib
import os
import secrets
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pytest

from sandlot import Sandbox, Unsupported, state_folder

Create = Callable[..., Sandbox]
Test = TypeVar("Test", bound=Callable[..., None])


def own_box(test: Test) -> Test:
    """Give a test a new `box`, because it ruins it or needs one that has never been used."""
    vars(test)["own_box"] = True
    return test


class _Shared(contextlib.ExitStack):
    """Holds the box that a test class shares."""

    box: Sandbox | None = None


class Base:
    """The fixtures that every part of the suite uses."""

    provider: ClassVar[str]
    create_args: ClassVar[Mapping[str, Any]] = {}
    """Passed to every `Sandbox.create`."""

    @pytest.fixture
    def create(self, sandlot_create: Create) -> Create:
        """A function that creates a box of this provider, which is destroyed when the test ends."""
        return lambda **arguments: sandlot_create(self.provider, **{**self.create_args, **arguments})

    @pytest.fixture(scope="class")
    @staticmethod
    def _shared() -> Iterator[_Shared]:
        with _Shared() as shared:
            yield shared

    @pytest.fixture
    def box(
        self,
        request: pytest.FixtureRequest,
        create: Create,
        _shared: _Shared,
        _sandlot_cleanup: contextlib.ExitStack,
    ) -> Sandbox:
        """A box with an empty workspace. The suite's own tests share one, since it may be slow or billed."""
        test = request.function
        if hasattr(test, "own_box") or test.__module__.rpartition(".")[0] != __package__:
            return create()
        if _shared.box is None or _shared.box.closed:
            _shared.box = create()
            _shared.push(_sandlot_cleanup.pop_all())
        for entry in _shared.box.files.list():
            _shared.box.files.remove(entry.path, recursive=True)
        return _shared.box

    @pytest.fixture
    def guard(self, box: Sandbox, tmp_path: Path) -> str:
        """A prefix for a destructive command, which exits unless the command is isolated from the host."""
        if box.info.isolation == "process":
            pytest.skip("destructive tests need isolation")
        return guard(tmp_path)


class WithOwnState(Base):
    """Adds a fixture for tests that look at what is left in the state folder."""

    @pytest.fixture
    def boxes(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
        """The folder in which this test's boxes alone keep their state."""
        home = tmp_path / "state"
        home.mkdir(0o700)
        # The cache is slow to fill. Windows may allow no symlink.
        with contextlib.suppress(OSError):
            (home / "cache").symlink_to(state_folder("cache"))
        monkeypatch.setenv("SANDLOT_HOME", str(home))
        return home / "boxes"


def guard(scratch: Path) -> str:
    marker = scratch / f"on-the-host-{secrets.token_hex(4)}"
    marker.touch()
    script = f"[ ! -e {shlex.quote(str(marker))} ] || exit 99; "
    if os.path.exists("/proc/1/comm"):
        # Builtins alone, so that it works when the process table is full.
        init = shlex.quote(Path("/proc/1/comm").read_text().strip())
        script += f'read -r init < /proc/1/comm && [ "$init" != {init} ] || exit 99; '
    return script


def skip_if_waived(box: Sandbox, rule: int) -> None:
    if rule in box.info.waived:
        pytest.skip(f"{box.info.provider} lacks this: {box.info.waived[rule]}")


def skip_if_simulation_waives(box: Sandbox, rule: int) -> None:
    """Skip a part of a rule that only a simulated box may waive."""
    if box.info.isolation == "simulated":
        skip_if_waived(box, rule)


def skip_without(box: Sandbox, capability: str) -> None:
    if capability not in box.info.capabilities:
        pytest.skip(f"{box.info.provider} does not declare {capability!r}")


def create_with_limit(create: Create, **limit: object) -> Sandbox:
    """Create a box with that limit, or skip the test if the provider can't even approximate it."""
    try:
        return create(**limit, approximate_limits=True)
    except Unsupported as refusal:
        assert all(name in str(refusal) for name in limit)
        pytest.skip(str(refusal))


def output_size(box: Sandbox, size: int) -> int:
    """Return how much output to ask for: less from a remote box, but still more than is buffered."""
    return size if box.info.native_id is None else size // 5


class Sleep:
    """A `sleep` that can be told from every other, and that ends by itself if a test fails."""

    def __init__(self) -> None:
        self.seconds = f"99.{secrets.randbelow(10**9):09}"

    def __str__(self) -> str:
        return f"sleep {self.seconds}"

    def count(self, box: Sandbox) -> int:
        # The brackets keep the search from finding itself.
        pattern = self.seconds.replace(".", "[.]")
        return box.run(f"grep -lszx '{pattern}' /proc/[0-9]*/cmdline").stdout.count("\n")

    def count_on_host(self) -> int:
        return sum(self.seconds.encode() in line.split(b"\0") for line in host_command_lines())


def host_command_lines() -> list[bytes]:
    lines = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            lines.append(path.read_bytes())
    return lines


def eventually(condition: Callable[[], object], timeout: float = 20) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
