"""`allow` and `disallow` on real boxes, against servers on loopback."""

import contextlib
import io
import json
import re
import shlex
import tarfile

import pytest

from sandlot import AsyncSandbox, InvalidArgument, NotFound, Sandbox, Secret, Unsupported
from sandlot.network import additions
from sandlot.network.hosts import Target
from sandlot.network.policy import Policy
from sandlot.providers import discovery
from sandlot.state import box_records
from support.command_line import complaint, output, sandlot
from support.kept import kill_keeper, state_of
from support.memory_service import KEY, Account, FullProvider, MinimalProvider, MinimalService
from support.tcp import CONVERSATION, Greeter, talk
from support.wheels import make_wheel

PASSWORD = "mirror-password-0123"


def reaches(box, server, name="127.0.0.1"):
    return box.run(f"curl -fsS http://{name}:{server.port}/").ok


class OldShell:
    """A shell that started earlier, as an agent's does. Its children get none of the later variables."""

    def __init__(self, box):
        self._process = box.spawn(["sh"])
        self._chunks = iter(self._process)
        self.run("true")

    def run(self, script):
        self._process.write(f'{{ {script}\n}} </dev/null 2>&1; echo "<status $?>"\n')
        text = ""
        while not (end := re.search(r"<status (\d+)>", text)):
            text += next(self._chunks).data.decode()
        assert end[1] == "0", text
        return text[: end.start()].strip()

    def close(self):
        self._process.close_stdin()
        self._process.wait(30)


@pytest.fixture
def old_shell(sandlot_create):
    with contextlib.ExitStack() as shells:
        yield lambda box: shells.enter_context(contextlib.closing(OldShell(box)))


def publish(server, pages, authorized=lambda request: True):
    def answer(request):
        kind = "text/html" if "simple" in request.path else "application/json"
        status = 401 if not authorized(request) else 200 if request.path in pages else 404
        body = pages[request.path] if status == 200 else b""
        request.answer(body, status, Content_Type=kind, WWW_Authenticate="Basic")

    server.otherwise = answer


def publish_wheel(server, folder, authorized=lambda request: True):
    wheel = make_wheel(folder)
    listing = f'<a href="/{wheel.name}">{wheel.name}</a>'.encode()
    publish(server, {"/simple/greeter/": listing, f"/{wheel.name}": wheel.read_bytes()}, authorized)


class TestARunningBox:
    def test_a_host_is_allowed_and_taken_back(self, box, serve):
        server = serve()
        place = f"web.test:{server.port}"
        assert not reaches(box, server, "web.test")
        box.allow(place)
        box.allow([place.upper()])
        assert reaches(box, server, "web.test") and not reaches(box, server, "other.test")
        assert (box.info.network, box.info.added) == ((place,), (place,))
        box.disallow("web.test")
        assert not reaches(box, server, "web.test")
        assert (box.info.network, box.info.added) == ("none", ())
        changes = [(event.kind, event.detail["network"]) for event in box.audit().of("allow", "disallow")]
        assert changes == [("allow", [place]), ("disallow", [place])]

    async def test_async(self, serve):
        server = serve()
        async with await AsyncSandbox.create() as box:
            await box.allow([server.host, "*.example.com", "10.0.0.0/8"])
            assert (await box.run(f"curl -fsS {server.url}")).ok
            await box.disallow(["*.example.com", server.host])
            assert box.info.network == ("10.0.0.0/8",)

    def test_taking_back_closes_open_connections(self, box, serve):
        with Greeter() as greeter:
            box.allow(f"db.test:{greeter.port}")
            assert talk(box, "db.test", greeter.port).stdout == CONVERSATION
            client = box.spawn(f"exec 3</dev/tcp/db.test/{greeter.port}; cat <&3")
            assert next(iter(client)).data == b"hello "
            box.disallow("db.test")
            assert client.wait(30).reason != "timeout"

    def test_it_outlasts_a_grant_of_the_same_host(self, box, serve):
        server = serve()
        with box.grant(network=[server.host]):
            box.allow(server.host)
        assert reaches(box, server)

    def test_a_wildcard_opens_no_private_address(self, box, serve):
        server = serve()
        box.allow("*.test")
        (refusal,) = box.run(f"curl http://web.test:{server.port}").refusals
        assert "private address" in refusal and f"`sandlot allow {box.id} web.test:{server.port}`" in refusal
        assert not server.connections

    def test_later_forks_inherit_it_and_stay_apart(self, box, serve):
        one, two = serve(), serve()
        with box.fork(1) as (before,):
            box.allow([one.host, two.host])
            assert not reaches(before, one)
        with box.fork(2) as (first, second), box.fork(1, network=[two.host]) as (narrow,):
            first.disallow(one.host)
            assert [reaches(each, one) for each in (box, first, second, narrow)] == [True, False, True, False]
            assert reaches(narrow, two)

    @pytest.mark.parametrize("network", [None, [], "none", "", "pip", "@nope", "exa mple", 7, [None], "*"])
    def test_bad_entries_change_nothing(self, box, network):
        for change in (box.allow, box.disallow):
            with pytest.raises(InvalidArgument, match="network"):
                change(network)
        assert box.info.network == "none"

    def test_the_number_of_entries_is_limited(self, box):
        box.allow([f"{number}.test" for number in range(additions.MAX_ADDED)])
        with pytest.raises(InvalidArgument, match="At most 1000"):
            box.allow("one-more.test")

    def test_only_what_was_added_can_be_taken_back(self, sandlot_create, caplog):
        box = sandlot_create(network=["old.test", "*.wide.test"])
        box.allow(["new.test", "a.wide.test"])
        with pytest.raises(NotFound, match="created with is fixed"):
            box.disallow(["new.test", "old.test"])
        assert "new.test" in box.info.network
        box.disallow("a.wide.test")
        assert "can still reach a.wide.test, which '*.wide.test' allows" in caplog.text

    def test_a_provider_without_a_policy_says_so(self, sandlot_create):
        with pytest.raises(Unsupported, match="no network policy"):
            sandlot_create("subprocess").allow("example.com")


