from datetime import timedelta
from unittest import mock

import pytest

from sandlot import AsyncSandbox, Conflict, InvalidArgument, KeptBoxes, NotFound, Sandbox, Secret

pytestmark = pytest.mark.usefixtures("kept_state")


def key(*hosts):
    return Secret("KEY", "a-dummy-s3cr3t", hosts)


async def test_only_its_own_boxes_are_opened_listed_and_removed():
    boxes = KeptBoxes("mine", labels={"a": "b"})
    box, other = await boxes.create(), await AsyncSandbox.create(name="private")
    async with other:
        for stored in (other.id, "private", "privat", f"{box.id}\n"):
            with pytest.raises(NotFound, match=r"in the namespace 'mine'\. It may have ended\.$"):
                await boxes.attach(stored)
            await boxes.remove(stored)
        await KeptBoxes("theirs").remove(box.id)
        assert len(Sandbox.list()) == 2
    assert [(each.id, each.labels["a"], each.expires) for each in await boxes.list()] == [(box.id, "b", None)]
    await boxes.remove(box.id)
    assert Sandbox.list() == []


async def test_a_box_that_may_do_more_than_a_new_one_is_refused(tmp_path):
    given = {
        "network": ["a.test", "b.test"],
        "deny": ["c.test"],
        "secrets": [key("a.test")],
        "env": {"A": "1"},
        "mounts": {"/data": tmp_path},
    }
    box = await KeptBoxes("mine", **given).create()
    await box.stop()
    for change in [
        *({name: None} for name in given),
        {"network": ["a.test"]},
        {"secrets": [key("b.test")]},
        {"mounts": {"/data": tmp_path / "less"}},
        {"min_isolation": "vm"},
        {"user": "nobody"},
    ]:
        with pytest.raises(Conflict, match="files are still in"):
            await KeptBoxes("mine", **given | change).attach(box.id)
    assert Sandbox.list()[0].state == "stopped"
    more = {
        "network": ["d.test", "b.test", "a.test"],
        "secrets": iter([key("a.test"), Secret("OTHER", "another-s3cr3t", ["d.test"])]),
        "packages": ["pytest"],
    }
    async with await KeptBoxes("mine", **given | more).attach(box.id) as again:
        assert "d.test" not in again.info.network and list(again.info.secrets) == ["KEY"]


async def test_a_box_with_a_higher_limit_than_is_now_given_is_refused():
    default = await KeptBoxes("mine").create()
    limited = await KeptBoxes("mine", pids=100, approximate_limits=True).create()
    for box, pids in ((default, 100), (limited, 99)):
        with pytest.raises(Conflict, match=f"pids={pids}.*files are still in"):
            await KeptBoxes("mine", pids=pids).attach(box.id)
    for box, pids in ((default, 10**6), (default, "unlimited"), (limited, "100"), (limited, 101)):
        await (await KeptBoxes("mine", pids=pids).attach(box.id)).close()


@pytest.mark.parametrize("provider", ["kubernetes", pytest.param("e2b", marks=pytest.mark.slow)])
async def test_no_default_deletes_the_files_of_a_remote_box(provider, monkeypatch):
    boxes = KeptBoxes("mine", provider=provider)
    monkeypatch.setattr(AsyncSandbox, "create", mock.AsyncMock(side_effect=AssertionError))
    with pytest.raises(InvalidArgument, match=f"{provider} box.*Pass ttl"):
        await boxes.create()


async def test_the_labels_stay_the_same_so_that_stored_boxes_still_open():
    given = {"network": "a.test", "env": {"A": "1"}, "mounts": {"/data": "/usr"}, "secrets": [key("a.test")]}
    box = await KeptBoxes("mine", keep=False, deny=["b.test"], **given).create()
    async with box:
        assert box.labels == {
            "kept.namespace": "mine",
            "kept.settings": "f7922c9d3353",
            "kept.allows": "5957952e7fa1 604759a0e72d 6410890e233b c0f496188d9a",
        }


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"idle_timeout": 900}),
        ({"idle_timeout": None}, {"idle_timeout": None}),
        ({"keep": False, "ttl": 60}, {"keep": False, "ttl": 60}),
        ({"ttl": timedelta(hours=1)}, {"idle_timeout": 900, "sliding": timedelta(hours=1)}),
        ({"provider": "kubernetes", "ttl": 60}, {"sliding": 60}),
        ({"provider": "kubernetes", "ttl": None}, {}),
        pytest.param({"provider": "modal", "ttl": 60}, {"ttl": 86400, "sliding": 60}, marks=pytest.mark.slow),
    ],
)
async def test_lifetimes(given, expected, monkeypatch):
    seen = {}

    class Box:
        async def extend(self, ttl, *, sliding):
            seen["sliding"] = sliding and ttl

    async def create(*, labels, provider=None, **arguments):
        seen.update(arguments)
        return Box()

    boxes = KeptBoxes("mine", **given)
    monkeypatch.setattr(AsyncSandbox, "create", create)
    await boxes.create()
    assert seen == {"keep": True} | expected


@pytest.mark.parametrize("given", [{"name": "a"}, {"nework": []}, {"ttl": -1}, {"secrets": ["a"]}])
def test_bad_arguments_are_refused_at_once(given):
    with pytest.raises(InvalidArgument):
        KeptBoxes("mine", **given)
