"""The pushed repository, as a fetch sees it. This is the only place where sandlot writes to one."""

import glob
import os
import subprocess
from typing import IO

from ...base.errors import Conflict, InvalidArgument, SandlotError
from ..box.channel import TransferChannel
from ..git import box_config, checkout
from ..git.refs import find_commits
from ..git.repository import Git, Repository, complaint, find_repository, read_file
from ..host.spelling import folded
from ..paths import quoted

_HEADS = b"refs/heads/"
# Where git notes the branch that it will return to.
_BRANCH_IN_USE = (b"rebase-merge/head-name", b"rebase-apply/head-name", b"BISECT_START")


class HostRepository:
    """The repository whose working tree is `top`, for a fetch from `box`."""

    def __init__(self, top: bytes, box: TransferChannel) -> None:
        repository = find_repository(top)
        if repository is None or repository.top != top:
            raise Conflict(f"The pushed repository {quoted([top])} has been moved or deleted. Put it back.")
        self._repository: Repository = repository
        # In a branch's reflog, this is the proof that a fetch from this box put it where it is.
        self._mark = f"sandlot fetch {box.box_id}".encode()
        self.git = Git(repository, box.check)
        self.config = self.git.config()
        self.id_length = 64 if box_config.algorithm(self.config) == b"sha256" else 40
        listing = self.git.run(
            "for-each-ref", "--format=%(refname) %(objectname)", _HEADS, "refs/tags", "refs/remotes"
        )
        self.refs = dict(line.split(b" ") for line in listing.splitlines())
        self.head = find_commits(self.git, [b"HEAD"]).get(b"HEAD", b"")

    def check_branch(self, branch: bytes) -> bytes:
        """Refuse a name that a fetch can't use. Returns the branch's commit, if this box's fetch made it."""
        ref, name = _HEADS + branch, quoted([branch])
        if branch.startswith(b"-") or branch in (b"HEAD", b"@") or self._fails("check-ref-format", ref):
            raise InvalidArgument(f"branch={name} is no valid name. Choose one such as 'agent/fix'.")
        if branch.startswith(b"refs/"):
            raise InvalidArgument(f"branch={name} is the name of a ref. Leave out its start, as in 'fix'.")
        spell = folded if self.config.is_true(b"core.ignorecase") else bytes
        ours = spell(ref) + b"/"
        for other in self.refs.keys() - {ref}:
            theirs = spell(other) + b"/"
            if ours.startswith(theirs) or theirs.startswith(ours):
                existing = quoted([other.removeprefix(_HEADS)])
                raise Conflict(f"git can't have a branch {name} beside {existing}. Choose another name.")
        current = self.refs.get(ref, b"")
        if current:
            last = self.git.run("log", "-g", "-1", "--no-show-signature", "--format=%H %gs", ref, "--")
            if last.strip() != current + b" " + self._mark:
                raise Conflict(f"The branch {name} exists already. Choose another name.")
        return current

    def check_unused(self, branch: bytes) -> None:
        """Refuse a branch that a working tree is on, since moving it would change what git sees there."""
        ref, common = _HEADS + branch, self._repository.common
        folders = [common, *glob.glob(os.path.join(glob.escape(common), b"worktrees/*"))]
        noted = {read_file(os.path.join(each, name)).strip() for each in folders for name in _BRANCH_IN_USE}
        listed = self.git.run("worktree", "list", "--porcelain").splitlines()
        if b"branch " + ref in listed or not noted.isdisjoint((ref, branch)):
            raise Conflict(f"The branch {quoted([branch])} is checked out. Choose another name.")

    def filtered(self, paths: list[bytes]) -> list[bytes]:
        """Those of some paths that git passes through a filter here, such as Git LFS."""
        found = checkout.attributes(self.git, paths) if paths else {}
        return [
            path for path, given in found.items() if given.get(b"filter", b"set") not in (b"set", b"unset")
        ]

    def store(self, pack: IO[bytes], branch: bytes, tip: bytes, current: bytes) -> None:
        """Add a checked pack, and move the branch from `current`, or create it, unless it has changed."""
        self.git.check()
        git = self._writer()
        # Config can name hooks too, in git 2.54 and later.
        settings: list[bytes] = [b"-c", b"core.hooksPath=" + os.fsencode(os.devnull)]
        for key, _, _ in self.config.settings:
            if key.startswith(b"hook.") and key.endswith(b".event"):
                settings += (b"-c", key + b"=", b"-c", key.removesuffix(b"event") + b"enabled=false")
        if int.from_bytes(os.pread(pack.fileno(), 4, 8)):
            self._written(git.attempt("index-pack", "--stdin", stdin=pack))
        options = ("--no-deref", "--create-reflog", "-m", self._mark)
        self._written(git.attempt(*settings, "update-ref", *options, _HEADS + branch, tip, current))

    def _writer(self) -> Git:
        """Git for the short steps that write. Neither Ctrl-C nor a cancellation leaves one half done."""
        git, owner = Git(self._repository), os.stat(self._repository.common)
        git.process_options = {"start_new_session": True}
        if os.geteuid() == 0 and owner.st_uid != 0:
            # Root's files in `.git` would be in the owner's way for good.
            git.process_options |= {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}
            git.ignore_user_config()
        return git

    def _written(self, done: subprocess.CompletedProcess[bytes]) -> None:
        if done.returncode:
            kind = (
                Conflict
                if b"cannot lock ref" in done.stderr and b"denied" not in done.stderr
                else SandlotError
            )
            place = quoted([self._repository.top])
            raise kind(f"git could not write the branch in {place}: {complaint(done)}. No ref was changed.")

    def _fails(self, *arguments: str | bytes) -> bool:
        return self.git.attempt(*arguments).returncode != 0
