"""The stand-ins are only worth something if what backs them holds."""

import asyncio

import pytest

from hosted.stand_ins import backing
from sandlot_testing.conformance._base import Sleep, eventually


@pytest.fixture
async def service():
    service = backing.Service()
    yield service
    for machine in list(service.machines.values()):
        await machine.end()


async def test_output_is_followed_dropped_and_followed_again(service):
    process = await (await service.create()).start(["sh", "-c", "echo $$; cat; exit 3"])
    events = process.follow(0)
    assert (await anext(events)).data == b"%d\n" % process.pid
    assert service.do_drop_streams(False) == 1
    with pytest.raises(backing.Dropped):
        await anext(events)
    await process.write(b"\xff")
    await process.close_stdin()
    assert [event.data async for event in process.follow(1)] == [b"\xff"]
    assert process.exit_code == 3


async def test_a_signal_reaches_the_leader_alone_and_expiry_the_rest(service):
    machine, sleep = await service.create(lifetime=60), Sleep()
    process = await machine.start(["sh", "-c", f"{sleep} & echo; wait"])
    await anext(process.follow(0))
    await process.signal("SIGKILL")
    assert await process.wait() == 137
    assert eventually(lambda: sleep.count_on_host() == 1)
    await service.do_advance(61)
    assert (machine.why, service.machines, sleep.count_on_host()) == ("expired", {}, 0)


async def test_a_lost_answer_still_has_its_effect(service):
    done = []
    service.do_fail("create", "quota", 1, 0)
    service.do_fail("create", "lost", 1, 0)
    for kind in ("quota", "unavailable"):
        with pytest.raises(backing.Fault, match=kind):
            async with service.call("create"):
                done.append(kind)
    assert done == ["unavailable"]


async def test_a_call_that_is_healed_while_it_is_carried_out_is_not_held(service):
    service.do_fail("create", "held", 1, 0)
    async with asyncio.timeout(30), service.call("create"):
        service.do_heal()
