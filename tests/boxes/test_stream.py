"""The guest over a provider's process, as containers and services have it."""

import asyncio
import dataclasses
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sandlot
from sandlot import NotFound, ProviderError, Sandbox, SandboxGone, Secret, Unsupported
from sandlot.base import retry
from sandlot.base.loop import on_loop
from sandlot.boxes.stream import stream_box, transport
from sandlot.guest.text_frames import TextFramer
from sandlot.guest.wire import BadFrame
from sandlot.model.spec import Spec
from sandlot.providers import discovery
from sandlot_testing.conformance._base import Sleep, eventually
from support.nested import NestedProvider


@pytest.fixture
def create(sandlot_create, monkeypatch):
    monkeypatch.setitem(discovery._providers, "nested", NestedProvider())
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.001)
    return lambda **arguments: sandlot_create("nested", **arguments)


@pytest.fixture
def box(create):
    return create()


def inner(box):
    return box.aio._keeper.box


def data_of(framer, text):
    return b"".join(data for _, _, data in framer.decode(text))


@given(st.lists(st.tuples(st.binary(min_size=1), st.integers(0, 200))), st.integers(1, 50))
def test_writes_that_were_cut_short_and_repeated_arrive_once(writes, size):
    sender, receiver, text = TextFramer(), TextFramer(), b""
    for data, got_through in writes:
        text += (lines := sender.encode(data))[:got_through] + lines
    received = b"".join(data_of(receiver, text[at : at + size]) for at in range(0, len(text), size))
    assert received == b"".join(data for data, _ in writes)


@pytest.mark.parametrize(
    "then", [lambda framer: framer.encode(b"more"), lambda framer: framer.encode_note(b"pong")]
)
def test_a_loss_is_noticed(then):
    (sender := TextFramer()).encode(b"lost")
    with pytest.raises(BadFrame, match="missing"):
        TextFramer().decode(then(sender))


def test_a_write_whose_answer_was_lost_starts_nothing_twice(box):
    process, write = inner(box).process, inner(box).process.write
    faults = [ProviderError("No answer.", transient=True)] * 2

    async def unreliable(data):
        await write(data)
        if faults:
            raise faults.pop()

    process.write = unreliable
    box.run("echo once >> log").check()
    assert (box.files.read("log"), faults) == (b"once\n", [])


def test_closing_does_not_hang_on_an_sdk_that_hides_a_cancellation(create):
    box, writing = create(audit="off"), []
    process, write = inner(box).process, inner(box).process.write

    async def hides_it(data):
        process.write = write
        writing.append(data)
        try:
            await asyncio.sleep(99)
        except asyncio.CancelledError:
            raise ProviderError("The request was cancelled.", transient=True) from None

    process.write = hides_it
    stream = inner(box)._executor._transport
    stream._writing.get_loop().call_soon_threadsafe(stream._ping)
    assert eventually(lambda: writing)
    box.close()
    assert inner(box).outer.closed


def test_lost_output_never_passes_for_the_whole(box):
    background, sleep = Sleep(), Sleep()
    box.run(f"{background} &")
    lost = []
    inner(box).process.on_output = lambda data: (
        data if lost or len(data) < 2000 else lost.append(data) or b"\n"
    )
    with pytest.raises(ProviderError, match="output is incomplete"):
        box.run(f"seq 100000; {sleep}")
    assert (sleep.count(box), background.count(box)) == (0, 1)


def test_a_stream_that_goes_silent_is_replaced(create, monkeypatch):
    monkeypatch.setattr(transport, "PING_INTERVAL", 0.5)
    box = create()
    inner(box).process.on_input = lambda _: b"\n"
    with pytest.raises(ProviderError, match="stopped answering"):
        box.files.read("a")
    monkeypatch.setattr(transport, "PING_INTERVAL", 12)
    assert box.run("echo back").stdout == "back\n"


def test_a_guest_that_is_killed_comes_back_with_its_proxy(create, serve, guard):
    box = create(network=[f"127.0.0.1:{(server := serve()).port}"])
    assert box.run(f"{guard} kill -9 $PPID; sleep 99").reason == "signal"
    assert box.run(f"curl -sf http://127.0.0.1:{server.port}/").ok


@pytest.mark.slow
def test_a_guest_that_is_stopped_wakes_each_time(box, guard):
    for _ in range(2):
        assert box.run(f"{guard} kill -STOP $PPID; echo on").stdout == "on\n"


def test_a_box_that_is_deleted_from_outside(box):
    process = box.spawn("sleep 99")
    sandlot.run_sync(inner(box).outer.destroy())
    for call in (process.wait, lambda: box.run("true")):
        with pytest.raises(SandboxGone, match="it was deleted"):
            call()


def test_the_audit_has_file_changes_as_the_boxs_word(box):
    box.run("touch a .b")
    box.audit()
    box.run("echo more > a; rm .b")
    box.close()
    found = {(e.source, e.detail["op"], e.detail["path"][11:]) for e in box.audit() if e.kind == "file"}
    changes = [("created", "a"), ("created", ".b"), ("changed", "a"), ("deleted", ".b")]
    assert found == {("box", *change) for change in changes}


