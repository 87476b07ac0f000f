"""The life cycle that `HostedProvider` gives any service: above all, that nothing is left to be billed."""

import asyncio
import contextlib
import json
import time
import traceback

import pytest

import sandlot
from sandlot import (
    AsyncSandbox,
    AuthFailed,
    NotFound,
    ProviderError,
    QuotaExceeded,
    RateLimited,
    Sandbox,
    SandboxGone,
    Secret,
    Snapshot,
    Unsupported,
    run_sync,
    state_folder,
)
from sandlot.base import retry
from sandlot.base.loop import on_loop
from sandlot.providers import GUEST_CAPABILITIES, Spec, StoredSecret, discovery
from sandlot_testing.conformance._base import eventually
from support.memory_service import KEY, Account, FullProvider, FullService, MinimalProvider, MinimalService

VALUE = "dummy-secret-0123456789"
WITH_A_SECRET = {"secrets": [Secret("TOKEN", VALUE, ["api.example.com"])], "options": {"egress": "service"}}


@pytest.fixture(autouse=True)
def account(own_state, tmp_path, monkeypatch):
    (tmp_path / "account").mkdir()
    account = Account(tmp_path / "account")
    monkeypatch.setattr(MinimalService, "account", account, raising=False)
    monkeypatch.setattr(retry, "FIRST_WAIT", 0)
    monkeypatch.setenv("MEMORY_KEY", KEY)
    for provider in (MinimalProvider(), FullProvider()):
        monkeypatch.setitem(discovery._providers, provider.name, provider)
    yield account
    account.heal()
    for snapshot in Snapshot.list():
        snapshot.delete()
    assert (account.machines, account.secrets, account.snapshots) == ({}, {}, set())
    assert eventually(lambda: account.open_clients == 0)


@pytest.fixture
def box(account):
    with Sandbox.create("memory", labels={"team": "a"}) as box:
        yield box
        account.heal()


@pytest.fixture
def provider():
    return discovery.load("memory")


def run(work):
    return run_sync(on_loop(work))


@contextlib.contextmanager
def kept(provider, ttl):
    """A kept box without a keeper, which would be another process and so have another account."""
    box = run(provider.create(Spec(keep=True, ttl=ttl)))
    try:
        run(box.confirm())
        yield box
    finally:
        run(box.destroy("the test is over"))


def labels(box_id, keep="false"):
    return {"sandlot-box": "true", "sandlot-id": box_id, "sandlot-keep": keep}


def time_left(account):
    (machine,) = account.machines.values()
    return machine.expires - time.time()


class TestMinimalService:
    def test_its_boxes_work_and_are_listed(self, account):
        with Sandbox.create("minimal", labels={"team": "a"}) as box:
            assert box.run("echo hi").stdout == "hi\n"
            assert (box.info.network, box.info.native_id) == ("none", *account.machines)
            assert box.info.capabilities == GUEST_CAPABILITIES | {"egress"}
            assert [each.id for each in Sandbox.list(provider="minimal", labels={"team": "a"})] == [box.id]
            assert Sandbox.list(provider="minimal", labels={"team": "b"}) == []

    @pytest.mark.parametrize(("ttl", "lifetime"), [(None, 24 * 3600), (1000, 1600)])
    def test_with_no_renewal_a_machine_lasts_for_its_ttl(self, account, ttl, lifetime):
        with Sandbox.create("minimal", ttl=ttl) as box:
            assert lifetime - 100 < time_left(account) <= lifetime
            box.extend(500)
            with pytest.raises(Unsupported, match="longer ttl"):
                box.extend(lifetime + 1)

    @pytest.mark.parametrize(
        "spec", [Spec(limits={"cpus": 1}), Spec(mounts={"/data": "/"}), Spec(keep=True, ttl=100)], ids=str
    )
    def test_what_it_does_not_mention_is_refused_without_a_call(self, account, spec):
        with pytest.raises(Unsupported):
            run(discovery.load("minimal").create(spec))
        assert account.calls == []

    def test_each_optional_part_adds_its_capability(self):
        assert FullProvider.capabilities - MinimalProvider.capabilities == {"keep", "snapshots", "public"}


