"""What is above a provider works on a hosted one as it does at home."""

import json
import urllib.request

import pytest

import sandlot
from hosted.scenarios.base import Hosted, kept_in, native_id, requests
from sandlot import InvalidArgument, ProviderError, Sandbox, Secret, Snapshot, Unsupported
from sandlot_testing.conformance._base import eventually
from support.command_line import output
from support.servers import Server
from support.wheels import make_wheel

VALUE = "the-real-value-0123456789"


def fetch(box, url, token="none"):
    return box.run(f'curl -sf -m 20 -H "Authorization: Bearer {token}" {url}')


class Use(Hosted):
    def test_python_keeps_its_state_and_a_port_can_be_opened(self, box):
        box.python("import http.server as h, threading; n = 6")
        assert box.python("n * 7").value == "42"
        data = bytes(range(256)) * 5000
        assert box.python("b = a[n:]", inputs={"a": data}, outputs="b").outputs == {"b": data[6:]}
        box.files.write("a.txt", "served")
        serve = "h.HTTPServer(('127.0.0.1', 8000), h.SimpleHTTPRequestHandler).serve_forever"
        assert box.python(f"threading.Thread(target={serve}, daemon=True).start()").ok
        with urllib.request.urlopen(f"{box.expose(8000).rstrip('/')}/a.txt", timeout=60) as page:
            assert page.read() == b"served"

    def test_push_diff_apply_and_pull(self, box, tmp_path):
        (project := tmp_path / "project").mkdir()
        (project / "a.txt").write_text("old\n")
        (project / "gone.bin").write_bytes(bytes(range(256)))
        box.push(project)
        box.run("echo new > a.txt; mv gone.bin moved.bin").check()
        changes = box.diff()
        assert (*changes.added, *changes.modified, *changes.deleted) == ("moved.bin", "a.txt", "gone.bin")
        changes.apply()
        box.pull(".", tmp_path / "copy")
        for folder in (project, tmp_path / "copy"):
            files = {file.name: file.read_bytes() for file in folder.iterdir()}
            assert files == {"a.txt": b"new\n", "moved.bin": bytes(range(256))}

    def test_round_trips(self, box, service, tmp_path):
        """Each request is counted as one, even if it was made alongside another."""
        for number in range(1000):
            (folder := tmp_path / "many" / str(number % 10)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.txt").write_text(f"file {number}\n")
        box.run("echo one > a.txt")
        service.latency(0.05)
        calls = {
            "run": lambda: box.run("cat a.txt").check(),
            "write": lambda: box.files.write("a.txt", "one"),
            "edit": lambda: box.files.edit("a.txt", "n", "n!"),
            "read": lambda: box.files.read_lines("a.txt"),
            "grep": lambda: box.files.grep("o"),
        }
        for name, call in calls.items():
            service.calls()
            for _ in range(3):
                call()
            assert 3 <= len(requests(service)) <= 2 * 3, name
        assert len(box.push(tmp_path / "many", "many").copied) == 1000
        assert len(requests(service)) <= 10
        assert box.run("cat many/*/* | wc -l").stdout == "1000\n"

    def test_a_wrapped_sandbox_is_used_and_left_to_its_maker(self, service):
        with self.make_native({"made": "by hand"}) as native:
            life = service.boxes()[0]["expires_in"]
            service.calls()
            with Sandbox.wrap(native) as box:
                assert (box.info.provider, box.info.network) == (self.provider, "unknown")
                box.files.write("a.txt", "wrapped")
                assert box.run("cat a.txt").stdout == "wrapped"
                path = f"{box.workdir}/a.txt"
            assert service.run(native_id(service), f"cat {path}") == (0, "wrapped")
            assert not {"renew", "delete"} & set(service.calls())
            assert service.boxes()[0]["expires_in"] <= life
            assert Sandbox.list(provider=self.provider) == []

    @pytest.mark.slow
    def test_the_cli(self, service, tmp_path):
        (project := tmp_path / "project").mkdir()
        (project / "a.txt").write_text("old\n")
        flags = ["--provider", self.provider, "--push", project, "--apply"]
        assert output("run", *flags, "--", "cat - a.txt; echo new > a.txt", stdin=b"in\n") == "in\nold"
        assert ((project / "a.txt").read_text(), service.boxes()) == ("new\n", [])

    @pytest.mark.slow
    async def test_the_mcp_server(self, service):
        from support.mcp_servers import in_process

        async with in_process(create={"provider": self.provider, **self.create_args}) as mcp:
            await mcp.text("write_file", path="a.py", content="print(6 * 7)")
            assert "42" in await mcp.text("run", command="python a.py")
            assert "42" in await mcp.text("python", code="import a")
            assert len(service.boxes()) == 1
        assert service.boxes() == []


class Network(Hosted):
    @pytest.fixture(scope="class")
    @classmethod
    def sites(cls, service):
        return [service.site(f"{name}.example.com") for name in ("api", "other")]

    @pytest.fixture
    def server(self):
        """On the host, where the service can't reach it."""
        with Server() as server:
            yield server

    @pytest.fixture(autouse=True)
    def _forget_visits(self, sites):
        for site in sites:
            site.seen.clear()

    def test_by_default_the_service_lets_nothing_out(self, box, service, sites):
        assert box.info.network == "none"
        assert not fetch(box, "https://api.example.com").ok
        assert service.run(native_id(service), "curl -sf -m 20 https://api.example.com")[0] != 0
        assert sites[0].seen == []

    def test_the_service_allows_only_what_was_named(self, create, sites):
        box = create(network=["api.example.com"])
        assert box.info.network == ("api.example.com",)
        assert fetch(box, "https://api.example.com").ok
        assert not fetch(box, "https://other.example.com").ok
        assert [len(site.seen) for site in sites] == [1, 0]

    def test_public(self, create):
        box = create(network="public")
        assert box.info.network == "public"
        assert fetch(box, "https://other.example.com").ok

    def test_the_service_holds_a_secret_for_as_long_as_the_box(self, create, service, sites, own_state):
        arguments = {
            "secrets": [Secret("TOKEN", VALUE, ["api.example.com"])],
            "network": ["other.example.com"],
        }
        if not self.holds_secrets:
            with pytest.raises(Unsupported, match="egress"):
                create(**arguments)
            return
        box = create(**arguments)
        assert box.info.secrets == {"TOKEN": self.provider}
        seen = box.run("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline").stdout
        assert "TOKEN=" in seen and VALUE not in seen
        for name in ("api", "other"):
            assert fetch(box, f"https://{name}.example.com", "$TOKEN").ok
        assert [VALUE in site.header("Authorization") for site in sites] == [True, False]
        assert kept_in(own_state, VALUE) == []
        box.close()
        assert service.secrets() == []

    def test_by_default_a_host_that_echoes_a_secret_gives_nothing_away(self, sandlot_create, service, server):
        secret = Secret("TOKEN", VALUE, [server.host])
        box = sandlot_create(self.provider, **self.create_args, secrets=[secret])
        for each in (box, *box.fork(1)):
            with each:
                assert (each.info.secrets, service.secrets()) == ({"TOKEN": "host"}, [])
                assert VALUE not in fetch(each, server.url, "$TOKEN").check().stdout
                assert server.header("Authorization") == f"Bearer {VALUE}"

    def test_a_wildcard_leaves_out_the_name_itself(self, create, service):
        bare = service.site("example.com")
        box = create(network=["*.example.com"], options=self.wildcard_options)
        assert fetch(box, "https://api.example.com").ok
        assert (fetch(box, "https://example.com").ok, bare.seen) == (False, [])

    @pytest.mark.parametrize("kind", ["paths", "loopback"])
    def test_what_the_service_cannot_enforce_is_refused(self, create, service, kind):
        secret = Secret("TOKEN", VALUE, ["api.example.com"], paths=["/v1/*"], exclusive=True)
        with pytest.raises(Unsupported, match="egress") as refusal:
            create(**{"secrets": [secret]} if kind == "paths" else {"network": ["127.0.0.1:8000"]})
        assert VALUE not in str(refusal.value)
        assert "create" not in service.calls()

    def test_the_host_can_hold_the_policy_and_the_secret_instead(self, create, service, server):
        secret = Secret("TOKEN", VALUE, [server.host], paths=["/v1/*"])
        box = create(secrets=[secret], options={"egress": "host"})
        assert (box.info.secrets, service.secrets()) == ({"TOKEN": "host"}, [])
        assert service.boxes()[0]["network"] == []
        assert fetch(box, f"{server.url}/v1/a", "$TOKEN").ok
        assert server.header("Authorization") == f"Bearer {VALUE}"
        assert not fetch(box, f"{server.url}/v2/a", "$TOKEN").ok

    def test_a_grant_goes_through_the_host_beside_the_services_policy(self, create, server):
        box = create(network=["api.example.com"])
        with box.grant(network=[server.host]):
            assert json.loads(fetch(box, f"{server.url}/a").stdout)["path"] == "/a"
        assert not fetch(box, server.url).ok
        assert fetch(box, "https://api.example.com").ok


class Snapshots(Hosted):
    def test_snapshot_rollback_and_create_from_it(self, create, service):
        box = create(network=["api.example.com"], env={"NAME": "kept"}, labels={"team": "a"})
        box.files.write("a.txt", "good")
        snapshot, box_id, (before,) = box.snapshot(name="good"), box.id, service.boxes()
        sleeper = box.spawn("echo bad > a.txt; echo ready; sleep 99")
        next(iter(sleeper))
        box.rollback("good")
        assert not sleeper.wait(60).ok
        assert (box.id, box.run("cat a.txt; echo $NAME").stdout) == (box_id, "goodkept\n")
        (after,) = service.boxes()
        assert after["labels"].items() >= {"team": "a", "sandlot-box": "true", "sandlot-id": box_id}.items()
        assert after["network"] == before["network"]
        with create(snapshot="good") as other:
            assert (other.files.read("a.txt"), other.info.network) == (b"good", "none")
        snapshot.delete()
        assert (Snapshot.list(), box.files.read("a.txt")) == ([], b"good")
        box.close()
        assert service.snapshots() == []

    def test_forks_are_apart_and_leave_nothing(self, box, service):
        box.files.write("a.txt", "parent")
        with box.fork(2) as forks:
            forks[0].files.write("a.txt", "changed")
            assert [each.files.read("a.txt") for each in (*forks, box)] == [b"changed", b"parent", b"parent"]
            assert len(service.boxes()) == 3
        assert (len(service.boxes()), service.snapshots()) == (1, [])

    def test_a_fork_is_merged_into_its_parent(self, box, service):
        box.run("echo 1 > a; echo 1 > b; echo 1 > same").check()
        with box.fork(1) as (fork,):
            fork.run("echo 2 > a; mv b c").check()
            sandlot.gc()
            changes = fork.diff(since="fork")
            assert len(service.boxes()) == 2
        assert (changes.added, changes.modified, changes.deleted) == (["c"], ["a"], ["b"])
        changes.apply(to=box)
        assert (box.run("ls; cat a").stdout, service.snapshots()) == ("a\nc\nsame\n2\n", [])

    def test_a_plain_gc_deletes_one_that_was_left_when_no_box_is(self, box, service, caplog):
        with box.fork(1):
            service.fail("delete_snapshot", "unavailable", times=1000)
        box.close()
        assert (service.boxes(), len(service.snapshots())) == ([], 1)
        assert "is left for a later clean-up" in caplog.text
        with pytest.raises(ProviderError, match="1 of 1 snapshots could not be deleted"):
            sandlot.gc()
        service.heal()
        sandlot.gc()
        assert service.snapshots() == []

    def test_a_plain_gc_deletes_the_one_that_a_killed_owner_was_forking_from(self, service):
        with self.owner(then="box.fork(1)") as (owner, _):
            service.fail("create", "held")
            service.calls()
            print(file=owner.stdin, flush=True)
            assert eventually(lambda: len(service.boxes()) == 2)
        service.heal()
        assert len(service.snapshots()) == 1
        sandlot.gc()
        assert (service.boxes(), service.snapshots()) == ([], [])

    def test_a_snapshot_that_is_deleted_leaves_the_service(self, box, service):
        (snapshot := box.snapshot()).delete()
        assert service.snapshots() == []
        with pytest.raises(InvalidArgument):
            box.rollback(snapshot)
        assert box.run("true").ok

    @pytest.mark.slow
    def test_packages_come_through_the_host_once(self, create, tmp_path, monkeypatch):
        wheel = make_wheel(tmp_path)
        page = f'<a href="/{wheel.name}">{wheel.name}</a>'.encode()
        with Server(lambda request: request.answer(page, Content_Type="text/html")) as index:
            index.routes[f"/{wheel.name}"] = lambda request: request.answer(wheel.read_bytes())
            (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {index.url}/simple\n")
            monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
            monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/simple")
            for _ in range(2):
                with create(packages=["greeter"]) as box:
                    assert (box.run("greet").stdout, box.info.network) == ("hello\n", "none")
            assert [path for _, path, _ in index.seen].count(f"/{wheel.name}") == 1
