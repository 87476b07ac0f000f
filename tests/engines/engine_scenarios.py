"""What users do with any engine's boxes. Subclass those that apply, and set `provider` and `create_args`."""

import json
import os
import signal
import zipfile
from pathlib import Path
from urllib.request import urlopen

import pytest

from engines.cell import BUSYBOX, REGISTRY
from sandlot import NotFound, Sandbox, SandboxGone, SandlotError, Secret
from sandlot.state import box_records
from sandlot_testing import ScriptedModel
from sandlot_testing.conformance._base import Base, Sleep, eventually
from support.claude_command import KEY, bash, claude, make_project, repeat
from support.command_line import output
from support.git_repositories import sh
from support.tcp import CONVERSATION, NO_PROXY_SETTINGS, Greeter, talk

VALUE = "real-s3cr3t-0123456789"


class Everyday(Base):
    def test_a_secret_reaches_its_host_and_nothing_else_is_reached(self, create, serve):
        api, other = serve(name="api.test"), serve()
        box = create(secrets=[Secret("KEY", VALUE, [f"api.test:{api.port}"])])
        asked = box.run(f'echo $KEY; curl -sS -H "Authorization: Bearer $KEY" https://api.test:{api.port}')
        assert api.header("Authorization") == f"Bearer {VALUE}"
        assert VALUE not in asked.check().output
        assert box.run(f"curl -fsS http://other.test:{other.port}").refusals
        assert not box.run(f"curl -sS --noproxy '*' -m 5 {other.url}").ok
        assert other.connections == 0

    def test_a_host_is_allowed_for_a_process_that_another_handle_follows(self, box, serve):
        site = serve(lambda request: request.answer(b"reached"))
        url = f"http://late.test:{site.port}"
        waiting = box.spawn(f"curl -fs {url} || echo refused; read line; curl -fs {url}")
        assert next(iter(waiting)).text == "refused\n"
        box.run(f"{(sleep := Sleep())} >/dev/null 2>&1 &").check()
        with Sandbox.attach(box.id) as other:
            other.allow(f"late.test:{site.port}")
            followed = other.process(waiting.id)
            followed.write("go\n")
            assert "".join(chunk.text for chunk in followed) == "refused\nreached"
            (background,) = (each for each in other.processes() if each.running)
            other.process(background.id).kill()
        assert sleep.count(box) == 0

    def test_ports_cells_and_a_diff(self, box, tmp_path):
        (tmp_path / "a.txt").write_text("one\n")
        box.push(tmp_path)
        box.python("from pathlib import Path; path = Path('a.txt')")
        assert box.python("path.write_text('two\\n')").value == "4"
        data = bytes(range(256)) * 5000
        assert box.python("b = a[1:]", inputs={"a": data}, outputs="b").outputs == {"b": data[1:]}
        assert list(box.diff(".").modified) == ["a.txt"]
        box.spawn("python -m http.server --bind 127.0.0.1 3000")
        assert eventually(lambda: box.run("curl -s --noproxy '*' 127.0.0.1:3000").ok, 60)
        with urlopen(f"{box.expose(3000).rstrip('/')}/a.txt") as answer:
            assert answer.read() == b"two\n"


class Names(Base):
    def test_programs_connect_by_name_without_the_proxy(self, create, serve):
        api = serve(name="api.test")
        with Greeter() as listed, Greeter() as other:
            hosts = [f"db.test:{listed.port}", f"127.0.0.1:{listed.port}"]
            box = create(network=hosts, secrets=[Secret("KEY", VALUE, [f"api.test:{api.port}"])])
            assert "names" in box.info.capabilities and "tcp" not in box.info.capabilities
            for host in ("db.test", "127.0.0.1", "host.docker.internal"):
                assert talk(box, host, listed.port).stdout == CONVERSATION
                assert talk(box, host, other.port).stdout == "ConnectionRefusedError"
            unknown = talk(box, "other.test", other.port)
            assert unknown.stdout == "gaierror" and "--allow other.test" in unknown.refusals[0]
            assert other.connections == 0

            with box.grant(network=[f"localhost:{other.port}"]):
                assert talk(box, "localhost", other.port).stdout == CONVERSATION
            assert talk(box, "127.0.0.1", other.port).stdout == "ConnectionRefusedError"

            snapshot = box.snapshot()
            box.rollback(snapshot)
            for host in ("localhost", "db.test"):
                assert talk(box, host, listed.port).stdout == CONVERSATION
            snapshot.delete()
        asked = box.run(
            f'{NO_PROXY_SETTINGS}curl -sS -H "Authorization: Bearer $KEY" https://api.test:{api.port}'
        )
        assert api.header("Authorization") == f"Bearer {VALUE}" and VALUE not in asked.check().output


class Images(Base):
    def test_a_missing_image_is_named(self, create):
        with pytest.raises(SandlotError, match="absent"):
            create(image=f"{REGISTRY}/absent:latest")

    def test_an_image_with_neither_python_nor_bash(self, create):
        box = create(image=BUSYBOX)
        box.files.write("a.bin", bytes(range(256)))
        result = box.run("cat a.bin -; exit 3", stdin=b"\xff\0")
        assert (result.stdout_bytes, result.exit_code) == (bytes(range(256)) + b"\xff\0", 3)
        assert box.run("sleep 60", timeout=1).reason == "timeout"


