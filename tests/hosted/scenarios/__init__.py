"""The tests that every hosted provider inherits. Its own test module says where it differs:

    @pytest.fixture(scope="module")
    def service():
        with StandIn("mine") as service:
            yield service

    class Mine:
        provider = "mine"
        key_variables = ("MINE_API_KEY",)

        def make_native(self, labels): ...

    class TestUse(Mine, scenarios.Use): ...

and so on, for each class here. Import this module and not its names, or pytest collects the bases too.
"""

import pytest

pytest.register_assert_rewrite(
    *(f"hosted.scenarios.{name}" for name in ("agents", "base", "bills", "faults", "use"))
)

from hosted.scenarios.agents import Agents, LangChain  # noqa: E402
from hosted.scenarios.base import Hosted  # noqa: E402
from hosted.scenarios.bills import Bills, Kept  # noqa: E402
from hosted.scenarios.faults import Faults  # noqa: E402
from hosted.scenarios.use import Network, Snapshots, Use  # noqa: E402
from sandlot_testing import ProviderConformance  # noqa: E402

__all__ = [
    "Agents",
    "Bills",
    "Conformance",
    "Faults",
    "Hosted",
    "Kept",
    "LangChain",
    "Network",
    "Snapshots",
    "Use",
]


class Conformance(ProviderConformance):
    @pytest.fixture(autouse=True)
    def _nothing_is_left(self, service, _shared):
        yield
        still_in_use = [_shared.box.info.native_id] if _shared.box else []
        assert [native["id"] for native in service.boxes()] == still_in_use
