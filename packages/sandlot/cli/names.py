"""Finds the box that a user means by a name, an id, or the start of an id.

Only the command line takes prefixes. A program has the whole id, and must not reach another box by chance.
"""

from collections.abc import Iterable, Sequence

from ..api.listing import SandboxRecord
from ..api.sandbox import Sandbox
from ..api.snapshot import Snapshot
from ..base.errors import InvalidArgument, NotFound

# Shorter words, such as "a" and "db", are more likely to be the names of boxes that have ended.
_MIN_LENGTH = 3
_MIN_DIGITS_TO_DESTROY = 4
_MAX_LISTED = 10


def find_box(given: str, boxes: Sequence[SandboxRecord] | None = None, *, destructive: bool = False) -> str:
    """Return the id of the one of `boxes` that `given` means. By default, all of the user's are searched.

    If it means none, it is returned as it is, for `Sandbox.attach` to ask a provider or to raise `NotFound`.
    """
    known = [(each.id, each.name) for each in (Sandbox.list() if boxes is None else boxes)]
    given = given.strip()
    is_exact = any(given in each for each in known)
    # Some commands take a snapshot in place of a box, and an exact name wins over a prefix.
    if not is_exact and any(each.name == given for each in Snapshot.list()):
        return given
    return match(given, known, destructive=destructive) or given


def match(given: str, known: Iterable[tuple[str, str | None]], *, destructive: bool = False) -> str | None:
    """Return the id that `given` means, among `(id, name)` pairs. Of several with one name, the first wins.

    A prefix may leave out the provider's name. It must be longer for a `destructive` command.

    Raises:
        InvalidArgument: It is the start of several ids.
        NotFound: It is the start of one, but too short to be trusted.
    """
    candidates = {}
    for box_id, name in known:
        if given in (box_id, name):
            return box_id
        provider, _, digits = box_id.rpartition("-")
        typed = given.removeprefix(f"{provider}-")
        if typed and digits.startswith(typed):
            candidates[box_id] = name
    if len(candidates) > 1:
        listed = [f"{box_id} ({name})" if name else box_id for box_id, name in candidates.items()]
        more = f" and {len(listed) - _MAX_LISTED} more" if len(listed) > _MAX_LISTED else ""
        raise InvalidArgument(
            f"{given!r} is the start of several ids: {', '.join(listed[:_MAX_LISTED])}{more}. Type more."
        )
    for box_id in candidates:
        too_few = destructive and len(given.rpartition("-")[2]) < _MIN_DIGITS_TO_DESTROY
        if too_few or len(given) < _MIN_LENGTH:
            enough = short_id(box_id)[: _MIN_DIGITS_TO_DESTROY if destructive else _MIN_LENGTH]
            raise NotFound(f"There is no box named {given!r}. If you mean {box_id}, type at least {enough}.")
        return box_id
    return None


def short_id(box_id: str) -> str:
    """The first digits of an id, which commands accept in its place."""
    return box_id.rpartition("-")[2][:6]
