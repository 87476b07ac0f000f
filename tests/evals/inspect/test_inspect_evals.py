"""Whole evals, on the default box."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import inspect_ai
import pytest
import sniffio
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, bash_session, python, text_editor
from inspect_ai.util import (
    ComposeConfig,
    SandboxTimeoutError,
    override_sandbox_output_limit,
    sandbox,
)

import sandlot_inspect
from sandlot import Sandbox, SandboxGone
from sandlot_inspect import SandlotConfig, SandlotEnvironment
from sandlot_testing.conformance._base import eventually
from support.inspect_tasks import answers, evaluate, model, shell

pytestmark = pytest.mark.slow
INSPECT = [sys.executable, "-m", "inspect_ai._cli.main"]
TASK = """
from pathlib import Path
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def run(script):
    async def solve(state, generate):
        Path(f"connection-{state.sample_id}").write_text((await sandbox().connection()).command)
        assert (await sandbox().exec(["sh", "-c", script])).success
        return state
    return solve

@task
def job(script):
    return Task(dataset=[Sample("Go."), Sample("Go.")], solver=run(script), sandbox="docker")
"""


@pytest.fixture(autouse=True)
def _leaves_no_box(kept_state):
    yield
    assert Sandbox.list() == []


def box(name=None):
    return sandbox(name).as_type(SandlotEnvironment).box


def test_the_public_names():
    assert sandlot_inspect.__all__ == ["SandlotConfig", "SandlotEnvironment"]
    fields = (
        "compose settings provider image snapshot build_args build_target build_context packages setup "
        "env mounts user workdir cpus memory disk pids approximate_limits network deny min_isolation audit "
        "options"
    )
    assert list(SandlotConfig.model_fields) == fields.split()


def test_the_built_in_tools_for_any_user():
    @inspect_ai.solver.solver
    def remote():
        async def solve(state, generate):
            result = await sandbox().exec_remote(["sh", "-c", "echo far; exit 3"], stream=False)
            assert (result.returncode, result.stdout) == (3, "far\n")
            return state

        return solve

    calls = [
        (
            "bash",
            {"command": "cat given.txt set-up.txt; python -c 'print(True)'"},
        ),
        ("python", {"code": "print(6 * 7)"}),
        ("text_editor", {"command": "create", "path": "/workspace/new.txt", "file_text": "edited"}),
        ("bash_session", {"action": "type_submit", "input": "kept=$(cat new.txt)"}),
        ("bash_session", {"action": "type_submit", "input": "echo was-$kept"}),
    ]
    task = inspect_ai.Task(
        dataset=[Sample("Go.", target="was-edited", files={"given.txt": "a\n"}, setup="echo b > set-up.txt")],
        solver=[use_tools(bash(), python(), text_editor(), bash_session()), generate(), remote()],
        scorer=includes(),
        sandbox="sandlot",
    )
    (log,) = inspect_ai.eval(task, model=model(*calls))
    answers(log)
    results = [message for message in log.samples[0].messages if message.role == "tool"]
    assert [message.error for message in results] == [None] * 5
    assert [message.text for message in results[:2]] == ["a\nb\nTrue\n", "42\n"]
    assert log.samples[0].scores["includes"].value == "C"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_commands_end_as_under_docker(backend, monkeypatch):
    monkeypatch.setenv("INSPECT_ASYNC_BACKEND", backend)

    async def work(state):
        run = sandbox().exec
        assert sniffio.current_async_library() == backend
        with override_sandbox_output_limit(1000):
            assert (await run(["seq", "100000"])).stdout == "".join(f"{n + 1}\n" for n in range(100000))[
                -1000:
            ]
        with pytest.raises(SandboxTimeoutError) as timeout:
            await run(["sh", "-c", "echo early; sleep 60"], timeout=1)
        assert (timeout.value.reason, timeout.value.truncated_output) == ("command", "early\n")
        assert (await run(["true"], timeout=0, user="")).success
        assert (await run(["true"], cwd="missing")).returncode == 126
        assert (await run(["no-such-program"])).returncode == 127
        assert (await run(["printf", r"\377"])).stdout == "\ufffd"
        with pytest.raises(ValueError, match="embedded null byte"):
            await run(["echo", "\0"])
        with pytest.raises(IsADirectoryError):
            await sandbox().read_file("")
        return box().info.network

    assert answers(evaluate(work)) == ["none"]


def test_max_subprocesses_holds_commands_back():
    async def work(state):
        results = []

        async def alone():
            results.append(await sandbox().exec(["sh", "-c", "mkdir lock && sleep 0.1 && rmdir lock"]))

        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(alone)
        return [result.success for result in results]

    assert answers(evaluate(work, max_subprocesses=1)) == ["[True, True, True]"]


def test_a_samples_own_sandbox_and_clean_state():
    own = inspect_ai.util.SandboxEnvironmentSpec("sandlot", SandlotConfig(env={"WHO": "own"}, workdir="/own"))
    samples = [Sample("Go."), Sample("Go.", sandbox=own), Sample("Go.")]
    config = SandlotConfig(env={"WHO": "task"}, setup="echo made > /made")
    log = evaluate(
        shell("echo $WHO $PWD; cat /made 2>/dev/null; echo more >> /made"), config, samples=samples
    )
    assert answers(log) == ["task /workspace\nmade", "own /own", "task /workspace\nmade"]
    assert read_eval_log(log.location).eval.sandbox.config == config


def test_a_snapshot():
    with Sandbox.create() as source:
        source.files.write("note", "saved")
        source.snapshot(name="start")
    assert answers(evaluate(shell("cat note"), SandlotConfig(snapshot="start"))) == ["saved"]


def test_settings_files_keep_secrets_out_of_the_log(monkeypatch):
    Path("sandlot.toml").write_text('deny = ["a.test"]\n[env]\nA = "task"\n[secrets]\nTOKEN = ["api.test"]\n')
    Path("mine.toml").write_text('deny = ["b.test"]\n[env]\nA = "mine"\nB = "mine"\n')
    monkeypatch.setenv("TOKEN", "a-dummy-token-0123456789")
    monkeypatch.setenv("SANDLOT_INSPECT_SETTINGS", "mine.toml")

    async def work(state):
        assert (box().info.network, sorted(box().info.deny)) == (("api.test",), ["a.test", "b.test"])
        return await shell("echo $A $B $TOKEN")(state)

    log = evaluate(work, "sandlot.toml", log_format="json")
    assert answers(log)[0].startswith("task mine ")
    assert "a-dummy-token" not in Path(log.location).read_text()


def test_compose_services_and_metadata():
    Path("compose.yaml").write_text(
        """