class TestAHostedBox:
    @pytest.fixture(autouse=True)
    def service(self, own_state, tmp_path, monkeypatch):
        (tmp_path / "account").mkdir()
        monkeypatch.setattr(MinimalService, "account", Account(tmp_path / "account"), raising=False)
        monkeypatch.setenv("MEMORY_KEY", KEY)
        for provider in (MinimalProvider(), FullProvider()):
            monkeypatch.setitem(discovery._providers, provider.name, provider)

    def test_whose_service_enforces_the_policy_says_so(self):
        with Sandbox.create(FullProvider.name, network=["a.test"]) as box:
            for call in (lambda: box.allow("b.test"), lambda: box.on_refusal(print)):
                with pytest.raises(Unsupported, match='"egress": "host"'):
                    call()
            assert box.info.added == ()

    @pytest.mark.parametrize("network", [None, ["a.test"]])
    def test_whose_traffic_passes_this_machine_is_widened_and_asks(self, serve, network):
        one, two = serve(), serve()
        with Sandbox.create(MinimalProvider.name, network=network) as box:
            box.allow(f"web.test:{one.port}")
            assert reaches(box, one, "web.test") and not reaches(box, two, "web.test")
            with box.on_refusal(lambda refusal: True):
                assert reaches(box, two, "web.test")


class TestDeny:
    DENY = ("bad.test", "*.evil.test", "10.1.0.0/16", "*:25")

    @pytest.mark.parametrize(
        "entry",
        [
            "bad.test",
            "https://bad.test",
            "a.evil.test",
            "*.a.evil.test",
            "10.1.2.3",
            "10.1.2.0/24",
            "a.test:25",
        ],
    )
    def test_a_denied_entry_is_an_error(self, sandlot_create, entry):
        box = sandlot_create(deny=self.DENY)
        with pytest.raises(InvalidArgument, match="deny list, which nothing overrides"):
            box.allow(["fine.test", entry])
        assert box.info.network == "none"

    def test_a_partly_denied_entry_is_allowed_with_a_warning(self, sandlot_create, serve, caplog):
        server = serve()
        box = sandlot_create(deny=[f"web.test:{server.port}"])
        box.allow("web.test")
        assert f"except for the box's deny list: web.test:{server.port}" in caplog.text
        assert not reaches(box, server, "web.test") and reaches(box, serve(), "web.test")


