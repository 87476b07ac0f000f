"""The contract, and what users do, on real pods under the shipped Role."""

from typing import ClassVar

import pytest

import sandlot
from engines.cell import PYTHON
from engines.engine_scenarios import Deleted, Everyday, Images, Kept, Primes
from engines.kubernetes_cluster import TRUST, kubectl
from sandlot_testing import ProviderConformance

pytestmark = pytest.mark.engine("kubernetes")


class TestUse(Primes, Everyday, Images, Kept, Deleted):
    provider = "kubernetes"
    create_args: ClassVar = {"image": PYTHON}

    def delete(self, box):
        kubectl("delete", "pod", box.id, "--wait=false")


@pytest.mark.timeout(600)
def test_map_runs_fifty_items_over_pods(own_state):
    def square(box, number):
        return box.run(f"test ! -e used && touch used && echo $(({number} ** 2)) $HOSTNAME").check().stdout

    labels = {"batch": "fifty"}
    outcomes = sandlot.map(square, range(50), concurrency=10, provider="kubernetes", labels=labels)
    assert [outcome.error for outcome in outcomes] == [None] * 50
    squares, pods = zip(*(outcome.value.split() for outcome in outcomes), strict=True)
    assert list(map(int, squares)) == [number**2 for number in range(50)]
    assert len(set(pods)) == 50
    assert sandlot.Sandbox.list(provider="kubernetes", labels=labels) == []


def test_a_pool_hands_out_fresh_pods(own_state):
    labels, pods = {"batch": "pool"}, set()
    with sandlot.Pool(2, provider="kubernetes", image=PYTHON, labels=labels) as pool:
        for _ in range(3):
            with pool.take() as box:
                pods.add(box.run("test ! -e used && touch used && hostname").check().stdout)
    assert len(pods) == 3
    assert sandlot.Sandbox.list(provider="kubernetes", labels=labels) == []


class TestConformance(ProviderConformance):
    provider = "kubernetes"
    # The probe, which the tests above go through, would add a wait to each of these. The default image is the
    # registry's too, and is not looked up again for each pod, as one that is tagged `latest` is.
    create_args: ClassVar = {"options": TRUST}

    def test_rule_8_deleting_the_workspace(self, box):
        """It is a volume, which can be emptied but not deleted."""
        box.files.write("a/b.txt", "there")
        with pytest.raises(OSError, match="/workspace"):
            box.files.remove(box.workdir, recursive=True)
        assert box.run("pwd; ls -A").check().stdout == "/workspace\n"
        box.files.write("a.txt", "back")
        assert box.run("cat a.txt").stdout == "back"
