"""The flags that describe a box, defined once for every command that makes one."""

from __future__ import annotations

import dataclasses
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..base.errors import InvalidArgument
from ..images.source import absolute
from ..model.spec import LIMIT_NAMES
from ..network.secret import Secret
from .flags import expand, flag, option_name, unique_pairs
from .loader import load
from .settings import Config, SecretReference


@dataclass(frozen=True, kw_only=True)
class BoxFlags:
    """The flags that describe a box, as they were typed. Each field is a flag of `sandlot run`."""

    config: str | None = flag("FILE", "Read defaults from this file, not your own sandlot.toml.")
    provider: str | None = flag("NAME", "What runs the box. By default, the first that works here.")
    min_isolation: str | None = flag(
        "LEVEL", "The weakest isolation to accept: process, namespace, container, gvisor or vm."
    )
    image: str | None = flag(
        "IMAGE", "An image such as python:3.12-slim, or a ./path to one, a Dockerfile or a devcontainer."
    )
    build_arg: Sequence[str] = flag(
        "NAME[=VALUE]", "Set an ARG of the Dockerfile, or copy your variable.", many=True
    )
    build_target: str | None = flag("STAGE", "The Dockerfile's stage to build. By default the last.")
    build_context: str | None = flag("DIR", "The folder that COPY reads. By default the Dockerfile's.")
    env: Sequence[str] = flag("NAME[=VALUE]", "Set an environment variable, or copy yours.", "-e", many=True)
    mount: Sequence[str] = flag("HOST:BOX", "Mount a host path in the box, read-only.", many=True)
    allow: Sequence[str] = flag(
        "HOST", "Allow a host, *.domain, address range, preset such as @pip, public or none.", many=True
    )
    deny: Sequence[str] = flag("HOST", "Always refuse a host, *.domain, address range or *:PORT.", many=True)
    secret: Sequence[str] = flag(
        "NAME@HOST,...", "Let the box use your variable NAME at these hosts, without seeing it.", many=True
    )
    env_file: str | None = flag("FILE", "Read each --secret's value from this .env file.")
    tool: Sequence[str] = flag(
        "NAME", "Share your own cargo, node, python, uv, go, java, maven or gradle.", many=True
    )
    push: Sequence[str] = flag(
        "LOCAL[:DIR]", "Copy a file, or a folder's contents, into the box before the setup.", many=True
    )
    push_git: bool = flag(None, "Push the git history of those folders too.", "--git")
    requirements: Sequence[str] = flag(
        "FILE", "Install a requirements file. The result is cached.", many=True
    )
    package: Sequence[str] = flag("NAME", "Install a package with pip. The result is cached.", many=True)
    setup: str | None = flag("SCRIPT", "Run a setup script that can install packages. The result is cached.")
    user: str | None = flag("USER[:GROUP]", "Run commands as this user, by name or number.", "-u")
    workdir: str | None = flag("DIR", "The box's working folder. By default /workspace.", "-w")
    rebuild: bool = flag(None, "Build and set up again, without the cache.")
    cpus: str | None = flag("CORES", "CPU limit, such as 0.5, or unlimited.")
    memory: str | None = flag("SIZE", "Memory limit, such as 512MiB, or unlimited.", "-m")
    disk: str | None = flag("SIZE", "Disk limit, such as 2GiB, or unlimited.")
    pids: str | None = flag("COUNT", "Maximum number of processes and threads.")
    approximate_limits: bool = flag(None, "Accept limits that can't be enforced exactly here.")
    audit: str | None = flag("LEVEL", "Audit log: default, processes (every program too) or off.")

    def create_arguments(self, config: Config | None = None) -> dict[str, Any]:
        """Return keyword arguments for `Sandbox.create`: these flags on top of the settings in `config`.

        A flag replaces a single value, and adds to a list or a table. Secrets' values are read now. Without
        `config`, the file that `--config` names is loaded, or else the user's own.

        Raises:
            InvalidArgument: A flag or the file has a mistake in it, or a secret's value is missing.
        """
        config = load(self.config) if config is None else config
        # The file's settings for a build belong to its own image.
        merged = {k: v for k, v in config.box.items() if self.image is None or not k.startswith("build_")}
        merged |= self._build_arguments(merged.get("build_args", {}))
        for name in ("provider", "min_isolation", "image", "setup", "user", "workdir", *LIMIT_NAMES, "audit"):
            if getattr(self, name) is not None:
                merged[name] = getattr(self, name)
        for name in ("image", "setup"):
            if not merged.get(name, "").strip():
                merged.pop(name, None)
        if self.approximate_limits:
            merged["approximate_limits"] = True
        merged["env"] = {**merged.get("env", {}), **unique_pairs("--env", map(parse_variable, self.env))}
        mounts = [(posixpath.normpath(box), host) for box, host in map(_mount, self.mount)]
        merged["mounts"] = {posixpath.normpath(box): host for box, host in merged.get("mounts", {}).items()}
        merged["mounts"] |= unique_pairs("--mount", mounts)
        merged["packages"] = [*merged.get("packages", ()), *self.package]
        merged["tools"] = [*merged.get("tools", ()), *self.tool]
        merged["requirements"] = [*merged.get("requirements", ()), *map(_absolute, self.requirements)]
        merged["push"] = [*merged.get("push", ()), *self._pushes()]
        if self.rebuild:
            # A server makes many boxes from these arguments, and only the first is to rebuild.
            merged["rebuild"] = datetime.now(UTC)
        inherited = merged.get("network", ())
        if self.allow and (_is_closed(self.allow) or _is_closed(inherited)):
            inherited = ()
        merged["network"] = [*inherited, *self.allow]
        merged["deny"] = [*merged.get("deny", ()), *self.deny]
        merged["secrets"] = self.secrets(config)
        return {name: value for name, value in merged.items() if value not in ([], {})}

    def _build_arguments(self, inherited: Mapping[str, str]) -> dict[str, Any]:
        pairs = (parse_variable(each, "--build-arg") for each in self.build_arg)
        given = {
            "build_args": {**inherited, **unique_pairs("--build-arg", pairs)},
            "build_target": self.build_target,
            "build_context": self.build_context and _absolute(self.build_context),
        }
        return {name: value for name, value in given.items() if value}

    def _pushes(self) -> list[dict[str, object]]:
        if self.push_git and not self.push:
            raise InvalidArgument("--git (--push-git) adds the history of a pushed folder. Add --push DIR.")
        return [
            {"local": local, "remote": remote, "git": self.push_git and os.path.isdir(_absolute(local))}
            for local, remote in map(_split_push, self.push)
        ]

    def secrets(self, config: Config) -> list[Secret]:
        """Return the secrets of `config` and of `--secret`, with their values read now."""
        return [reference.read() for reference in self.secret_references(config)]

    def secret_references(self, config: Config) -> list[SecretReference]:
        """Return the secrets of `config` and of `--secret`, without reading their values."""
        if self.env_file and not self.secret:
            raise InvalidArgument(
                "--env-file holds the values for --secret. Add --secret NAME@HOST. "
                "For a variable that the box may read, use -e NAME=VALUE."
            )
        known = {each.name: each for each in config.secrets}
        given: dict[str, SecretReference] = {}
        for text in self.secret:
            reference = parse_secret(text, self.env_file, known=config.secrets)
            hosts = (*given.get(reference.name, reference).hosts, *reference.hosts)
            given[reference.name] = dataclasses.replace(reference, hosts=tuple(dict.fromkeys(hosts)))
        # A secret opens its hosts, so `--allow none` leaves out the file's.
        return list((given if _is_closed(self.allow) else known | given).values())

    def argv(self) -> list[str]:
        """Return these flags as arguments, with absolute paths, for a command that starts elsewhere."""
        values = dataclasses.asdict(self)
        values["mount"] = [f"{_absolute(host)}:{box}" for box, host in map(_mount, self.mount)]
        values |= {
            name: _absolute(values[name]) for name in ("config", "env_file", "build_context") if values[name]
        }
        values["requirements"] = list(map(_absolute, self.requirements))
        values["push"] = [f"{_absolute(local)}:{remote}" for local, remote in map(_split_push, self.push)]
        values["image"] = self.image and absolute(self.image)
        words = []
        for name, value in values.items():
            if isinstance(value, bool):
                words += [option_name(name)] * value
            else:
                for each in [value] if isinstance(value, str) else value or ():
                    words += [option_name(name), each]
        return words


