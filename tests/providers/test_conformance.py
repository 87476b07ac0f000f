from typing import ClassVar

import pytest

from sandlot import Sandbox
from sandlot_testing import ProviderConformance


class TestBubblewrap(ProviderConformance):
    provider = "bubblewrap"


@pytest.mark.slow
class TestBubblewrapWithoutCgroups(ProviderConformance):
    provider = "bubblewrap"
    create_args: ClassVar = {"options": {"cgroups": False}}


@pytest.mark.slow
class TestAttached(ProviderConformance):
    """Through a keeper's socket, as every kept box is used."""

    provider = "bubblewrap"

    @pytest.fixture
    def create(self, sandlot_create):
        def create(**arguments):
            box = Sandbox.attach(sandlot_create(self.provider, **arguments).id)
            # As for the handle that made it.
            box.aio.close = box.aio.destroy
            return box

        return create


class TestSubprocess(ProviderConformance):
    provider = "subprocess"
