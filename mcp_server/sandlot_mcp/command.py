"""`sandlot mcp`. `sandlot --help` loads this, so the SDK is imported only once a server is wanted."""

import asyncio
import dataclasses
import math
import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from sandlot import InvalidArgument, Unavailable, Unsupported, printable
from sandlot.config import BoxFlags, Config, McpSettings, default_path, load, parse_duration, with_box_flags

from . import _clients
from ._host_files import HostFiles
from ._settings import TOKEN_VARIABLE, WAIT, Settings, Topic, read_tokens, url

_PORT = 8765
_MAX_BOXES = 16
# It is part of the names of the box's snapshots.
_BOX_NAME = re.compile(r"[^/\n]{1,80}")
# Over stdio, boxes end with their client. Over HTTP, nothing says when a client has gone.
_IDLE_OVER_HTTP = 3600


def _option(metavar: str | None, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, **more)


@with_box_flags
def mcp(
    *,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[config CLIENT]",
            help=f"Print a client's settings for these flags, and exit: {', '.join(_clients.CLIENTS)}.",
        ),
    ] = None,
    root: Annotated[str | None, _option("DIR", "A host folder that tools may read without asking.")] = None,
    allow_write: Annotated[bool | None, _option(None, "Let tools write in --root without asking.")] = None,
    allow_expose: Annotated[bool | None, _option(None, "Let the model expose a box's port locally.")] = None,
    ask: Annotated[
        bool | None,
        _option(None, "Ask the client's user for hosts, files and writes. Default: not with --http."),
    ] = None,
    kept: Annotated[
        str | None,
        _option("NAME", "Serve this kept box, which outlives the server. It is made if need be.", "--box"),
    ] = None,
    wait: Annotated[
        str | None, _option("TIME", f"How long a call runs before the model gets a handle. Default: {WAIT}s.")
    ] = None,
    max_boxes: Annotated[
        int | None, _option("COUNT", f"Maximum number of boxes at once. Default: {_MAX_BOXES}.", min=1)
    ] = None,
    idle_timeout: Annotated[
        str | None, _option("TIME", "Destroy a box unused this long. Default: never, or 1h with --http.")
    ] = None,
    http: Annotated[
        bool | None, _option(None, "Serve over HTTP on 127.0.0.1, or stdio (default).", "--http/--stdio")
    ] = None,
    port: Annotated[
        int | None,
        _option("PORT", f"For --http. Default: {_PORT}; 0 picks a free one.", "--port", min=0, max=65535),
    ] = None,
    token_file: Annotated[
        str | None, _option("FILE", f"Bearer tokens, one on each line. Or put one in {TOKEN_VARIABLE}.")
    ] = None,
    box: BoxFlags,
) -> None:
    """Run an MCP server whose tools work in boxes, or print a client's settings for it."""
    if words and (words[0] != "config" or len(words) != 2):
        raise InvalidArgument(f"Give only flags, or `config` and one of: {', '.join(_clients.CLIENTS)}.")
    config, tokens = load(box.config), _absolute("--token-file", token_file)
    typed: dict[str, Any] = {
        "root": _absolute("--root", root),
        "allow_write": allow_write,
        "allow_expose": allow_expose,
        "ask": ask,
        "wait": wait,
        "max_boxes": max_boxes,
        "idle_timeout": idle_timeout,
        "http": http,
        "port": port,
    }
    typed = {name: value for name, value in typed.items() if value is not None}
    chosen = dataclasses.replace(config.mcp, **typed)
    if idle_timeout is not None:
        chosen = dataclasses.replace(chosen, idle_timeout=parse_duration("--idle-timeout", idle_timeout))
    if wait is not None:
        chosen = dataclasses.replace(chosen, wait=parse_duration("--wait", wait))
    if kept is not None and not _BOX_NAME.fullmatch(kept):
        raise InvalidArgument(
            f"--box {kept!r:.100} is not a name. Give one line of up to 80 characters, with no '/'."
        )
    if not chosen.http and (port is not None or tokens):
        raise InvalidArgument("--port and --token-file are for HTTP. Add --http.")
    settings, port = _make_settings(chosen, config, tokens), _PORT if chosen.port is None else chosen.port
    if not words:
        settings = _with_box(dataclasses.replace(settings, box=kept), box, config, tokens)
        _serve(settings, port if chosen.http else None, tokens)
        return
    typed |= {name: value for name, value in (("token_file", tokens), ("box", kept)) if value}
    flags = [*_as_flags(typed), *box.argv()]
    client = _clients.find(words[1])
    if not chosen.http:
        variables = [secret.name for secret in box.secret_references(config) if secret.file is None]
        variables += [name for name in box.env if "=" not in name]
        values, unwritten = _clients.needed_variables(
            box.provider or config.box.get("provider"), _presets(box, config)
        )
        text, advice = _clients.over_stdio(client, flags, values, [*variables, *unwritten])
    elif port:
        text, advice = _clients.over_http(client, url(port), shlex.join(["sandlot", "mcp", *flags]))
    else:
        raise InvalidArgument("With --port 0 the address is not known beforehand. Choose a port.")
    print(text, flush=True)
    print(printable(advice), file=sys.stderr)


