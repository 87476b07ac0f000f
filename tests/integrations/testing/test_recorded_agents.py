"""Real agents, recorded against the scripted model and then replayed without it."""

import asyncio
import json

import anthropic
import pytest
from claude_agent_sdk import ClaudeAgentOptions, ResultError
from deepagents import create_deep_agent
from langchain_anthropic import ChatAnthropic

import sandlot_claude
from sandlot_deepagents import SandlotBackend
from sandlot_testing import RecordedModel, Reply, ScriptedModel, ToolCall

pytestmark = pytest.mark.slow

KEY = "upstream-dummy-0123456789"
# No two runs print the same.
NOISY = "mktemp; date +%N; printenv ANTHROPIC_API_KEY; cat /proc/sys/kernel/random/uuid | tee {}"


class Deep:
    shell, error = "execute", anthropic.APIStatusError

    def delegate(self, task):
        return ToolCall("task", {"description": task, "subagent_type": "general-purpose"})

    def run(self, box, model, prompt):
        with anthropic.DefaultHttpxClient(trust_env=False) as client:
            chat = ChatAnthropic(model="any", base_url=model.url, api_key=model.api_key, http_client=client)
            agent = create_deep_agent(chat, backend=SandlotBackend(box))
            return agent.invoke({"messages": prompt})["messages"][-1].text


class Claude:
    shell, error = "Bash", ResultError

    def delegate(self, task):
        return ToolCall("Agent", {"description": task, "prompt": task, "run_in_background": False})

    def run(self, box, model, prompt):
        options = ClaudeAgentOptions(
            permission_mode="bypassPermissions", system_prompt={"type": "preset", "preset": "claude_code"}
        )

        async def collect():
            arguments = {"options": options, "api_key": model.api_key, "base_url": model.url}
            return [each async for each in sandlot_claude.query(prompt=prompt, sandbox=box, **arguments)]

        return asyncio.run(collect())[-1].result


@pytest.fixture(params=[Deep, Claude])
def agent(request):
    return request.param()


def record(agent, box, script, cassette):
    with (
        ScriptedModel(script, api_key=KEY) as api,
        RecordedModel(cassette, mode="record", api_key=KEY, base_url=api.url) as model,
    ):
        return agent.run(box, model, "Go.")


def test_a_replay_needs_no_model_and_runs_the_tools_again(agent, sandlot_create, tmp_path):
    first, second = sandlot_create("bubblewrap"), sandlot_create("bubblewrap")
    script = [Reply("Looking.", [ToolCall(agent.shell, {"command": NOISY.format("id")})]), "Done."]
    assert record(agent, first, script, tmp_path / "run.yaml") == "Done."
    with RecordedModel(tmp_path / "run.yaml") as model:
        assert agent.run(second, model, "Go.") == "Done."
    then, now = first.files.read_text("id").strip(), second.files.read_text("id").strip()
    assert then != now
    assert now in model.requests[-1].tool_results[0]
    stored = (tmp_path / "run.yaml").read_text()
    assert [word for word in (KEY, model.api_key, "sandlot-placeholder", then) if word in stored] == []


def test_subagents_may_finish_in_another_order(agent, sandlot_create, tmp_path):
    def opening(request):
        prompt = json.dumps(request.body["messages"][0])
        for name in "ab":
            if f"Job {name}." in prompt:
                # The job whose file is there from the start goes first.
                wait = f"until [ -e {name}.go ]; do sleep 0.05; done; touch a.go b.go"
                return ToolCall(agent.shell, {"command": f"{wait}; {NOISY.format(name)}"})
        return Reply("", [agent.delegate("Job a."), agent.delegate("Job b.")])

    first, second = sandlot_create("bubblewrap"), sandlot_create("bubblewrap")
    first.files.write("a.go", "")
    second.files.write("b.go", "")
    record(agent, first, [opening, "Done."], tmp_path / "run.yaml")
    with RecordedModel(tmp_path / "run.yaml") as model:
        assert agent.run(second, model, "Go.") == "Done."
    assert len(model.requests) == 6
    assert len({box.files.read(name) for box in (first, second) for name in "ab"}) == 4


def test_a_changed_prompt_fails_at_the_first_request(agent, box, tmp_path):
    record(agent, box, ["Done."], tmp_path / "run.yaml")
    with (
        pytest.raises(agent.error, match=r"change in message 1.*Go\..*Stop\."),
        RecordedModel(tmp_path / "run.yaml") as model,
    ):
        agent.run(box, model, "Stop.")
    assert len(model.requests) == 1