class TestCreate:
    @pytest.mark.parametrize("call", ["put_secret", "create", "describe", "start"])
    @pytest.mark.parametrize(
        ("kind", "error"), [("auth", AuthFailed), ("quota", QuotaExceeded), ("rate_limit", RateLimited)]
    )
    def test_a_refusal_leaves_nothing_and_shows_no_key(self, account, call, kind, error):
        account.fail(call, kind)
        with pytest.raises(error) as failure:
            Sandbox.create("memory", **WITH_A_SECRET)
        assert "dummy-" not in "".join(traceback.format_exception(failure.value))
        assert account.calls.count(call) == (6 if kind == "rate_limit" else 1)
        assert (account.machines, account.secrets, [*state_folder("claims").iterdir()]) == ({}, {}, [])

    @pytest.mark.parametrize("call", ["put_secret", "create", "describe"])
    def test_lost_answers_leave_nothing_even_if_the_search_lags(self, account, call):
        account.fail(call, "lost")
        account.unlisted_for = 2
        with pytest.raises(ProviderError):
            Sandbox.create("memory", **WITH_A_SECRET)
        assert (account.calls.count(call), account.machines, account.secrets) == (6, {}, {})

    def test_a_secret_that_was_refused_is_not_deleted(self, account):
        for call in ("put_secret", "delete_secret"):
            account.fail(call, "auth")
        with pytest.raises(AuthFailed):
            Sandbox.create("memory", **WITH_A_SECRET)
        assert (sandlot.gc(), account.calls) == ([], ["put_secret"])

    def test_a_launch_that_tries_again_stores_the_secrets_that_are_missing(self, account, monkeypatch):
        async def launch(service, request, create):
            with contextlib.suppress(RateLimited):
                await create(request)
            return await create(request)

        monkeypatch.setattr(FullService, "launch", launch)
        account.fail("put_secret", "rate_limit", times=6, skip=1)
        secrets = [Secret(name, VALUE, ["api.example.com"]) for name in ("FIRST", "SECOND")]
        with Sandbox.create("memory", **{**WITH_A_SECRET, "secrets": secrets}):
            assert (len(account.secrets), account.calls.count("put_secret")) == (2, 8)

    def test_a_lost_answer_makes_one_machine(self, account):
        account.fail("create", "lost", times=2)
        with Sandbox.create("memory") as box:
            assert [*account.machines] == [box.info.native_id]

    def test_a_start_that_may_have_worked_is_not_repeated(self, account):
        account.fail("start", "unavailable", times=1)
        with pytest.raises(ProviderError):
            Sandbox.create("memory")
        assert account.calls.count("start") == 1

    @pytest.mark.parametrize("call", ["put_secret", "create", "describe"])
    async def test_a_cancellation_leaves_nothing(self, account, call):
        account.fail(call, "held")
        account.unlisted_for = 1000
        creating = asyncio.create_task(AsyncSandbox.create("memory", **WITH_A_SECRET))
        assert await asyncio.to_thread(account.holding.wait, 60)
        creating.cancel()
        await asyncio.sleep(0)
        account.heal()
        with pytest.raises(asyncio.CancelledError):
            await creating
        assert (account.machines, account.secrets) == ({}, {})

    def test_a_create_that_hangs_is_given_up_and_its_machine_found(self, account, monkeypatch):
        monkeypatch.setattr(FullService, "slow_timeout", 0.2)
        account.fail("create", "held")
        with pytest.raises(ProviderError, match="Memory did not answer"):
            Sandbox.create("memory")
        assert account.machines == {}

    def test_a_machine_that_is_refused_once_made_and_cannot_be_deleted_is_left_for_gc(
        self, account, monkeypatch
    ):
        async def refuse(*_):
            raise Unsupported("It is too small.")

        monkeypatch.setattr(FullService, "describe", refuse)
        account.fail("delete", "unavailable")
        with pytest.raises(Unsupported):
            Sandbox.create("memory")
        account.heal()
        assert len(sandlot.gc()) == 1

    def test_without_a_key_nothing_is_called_and_doctor_says_so(self, account, provider, monkeypatch):
        assert [check.status for check in run(provider.check())] == ["ok"]
        monkeypatch.delenv("MEMORY_KEY")
        with pytest.raises(AuthFailed, match="MEMORY_KEY"):
            Sandbox.create("memory")
        assert [check.status for check in run(provider.check())] == ["not set up"]
        assert (account.calls, [*state_folder("claims").iterdir()]) == ([], [])


