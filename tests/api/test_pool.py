"""`Pool`."""

import os

import pytest

from sandlot import Conflict, InvalidArgument, Pool
from sandlot_testing.conformance._base import eventually


class TestPool:
    def test_boxes_are_ready_replaced_and_never_reused(self, boxes):
        with Pool(2, env={"A": "a"}) as pool:
            waiting = set(os.listdir(boxes))
            taken = [pool.take() for _ in range(4)]
            assert ({box.id for box in taken[:2]}, len({box.id for box in taken})) == (waiting, 4)
            assert eventually(lambda: pool.ready == 2)
        for box in taken:
            with box:
                assert box.run("ls; touch used; echo $A").stdout == "a\n"
        assert list(boxes.glob("*")) == []
        with pytest.raises(Conflict, match="closed"):
            pool.take()

    async def test_async_and_a_dead_box_is_passed_over(self):
        async with Pool(1) as pool:
            await pool._ready[0].destroy()
            async with await pool.atake() as box:
                assert (await box.run("true")).ok

    def test_closing_while_it_fills_leaves_nothing(self, boxes):
        for _ in range(5):
            Pool(6).close()
            assert list(boxes.glob("*")) == []

    def test_a_wrong_argument(self):
        with pytest.raises(InvalidArgument, match="size=0"):
            Pool(0)
        with pytest.raises(InvalidArgument, match="Leave out keep=True"):
            Pool(2, keep=True)
        with pytest.raises(InvalidArgument, match="memory="), Pool(2, memory="lots"):
            pass
