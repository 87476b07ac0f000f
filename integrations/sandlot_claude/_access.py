"""What Claude's CLI needs of a box: enough memory, and the Messages API with a placeholder for the key."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

from sandlot import AsyncSandbox, InvalidArgument, Sandbox, Secret, Unavailable, Unsupported

MEMORY = "4GiB"
_MIN_MEMORY = 256 << 20
# A shorter key is a dummy for a local server, such as "test", which also occurs in ordinary text.
_MIN_KEY_LENGTH = 12
_API = "https://api.anthropic.com"
_KEY, _TOKEN, _LOGIN = "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"
_URL, _HEADERS = "ANTHROPIC_BASE_URL", "ANTHROPIC_CUSTOM_HEADERS"
_API_VARIABLES = (_KEY, _TOKEN, _LOGIN, _URL, _HEADERS)
_CLOUDS = {"BEDROCK": "Bedrock", "VERTEX": "Vertex", "FOUNDRY": "Foundry"}
_ALTERNATIVE = "or keep the agent on the host and only its tools in the box, with with_sandbox_tools"
_FIXED_ENV = {
    # Updates and telemetry would only be refused.
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    # Otherwise the CLI refuses bypassPermissions to uid 0, which is what a box's user is.
    "IS_SANDBOX": "1",
}
_LINE = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*:\s*((?:bearer|token) +)?(.*)", re.ASCII | re.IGNORECASE)
_CREDENTIAL_NAME = re.compile(r"auth|key|token|secret|pass|cred|cookie|signature|jwt", re.IGNORECASE)
_CREDENTIAL_VALUE = re.compile(r"(?i:^basic )|(?=[\w+/=.-]*\d)[\w+/=.-]{16}|[A-Za-z]{24}")


class Header(NamedTuple):
    """One of the headers for a gateway that `ANTHROPIC_CUSTOM_HEADERS` lists."""

    name: str
    scheme: str
    """Such as `"Bearer "`, or empty."""
    value: str

    @property
    def is_credential(self) -> bool:
        """Whether to hide the value. Hiding all would mask a project's name in the model's answers."""
        if not self.value or self.name.lower() in ("anthropic-beta", "anthropic-version", "user-agent"):
            return False
        return bool(self.scheme or _CREDENTIAL_NAME.search(self.name) or _CREDENTIAL_VALUE.search(self.value))


def _parse_headers(text: str) -> list[Header]:
    headers = []
    for number, line in enumerate(text.splitlines(), 1):
        if match := _LINE.fullmatch(line.strip()):
            headers.append(Header(*match.groups("")))
        elif line.strip():
            # The line is not shown, since it may be a key.
            raise InvalidArgument(f"Line {number} of {_HEADERS} must be like 'Name: value'.")
    return headers


@dataclass(frozen=True)
class ModelAccess:
    """The secrets and variables with which an agent in a box reaches the model."""

    secrets: list[Secret]
    _env: dict[str, str] = field(repr=False)
    _headers: dict[str, Header] = field(repr=False)
    """A gateway's headers, each under the name that its secret has if it is a credential."""

    def env(self, granted: Mapping[str, str]) -> dict[str, str]:
        """Return the agent's environment, with the `granted` placeholders in place of the keys."""
        env = {name: self.scrub(text, granted) for name, text in self._env.items()}
        if self._headers:
            lines = (
                f"{header.name}: {header.scheme}{env[name] if header.is_credential else header.value}"
                for name, header in self._headers.items()
            )
            env[_HEADERS] = self.scrub("\n".join(lines), granted)
        return env

    def scrub(self, text: str, granted: Mapping[str, str]) -> str:
        """Replace every key in `text` with its placeholder."""
        for secret in sorted(self.secrets, key=lambda secret: -len(self._env[secret.name])):
            value = self._env[secret.name]
            if text == value or len(value) >= _MIN_KEY_LENGTH:
                text = text.replace(value, granted[secret.name])
        return text

    @property
    def real_keys(self) -> list[Secret]:
        return [secret for secret in self.secrets if len(self._env[secret.name]) >= _MIN_KEY_LENGTH]