class TestLifetime:
    def test_the_lease_is_renewed_past_a_failure(self, account):
        account.fail("extend", "auth", times=1)
        with Sandbox.create("memory", options={"lease": 0.5}):
            assert eventually(lambda: account.calls.count("extend") > 2)
            assert time_left(account) <= 0.5

    def test_a_ttl_that_the_service_cuts_short_is_refused(self, account, provider):
        account.max_lifetime = 3600
        with pytest.raises(Unsupported, match="at most 3,600 s"), kept(provider, 7200):
            pass

    def test_a_delete_is_tried_six_times_and_the_secrets_go_anyway(self, account):
        box = Sandbox.create("memory", **WITH_A_SECRET)
        account.fail("delete", "unavailable")
        with pytest.raises(ProviderError, match="sandlot gc"):
            box.close()
        assert (account.calls.count("delete"), account.secrets) == (6, {})
        account.heal()
        assert sandlot.gc() == [box.id]

    def test_a_machine_that_the_service_ended_says_why(self, account, box):
        account.change(box.info.native_id, state="ended", reason="it was preempted")
        account.halt(box.info.native_id)
        with pytest.raises(SandboxGone, match="it was preempted"):
            eventually(lambda: not box.run("sleep 0.01"))
        box.close()
        account.machines.clear()

    def test_a_paused_machine_is_left_until_gc(self, account, box):
        account.change(box.info.native_id, state="paused")
        account.halt(box.info.native_id)
        with pytest.raises(SandboxGone, match="paused"):
            eventually(lambda: not box.run("sleep 0.01"))
        box.close()
        assert (len(account.machines), sandlot.gc("memory")) == (1, [box.id])

    def test_a_kept_machine_that_is_unavailable_is_not_taken_for_gone(self, account, provider):
        with kept(provider, 1000) as box:
            account.change(box.info.native_id, state="unavailable", reason="it is migrating")
            with pytest.raises(ProviderError, match="migrating"):
                run(box.why_gone())


