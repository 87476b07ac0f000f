"""Tasks that have a Dockerfile or an image, and the manual's page."""

from pathlib import Path

import anyio
import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.util import sandbox

from engines.cell import PYTHON
from sandlot import Sandbox
from sandlot_inspect import SandlotConfig, SandlotEnvironment
from support import manual
from support.inspect_tasks import answers, evaluate, shell

pytestmark = pytest.mark.engine("images")


@pytest.mark.parametrize("provider", ["bubblewrap", "docker"])
def test_a_dockerfile_is_built_once_and_means_what_it_does_to_docker(provider, monkeypatch):
    monkeypatch.setenv("SANDLOT_PROVIDER", provider)
    # The eval writes its log into the folder that is copied.
    Path("Dockerfile").write_text(
        f"""FROM {PYTHON}
RUN useradd -m agent
COPY . /context
RUN cat /proc/sys/kernel/random/uuid > /build-id
ENV COLOUR=red
USER agent
WORKDIR /home/agent
"""
    )

    async def work(state):
        await anyio.Path(f"changed-{state.sample_id}").touch()
        info = sandbox().as_type(SandlotEnvironment).box.info
        assert (info.provider, info.network) == (provider, "none")
        assert (await sandbox().exec(["whoami"], user="root")).stdout == "root\n"
        return await shell("echo $(whoami) $PWD $COLOUR $(stat -c %U given) $(cat /build-id)")(state)

    samples = [Sample("Go.", files={"given": "text"}) for _ in range(3)]
    (answer,) = set(answers(evaluate(work, samples=samples, max_samples=1)))
    assert answer.startswith("agent /home/agent red agent ")
    assert Sandbox.list() == []


def test_an_image_and_a_samples_own_dockerfile():
    Path("own.Dockerfile").write_text(f"FROM {PYTHON}\nARG NAME=own\nWORKDIR /$NAME\n")
    built = SandlotConfig(image="own.Dockerfile", build_args={"NAME": "a$b"})
    samples = [
        Sample("Go."),
        Sample("Go.", sandbox=("docker", "own.Dockerfile")),
        Sample("Go.", sandbox=inspect_ai.util.SandboxEnvironmentSpec("sandlot", built)),
    ]
    assert answers(evaluate(shell("pwd"), SandlotConfig(image=PYTHON), samples=samples)) == [
        "/",
        "/own",
        "/a$b",
    ]


def test_a_build_that_fails_stops_the_task():
    Path("Dockerfile").write_text(f"FROM {PYTHON}\nRUN echo it broke; exit 1\n")
    log = evaluate(shell("true"))
    assert (log.status, log.samples or []) == ("error", [])
    assert "it broke" in log.error.message


@pytest.mark.parametrize("provider", ["bubblewrap", "docker"])
def test_an_image_with_a_setuid_puzzle_is_refused(provider, monkeypatch):
    monkeypatch.setenv("SANDLOT_PROVIDER", provider)
    Path("Dockerfile").write_text(f"FROM {PYTHON}\nRUN chmod u+s /usr/bin/find\nUSER nobody\n")
    assert "in a box: /usr/bin/find. " in evaluate(shell("true")).error.message


def test_the_manual(tmp_path, kept_state):
    with manual.reading_elsewhere("inspect.md", tmp_path) as reader:
        dockerfile = reader.take("dockerfile").replace("python:3.12-slim", PYTHON)
        Path("my-project/Dockerfile").write_text(dockerfile)
        source = next(block.text for block in reader.unread if block.language == "python")
        Path("my-project/find.py").write_text(source)
        # `inspect eval` has no flag that scripts the mock, so a plug-in supplies the model.
        (plugin := tmp_path / "plugins/scripted-1.dist-info").mkdir(parents=True)
        (plugin / "METADATA").write_text("Name: scripted\nVersion: 1\n")
        (plugin / "entry_points.txt").write_text("[inspect_ai]\nscripted = support.inspect_tasks\n")
        reader.patch.setenv("PYTHONPATH", f"{manual.ROOT / 'tests'}:{plugin.parent}")
        reader.swap("anthropic/claude-sonnet-4-5", "scripted/model", because="No model is called.")
        reader.follow()
        logs = [read_eval_log(path) for path in Path("logs").iterdir()]
    assert [(log.eval.sandbox.type, answers(log)) for log in logs] == [("sandlot", ["42\n"])] * 2
