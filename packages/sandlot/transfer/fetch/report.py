"""What a fetch tells its caller."""

from dataclasses import dataclass, field

from ...base.printable import printable
from ..commit import Commit
from ..paths import quoted

_MAX_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class FetchReport:
    """What `Sandbox.fetch` did, or would do in a dry run. Print it for a summary that is safe on a terminal.

    Paths are sorted, and relative to the top of the repository.
    """

    local: str
    """The repository on the host."""
    branch: str | None = None
    """The branch on the host. None if a dry run named none."""
    commit: str | None = None
    """The id of the branch's last commit. None if a dry run found no commit that was not pushed."""
    commits: list[Commit] = field(default_factory=list)
    """The commits that no branch, tag or `HEAD` on the host had before, oldest first."""
    changed: list[str] = field(default_factory=list)
    """The paths that the box's commits change, including commits that were fetched before."""
    flagged: list[str] = field(default_factory=list)
    """Those of `changed` that tools run automatically, such as `.envrc`. Read them before a checkout."""
    uncommitted: list[str] = field(default_factory=list)
    """Paths with changes that the box has not committed, and that neither the branch nor the push has."""
    other_refs: list[str] = field(default_factory=list)
    """The box's other branches, `stash` or `HEAD`, if they have commits that stay behind. Each is a `ref`."""
    warnings: list[str] = field(default_factory=list)
    """What else to know before you use the branch, one sentence each."""
    dry_run: bool = False
    """True if nothing was written, and this only says what would be."""

    def __str__(self) -> str:
        lines = [self._headline()]
        if len(self.commits) > _MAX_SHOWN:
            lines.append(f"  ({len(self.commits) - _MAX_SHOWN} earlier)")
        lines += [f"  {commit.id[:10]} {commit.subject}" for commit in self.commits[-_MAX_SHOWN:]]
        notes = {
            "Read these before you check it out, since tools run them automatically": self.flagged,
            "Left in the box, since they are not committed": self.uncommitted,
            "Left in the box, with commits of their own": self.other_refs,
        }
        lines += [f"{title}: {quoted(names)}" for title, names in notes.items() if names]
        return printable("\n".join(lines + self.warnings))

    def _headline(self) -> str:
        if not self.commits and (self.commit is None or self.branch is None):
            return "The box has no new commits."
        if not self.commits:
            verb = "would be" if self.dry_run else "is"
            return f"No new commits. The branch {self.branch!r} {verb} at {self.commit:.10}."
        count = "1 commit" if len(self.commits) == 1 else f"{len(self.commits)} commits"
        target = f" to the branch {self.branch!r}" if self.branch else ""
        return f"{'Would fetch' if self.dry_run else 'Fetched'} {count}{target}:"
