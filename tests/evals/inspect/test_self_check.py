"""Inspect AI's own suite for sandboxes, on bubblewrap and on Docker."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from engines.cell import PYTHON
from sandlot_inspect import SandlotConfig, SandlotEnvironment

# Each of these gives a file to root, and expects another user to be refused it. With one id, the kernel
# knows of only one owner.
NEED_REAL_USERS = ("test_read_file_as_user", "test_write_file_as_user")


@pytest.fixture(params=["bubblewrap", pytest.param("docker", marks=pytest.mark.engine("docker"))])
async def sandbox_env(request, tmp_path):
    config = SandlotConfig(provider=request.param)
    if request.param == "docker":
        # Three checks expect a file's mode to stop the default user. In a container, it doesn't stop root.
        (tmp_path / "Dockerfile").write_text(
            f"FROM {PYTHON}\nRUN useradd -m agent\nUSER agent\nWORKDIR /home/agent"
        )
        config = SandlotConfig(provider="docker", image="Dockerfile")
    environments = await SandlotEnvironment.sample_init("self_check", config, {})
    info = environments["default"].box.info
    assert info.provider == request.param
    if info.users != "enforced" and request.node.originalname in NEED_REAL_USERS:
        request.applymarker(pytest.mark.xfail(reason=info.waived[15], raises=AssertionError))
    yield environments["default"]
    await SandlotEnvironment.sample_cleanup("self_check", config, environments, False)
