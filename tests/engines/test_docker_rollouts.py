"""`map` on Docker, where a box can be lost in more ways."""

import pytest

import sandlot
from engines.cell import PYTHON
from engines.docker_api import ask
from support.rollouts import score, scores_with_kills

pytestmark = pytest.mark.engine("docker")


@pytest.mark.parametrize(("method", "action"), [("POST", "/kill"), ("DELETE", "?force=true")])
def test_scores_stay_the_same_when_containers_are_killed(sandlot_create, method, action):
    def kill(box):
        ask("docker", method, f"/containers/{box.info.native_id}{action}").raise_for_status()

    box = sandlot_create("docker", image=PYTHON)
    box.files.write("seed", "from the snapshot\n")
    snapshot = box.snapshot()
    outcomes, kills = scores_with_kills(15, kill, snapshot=snapshot)
    snapshot.delete()
    local = sandlot.map(
        lambda box, n: box.files.write("seed", "from the snapshot\n") and score(box, n), range(15)
    )
    assert [each.value for each in outcomes] == [each.value for each in local]
    assert sum(each.attempts - 1 for each in outcomes) == kills == 3
