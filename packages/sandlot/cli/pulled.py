"""`--pull`: copy files out of a new box, and keep track of those that did not arrive."""

import os
import posixpath
from collections.abc import Sequence

from ..api.sandbox import Sandbox
from ..base.errors import Conflict, SandlotError
from ..config.pulls import Pull
from ..transfer.paths import quoted
from ..transfer.report import TransferReport
from .console import echo_error, echo_stderr, undo_hint


class PulledWork:
    """The paths to pull from one box. Make it before the box's command runs."""

    def __init__(
        self, box: Sandbox, pulls: Sequence[Pull], *, overwrite: bool, cwd: str | None = None
    ) -> None:
        self._box, self._overwrite = box, overwrite
        self._start = posixpath.join(box.workdir, cwd or ".")
        self._places = {pull: os.path.realpath(pull.local) for pull in pulls}
        self.reports: list[TransferReport] = []
        self.arrived: list[str] = []
        """The absolute paths in the box that were copied in full."""
        self.left: list[str] = []
        """Those of which the box may still have the only copy."""

    def pull(self, *, succeeded: bool = True) -> bool:
        """Copy each path, even if an earlier one fails. Prints the errors, and returns False after any."""
        for pull, place in self._places.items():
            remote = posixpath.normpath(posixpath.join(self._start, pull.remote))
            try:
                if os.path.realpath(pull.local) != place:
                    # `--apply` may just have written a symlink of the box's choosing there.
                    raise Conflict(f"{quoted([pull.local])} has become a symlink to another place.")
                report = self._box.pull(remote, pull.local, overwrite=self._overwrite)
            except (SandlotError, OSError) as error:
                echo_error(error, about=f"--pull {pull.remote}")
                # If all went well the name may be mistyped, and the work be there under another.
                if succeeded or not isinstance(error, FileNotFoundError):
                    self.left.append(remote)
            else:
                echo_stderr(f"sandlot: Pulled {quoted([pull.remote])}. {report}{undo_hint(report)}")
                self.reports.append(report)
                (self.left if report.flagged or report.refused else self.arrived).append(remote)
        return len(self.reports) == len(self._places)
