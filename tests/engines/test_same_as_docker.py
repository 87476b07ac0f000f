"""The default box against a stock Debian container, which Docker's own command line starts."""

import subprocess

import pytest

from support.everyday import DIFFERENT, SAME, Case, guarded, outcome, run_in_a_box

pytestmark = pytest.mark.engine("debian")
# A cell's engine has no bridge, and without one Docker leaves the container's name out of /etc/hosts.
DOCKER_RUN = "docker run --rm -w /workspace --network none -h sandlot --add-host sandlot:127.0.0.1"


def run_in_a_container(case, *flags):
    script = guarded(f"(\n{case.before or ':'}\n) >/dev/null\n{case.script}")
    command = [*DOCKER_RUN.split(), *flags, "debian", "bash", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)
    return outcome(done.returncode, done.stdout), done.stderr


@pytest.mark.parametrize("name", SAME)
def test_the_outcome_is_the_same(name):
    case = SAME[name]
    in_docker, errors = run_in_a_container(case)
    assert in_docker == case.prints, errors
    in_box, _, result = run_in_a_box(case)
    assert in_box == in_docker, result.stderr


@pytest.mark.parametrize("script", DIFFERENT)
def test_a_known_difference_is_still_one(script):
    # Or bash would become the last command, and leave the process list.
    case = Case(f"{script}\ntrue", "")
    in_docker, errors = run_in_a_container(case, "--cpus=1", "--memory=256m")
    in_box, _, result = run_in_a_box(case, cpus=1, memory="256MiB")
    assert (in_docker, in_box) == DIFFERENT[script], (errors, result.stderr)
