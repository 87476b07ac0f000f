"""Inspect AI's own suite for sandboxes, on bubblewrap and on Docker."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from engines.cell import PYTHON
from sandlot_inspect import SandlotConfig, SandlotEnvironment

# Each of these gives a file to root, and expects another user to be refused it. With one id, the kernel
# knows of only one owner.
NEED_REAL_USERS = ("test_read_file_as_user", "test_write_file_as_user")
# These expect a file's mode to stop the default user. In a container, it doesn't stop root.
NEED_NO_ROOT = (
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
)
ON_DOCKER = [pytest.param(name, marks=pytest.mark.engine("docker")) for name in ("docker", "docker-root")]


@pytest.fixture(params=["bubblewrap", *ON_DOCKER])
async def sandbox_env(request, tmp_path):
    config = SandlotConfig(provider="bubblewrap")
    if request.param == "docker-root":
        config = SandlotConfig(provider="docker", image=PYTHON)
        if request.node.originalname in NEED_NO_ROOT:
            request.applymarker(pytest.mark.xfail(reason="It is root.", raises=AssertionError, strict=True))
    elif request.param == "docker":
        (tmp_path / "Dockerfile").write_text(
            f"FROM {PYTHON}\nRUN useradd -m agent\nUSER agent\nWORKDIR /home/agent"
        )
        config = SandlotConfig(provider="docker", image="Dockerfile")
    environments = await SandlotEnvironment.sample_init("self_check", config, {})
    info = environments["default"].box.info
    assert info.provider == config.provider
    if info.users != "enforced" and request.node.originalname in NEED_REAL_USERS:
        request.applymarker(pytest.mark.xfail(reason=info.waived[15], raises=AssertionError))
    yield environments["default"]
    await SandlotEnvironment.sample_cleanup("self_check", config, environments, False)
