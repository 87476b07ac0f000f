"""The wire format, bounded output, and a guest that lies."""

import asyncio
import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandlot import Info, Limit, SandboxGone, SandlotError, TooLarge
from sandlot.guest import wire
from sandlot.keeper.capture import Capture
from sandlot.model import file_replies
from sandlot.providers import Command, GuestBox

HELLO = wire.frame(wire.HELLO, 0, b'{"version": 1}')
FRAMES = st.tuples(st.integers(wire.HELLO, wire.CLOSE), st.integers(0, 2**32 - 1), st.binary(max_size=40))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


class Transport:
    def __init__(self):
        self.written = b""

    def write(self, data):
        self.written += data

    def set_write_buffer_limits(self, high):
        pass

    def is_closing(self):
        return False

    def abort(self):
        pass


def connected_box(greeting=HELLO):
    limits = dict.fromkeys(("cpus", "memory", "disk", "pids"), Limit())
    info = Info(
        provider="", isolation="vm", network="none", capabilities=frozenset(), limits=limits, waived={}
    )
    box = GuestBox("liar", info, workdir="/", env={})
    box.protocol.connection_made(Transport())
    box.protocol.data_received(greeting)
    return box


@given(st.lists(FRAMES, max_size=5), st.integers(1, 30))
def test_frames_survive_any_cutting(frames, step):
    stream, decoder = b"".join(wire.frame(*frame) for frame in frames), wire.Decoder(40)
    assert [
        frame for at in range(0, len(stream), step) for frame in decoder.feed(stream[at : at + step])
    ] == frames


@given(JSON)
def test_the_guests_json_is_json(value):
    assert json.loads(wire.dumps(value)) == wire.loads(json.dumps(value).encode()) == value


@pytest.mark.parametrize(
    ("sent", "why"),
    [
        (b"\x03\0\0\0\x01\xff\xff\xff\xff", "a frame of 4294967295 bytes"),
        (b"Traceback (most recent call last)", "unknown kind"),
        (wire.frame(wire.CLOSE, 1, b"[" * 100_000), "not a JSON object"),
        (wire.frame(wire.DATA, 7, b"a"), "not open"),
        (wire.frame(wire.DATA, 1, bytes(wire.CHUNK)) * 30, "more data than it had credit for"),
        (wire.frame(wire.DATA, 1) * 50_000, "more data than it had credit for"),
        (wire.frame(wire.OPEN, 2, b'{"op": "exec"}'), "no right to make"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_frame_costs_the_box(sent, why):
    box = connected_box()
    process = await box.start(Command(command="true"), confirm=False)
    box.protocol.data_received(sent)
    with pytest.raises(SandboxGone, match=why):
        while True:
            await process.read()


async def test_another_version_is_refused():
    box = connected_box(wire.frame(wire.HELLO, 0, b'{"version": 2}'))
    assert not await box.greeting(1)
    assert "version 1" in await box.ended()


async def test_an_answer_past_its_bound_is_cut_off():
    box = connected_box()
    call = asyncio.create_task(box.file_call("read", {}, None, 10))
    await asyncio.sleep(0)
    box.protocol.data_received(wire.frame(wire.DATA, 1, bytes(11)))
    with pytest.raises(TooLarge):
        await call


@given(
    st.dictionaries(st.sampled_from(["status", "errno", "refused", "stopped_for", "touched", "count"]), JSON)
)
def test_any_outcome_is_a_value_or_one_of_our_errors(outcome):
    async def read():
        box = connected_box()
        process = await box.start(Command(command="true"), confirm=False)
        box.protocol.data_received(wire.frame(wire.CLOSE, 1, json.dumps(outcome).encode()))
        assert type((await process.read()).status) is int

    with contextlib.suppress(SandlotError):
        asyncio.run(read())
    with contextlib.suppress(SandlotError, OSError):
        file_replies.raise_for("read", {"path": "a", "most": 1}, outcome)
        assert outcome.get("refused") is outcome.get("errno") is None


@given(
    st.lists(st.tuples(st.sampled_from(["stdout", "stderr"]), st.binary(max_size=300)), max_size=8),
    st.integers(0, 600),
)
def test_capture_keeps_exactly_the_head_and_the_tail(chunks, most):
    capture = Capture(most)
    for chunk in chunks:
        capture.add(*chunk)
    whole = {
        name: b"".join(data for stream, data in chunks if stream == name) for name in ("stdout", "stderr")
    }
    for name, data in whole.items():
        kept = data if len(data) <= most else data[: most - most // 2] + data[len(data) - most // 2 :]
        assert capture.data(name) == kept
        assert len(capture.text(name)) <= most
    assert capture.truncated == any(len(data) > most for data in whole.values())
    assert len(capture.finish()) <= 2 * most