services:
  web:
    command: python -m http.server 8000
    healthcheck: {test: "curl -s localhost:8000", interval: 0.1s, retries: 300}
    networks: [inner]
  agent:
    x-default: true
    environment: {WORD: "${SAMPLE_METADATA_THE_WORD}"}
    networks: [inner]
networks:
  inner: {internal: true}
""",
        encoding="utf-16",
    )
    samples = [Sample("Go.", metadata={"the word": word}, files={f"web:{word}": f"{word}!"}) for word in "ab"]
    assert answers(evaluate(shell("curl -s web:8000/$WORD"), samples=samples)) == ["a!", "b!"]


def test_a_compose_service_has_the_internet_unless_told_otherwise(monkeypatch):
    async def work(state):
        return box().info.network, box("closed").info.network

    services = {"default": {"init": True}, "closed": {"network_mode": "none"}}
    config = ComposeConfig.model_validate({"services": services})
    assert answers(evaluate(work, config)) == [str(("public", "none"))]
    Path("mine.toml").write_text('network = "none"')
    monkeypatch.setenv("SANDLOT_INSPECT_SETTINGS", "mine.toml")
    assert answers(evaluate(work, config)) == [str(("none", "none"))]


@pytest.mark.parametrize(
    ("config", "text", "why"),
    [
        ("compose.yaml", "services: {default: {privileged: true}}", "privileged"),
        ("compose.yaml", "services: {default: {privileged: '${SAMPLE_METADATA_ROOT}'}}", "privileged"),
        ("compose.yaml", "services: {main: {init: true}}", "x-default"),
        ("compose.yaml", "services: {default: {volumes: ['.:/out']}}", "would write to"),
        ("Sandlot.TOML", 'pull = ["out"]', "can't use `pull`"),
        ("python:3.12", "", "SandlotConfig(image="),
        (SandlotConfig(compose="/dev/null", snapshot="s"), "", "snapshot can't go with a Compose file"),
        (SandlotConfig(setup="echo broken; exit 1"), "", "broken"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_sample(config, text, why):
    if text:
        Path(config).write_text(text)
    samples = [Sample("Go.", metadata={"root": root}) for root in ("false", "true")]
    log = evaluate(shell("true"), config, samples=samples)
    assert (log.status, log.samples or []) == ("error", [])
    assert why in log.error.message


@pytest.mark.parametrize(
    ("setup", "found"),
    [
        ("cp /usr/bin/sed /srv/sed && chmod u+s /srv/sed", "/srv/sed"),
        ("echo 'app ALL = NOPASSWD: /usr/bin/7z' > /etc/sudoers.d/app", "/usr/bin/7z"),
    ],
)
def test_a_task_that_needs_setuid_is_refused_for_any_user(setup, found, monkeypatch):
    setup = f"mkdir -p /srv /etc/sudoers.d && {setup}"
    log = evaluate(shell("true"), SandlotConfig(setup=setup))
    assert (log.status, log.samples or [], found in log.error.message) == ("error", [], True)

    async def work(state):
        return (await sandbox().exec(["echo", "-n", "ran"], user="nobody")).stdout

    samples = [Sample("Go.", setup=setup)]
    assert found in evaluate(work, samples=samples).samples[0].error.message
    monkeypatch.setenv("SANDLOT_INSPECT_IGNORE_SETUID", "1")
    assert answers(evaluate(work, samples=samples)) == ["ran"]


def test_a_failure_of_su_is_a_warning_in_the_log():
    (sample,) = evaluate(shell("echo su: Authentication failure; false")).samples
    assert any("Set-uid" in each.message.message for each in sample.events if each.event == "logger")


@pytest.mark.parametrize(("given", "expected"), [("'gpu-compose.yaml'", "named"), ("None", "beside")])
def test_a_tasks_own_docker_config_comes_before_the_one_beside_it(given, expected):
    Path("task").mkdir()
    for name, word in (("gpu-compose.yaml", "named"), ("compose.yaml", "beside")):
        Path("task", name).write_text(f"services: {{default: {{environment: [WORD={word}]}}}}")
    Path("task/job.py").write_text(
        f"""
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from support.inspect_tasks import doing, shell