class TestRollback:
    def test_one_machine_takes_over_with_the_same_labels(self, account, box):
        box.files.write("a.txt", "good")
        snapshot, (old,) = box.snapshot(), account.machines.values()
        box.files.write("a.txt", "bad")
        box.rollback(snapshot)
        (new,) = account.machines.values()
        assert (new.labels, box.info.native_id, box.files.read("a.txt")) == (old.labels, new.id, b"good")
        assert new.id != old.id

    @pytest.mark.parametrize(
        ("call", "kind"),
        [("get", "auth"), ("create", "quota"), ("create", "lost"), ("extend", "unavailable")],
    )
    def test_a_failure_before_the_switch_leaves_the_box_as_it_was(self, account, box, call, kind):
        snapshot, before = box.snapshot(), box.info.native_id
        process = box.spawn("cat")
        account.fail(call, kind)
        with pytest.raises(ProviderError):
            box.rollback(snapshot)
        assert [*account.machines] == [before]
        process.write("alive")
        process.close_stdin()
        assert process.wait(60).stdout == "alive"

    def test_a_failure_after_the_switch_ends_the_box_and_both_machines(self, account, box):
        snapshot = box.snapshot()
        account.fail("start", "quota")
        with pytest.raises(sandlot.SandlotError):
            box.rollback(snapshot)
        assert eventually(lambda: not account.machines)

    def test_an_old_machine_that_cannot_be_deleted_goes_with_the_box(self, account, box, caplog):
        snapshot = box.snapshot()
        account.fail("delete", "unavailable")
        box.rollback(snapshot)
        assert (len(account.machines), box.run("true").ok) == (2, True)
        assert "left for a later clean-up" in caplog.text
        assert [each.id for each in Sandbox.list(provider="memory")] == [box.id]

    def test_the_box_never_returns_to_an_old_machine_that_was_not_deleted(self, account, box):
        snapshot = box.snapshot()
        account.fail("delete", "unavailable")
        box.rollback(snapshot)
        account.heal()
        process = box.spawn("cat")
        account.end(box.info.native_id)
        with pytest.raises(SandboxGone):
            process.wait(60)
        box.close()
        assert account.machines == {}

    def test_an_old_machine_that_cannot_be_deleted_keeps_no_other_running(
        self, account, provider, monkeypatch
    ):
        async def refuse_the_first(service, machine_id):
            if machine_id == first:
                raise ProviderError("It is stuck.")
            account.end(machine_id)

        with kept(provider, 1000) as box, monkeypatch.context() as patch:
            first, state = box.info.native_id, run(box.capture())
            patch.setattr(FullService, "delete", refuse_the_first)
            run(box.restore(state))
            run(box.restore(state))
            assert [*account.machines] == [first, box.info.native_id]
            with pytest.raises(ProviderError, match="stuck"):
                run(box.free())
            assert [*account.machines] == [first]
            run(box.release())

    def test_a_replacement_has_the_labels_even_if_the_old_machine_has_just_ended(self, account, provider):
        with kept(provider, 1000) as box:
            state, old = run(box.capture()), account.machines[box.info.native_id]
            account.change(old.id, state="ended", labels={})
            run(box.restore(state))
            assert [machine.labels for machine in account.machines.values()] == [old.labels]
            run(box.release())

    @pytest.mark.parametrize("call", ["create", "extend", "delete"])
    async def test_a_cancelled_one_leaves_one_machine_that_works(self, account, call):
        async with await AsyncSandbox.create("memory") as box:
            snapshot = await box.snapshot()
            account.fail(call, "held")
            rolling_back = asyncio.create_task(box.rollback(snapshot))
            assert await asyncio.to_thread(account.holding.wait, 60)
            rolling_back.cancel()
            await asyncio.sleep(0)
            account.heal()
            with pytest.raises(asyncio.CancelledError):
                await rolling_back
            assert (await box.run("true")).ok
            assert [*account.machines] == [box.info.native_id]

    def test_a_kept_box_ends_when_it_would_have_and_a_lost_replacement_in_minutes(self, account, provider):
        with kept(provider, 5000) as box:
            state = run(box.capture())
            run(box.restore(state))
            assert 4900 < time_left(account) <= 5061
            account.fail("create", "lost")
            account.fail("list", "unavailable")
            with pytest.raises(ProviderError):
                run(box.restore(state))
            _, lost = account.machines.values()
            assert lost.expires - time.time() <= 300
            account.heal()
            run(box.release())

    def test_a_box_whose_end_is_unknown_is_not_given_a_short_one(self, account, provider):
        account.add(labels("memory-kept", "true"))
        box = run(provider.revive("memory-kept", Spec(keep=True)))
        with pytest.raises(Unsupported, match="when this box ends"):
            run(box.restore({"id": "any"}))
        run(box.destroy("the test is over"))

    def test_the_box_follows_a_rollback_on_another_computer(self, account, box):
        old = account.machines[box.info.native_id]
        new = account.add(old.labels)
        account.end(old.id)
        assert eventually(lambda: new.id in account.processes)
        assert (box.run("true").ok, box.info.native_id) == (True, new.id)