def _with_box(settings: Settings, flags: BoxFlags, config: Config, tokens: Path | None) -> Settings:
    """Add what describes the boxes to `settings`. This reads the secrets."""
    secret_files = [secret.file for secret in flags.secret_references(config)]
    private = [path for path in (*secret_files, tokens, config.path) if path]
    create = flags.create_arguments(config)
    if "push" in create:
        create["push"] = [_guarded(each, private) for each in create["push"]]
    fixed = dataclasses.replace(flags, allow=(), secret=(), env_file=None, config=None, rebuild=False)
    settings = dataclasses.replace(
        settings, create=create, private=tuple(private), box_flags=tuple(fixed.argv())
    )
    return dataclasses.replace(settings, ask=settings.ask - {"network"}) if settings.is_closed else settings


def _guarded(push: dict[str, Any], private: list[Path]) -> dict[str, Any]:
    """Return a `--push` without the files that the push tool would refuse, such as a secret's."""
    local = os.path.realpath(os.path.expanduser(push["local"]))
    if not os.path.exists(local):
        raise InvalidArgument(f"--push {push['local']}: there is no such file or folder.")
    folder = HostFiles(Path(local), private, writable=False)
    folder.check(local)
    return push | {"local": local, "exclude": [*push.get("exclude", ()), *folder.protected_patterns(local)]}


def _presets(box: BoxFlags, config: Config) -> list[str]:
    """Return the registry presets that the server will use. `--package` and `--setup` use pip's."""
    allowed = " ".join([*box.allow, *config.box.get("network", ())]).lower()
    if (
        box.package
        or box.requirements
        or box.setup
        or config.box.keys() & {"packages", "requirements", "setup"}
    ):
        allowed += " @pip"
    if box.setup or "setup" in config.box:
        allowed += " @npm @cargo @go @conda"
    return [name for name in allowed.split() if name.startswith("@")]


def _make_settings(chosen: McpSettings, config: Config, tokens: Path | None) -> Settings:
    root = chosen.root and Path(os.path.realpath(chosen.root))
    if root is None and chosen.allow_write:
        raise InvalidArgument("--allow-write needs --root, the folder that may be written.")
    if root and not os.path.isdir(root):
        raise InvalidArgument(f"--root {chosen.root} is not a folder.")
    if root and tokens and _below(tokens, root):
        raise InvalidArgument(f"{tokens} is below --root, where any caller could read it. Move it.")
    # The default sandlot.toml needs no check, since every tool refuses its path.
    named = config.path if config.path != default_path() else None
    if root and chosen.allow_write and named and _below(named, root):
        raise InvalidArgument(
            f"{named} is below --root, where a model could rewrite it. Move it out of {root}."
        )
    # Over HTTP, a caller's user need not be the one whose files and network these are.
    may_ask = not chosen.http if chosen.ask is None else chosen.ask
    topics: set[Topic] = {"read", "network"} if chosen.allow_write is False else {"read", "network", "write"}
    return Settings(
        ask=frozenset(topics if may_ask else ()),
        wait=chosen.wait or WAIT,
        max_boxes=chosen.max_boxes or _MAX_BOXES,
        idle_timeout=chosen.idle_timeout or (_IDLE_OVER_HTTP if chosen.http else math.inf),
        root=root,
        allow_write=bool(chosen.allow_write),
        allow_expose=bool(chosen.allow_expose),
    )


def _serve(settings: Settings, port: int | None, tokens: Path | None) -> None:
    if sys.platform == "win32":
        raise Unsupported("On Windows the server can't run. Run it in WSL 2.")
    try:
        from ._server import serve
        from ._stdio import StdioTransport
    except ImportError as error:
        raise Unavailable(
            f"The server needs the mcp extra ({error}). In your sandlot clone: pip install '.[mcp]'"
        ) from None
    if port is None:
        stdio = StdioTransport()
        asyncio.run(serve(settings, stdio.serve, stdio.closing))
    else:
        from ._http import HttpTransport

        known = read_tokens(tokens)
        if settings.box and len(known) > 1:
            raise InvalidArgument("With --box, all callers would share one box. Give only one token.")
        asyncio.run(serve(settings, HttpTransport(port, known).serve))


def _as_flags(typed: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in typed.items():
        flag = name.replace("_", "-")
        if value is False:
            words.append("--stdio" if name == "http" else f"--no-{flag}")
        else:
            words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    return words


def _absolute(flag: str, path: str | None) -> Path | None:
    # An unset variable in a client's settings gives this, and it must not come to mean the current folder.
    if path == "":
        raise InvalidArgument(f"{flag} is empty. Give a path, or leave it out.")
    return None if path is None else Path(os.path.expanduser(path)).absolute()


def _below(file: Path, root: Path) -> bool:
    """Whether the file is in `root`, or is reached through a symlink there that a model could replace."""
    links = [step for step in (file, *file.parents) if os.path.islink(step)]
    places = [os.path.realpath(file), *(os.path.realpath(link.parent) for link in links)]
    return any(Path(place).is_relative_to(root) for place in places)
