"""Bedrock, Vertex and Foundry: from the CLI's own variables, where it will call and with which credential."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote, urlsplit

from sandlot import InvalidArgument, Secret, Unavailable, Unsupported

TOKEN = "ANTHROPIC_AUTH_TOKEN"
_AWS_KEY = "AWS_BEARER_TOKEN_BEDROCK"
_FOUNDRY_KEY, _FOUNDRY_TOKEN = "ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_AUTH_TOKEN"
_OTHER_SERVICES = ("MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")
# What the vendors' libraries read. The options' HOME or PATH are the box's, and must not reach them.
_VENDOR = re.compile(r"(AWS|GOOGLE|GCLOUD|GCE|CLOUDSDK|AZURE)_.*")
_CREDENTIAL = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION|SECURITY|CONTAINER_AUTHORIZATION)_TOKEN)"
    rf"|AZURE_(CLIENT_SECRET|.*PASSWORD)|{_AWS_KEY}|{_FOUNDRY_KEY}|{_FOUNDRY_TOKEN}|{TOKEN}"
)
_HOST_FILE = re.compile(
    r"(AWS|AZURE)_.*_(FILE|PATH|DIR|BUNDLE)|GOOGLE_APPLICATION_CREDENTIALS|CLOUDSDK_CONFIG"
)
_PROFILES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
# Each cloud has its own ids for models, so these are taken from the host along with its choice of cloud.
_MODEL_SETTING = re.compile(
    r"ANTHROPIC_(MODEL|(DEFAULT_[A-Z]+|SMALL_FAST)_MODEL.*|BEDROCK_(REGION_PREFIX|SERVICE_TIER))"
    r"|VERTEX_REGION_.*|CLAUDE_CODE_(SUBAGENT_MODEL|DISABLE_EXPERIMENTAL_BETAS)|DISABLE_PROMPT_CACHING.*"
)
_CLOUD_SETTING = re.compile(
    r"CLAUDE_CODE_(USE|SKIP)_(BEDROCK|VERTEX|FOUNDRY)(_AUTH)?|ANTHROPIC_(BEDROCK|VERTEX|FOUNDRY)_.*"
    rf"|CLOUD_ML_REGION|CLAUDE_CODE_USE_({'|'.join(_OTHER_SERVICES)})"
)
_MODEL_NAME = re.compile(r"(ANTHROPIC|CLAUDE_CODE_SUBAGENT)_(.*_)?MODEL")
_AREAS = ("global", "us", "us-gov", "ca", "eu", "apac", "au", "in", "jp")
_ARN = re.compile(r"arn:aws[a-z-]*:(?:bedrock|sagemaker):[a-z0-9-]*:\d*:[a-z-]+/[\w.:/-]+", re.ASCII)
_LABEL = re.compile(r"[a-z0-9][a-z0-9-]{0,62}", re.ASCII | re.IGNORECASE)
_PROJECT = re.compile(r"[a-z0-9][a-z0-9.:-]{0,127}")


@dataclass
class Service:
    """An API that serves the model, and how the CLI in a box is made to use it."""

    urls: list[str]
    paths: list[str]
    """Those of model calls."""
    env: dict[str, str]
    credentials: dict[str, str]
    """Keys, each under the variable in which the CLI gets its placeholder."""
    signer: Secret | None = None
    methods: tuple[str, ...] = ("POST",)


def is_on(value: str | None) -> bool:
    return (value or "").strip().lower() in ("1", "true", "yes", "on")


def chosen_cloud(env: Mapping[str, str], *, ask_host: bool) -> str | None:
    """Return the cloud that `env` turns on, or else the one that this process's environment does."""
    for source in (env, {**os.environ, **env}) if ask_host else (env,):
        switches = {name: f"CLAUDE_CODE_USE_{name.upper()}" for name in (*_OTHER_SERVICES, *_CLOUDS)}
        chosen = [name for name, switch in switches.items() if is_on(source.get(switch))]
        if chosen and chosen[0] in _OTHER_SERVICES:
            raise Unsupported(
                f"{switches[chosen[0]]} is set, but in a box only Anthropic's API, Bedrock, Vertex and "
                "Foundry work. Keep the agent on the host, with with_sandbox_tools."
            )
        if len(chosen) > 1:
            raise InvalidArgument(f"{' and '.join(map(switches.__getitem__, chosen))} are set. Choose one.")
        if chosen:
            return chosen[0]
    return None


def url_variable(cloud: str) -> str:
    return f"ANTHROPIC_{cloud.upper()}_BASE_URL"


def is_cloud_variable(name: str) -> bool:
    """Whether the variable has a part in choosing a cloud, its models or its login."""
    return any(pattern.fullmatch(name) for pattern in (_VENDOR, _MODEL_SETTING, _CLOUD_SETTING))


def stays_on_host(name: str) -> bool:
    """Whether the variable is a credential, or names one of the host's files or profiles."""
    return _is_login(name) or bool(_HOST_FILE.fullmatch(name))


