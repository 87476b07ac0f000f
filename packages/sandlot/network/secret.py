"""`Secret`: a credential that a box can use but cannot read."""

import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from ..base.errors import InvalidArgument, TooLarge
from ..model import arguments
from .hosts import parse_rule

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_PATH = re.compile(r"([A-Z]+ )?/[^*]*(\*[^*]*)?")
_MAX_VALUE_SIZE = 16 << 10
_MAX_DOTENV_SIZE = 1 << 20

Names = str | Iterable[str]
SignerCommand = tuple[tuple[str, ...], dict[str, str]]
"""A signer's arguments and its whole environment."""


class Secret:
    """A credential that code in a box can use in HTTP requests, but cannot read.

    The box gets a placeholder in the variable `name`. sandlot's proxy replaces it with the value in
    request headers, Basic auth included, and masks the value in responses.

    Args:
        name: The environment variable that holds the placeholder.
        value: The real value: one line, of at most 16 KiB.
        hosts: The only hosts that get the value. Naming a host here also lets the box reach it.
        paths: Allow only these paths at those hosts. `/v1/*` covers everything below `/v1/`, and
            `/v1/*/run` one name in that place. `GET /v1/models` covers only that method.
        methods: Allow only these HTTP methods.
        exclusive: Refuse requests to those hosts that carry another credential, or none. After a 401,
            also stop sending this one for a minute, which cuts short a client's retries.

    Raises:
        InvalidArgument: The name, value, hosts or paths are malformed.

    Example:
        ```python
        token = Secret.from_env("GITHUB_TOKEN", hosts=["api.github.com"])
        with Sandbox.create(secrets=[token]) as box:
            box.run('curl -H "Authorization: Bearer $GITHUB_TOKEN" https://api.github.com/user')
        ```
    """

    __slots__ = ("_rules", "_signer", "_value", "exclusive", "methods", "name", "paths")

    def __init__(
        self,
        name: str,
        value: str,
        hosts: Names,
        *,
        paths: Names | None = None,
        methods: Names | None = None,
        exclusive: bool = False,
    ) -> None:
        _check_name(name)
        if not isinstance(value, str) or not value.strip():
            raise InvalidArgument(f"The value of the secret {name} must be a string that is not empty.")
        self._value = arguments.encoded(f"The value of the secret {name}", value.strip())
        if re.search(rb"[\x00-\x1f\x7f]", self._value) or len(self._value) > _MAX_VALUE_SIZE:
            raise InvalidArgument(
                f"The value of the secret {name} must fit in a header: one line, of at most 16 KiB. "
                "To give the box the value itself, use env."
            )
        self.name = name
        self._rules = tuple(
            parse_rule(f"hosts of {name}", host) for host in _strings(f"hosts of {name}", hosts)
        )
        if any(rule.host == "public" for rule in self._rules):
            raise InvalidArgument(f"hosts of {name} can't be 'public'. Name the hosts that may have it.")
        self.paths = None if paths is None else _strings(f"paths of {name}", paths)
        if not all(map(_PATH.fullmatch, self.paths or ())):
            raise InvalidArgument(
                f"paths of {name} must start with '/', or with a method as in 'GET /', and may have one '*'."
            )
        self.methods = (
            None if methods is None else tuple(map(str.upper, _strings(f"methods of {name}", methods)))
        )
        self.exclusive = bool(exclusive)
        self._signer: SignerCommand | None = None

    @classmethod
    def from_env(
        cls,
        name: str,
        hosts: Names,
        *,
        file: arguments.StrPath | None = None,
        paths: Names | None = None,
        methods: Names | None = None,
        exclusive: bool = False,
    ) -> Self:
        """Make a secret from this process's variable `name`, or from that line of the `.env` `file`.

        The other arguments are those of `Secret`.

        Raises:
            InvalidArgument: The variable is missing or empty, or the file can't be read.
        """
        _check_name(name)
        value = os.environ.get(name) if file is None else _from_dotenv(name, file)
        if not value:
            where = "this process's environment" if file is None else os.fspath(file)
            raise InvalidArgument(f"The secret {name} is missing from {where}, or empty. Set it there.")
        return cls(name, value, hosts, paths=paths, methods=methods, exclusive=exclusive)

    @classmethod
    def from_signer(
        cls,
        name: str,
        command: Sequence[str],
        hosts: Names,
        *,
        env: Mapping[str, str] | None = None,
        paths: Names | None = None,
        methods: Names | None = None,
    ) -> Self:
        """Make a secret for a credential that expires, or that signs requests instead of being sent.

        `command` runs on the host, in the root folder, for as long as the box has the secret. It first
        prints `{}` on a line. Then, for each request that carries the placeholder, it reads a line of JSON
        with `method`, `url`, `headers` and `body_sha256`, and prints one with the `headers` to send. Headers
        are lists of `[name, value]`. An answer may list `secrets`, and give a `signature`, to be masked.
        `{"refused": why}` refuses one request. After `{"error": why}` the program is started again, but as
        its first line that fails the box or the grant with `AuthFailed`.

        Args:
            command: The program and its arguments. What it reads comes from the box, and is untrusted.
            env: Its whole environment. By default that of this process, as it is now.

        The other arguments are those of `Secret`. The secret is always `exclusive`.

        Raises:
            InvalidArgument: An argument is malformed, or the program is not found.
        """
        import hashlib
        import shutil

        _check_name(name)
        words = _strings(f"command of {name}", () if isinstance(command, str) else command)
        env = os.environ if env is None else env
        if not isinstance(env, Mapping) or not all(isinstance(text, str) for text in (*env, *env.values())):
            raise InvalidArgument(f"env of {name} must map names to strings.")
        if "\0" in "".join([*words, *env, *env.values()]) or "=" in "".join(env):
            raise InvalidArgument(f"command and env of {name} can't have a NUL, or a name with a '='.")
        program = shutil.which(words[0], path=env.get("PATH"))
        if program is None:
            raise InvalidArgument(f"command of {name}: there is no program {words[0]!r:.200} on the host.")
        signer = (os.path.abspath(program), *words[1:]), dict(env)
        # It is never sent. It only tells this secret from one with another signer.
        value = hashlib.sha256(ascii(signer).encode()).hexdigest()
        secret = cls(name, value, hosts, paths=paths, methods=methods, exclusive=True)
        secret._signer = signer
        return secret

    @property
    def hosts(self) -> tuple[str, ...]:
        """The hosts that get the value, as `box.info.network` lists them."""
        return tuple(map(str, self._rules))

    def is_in(self, data: bytes) -> bool:
        """Whether `data` contains the value. Use it to check what is about to go into a box."""
        return self._value in data

    def __repr__(self) -> str:
        return f"Secret({self.name!r}, <hidden>, hosts={list(self.hosts)})"


