"""What a task says about its environment, in trials that Harbor runs in this process."""

import asyncio
import logging
import shutil

import pytest
from harbor.trial.hooks import TrialEvent

from engines import cell
from sandlot import Sandbox, Unsupported
from support.harbor_tasks import BUSYBOX, check, dockerfile, environment_of, make_trial, reward, script
from support.projects_to_build import steps_run

pytestmark = [pytest.mark.slow, pytest.mark.needs("skopeo", "umoci", "busybox")]
pytestmark.append(pytest.mark.filterwarnings("ignore:Task.checksum will be deprecated"))
SIDECAR = "services:\n  side:\n    build: .\n    command: sh -c 'echo seen >/evidence; sleep 600'\n"
SEPARATE = '[verifier]\nenvironment_mode = "separate"\n'


def verifier(condition):
    image = dockerfile("COPY --chmod=755 test.sh /tests/")
    return {"tests/Dockerfile": image, "tests/test.sh": check(condition)}


async def test_the_images_user_folder_variables_and_entrypoint(task):
    image = """
        ENV FROM_IMAGE=1 BOTH=image
        WORKDIR /app
        RUN echo flag >secret && chmod 600 secret
        USER app
        ENTRYPOINT ["sh", "-c", "echo $BOTH >/tmp/started; exec \\"$@\\"", "sh"]
    """
    config = """
        [environment]
        env = { BOTH = "task $HOME" }
        healthcheck = { command = "test -s /tmp/started", interval_sec = 0.05, retries = 600 }
        [verifier]
        user = "root"
    """
    solution = "echo $(whoami) $PWD $FROM_IMAGE $BOTH >/tmp/seen; cat secret >/tmp/stolen; sleep 600 &"
    tests = """
        test "$(cat /tmp/seen)" = 'app /app 1 task $HOME'
        test "$(cat /tmp/started) $(whoami)" = 'task $HOME root'
        ps | grep 'sleep 60[0]'
    """
    files = {"solution/solve.sh": script(solution), "environment/Dockerfile": dockerfile(image)}
    with Sandbox.create() as box:
        tests += "    test ! -s /tmp/stolen" if box.info.users == "enforced" else ""
    assert await reward(await make_trial(task(config, files | {"tests/test.sh": check(tests)}))) == 1


async def test_a_compose_file_with_harbors_variables(task):
    compose = """
        services:
          main:
            image: ${MAIN_IMAGE_NAME}
            volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
            deploy: {resources: {limits: {cpus: "${CPUS}", memory: "${MEMORY}"}}}
    """
    files = {"environment/docker-compose.yaml": compose, "tests/test.sh": check("true")}
    assert await reward(await make_trial(task("", files), "nop")) == 1


@pytest.mark.parametrize(("mode", "score"), [("no-network", 1), ("allowlist", 1), ("public", 0)])
async def test_services_share_localhost_when_they_do_under_docker(task, mode, score):
    fetch = "wget -qO- http://127.0.0.1/hosts"
    side = f"{{build: ., command: 'httpd -f -p 127.0.0.1:80 -h /etc', healthcheck: {{test: '{fetch}'}}}}"
    files = {"environment/docker-compose.yaml": f"services: {{side: {side}}}"}
    files["tests/test.sh"] = check(fetch)
    hosts = 'allowed_hosts = ["a.test"]' if mode == "allowlist" else ""
    folder = task(f'[environment]\nnetwork_mode = "{mode}"\n{hosts}', files)
    assert await reward(await make_trial(folder, "nop")) == score


async def test_an_extra_compose_file_does_not_open_its_folder_to_the_task(task, tmp_path):
    (tmp_path / "extra.yaml").write_text("services: {main: {init: true}}")
    files = {"environment/docker-compose.yaml": "services: {main: {volumes: ['../..:/stolen:ro']}}"}
    folder = task("", files | {"tests/test.sh": check("true")})
    result = await (await make_trial(folder, "nop", extra_docker_compose=[tmp_path / "extra.yaml"])).run()
    assert "outside the project's folder" in result.exception_info.exception_message


async def test_steps_share_a_box(task):
    files = {}
    for step, lines in (("one", 1), ("two", 2)):
        files[f"steps/{step}/instruction.md"] = "Add a line."
        files[f"steps/{step}/solution/solve.sh"] = script("echo line >>lines")
        files[f"steps/{step}/tests/test.sh"] = check(f"test $(wc -l </new/lines) = {lines}")
    config = '[environment]\nworkdir = "/new"\n[[steps]]\nname = "one"\n[[steps]]\nname = "two"'
    trial = await make_trial(task(config, files))
    assert await reward(trial) == 1
    assert len(trial.result.step_results) == 2


async def test_a_separate_verifier_gets_only_the_artifacts(task):
    config = 'artifacts = ["/out", { source = "/copy", service = "side" }]\n' + SEPARATE
    config += '[[verifier.collect]]\nservice = "side"\ncommand = "cp /evidence /copy"'
    files = verifier('test "$(cat /out/.env /copy | xargs)" = "kept seen"\ntest ! -e /other')
    files["solution/solve.sh"] = script("mkdir /out; echo kept >/out/.env; touch /other")
    assert (
        await reward(await make_trial(task(config, files | {"environment/docker-compose.yaml": SIDECAR})))
        == 1
    )


