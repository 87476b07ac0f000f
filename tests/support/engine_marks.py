"""The mark `engine(NAME)`: the test runs only in a cell where scripts/test-engines started that engine."""

import os

import pytest

STARTED = os.environ.get("SANDLOT_TEST_ENGINES", "").split()
_SOCKETS = {name: os.environ[name] for name in ("DOCKER_HOST", "CONTAINER_HOST") if name in os.environ}


@pytest.fixture(autouse=True, scope="session")
def _the_cells_engines(_clean_environment):
    """Other tests are kept from every engine. A cell has none but those that were started for it."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _SOCKETS.items() if STARTED else ():
            patch.setenv(name, value)
        yield


def pytest_configure(config):
    config.addinivalue_line("markers", "engine(name): needs what scripts/engines/NAME.sh starts")


def pytest_collection_modifyitems(config, items):
    def is_elsewhere(item):
        mark = item.get_closest_marker("engine")
        return bool(mark) and mark.args[0] not in STARTED

    config.hook.pytest_deselected(items=list(filter(is_elsewhere, items)))
    items[:] = [item for item in items if not is_elsewhere(item)]
