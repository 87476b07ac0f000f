"""What a transfer tells its caller."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..base.errors import InvalidArgument
from ..base.sizes import format_size
from .paths import quoted


@dataclass(frozen=True, kw_only=True)
class TransferReport:
    """What a push, pull, apply or undo did, or would do in a dry run.

    Paths are sorted, and relative to the folder that was transferred. Print it for a summary.
    """

    copied: list[str] = field(default_factory=list)
    """The files and symlinks that were written."""
    deleted: list[str] = field(default_factory=list)
    """The files and symlinks that were deleted."""
    unchanged: int = 0
    """How many files and symlinks were already the same on both sides."""
    size: int = 0
    """The bytes in `copied`."""
    kept: list[str] = field(default_factory=list)
    """Paths that only the box had changed or deleted, which a push left as they were."""
    ignored: list[str] = field(default_factory=list)
    """Paths that ignore rules left out of a push or an apply. A folder ends in "/"."""
    secrets: list[str] = field(default_factory=list)
    """Paths that a push left out as likely secrets. Name them in `include` to send them."""
    flagged: list[str] = field(default_factory=list)
    """Paths that were not written, because tools run them automatically. Name them to write them."""
    refused: dict[str, str] = field(default_factory=dict)
    """What can't be transferred, and why."""
    dry_run: bool = False
    """True if nothing was written, and this only says what would be."""
    local: str | None = None
    """The folder on the host that a pull, an apply or an undo wrote to."""
    box: str | None = None
    """The id of the box that `apply(to=...)` wrote to."""
    branches: list[str] = field(default_factory=list)
    """The git branches in that box which now have the commits: its current one, or new ones."""
    undo_id: str | None = field(default=None, compare=False)
    """The id of the backup that `undo` restores. None if nothing on the host was changed."""

    def undo(self, *, overwrite: bool = False, dry_run: bool = False) -> "TransferReport":
        """Restore what this pull, apply or undo replaced or deleted, and remove what it added.

        This blocks, even in async code. It needs no box. Backups are kept for 14 days, and up to 2 GiB.

        Args:
            overwrite: Undo it even if the files have been edited since.
            dry_run: Only report what would be done.

        Returns:
            A report of the undo. Call its `undo` to redo the transfer.

        Raises:
            Conflict: A file has changed since, or the transfer has expired or is already undone.
                Nothing was written.
            InvalidArgument: This is the report of a push or a dry run.
        """
        from .undo import undo_transfer

        if self.box:
            raise InvalidArgument(
                "An apply to a box has no undo. Take a snapshot first, and roll back to it."
            )
        if self.local is None or self.dry_run:
            raise InvalidArgument("A push or a dry run changes nothing on the host, so it has no undo.")
        if self.undo_id is None:
            return TransferReport(local=self.local, dry_run=dry_run)
        result = undo_transfer(self.undo_id, overwrite=overwrite, dry_run=dry_run)
        return TransferReport(**result._asdict(), dry_run=dry_run)

    def __str__(self) -> str:
        verb = "Would copy" if self.dry_run else "Copied"
        files = "1 file" if len(self.copied) == 1 else f"{len(self.copied)} files"
        lines = [f"{verb} {files} ({format_size(self.size)}); {self.unchanged} unchanged."]
        notes: dict[str, Collection[str]] = {
            "Would delete" if self.dry_run else "Deleted": self.deleted,
            "The commits are on": self.branches,
            "Kept as the box has them": self.kept,
            "Left in the box, since ignore rules match them": self.ignored if self.local or self.box else (),
            "Left out as likely secrets": self.secrets,
            "Not written unless named, since tools run them automatically": self.flagged,
        }
        lines += [f"{title}: {quoted(paths)}" for title, paths in notes.items() if paths]
        by_reason: dict[str, list[str]] = {}
        for path, why in self.refused.items():
            by_reason.setdefault(why, []).append(path)
        return "\n".join(lines + [f"Refused: {quoted(paths)}: {why}" for why, paths in by_reason.items()])
