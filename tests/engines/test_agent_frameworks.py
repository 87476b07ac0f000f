"""The integrations with Pydantic AI and the OpenAI Agents SDK, on Docker."""

from typing import ClassVar

import pytest

from engines.cell import PYTHON
from support.pydantic_agents import check_fixing_a_test
from support.sandbox_agents import Scenarios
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
