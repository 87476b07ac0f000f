"""E2B's own traps."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest

import sandlot
from hosted import scenarios
from hosted.control import StandIn
from hosted.e2b_account import OnE2B
from hosted.scenarios.base import native_id
from hosted.scenarios.use import VALUE, fetch
from sandlot import InvalidArgument, NotFound, ProviderError, Sandbox, SandboxGone, Secret, Unsupported
from sandlot.base.loop import on_loop
from sandlot_testing.conformance._base import eventually
from sandlot_testing.conformance._isolation import hog

MIB = 1 << 20
TOKEN = Secret("TOKEN", VALUE, ["api.example.com"])
THROUGH_THE_PROXY = """
const {hostname: host, port} = new URL(process.env.HTTPS_PROXY);
require("http").request({host, port, method: "CONNECT", path: "api.example.com:443"})
  .on("connect", (_, socket) => require("tls").connect({socket, servername: "api.example.com"}, () => {
    console.log("trusted");
    process.exit();
  })).end();
"""


@pytest.fixture(scope="module")
def service():
    with StandIn("e2b") as service:
        yield service


@pytest.fixture(scope="module")
def site(service):
    return service.site("api.example.com")


@pytest.fixture
def turn_off(service):
    features = []
    yield lambda feature: (features.append(feature), service.ask("switch", feature, False))
    for feature in features:
        service.ask("switch", feature, True)


def notes(service):
    (native,) = service.boxes()
    return native["notes"]


class Base(OnE2B, scenarios.Hosted):
    pass


class TestTemplates(Base):
    def test_by_default_nothing_is_built(self, create, service):
        box = create(cpus=2, memory="512MiB")
        assert (notes(service)["template"], "build" in service.calls()) == ("base", False)
        assert box.info.describe_limit("memory") == "512 MiB (enforced: the VM's memory)"

    def test_an_image_and_a_size_are_built_once(self, create, service):
        with ThreadPoolExecutor(3) as pool:
            boxes = list(pool.map(lambda _: create(image="python:3.12", cpus=1, memory="1GiB"), range(3)))
        boxes.append(create(image="python:3.12", cpus=1, memory="1GiB"))
        assert service.calls().count("build") == 1
        for box, native in zip(boxes, service.boxes(), strict=True):
            assert [native["notes"][key] for key in ("image", "cpus", "memory")] == ["python:3.12", 1, 1024]
            assert [box.info.limits[name].value for name in ("cpus", "memory")] == [1, 1024 * MIB]

    def test_an_images_env_applies_below_the_users_wherever_the_box_goes(self, create, elsewhere):
        show, wanted = (
            'echo "${PATH%%:*} $GOPATH $NOTE $E2B_SANDBOX_ID"',
            "/usr/local/go/bin /mine caf\xe9\n=1 \n",
        )
        box = create(image="golang", env={"GOPATH": "/mine"}, keep=True, ttl=3000)
        assert box.run(show).stdout == wanted
        with elsewhere(), Sandbox.attach(box.id) as far:
            assert far.run(show).stdout == wanted
        box.rollback(snapshot := box.snapshot())
        assert box.run(show).stdout == wanted
        assert create(snapshot=snapshot).run("echo $GOPATH").stdout == "/go\n"

    def test_a_command_is_killed_before_e2bs_own_limit_is_reached(self, box, service, guard):
        result = box.run(guard + hog(425, 20))
        assert (result.reason, box.run("echo alive").stdout) == ("memory", "alive\n")
        # Not `ok`: a stand-in's box reads the whole machine's count of kills, which other tests raise.
        assert box.run(guard + hog(350, 0.5)).exit_code == 0

    def test_a_build_that_failed_is_tried_anew(self, create, service):
        for _ in range(2):
            with pytest.raises(Unsupported, match=r"image 'missing:1' not found"):
                create(image="missing:1", secrets=[TOKEN])
        assert (service.calls().count("build"), service.secrets()) == (2, [])

    def test_the_users_own_template(self, create, service):
        e2b.Template.build(e2b.Template().from_image("mine:1"), "mine", cpu_count=4, memory_mb=768)
        with create(options={"template": "mine"}) as box:
            assert (notes(service)["template"], box.info.limits["cpus"].value) == ("mine", 4)
        with create(options={"template": "mine"}, cpus=1) as box:
            assert (notes(service)["image"], box.info.limits["cpus"].value) == ("mine:1", 1)

    def test_a_size_between_steps_is_rounded_up_only_if_that_is_accepted(self, create, service):
        box = create(cpus=0.5, memory="200MiB", approximate_limits=True)
        assert (notes(service)["cpus"], notes(service)["memory"]) == (1, 256)
        assert box.info.describe_limit("memory") == "200 MiB (approximate: rounded up to 256 MiB)"

    @pytest.mark.parametrize(
        ("arguments", "error", "words"),
        [
            ({"memory": "200MiB"}, Unsupported, "steps of 128 MiB"),
            ({"memory": "64GiB"}, Unsupported, "8192 MiB"),
            ({"disk": "1GiB", "approximate_limits": True}, Unsupported, "disk"),
            ({"options": {"template": "nope"}}, InvalidArgument, "no template 'nope'"),
            ({"options": {"template": 3}}, InvalidArgument, "template"),
            ({"options": {"template": "base"}, "image": "a"}, InvalidArgument, "not both"),
            ({"options": {"lease": 7200}, "keep": True, "ttl": 60}, ProviderError, "greater than 1 hours"),
            ({"options": {"public": "yes"}}, InvalidArgument, "True or False"),
        ],
    )
    def test_refusals(self, create, arguments, error, words):
        with pytest.raises(error, match=words):
            create(**arguments)


class TestWalls(Base):
    def test_debug_mode_cannot_move_the_box_to_this_machine(self, create, service, monkeypatch):
        monkeypatch.setenv("E2B_DEBUG", "true")
        with create() as box:
            assert (box.info.native_id, box.run("echo $USER").stdout) == (native_id(service), "root\n")
        assert service.boxes() == []

    def test_a_key_may_have_a_line_ending_but_no_other_stray(self, create, service, monkeypatch):
        monkeypatch.setenv("E2B_API_KEY", service.env["E2B_API_KEY"] + "\r\n")
        create().close()
        monkeypatch.setenv("E2B_API_KEY", "\u201ce2b_quoted\u201d")
        with pytest.raises(sandlot.AuthFailed, match="odd character"):
            create()

    def test_ports_are_private_unless_asked(self, create, service):
        with create() as box, pytest.raises(Unsupported, match='"public": True'):
            assert notes(service)["network"]["allowPublicTraffic"] is False
            box.expose(8000, public=True)
        box = create(options={"public": True})
        assert box.expose(8000, public=True) == f"https://8000-{native_id(service)}.e2b.app"
        assert notes(service)["network"].items() >= {
            ("allowPublicTraffic", True),
            ("exposeLocalhostPorts", False),
        }

    def test_names_need_no_name_server_and_do_not_follow_a_snapshot(self, create, service):
        look_up = "getent -s files hosts api.example.com localhost"
        box = create(network=["api.example.com", "1.1.1.1"])
        assert notes(service)["network"]["dnsServers"] == []
        assert "api.example.com" in box.run(look_up).check().stdout
        other = create(snapshot=(snapshot := box.snapshot()), network="public")
        other.rollback(snapshot)
        assert [line.split()[1] for line in other.run(look_up).stdout.splitlines()] == ["localhost"]

    def test_a_wildcard_needs_the_name_server_which_is_then_shown(self, create, service, site):
        with pytest.raises(Unsupported, match='"dns": True'):
            create(network=["*.example.com"])
        box = create(network=["*.example.com"], options={"dns": True})
        assert box.info.network == ("*.example.com", "8.8.8.8")
        assert fetch(box, "https://api.example.com").ok
        with box.grant(network=["later.test"]) as env:
            assert env["NO_PROXY"].endswith(",.example.com")
            assert box.info.network == ("*.example.com", "8.8.8.8", "later.test")

    def test_a_grant_on_another_machine_leaves_the_box_its_own_hosts(self, create, elsewhere):
        box = create(network=["api.example.com"], keep=True, ttl=3000)
        with elsewhere():
            far = Sandbox.attach(box.id)
            try:
                with far.grant(network=["later.test"]) as env:
                    assert env["NO_PROXY"].endswith(",api.example.com")
                    # A stand-in's box has no direct network, so only the lack of a refusal can be seen.
                    assert fetch(far, "https://api.example.com").refusals == ()
            finally:
                far.destroy()

    @pytest.mark.parametrize(
        "arguments",
        [
            {"network": ["api.example.com:443"]},
            {"network": ["https://1.1.1.1"]},
            {"network": ["10.0.0.1"]},
            {"network": ["128.0.0.0/2"]},
            {"network": ["1.1.1.0/24:443"]},
            {"network": "public", "deny": ["a.example.com"]},
            {"network": "public", "deny": ["1.1.1.0/24:25"]},
            {"network": ["api.example.com"], "deny": ["1.1.1.0/24"]},
            {"network": ["public", "localhost"]},
            {"secrets": [Secret("TOKEN", VALUE, ["1.1.1.1"])]},
            {"secrets": [TOKEN, Secret("OTHER", VALUE, ["api.example.com"])]},
        ],
        ids=str,
    )
    def test_a_policy_that_would_be_wider_or_not_work_is_refused(self, create, service, arguments):
        with pytest.raises(Unsupported, match='"egress": "host"'):
            create(**arguments)
        assert not {"create", "secret"} & set(service.calls())

    def test_ranges_and_denied_ranges_are_passed_on(self, create, service):
        with create(network=["1.1.1.0/24"]) as box:
            assert notes(service)["network"]["allowOut"] == list(box.info.network) == ["1.1.1.0/24"]
        with create(network="public", deny=["1.1.1.0/24"]) as box:
            assert notes(service)["network"]["denyOut"] == list(box.info.deny) == ["1.1.1.0/24"]
            with box.grant(network=["1.1.1.1"]):
                assert "deny list" in box.run("curl http://1.1.1.1").refusals[0]


class TestSecrets(Base):
    def test_only_a_request_with_the_placeholder_gets_the_value(self, create, site):
        box = create(secrets=[TOKEN], network="public")
        box.run('curl -sf https://api.example.com -H "x-api-key: $TOKEN"').check()
        assert (site.header("X-Api-Key"), site.header("Authorization")) == (VALUE, None)
        assert fetch(box, "https://api.example.com", "guessed").ok
        assert VALUE not in str(site.seen[-1][2])

    @pytest.mark.needs("node")
    def test_a_client_with_a_trust_store_of_its_own_accepts_e2bs_authority(self, create, site):
        # The stand-in's firewall is a proxy, which Node must be led through.
        box = create(secrets=[TOKEN], env={"CURL_CA_BUNDLE": "/mine"})
        box.files.write("get.js", THROUGH_THE_PROXY)
        assert box.run("node get.js").check().stdout == "trusted\n"
        assert box.run("cat $REQUESTS_CA_BUNDLE").stdout == box.run("cat $NODE_EXTRA_CA_CERTS").stdout
        assert box.run("echo $CURL_CA_BUNDLE").stdout == "/mine\n"

    def test_a_lost_answer_stores_it_once(self, create, service, site):
        service.fail("secret", "lost")
        assert fetch(create(secrets=[TOKEN]), "https://api.example.com", "$TOKEN").ok
        assert (site.header("Authorization"), len(service.secrets())) == (f"Bearer {VALUE}", 1)

    def test_a_secret_is_deleted_if_the_answer_to_storing_it_is_garbled(self, create, service, monkeypatch):
        really_create = e2b.AsyncSecret.create

        async def garbled(*args, **kwargs):
            await really_create(*args, **kwargs)
            raise ValueError("Expecting value: line 1 column 1")

        monkeypatch.setattr(e2b.AsyncSecret, "create", garbled)
        with pytest.raises(sandlot.SandlotError, match="Expecting value"):
            create(secrets=[TOKEN])
        assert service.secrets() == []

    def test_an_account_without_secrets(self, create, turn_off):
        turn_off("secrets")
        with pytest.raises(Unsupported, match=r'not enabled.*"egress": "host"'):
            create(secrets=[TOKEN])
        assert sandlot.gc("e2b") == []

    def test_a_rollback_on_another_machine_keeps_the_terms(self, create, service, site, elsewhere):
        box = create(secrets=[TOKEN], env={"NAME": "a\nb"}, keep=True, ttl=3000)
        with elsewhere(), Sandbox.attach(box.id) as far:
            assert (far.info.secrets, far.info.network) == ({"TOKEN": "e2b"}, ("api.example.com",))
            far.rollback(snapshot := far.snapshot())
            snapshot.delete()
            assert far.run('echo "$NAME"').stdout == "a\nb\n"
            assert fetch(far, "https://api.example.com", "$TOKEN").ok
            assert site.header("Authorization") == f"Bearer {VALUE}"
            assert 2800 < self.life_left(service) < 3100
            # The first machine's keeper follows, with a guest of its own.
            assert eventually(lambda: service.boxes()[0]["running"] == 2)
            assert box.files.list() == []
            far.destroy()
        assert service.snapshots() == []

    def test_gc_finds_those_that_outlived_a_box_of_another_machine(self, create, service, elsewhere):
        theirs = [e2b.Secret.create(f"theirs-{n}", "v", {"sandlot-id": "e2b-0"}) for n in range(3)]
        with self.owner("secrets=[Secret('TOKEN', 'a-value', ['api.example.com'])]") as (_, box_id):
            pass
        with elsewhere():
            service.advance(400)
            assert (service.boxes(), sandlot.gc("e2b")) == ([], [])
            service.advance(3600)
            assert sandlot.gc("e2b") == [box_id]
        assert [e2b.Secret.destroy(each.name) for each in theirs] == [True] * 3


class TestSnapshots(Base):
    def test_a_command_loses_no_output_to_a_snapshot(self, box):
        counting = box.spawn("n=0; until [ -e stop ]; do echo $((n += 1)); sleep 0.002; done; echo $n")
        next(iter(counting))
        for _ in range(2):
            box.snapshot()
        box.files.write("stop", "")
        *lines, last = map(int, counting.wait(60).check().stdout.split())
        assert lines == list(range(1, last + 1))

    def test_one_does_not_wait_for_ever_for_a_stream_that_is_closed_meanwhile(self, create, service):
        process = create(audit="off").aio._keeper.box.service.process

        async def close_while_it_reconnects():
            service.fail("output", "held")
            listening = asyncio.create_task(process.reopen_stream())
            assert await asyncio.to_thread(eventually, lambda: "output" in service.calls())
            closing = asyncio.create_task(process.close())
            await asyncio.sleep(0)
            service.heal()
            await asyncio.wait_for(asyncio.gather(listening, closing), 30)

        sandlot.run_sync(on_loop(close_while_it_reconnects()))

    def test_one_that_is_in_use_goes_with_its_last_box(self, box, service):
        first, second = box.fork(2)
        first.close()
        assert len(service.snapshots()) == 1
        second.close()
        assert service.snapshots() == []

    def test_an_account_without_filesystem_snapshots(self, box, service, turn_off):
        turn_off("filesystem_snapshots")
        with pytest.raises(Unsupported, match="filesystem-only"):
            box.snapshot()
        assert (box.run("echo on").stdout, service.snapshots()) == ("on\n", [])

    def test_a_rollback_that_cannot_be_done_costs_nothing(self, create, box, service):
        with create(memory="1GiB") as larger:
            of_another_size = larger.snapshot()
        with pytest.raises(Unsupported, match="1024 MiB"):
            create(snapshot=of_another_size, memory="512MiB")
        own = box.snapshot()
        box.files.write("a.txt", "kept")
        with pytest.raises(Unsupported, match="other cpus or memory"):
            box.rollback(of_another_size)
        service.fail("create", "quota", times=1000)
        with pytest.raises(sandlot.QuotaExceeded):
            box.rollback(own)
        assert (box.files.read("a.txt"), native_id(service)) == (b"kept", box.info.native_id)


class TestLifetimes(Base):
    def test_a_ttl_past_the_plans_hour_is_refused(self, create):
        with pytest.raises(Unsupported, match="at most 3,600 s"):
            create(keep=True, ttl=7200)
        assert create(keep=True, ttl=3600).run("true").ok

    def test_a_create_that_keeps_losing_to_the_rate_limit_queues(self, create, service):
        service.fail("create", "rate_limit", times=9)
        assert create().run("true").ok

    def test_the_guest_has_no_deadline(self, create, service):
        create()
        assert [call["timeout"] for call in service.ask("calls") if call["op"] == "start"] == [None]

    def test_an_idle_stream_resumes_with_its_commands(self, box, service):
        process = box.spawn("cat")
        for _ in range(3):
            service.calls()
            assert service.drop_streams() == 1
            assert eventually(lambda: "output" in service.calls())
            process.write("on\n")
            assert next(iter(process)).text == "on\n"

    def test_a_stream_that_cannot_be_resumed_fails_clearly(self, box, service):
        process = box.spawn("sleep 99")
        service.fail("output", "unavailable", times=1000)
        service.drop_streams()
        with pytest.raises(ProviderError, match="incomplete"):
            process.wait(60)
        assert box.run("pgrep -c sleep").stdout == "0\n"

    def test_a_paused_box_is_left_for_gc(self, box, service):
        e2b.Sandbox.pause(box.info.native_id)
        with pytest.raises(SandboxGone, match="paused"):
            box.run("true")
        box.close()
        assert [record.state for record in Sandbox.list(provider="e2b")] == ["stopped"]
        assert sandlot.gc("e2b") == [box.id]

    def test_list_reads_every_page_and_any_label(self, create):
        labels = {"a b": "c&d=%20 \u4e16"}
        ids = [create(labels=labels).id for _ in range(3)]
        assert [record.id for record in Sandbox.list(provider="e2b", labels=labels)] == ids


class TestWrapping(Base):
    async def test_an_async_one_with_a_key_of_its_own(self, service, monkeypatch):
        monkeypatch.delenv("E2B_API_KEY")
        async with await e2b.AsyncSandbox.create(api_key=service.env["E2B_API_KEY"]) as native:
            async with await sandlot.AsyncSandbox.wrap(native) as box:
                assert (await box.run("echo $USER $PWD | tee a.txt")).stdout == "user /home/user\n"
                with pytest.raises(Unsupported, match="snapshots"):
                    await box.snapshot()
            assert (await native.commands.run("cat a.txt")).stdout == "user /home/user\n"
            assert await asyncio.to_thread(eventually, lambda: service.boxes()[0]["running"] == 0)

    def test_one_that_is_paused_is_neither_deleted_nor_woken(self, service):
        with self.make_native({}) as native:
            with Sandbox.wrap(native) as box, pytest.raises(SandboxGone, match="paused"):
                native.pause()
                box.run("true")
            with pytest.raises(Unsupported, match="Resume"):
                Sandbox.wrap(native)
            assert notes(service)["paused"]
        with pytest.raises(NotFound):
            Sandbox.wrap(native)


def test_without_the_sdk_one_line_names_the_extra():
    program = "import sys, sandlot; sys.modules['e2b'] = None; sandlot.Sandbox.create('e2b')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stderr.endswith(
        "Unavailable: The e2b provider needs E2B's SDK. In your sandlot clone: pip install '.[e2b]'\n"
    )
