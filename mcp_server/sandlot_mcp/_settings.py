"""The server's settings and tokens."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from sandlot import InvalidArgument

TOKEN_VARIABLE = "SANDLOT_MCP_TOKEN"
FIRST_CALLER = "token 1"
WAIT = 45
"""Seconds. Many clients give up on a request after 60."""
Topic = Literal["read", "write", "network"]
_TOKEN = re.compile(r"[\w.~+/=-]{16,512}", re.ASCII)
_MAX_TOKEN_FILE_SIZE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the operator chose with flags and sandlot.toml. No tool argument changes any of it."""

    create: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Arguments for `Sandbox.create`."""
    max_boxes: int
    idle_timeout: float
    """Seconds, or `math.inf`."""
    root: Path | None = None
    """The shared folder, with symlinks resolved."""
    private: tuple[Path, ...] = ()
    """Files that hold secrets' values, tokens or these settings, which no tool may reach."""
    allow_write: bool = False
    allow_expose: bool = False
    ask: frozenset[Topic] = frozenset()
    """What the server may ask a client's user to allow."""
    wait: float = WAIT
    """The most seconds for which a request is kept open, or `math.inf`."""
    box: str | None = None
    """The name of the kept box that is the default one."""
    box_flags: tuple[str, ...] = field(default=(), repr=False)
    """The typed flags that only a new box can take."""

    @property
    def may_write(self) -> bool:
        return self.allow_write or "write" in self.ask

    @property
    def is_closed(self) -> bool:
        """Whether the operator has said outright that boxes get no network."""
        network = self.create.get("network") or ()
        return "none" in (
            each.strip().lower() for each in ([network] if isinstance(network, str) else network)
        )


def read_tokens(file: Path | None) -> list[str]:
    """Return the bearer tokens in `file`, or else the one in the environment. No error shows a token."""
    if file is None:
        value = os.environ.get(TOKEN_VARIABLE, "").strip()
        return [_checked(value, TOKEN_VARIABLE)] if value else []
    try:
        with file.open("rb") as source:
            data = source.read(_MAX_TOKEN_FILE_SIZE + 1)
    except OSError as error:
        raise InvalidArgument(f"--token-file {file} can't be read: {error.strerror}.") from None
    if len(data) > _MAX_TOKEN_FILE_SIZE:
        raise InvalidArgument(f"--token-file {file} is over 1 MiB. It should have one token on each line.")
    import chardet

    # Among all encodings, a token that happens to look like UTF-7 or HZ would be read as that.
    encoding = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    if encoding is None:
        raise InvalidArgument(f"--token-file {file} is not text. It should have one token on each line.")
    text = data.decode(encoding, "replace")
    lines = enumerate((line.partition("#")[0].strip() for line in text.splitlines()), 1)
    if tokens := [_checked(line, f"Line {number} of {file}") for number, line in lines if line]:
        return tokens
    raise InvalidArgument(f"--token-file {file} has no token. Put one on each line.")


def _checked(token: str, where: str) -> str:
    if not _TOKEN.fullmatch(token):
        raise InvalidArgument(
            f"{where} is not a token of 16 to 512 letters, digits and -._~+/=. "
            "Make one with `openssl rand -hex 32`."
        )
    return token


def url(port: int) -> str:
    return f"http://127.0.0.1:{port}/mcp"
