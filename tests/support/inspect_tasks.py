"""Small evals on Inspect's mock model, for tests/evals/inspect."""

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model, modelapi
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import SandboxEnvironmentSpec, sandbox


def model(*calls):
    """It makes those tool calls in turn, and then answers with the last one's result."""

    def reply(messages, *_):
        turn = sum(message.role == "assistant" for message in messages)
        if turn < len(calls):
            output = ModelOutput.for_tool_call("mockllm", *calls[turn])
        else:
            output = ModelOutput.from_content("mockllm", messages[-1].text)
        # Or the mock would download a tokenizer.
        output.usage = ModelUsage()
        return output

    return get_model("mockllm/model", custom_outputs=reply)


@modelapi("scripted")
def scripted():
    """The model `scripted/model`, which reads answer.txt."""
    return lambda **_: model(("bash", {"command": "cat answer.txt"})).api


@solver
def doing(work):
    """The answer is what `await work(state)` returns."""

    async def solve(state, generate):
        state.output = ModelOutput.from_content("mockllm", str(await work(state)))
        return state

    return solve


def shell(script):
    async def work(state):
        result = await sandbox().exec(["sh", "-c", script])
        return (result.stdout + result.stderr).strip()

    return work


def evaluate(work, config=None, *, samples=None, **options):
    task = inspect_ai.Task(
        dataset=samples or [Sample("Go.", target="yes")],
        solver=doing(work),
        scorer=includes(),
        sandbox=SandboxEnvironmentSpec("sandlot", config),
    )
    (log,) = inspect_ai.eval(task, model=model(), **options)
    return log


def answers(log):
    assert log.status == "success", log.error.traceback
    assert [sample.error for sample in log.samples if sample.error] == []
    return [sample.output.completion for sample in log.samples]