class Deleted(Base):
    def delete(self, box):
        """End the box behind sandlot's back."""
        raise NotImplementedError

    def test_a_box_that_is_deleted_from_outside_is_gone(self, box):
        waiting = box.spawn(str(Sleep()))
        self.delete(box)
        for call in (waiting.wait, lambda: box.run("true"), lambda: box.files.read("a")):
            with pytest.raises(SandboxGone, match=box.id):
                call()
        box.close()


class Kept(Base):
    def test_a_kept_box_outlives_its_keeper(self, create, own_state):
        box = create(keep=True, name="research", labels={"team": own_state.parent.name}, ttl=600)
        box.run("echo kept > a.txt").check()
        box.close()
        (listed,) = Sandbox.list(provider=self.provider, labels=dict(box.labels))
        assert (listed.id, listed.name, listed.keep, listed.state) == (box.id, "research", True, "running")

        os.kill(box_records.look_up(box.id)["pid"], signal.SIGKILL)
        assert eventually(lambda: Sandbox.list()[0].state == "stopped")
        with Sandbox.attach("research") as again:
            assert again.run("cat a.txt").stdout == "kept\n"

        Sandbox.remove("research")
        assert eventually(lambda: not Sandbox.list(provider=self.provider, labels=dict(box.labels)), 60)
        with pytest.raises(NotFound):
            Sandbox.attach(box.id)


class Primes(Base):
    """The demo's task, with the real frameworks and a scripted model."""

    def do(self, box, wiring):
        from sandlot_demo import command, walkthrough, wirings

        wiring = wirings.named(wiring)
        walkthrough.run_agent(box, "Find primes.", wiring=wiring, script=command._script(wiring), model=None)

    def test_primes_with_the_loop_on_the_host(self, box, capsys):
        self.do(box, "deepagents")
        assert "50 primes, from 2 to 229" in " ".join(capsys.readouterr().out.split())

    @pytest.mark.timeout(400)
    def test_primes_with_the_agent_in_the_box(self, create, capsys, serve, tmp_path, monkeypatch):
        monkeypatch.setenv("PIP_INDEX_URL", _index(serve(), _wheel_of_the_cli(tmp_path)))
        monkeypatch.setenv("PIP_TRUSTED_HOST", "index.test")
        self.do(create(), "claude")
        said = " ".join(capsys.readouterr().out.split())
        assert "50 primes, from 2 to 229" in said
        assert "That is a placeholder" in said


class ClaudeCommand(Base):
    @pytest.mark.timeout(400)
    def test_the_command_brings_a_branch_back(self, kept_state, git_home, serve, tmp_path, monkeypatch):
        index = _index(serve(), _wheel_of_the_cli(tmp_path))
        # The keeper is another process, which knows no name under .test.
        monkeypatch.setenv("PIP_INDEX_URL", index.replace("index.test", "127.0.0.1"))
        project = make_project(tmp_path / "stats")
        # The image has no git, and is of the same Debian as this machine.
        flags = ["--provider", self.provider, "--image", self.create_args["image"]]
        flags += [
            "--mount",
            "/usr/bin/git:/usr/local/bin/git",
            "--mount",
            "/usr/lib/git-core:/usr/lib/git-core",
        ]
        script = [
            bash("echo 1 > one; git add .; git commit -qm One"),
            "Done.",
            bash("git log --format=%s"),
            repeat,
        ]
        with ScriptedModel(script, api_key=KEY) as model:
            assert claude(model, project, *flags, "-p", "Go.")[0].endswith("Done.")
            output("stop", "claude-stats")
            assert claude(model, project, "-p", "Look.")[0] == "One\nAdd the median"
        output("fetch", "claude-stats", "--branch", "work")
        assert sh(project, "git show work:one") == "1\n"


def _wheel_of_the_cli(folder):
    """The installed SDK's own program, packed again, since a cell can reach no index."""
    import claude_agent_sdk as sdk

    name = f"claude_agent_sdk-{sdk.__version__}"
    with zipfile.ZipFile(wheel := folder / f"{name}-py3-none-any.whl", "w") as archive:
        archive.write(Path(sdk.__file__).parent / "_bundled/claude", "claude_agent_sdk/_bundled/claude")
        about = f"Metadata-Version: 2.1\nName: claude-agent-sdk\nVersion: {sdk.__version__}\n"
        archive.writestr(f"{name}.dist-info/METADATA", about)
        archive.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{name}.dist-info/RECORD", "")
    return wheel


def _index(server, wheel):
    page = f"<a href={json.dumps('/' + wheel.name)}>{wheel.name}</a>".encode()
    server.otherwise = lambda request: request.answer(page, Content_Type="text/html")
    server.routes[f"/{wheel.name}"] = lambda request: request.answer(wheel.read_bytes())
    return f"http://index.test:{server.port}/simple/"
