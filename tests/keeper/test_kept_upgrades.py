"""Kept boxes that outlast their installation of sandlot, or of Python."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import urllib.request
from pathlib import Path

import pytest

import sandlot
from sandlot import InvalidArgument, Sandbox, Secret, Unsupported
from sandlot.base.loop import on_loop
from sandlot.keeper.rpc import client, protocol
from sandlot.providers.local import python_runtime
from sandlot_testing.conformance._base import Sleep
from support.kept import keeper_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("kept_state")]


class Installation:
    """A copy of sandlot that can be changed or deleted, with links to its dependencies."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(Path(sandlot.__file__).parent, folder / "sandlot")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            (folder / entry.name).symlink_to(entry)

    def speak_version_1(self):
        rpc = self.folder / "sandlot/keeper/rpc/protocol.py"
        rpc.write_text(rpc.read_text().replace(f"VERSION = {protocol.VERSION}\n", "VERSION = 1\n"))

    def command(self, program):
        source = f"from sandlot import *\n{program}"
        env = {**os.environ, "PYTHONPATH": str(self.folder)}
        return {"args": [python_runtime.EXECUTABLE, "-P", "-c", source], "env": env, "text": True}

    def run(self, program):
        return subprocess.check_output(**self.command(program)).strip()


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path / "site-packages")


def test_a_running_box_needs_nothing_of_its_installation(installation, serve, tmp_path, caplog):
    server = serve(name="localhost")
    box_id = installation.run("print(Sandbox.create(keep=True).id)")
    keeper = keeper_of(*Sandbox.list())
    shutil.rmtree(installation.folder)

    box = Sandbox.attach(box_id)
    assert box.python("6 * 7").value == "42"
    box.spawn("python -m http.server 3000")
    box.run("curl -s --retry 20 --retry-delay 1 --retry-connrefused 127.0.0.1:3000").check()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor)
    with opener.open(box.expose(3000)) as page:
        assert b"Directory listing" in page.read()
    secret = Secret("TOKEN", "a-value-for-the-server", hosts=[f"localhost:{server.port}"])
    with box.grant(network=["@pip", "bücher.test"], secrets=[secret]):
        box.run(f'curl -sSf --noproxy "" -H "Authorization: $TOKEN" https://localhost:{server.port}').check()
    (project := tmp_path / "project").mkdir()
    box.push(project)
    snapshot = box.snapshot()
    box.files.write("a", "text")
    assert list(box.diff().added) == ["a"]
    box.rollback(snapshot)
    snapshot.delete()
    assert box.audit().summary()
    assert (keeper_of(box), caplog.messages) == (keeper, [])


def late_imports(module):
    """The modules of sandlot that the functions of `module` import."""
    spec = importlib.util.find_spec(module)
    for function in ast.walk(ast.parse(Path(spec.origin).read_text())):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            for node in ast.walk(function):
                if isinstance(node, ast.ImportFrom) and node.level:
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
                    is_package = importlib.util.find_spec(base).submodule_search_locations
                    yield from (f"{base}.{alias.name}" if is_package else base for alias in node.names)


def test_a_detached_keeper_preloads_what_it_imports_late_and_not_what_clients_do():
    program = "import sys, sandlot.keeper.daemon as d; d.preload(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    # Transfers, variables, reports, builds, Compose and exports run in the client. An image is unpacked only
    # at a start.
    not_needed = ("sandlot.transfer", "sandlot.audit.describe", "sandlot.audit.report")
    not_needed += ("sandlot.builder", "sandlot.images", "sandlot.keeper.rpc.client", "sandlot.api.variables")
    not_needed += ("sandlot.api.compose", "sandlot.keeper.exports")
    # These too are used only while a box starts.
    not_needed += ("sandlot.keeper.setup", "sandlot.keeper.tools", "sandlot.toolchains")
    late = {name for module in loaded if module.startswith("sandlot.") for name in late_imports(module)}
    assert {name for name in late - loaded if not name.startswith(not_needed)} == set()
    of_clients = {"sandlot.transfer.push.operation", "sandlot.audit.report.html", "sandlot.keeper.rpc.client"}
    assert not loaded & of_clients


class TestAKeeperOfAnotherVersion:
    @pytest.fixture
    def older(self, installation):
        installation.speak_version_1()
        return installation

    def test_the_box_is_restarted_with_its_files_and_that_is_said(self, older, caplog):
        sleep = Sleep()
        box_id = older.run(f"b = Sandbox.create(keep=True); b.run('echo mine > a; {sleep} &'); print(b.id)")
        box = Sandbox.attach(box_id)
        assert (box.files.read("a"), sleep.count(box)) == (b"mine\n", 0)
        (said,) = caplog.messages
        assert f"{box_id} was started by another version of sandlot, so it is restarted" in said

    def test_it_is_not_stopped_unless_it_can_be_started_but_can_be_removed(self, older):
        secret = "Secret('TOKEN', 'a-value-for-the-server', hosts=['a.test'])"
        box_id = older.run(f"print(Sandbox.create(keep=True, secrets=[{secret}]).id)")
        with pytest.raises(InvalidArgument, match=r"another version .* TOKEN"):
            Sandbox.attach(box_id)
        assert [record.state for record in Sandbox.list()] == ["running"]
        Sandbox.remove(box_id)
        assert (Sandbox.list(), list(sandlot.state_folder("boxes").iterdir())) == ([], [])

    def test_it_can_be_stopped_without_its_secrets(self, older):
        secret = "Secret('TOKEN', 'a-value-for-the-server', hosts=['a.test'])"
        box_id = older.run(f"print(Sandbox.create(keep=True, secrets=[{secret}]).id)")
        for each in (box_id, box_id, Sandbox.create(keep=True).id):
            sandlot.run_sync(on_loop(client.stop(each)))
        assert [record.state for record in Sandbox.list()] == ["stopped", "stopped"]

    def test_a_users_own_process_is_never_stopped(self, older):
        command = older.command(
            "b = Sandbox.create(); print(b.id, flush=True); input(); b.run('true').check()"
        )
        with subprocess.Popen(**command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
            with pytest.raises(Unsupported, match=f"process {owner.pid}, which runs another version"):
                Sandbox.attach(owner.stdout.readline())
            owner.communicate("\n")
        assert owner.returncode == 0


class TestAnotherPython:
    """Each box is given the files that Python 3.9 would have left."""

    INSTALL = "mkdir -p $VIRTUAL_ENV/lib/python{}/site-packages/six-1.17.0.dist-info"

    @pytest.mark.parametrize("provider", ["bubblewrap", "subprocess"])
    def test_lost_packages_are_named_until_they_are_back(self, provider, caplog):
        box = Sandbox.create(provider, keep=True)
        box.run(self.INSTALL.format("3.9")).check()
        box.stop()
        box = Sandbox.attach(box.id)
        (said,) = caplog.messages
        assert said.endswith("Start it from Python 3.9, or run in it: pip install six==1.17.0")
        assert said in Path(os.environ["SANDLOT_HOME"], "keepers.log").read_text()
        box.run(self.INSTALL.format(python_runtime.VERSION)).check()
        box.stop()
        Sandbox.attach(box.id)
        assert caplog.messages == [said]

    def test_a_subprocess_box_whose_python_was_deleted_gets_the_new_one(self):
        box = Sandbox.create("subprocess", keep=True)
        box.run("ln -sf /no/such/python $VIRTUAL_ENV/bin/python").check()
        box.stop()
        result = Sandbox.attach(box.id).run("python -c 'import sys; print(sys.version)'; pip --version")
        assert result.check().stdout.startswith(sys.version)
