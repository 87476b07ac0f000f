"""A verbatim push: every file as it is, with no ignore rules, no guess at secrets and no baseline."""

import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field

from ...guest import sync_wire as wire
from ..baselines.content_pack import ContentPack
from ..box import queries
from ..box.channel import TransferChannel
from ..box.queries import error_of, failed, kind_of
from ..host.protected_paths import SPECIAL, own_folders
from ..host.tree import HostTree
from ..kept_out import KEPT_OUT, Searchable, require_absent
from ..report import TransferReport
from .plan import PushPlan
from .send import PushSender
from .source import PushSource, kind_of_source


class _VerbatimSource(PushSource):
    def is_secret(self, path: bytes, content: bytes) -> bool:
        require_absent(self.kept_out, path, content)
        return False


@dataclass
class VerbatimPush:
    """One push, with the checked arguments of `Sandbox.push`."""

    local: bytes
    remote: bytes
    exclude: list[bytes]
    dry_run: bool
    kept_out: tuple[Searchable, ...] = field(default_factory=KEPT_OUT.get)

    def run(self, box: TransferChannel) -> TransferReport:
        is_folder, local = kind_of_source(self.local) == wire.FOLDER, os.path.realpath(self.local)
        source = _VerbatimSource(kept_out=self.kept_out)
        box.connect()
        if is_folder:
            root = self.remote.rstrip(b"/") or b"/"
            self._walk(local, source, box.check)
        else:
            root, name = posixpath.split(queries.place_of_file(box, self.local, self.remote))
            source.stamps[name], source.host_paths[name] = wire.stamp(os.stat(local)), local
            root, local = root or b".", os.path.dirname(local)
        exists = queries.enter_folder(box, root)
        stamps = queries.stat(box, [*source.stamps]) if exists else {}
        for path, stamp in stamps.items():
            # As with `cp` and `tar`, a file never costs the box a whole folder.
            if kind_of(stamp) == wire.FOLDER and kind_of(source.stamps[path]) != wire.FOLDER:
                raise error_of(b"!EISDIR", posixpath.join(root, path))
        if not (exists or self.dry_run) and failed(stamp := queries.enter(box, root, make=True)[0]):
            raise error_of(stamp, root)
        with HostTree(local) as tree:
            plan = PushPlan(box, tree, source, {}, stamps, related=False)
            plan.send_all()
            sender = PushSender(box, plan, None if self.dry_run else ContentPack(), keep_times=True)
            sender.run(lambda: None)
        return sender.report(self.remote, source.ignored)

    def _walk(self, root: bytes, source: PushSource, check: Callable[[], None]) -> None:
        source.rules.add(b"exclude", b"", b"", self.exclude)
        own, pending = own_folders(), [b""]
        while pending:
            check()
            folder = pending.pop()
            with os.scandir(os.path.join(root, folder)) as entries:
                for entry in entries:
                    status, path = entry.stat(follow_symlinks=False), folder + entry.name
                    slash = b"/" * entry.is_dir(follow_symlinks=False)
                    if entry.path in own or source.rules.decide(folder, entry.name + slash, None) is False:
                        source.ignored.append(path + slash)
                    elif status.st_mode & wire.KIND in (wire.FILE, wire.LINK, wire.FOLDER):
                        source.stamps[path] = wire.stamp(status)
                        pending += [path + slash] if slash else []
                    else:
                        source.refused[path] = SPECIAL
