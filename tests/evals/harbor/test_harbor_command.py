"""Whole tasks, through the real `harbor run`."""

import inspect

import pytest

import sandlot_harbor
from engines import cell
from support import manual
from support.harbor_tasks import BUSYBOX, check, dockerfile, harbor_run, results_in, script, write_task

pytestmark = [pytest.mark.slow, pytest.mark.needs("skopeo", "umoci", "busybox")]
LIMITS = "[environment]\ncpus = 1\nmemory_mb = 512\nstorage_mb = 10240\n"
COMPOSE = """
services:
  main:
    depends_on: {{web: {{condition: service_healthy}}}}
  web:
    build: .
    command: {serve}
    healthcheck: {{test: '{fetch} http://127.0.0.1:8080/answer', interval: 100ms, retries: 300}}
"""


def write_tasks(folder, base, serve, fetch, mode):
    image = dockerfile("ENV WORD=hello\nWORKDIR /app\nRUN mkdir /www && echo 42 >/www/answer", base)
    plain = {
        "environment/Dockerfile": image,
        "solution/solve.sh": script('echo "$WORD" >greeting'),
        "tests/test.sh": check('test "$(cat /app/greeting)" = hello'),
    }
    served = {
        "environment/Dockerfile": image,
        "environment/docker-compose.yaml": COMPOSE.format(serve=serve, fetch=fetch),
        "solution/solve.sh": script(f"{fetch} http://web:8080/answer >answer"),
        "tests/test.sh": check('test "$(cat /app/answer)" = 42'),
    }
    write_task(folder / "plain", LIMITS, plain)
    write_task(folder / "served", LIMITS + f'network_mode = "{mode}"', served)
    return folder


def outcomes(results):
    return [
        (each["task_name"], each["exception_info"] or each["verifier_result"]["rewards"]) for each in results
    ]


@pytest.mark.parametrize(("agent", "score"), [("oracle", 1), ("nop", 0)])
def test_a_user_gets_the_scores(tmp_path, agent, score):
    tasks = write_tasks(tmp_path / "tasks", BUSYBOX, "httpd -f -p 8080 -h /www", "wget -qO-", "no-network")
    results = harbor_run(tasks, agent, tmp_path / "jobs")
    assert outcomes(results) == [("plain", {"reward": score}), ("served", {"reward": score})]


@pytest.mark.engine("docker")
@pytest.mark.parametrize(("agent", "score"), [("oracle", 1), ("nop", 0)])
def test_the_scores_on_docker(tmp_path, agent, score):
    base, serve = f"FROM {cell.PYTHON}\n", "python -m http.server -d /www 8080"
    tasks = write_tasks(tmp_path / "tasks", base, serve, "curl -fsS", "public")
    results = harbor_run(tasks, agent, tmp_path / "jobs", "--ek", "provider=docker")
    assert outcomes(results) == [("plain", {"reward": score}), ("served", {"reward": score})]
    logs = [path.read_text() for path in tmp_path.glob("jobs/*/*/trial.log")]
    assert [", on docker." in log for log in logs] == [True, True]


@pytest.mark.engine("images")
def test_the_manual(tmp_path):
    with manual.reading_elsewhere("harbor.md", tmp_path) as reader:
        reader.swap("python:3.12-slim", cell.PYTHON, because="No public registry can be reached.")
        reader.follow()
        assert outcomes(results_in("jobs")) == [("hello", {"reward": 1})] * 3


def test_the_public_names():
    assert sandlot_harbor.__all__ == ["SandlotEnvironment", "SandlotOptions"]
    assert not inspect.isabstract(sandlot_harbor.SandlotEnvironment)
    assert sandlot_harbor.SandlotEnvironment.type() == "sandlot"
    options = sandlot_harbor.SandlotOptions.__annotations__.keys()
    assert options == {
        "provider",
        "min_isolation",
        "public_network",
        "deny",
        "pids",
        "keep",
        "audit",
        "options",
    }
    assert all(f"`{name}`" in manual.PAGES["harbor.md"].read_text() for name in options)
