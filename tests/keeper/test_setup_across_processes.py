"""A setup that several processes want at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlot import Sandbox, Snapshot


@pytest.mark.slow
def test_kept_boxes_that_start_together_run_it_once(kept_state):
    def create(_):
        with Sandbox.create(keep=True, setup="sleep 1; cat /proc/sys/kernel/random/uuid > run") as box:
            return box.setup.cached, box.files.read_text("run")

    with ThreadPoolExecutor(3) as pool:
        cached, runs = zip(*pool.map(create, range(3)), strict=True)
    assert (sorted(cached), len(set(runs)), len(Snapshot.list())) == ([False, True, True], 1, 1)
    assert [*kept_state.glob("setup-owners-1/*")] == []
