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
from .sandbox import Sandbox

_MAX_REFS = 3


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
        self._box = box
        self._baseline = baseline
        self._prefix = prefix
        self._max_size = max_size
        self._folder = posixpath.normpath(posixpath.join(remote, os.fsdecode(prefix)))
        self._refs: list[str] = []
        self._bundled = False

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

    def bundle(self, name: str) -> None:
        """Write them to a file in the repository's folder in the box, since a copy of that has no `.git`."""
        from ..transfer.git.in_box import MAX_IDS
        from ..transfer.git.pushed import PushedRepository

        if not self._refs or self._bundled:
            return
        pushed = [tip.decode() for tip in PushedRepository(self._baseline.entries, self._prefix).tips]
        command = ["git", "bundle", "create", f"{name}.bundle", "--all", "--ignore-missing", "--not"]
        with internal("save the commits"), contextlib.suppress(FileNotFoundError):
            self._bundled = self._box.run([*command, *pushed[:MAX_IDS]], cwd=self._folder).exit_code == 0

    def losses(self) -> list[str]:
        """A line that says so, if a copy was made without them."""
        lost = self._refs and not self._bundled
        return [f"Lost with the box: the commits in {quoted([self._folder])}"] if lost else []

    def bundle_commands(self, copy: Path) -> Iterator[tuple[str, str]]:
        """The shell command that fetches them from the bundle in a copy, with its purpose."""
        if self._bundled:
            local = os.fsdecode(os.path.join(self._baseline.local, self._prefix))
            git = ["git", "-C", local, "-c", "transfer.fsckObjects=true", "fetch", "--no-tags"]
            refs = [f"refs/heads/*:refs/heads/{copy.name}/*"]
            refs += [f"HEAD:refs/heads/{copy.name}-head"] if "HEAD" in self._refs else []
            refs += [f"refs/stash:refs/heads/{copy.name}-stash"] if "stash" in self._refs else []
            bundle = copy / self._folder.lstrip("/") / f"{copy.name}.bundle"
            yield "Fetch the commits", shlex.join([*git, str(bundle), *refs])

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
