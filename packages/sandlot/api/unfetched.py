"""The commits that a box still holds in a pushed folder, for `save_unapplied`."""

import contextlib
import os
import posixpath
import shlex
from collections.abc import Iterator
from pathlib import Path

from ..audit.activity import internal
from ..base.errors import SandboxGone, SandlotError, Unsupported
from ..base.loop import on_loop, run_sync
from ..transfer.baselines.baseline import Baseline
from ..transfer.fetch.report import FetchReport
from ..transfer.paths import quoted
from ..transfer.transfers import MAX_FILES, MAX_SIZE
from .sandbox import Sandbox

_MAX_REFS = 3
_MAX_BUNDLES = 20


def find_unfetched(box: Sandbox, remote: str, max_size: int) -> list["Unfetched"]:
    """Inspect the repository in the pushed folder `remote`, if there is one, and its submodules."""
    baseline = run_sync(on_loop(box.aio._keeper.transfers.state())).baselines[os.fsencode(remote)]
    heads = sorted(path for path in baseline.entries if (b"/" + path).endswith(b"/.git/HEAD"))
    found = [Unfetched(box, remote, baseline, path.removesuffix(b".git/HEAD"), max_size) for path in heads]
    for each in found:
        each.inspect()
    return found


class Unfetched:
    """What the host lacks of one repository. `prefix` is its place in `remote`: "", or ending in "/"."""

    def __init__(self, box: Sandbox, remote: str, baseline: Baseline, prefix: bytes, max_size: int) -> None:
        self.left: list[str] = []
        """One line for each reason."""
        self.fetched: set[str] = set()
        """The paths in the pushed folder whose changes a branch on the host has."""
        self.notes: list[str] = []
        """After `bundle`: a line about the commits that no command fetches, if there are any."""
        self._box = box
        self._baseline = baseline
        self._prefix = prefix
        self._max_size = max_size
        self._folder = posixpath.normpath(posixpath.join(remote, os.fsdecode(prefix)))
        self._refs: list[str] = []
        self._bundles: dict[str, str] = {}

    def inspect(self) -> None:
        where = "" if self._folder == "." else f", in {quoted([self._folder])}"
        try:
            with internal("look for commits"):
                if not self._box.files.exists(posixpath.join(self._folder, ".git")):
                    return
            report = self._dry_run(uncommitted=False)
        except SandboxGone:
            raise
        except Unsupported:
            # Without git, nothing was committed.
            return
        except (SandlotError, OSError) as error:
            self.left.append(f"Commits could not be checked{where}: {str(error)!r}")
            self._refs.append("HEAD")
            return
        if report.commits:
            more = f" and {len(report.commits) - 1} more" if len(report.commits) > 1 else ""
            self.left.append(f"Commits that were not fetched{where}: {report.commits[-1].subject!r}{more}")
            self._refs.append("HEAD")
        else:
            self.fetched = {os.fsdecode(self._prefix) + path for path in self._on_a_branch(report)}
        if report.other_refs:
            self.left.append(f"Branches that were not fetched{where}: {quoted(report.other_refs)}")
            self._refs += report.other_refs

    def commands(self, name: str) -> Iterator[tuple[str, list[str]]]:
        """The arguments with which `sandlot` fetches them from the snapshot `name`, each with its purpose."""
        for number, ref in enumerate(self._refs[:_MAX_REFS], 1):
            branch = name if number == 1 else f"{name}-{number}"
            words = ["fetch", name, "--branch", branch, f"--remote={self._folder}"]
            if ref == "HEAD":
                yield "Fetch the commits", words
            else:
                yield "Fetch a branch", [*words, f"--ref={ref}"]

    def bundle(self, copy: Path) -> None:
        """Write them to bundles in the folder `copy`, which will get the box's files, and no `.git`."""
        from ..transfer.git.in_box import MAX_IDS
        from ..transfer.git.pushed import PushedRepository

        self._bundles = {}
        options = {"branch": None, "uncommitted": False, "max_size": MAX_SIZE, "max_files": MAX_FILES}
        for ref in self._refs[:_MAX_BUNDLES]:
            # The box can't guess this name, and so can't put a file of its own there.
            file = copy / f"commits-{os.urandom(8).hex()}.bundle"
            with contextlib.suppress(SandlotError, OSError):
                fetch = self._box.aio._keeper.transfers.fetch
                if run_sync(fetch(self._folder, ref=ref, dry_run=True, bundle=file, **options)).commit:
                    self._bundles[ref] = file.name
        self.notes = []
        if rest := [ref for ref in self._refs if ref not in self._bundles]:
            pushed = [tip.decode() for tip in PushedRepository(self._baseline.entries, self._prefix).tips]
            name = f"{copy.name}-unchecked.bundle"
            command = ["git", "bundle", "create", name, "--all", "--ignore-missing", "--not"]
            where = f"Lost with the box, from {quoted([self._folder])}"
            with internal("save the commits"), contextlib.suppress(FileNotFoundError):
                if self._box.run([*command, *pushed[:MAX_IDS]], cwd=self._folder).exit_code == 0:
                    path = quoted([posixpath.normpath(f"{self._folder.lstrip('/')}/{name}")])
                    where = f"Not through a fetch's checks, and saved as the box wrote them in {path}"
            self.notes.append(f"{where}: the commits on {quoted(rest)}")

    def bundle_commands(self, copy: Path) -> Iterator[tuple[str, str]]:
        """The shell commands that fetch them from the bundles in a copy, each with its purpose."""
        local = os.fsdecode(os.path.join(self._baseline.local, self._prefix))
        for number, (ref, name) in enumerate(self._bundles.items(), 1):
            branch = copy.name if number == 1 else f"{copy.name}-{number}"
            words = ["git", "-C", local, "fetch", str(copy / name), f"HEAD:refs/heads/{branch}"]
            yield "Fetch the commits" if ref == "HEAD" else "Fetch a branch", shlex.join(words)

    def _on_a_branch(self, report: FetchReport) -> set[str]:
        if report.uncommitted:
            with contextlib.suppress(SandlotError):
                whole = self._dry_run(uncommitted=True)
                report = report if whole.commits else whole
        # That is how a report says that git could not list them.
        return set() if "." in report.uncommitted else set(report.changed) - set(report.uncommitted)

    def _dry_run(self, *, uncommitted: bool) -> FetchReport:
        return self._box.fetch(
            remote=self._folder, uncommitted=uncommitted, max_size=self._max_size, dry_run=True
        )