def credential_values(env: Mapping[str, str]) -> dict[str, str]:
    """Return the clouds' credentials in `env` and in this process's environment, each with its variable."""
    found = (*os.environ.items(), *env.items())
    return {value.strip(): name for name, value in found if _CREDENTIAL.fullmatch(name)}


def cloud_service(cloud: str, env: Mapping[str, str], base_url: str | None, models: Iterable[str]) -> Service:
    """Describe `cloud`, from `env` and else this process's environment. `base_url` has been checked."""
    # A login in `env` replaces the host's. A mixture of the two would be nobody's.
    own = [name for name in env if _is_login(name) and name != TOKEN and env[name].strip()]
    host = {name: value for name, value in os.environ.items() if not (own and _is_login(name))}
    given = {name: value for name, value in env.items() if is_cloud_variable(name) or name == TOKEN}
    variables = {name: value for name, value in (host | given).items() if value.strip()}
    settings = {name: value for name, value in variables.items() if _MODEL_SETTING.fullmatch(name)}
    service = _CLOUDS[cloud](_Settings(cloud, variables), base_url, [*models, *settings.values()])
    service.env = {**settings, **service.env, f"CLAUDE_CODE_USE_{cloud.upper()}": "1"}
    if base_url:
        service.env[url_variable(cloud)] = base_url
    return service


def _is_login(name: str) -> bool:
    return name in _PROFILES or bool(_CREDENTIAL.fullmatch(name))


@dataclass
class _Settings:
    """The variables that describe one cloud."""

    cloud: str
    variables: dict[str, str]

    def first(self, *names: str, like: re.Pattern[str] = _LABEL) -> str | None:
        """Return the first of these that is set. It is checked, since it becomes part of a URL."""
        for name in names:
            if value := self.variables.get(name, "").strip():
                if not like.fullmatch(value):
                    raise InvalidArgument(f"{name}={value!r:.80} is not a name that {self.cloud} uses.")
                return value
        return None

    def authorize(self, service: Service, keys: list[str], placeholder: str, *arguments: str) -> Service:
        """Give `service` the first of `keys` that is set, or else a signer."""
        skip = f"CLAUDE_CODE_SKIP_{self.cloud.upper()}_AUTH"
        key = next((name for name in keys if name in self.variables), None)
        if key:
            service.credentials[key] = self.variables[key].strip()
        elif is_on(self.variables.get(skip)):
            # A gateway has the cloud's credentials. It may want a token of its own, or a header, or nothing.
            service.env[skip] = "1"
            if TOKEN in self.variables:
                service.credentials[TOKEN] = self.variables[TOKEN].strip()
            elif self.cloud == "Foundry":
                # The CLI would send this itself, and beside a gateway's header it would count as foreign.
                service.credentials[TOKEN] = "skip-foundry-auth"
        else:
            self.require_library()
            command = [
                sys.executable,
                "-P",
                str(Path(__file__).with_name("_signer.py")),
                self.cloud,
                *arguments,
            ]
            env = {
                name: os.path.abspath(os.path.expanduser(value)) if _HOST_FILE.fullmatch(name) else value
                for name, value in self.variables.items()
            }
            service.env[skip] = "0"
            service.signer = Secret.from_signer(
                placeholder, command, service.urls, env=env, paths=service.paths, methods=service.methods
            )
        return service

    def require_library(self) -> None:
        modules = {"Bedrock": ["botocore"], "Vertex": ["google.auth", "requests"]}
        try:
            found = all(map(find_spec, modules.get(self.cloud, ["azure.identity"])))
        except ImportError:
            found = False
        if not found:
            extra = self.cloud.lower()
            raise Unavailable(
                f"A login for {self.cloud} needs sandlot's {extra} extra. "
                f"In your sandlot clone: pip install '.[{extra}]'"
            )


def _bedrock(settings: _Settings, base_url: str | None, models: list[str]) -> Service:
    region = settings.first("AWS_REGION", "AWS_DEFAULT_REGION") or _profile_region(settings) or "us-east-1"
    regions = dict.fromkeys([region, settings.first("ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION") or region])
    urls = [
        f"https://{api}.{each}.amazonaws.com" for each in regions for api in ("bedrock-runtime", "bedrock")
    ]
    root = urlsplit(base_url or "").path
    # An ARN can name another account's model, so only those that the user has named are allowed.
    arns = dict.fromkeys(arn for text in models for arn in _ARN.findall(text))
    spelled = [quote(arn, safe=safe) for arn in arns for safe in (":", "")]
    actions = ("invoke", "invoke-with-response-stream", "count-tokens")
    ids = [*_bedrock_ids(settings, models), *spelled]
    paths = [f"POST {root}/model/{model}/{action}" for model in ids for action in actions]
    # The CLI looks up the models' ids there.
    paths += [f"GET {root}/inference-profiles{end}" for end in ("", *(f"/{arn}" for arn in spelled))]
    service = Service([base_url] if base_url else urls, paths, {"AWS_REGION": region}, {})
    service.methods = ("GET", "POST")
    return settings.authorize(service, [_AWS_KEY], _AWS_KEY, region)


