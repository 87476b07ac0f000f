"""Conformance tests of how boxes end."""

import asyncio
import contextlib
import secrets
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import pytest

from sandlot import AsyncSandbox, Sandbox, SandboxGone

from ._base import Create, Sleep, WithOwnState, eventually, own_box

_OWNER = """
import ast, sys
from sandlot import Sandbox
box = Sandbox.create(sys.argv[1], **ast.literal_eval(sys.argv[2]))
start = box.spawn if box.info.isolation == "simulated" else box.run
start(f"setsid sleep {sys.argv[3]}{sys.argv[4]} &")
print("here" if box.info.native_id is None else "elsewhere", flush=True)
sys.stdin.read()
"""


class LifecycleTests(WithOwnState):
    """Rule 10: nothing leaks, however a box ends."""

    @pytest.fixture
    def labelled(self) -> dict[str, Any]:
        """Arguments for `create`, with a label by which this test's boxes are found, wherever they are."""
        labels = {**self.create_args.get("labels", {}), "conformance": secrets.token_hex(6)}
        return {**self.create_args, "labels": labels}

    def _listed(self, labelled: dict[str, Any]) -> list[str]:
        return [box.id for box in Sandbox.list(provider=self.provider, labels=labelled["labels"])]

    def test_rule_10_an_exception_closes_the_box(
        self, create: Create, boxes: Path, labelled: dict[str, Any]
    ) -> None:
        sleep = Sleep()
        with pytest.raises(KeyError), create(**labelled) as box:
            assert eventually(lambda: self._listed(labelled) == [box.id])
            if box.info.isolation != "simulated":
                box.run(f"setsid {sleep} & mkdir -p a/b && chmod 0 a/b a")
                assert eventually(lambda: sleep.count(box) == 1)
            raise KeyError
        assert sleep.count_on_host() == 0
        assert list(boxes.glob("*")) == []
        assert eventually(lambda: not self._listed(labelled))
        with pytest.raises(SandboxGone):
            box.run("true")

    @own_box
    def test_rule_10_closing_twice_is_harmless(self, box: Sandbox) -> None:
        for end in (box.close, box.close, box.destroy, box.destroy):
            end()
        assert "gone" in repr(box)

    def test_rule_10_a_cancelled_create_leaves_nothing(
        self, create: Create, boxes: Path, labelled: dict[str, Any]
    ) -> None:
        create().close()
        delays = [0, *(0.0005 * 1.5**step for step in range(14))]
        began = time.monotonic()
        with create():
            if (took := time.monotonic() - began) > 2 * delays[-1]:
                # Those would all land in the first stage of so slow a create.
                delays = [took * step / 6 for step in range(7)]

        async def cancel_at_each_stage() -> None:
            for delay in delays:
                task = asyncio.create_task(AsyncSandbox.create(self.provider, **labelled))
                await asyncio.sleep(delay)
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await (await task).close()
                assert list(boxes.glob("*")) == []  # noqa: ASYNC240

        asyncio.run(cancel_at_each_stage())
        assert eventually(lambda: not self._listed(labelled))

    @pytest.mark.parametrize("how", ["killed", "exits"])
    def test_rule_10_a_box_ends_with_its_owner(
        self, create: Create, boxes: Path, labelled: dict[str, Any], how: str
    ) -> None:
        sleep = Sleep()
        # In two parts, so that the owner's own command line is not taken for the sleep.
        arguments = [self.provider, repr(labelled), sleep.seconds[:4], sleep.seconds[4:]]
        pipe = subprocess.PIPE
        with subprocess.Popen([sys.executable, "-c", _OWNER, *arguments], stdin=pipe, stdout=pipe) as owner:
            assert owner.stdout is not None
            where = owner.stdout.readline()
            assert where in (b"here\n", b"elsewhere\n")
            if how == "killed":
                owner.kill()
        if where == b"here\n" or how == "exits":
            assert eventually(lambda: sleep.count_on_host() == 0)
        if how == "killed":
            # A box that is elsewhere may last until then, or until its lease runs out.
            create().close()
        assert eventually(lambda: not self._listed(labelled) and sleep.count_on_host() == 0)
        assert list(boxes.glob("*")) == []
