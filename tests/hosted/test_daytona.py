"""The Daytona provider and Daytona's own SDK, against a stand-in."""

import contextlib
import subprocess
import sys
import urllib.request

import pytest
from daytona import AsyncDaytona, Daytona, DaytonaConfig, v2

import sandlot
from hosted import scenarios
from hosted.control import StandIn
from sandlot import (
    AuthFailed,
    InvalidArgument,
    NotFound,
    QuotaExceeded,
    Sandbox,
    Secret,
    Unsupported,
)
from sandlot.providers import RequestRejected
from sandlot_remote.daytona.service import DaytonaService
from sandlot_testing.conformance._base import eventually
from support.kept import kill_keeper

MIB = 1 << 20
WITH_A_SECRET = "secrets=[Secret('TOKEN', 'a-value', ['api.example.com'])]"
TOKEN = Secret("TOKEN", "the-real-value-0123456789", ["api.example.com"])


@pytest.fixture(scope="module")
def service():
    with StandIn("daytona") as service:
        yield service


class OnDaytona:
    provider = "daytona"
    key_variables = ("DAYTONA_API_KEY",)

    @contextlib.contextmanager
    def make_native(self, labels):
        with Daytona(DaytonaConfig(events=v2.SandboxEventsConfig(enabled=False))) as daytona:
            native = daytona.v2.create(labels=labels, resources=v2.Resources(cpu_max=1, memory_max_mib=1024))
            try:
                yield native
            finally:
                native.delete()


class TestConformance(OnDaytona, scenarios.Conformance): ...


class TestLangChain(OnDaytona, scenarios.LangChain): ...


class TestAgents(OnDaytona, scenarios.Agents): ...


class TestUse(OnDaytona, scenarios.Use): ...


class TestNetwork(OnDaytona, scenarios.Network): ...


class TestSnapshots(OnDaytona, scenarios.Snapshots): ...


class TestBills(OnDaytona, scenarios.Bills): ...


class TestKept(OnDaytona, scenarios.Kept): ...


class TestFaults(OnDaytona, scenarios.Faults): ...


