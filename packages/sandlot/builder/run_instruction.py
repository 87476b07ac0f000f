"""Planning a RUN, with its heredocs and mounts."""

import csv
import posixpath
import shlex
from collections.abc import Collection

from e2b_dockerfile_utils import DockerfileInstruction, parse_heredoc

from ..base.errors import InvalidArgument, Unsupported
from ..model import arguments
from ..model.spec import unknown
from .scope import Scope, content_of, is_true
from .steps import InlineFile, Mount, Run, Stage, hashed

_SCRIPT = "/.sandlot-heredoc"
_ALIASES = {"dst": "target", "destination": "target", "src": "source", "ro": "readonly", "rw": "readwrite"}
_ACCESS = {"type", "target", "readonly", "readwrite"}
_OWNERSHIP = {"mode", "uid", "gid"}
_MOUNT_OPTIONS = {
    "bind": _ACCESS | {"source", "from"},
    "cache": _ACCESS | _OWNERSHIP | {"id", "sharing", "source", "from"},
    "tmpfs": _ACCESS | {"size"},
    "secret": _ACCESS | _OWNERSHIP | {"id", "source", "required", "env"},
    "ssh": _ACCESS | _OWNERSHIP | {"id", "required"},
}


async def plan_run(
    instruction: DockerfileInstruction, scope: Scope, stage: Stage, secrets: Collection[str], project: str
) -> Run:
    """Plan a RUN that may use the secrets named `secrets`. Its cache mounts belong to `project` alone."""
    flags = scope.flags(instruction, {"mount", "network", "security", "device"})
    network = flags.get("network", ["default"])[-1]
    if network not in ("default", "none"):
        raise Unsupported("A step can't have the host's network. Leave out --network, and pass network=.")
    if "device" in flags or flags.get("security", ["sandbox"])[-1] != "sandbox":
        raise Unsupported("A step can't have the host's devices or privileges. Leave out that flag.")
    planned = [await _mount(_options(text), scope, secrets, project) for text in flags.get("mount", ())]
    mounts = [mount for mount in planned if mount]
    script, heredocs = instruction.args[0], instruction.heredocs
    if len(heredocs) == 1 and len(script.replace("<< ", "<<").split()) == 1 and parse_heredoc(script):
        script = content_of(heredocs[0])
        if script.startswith("#!"):
            mounts.append(Mount(kind="bind", target=_SCRIPT, source=InlineFile("script", script, 0o755)))
            script = shlex.quote(_SCRIPT)
    else:
        script += "".join(f"\n{heredoc.content}{heredoc.name}" for heredoc in heredocs)
    return Run(
        argv=list(arguments.command(instruction.args if instruction.json else [*stage.shell, script])),
        env=stage.own_env,
        args=dict(stage.args),
        user=stage.user,
        workdir=scope.workdir,
        # An outer one first, so that it does not hide an inner one.
        mounts=tuple(sorted(mounts, key=lambda mount: mount.target or "")),
        network=network == "default",
    )


def _options(text: str) -> dict[str, str]:
    options = {"type": "bind"}
    for entry in filter(None, next(csv.reader([text.replace("\n", " ")]))):
        name, has_value, value = entry.partition("=")
        options[_ALIASES.get(name.lower(), name.lower())] = value if has_value else "true"
    if options["type"] not in _MOUNT_OPTIONS:
        raise unknown("type of mount:", options["type"], _MOUNT_OPTIONS)
    for name in options.keys() - _MOUNT_OPTIONS[options["type"]]:
        raise unknown(f"option of a {options['type']} mount:", name, _MOUNT_OPTIONS[options["type"]])
    return options


async def _mount(
    options: dict[str, str], scope: Scope, secrets: Collection[str], project: str
) -> Mount | None:
    kind = options["type"]
    target = scope.absolute(options["target"]) if options.get("target") else None
    if target == "/":
        raise InvalidArgument("A mount's target can't be /.")
    if kind == "secret":
        return _secret(options, target, secrets, project)
    if kind == "ssh":
        if is_true("required", options.get("required", "false")):
            raise Unsupported("A step can't use the host's SSH agent. Use a token: --mount=type=secret.")
        return None
    if target is None:
        raise InvalidArgument(f"A {kind} mount needs a target.")
    if kind == "tmpfs":
        return Mount(kind="tmpfs", target=target, mode=0o1777)
    source = None
    if kind == "bind" or options.get("from"):
        source = await scope.files(options.get("source", "."), options.get("from"))
    if kind == "bind":
        return Mount(kind="bind", target=target, source=source)
    # The name is part of the step's key, so no other project's cache can have had a part in the step.
    name = hashed(project, options.get("id") or target, _owner(options))[:32]
    mode = _number(options, "mode", "755", 8)
    return Mount(kind="cache", target=target, source=source, name=name, owner=_owner(options), mode=mode)


def _secret(
    options: dict[str, str], target: str | None, secrets: Collection[str], project: str
) -> Mount | None:
    wanted = options.get("id") or options.get("source") or posixpath.basename(target or "")
    if not wanted:
        raise InvalidArgument("A secret mount needs an id.")
    # A Secret's name is a variable's, and an id is often written as `npm-token`.
    spellings = (wanted, wanted.upper().replace("-", "_").replace(".", "_"))
    if (name := next((each for each in spellings if each in secrets), None)) is None:
        if is_true("required", options.get("required", "false")):
            raise InvalidArgument(f"This step needs a secret. Add Secret({spellings[1]!r}, ...) to secrets.")
        return None
    variable = options.get("env")
    return Mount(
        kind="secret",
        target=target or (None if variable else f"/run/secrets/{posixpath.basename(wanted)}"),
        name=name,
        project=project,
        variable=variable,
        owner=_owner(options),
        mode=_number(options, "mode", "400", 8),
    )


def _owner(options: dict[str, str]) -> str:
    return f"{_number(options, 'uid', '0', 10)}:{_number(options, 'gid', '0', 10)}"


def _number(options: dict[str, str], name: str, default: str, base: int) -> int:
    try:
        return arguments.count(name, int(options.get(name, default), base), 0, 2**32 - 2)
    except ValueError:
        raise InvalidArgument(f"A mount's {name} must be a number, not {options[name]!r:.80}.") from None
