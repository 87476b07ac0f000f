"""The states that forks were made from. Their providers keep those files, for `diff(since="fork")`."""

from collections.abc import Iterator
from typing import Any

from . import box_records


def fork_points() -> Iterator[dict[str, Any]]:
    return (record["fork_point"] for record in box_records.unsorted() if "fork_point" in record)
