"""A guest that says whatever it likes about names, links and sizes touches nothing outside the target."""

import asyncio
import contextlib
import itertools
import random

import pytest

from sandlot import SandlotError, TooLarge
from sandlot.guest import sync_wire as wire
from sandlot.providers import Exit, Output, Running
from sandlot.transfer.box import channel
from support import trees

FILE, FOLDER, LINK = wire.FILE | 0o644, wire.FOLDER | 0o755, wire.LINK | 0o777
PAUSE = object()


def stamp(mode, size=0):
    return b"%d %d 1 1 1" % (mode, size)


class Liar(Running):
    """Lists `entries`, each a path, a mode and content. `lies` replace its answers to whole requests."""

    def __init__(self, entries, lies):
        self.entries, self.lies = entries, lies
        self.answer = iter(())

    async def write(self, data):
        op, *arguments = data[4:-4].split(b"\0")[:-1]
        known = {path: (stamp(mode, len(content)), content) for path, mode, content in self.entries}
        if op.decode() in self.lies:
            self.answer = iter(self.lies[op.decode()])
        elif op == b"get":
            self.answer = (wire.block(known[path][0]) + known[path][1] + b"+" for path in arguments)
        else:
            listing = [field for path, mode, data in self.entries for field in (path, stamp(mode, len(data)))]
            answers = {b"enter": [stamp(FOLDER), b""], b"scan": listing, b"stat": [b""] * len(arguments)}
            self.answer = wire.blocks(answers.get(op, [stamp(FILE), b"0"] * len(arguments)))

    async def read(self):
        for piece in self.answer:
            if piece is not PAUSE:
                return Output("stdout", piece)
            await asyncio.sleep(0.01)
        return Exit(status=0)

    async def kill(self):
        pass


@pytest.fixture
def target(tmp_path):
    """The folder that may be written. The test fails if anything beside it has changed."""
    world = trees.write(tmp_path / "world", {"outside/precious": "mine", "target/exit": "-> ../outside"})
    trees.write(world, {"target/.git/config": "mine"})

    def rest():
        found = trees.read(world, times=True)
        return {
            path: facts for path, facts in found.items() if "/.git" in path or not path.startswith("target")
        }

    before = rest()
    yield world / "target"
    assert rest() == before
    for path in trees.read(world / "target"):
        assert ".sandlot-draft" not in path


@pytest.fixture
def lie(box, target, monkeypatch):
    box.push(target, exclude=["exit", "*.log"])

    def lie(entries=(), **lies):
        async def start(command, *, confirm):
            return Liar(entries, lies)

        monkeypatch.setattr(box.aio._keeper.box, "shared_folder", None)
        monkeypatch.setattr(box.aio._keeper.box, "start", start)

    return lie


@pytest.fixture(params=["pull", "apply"])
def take(request, box, target):
    if request.param == "pull":
        return lambda **limits: box.pull(".", target, overwrite=True, **limits)
    return lambda **limits: box.diff(**limits).apply()


@pytest.mark.parametrize(
    "name", ["../outside/precious", "a/../../x", "{world}/x", "..", ".", "", "a//b", "x" * 300]
)
def test_a_false_name_stops_the_transfer(lie, take, target, name):
    lie([(b"fine", FILE, b""), (name.format(world=target.parent).encode(), FILE, b"theirs")])
    with pytest.raises(SandlotError, match="The box sent the name"):
        take()
    assert not (target / "fine").exists()


@pytest.mark.parametrize("path", [b"l/precious", b"l/deep/x"])
def test_files_inside_a_link_stop_the_transfer(lie, take, path):
    lie([(b"l", LINK, b"../outside"), (path, FILE, b"theirs")])
    with pytest.raises(SandlotError, match="no folder"):
        take()


def test_devices_setuid_and_git_are_refused(lie, take, target):
    entries = [(b"disk", 0o060666, b""), (b"su", wire.FILE | 0o6755, b"x"), (b".git/config", FILE, b"x")]
    lie([*entries, (".g\u200cit/x".encode(), FILE, b""), (b"GIT~1/x", FILE, b""), (b"nul", LINK, b"a\0b")])
    assert take().copied == ["su"]
    assert (target / "su").stat().st_mode & 0o7777 == 0o755


@pytest.mark.parametrize(
    "answer",
    [
        [wire.block(stamp(FILE, 10**15)), b"x"],
        [wire.block(stamp(FILE, 9)), b"short"],
        [wire.block(stamp(FILE, 2)), b"far too long"],
        [wire.block(stamp(LINK, 10)), b"../outside+"],
        [wire.block(b"%d -5 1 1 1" % FILE)],
        [b"\xff\xff\xff\xff"],
    ],
)
def test_a_false_size_or_kind_leaves_no_file(lie, take, target, answer):
    lie([(b"a", FILE, b"ok"), (b"f", FILE, b"ok")], get=[wire.block(stamp(FILE, 2)) + b"ok+", *answer])
    with pytest.raises(SandlotError):
        take()
    assert sorted(path.name for path in target.iterdir()) == [".git", "exit"]


def test_a_bottomless_tree_is_refused(lie, take):
    lie([(b"d/" * 2000 + b"f", FILE, b"")])
    with pytest.raises(TooLarge, match="folders deep"):
        take()


def test_an_endless_listing_is_cut_off(lie, take):
    lie(scan=itertools.repeat(wire.block(b"x" * 100_000)))
    with pytest.raises(TooLarge, match="max_files"):
        take(max_files=100)


@pytest.mark.parametrize("rhythm", [[PAUSE], [PAUSE, b"x"]])
def test_silence_or_a_trickle_is_given_up_on(lie, take, monkeypatch, rhythm):
    monkeypatch.setattr(channel, "SILENCE_TIMEOUT", 0.2)
    lie([(b"f", FILE, b"")], get=itertools.chain([wire.block(stamp(FILE, 10**9))], itertools.cycle(rhythm)))
    with pytest.raises(SandlotError, match="stopped answering"):
        take()


def test_the_host_applies_the_ignore_rules_itself(box, lie):
    lie([(b"run.log", FILE, b""), (b"x.log/inside", FILE, b""), (b"new", FILE, b"")])
    assert box.diff().added == ["new"]


def test_a_pulled_file_keeps_the_name_that_was_asked_for(box, lie, target):
    lie([(b"../outside/precious", FILE, b"x")], enter=wire.blocks([stamp(FILE, 1), b"../outside/precious"]))
    assert box.pull("asked", target).copied == ["asked"]


@pytest.mark.slow
def test_random_lies(lie, take, target):
    chance, words, landed = random.Random(4), [b"a", b"b", b"exit", b".git", b"precious", b"config"], 0

    def path(choices):
        return b"/".join(chance.choices(choices, k=chance.randint(1, 3)))

    for _ in range(150):
        kinds = chance.choices([FILE, FOLDER, LINK, LINK], k=3)
        lie([(path(words), kind, path([*words, b"..", b"..", b".", b"outside"])) for kind in kinds])
        with contextlib.suppress(SandlotError):
            landed += len(take().copied)
    assert landed > 10