def _bedrock_ids(settings: _Settings, models: list[str]) -> list[str]:
    """Return patterns for the models' ids. Other makers' models can be told to read from the user's S3."""
    if is_on(settings.variables.get("CLAUDE_CODE_SKIP_BEDROCK_AUTH")) and _AWS_KEY not in settings.variables:
        return ["*"]
    named = [area for text in models for area in re.findall(r"\b([a-z-]{2,10})\.anthropic\.", text)]
    areas = [*_AREAS, *named, *filter(None, [settings.first("ANTHROPIC_BEDROCK_REGION_PREFIX")])]
    # A gateway may have names of its own.
    own = [value for name, value in settings.variables.items() if _MODEL_NAME.fullmatch(name)]
    own = [quote(value.strip().removesuffix("[1m]"), safe=":@") for value in own]
    return list(dict.fromkeys(["anthropic.*", *(f"{area}.anthropic.*" for area in areas), *own]))


def _profile_region(settings: _Settings) -> str | None:
    path = os.path.expanduser(settings.variables.get("AWS_CONFIG_FILE", "~/.aws/config"))
    if not os.path.isfile(path):
        return None
    # botocore would do, but an API key needs no botocore.
    import configparser

    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, ValueError):
        raise InvalidArgument(f"{path} can't be read as AWS's config. Mend it, or set AWS_REGION.") from None
    profile = next(filter(None, map(settings.variables.get, _PROFILES)), "default")
    sections = [name for name in parser if re.sub(r"^profile\s+|[\"']", "", name).strip() == profile]
    found = {f"region in {path}": parser[name].get("region", "") for name in sections}
    return _Settings(settings.cloud, found).first(*found)


def _vertex(settings: _Settings, base_url: str | None, _: list[str]) -> Service:
    names = ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT")
    project = settings.first(*names, like=_PROJECT) or _key_project(settings)
    if not project:
        raise InvalidArgument(f"Vertex needs a project. Set {names[0]}.")
    region = settings.first("CLOUD_ML_REGION") or "us-east5"
    others = [settings.first(name) for name in settings.variables if name.startswith("VERTEX_REGION_")]
    regions = list(dict.fromkeys([region, *filter(None, others)]))
    root = urlsplit(base_url).path if base_url else "/v1"
    paths = [
        f"{root}/projects/{project}/locations/{each}/publishers/anthropic/models/*:{action}"
        for each in regions
        for action in ("rawPredict", "streamRawPredict")
    ]
    urls = [base_url] if base_url else list(map(_vertex_url, regions))
    service = settings.authorize(Service(urls, paths, {}, {}), [], TOKEN)
    # This is how the CLI comes to send a token that it is given.
    service.env |= {"CLAUDE_CODE_SKIP_VERTEX_AUTH": "1", "CLOUD_ML_REGION": region, names[0]: project}
    return service


def _vertex_url(region: str) -> str:
    if region in ("us", "eu"):
        return f"https://aiplatform.{region}.rep.googleapis.com"
    return f"https://{'' if region == 'global' else f'{region}-'}aiplatform.googleapis.com"


def _key_project(settings: _Settings) -> str | None:
    """Return the project of the service account whose key is in use, if one is."""
    try:
        path = Path(settings.variables["GOOGLE_APPLICATION_CREDENTIALS"]).expanduser()
        project = json.loads(path.read_bytes())["project_id"]
        return project if _PROJECT.fullmatch(project) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _foundry(settings: _Settings, base_url: str | None, _: list[str]) -> Service:
    resource = None if base_url else settings.first("ANTHROPIC_FOUNDRY_RESOURCE")
    if not (base_url or resource):
        raise InvalidArgument("Foundry needs ANTHROPIC_FOUNDRY_RESOURCE or ANTHROPIC_FOUNDRY_BASE_URL.")
    url = base_url or f"https://{resource}.services.ai.azure.com/anthropic"
    # The CLI refuses to have both.
    service = Service([url], message_paths(url), {"ANTHROPIC_FOUNDRY_RESOURCE": resource or ""}, {})
    return settings.authorize(service, [_FOUNDRY_TOKEN, _FOUNDRY_KEY], _FOUNDRY_TOKEN)


def message_paths(url: str) -> list[str]:
    root = urlsplit(url).path
    return [f"{root}/v1/messages", f"{root}/v1/messages/count_tokens"]


_CLOUDS: dict[str, Callable[[_Settings, str | None, list[str]], Service]] = {
    "Bedrock": _bedrock,
    "Vertex": _vertex,
    "Foundry": _foundry,
}
