"""deepagents-code pins another deepagents, so each test is a program for an interpreter that has it."""

import json
import os
import textwrap

import pytest

from support.offline import run_offline
from support.programs import unavailable

pytestmark = pytest.mark.slow
VARIABLE = "SANDLOT_TEST_DCODE_PYTHON"

PRELUDE = """
import json, os, subprocess, sys

def report(value):
    with open("report.json", "w") as file:
        json.dump(value, file)
"""
CONFIG = """
[sandboxes.providers.sandlot]
class_path = "sandlot_deepagents.code:SandlotProvider"
supports_sandbox_id = false
params = { env = { GREETING = "from the config" } }
"""


@pytest.fixture
def run(tmp_path):
    python = os.environ.get(VARIABLE)
    if not python:
        unavailable(f"needs a Python with deepagents-code and sandlot, which scripts/test puts in {VARIABLE}")
    env = {"DEEPAGENTS_CODE_OFFLINE": "1", "DEEPAGENTS_CODE_NO_UPDATE_CHECK": "1"}
    (tmp_path / "home" / ".deepagents").mkdir(parents=True)
    (project := tmp_path / "project").mkdir()

    def run(program, config=""):
        (tmp_path / "home" / ".deepagents" / "config.toml").write_text(config)
        # The CLI looks for updates and tools on the internet.
        run_offline(
            PRELUDE + textwrap.dedent(program), cwd=project, home=tmp_path / "home", python=python, env=env
        )
        return json.loads((project / "report.json").read_text())

    return run


def test_the_registry_finds_it_and_its_errors_are_clear(run):
    found = run("""
        from deepagents_code.integrations.sandbox_registry import SandboxRegistry

        def error(call, **arguments):
            try:
                call(**arguments)
            except Exception as error:
                return f"{type(error).__name__}: {error}"

        registry = SandboxRegistry.load()
        metadata, provider = registry.get_metadata("sandlot"), registry.create_provider("sandlot")
        report({
            "metadata": [metadata.working_dir, metadata.supports_sandbox_id],
            "attach": error(provider.get_or_create, sandbox_id="old"),
            "param": error(provider.get_or_create, ram="1g"),
            "value": error(provider.get_or_create, memory="lots"),
            "delete": error(provider.delete, sandbox_id="old"),
        })
    """)
    assert found["metadata"] == ["/workspace", False]
    assert found["attach"].startswith("Unsupported: sandlot can't attach to 'old'")
    assert found["param"].startswith("InvalidArgument: sandlot has no param 'ram'")
    assert found["value"].startswith("InvalidArgument: memory")
    assert found["delete"].startswith("SandboxNotFoundError")


def test_create_sandbox_passes_on_the_params_and_destroys_the_box(run):
    program = """
        from deepagents_code.integrations.sandbox_factory import create_sandbox
        from sandlot import SandboxGone

        with create_sandbox("sandlot") as backend:
            backend.write("/note.txt", "a note\\n")
            output = backend.execute("pwd; cat note.txt; echo $GREETING").output
        try:
            backend.execute("true")
        except SandboxGone:
            report(output)
    """
    assert run(program, CONFIG) == "/workspace\na note\nfrom the config\n"


def test_the_real_cli_works_in_a_box(run, tmp_path):
    done = run("""
        from sandlot_testing import ScriptedModel, ToolCall

        script = [
            ToolCall("write_file", {"file_path": "/workspace/sum.py", "content": "print(sum(range(100)))"}),
            ToolCall("execute", {"command": "python sum.py"}),
            lambda request: "The box said " + request.tool_results[0],
        ]
        with ScriptedModel(script) as model:
            done = subprocess.run(
                [sys.executable, "-m", "deepagents_code", "--sandbox", "sandlot", "--no-mcp", "-S", "all"]
                + ["-M", "anthropic:claude-sonnet-5-5", "--timeout", "150", "-n", "Add up 0 to 99."],
                env=os.environ | {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": model.api_key},
                capture_output=True,
                text=True,
            )
        report({"code": done.returncode, "output": done.stdout + done.stderr})
    """)
    assert done["code"] == 0, done["output"]
    assert "The box said 4950" in done["output"]
    assert list(tmp_path.rglob("sum.py")) == []
