"""The time for a DataFrame of 100 MB to cross into a box and out of it, against Parquet on the host.

python benchmarks/variables.py

The host has pyarrow. The box has this environment's pandas without it, as `packages=["pandas"]` leaves a box.
"""

import functools
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import Row, clear_environment, ratio, report, timed

from sandlot import Sandbox

SIZE = 100_000_000
Columns = Callable[[np.random.Generator, int], dict[str, Any]]


def words(random: np.random.Generator, rows: int, count: int) -> Any:
    """Text of `count` words from a vocabulary of 20,000, of which a few are common, as in any language."""
    letters = list("abcdefghijklmnopqrstuvwxyzé")
    vocabulary = np.array(["".join(random.choice(letters, size)) for size in random.integers(3, 10, 20_000)])
    picked = vocabulary.astype(object)[random.zipf(1.2, (rows, count)) % len(vocabulary)]
    return pd.Series(map(" ".join, picked)).mask(random.random(rows) < 0.02)


def mixed(random: np.random.Generator, rows: int) -> dict[str, Any]:
    seconds = pd.to_timedelta(np.sort(random.integers(0, 10**8, rows)), "s")
    return {
        "order": np.arange(rows),
        "placed": pd.Timestamp("2020", tz="Europe/Paris") + seconds,
        "customer": [f"C{number:07}" for number in random.integers(0, 200_000, rows)],
        "product": words(random, rows, 3),
        "region": pd.Categorical(random.choice(["north", "south", "east", "west"], rows)),
        "quantity": pd.Series(random.integers(1, 20, rows), dtype="Int64").mask(random.random(rows) < 0.02),
        "price": random.lognormal(3, 1, rows).round(2),
        "weight": random.random(rows),
        "returned": random.random(rows) < 0.1,
    }


def floats(random: np.random.Generator, rows: int) -> dict[str, Any]:
    return {f"x{number}": random.normal(size=rows) for number in range(20)}


def strings(random: np.random.Generator, rows: int) -> dict[str, Any]:
    return {"id": np.arange(rows)} | {f"text{count}": words(random, rows, count) for count in (1, 2, 3, 8)}


def frame_of(columns: Columns) -> Any:
    """A frame that takes `SIZE` bytes of the host's memory."""
    random = np.random.default_rng(0)
    per_row = pd.DataFrame(columns(random, 20_000)).memory_usage(deep=True).sum() / 20_000
    return pd.DataFrame(columns(random, round(SIZE / per_row)))


def crossings(box: Sandbox, folder: Path, name: str, columns: Columns) -> Iterator[Row]:
    frame = frame_of(columns)

    def parquet() -> None:
        frame.to_parquet(folder / "frame.parquet")
        pd.read_parquet(folder / "frame.parquet")

    def cross(**variables: Any) -> Any:
        cell = box.python("", **variables)
        assert cell.ok, cell.error
        return cell.outputs

    pd.testing.assert_frame_equal(cross(inputs={"frame": frame}, outputs=["frame"])["frame"], frame)
    label = f"{name}, {frame.memory_usage(deep=True).sum() / 1e6:.0f} MB in {len(frame):,} rows"
    for way, variables in (("in", {"inputs": {"frame": frame}}), ("out", {"outputs": ["frame"]})):
        ours = timed(functools.partial(cross, **variables))
        yield ratio(f"{label}: {way}, to Parquet", ours, timed(parquet), most=3, rounds=5)


if __name__ == "__main__":
    clear_environment()
    site = Path(sysconfig.get_path("purelib"))
    mounts = {f"/packages/{name}": site / name for name in ("numpy", "numpy.libs", "pandas", "dateutil")}
    kinds = {"mixed columns": mixed, "all floats": floats, "mostly strings": strings}
    with (
        Sandbox.create(mounts=mounts, env={"PYTHONPATH": "/packages"}) as box,
        tempfile.TemporaryDirectory() as tmp,
    ):
        report(row for kind in kinds.items() for row in crossings(box, Path(tmp), *kind))
