"""The states that forks were made from. Their providers keep those files, for `diff(since="fork")`."""

from typing import Any

from . import box_records


def fork_points() -> list[dict[str, Any]]:
    return [record["fork_point"] for record in box_records.records() if "fork_point" in record]
