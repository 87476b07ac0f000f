"""What Claude's CLI needs of a box: enough memory, and the model's API with a placeholder for the key."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from sandlot import AsyncSandbox, InvalidArgument, Sandbox, Secret, Unavailable, Unsupported

from . import _clouds

MEMORY = "4GiB"
_MIN_MEMORY = 256 << 20
# A shorter key is a dummy for a local server, such as "test", which also occurs in ordinary text.
_MIN_KEY_LENGTH = 12
_API = "https://api.anthropic.com"
_KEY, _TOKEN, _LOGIN = "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"
_URL, _HEADERS = "ANTHROPIC_BASE_URL", "ANTHROPIC_CUSTOM_HEADERS"
_API_VARIABLES = (_KEY, _TOKEN, _LOGIN, _URL, _HEADERS)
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
    _keys: dict[str, str] = field(repr=False)
    """Maps each value that must stay out of the box to its variable."""

    def env(self, granted: Mapping[str, str]) -> dict[str, str]:
        """Return the agent's environment, with the `granted` placeholders in place of the keys."""
        env = {name: self.scrub(text, granted) for name, text in self._env.items()}
        env |= {secret.name: granted[secret.name] for secret in self.secrets}
        if self._headers:
            lines = (
                f"{header.name}: {header.scheme}{env[name] if header.is_credential else header.value}"
                for name, header in self._headers.items()
            )
            env[_HEADERS] = self.scrub("\n".join(lines), granted)
        return env

    def scrub(self, text: str, granted: Mapping[str, str]) -> str:
        """Replace every key in `text` with its placeholder."""
        names = [secret.name for secret in self.secrets]
        for value in sorted(self._keys, key=len, reverse=True):
            if text == value or len(value) >= _MIN_KEY_LENGTH:
                # A key that only signs has no placeholder of its own.
                name = self._keys[value] if self._keys[value] in names else names[0]
                text = text.replace(value, granted[name])
        return text

    @property
    def real_keys(self) -> list[Secret]:
        """The keys to look for in files that are about to enter the box."""
        real = (value for value in self._keys if len(value) >= _MIN_KEY_LENGTH)
        return [Secret(self._keys[value], value, self.secrets[0].hosts) for value in real]


def model_access(
    env: Mapping[str, str], api_key: str | None, base_url: str | None, *, models: Iterable[str] = ()
) -> ModelAccess:
    """Find the model's API and its credential: in the arguments, else `env`, else this process's environment.

    `env` must be the user's own, and never a project's: it can name a program that gives a cloud's login.
    `models` is any text that may name the agent's models, such as the CLI's arguments.
    """
    if api_key is not None and not (isinstance(api_key, str) and api_key.strip()):
        raise InvalidArgument("api_key must be a string that is not empty, or None.")
    # An explicit key overrides the host's choice of cloud, but not the options'.
    cloud = _clouds.chosen_cloud(env, ask_host=not api_key)
    variable = _clouds.url_variable(cloud) if cloud else _URL
    if cloud and (api_key or base_url):
        raise InvalidArgument(
            f"api_key and base_url are for Anthropic's API, but CLAUDE_CODE_USE_{cloud.upper()} is set. "
            f"Leave them out, and use {cloud}'s own variables, such as {variable}."
        )
    default = "" if cloud else _API
    url = base_url or env.get(variable) or os.environ.get(variable) or default
    url = url and _checked_url(url, variable)
    keys: dict[str, str] = {}
    if cloud:
        service = _clouds.cloud_service(cloud, env, url or None, models)
        found = _clouds.credential_values(env) | {value: name for name, value in _credentials(env).items()}
        keys = {key: name for key, name in found.items() if len(key) >= _MIN_KEY_LENGTH and key.isprintable()}
        env = {name: value for name, value in env.items() if not _is_withheld(name)}
    else:
        service = _anthropic(env, api_key, url)
    # The host's headers are for the host's gateway, and must not go to another.
    is_host_gateway = url == (os.environ.get(variable) or default).strip().rstrip("/")
    listed = _parse_headers(env.get(_HEADERS, os.environ.get(_HEADERS, "") if is_host_gateway else ""))
    headers = {f"SANDLOT_GATEWAY_HEADER_{number}": header for number, header in enumerate(listed, 1)}
    credentials = service.credentials | {
        name: header.value for name, header in headers.items() if header.is_credential
    }
    secret = partial(Secret, hosts=service.urls, paths=service.paths, methods=service.methods)
    secrets = [service.signer] if service.signer else []
    secrets += [secret(name, value, exclusive=True) for name, value in credentials.items()]
    # A gateway may need no credential. This then only lets the box make model calls there.
    secrets = secrets or [secret("SANDLOT_GATEWAY", "none")]
    keys |= {value: name for name, value in credentials.items()}
    return ModelAccess(secrets, {**_FIXED_ENV, **env, **service.env}, headers, keys)


def _anthropic(env: Mapping[str, str], api_key: str | None, url: str) -> _clouds.Service:
    given = _credentials(env) | ({_KEY: api_key.strip()} if api_key else {})
    credentials = given or _credentials(os.environ)
    if not credentials:
        raise Unsupported(
            f"No API key was found. Pass api_key=, or set {_KEY} or {_TOKEN}. A subscription login can't be "
            f"used in a box: set {_LOGIN} to a token from `claude setup-token`, {_ALTERNATIVE}."
        )
    return _clouds.Service([url], _clouds.message_paths(url), {_URL: url}, credentials)


def may_hold_key(name: str) -> bool:
    return name == _HEADERS or _is_withheld(name)


def _is_withheld(name: str) -> bool:
    return name in (_KEY, _TOKEN, _LOGIN) or _clouds.stays_on_host(name)


def split_settings(settings: str | None) -> tuple[str | None, dict[str, str]]:
    """Take the credentials out of JSON settings. Returns the rest, and the variables for `model_access`."""
    try:
        parsed = json.loads(settings or "")
        env = parsed["env"]
        found = {name: env[name] for name in env if name in _API_VARIABLES or _clouds.is_cloud_variable(name)}
        parsed["env"] = {
            name: value for name, value in env.items() if not (name in _API_VARIABLES or _is_withheld(name))
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        # A path in the box, or something for the CLI to complain of.
        return settings, {}
    return json.dumps(parsed), {name: str(value) for name, value in found.items()}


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


def _checked_url(url: object, variable: str) -> str:
    try:
        parts = urlsplit(url.strip()) if isinstance(url, str) else None
    except ValueError:
        parts = None
    if parts and parts.scheme in ("http", "https") and parts.hostname and not (parts.username or parts.query):
        return parts.geturl().rstrip("/")
    name = f"base_url (or {_URL})" if variable == _URL else variable
    raise InvalidArgument(f"{name} must be like {_API}, with no user, password or query.")
