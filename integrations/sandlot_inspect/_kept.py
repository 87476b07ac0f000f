"""`--no-sandbox-cleanup`, and `inspect sandbox cleanup sandlot`."""

from collections.abc import Sequence

from sandlot import AsyncSandbox, NotFound, SandlotError, printable

TASK, SAMPLE, SERVICE = "inspect.task", "inspect.sample", "inspect.service"
_MAX_LABEL = 200


def make_labels(task: str, sample: object) -> dict[str, str]:
    """Return the labels that say which sample a box is for."""
    return {TASK: printable(task)[:_MAX_LABEL], SAMPLE: printable(str(sample))[:_MAX_LABEL]}


async def keep(boxes: Sequence[AsyncSandbox]) -> None:
    """Save each box as a stopped one that outlives this process, and print how to open it.

    Inspect says only at the end that boxes are to stay, and starting them as kept would slow every eval.
    """
    for box in boxes:
        name = ", ".join(f"{key.partition('.')[2]} {box.labels[key]}" for key in (TASK, SAMPLE, SERVICE))
        try:
            (kept,) = await box.fork(1, keep=True, labels=box.labels)
            await kept.stop()
        except SandlotError as error:
            print(f"Could not keep {name}: {printable(str(error))}")
        else:
            print(f"Kept {name}: sandlot shell {kept.id}")
    if boxes:
        print("To remove them: inspect sandbox cleanup sandlot")


async def remove(box_id: str | None) -> None:
    """Remove the box with that id, or all that `keep` saved. Those of a running eval stay, unless named."""
    ours = [record for record in await AsyncSandbox.list() if TASK in record.labels]
    chosen = [record for record in ours if (record.id == box_id if box_id else record.keep)]
    if box_id and not chosen:
        raise SystemExit(f"No eval has a box with the id {box_id!r}. `sandlot ls` lists your boxes.")
    for record in chosen:
        try:
            await AsyncSandbox.remove(record.id)
        except NotFound:
            continue
        print(f"Removed {record.id}")
