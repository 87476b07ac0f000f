"""sandlot as a user gets it: installed into a clean environment, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from support.offline import run_offline

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FRAMEWORKS = ("deepagents", "langchain", "claude", "anthropic", "mcp", "ipython", "pytest")
SDKS = ("daytona", "modal", "e2b", "kubernetes", "boxlite", "bashkit")
pytestmark = pytest.mark.timeout(1200)


def no_account(provider):
    # Where there is no network and no key, the error shows that the provider has loaded with its SDK.
    return f"""
        try:
            Sandbox.create({provider!r})
        except SandlotError as error:
            assert "pip install" not in str(error) and "can't be loaded" not in str(error), error
        else:
            raise AssertionError
    """


USES = {
    "deepagents": "run('sandlot', 'demo', '--wiring', 'deepagents')",
    "claude": "run('sandlot', 'demo', '--wiring', 'claude')",
    "anthropic": """
        import sandlot_anthropic
        assert "42" in str(sandlot_anthropic.tools(Sandbox.create())[0].call({"command": "echo $((6 * 7))"}))
    """,
    "langchain": """
        import sandlot_langchain
        assert "42" in sandlot_langchain.tools(Sandbox.create())[0].invoke({"command": "echo $((6 * 7))"})
    """,
    "pydantic-ai": """
        import asyncio
        from sandlot_pydantic_ai import SandlotWorkspace
        backend = SandlotWorkspace(Sandbox.create()).backend()
        assert asyncio.run(backend.run("echo $((6 * 7))", shell=True)).stdout == "42\\n"
    """,
    "openai-agents": """
        import asyncio
        from sandlot_openai_agents import SandlotSandboxClient
        async def main():
            async with await SandlotSandboxClient(keep=False).create() as session:
                assert (await session.exec("echo $((6 * 7))")).stdout == b"42\\n"
        asyncio.run(main())
    """,
    "mcp": "run('sandlot', 'mcp')",
    "notebook": """
        cell = "get_ipython().run_cell_magic('sandbox', '', 'seq 41 43')"
        assert "42" in run("ipython", "--ext", "sandlot_notebook", "-c", cell)
    """,
    "simulated": "assert Sandbox.create('simulated').run('echo $((6 * 7))').stdout == '42\\n'",
    "testing": """
        from sandlot_testing import RecordedModel
        open("test_it.py", "w").write("def test_it(sandlot_box): assert sandlot_box.run('true').ok")
        assert "1 passed" in run("pytest")
    """,
    "examples": f"run('python', {str(ROOT / 'examples/filing_report.py')!r}, '--out', 'report.md')",
    **{name: no_account(name) for name in ("daytona", "modal", "e2b", "kubernetes", "docker", "boxlite")},
}
PRELUDE = """
import os, subprocess, sys
from sandlot import Sandbox, SandlotError

def run(program, *arguments):
    return subprocess.check_output([os.path.join(sys.prefix, "bin", program), *arguments], text=True)
"""


class Environment:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv/bin"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)

    def install(self, requirement, *, as_the_readme=False):
        """With pinned versions and uv, if there is one. The README has pip, and whatever is newest."""
        python, pins = self.bin / "python", [] if as_the_readme else ["-c", ROOT / "constraints.txt"]
        command = [sys.executable, "-m", "pip", "--python", python, "install"]
        if shutil.which("uv") and not as_the_readme:
            command = ["uv", "pip", "install", "--python", python]
        subprocess.run([*command, "-q", *pins, requirement], cwd=self.folder, check=True)

    def python(self, program):
        program = PRELUDE + textwrap.dedent(program)
        return run_offline(program, cwd=self.folder, home=self.folder, python=self.bin / "python")

    def sandlot(self, *arguments):
        command = [self.bin / "sandlot", *arguments]
        return subprocess.run(command, cwd=self.folder, input="", capture_output=True, text=True, check=False)

    async def shows_the_demo_and_serves(self):
        assert self.python("print(run('sandlot', 'demo'))").count("They add up to") == 2
        server = StdioServerParameters(
            command=str(self.bin / "sandlot"), args=["mcp"], cwd=self.folder, env=dict(os.environ)
        )
        async with Client(server) as client:
            assert "42" in (await client.call_tool("run", {"command": "echo $((6 * 7))"})).content[0].text


@pytest.fixture
def clean(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What git would give of the checkout as it stands, whoever owns that."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", f"--git-dir={folder}/.git"]
    subprocess.run(["git", "init", "-q", folder], check=True)
    for step in (["add", "."], ["commit", "-qm", "All"]):
        subprocess.run([*git, f"--work-tree={ROOT}", *step], cwd=ROOT, check=True)
    subprocess.run([*git, "checkout", "-q", "."], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", repository], cwd=folder, check=True
    )
    return next(folder.glob("*.whl"))


async def test_the_wheel_bare_and_then_with_everything(clean, wheel):
    clean.install(wheel)
    listing = "import importlib.metadata as m, json; print(json.dumps([d.name for d in m.distributions()]))"
    names = json.loads(clean.python(listing))
    assert "sandlot" in names
    # That one is a Dockerfile parser, and no part of E2B's SDK.
    assert [name for name in names if name.lower().startswith(FRAMEWORKS + SDKS)] == ["e2b-dockerfile-utils"]
    assert clean.sandlot("run", "--", "python", "-c", "print(6 * 7)").stdout == "42\n"
    for command in ("demo", "mcp"):
        done = clean.sandlot(command)
        assert (done.returncode > 0, done.stderr.count("\n"), "'.[" in done.stderr) == (True, 1, True)

    clean.install(f"{wheel}[all]")
    await clean.shows_the_demo_and_serves()


async def test_from_git(clean, repository):
    # Before 24.1, pip refuses an address without a host, and Python 3.11 comes with such a pip.
    clean.install(f"sandlot[all] @ git+file://localhost{repository}", as_the_readme=True)
    await clean.shows_the_demo_and_serves()


@pytest.mark.parametrize("extra", sorted(PROJECT["optional-dependencies"].keys() - {"all", "dev"}))
def test_each_extra_alone(clean, wheel, extra):
    clean.install(f"{wheel}[{extra}]")
    assert clean.python(textwrap.dedent(USES[extra]) + "\nprint('worked')").endswith("worked\n")