def with_box_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a typer command, so that each parameter of a type such as `BoxFlags` becomes those flags."""
    return expand(command)


def needs_building(image: str) -> bool:
    """Whether `image` leads to a Dockerfile or a devcontainer, whose first box may take minutes to start."""
    from ..images.build_file import find_build_file

    return find_build_file(absolute(image)) is not None


def parse_secret(
    given: str, env_file: str | None = None, *, known: Sequence[SecretReference] = ()
) -> SecretReference:
    """Parse the value of a `--secret` flag.

    Args:
        given: `NAME@host,host`, or just the `NAME` of a secret that is in `known`.
        env_file: A `.env` file that has the value. By default it is this process's variable `NAME`.
        known: The secrets in `sandlot.toml`.

    Raises:
        InvalidArgument: The name is malformed, or there are no hosts.
    """
    name, _, listed = given.partition("@")
    hosts = tuple(host.strip() for host in listed.split(",") if host.strip())
    reference = next((each for each in known if each.name == name), SecretReference(name, ()))
    # What was given is not shown: it may be the value.
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or not (hosts or reference.hosts):
        raise InvalidArgument(
            "--secret takes a variable's name and its hosts, as in GITHUB_TOKEN@api.github.com. "
            "The value comes from that variable or from --env-file, never from the command line."
        )
    file = Path(_absolute(env_file)) if env_file else reference.file
    return dataclasses.replace(reference, hosts=hosts or reference.hosts, file=file)


def parse_variable(given: str, option: str = "--env") -> tuple[str, str]:
    name, equals, value = given.partition("=")
    if not equals and name not in os.environ:
        raise InvalidArgument(
            f"{option} {name}: that variable is not set here. Give a value, as {name}=VALUE."
        )
    return name, value if equals else os.environ[name]


def _mount(given: str) -> tuple[str, str]:
    host, _, box = given.removesuffix(":ro").rpartition(":")
    if not host or not box.startswith("/"):
        raise InvalidArgument(f"--mount {given}: give HOST:BOX, such as ./data:/data. Mounts are read-only.")
    return box, host


def _split_push(given: str) -> tuple[str, str]:
    """The host's path and the box's folder in one `--push LOCAL[:DIR]`."""
    local, _, remote = given.rpartition(":")
    if not (local and remote) or os.path.lexists(os.path.expanduser(given)):
        return given, "."
    return local, remote


def _is_closed(network: Sequence[str]) -> bool:
    return any(entry.strip().lower() == "none" for entry in network)


def _absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())
