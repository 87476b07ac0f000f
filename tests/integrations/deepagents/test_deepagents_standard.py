"""langchain-tests' own suite for sandboxes, on bubblewrap."""

import pytest

from sandlot import Sandbox
from sandlot_deepagents import SandlotBackend
from support.deepagents_suite import SandboxSuite

# pytest 9 warns of how the suite itself declares a fixture.
pytestmark = pytest.mark.filterwarnings("ignore:Class-scoped fixture")


class TestBubblewrap(SandboxSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Sandbox.create("bubblewrap") as box:
            yield SandlotBackend(box)