def test_the_audit_tells_a_push_from_an_edit_that_follows_it(box, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    box.push(tmp_path)
    box.run("echo more > a")
    last = {event.detail["path"][11:]: event.detail.get("during") for event in box.audit().of("file")}
    assert last == {"a": None, "b": "push"}


def test_the_lease_is_renewed_while_the_box_is_open(create):
    box = create(options={"lease": 0.1})
    assert eventually(lambda: inner(box).renewals[:3] == [0.1] * 3)


def test_a_delete_that_fails_is_left_for_gc(own_state, create, monkeypatch):
    # The sweep that follows a create could get there first.
    monkeypatch.setattr(NestedProvider, "_sweep_quietly", lambda _: asyncio.sleep(0))
    box = create()

    async def refuse():
        raise ProviderError("The service is down.")

    inner(box).free = refuse
    with pytest.raises(ProviderError, match=r"could not be deleted.*sandlot gc"):
        box.close()
    assert (box.id in sandlot.gc(), inner(box).outer.closed) == (True, True)
    assert list((own_state / "claims").iterdir()) == []


@pytest.fixture
def leftovers(own_state, monkeypatch):
    """The ids of 19 boxes whose owners have died. Each is taken off the list when it is deleted."""
    monkeypatch.setitem(discovery._providers, "nested", provider := NestedProvider())
    left = sorted(provider.new_id() for _ in range(19))
    for box_id in left:
        (sandlot.state_folder("claims") / box_id).mkdir()

    async def remove(box_id):
        if box_id in provider.stuck:
            raise ProviderError("It is locked.")
        left.remove(box_id)

    provider.stuck, provider.remove = [], remove
    return left


def test_a_box_that_cannot_be_deleted_keeps_no_other_and_is_named(leftovers):
    provider = discovery.load("nested")
    provider.stuck.append(stuck := leftovers[9])
    with pytest.raises(ProviderError, match=rf"1 of 19 boxes could not be deleted: {stuck}\. It is locked"):
        sandlot.gc()
    assert leftovers == [stuck]
    provider.stuck.clear()
    assert (sandlot.gc(), leftovers) == ([stuck], [])


def test_a_search_that_fails_keeps_none_of_this_machines_leftovers(leftovers):
    async def refuse():
        raise ProviderError("The search is down.")

    discovery.load("nested").strays = refuse
    with pytest.raises(ProviderError, match="search is down"):
        sandlot.gc("nested")
    assert leftovers == []


def test_the_sweep_after_a_create_logs_what_it_could_not_delete(leftovers, sandlot_create, caplog):
    discovery.load("nested").stuck.append(stuck := leftovers[0])
    sandlot_create("nested")
    assert eventually(lambda: f"could not be deleted: {stuck}" in caplog.text)
    assert leftovers == [stuck]


def test_the_lease_is_renewed_soon_after_the_machine_has_slept(create, monkeypatch):
    monkeypatch.setattr(stream_box, "_MAX_SLEEP", 0.05)
    box = create(options={"lease": 3000})
    later = SimpleNamespace(time=lambda: time.time() + 700, monotonic=time.monotonic)
    monkeypatch.setattr(stream_box, "time", later)
    assert eventually(lambda: inner(box).renewals == [3000])


def test_a_lease_that_cannot_be_renewed_is_logged(create, caplog):
    async def refuse(_):
        raise ProviderError("The service is down.")

    inner(box := create(options={"lease": 0.5})).renew = refuse
    assert eventually(lambda: f"The lease of {box.id} could not be renewed" in caplog.text)


def test_a_secret_that_a_service_holds_does_not_pass_for_replaced(create, monkeypatch):
    monkeypatch.setattr(NestedProvider, "own_egress", True)
    box = create(secrets=[Secret("KEY", "the-first-value", ["a.test"])], options={"egress": "service"})
    inner(box).info = dataclasses.replace(inner(box).info, secrets={"KEY": "nested"})
    Sandbox.attach(box.id, secrets=[Secret("KEY", "the-first-value", ["a.test"])]).close()
    with pytest.raises(Unsupported, match="nested holds KEY"):
        Sandbox.attach(box.id, secrets=[Secret("KEY", "another-value", ["a.test"])])


def test_a_kept_box_that_another_account_cannot_find_is_not_swept(own_state, monkeypatch):
    monkeypatch.setattr(NestedProvider, "billed", True)
    provider = NestedProvider()
    (sandlot.state_folder("claims") / (box_id := provider.new_id())).mkdir()
    with pytest.raises(NotFound):
        sandlot.run_sync(on_loop(provider.revive(box_id, Spec(keep=True))))
    assert sandlot.run_sync(on_loop(provider.sweep())) == []


def test_a_rollback_that_the_hosts_disk_fails_leaves_no_call_waiting(box):
    async def roll_back():
        async with inner(box).restart():
            raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        sandlot.run_sync(on_loop(roll_back()))
    with pytest.raises(SandboxGone, match="could not be rolled back"):
        box.run("true", timeout=1)
