"""Planning a COPY or an ADD."""

import posixpath
import re

from e2b_dockerfile_utils import DockerfileInstruction, parse_heredoc

from ..base.errors import InvalidArgument, Unsupported
from .modes import change_mode
from .scope import Scope, is_true
from .steps import Copy, Download, InlineFile, Source

_SHARED_FLAGS = {"chown", "chmod", "link", "exclude"}
_FLAGS = {
    "COPY": _SHARED_FLAGS | {"from", "parents"},
    "ADD": _SHARED_FLAGS | {"checksum", "unpack", "keep-git-dir"},
}
_GIT = re.compile(r"git@|(git|ssh)://|https?://[^#?]*\.git([#?]|\Z)")
_URL = re.compile(r"https?://")


async def plan_copy(instruction: DockerfileInstruction, scope: Scope) -> Copy:
    flags = scope.flags(instruction, _FLAGS[instruction.name])
    flag = {name: values[-1] for name, values in flags.items()}
    if len(instruction.args) < 2:
        raise InvalidArgument(f"{instruction.name} needs a source and a destination.")
    if mode := flag.get("chmod"):
        change_mode(mode, 0, is_folder=False)
    parents = is_true("--parents", flag.get("parents", "false"))
    heredocs = {heredoc.name: heredoc for heredoc in instruction.heredocs}
    sources: list[Source] = []
    depths = []
    for word in instruction.args[:-1]:
        path = scope.expand(word)
        if (marker := parse_heredoc(word)) and marker.name in heredocs:
            sources.append(InlineFile(marker.name, scope.expand_heredoc(heredocs[marker.name])))
        elif _GIT.match(path) or _URL.match(path):
            sources.append(_download(instruction.name, path, flag.get("checksum")))
        elif "checksum" in flag:
            raise InvalidArgument("--checksum is only for a URL.")
        else:
            sources.append(await scope.files(path, flag.get("from"), recursive=parents))
        dropped = path.rpartition("/./")[0]
        depths.append(len([part for part in dropped.split("/") if part not in ("", ".")]))
    written = scope.expand(instruction.args[-1])
    destination = scope.absolute(written)
    if posixpath.basename(written) in ("", ".", "..") or parents:
        destination = posixpath.join(destination, "")
    return Copy(
        sources=tuple(sources),
        destination=destination,
        owner=flag.get("chown") or None,
        mode=mode or None,
        unpack=is_true("--unpack", flag["unpack"]) if "unpack" in flag else _default_unpack(instruction),
        parents=tuple(depths) if parents else None,
        exclude=tuple(flags.get("exclude", ())),
    )


def _default_unpack(instruction: DockerfileInstruction) -> bool | None:
    return None if instruction.name == "ADD" else False


def _download(name: str, url: str, checksum: str | None) -> Download:
    if name == "COPY":
        raise InvalidArgument("COPY can't fetch a URL. Use ADD.")
    if _GIT.match(url):
        raise Unsupported("ADD can't fetch a git repository here. Use RUN git clone.")
    if checksum is not None and not re.fullmatch(r"sha(256|384|512):[0-9a-f]+", checksum):
        raise InvalidArgument("--checksum must be sha256: and a hash in hex digits.")
    return Download(url, checksum)
