"""The kept box that `--box` names, which outlives the server."""

import hashlib
import json
import shlex
from collections.abc import Sequence

from sandlot import AsyncSandbox, Conflict, InvalidArgument, SandboxRecord

from ._settings import Settings

_FLAGS = "mcp-flags"
_NETWORK = "mcp-network"
_ACCESS = "mcp-access"


async def find(settings: Settings) -> SandboxRecord | None:
    return next((each for each in await AsyncSandbox.list() if settings.box in (each.name, each.id)), None)


async def open_kept(settings: Settings) -> AsyncSandbox:
    """Attach to the box, or create it if there is none. Closing the handle leaves the box running."""
    network = list(settings.create.get("network", ()))
    if (record := await find(settings)) is None:
        labels = {
            _FLAGS: _digest(settings.box_flags),
            _NETWORK: json.dumps(network),
            _ACCESS: _access(settings),
        }
        try:
            return await AsyncSandbox.create(**settings.create, keep=True, name=settings.box, labels=labels)
        except Conflict:
            # Some clients start a server twice.
            if (record := await find(settings)) is None:
                raise
    _check_flags(settings, record, network)
    secrets = [each for each in settings.create.get("secrets", ()) if each.name in record.secrets]
    if record.state != "running" and record.secrets.keys() - {each.name for each in secrets}:
        raise InvalidArgument(
            f"The box {settings.box} has stopped, and secrets are never stored. Add {_secret_flags(record)}"
        )
    box = await AsyncSandbox.attach(record.id, secrets=secrets)
    try:
        if settings.is_closed and box.info.network != "none":
            raise InvalidArgument(
                f"The box {settings.box} has a network, so it can't be served with --allow none."
            )
        more = [each for each in network if each not in json.loads(record.labels.get(_NETWORK, "[]"))]
        if more and not settings.is_closed:
            # A grant ends with the handle, so a flag that the user takes out again leaves nothing open.
            await box.grant(network=more).__aenter__()
    except BaseException:
        await box.close()
        raise
    return box


def _check_flags(settings: Settings, record: SandboxRecord, network: Sequence[str]) -> None:
    """Refuse flags that the box was not made with, and a box that is wider than the flags say."""
    name = settings.box or ""
    anew = f"or start anew: give --box another name, or run `sandlot rm {shlex.quote(name)}`."
    if record.labels.get(_FLAGS, _digest(())) != _digest(settings.box_flags):
        advice = "Give the flags that it was made with" if _FLAGS in record.labels else "Leave them out"
        raise InvalidArgument(f"The box {name} exists, and box flags can't change it. {advice}, {anew}")
    if record.labels.get(_ACCESS) not in (None, _access(settings)):
        made_with = f"It has {_secret_flags(record)}. " * bool(record.secrets)
        raise InvalidArgument(
            f"The box {name} was made with other secrets, mounts or denied hosts than the flags and "
            f"settings now give. {made_with}Give those again, {anew}"
        )
    if gone := [
        each for each in json.loads(record.labels.get(_NETWORK, "[]")) if each not in (*network, "none")
    ]:
        flags = shlex.join(word for each in gone for word in ("--allow", each))
        raise InvalidArgument(f"The box {name} was made with {flags}, which it keeps. Add that, {anew}")


def _access(settings: Settings) -> str:
    """Return a digest of what a box may reach, but for `--allow`. A settings file can change these too."""
    create = settings.create
    secrets = [
        (each.name, each.hosts, each.paths, each.methods, each.exclusive)
        for each in create.get("secrets", ())
    ]
    return _digest(sorted(map(ascii, [*secrets, *create.get("mounts", {}).items(), *create.get("deny", ())])))


def _secret_flags(record: SandboxRecord) -> str:
    return " ".join(f"--secret {name}@{','.join(hosts)}" for name, hosts in sorted(record.secrets.items()))


def _digest(flags: Sequence[str]) -> str:
    return hashlib.sha256(ascii(list(flags)).encode()).hexdigest()[:16]
