"""What the shared scenarios need to know of a provider, and their fixtures."""

import contextlib
import subprocess
import sys
from typing import ClassVar

import pytest

from sandlot import Sandbox, Snapshot
from sandlot.base import retry
from sandlot.providers import discovery
from sandlot_testing.conformance._base import eventually

# Those that a box makes by itself, whatever it is asked to do.
_IN_THE_BACKGROUND = ("renew", "list", "get", "token")


class Hosted:
    provider: ClassVar[str]
    key_variables: ClassVar[tuple[str, ...]]
    """The variables that hold the key. An error about it must name the first."""
    create_args: ClassVar[dict] = {}
    resumes_streams: ClassVar[bool] = True
    """Whether output that was written while the stream was down can still be had."""
    holds_secrets: ClassVar[bool] = True
    """Whether the service can hold a `Secret` that is sent as `Authorization: Bearer ...`."""

    sdk_tries: ClassVar[int] = 1
    """How often the SDK sends a delete that fails, where that can't be turned off."""
    wildcard_options: ClassVar[dict] = {}
    """What the service needs to allow `*.name`."""

    def make_native(self, labels):
        """A context manager: a running sandbox, made with the provider's own SDK and deleted afterwards."""
        raise NotImplementedError

    def life_left(self, service):
        """For how many more seconds the service's one box is billed, if nobody sees to it."""
        (native,) = service.boxes()
        return native["expires_in"]

    @pytest.fixture(autouse=True)
    def _nothing_is_left(self, service, own_state, monkeypatch):
        monkeypatch.setattr(retry, "FIRST_WAIT", 0.01)
        service.reset()
        yield
        service.reset()
        try:
            for record in Sandbox.list():
                Sandbox.remove(record.id)
            for snapshot in Snapshot.list():
                snapshot.delete()
            assert eventually(lambda: not service.boxes() and not service.secrets(), 10)
        finally:
            for native in service.boxes():
                service.end(native["id"])

    @pytest.fixture
    def create(self, sandlot_create, _nothing_is_left):
        """Unless a test says otherwise, the service holds its box's secrets."""
        return lambda **arguments: sandlot_create(
            self.provider, **at_the_service(self.provider, self.create_args | arguments)
        )

    @pytest.fixture
    def box(self, create):
        return create()

    @pytest.fixture
    def elsewhere(self, own_state, tmp_path, monkeypatch):
        """Inside this context manager, sandlot knows no more than it would on another machine."""

        @contextlib.contextmanager
        def elsewhere():
            with monkeypatch.context() as patch:
                patch.setenv("SANDLOT_HOME", str(tmp_path / "another machine"))
                yield

        return elsewhere

    @contextlib.contextmanager
    def owner(self, more="", then="pass"):
        """A process that holds a box, and that box's id. After a line of input, it runs `then`."""
        arguments = at_the_service(self.provider, self.create_args)
        make = f"box = Sandbox.create({self.provider!r}, **{arguments!r}, {more})"
        program = f"from sandlot import *; {make}; print(box.id, flush=True); input(); {then}"
        pipe = subprocess.PIPE
        with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe, text=True) as owner:
            try:
                yield owner, owner.stdout.readline().strip()
            finally:
                owner.kill()


def at_the_service(provider, arguments):
    """Arguments for `create` with which the service holds the box's secrets, if it can."""
    if not discovery.load(provider).own_egress:
        return arguments
    return arguments | {"options": {"egress": "service", **arguments.get("options", {})}}


def requests(service):
    return [op for op in service.calls() if op not in _IN_THE_BACKGROUND]


def native_id(service):
    (native,) = service.boxes()
    return native["id"]


def kept_in(folder, value):
    return [path for path in folder.rglob("*") if path.is_file() and value.encode() in path.read_bytes()]