def model_access(env: Mapping[str, str], api_key: str | None, base_url: str | None) -> ModelAccess:
    """Find the key and URL: in the arguments, else the options' `env`, else this process's environment."""
    for switch, cloud in _CLOUDS.items():
        name = f"CLAUDE_CODE_USE_{switch}"
        # An explicit key overrides the host's choice of cloud, but not the options'.
        chosen = env.get(name, "" if api_key else os.environ.get(name, ""))
        if chosen.strip().lower() in ("1", "true", "yes", "on"):
            raise Unsupported(
                f"{name} is set, but {cloud}'s credentials can't be kept out of a box. Pass api_key= and "
                f"base_url= for a gateway that speaks the Messages API, {_ALTERNATIVE}."
            )
    if api_key is not None and not (isinstance(api_key, str) and api_key.strip()):
        raise InvalidArgument("api_key must be a string that is not empty, or None.")
    given = _credentials(env) | ({_KEY: api_key.strip()} if api_key else {})
    if not (credentials := given or _credentials(os.environ)):
        raise Unsupported(
            f"No API key was found. Pass api_key=, or set {_KEY} or {_TOKEN}. A subscription login can't be "
            f"used in a box: set {_LOGIN} to a token from `claude setup-token`, {_ALTERNATIVE}."
        )
    url = _checked_url(base_url or env.get(_URL) or os.environ.get(_URL) or _API)
    # The host's headers are for the host's gateway, and must not go to another.
    is_host_gateway = url == (os.environ.get(_URL) or _API).strip().rstrip("/")
    listed = _parse_headers(env.get(_HEADERS, os.environ.get(_HEADERS, "") if is_host_gateway else ""))
    headers = {f"SANDLOT_GATEWAY_HEADER_{number}": header for number, header in enumerate(listed, 1)}
    credentials |= {name: header.value for name, header in headers.items() if header.is_credential}
    root = urlsplit(url).path
    paths = [f"{root}/v1/messages", f"{root}/v1/messages/count_tokens"]
    secrets = [
        Secret(name, value, [url], paths=paths, methods=["POST"], exclusive=True)
        for name, value in credentials.items()
    ]
    return ModelAccess(secrets, {**_FIXED_ENV, **env, **credentials, _URL: url}, headers)


def split_settings(settings: str | None) -> tuple[str | None, dict[str, str]]:
    """Take the model API's variables out of JSON settings. Returns what is left, and those variables."""
    try:
        parsed = json.loads(settings or "")
        taken = {name: parsed["env"].pop(name) for name in _API_VARIABLES if name in parsed["env"]}
    except (ValueError, LookupError, TypeError, AttributeError):
        # A path in the box, or something for the CLI to complain of.
        return settings, {}
    return json.dumps(parsed), {name: str(value) for name, value in taken.items()}


async def open_box(stack: AsyncExitStack, sandbox: object) -> AsyncSandbox:
    """Return the box to run the CLI in. If `sandbox` is None, create one that ends with `stack`."""
    if sandbox is None:
        # The limit is sandlot's choice and not the user's, so like a default it may be approximate.
        sandbox = await stack.enter_async_context(
            await AsyncSandbox.create(memory=MEMORY, approximate_limits=True)
        )
    box = as_async(sandbox)
    if (box.info.limits["memory"].value or _MIN_MEMORY) < _MIN_MEMORY:
        raise Unavailable(
            f"This box's memory limit is {box.info.describe_limit('memory')}, and Claude's CLI needs 256 MiB "
            f'just to start. Create it with memory="{MEMORY}".'
        )
    return box


def as_async(sandbox: object) -> AsyncSandbox:
    if not isinstance(sandbox, Sandbox | AsyncSandbox):
        raise InvalidArgument(f"sandbox must be a Sandbox or an AsyncSandbox, not {type(sandbox).__name__}.")
    return sandbox.aio


def _credentials(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name].strip() for name in (_KEY, _TOKEN, _LOGIN) if env.get(name, "").strip()}


def _checked_url(url: object) -> str:
    try:
        parts = urlsplit(url.strip()) if isinstance(url, str) else None
    except ValueError:
        parts = None
    if parts and parts.scheme in ("http", "https") and parts.hostname and not (parts.username or parts.query):
        return parts.geturl().rstrip("/")
    raise InvalidArgument(f"base_url (or {_URL}) must be like {_API}, with no user, password or query.")
