"""The integrations with Pydantic AI and the OpenAI Agents SDK, on Docker."""

from typing import ClassVar

import pytest

from engines.cell import BUSYBOX, PYTHON
from sandlot import Unsupported
from sandlot_openai_agents import SandlotSandboxClient
from support.pydantic_agents import check_fixing_a_test
from support.sandbox_agents import Scenarios, act, run
from support.workspace_suite import Suite

pytestmark = pytest.mark.engine("docker")
ON_DOCKER = {"provider": "docker", "image": PYTHON}


class TestPydanticAiSuite(Suite):
    create_args: ClassVar = ON_DOCKER


async def test_a_pydantic_ai_agent_fixes_a_failing_test(kept_state):
    await check_fixing_a_test(**ON_DOCKER)


class TestOpenAiAgents(Scenarios):
    def client(self):
        return super().client(**ON_DOCKER)


async def test_an_openai_agent_in_an_image_without_python(kept_state, tmp_path):
    client = SandlotSandboxClient(provider="docker", image=BUSYBOX)
    assert "\n42" in (await act(client, run("echo $((6 * 7))")))[0]
    with pytest.raises(Unsupported, match="users"):
        await act(client, run_as="ann")
    await Scenarios().check_a_snapshot(client, tmp_path)
