import pytest

from sandlot import Sandbox


@pytest.fixture(scope="module", params=["bubblewrap", "subprocess"])
def shared(request):
    with Sandbox.create(request.param) as box:
        yield box
