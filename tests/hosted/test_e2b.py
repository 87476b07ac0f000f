"""What every hosted provider must do, on E2B's SDK."""

import pytest

from hosted import scenarios
from hosted.control import StandIn
from hosted.e2b_account import OnE2B


@pytest.fixture(scope="module")
def service():
    with StandIn("e2b") as service:
        yield service


class TestConformance(OnE2B, scenarios.Conformance):
    pass


class TestUse(OnE2B, scenarios.Use):
    pass


class TestNetwork(OnE2B, scenarios.Network):
    pass


class TestSnapshots(OnE2B, scenarios.Snapshots):
    pass


class TestBills(OnE2B, scenarios.Bills):
    pass


class TestKept(OnE2B, scenarios.Kept):
    pass


class TestFaults(OnE2B, scenarios.Faults):
    pass


class TestAgents(OnE2B, scenarios.Agents):
    pass


class TestLangChain(OnE2B, scenarios.LangChain):
    pass