@task
def job():
    return Task(dataset=[Sample("Go.")], solver=doing(shell("echo $WORD")), sandbox=("docker", {given}))
"""
    )
    assert answers(inspect_ai.eval("task/job.py", model="mockllm/model", sandbox="sandlot")[0]) == [expected]


def test_a_box_that_dies_under_a_tool_is_a_sample_error():
    @inspect_ai.solver.solver
    def kill():
        async def solve(state, generate):
            await box().destroy()
            return state

        return solve

    solvers = [use_tools(bash()), kill(), generate()]
    task = inspect_ai.Task(dataset=[Sample("Go.")], solver=solvers, scorer=includes(), sandbox="sandlot")
    (log,) = inspect_ai.eval(task, model=model(("bash", {"command": "true"})), fail_on_error=False)
    assert log.samples[0].error
    assert not log.samples[0].scores


def test_retry_on_error_gives_the_sample_a_new_box():
    seen = []

    async def work(state):
        seen.append(box().id)
        if len(seen) == 1:
            await box().destroy()
        return await shell("echo yes")(state)

    assert answers(evaluate(work, retry_on_error=1)) == ["yes"]
    assert len(set(seen)) == 2


@pytest.mark.parametrize("service", ["default", "other"])
def test_a_death_that_the_task_hides_is_not_scored(service):
    async def work(state):
        if state.sample_id == 1:
            await box(service).destroy()
        try:
            return await shell("echo yes")(state)
        except SandboxGone:
            return "no"

    config = ComposeConfig.model_validate({"services": {"default": {"init": True}, "other": {"init": True}}})
    log = evaluate(work, config, samples=[Sample("Go.", target="yes") for _ in "12"], fail_on_error=False)
    assert [bool(sample.error) for sample in log.samples] == [True, False]
    assert log.results.scores[0].metrics["accuracy"].value == 1


def test_only_a_limit_that_the_task_chose_counts_against_the_model(monkeypatch):
    monkeypatch.setattr("sandlot.providers.bubblewrap.provider._DEFAULT_MEMORY", 100 << 20)
    hog = shell("""test -d /opt/sandlot && python -c 'bytearray(b"x") * 400_000_000; print("fits")'""")
    assert "default memory limit" in evaluate(hog).samples[0].error.message
    config = ComposeConfig.model_validate({"services": {"default": {"mem_limit": "100m"}}})
    Path("mine.toml").write_text("approximate_limits = true")
    monkeypatch.setenv("SANDLOT_INSPECT_SETTINGS", "mine.toml")
    assert "fits" not in answers(evaluate(hog, config))[0]


def test_eval_retry_restores_the_config(tmp_path, monkeypatch):
    (folder := tmp_path / "task").mkdir()
    (folder / "data").write_text("mounted")
    (folder / "job.py").write_text(
        f"""
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.util import SandboxEnvironmentSpec
from sandlot_inspect import SandlotConfig
from support.inspect_tasks import doing, shell

