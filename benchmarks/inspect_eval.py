"""One Inspect eval on sandlot, and the same on Inspect's own Docker sandbox.

scripts/bench inspect_eval

Both sides run one task, from one Dockerfile, with Inspect's default settings. Each has built it beforehand.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import inspect_ai
from harness import Row, clear_environment, report
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import TaskState, generate, use_tools
from inspect_ai.tool import bash, python
from inspect_ai.util import sandbox

# What Inspect writes for a Dockerfile, and a name for the image. Without one, its Docker sandbox builds and
# removes an image for each sample. With `init`, a container stops at once.
COMPOSE = """
services:
  default:
    build: .
    image: benchmark-task
    command: tail -f /dev/null
    init: true
    network_mode: none
    stop_grace_period: 1s
"""
CALLS = [
    ("bash", {"command": "ls && cat numbers.txt"}),
    ("python", {"code": "print(sum(map(int, open('numbers.txt'))), file=open('sum.txt', 'w'))"}),
    ("bash", {"command": "cat sum.txt"}),
]


def reply(messages: list[ChatMessage], *_: object) -> ModelOutput:
    turn = sum(message.role == "assistant" for message in messages)
    if turn < len(CALLS):
        output = ModelOutput.for_tool_call("mockllm", *CALLS[turn])
    else:
        output = ModelOutput.from_content("mockllm", "Done.")
    # Or the mock would download a tokenizer.
    output.usage = ModelUsage()
    return output


@scorer(metrics=[accuracy()])
def wrote_the_sum() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        return Score(value=(await sandbox().read_file("sum.txt")).strip() == target.text)

    return score


def seconds(kind: str, folder: Path, samples: int) -> float:
    task = inspect_ai.Task(
        dataset=[
            Sample("Add them up.", target=str(2 * n + 1), files={"numbers.txt": f"{n}\n{n + 1}\n"})
            for n in range(samples)
        ],
        solver=[use_tools(bash(timeout=60), python(timeout=60)), generate()],
        scorer=wrote_the_sum(),
        sandbox=(kind, str(folder / "task/compose.yaml")),
    )
    model = get_model("mockllm/model", custom_outputs=reply)
    start = time.perf_counter()
    (log,) = inspect_ai.eval(task, model=model, log_dir=str(folder / "logs"), display="none")
    elapsed = time.perf_counter() - start
    assert log.status == "success", log.error and log.error.message
    assert log.results
    assert log.results.completed_samples == samples
    assert log.results.scores[0].metrics["accuracy"].value == 1
    return elapsed


def rows(folder: Path, samples: int) -> Iterator[Row]:
    (folder / "task").mkdir()
    base = f"{os.environ['SANDLOT_TEST_REGISTRY']}/python:latest"
    (folder / "task/Dockerfile").write_text(f"FROM {base}\nWORKDIR /task\nCOPY Dockerfile /etc/\n")
    (folder / "task/compose.yaml").write_text(COMPOSE)
    for kind in ("sandlot", "docker"):
        seconds(kind, folder, 1)
    ours, theirs = (seconds(kind, folder, samples) for kind in ("sandlot", "docker"))
    name = f"An eval of {samples} samples, against Inspect's Docker sandbox"
    yield Row(name, f"{ours:.1f} s against {theirs:.1f} s", ours / theirs, 1 / 5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=50)
    clear_environment()
    os.environ["SANDLOT_PROVIDER"] = "bubblewrap"
    with tempfile.TemporaryDirectory() as scratch:
        report(rows(Path(scratch), parser.parse_args().samples))
