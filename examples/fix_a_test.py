"""An agent fixes a failing test in a pushed repository. You review the diff, and apply it.

    python examples/fix_a_test.py [--yes]
    python examples/fix_a_test.py YOUR_PROJECT --live

It needs sandlot's deepagents extra. Without --live the model is scripted, and works on a copy of a sample.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from sandlot import InvalidArgument, Sandbox, SandlotError, printable
from sandlot_demo.walkthrough import LiveOption, ModelOption, choose_model, run_agent
from sandlot_demo.wirings import DEEPAGENTS
from sandlot_testing import Reply, ToolCall

SAMPLE = Path(__file__).resolve().with_name("broken_project")
TASK = "A test fails in the project in your working folder. Find out why, and fix the code, not the test."
FIX = {
    "file_path": "stats.py",
    "old_string": "return ordered[middle]",
    "new_string": "return (ordered[middle] + ordered[-middle - 1]) / 2",
}
TEST = DEEPAGENTS.run("python -m unittest")


def fix(project: Path, *, model: str | None, yes: bool) -> None:
    script = [
        Reply("I'll run the tests.", [TEST]),
        Reply("An even count has two middle values.", [ToolCall("edit_file", FIX)]),
        Reply("Now I'll run them again.", [TEST]),
        lambda request: "They still fail." if DEEPAGENTS.failed(request.tool_results[0]) else "They pass.",
    ]
    with Sandbox.create() as box:
        print(box.push(project, git=(project / ".git").is_dir()))
        run_agent(box, TASK, wiring=DEEPAGENTS, script=script, model=model)
        changes = box.diff()
    # The box has been deleted, but `changes` holds their content: apply() writes exactly this patch.
    print(f"\n{printable(changes.patch.decode(errors='replace'))}" if changes else "Nothing was changed.")
    if changes and (yes or typer.confirm(f"Apply this to {project}?")):
        print(changes.apply())


def main(
    project: Annotated[Path | None, typer.Argument(help="A folder. By default a copy of a sample.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Apply the changes without asking.")] = False,
    live: LiveOption = False,
    model: ModelOption = None,
) -> None:
    """Have an agent fix a failing test in a box, then review and apply its changes."""
    try:
        DEEPAGENTS.require()
        model = choose_model(live=live, model=model)
        with tempfile.TemporaryDirectory() as scratch:
            project = project or Path(shutil.copytree(SAMPLE, Path(scratch, "project")))
            if not model and not (project / "stats.py").is_file():
                raise InvalidArgument(
                    "The scripted model can only fix the sample. For your own, pass --live."
                )
            fix(project, model=model, yes=yes)
    except (SandlotError, OSError) as error:
        sys.exit(f"fix_a_test: {printable(str(error))}")


if __name__ == "__main__":
    typer.run(main)
