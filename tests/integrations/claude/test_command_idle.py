"""When the box of a `sandlot claude` that was left running stops as idle. Only the model is scripted."""

import pytest

from sandlot import Sandbox
from sandlot_testing import ScriptedModel
from sandlot_testing.conformance._base import eventually
from support.claude_command import KEY, Screen, bash, environment, make_project


@pytest.mark.slow
def test_a_session_is_not_stopped_while_its_tool_waits_but_is_at_its_prompt(tmp_path, kept_state, git_home):
    project = make_project(tmp_path / "stats")
    with ScriptedModel([bash("touch began; sleep 8; touch ended"), "Done."], api_key=KEY) as model:
        with Screen(environment(model), project, "--idle-timeout", "4", "--", "Go.") as terminal:
            terminal.see("Go.")
            with Sandbox.attach("claude-stats") as box:
                assert eventually(lambda: box.files.exists("began"), 60)
            terminal.type("\x1a")
            terminal.wait()
        assert eventually(lambda: Sandbox.list()[0].state == "stopped", 120)
    assert any(request.tool_results for request in model.requests)
    assert Sandbox.attach("claude-stats").files.exists("ended")
