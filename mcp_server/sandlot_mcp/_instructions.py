"""What a server tells a model about its box, before the first call."""

import math
from collections.abc import Iterator, Sequence

from ._preview import BoxPreview
from ._settings import Settings

_NETWORK_WORDS = {
    "none": "no network",
    "public": "the public internet",
    "host": "the host's network",
    "unknown": "whatever its provider allows",
}
# Claude Code cuts a server's instructions at 2,048 characters.
_MAX_LIST = 200
_WELL_KNOWN = {"numpy", "pandas", "polars", "pyarrow", "scipy", "matplotlib", "openpyxl", "pypdf", "torch"}


def instructions(settings: Settings, preview: BoxPreview) -> str:
    parts = (
        _box(settings, preview),
        _network(settings, preview),
        _files(settings, preview),
        _software(settings, preview),
    )
    return "\n".join(filter(None, map(" ".join, parts)))


def _box(settings: Settings, preview: BoxPreview) -> Iterator[str]:
    yield "These tools work in a sandbox: a disposable Linux computer."
    if settings.box:
        yield "Your default one keeps its files, processes and variables, also from earlier conversations."
    else:
        yield "Your default one keeps its files between calls, but ends with this server."
    if preview.isolation == "process":
        yield "It has no isolation: commands can read and change the user's own files."
    else:
        yield "It is isolated from the user's machine, so paths there mean nothing in it."
    if preview.workdir:
        yield f"The working folder is {preview.workdir}."
    if preview.limits:
        yield f"Limits: {', '.join(f'{name} {value}' for name, value in preview.limits.items())}."
    if settings.idle_timeout < math.inf:
        which = "Any other" if settings.box else "A"
        yield f"{which} sandbox ends after {settings.idle_timeout:g} s without a call."
    if settings.wait < math.inf:
        yield "A slow call goes on in the background, and gives you a process id for read_process."


def _network(settings: Settings, preview: BoxPreview) -> Iterator[str]:
    hosts = preview.network
    yield f"It can reach {_NETWORK_WORDS[hosts] if isinstance(hosts, str) else f'only {_listed(hosts)}'}."
    if preview.deny:
        yield f"It can never reach {_listed(preview.deny)}."
    if "egress" in preview.capabilities:
        if "network" in settings.ask:
            yield "If you need a host or a package, just try: the user is asked, if their client can ask."
        yield "The user can allow more with the server's flags --allow HOST, or --allow @pip for pip."
    if preview.secrets:
        yield f"These variables hold placeholders that work as the real keys: {_listed(preview.secrets)}."


def _files(settings: Settings, preview: BoxPreview) -> Iterator[str]:
    if preview.mounts:
        yield f"The user's files are mounted, read-only, at {_listed(preview.mounts)}."
    if pushed := [
        f"{each['local']} in {each.get('remote', '.')!r}" for each in settings.create.get("push", ())
    ]:
        yield f"It starts with a copy of the user's {_listed(pushed)}."
    if settings.root:
        yield f"push copies files in from the user's folder {settings.root}, which list_host_files shows."
    if "read" in settings.ask:
        yield f"To get any {'other ' * bool(settings.root)}file of the user's, push its path: they are asked."
    elif not settings.root:
        yield "For you to get the user's files, they must add the server's flag --root DIR."
    if settings.may_write:
        asked = "" if settings.allow_write else ", if the user agrees"
        yield f"pull saves results on the user's machine, and diff and apply bring edits back{asked}."
    else:
        flags = "--allow-write" if settings.root else "--root DIR --allow-write"
        yield f"For you to save anything on the user's machine, they must add {flags}."


def _software(settings: Settings, preview: BoxPreview) -> Iterator[str]:
    create = settings.create
    if create.get("image"):
        yield f"Its image is {create['image']}."
    if "python" in preview.capabilities:
        yield f"It has bash and Python{f' {preview.python}' * bool(preview.python)}."
    packages = [
        *create.get("packages", ()),
        *sorted(preview.packages, key=lambda name: name not in _WELL_KNOWN),
    ]
    packages += [f"those of {path}" for path in create.get("requirements", ())]
    if packages:
        verb = "are" if preview.python and not preview.has_setup else "include"
        yield f"Its Python packages {verb} {_listed(list(dict.fromkeys(packages)))}."
    if create.get("tools"):
        yield f"It also has the user's {_listed(create['tools'])}."
    if create.get("setup"):
        yield "The user's setup script has run in it."


def _listed(names: Sequence[str]) -> str:
    shown = [
        name for count, name in enumerate(names[:_MAX_LIST]) if len(", ".join(names[:count])) < _MAX_LIST
    ]
    return ", ".join(shown) + f" and {len(names) - len(shown)} more" * (len(shown) < len(names))