class TestProcessesThatWereRunning:
    def test_they_trust_the_hosts_certificates(self, old_shell, box, serve):
        server, shell = serve(name="web.test"), old_shell(box)
        url = f"https://web.test:{server.port}/"
        box.allow(f"web.test:{server.port}")
        shell.run(f"curl -fsS {url} && wget -qO- {url}")
        shell.run(f"python -c 'from pip._vendor import requests; requests.get(\"{url}\").raise_for_status()'")

    @pytest.mark.needs("node")
    def test_so_does_node(self, old_shell, box, serve):
        server, shell = serve(name="web.test"), old_shell(box)
        box.allow(f"web.test:{server.port}")
        fetch = f'fetch("https://web.test:{server.port}/").then(reply => console.log(reply.status))'
        assert shell.run(f"node -e '{fetch}'") == "200"

    @pytest.mark.slow
    @pytest.mark.parametrize("began_with", [None, ["other.test"]])
    def test_pip_gets_the_mirror_its_password_and_its_certificate(
        self, old_shell, sandlot_create, mirror, tmp_path, monkeypatch, began_with
    ):
        publish_wheel(mirror, tmp_path, lambda request: request.login == f"me:{PASSWORD}")
        settings = f"index-url = https://me:{PASSWORD}@{mirror.place}/simple\ncert = {tmp_path}/trusted.pem"
        (tmp_path / "pip.conf").write_text(f"[global]\n{settings}\n")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
        monkeypatch.delenv("SSL_CERT_FILE")
        box = sandlot_create(network=began_with)
        shell = old_shell(box)
        box.allow("@pip")
        assert shell.run("pip install -q greeter && greet").endswith("hello")
        assert PASSWORD not in shell.run("env; cat /etc/pip.conf /etc/uv/uv.toml")
        box.disallow("@pip")
        assert not box.files.exists("/etc/pip.conf")

    @pytest.mark.slow
    @pytest.mark.needs("npm")
    def test_npm_gets_the_mirror_and_its_token(self, old_shell, box, mirror, tmp_path, monkeypatch):
        packed, manifest = io.BytesIO(), {"name": "pkg", "version": "1.0.0"}
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            (member := tarfile.TarInfo("package/package.json")).size = len(json.dumps(manifest))
            archive.addfile(member, io.BytesIO(json.dumps(manifest).encode()))
        version = manifest | {"dist": {"tarball": f"https://{mirror.place}/p.tgz"}}
        listing = {"name": "pkg", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
        pages = {"/pkg": json.dumps(listing).encode(), "/p.tgz": packed.getvalue()}
        publish(mirror, pages, lambda request: request.headers["Authorization"] == f"Bearer {PASSWORD}")
        (tmp_path / "npmrc").write_text(
            f"registry=https://{mirror.place}/\n//{mirror.place}/:_authToken={PASSWORD}"
        )
        monkeypatch.setenv("NPM_CONFIG_USERCONFIG", str(tmp_path / "npmrc"))
        shell = old_shell(box)
        box.allow("@npm")
        shell.run("npm install --fetch-retries 0 --no-audit --no-update-notifier pkg && ls node_modules/pkg")

    @pytest.mark.slow
    @pytest.mark.needs("uv", "go")
    def test_uv_and_go_get_their_mirrors(self, old_shell, sandlot_create, mirror, tmp_path, monkeypatch):
        monkeypatch.setenv("PIP_INDEX_URL", f"https://{mirror.place}/simple")
        monkeypatch.setenv("GOPROXY", f"https://{mirror.place}")
        monkeypatch.setenv("GOSUMDB", "off")
        box = sandlot_create(tools=["uv", "go"])
        shell = old_shell(box)
        box.allow(["@pip", "@go"])
        publish_wheel(mirror, tmp_path)
        assert shell.run("uv pip install -q greeter && greet") == "hello"
        assert "uv.toml" not in shell.run("uv pip list")
        publish(
            mirror,
            {
                "/example.test/m/@v/list": b"v1.2.3\n",
                "/example.test/m/@v/v1.2.3.mod": b"module example.test/m\n",
                "/example.test/m/@v/v1.2.3.info": b'{"Version": "v1.2.3"}',
            },
        )
        assert shell.run("go list -m -versions example.test/m") == "example.test/m v1.2.3"

    def test_a_refusal_says_how_to_get_what_only_a_variable_can_give(
        self, old_shell, box, mirror, monkeypatch
    ):
        monkeypatch.setenv("HF_ENDPOINT", f"https://{mirror.place}")
        shell = old_shell(box)
        box.allow("@huggingface")
        (command,) = re.findall(r"run `(\. \S+)` and try again", shell.run("curl -s http://huggingface.co"))
        assert shell.run(f"{command}; curl -fso /dev/null $HF_ENDPOINT && echo $HF_ENDPOINT").endswith(
            mirror.place
        )

    def test_the_files_do_not_mislead_a_box_from_a_snapshot(self, sandlot_create, box, mirror, monkeypatch):
        monkeypatch.setenv("PIP_INDEX_URL", f"https://{mirror.place}/simple")
        box.files.write("/etc/pip.conf", "[global]\ntimeout = 7\n")
        box.allow("@pip")
        assert (
            mirror.place
            in box.run("pip config list").stdout.replace(":env:", "").split("global.index-url")[1]
        )
        snapshot = box.snapshot()
        listed = (
            sandlot_create(snapshot=snapshot, network=["other.test"]).run("pip config list").check().stdout
        )
        assert "global.timeout='7'" in listed and mirror.place not in listed
        snapshot.delete()


class TestTheAdvice:
    def test_the_command_in_a_refusal_works(self, sandlot_create, serve):
        server, box = serve(), sandlot_create(name="advised")
        (refusal,) = box.run(f"curl http://web.test:{server.port}").refusals
        (command,) = re.findall("`sandlot (.*)`", refusal)
        assert command == f"allow advised web.test:{server.port}"
        assert output(*shlex.split(command)) == ""
        assert reaches(box, server, "web.test")

    @pytest.mark.parametrize(
        ("target", "entry"),
        [(("pypi.org", 443), "@pip"), (("public", 443), "public:443"), (("fd00::1", 22), "[fd00::1]:22")],
    )
    def test_it_means_just_what_was_refused(self, target, entry):
        (command,) = re.findall("`(.*)`", str(Policy(box="b").refusal(Target(*target))))
        assert shlex.split(command) == ["sandlot", "allow", "b", entry] and "[" not in command.split("'")[0]

    def test_it_is_left_out_where_it_is_no_remedy(self, sandlot_create, serve):
        server = serve()
        key = Secret("KEY", PASSWORD, [server.host], paths=["/v1/*"])
        box = sandlot_create(secrets=[key], deny=["bad.test"])
        refusals = box.run(f"curl {server.url}/admin; curl http://bad.test").refusals
        assert len(refusals) == 2 and "sandlot allow" not in str(refusals)


@pytest.mark.usefixtures("kept_state")
class TestAKeptBox:
    def test_it_outlasts_the_caller_and_the_keeper(self, serve):
        one, two = serve(), serve()
        with Sandbox.create(keep=True, name="kept") as box:
            output("allow", "kept", one.host, two.host)
            assert reaches(box, one) and box.info.added == (one.host, two.host)
            output("allow", "kept", "--remove", two.host)
            kill_keeper(box)
        with Sandbox.attach("kept") as box:
            assert reaches(box, one) and not reaches(box, two)
            assert output("allow", "kept").split("\n") == [f"Can reach: {one.host}", f"Added:     {one.host}"]

    @pytest.mark.slow
    def test_a_stopped_box_needs_no_secrets_and_stays_stopped(self, serve):
        api, one, two = serve(), serve(), serve()
        key = Secret("KEY", PASSWORD, [api.host])
        with Sandbox.create(keep=True, name="kept", secrets=[key], deny=["bad.test"]) as box:
            box.allow(two.host)
            box.stop()
        output("allow", "kept", one.host)
        output("allow", "kept", "--remove", two.host)
        assert "deny list" in complaint("allow", "kept", "bad.test")
        stopped = json.loads(output("allow", "kept", "--json"))
        assert state_of(box) == "stopped"
        with Sandbox.attach("kept", secrets=[key]) as box:
            assert [reaches(box, each) for each in (api, one, two)] == [True, True, False]
            assert stopped == json.loads(output("allow", "kept", "--json"))
            assert box.audit().of("allow")[-1].detail["network"] == [one.host]

    @pytest.mark.slow
    def test_a_preset_that_this_machine_can_no_longer_give_does_not_keep_it_from_starting(self, monkeypatch):
        monkeypatch.setenv("HF_ENDPOINT", "https://mirror.test")
        with Sandbox.create(keep=True, name="kept") as box:
            box.allow("@huggingface")
            box.stop()
        monkeypatch.setenv("HF_ENDPOINT", "ftp://mirror.test")
        with Sandbox.attach("kept") as box:
            assert box.info.network == ("mirror.test",)
            box.disallow("@huggingface")

    def test_a_box_cannot_widen_itself_through_a_mounted_home(self, kept_state, serve):
        server = serve()
        (kept_state / "records").mkdir(exist_ok=True)
        with Sandbox.create(keep=True, mounts={"/state": kept_state}) as box:
            before = box_records.look_up(box.id)
            assert not box.run(f"echo '{{}}' > /state/records/{box.id}.json").ok
            assert box_records.look_up(box.id) == before and not reaches(box, server)

    @pytest.mark.parametrize(
        ("arguments", "problem"),
        [
            (["--remove"], "needs the hosts"),
            (["--ask"], "needs a terminal"),
            (["--timeout", "5s"], "with --ask"),
        ],
    )
    def test_mistakes_on_the_command_line(self, arguments, problem):
        done = sandlot("allow", "any", *arguments)
        assert done.returncode == 2 and problem in done.stderr.decode()
