"""What every hosted provider must do, on Modal's own SDK against a stand-in."""

import contextlib
import os
import time

import modal
import pytest

from hosted import scenarios
from hosted.control import StandIn


@pytest.fixture(scope="module")
def service():
    with StandIn("modal") as service:
        yield service


class OnModal:
    provider = "modal"
    key_variables = ("MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET")
    sdk_tries = 4

    @contextlib.contextmanager
    def make_native(self, labels):
        # The SDK's shared client would go on calling this stand-in after it has ended.
        with modal.Client.from_credentials(*map(os.environ.get, self.key_variables)) as client:
            app = modal.App.lookup("sandlot", client=client, create_if_missing=True)
            native = modal.Sandbox.create(app=app, tags=labels, block_network=True)
            try:
                yield native
            finally:
                native.terminate()
                native.detach()

    def life_left(self, service):
        """A sandbox ends with its main process, which waits for as long as it was last told to."""
        (native,) = service.boxes()
        seconds, since = native["notes"]["main_was_told"]
        return min(native["expires_in"], int(seconds) - (time.time() - since))


class TestConformance(OnModal, scenarios.Conformance): ...


class TestLangChain(OnModal, scenarios.LangChain): ...


class TestAgents(OnModal, scenarios.Agents): ...


class TestUse(OnModal, scenarios.Use): ...


class TestNetwork(OnModal, scenarios.Network): ...


class TestSnapshots(OnModal, scenarios.Snapshots): ...


class TestBills(OnModal, scenarios.Bills):
    # Lost answers don't fail a create here: the sandbox is found by its name.
    @pytest.mark.parametrize(("op", "kind"), [("create", "quota"), ("create", "auth"), ("start", "quota")])
    def test_a_create_that_fails_leaves_nothing(self, create, service, op, kind):
        super().test_a_create_that_fails_leaves_nothing(create, service, op, kind)


class TestKept(OnModal, scenarios.Kept): ...


class TestFaults(OnModal, scenarios.Faults): ...
