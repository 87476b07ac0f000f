"""Feeds the host's end of the link whatever atheris thinks of. It takes libFuzzer's flags."""

import asyncio
import sys
import tempfile

import atheris

with atheris.instrument_imports(include=["sandlot.guest", "sandlot.boxes.link.channel"]):
    from sandlot import SandboxGone
    from sandlot.boxes.link.channel import Link, encode
    from sandlot.guest import wire
    from sandlot.guest.text_frames import TextFramer


class Nowhere(asyncio.WriteTransport):
    def write(self, *_):
        pass

    set_write_buffer_limits = abort = is_closing = write


def one_input(data):
    source, link = atheris.FuzzedDataProvider(data), Link("fuzzed", {})
    link.connection_made(Nowhere())
    channels = [link.open({"op": "exec"}) for _ in range(2)]
    if source.ConsumeBool():
        link.data_received(wire.frame(wire.HELLO, 0, encode({"version": wire.VERSION})))
    framer = TextFramer()
    while source.remaining_bytes() and not link.end_state.ended:
        how, body = source.ConsumeIntInRange(0, 2), source.ConsumeBytes(source.ConsumeIntInRange(0, 200))
        if how == 0:
            link.data_received(body)
        elif how == 1:
            # Few random bytes are a frame, and it is frames that reach the channels.
            link.data_received(
                wire.frame(source.ConsumeIntInRange(1, 8), source.ConsumeIntInRange(0, 6), body)
            )
        else:
            try:
                for _, _, unwrapped in framer.decode(body):
                    link.data_received(unwrapped)
            except wire.BadFrame:
                link.fail("a gap")
    link.connection_lost(None)
    for channel in channels:
        while next_frame(channel):
            pass


def next_frame(channel):
    """Once the link is lost, no call may wait."""
    try:
        channel.receive().send(None)
    except StopIteration as stop:
        return stop.value
    except SandboxGone:
        return None
    raise AssertionError("It hangs.")


if __name__ == "__main__":
    limits = [
        "-timeout=20",
        "-rss_limit_mb=1024",
        "-malloc_limit_mb=64",
        f"-artifact_prefix={tempfile.gettempdir()}/",
    ]
    atheris.Setup([sys.argv[0], *limits, *sys.argv[1:]], one_input)
    atheris.Fuzz()
