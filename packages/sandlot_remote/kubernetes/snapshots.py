"""Snapshots: an archive of a pod's writable folders, and the image that they lay on.

A snapshot's state has the archive's `file`, its `size` unpacked and its `length` on disk, the `folders` in
it, and the `image`, its `digest` and the node's `architecture`. `running` is the node's own name for
that image. A loaded one has `other_home`, the path at which its first box had the home folder, and
`workdir`, its WORKDIR if that is one more of the `folders`.
"""

import asyncio
import os
import re
from collections.abc import Mapping
from typing import IO, Any

from sandlot import InvalidArgument, TooLarge, Unsupported
from sandlot.providers import SnapshotDraft, SnapshotFiles

from . import archive, lifecycle, pod_spec
from .api import Json

FILES = SnapshotFiles("kubernetes")
FORMAT = 1
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}
PLAIN_PATH = re.compile(r"(/[\w.][\w.+-]*)+", re.ASCII)

# containerd makes a writable folder for each VOLUME of the image. Other mounts may be shared with other pods.
INSPECT = f"""
{archive.SET_PATH}
echo "machine $(uname -m)"
for tool in {" ".join(archive.TOOLS)}; do command -v $tool >/dev/null || echo "missing $tool"; done
while read -r _ _ _ source path _; do
  case $source in */containers/*/volumes/*) ;; *) continue ;; esac
  [ -w "$path" ] && echo "volume $path" && [ -n "$(ls -A "$path")" ] && echo "filled $path"
done </proc/self/mountinfo
"""


def findings(pod: Json, report: str) -> Json:
    """Read what `INSPECT` printed."""
    found: dict[str, list[str]] = {"machine": [], "missing": [], "volume": [], "filled": []}
    for line in report.splitlines():
        key, _, value = line.partition(" ")
        found.get(key, []).append(value[:200])
    machine = "".join(found["machine"][:1])
    odd = [path for path in found["volume"] if not PLAIN_PATH.fullmatch(path)]
    return {
        "architecture": _ARCHITECTURES.get(machine, machine),
        "folders": [
            *pod_spec.FOLDERS.values(),
            *filter(None, [pod_spec.workdir(pod)]),
            *sorted(found["volume"][:50]),
        ],
        "missing": found["missing"][:10],
        "unsaved": [*found["filled"], *odd][:10],
    }


def why_none(pod: Json, found: Json) -> str:
    """Say why a pod can have no snapshots, and what to do. Empty if it can."""
    if "folders" not in found:
        return "An earlier sandlot made its pod. Create a new box."
    if not pod_spec.container_of(pod)["securityContext"].get("readOnlyRootFilesystem"):
        return (
            "With options={'user': 0} it can change its image's files, which a snapshot would lose. Leave "
            "that out, and put what needs root in the image."
        )
    if found["missing"]:
        return f"Its image lacks {', '.join(map(repr, found['missing']))}. Choose one that has them."
    if found["unsaved"]:
        return (
            f"Its image has a writable VOLUME at {found['unsaved'][0]!r} that can't be saved. Leave that out."
        )
    return ""


def origin(pod: Json, found: Json) -> Json:
    """The part of a snapshot's state that says what a pod runs on."""
    name, running = pod_spec.container_of(pod)["image"], lifecycle.image_id(pod)
    repository, _, digest = running.rpartition("@")
    own = repository_of(name)
    # A node may know the image under another name, with another digest, or have it from no registry at all.
    pinned = "@" not in name and repository and full_name(repository) == full_name(own)
    return {
        "image": f"{own}@{digest}" if pinned else name,
        "digest": name.partition("@")[2] or digest,
        "running": running.rpartition("://")[2],
        "architecture": found["architecture"],
        "folders": found["folders"],
        "other_home": pod_spec.other_home(pod),
        "workdir": pod_spec.workdir(pod),
    }


def describe(draft: SnapshotDraft, size: int) -> Json:
    """The part of a snapshot's state that says where its archive is."""
    return {"format": FORMAT, "file": draft.path.name, "size": size, "length": draft.path.stat().st_size}


def repository_of(image: str) -> str:
    """An image's name, without its tag or digest."""
    return re.sub(r":[^/:]*$", "", image.partition("@")[0])


def full_name(repository: str) -> str:
    """A repository's name with its registry, as a runtime gives it."""
    name = repository.rpartition("://")[2]
    first, slash, rest = name.partition("/")
    if slash and first not in ("docker.io", "index.docker.io") and re.search(r"[.:]|^localhost$", first):
        return name
    path = rest if first.endswith("docker.io") else name
    return f"docker.io/{path}" if "/" in path else f"docker.io/library/{path}"


def require_fit(state: Mapping[str, Any], pod: Json, found: Json, remedy: str) -> None:
    """Raise unless a snapshot can be restored in this pod."""
    if why := why_none(pod, found):
        raise Unsupported(f"This kubernetes box can't have a snapshot's files. {why}")
    own = origin(pod, found)
    same = state["digest"] in (own["digest"], lifecycle.image_id(pod).rpartition("@")[2])
    if not same or state["architecture"] != own["architecture"]:
        raise InvalidArgument(
            f"The snapshot was made on {_described(state)}, and the box runs {_described(own)}. {remedy}"
        )
    if state["other_home"] not in (None, own["other_home"]):
        raise InvalidArgument(f"The snapshot needs its home folder at {state['other_home']} too. {remedy}")
    if absent := set(state["folders"]) - set(own["folders"]):
        raise Unsupported(f"The snapshot has files in {min(absent)}, which this pod can't write to.")
    disk = pod_spec.limits_of(pod)["disk"].value
    if disk and state["size"] > disk:
        raise TooLarge(
            f"The snapshot has {state['size']:,} bytes, and they count against the box's disk limit of "
            f"{disk:,.0f}, so the pod would be evicted. Raise the limit."
        )


async def open_archive(state: Mapping[str, Any]) -> IO[bytes]:
    """Open a snapshot's archive, or raise `Unsupported`."""
    if state.get("format") != FORMAT:
        raise Unsupported("That snapshot was made by a later sandlot.")
    file = await asyncio.to_thread(FILES.open, state)
    if os.fstat(file.fileno()).st_size != state["length"]:
        file.close()
        raise Unsupported(f"The snapshot's archive {file.name} is damaged. Delete the snapshot.")
    return file


def _described(state: Mapping[str, Any]) -> str:
    digest = "" if "@" in state["image"] or not state["digest"] else f"{state['digest']}, "
    return f"{state['image']} ({digest}{state['architecture']})"
