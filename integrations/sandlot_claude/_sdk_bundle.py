"""A copy of the host's SDK that can be shared with a box."""

import hashlib
import importlib.metadata
import os
import shutil
import tempfile
from pathlib import Path

from packaging.requirements import Requirement

from sandlot import state_folder


def sdk_bundle() -> Path | None:
    """Return a cached folder with the SDK and its dependencies, and none of the host's other packages."""
    needed = _with_dependencies("claude-agent-sdk")
    if any(not each.files or each.read_text("direct_url.json") for each in needed):
        # An editable or a system package, whose files can't be listed.
        return None
    versions = sorted((each.name, each.version, str(each.locate_file(""))) for each in needed)
    bundle = state_folder("cache") / f"claude-{hashlib.sha256(repr(versions).encode()).hexdigest()[:16]}"
    if not bundle.is_dir():
        with tempfile.TemporaryDirectory(dir=bundle.parent, ignore_cleanup_errors=True) as draft:
            for each in needed:
                _link_files(each, Path(draft, "packages"))
            try:
                os.rename(draft, bundle)
            except OSError:
                # Another process got there first.
                if not bundle.is_dir():
                    raise
    # The cache is cleared of what has not been used for long.
    os.utime(bundle)
    return bundle / "packages"


def _link_files(distribution: importlib.metadata.Distribution, folder: Path) -> None:
    for file in distribution.files or ():
        source, target = Path(str(file.locate())), folder / file
        if ".." not in file.parts and source.is_file() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source, target)
            except OSError:
                shutil.copy2(source, target)


def _with_dependencies(name: str) -> list[importlib.metadata.Distribution]:
    found: dict[str, importlib.metadata.Distribution] = {}
    wanted = [(name, "")]
    for name, extra in wanted:
        distribution = importlib.metadata.distribution(name)
        found[distribution.name] = distribution
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                more = ((requirement.name, extra) for extra in ("", *requirement.extras))
                wanted += [item for item in more if item not in wanted]
    return list(found.values())
