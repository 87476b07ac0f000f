"""The labels that mark a box as sandlot's own where others' are too, and what can be read back from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from ..base.errors import InvalidArgument
from ..model.spec import Spec

_OURS = "sandlot-"


@dataclass(frozen=True, kw_only=True)
class Listed:
    """A box, as its provider lists it. Times are seconds since the epoch."""

    id: str
    name: str | None
    labels: Mapping[str, str]
    keep: bool
    running: bool
    created: float
    expires: float | None

    @staticmethod
    def labels_for(box_id: str, spec: Spec) -> dict[str, str]:
        """`sandlot-id` finds one box, and `sandlot-keep`, which is "true" or "false", tells the kept ones."""
        if taken := [key for key in spec.labels if key.startswith(_OURS)]:
            raise InvalidArgument(f"labels: {taken[0]!r} starts with {_OURS!r}, which is for sandlot's own.")
        own = {"box": "true", "id": box_id, "keep": str(spec.keep).lower(), "name": spec.name}
        return {**spec.labels, **{_OURS + key: value for key, value in own.items() if value}}

    @classmethod
    def from_labels(
        cls, labels: Mapping[str, str], *, running: bool, created: float, expires: float | None = None
    ) -> Self | None:
        """None if the box is not sandlot's."""
        if labels.get("sandlot-box") != "true" or "sandlot-id" not in labels:
            return None
        return cls(
            id=labels["sandlot-id"],
            name=labels.get("sandlot-name"),
            labels={key: value for key, value in labels.items() if not key.startswith(_OURS)},
            keep=labels.get("sandlot-keep") == "true",
            running=running,
            created=created,
            expires=expires,
        )