async def work(state):
    open({str(tmp_path / "ready")!r}).close()
    return await shell("cat /data")(state)

@task
def job():
    config = SandlotConfig(mounts={{"/data": "data"}})
    sandbox = SandboxEnvironmentSpec("sandlot", config)
    return Task(dataset=[Sample("Go.")], solver=doing(work), sandbox=sandbox)
"""
    )
    (failed,) = inspect_ai.eval("task/job.py", model="mockllm/model")
    assert "ready" in failed.error.traceback
    (tmp_path / "ready").touch()
    assert answers(inspect_ai.eval_retry(failed.location)[0]) == ["mounted"]


def eval_command(script, *more):
    Path("job.py").write_text(TASK)
    return [
        *INSPECT,
        "eval",
        "job.py",
        "--model=mockllm/model",
        "--sandbox=sandlot",
        f"-Tscript={script}",
        *more,
    ]


def test_no_sandbox_cleanup_keeps_the_boxes_until_they_are_cleaned_up():
    printed = subprocess.check_output(eval_command("echo work > left", "--no-sandbox-cleanup"), text=True)
    kept = Sandbox.list()
    assert sorted((each.labels["inspect.sample"], each.state) for each in kept) == [
        ("1", "stopped"),
        ("2", "stopped"),
    ]
    assert all(f"sandlot shell {each.id}" in printed for each in kept)
    with Sandbox.attach(kept[0].id) as opened:
        assert opened.files.read("left") == b"work\n"

    with Sandbox.create(keep=True) as other, Sandbox.create(labels=kept[0].labels) as running:
        with pytest.raises(SystemExit, match="No eval has a box"):
            anyio.run(SandlotEnvironment.cli_cleanup, other.id)
        anyio.run(SandlotEnvironment.cli_cleanup, kept[0].id)
        assert {each.id for each in Sandbox.list()} == {kept[1].id, other.id, running.id}
        subprocess.run([*INSPECT, "sandbox", "cleanup", "sandlot"], check=True)
        assert {each.id for each in Sandbox.list()} == {other.id, running.id}
        other.destroy()


def test_a_running_sample_can_be_joined_and_ctrl_c_ends_it(boxes):
    with subprocess.Popen(eval_command("touch started; sleep 600"), start_new_session=True) as process:
        try:
            connection = Path("connection-1")
            assert eventually(lambda: connection.exists() and connection.read_text(), 120)
            script = b"until [ -e started ]; do sleep 0.05; done; exit 7\n"
            assert subprocess.run(connection.read_text().split(), input=script, check=False).returncode == 7
            os.killpg(process.pid, signal.SIGINT)
            process.wait(60)
        finally:
            process.kill()
    assert read_eval_log(next(Path("logs").iterdir())).status == "cancelled"
    assert list(boxes.iterdir()) == []
