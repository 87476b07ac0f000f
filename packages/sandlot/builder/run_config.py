"""The instructions that say how to run an image. A box ignores them, and a Compose service follows them."""

import re
from typing import Any

from e2b_dockerfile_utils import DockerfileInstruction

from ..base.durations import parse_duration
from ..base.errors import InvalidArgument
from ..images.settings import ImageSettings
from .scope import Scope
from .steps import Stage

INSTRUCTIONS = ("CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "VOLUME")
_TIMES = {
    "interval": "Interval",
    "timeout": "Timeout",
    "start-period": "StartPeriod",
    "start-interval": "StartInterval",
}


def inherited(image: ImageSettings) -> dict[str, Any]:
    """Return the part of an image's config that these instructions set."""
    config: dict[str, Any] = {name: image.texts(name) for name in ("Entrypoint", "Cmd")}
    for name in ("Healthcheck", "ExposedPorts", "Volumes"):
        config[name] = image.config.get(name) if isinstance(image.config.get(name), dict) else None
    return {name: value for name, value in config.items() if value}


def apply(instruction: DockerfileInstruction, scope: Scope, stage: Stage) -> None:
    """Record one of `INSTRUCTIONS` in `stage.config`, in the form that an OCI image's config has."""
    words, config = instruction.args, stage.config
    command = list(words) if instruction.json else [*stage.shell, " ".join(words)]
    if instruction.name == "CMD":
        config["Cmd"], stage.has_own_cmd = command, True
    elif instruction.name == "ENTRYPOINT":
        config["Entrypoint"] = command
        if not stage.has_own_cmd:
            config.pop("Cmd", None)
    elif instruction.name == "EXPOSE":
        ports = (port.lower() for word in words for port in scope.expand(word).split())
        added = {port if "/" in port else f"{port}/tcp": dict[str, Any]() for port in ports}
        config["ExposedPorts"] = config.get("ExposedPorts", {}) | added
    elif instruction.name == "VOLUME":
        config["Volumes"] = config.get("Volumes", {}) | {scope.expand(word): {} for word in words}
    else:
        config["Healthcheck"] = _healthcheck(instruction, scope)


def _healthcheck(instruction: DockerfileInstruction, scope: Scope) -> dict[str, Any]:
    kind, *command = instruction.args
    if kind.upper() == "NONE" and not command:
        return {"Test": ["NONE"]}
    if kind.upper() != "CMD" or not command:
        raise InvalidArgument("HEALTHCHECK takes NONE, or CMD and a command.")
    check: dict[str, Any] = {"Test": ["CMD" if instruction.json else "CMD-SHELL", *command]}
    for flag, values in scope.flags(instruction, {*_TIMES, "retries"}).items():
        if flag == "retries":
            if not values[-1].isdecimal():
                raise InvalidArgument(f"--retries={values[-1]:.80} is not a whole number.")
            check["Retries"] = int(values[-1])
        # Zero asks for the default.
        elif not re.fullmatch(r"0+[a-z]*", values[-1]):
            check[_TIMES[flag]] = round(min(parse_duration(f"--{flag}", values[-1]) * 1e9, 2**62))
    return check
