"""Inspect AI's own suite for sandboxes, on a thin adapter. `scripts/test-evals` runs it."""

import errno
import os

import pytest
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
)
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandlot import AsyncSandbox, InvalidArgument, Unsupported

# Each of these gives a file to root, and expects another user to be refused it. With one id, the kernel
# knows of only one owner.
NEED_REAL_USERS = ("test_read_file_as_user", "test_write_file_as_user")


class SandlotEnvironment(SandboxEnvironment):
    def __init__(self, box):
        super().__init__()
        self.box = box

    async def exec(
        self,
        cmd,
        input=None,
        cwd=None,
        env=None,
        user=None,
        timeout=None,
        timeout_retry=True,
        concurrency=True,
    ):
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            result = await self.box.run(
                cmd, stdin=input, cwd=cwd, env=env, user=user, timeout=timeout, max_output=limit
            )
        except (InvalidArgument, Unsupported) as error:
            if user is None:
                raise
            raise SandboxUserUnsupportedError(str(error)) from error
        if result.reason == "timeout":
            raise TimeoutError(result.explanation)
        if result.start_error == "EACCES":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.ok, result.exit_code, result.stdout, result.stderr)

    async def write_file(self, file, contents, *, user=None):
        await self.box.files.write(file, contents, user=user)

    async def read_file(self, file, text=True, *, user=None):
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        data = await self.box.files.read(file, length=limit + 1, user=user)
        if len(data) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    @classmethod
    async def sample_cleanup(cls, task_name, config, environments, interrupted):
        for environment in environments.values():
            await environment.box.close()


@pytest.fixture
async def sandbox_env(request):
    async with await AsyncSandbox.create("bubblewrap") as box:
        if box.info.users != "enforced" and request.node.originalname in NEED_REAL_USERS:
            request.applymarker(pytest.mark.xfail(reason=box.info.waived[15], raises=AssertionError))
        yield SandlotEnvironment(box)