class TestSnapshots:
    def test_a_forks_goes_with_the_last_fork(self, account, box):
        with box.fork(2) as forks:
            forks[0].close()
            assert len(account.snapshots) == 1
        assert account.snapshots == set()

    def test_one_whose_answer_is_lost_is_deleted(self, account, box):
        account.fail("snapshot", "lost")
        with pytest.raises(ProviderError):
            box.snapshot()
        assert (account.snapshots, box.run("true").ok) == (set(), True)

    def test_one_that_cannot_be_deleted_waits_for_gc(self, account, box):
        snapshot = box.snapshot()
        account.fail("delete_snapshot", "unavailable")
        with pytest.raises(ProviderError, match="1 of 1 snapshots"):
            snapshot.delete()
        assert account.calls.count("delete_snapshot") == 6
        account.heal()
        sandlot.gc("memory")
        assert account.snapshots == set()

    def test_one_that_a_dead_owner_was_taking_goes_with_its_box(self, account, provider):
        with kept(provider, 1000) as box:
            run(box.capture())
        assert len(account.snapshots) == 1
        run(provider.remove(box.id))
        run(provider.collect())
        assert account.snapshots == set()


class TestLeftovers:
    def test_gc_takes_only_sandlots_own_that_nobody_wants(self, account):
        account.add(labels("memory-abandoned"), abandoned=True)
        account.add(labels("memory-paused"), state="paused")
        wanted = [
            account.add(labels("memory-live")),
            account.add(labels("memory-kept", "true"), state="paused"),
            account.add(labels("memory-rolled-back"), abandoned=True),
            account.add(labels("memory-rolled-back")),
            account.add({"sandlot-id": "memory-abandoned"}, abandoned=True),
        ]
        for owner, created in (("memory-gone", 0), ("memory-live", 0), ("memory-new", time.time())):
            account.secrets[owner] = StoredSecret(name=owner, box_id=owner, created=created)
        assert sandlot.gc("memory") == ["memory-abandoned", "memory-gone", "memory-paused"]
        assert ([*account.machines.values()], [*account.secrets]) == (wanted, ["memory-live", "memory-new"])
        account.machines.clear()
        account.secrets.clear()

    @pytest.mark.parametrize("has_note", [True, False], ids=["a note, as Daytona's", "no note, as E2B's"])
    def test_a_claim_of_an_earlier_version_is_cleared(self, account, has_note):
        box_id = "memory-0123456789ab"
        machine = account.add(labels(box_id))
        account.secrets["a"] = StoredSecret(name="a", box_id=box_id, created=time.time())
        (claim := state_folder("claims") / box_id).mkdir()
        if has_note:
            note = {
                "format": 1,
                "guest": "p",
                "sandboxes": [machine.id],
                "secrets": ["a"],
                "unanswered": False,
            }
            (claim / "note.json").write_text(json.dumps(note))
            account.unlisted_for = 1000
        assert (sandlot.gc(), account.machines, account.secrets) == ([box_id], {}, {})

    def test_a_box_that_is_not_there_or_is_paused_is_not_attached(self, account, provider):
        with pytest.raises(NotFound):
            run(provider.connect("memory-none", Spec()))
        paused = account.add(labels("memory-paused"), state="paused")
        with pytest.raises(Unsupported, match="Resume"):
            run(provider.connect("memory-paused", Spec()))
        account.end(paused.id)

    def test_a_wrapped_machine_stays_its_makers(self, account, provider):
        box = run(provider.wrap(account.add({})))
        assert (box.info.network, box.info.capabilities & {"keep", "snapshots"}) == ("unknown", set())
        assert run(box.public_url(80)) == f"https://{box.info.native_id}-80.test"
        run(box.stop("it was closed"))
        assert not {"extend", "delete", "list"} & set(account.calls)
        account.end(box.info.native_id)
