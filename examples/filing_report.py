"""Have an agent analyse a company's 10-K in a box, and bring back a Markdown report.

    python examples/filing_report.py FILING.pdf --out report.md [--wiring claude]

It needs sandlot's examples extra. The model is scripted unless you pass --live.
"""

import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from filing.document import read_filing

from sandlot import InvalidArgument, Sandbox, SandlotError, printable
from sandlot_demo.walkthrough import (
    WIRING_HELP,
    LiveOption,
    ModelOption,
    ProviderOption,
    choose_model,
    run_agent,
)
from sandlot_demo.wirings import DEEPAGENTS, Wiring, named
from sandlot_testing import Reply

PARTS = Path(__file__).resolve().with_name("filing")
SAMPLE = PARTS / "sample_10k.txt"
MADE_UP = "This report is on a made-up sample, not a real filing."
TASK = (
    "filing.txt, in your working folder, is the text of a 10-K. Write and run a script that takes revenue, "
    "net income and any gross profit and operating income for each year from its income statement, works out "
    "growth and margins, and saves a Markdown report as report.md in the same folder. If the figures are not "
    "there, save no report, and say why in one sentence."
)
STAND_IN_FAILED = "The scripted stand-in for a model failed, since it knows only the usual layouts."


def script_for(wiring: Wiring) -> list[Any]:
    """Return the scripted model's turns. Its final answer is the last line that analyse.py prints."""
    program = (PARTS / "analyse.py").read_text(encoding="utf-8")
    return [
        Reply("I'll write a script to read the statement.", [wiring.write("analyse.py", program)]),
        Reply("Now I'll run it.", [wiring.run("python analyse.py filing.txt report.md")]),
        lambda request: wiring.printed(request.tool_results[0]).rpartition("\n")[2],
    ]


def analyse(text: str, *, wiring: Wiring, provider: str | None, model: str | None) -> str:
    """Copy the filing into a new box, run the agent there, and return the report that it wrote."""
    with Sandbox.create(provider) as box, tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "filing.txt").write_text(text, encoding="utf-8")
        box.push(Path(scratch, "filing.txt"))
        last_words = run_agent(box, TASK, wiring=wiring, script=script_for(wiring), model=model)
        made = box.files.exists("report.md") and box.pull("report.md", scratch, max_size="10MB").copied
        report = Path(scratch, "report.md").read_text(encoding="utf-8", errors="replace") if made else ""
    if not report.strip():
        advice = "" if model else f" {STAND_IN_FAILED} --live uses a model."
        raise SandlotError(f"No report was made. {last_words}{advice}")
    # The report is untrusted and may be shown on a terminal, so escape its control characters.
    return printable(report)


def check_target(out: Path, source: Path) -> None:
    """Check that the report can be saved at `out`, before any money is spent on the model."""
    if out.is_dir():
        raise InvalidArgument(f"--out {out} is a folder. Name a file.")
    if not out.parent.is_dir():
        raise InvalidArgument(f"--out {out} is in a folder that does not exist.")
    if out.exists() and out.samefile(source):
        raise InvalidArgument(f"--out {out} is the filing itself. Name another file.")


def main(
    filing: Annotated[
        Path | None, typer.Argument(help="A 10-K, as PDF, HTML or text. By default a made-up sample.")
    ] = None,
    out: Annotated[Path, typer.Option(help="Where the report goes.")] = Path("report.md"),
    wiring: Annotated[str, typer.Option(metavar="NAME", help=WIRING_HELP)] = DEEPAGENTS.name,
    live: LiveOption = False,
    model: ModelOption = None,
    provider: ProviderOption = None,
) -> None:
    """Have an agent analyse a 10-K in a box, and bring back a Markdown report."""
    try:
        chosen = named(wiring)
        chosen.require()
        model = choose_model(live=live, model=model)
        check_target(out, filing or SAMPLE)
        print(f"Filing {printable(str(filing or 'a made-up sample, since no file was given'))}", flush=True)
        report = analyse(read_filing(filing or SAMPLE), wiring=chosen, provider=provider, model=model)
        out.write_text(report if filing else f"> {MADE_UP}\n\n{report}", encoding="utf-8")
    except (SandlotError, ImportError, OSError) as error:
        why = (
            f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        )
        sys.exit(f"filing_report: {printable(' '.join(str(why).split()))}")
    print(f"\nReport {printable(str(out))}")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command()(main)
    app()
