"""The labels that mark a box as sandlot's at an engine or a service, and reading them back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from ..base.errors import InvalidArgument
from ..model.spec import Spec

_PREFIX = "sandlot-"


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
        """Return the labels to put on a new box: the user's, and sandlot's own.

        Those are `sandlot-box`, `sandlot-id`, `sandlot-keep` ("true" or "false") and any `sandlot-name`.
        """
        if taken := [key for key in spec.labels if key.startswith(_PREFIX)]:
            raise InvalidArgument(f"labels: {taken[0]!r} starts with {_PREFIX!r}, which is reserved.")
        own = {"box": "true", "id": box_id, "keep": str(spec.keep).lower(), "name": spec.name}
        return {**spec.labels, **{_PREFIX + key: value for key, value in own.items() if value}}

    @classmethod
    def from_labels(
        cls, labels: Mapping[str, str], *, running: bool, created: float, expires: float | None = None
    ) -> Self | None:
        """Describe a box by the labels that `labels_for` gave it. None if it is not sandlot's."""
        if labels.get("sandlot-box") != "true" or "sandlot-id" not in labels:
            return None
        return cls(
            id=labels["sandlot-id"],
            name=labels.get("sandlot-name"),
            labels={key: value for key, value in labels.items() if not key.startswith(_PREFIX)},
            keep=labels.get("sandlot-keep") == "true",
            running=running,
            created=created,
            expires=expires,
        )
