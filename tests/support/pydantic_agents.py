"""A Pydantic AI agent whose model follows a script, and whose tools use the run's workspace."""

from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel

from sandlot_pydantic_ai import SandlotWorkspace
from support.paths import ROOT

FIX = "    if len(ordered) % 2 == 0:\n        return (ordered[middle - 1] + ordered[middle]) / 2\n"


async def shell(ctx: RunContext, command: str) -> str:
    result = await ctx.workspace.run(command, shell=True)
    return result.stdout + result.stderr


async def insert(ctx: RunContext, path: str, before: str, text: str) -> str:
    await ctx.workspace.write_text(path, (await ctx.workspace.read_text(path)).replace(before, text + before))
    return "Done."


def _run_the_prompt(messages, _):
    match messages[-1].parts[-1]:
        case UserPromptPart(content=command) if command != "nothing":
            return ModelResponse([ToolCallPart("shell", {"command": command})])
        case part:
            return ModelResponse([TextPart(part.content or "(no output)")])


def obedient(*capabilities):
    """It runs its prompt as a command, and answers with the output."""
    return Agent(FunctionModel(_run_the_prompt), capabilities=capabilities, tools=[shell, insert])


def _fix_median(messages, _):
    said = [part.content for each in messages for part in each.parts if isinstance(part, ToolReturnPart)]
    if not said or said[-1] == "Done.":
        return ModelResponse([ToolCallPart("shell", {"command": "python3 -B -m unittest"})])
    if "FAILED" in said[-1]:
        edit = {"path": "stats.py", "before": "    return ordered[middle]", "text": FIX}
        return ModelResponse([ToolCallPart("insert", edit)])
    return ModelResponse([TextPart("\n".join(said))])


async def check_fixing_a_test(**create_args):
    workspaces = SandlotWorkspace(push=ROOT / "examples/broken_project", **create_args)
    agent = Agent(FunctionModel(_fix_median), capabilities=[workspaces], tools=[shell, insert])
    result = await agent.run("Fix the failing test.")
    assert "FAILED (failures=1)" in result.output and result.output.endswith("OK\n")
    changes = await (await result.workspace.backend.get_sandbox()).diff()
    assert b"+    if len(ordered) % 2 == 0:" in changes.patch
    later = await obedient(workspaces).run("grep -c '% 2' stats.py", message_history=result.all_messages())
    assert later.output == "1\n"
    await workspaces.destroy(result.workspace.ref)
    assert await workspaces.refs() == []