class TestDaytonasOwnWays(OnDaytona, scenarios.Hosted):
    @pytest.fixture
    def setting(self, service):
        with contextlib.ExitStack() as undo:

            def setting(name, value):
                service.ask("set", name, value)
                undo.callback(service.ask, "set", name, 0)

            yield setting

    def test_what_daytona_is_told(self, create, service):
        box = create(cpus=1, memory="512MiB", disk="11g", options={"region": "eu"}, env={"DAYTONA_A": "1"})
        (native,) = service.boxes()
        assert [native["limits"][name] for name in ("cpus", "memory", "disk")] == [1, 512 * MIB, 11 << 30]
        assert native["notes"]["policy"] == {"block_all": True, "allow_domains": []}
        assert native["notes"]["lifecycle"] == {"timeout_seconds": 300, "on_timeout": "delete"}
        assert (native["notes"]["region"], box.run("echo $DAYTONA_A").stdout) == ("eu", "1\n")

    @pytest.mark.parametrize(
        ("arguments", "error", "words"),
        [
            ({"cpus": 1.5}, Unsupported, "whole CPUs"),
            ({"memory": "256MiB"}, Unsupported, "memory.*at least 512 MiB.*approximate_limits"),
            ({"disk": "2g", "approximate_limits": True}, Unsupported, "disk.*at least 10 GiB"),
            ({"memory": "1000g"}, Unsupported, "memory_max_mib"),
            ({"network": ["example.com:8443"]}, Unsupported, "example.com:8443.*egress"),
            ({"network": ["example.com:443"]}, Unsupported, "80 and 443"),
            ({"network": ["192.0.2.1"]}, Unsupported, "public names"),
            ({"options": {"region": 1}}, InvalidArgument, "region"),
            ({"image": "example.com/no-such:1"}, InvalidArgument, "no-such.*manifest unknown"),
        ],
    )
    def test_what_it_cannot_do_says_so(self, create, service, arguments, error, words):
        images = service.ask("images")
        with pytest.raises(error, match=words):
            create(**arguments, secrets=[TOKEN])
        assert (service.boxes(), service.secrets(), service.ask("images")) == ([], [], images)

    def test_less_memory_than_a_vm_has_is_approximate_and_stays_so(self, create, service):
        kill_keeper(box := create(memory="200MiB", approximate_limits=True, keep=True, ttl=3000))
        assert service.boxes()[0]["limits"]["memory"] == 512 * MIB
        with Sandbox.attach(box.id) as again:
            limit = again.info.limits["memory"]
            assert (limit.value, limit.enforcement) == (200 * MIB, "approximate")

    @pytest.mark.parametrize(
        ("kind", "error", "words"),
        [
            ("permission", AuthFailed, "DAYTONA_API_KEY"),
            ("feature", Unsupported, "organization lacks a feature: secrets"),
            ("hold", RequestRejected, "under review"),
        ],
    )
    def test_a_403_blames_the_key_only_if_it_is_about_the_key(self, create, service, kind, error, words):
        service.fail("secret", kind)
        with pytest.raises(error, match=words) as failure:
            create(secrets=[TOKEN])
        assert type(failure.value) is error

    def test_an_image_is_imported_once_or_found_by_its_name(self, create, service):
        for _ in range(2):
            create(image="example.com/team/python:3.13")
        (image,) = service.ask("images")
        create(image=image["name"])
        assert image["source"] == {"type": "registry", "ref": "example.com/team/python:3.13"}
        assert [native["notes"]["image"] for native in service.boxes()] == [image["id"]] * 3

    def test_a_box_that_is_slow_to_start_is_waited_for(self, create, service, setting):
        setting("boot_time", 0.5)
        assert create().run("true").ok
        assert service.calls()[:3] == ["create", "get", "start"]

    def test_a_sandbox_that_fails_as_it_is_made_is_deleted_even_if_it_cannot_be_looked_up(
        self, create, service, monkeypatch
    ):
        really_open = DaytonaService.open

        async def open_with_a_failing_create(self):
            await really_open(self)
            really_create = self._client.create

            async def create_and_fail(*args, **kwargs):
                native = await really_create(*args, **kwargs)
                service.fail("get", "auth")
                raise v2.SandboxTerminalStateError(native.id, "error")

            monkeypatch.setattr(self._client, "create", create_and_fail)

        monkeypatch.setattr(DaytonaService, "open", open_with_a_failing_create)
        with pytest.raises(AuthFailed):
            create()
        assert service.boxes() == []

    def test_a_box_that_search_has_yet_to_see_is_deleted_all_the_same(self, service, setting):
        setting("search_lag", 3600)
        with self.owner(WITH_A_SECRET) as (_, box_id):
            assert Sandbox.list(provider="daytona") == []
        assert (sandlot.gc(), service.boxes(), service.secrets()) == ([box_id], [], [])

    def test_gc_on_another_machine_finds_an_overdue_box_and_orphaned_secrets(
        self, service, setting, elsewhere
    ):
        setting("secrets_age", 3600)
        with self.owner(WITH_A_SECRET) as (_, expired), self.owner(WITH_A_SECRET) as (_, overdue):
            pass
        with Daytona() as daytona, elsewhere():
            daytona.v2.secrets.set("SANDLOT_mine_0", "a-value", allowed_domains=["api.example.com"])
            try:
                assert sandlot.gc("daytona") == []
                service.end(service.boxes()[0]["id"])
                service.advance(200)
                assert sandlot.gc("daytona") == sorted([expired, overdue])
                assert (service.boxes(), service.secrets()) == ([], ["SANDLOT_mine_0"])
            finally:
                daytona.v2.secrets.delete("SANDLOT_mine_0")

    def test_a_killed_keepers_guest_ends_when_the_box_is_attached_again(self, create, service):
        kill_keeper(box := create(keep=True, ttl=3000))
        with Sandbox.attach(box.id) as again:
            assert eventually(lambda: service.boxes()[0]["running"] == 1)
            assert again.run("true").ok

    def test_a_rollback_that_is_refused_leaves_the_box_as_it_was(self, box, service):
        snapshot, process = box.snapshot(), box.spawn("cat")
        service.fail("create", "quota")
        with pytest.raises(QuotaExceeded, match="max_concurrent_sandboxes"):
            box.rollback(snapshot)
        process.write("alive")
        process.close_stdin()
        assert process.wait(60).stdout == "alive"

    def test_a_snapshot_that_was_deleted_on_daytona(self, box, service):
        snapshot = box.snapshot()
        with Daytona() as daytona:
            daytona.v2.images.delete(*service.snapshots())
        with pytest.raises(InvalidArgument, match="no longer has"):
            box.rollback(snapshot)
        assert box.run("true").ok

    def test_a_rollback_on_another_machine_keeps_the_secrets_and_the_ttl(self, create, service, elsewhere):
        site = service.site("api.example.com")
        box = create(keep=True, ttl=3000, secrets=[TOKEN], memory="1g")
        with elsewhere(), Sandbox.attach(box.id) as far:
            assert (far.info.secrets, far.info.limits["memory"].value) == ({"TOKEN": "daytona"}, 1024 * MIB)
            far.rollback(far.snapshot())
            assert 2800 < self.life_left(service) <= 3100

            def follows():
                with contextlib.suppress(sandlot.ProviderError):
                    return box.run('curl -sf -H "Authorization: $TOKEN" https://api.example.com').ok

            assert eventually(follows)
            assert site.header("Authorization") == "the-real-value-0123456789"
            sandlot.Snapshot.list()[0].delete()
            far.destroy()

    def test_a_public_port(self, box, service):
        box.files.write("a.txt", "served")
        box.spawn("python -m http.server 8000")
        assert eventually(lambda: box.run("curl -sf localhost:8000").ok)
        with urllib.request.urlopen(box.expose(8000, public=True).rstrip("/") + "/a.txt", timeout=60) as page:
            assert page.read() == b"served"
        assert service.boxes()[0]["notes"]["ports"] == {"8000": True}

    async def test_an_async_sandbox_is_wrapped_and_one_that_has_gone_is_not(self):
        async with AsyncDaytona(DaytonaConfig(events=v2.SandboxEventsConfig(enabled=False))) as daytona:
            native = await daytona.v2.create(resources=v2.Resources(cpu_max=1, memory_max_mib=1024))
            async with await sandlot.AsyncSandbox.wrap(native) as box:
                assert ((await box.run("pwd")).stdout, box.info.limits["cpus"].value) == ("/root\n", 2)
            await native.delete()
            with pytest.raises(NotFound):
                await sandlot.AsyncSandbox.wrap(native)
            with pytest.raises(InvalidArgument, match=r"Daytona\(\)\.v2"):
                await sandlot.AsyncSandbox.wrap(daytona)


def test_without_the_sdk_one_line_names_the_extra():
    program = "import sys; sys.modules['daytona'] = None; from sandlot.cli import main; main()"
    command = [sys.executable, "-c", program, "run", "--provider", "daytona", "--", "true"]
    (line,) = subprocess.run(command, capture_output=True, text=True, check=False).stderr.splitlines()
    assert "'.[daytona]'" in line
