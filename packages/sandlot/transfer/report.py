"""What a transfer tells its caller."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..base.errors import InvalidArgument
from ..base.sizes import format_size
from .paths import quoted


@dataclass(frozen=True, kw_only=True)
class TransferReport:
    """What a push, pull, apply or undo did, or would do in a dry run. Paths are relative, and sorted."""

    copied: list[str] = field(default_factory=list)
    """The files and links that were written."""
    deleted: list[str] = field(default_factory=list)
    unchanged: int = 0
    """How many files and links were already the same on both sides."""
    size: int = 0
    """The bytes in `copied`."""
    kept: list[str] = field(default_factory=list)
    """Changed or deleted in the box alone, and left so by a push."""
    ignored: list[str] = field(default_factory=list)
    """Left out of a push or an apply by a rule. A folder ends in "/", and stands for what it holds."""
    secrets: list[str] = field(default_factory=list)
    """Left out of a push as likely secrets. `include` sends them."""
    flagged: list[str] = field(default_factory=list)
    """Not written, because tools run them unprompted and they were not named."""
    refused: dict[str, str] = field(default_factory=dict)
    """What can't be transferred, and why."""
    dry_run: bool = False
    local: str | None = None
    """The folder on the host that a pull, an apply or an undo wrote to."""
    undo_id: str | None = field(default=None, compare=False)
    """Names the copies that `undo` puts back. None if nothing on the host was changed."""

    def undo(self, *, overwrite: bool = False, dry_run: bool = False) -> "TransferReport":
        """Put back what this pull, apply or undo replaced or deleted, and remove what it added. This blocks.

        Raises `Conflict`, and writes nothing, if one of those files has changed since, unless `overwrite`.
        """
        from .undo import undo_transfer

        if self.local is None or self.dry_run:
            raise InvalidArgument("A push or a dry run changes nothing on the host, so it has no undo.")
        if self.undo_id is None:
            return TransferReport(local=self.local, dry_run=dry_run)
        result = undo_transfer(self.undo_id, overwrite=overwrite, dry_run=dry_run)
        return TransferReport(**result._asdict(), dry_run=dry_run)

    def __str__(self) -> str:
        verb = "Would copy" if self.dry_run else "Copied"
        lines = [f"{verb} {len(self.copied)} ({format_size(self.size)}); {self.unchanged} unchanged."]
        notes: dict[str, Collection[str]] = {
            "Would delete" if self.dry_run else "Deleted": self.deleted,
            "Kept as the box has them": self.kept,
            "Left in the box, since ignore rules match them": self.ignored if self.local else (),
            "Left out as likely secrets": self.secrets,
            "Not written unless named, since tools run them unprompted": self.flagged,
        }
        lines += [f"{title}: {quoted(paths)}" for title, paths in notes.items() if paths]
        by_reason: dict[str, list[str]] = {}
        for path, why in self.refused.items():
            by_reason.setdefault(why, []).append(path)
        return "\n".join(lines + [f"Refused: {quoted(paths)}: {why}" for why, paths in by_reason.items()])