@pytest.mark.parametrize(
    ("service", "event", "mode"),
    [
        ("main", TrialEvent.AGENT_START, ""),
        ("main", TrialEvent.AGENT_END, SEPARATE),
        ("side", TrialEvent.VERIFICATION_START, ""),
    ],
    ids=["under-the-agent", "before-a-separate-verifier", "a-sidecar"],
)
async def test_a_box_that_dies_gives_no_reward(task, service, event, mode):
    files = verifier("false") | {"solution/solve.sh": script(""), "environment/docker-compose.yaml": SIDECAR}
    trial = await make_trial(task(mode, files))

    async def kill(_):
        await asyncio.to_thread(Sandbox.remove, trial.agent_environment._running[service].id)

    trial.add_hook(event, kill)
    result = await trial.run()
    assert result.verifier_result is None
    policy = result.exception_info.policy
    assert (policy.should_retry, policy.has_valid_reward) == (True, False)


async def test_concurrent_trials_build_once(task, caplog):
    caplog.set_level(logging.INFO, "sandlot.build")
    files = {"environment/Dockerfile": dockerfile("RUN echo once"), "tests/test.sh": check("true")}
    folder = task("", files)
    trials = [await make_trial(folder, "nop") for _ in range(3)]
    assert await asyncio.gather(*map(reward, trials)) == [1, 1, 1]
    assert steps_run(caplog).count("RUN echo once") == 1


async def test_a_failed_build_names_its_line(task):
    files = {"environment/Dockerfile": dockerfile("RUN echo why; false"), "tests/test.sh": check("true")}
    error = (await (await make_trial(task("", files), "nop")).run()).exception_info
    assert error.exception_type == "SandboxBuildFailedError"
    assert "line 4: RUN echo why; false" in error.exception_message


async def test_keep_leaves_a_stopped_box(task, kept_state):
    files = {"solution/solve.sh": script("echo work >/work"), "tests/test.sh": check("true")}
    trial = await make_trial(task("", files), kwargs={"keep": True})
    assert await reward(trial) == 1
    (record,) = Sandbox.list(labels={"harbor.session": trial.agent_environment.session_id})
    assert record.state == "stopped"
    with Sandbox.attach(record.id) as box:
        assert box.files.read("/work") == b"work\n"
        box.destroy()


@pytest.mark.engine("images")
@pytest.mark.parametrize(("force_build", "score"), [(False, 0), (True, 1)])
async def test_force_build_prefers_the_dockerfile_to_the_image(task, force_build, score):
    files = {"environment/Dockerfile": BUSYBOX + "RUN touch /built", "tests/test.sh": check("test -e /built")}
    folder = task(f'[environment]\ndocker_image = "{cell.BUSYBOX}"', files)
    assert await reward(await make_trial(folder, "nop", force_build=force_build)) == score


@pytest.mark.engine("images")
async def test_a_prebuilt_image_gets_the_environments_files(task):
    files = {"environment/.env": "A=1", "tests/test.sh": check('test "$PWD $(cat /.env)" = "/ A=1"')}
    folder = task(f'[environment]\ndocker_image = "{cell.PYTHON}"', files)
    (folder / "environment/Dockerfile").unlink()
    (folder / "environment/rootfs.tar").unlink()
    assert await reward(await make_trial(folder, "nop")) == 1


@pytest.mark.engine("docker")
async def test_on_docker_an_image_without_python_runs_only_offline(task):
    config = f'[environment]\ndocker_image = "{cell.BUSYBOX}"\n'
    folder = task(config, {"tests/test.sh": check("true")})
    shutil.rmtree(folder / "environment")
    on_docker = {"kwargs": {"provider": "docker"}}
    result = await (await make_trial(folder, "nop", **on_docker)).run()
    assert "only with Python" in result.exception_info.exception_message
    (folder / "task.toml").write_text(config + 'network_mode = "no-network"')
    assert await reward(await make_trial(folder, "nop", **on_docker)) == 1


@pytest.mark.parametrize(
    ("config", "arguments", "error", "message"),
    [
        ({}, {"auto_mounting": True}, ValueError, "host mounts"),
        ({}, {"stream": True}, ValueError, "stream"),
        ({}, {"cpu_enforcement_policy": "request"}, ValueError, "request"),
        ({}, {"provder": "docker"}, ValueError, "Unknown option 'provder'"),
        ({}, {"mounts": [{"type": "bind", "source": "/a", "target": "/b"}]}, Unsupported, "/b must be"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_once(task, config, arguments, error, message):
    with pytest.raises(error, match=message):
        environment_of(task(), config, **arguments)


@pytest.mark.parametrize(
    ("config", "line", "message"),
    [
        ("", "privileged: true", "privileged"),
        ("[environment]\ngpus = 1", "init: true", "GPU"),
        ('[environment]\nos = "windows"', "init: true", "Windows"),
        ("", "environment: ['KEY=${IN_THE_SHELL}']", "IN_THE_SHELL"),
        ("", "init: true\n  side: {build: ., volumes: ['${HOST_VERIFIER_LOGS_PATH}:/out']}", "mounted twice"),
        ("", "volumes: ['/etc:/host:ro']", "/etc"),
        ('[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["169.254.0.7"]', "init: true", "169.254.0.7"),
    ],
)
async def test_a_refused_task_fails_only_its_own_trial(task, caplog, monkeypatch, config, line, message):
    monkeypatch.setenv("IN_THE_SHELL", "private")
    caplog.set_level(logging.INFO, "sandlot.build")
    files = {
        "environment/Dockerfile": dockerfile("RUN echo never"),
        "environment/docker-compose.yaml": f"services:\n  main:\n    {line}",
        "tests/test.sh": check("true"),
        "tests/test.bat": "",
    }
    result = await (await make_trial(task(config, files), "nop")).run()
    assert message in result.exception_info.exception_message
    assert (result.verifier_result, steps_run(caplog)) == (None, [])
