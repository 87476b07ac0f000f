"""Real agents on a hosted box. Only the model is scripted."""

import json

import pytest

from hosted.scenarios.base import Hosted, native_id
from sandlot import Sandbox
from sandlot_deepagents import SandlotBackend
from sandlot_demo import command, walkthrough, wirings
from sandlot_testing import ScriptedModel, ToolCall
from support.deepagents_suite import SandboxSuite

PRIMES = [n for n in range(2, 230) if all(n % d for d in range(2, n))]
KEY = "sk-ant-dummy-0123456789abcdef"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Class-scoped fixture")
class LangChain(SandboxSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, service):
        with Sandbox.create(cls.provider, **getattr(cls, "create_args", {})) as box:
            yield SandlotBackend(box)


@pytest.mark.slow
class Agents(Hosted):
    @pytest.fixture
    def box(self, create, service):
        """Its image has the SDK's package, or there would be 326 MB to install."""
        from sandlot_claude import _bootstrap

        box = create()
        package = box.run("python -c 'import site; print(site.getsitepackages()[0])'").stdout.strip()
        cli = f"{package}/{_bootstrap._CLI}"
        box.files.mkdir(f"{package}/claude_agent_sdk-{_bootstrap._VERSION}.dist-info")
        box.files.mkdir(cli.rpartition("/")[0])
        box.run(["ln", "-s", service.share(native_id(service), _bootstrap._HOST_CLI), cli]).check()
        return box

    @pytest.mark.parametrize("wiring", wirings.WIRINGS, ids=lambda wiring: wiring.name)
    def test_the_primes_task(self, box, wiring, capsys):
        walkthrough.run_agent(box, command._TASK, wiring=wiring, script=command._script(wiring), model=None)
        assert f"50 primes, from 2 to 229. They add up to {sum(PRIMES):,}." in " ".join(
            capsys.readouterr().out.split()
        )
        assert box.run("python primes.py").stdout.split() == list(map(str, PRIMES))

    async def test_claude_is_heard_as_it_works_and_neither_box_nor_service_has_the_key(self, box, service):
        from claude_agent_sdk import AssistantMessage, ClaudeAgentOptions

        from sandlot_claude import query

        look = "until [ -e heard ]; do sleep 0.05; done; env; "
        look += "cat /proc/[0-9]*/environ | tr '\\0' '\\n' | sort -u"
        script = [ToolCall("Bash", {"command": look}), lambda request: request.tool_results[0]]
        options = ClaudeAgentOptions(permission_mode="bypassPermissions")
        with ScriptedModel(script, api_key=KEY) as model:
            access = {"api_key": KEY, "base_url": model.url}
            async for message in query(prompt="Go.", sandbox=box, options=options, **access):
                if isinstance(message, AssistantMessage):
                    assert service.secrets() == []
                    await box.aio.files.write("heard", "")
        assert "ANTHROPIC_API_KEY=sandlot-placeholder-" in message.result
        assert KEY not in json.dumps([request.body for request in model.requests])
        assert {request.headers["x-api-key"] for request in model.requests} == {KEY}
        assert box.info.network == "none"