def _check_name(name: object) -> None:
    # No error shows `name` until it is known to be one: it may be the value, in the wrong place.
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidArgument("A Secret's name must be a variable's name, such as 'GITHUB_TOKEN'.")


def _strings(name: str, given: Names) -> tuple[str, ...]:
    items = (given,) if isinstance(given, str) else tuple(given) if isinstance(given, Iterable) else ()
    if not items or not all(isinstance(item, str) for item in items):
        raise InvalidArgument(f"{name} must be a list of one or more strings.")
    return items


def _from_dotenv(name: str, file: arguments.StrPath) -> str | None:
    from dotenv.parser import parse_stream

    from ..model.decoding import read_settings

    path = Path(arguments.path("file", file)).expanduser()
    try:
        with path.open("rb") as source:
            data = source.read(_MAX_DOTENV_SIZE + 1)
    except OSError as error:
        raise InvalidArgument(f"file={str(path)!r} can't be read: {error.strerror}.") from None
    if len(data) > _MAX_DOTENV_SIZE:
        raise TooLarge(f"{path} is over 1 MiB, which is too large for a .env file.")
    value, similar, literal = None, None, False
    for line in parse_stream(io.StringIO(read_settings(data, str(path)), newline=None)):
        if line.key == name:
            value, literal = line.value, line.original.string.partition("=")[2].lstrip().startswith("'")
        elif line.key and line.key.lower() == name.lower():
            similar = line.key
        elif line.error and re.match(rf"\s*(export\s+)?{re.escape(name)}\b", line.original.string):
            blank = line.original.string.partition(name)[0].count("\n")
            raise InvalidArgument(
                f"Line {line.original.line + blank} of {path} should be {name}=value. Check its quotes."
            )
    if similar and not value:
        raise InvalidArgument(
            f"{path} has {similar!r}, but not {name!r}. Letter case counts in a variable's name."
        )
    if value and not literal and re.search(r"\$[{(]|^\$[A-Z_]+$", value):
        raise InvalidArgument(
            f"{name} in {path} refers to another variable or a command. Write it out, in single quotes."
        )
    if value and re.search("[\u2018-\u201f\u200b-\u200f\ufeff]", value):
        raise InvalidArgument(f"{name} in {path} has a curly quote or an invisible character. Retype it.")
    return value
