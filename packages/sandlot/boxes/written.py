"""How a provider lets the host watch a box: where its writes land, and the programs that it starts."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

OnProgram = Callable[[Mapping[str, object] | None], None]
"""Gets each report as the box made it, unchecked. None means that no more will come."""


class Written(NamedTuple):
    """A folder on the host that takes the box's writes to one of its trees."""

    seen_at: str
    """The tree's path in the box."""
    folder: Path
    below: Sequence[Path] = ()
    """If `folder` is the top of an overlay: the layers under it, from the top down."""
    era: int = 0
    """Changes whenever `folder` has been replaced by an empty one."""


def overlays(top: Path, stored: Sequence[Path], base: Path, era: int) -> list[Written]:
    """For a box whose layers each have a `root` and a `usr`, over the host's own /usr."""
    under = [*stored, base]
    return [
        Written("/", top / "root", [layer / "root" for layer in under], era),
        Written("/usr", top / "usr", [*(layer / "usr" for layer in under), Path("/usr")], era),
    ]
