"""Small Harbor tasks on busybox, and the ways to run them."""

import contextlib
import json
import subprocess
import sys
import textwrap
from pathlib import Path

from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.config import TrialConfig
from harbor.models.trial.paths import TrialPaths
from harbor.trial.trial import Trial

from sandlot_harbor import SandlotEnvironment
from support.projects_to_build import BASE, rootfs, write

ENVIRONMENT = "sandlot_harbor:SandlotEnvironment"
BUSYBOX = BASE + 'RUN ["/bin/busybox", "--install", "-s", "/bin"]\n'


def dockerfile(lines="", base=BUSYBOX):
    return base + textwrap.dedent(lines).lstrip("\n") + "\n"


def script(text):
    return "#!/bin/sh\n" + textwrap.dedent(text).lstrip("\n") + "\n"


def check(condition):
    """A test script whose reward is 1 if every line of `condition` succeeds."""
    lines = textwrap.dedent(condition).strip()
    return script(f"(\nset -ex\n{lines}\n)\necho $(($? == 0)) >/logs/verifier/reward.txt")


def write_task(folder, config="", files=None):
    """Write a task. Each folder that has a Dockerfile gets the root file system that `BUSYBOX` adds."""
    defaults = {"instruction.md": "Do it.\n", "environment/Dockerfile": BUSYBOX}
    files = defaults | {"task.toml": textwrap.dedent(config)} | (files or {})
    write(folder, files)
    for name, content in files.items():
        if name.endswith("Dockerfile") and "rootfs.tar" in content:
            (folder / name).with_name("rootfs.tar").write_bytes(rootfs())
    return folder


def harbor_run(tasks, agent, jobs, *more):
    """Run the real command, and return each trial's result."""
    command = [Path(sys.executable).with_name("harbor"), "run", "-p", tasks, "-a", agent, "-e", ENVIRONMENT]
    ran = subprocess.run([*command, "-o", jobs, *more], capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return results_in(jobs)


def results_in(jobs):
    return [json.loads(path.read_text()) for path in sorted(Path(jobs).glob("*/*/result.json"))]


async def make_trial(task, agent="oracle", **environment):
    config = {"task": {"path": task}, "trials_dir": task.parent / "trials", "agent": {"name": agent}}
    config["environment"] = {"import_path": ENVIRONMENT, **environment}
    return await Trial.create(TrialConfig.model_validate(config))


async def reward(trial):
    """Run a trial that must not fail."""
    result = await trial.run()
    assert not result.recorded_exceptions(), result.recorded_exceptions()[0].exception_traceback
    for log in trial.paths.trial_dir.rglob("*.txt"):
        print(log, log.read_text())
    return result.verifier_result.rewards["reward"]


def environment_of(task, config=None, **arguments):
    paths = TrialPaths(task.parent / "trial")
    return SandlotEnvironment(
        task / "environment", "task", "task__env", paths, EnvironmentConfig(**config or {}), **arguments
    )


@contextlib.asynccontextmanager
async def started(task, config=None, **arguments):
    environment = environment_of(task, config, **arguments)
    try:
        await environment.start(force_build=False)
        yield environment
    finally:
        await environment.stop(delete=True)
