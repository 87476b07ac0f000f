"""No surprise bills, and boxes that are meant to last."""

import asyncio
import os
import signal

import pytest

import sandlot
from hosted.scenarios.base import Hosted, at_the_service, native_id
from sandlot import AsyncSandbox, CommandFailed, InvalidArgument, NotFound, ProviderError, Sandbox, Secret
from sandlot_testing.conformance._base import eventually
from support.kept import keeper_of

# How long a box may outlive what it was promised.
SLACK = 120


class Bills(Hosted):
    def secrets(self):
        return [Secret("TOKEN", "the-real-value-0123456789", ["api.example.com"])] * self.holds_secrets

    def test_a_box_is_labelled_and_lasts_minutes_unless_it_is_renewed(self, create, service):
        box = create(labels={"team": "a"})
        (native,) = service.boxes()
        assert native["labels"].items() >= {"team": "a", "sandlot-box": "true", "sandlot-id": box.id}.items()
        assert box.info.native_id == native["id"]
        assert 0 < self.life_left(service) <= 300 + SLACK

    def test_the_lifetime_is_renewed_and_a_failure_does_not_stop_that(self, create, service):
        box = create(options={"lease": 10})
        service.fail("renew", "unavailable")
        last = self.life_left(service)

        def has_grown():
            nonlocal last
            last, before = self.life_left(service), last
            return last > before + 0.5

        assert eventually(has_grown)
        assert box.run("true").ok

    def test_gc_ends_a_killed_owners_box_and_nobody_elses(self, create, service, elsewhere):
        live = create()
        secret = "secrets=[Secret('TOKEN', 'a-value', ['api.example.com'])]" * self.holds_secrets
        with self.make_native({"sandlot-id": "not quite"}), self.owner(secret) as (owner, box_id):
            with elsewhere():
                assert sandlot.gc(self.provider) == []
            assert sandlot.gc(self.provider) == []
            owner.kill()
            owner.wait()
            assert len(service.boxes()) == 3
            assert sandlot.gc() == [box_id]
            assert sorted(each["labels"]["sandlot-id"] for each in service.boxes()) == [live.id, "not quite"]
            assert service.secrets() == []
        assert live.run("true").ok

    @pytest.mark.parametrize("op", ["create", "start"])
    async def test_a_create_that_is_cancelled_leaves_nothing(self, service, op):
        service.fail(op, "held")
        arguments = at_the_service(self.provider, {**self.create_args, "secrets": self.secrets()})
        creating = asyncio.create_task(AsyncSandbox.create(self.provider, **arguments))
        calls = []
        while op not in calls or not service.boxes():
            assert not creating.done(), creating.exception()
            calls += service.calls()
            await asyncio.sleep(0.02)
        creating.cancel()
        await asyncio.sleep(0)
        service.heal()
        with pytest.raises(asyncio.CancelledError):
            await creating
        assert (service.boxes(), service.secrets()) == ([], [])

    @pytest.mark.parametrize(("op", "kind"), [("create", "quota"), ("create", "lost"), ("start", "quota")])
    def test_a_create_that_fails_leaves_nothing(self, create, service, op, kind):
        service.fail(op, kind, times=1000)
        with pytest.raises(ProviderError):
            create(secrets=self.secrets())
        assert (service.boxes(), service.secrets()) == ([], [])

    def test_a_set_up_that_fails_leaves_nothing(self, create, service):
        with pytest.raises(CommandFailed):
            create(setup="exit 3")
        assert (service.boxes(), service.snapshots()) == ([], [])

    def test_a_delete_that_fails_says_so_and_gc_finishes_it(self, box, service):
        service.fail("delete", "auth", times=1000)
        with pytest.raises(ProviderError, match="sandlot gc"):
            box.close()
        service.heal()
        assert (sandlot.gc(), service.boxes()) == ([box.id], [])


class Kept(Hosted):
    async def test_an_integrations_box_ends_its_ttl_after_its_last_use(self, service):
        boxes = sandlot.KeptBoxes("mine", provider=self.provider, ttl=1800, **self.create_args)
        box = await boxes.create()
        await box.files.write("a.txt", "kept")
        await box.stop(if_unused=True)
        assert 0 < self.life_left(service) <= 1800 + 60 + SLACK
        async with await boxes.attach(box.id) as again:
            assert await again.files.read_text("a.txt") == "kept"
        await boxes.remove(box.id)

    def test_it_needs_a_ttl(self, create, service):
        with pytest.raises(InvalidArgument, match="ttl"):
            create(keep=True)
        assert "create" not in service.calls()

    def test_it_outlives_its_handle_and_its_keeper_until_its_ttl(self, create, service, elsewhere):
        terms = {
            "name": "dev",
            "labels": {"team": "a"},
            "env": {"NAME": "kept"},
            "network": ["api.example.com"],
        }
        with create(keep=True, ttl=3000, **terms) as box:
            box.files.write("a.txt", "here")
            keeper = keeper_of(box)
        assert 3000 - SLACK < self.life_left(service) <= 3000 + SLACK
        os.kill(keeper, signal.SIGKILL)
        assert eventually(lambda: Sandbox.list()[0].state == "stopped")
        with Sandbox.attach("dev") as again:
            assert again.run("cat a.txt; echo $NAME").stdout == "herekept\n"
        with elsewhere():
            assert Sandbox.list() == Sandbox.list(provider=self.provider, labels={"team": "b"}) == []
            (record,) = Sandbox.list(provider=self.provider, labels={"team": "a"})
            assert (record.id, record.name, record.labels, record.keep) == (
                box.id,
                "dev",
                {"team": "a"},
                True,
            )
            assert sandlot.gc(self.provider) == []
            with Sandbox.attach(box.id) as far:
                assert far.run("cat a.txt; echo $NAME").stdout == "herekept\n"
                assert far.info.network in (("api.example.com",), "unknown")
            assert self.life_left(service) <= 3000 + SLACK
            Sandbox.remove(box.id)
        assert service.boxes() == []
        assert eventually(lambda: Sandbox.list() == [])

    def test_a_threads_ttl_and_policy_follow_its_backend(self, service):
        from sandlot_deepagents import ThreadBackend

        def backend(**more):
            return ThreadBackend(namespace="app", provider=self.provider, **self.create_args, **more)

        with backend(ttl=1000, network=["api.example.com"]).get("t") as box:
            box.files.write("a.txt", "here")
            with pytest.raises(InvalidArgument, match="costs money"):
                box.extend(None)
        backend(ttl=2000, network=["api.example.com"]).get("t").close()
        assert 2000 < self.life_left(service) <= 2060 + SLACK
        with backend(ttl=2000).get("t") as box:
            assert (box.files.read("a.txt"), box.info.network) == (b"here", "none")
        assert eventually(lambda: len(service.boxes()) == 1)

    def test_one_that_expired_while_nobody_looked_is_not_found(self, create, service):
        with create(keep=True, ttl=3000) as box:
            os.kill(keeper_of(box), signal.SIGKILL)
        assert eventually(lambda: Sandbox.list()[0].state == "stopped")
        service.end(native_id(service))
        with pytest.raises(NotFound):
            Sandbox.attach(box.id)
        assert Sandbox.list() == []
