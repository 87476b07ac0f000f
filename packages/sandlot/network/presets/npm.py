"""`@npm`: the registries that this machine's npm uses, for npm, Yarn, pnpm and Corepack."""

import base64
import json
import os
import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from ...base.errors import Unsupported
from ...model.decoding import read_settings
from .preset import MARK, Preset
from .settings import host_of, http_urls, query

_NPM_CREDENTIAL = re.compile(r"(//.+):(_authToken|_auth|_password|username)")
_DEFAULT_HOST = "registry.npmjs.org"
# Yarn 1 takes no variable for the global file, and looks for it beside Node.
_YARN_FILES = ("/usr/etc/npmrc", "/usr/local/etc/npmrc")


def configure(preset: Preset) -> None:
    def files(output: str) -> list[str]:
        return [json.loads(output)[key] for key in ("globalconfig", "userconfig")]

    # --global leaves out a project's own .npmrc, with which a repository could widen its sandbox.
    command = ["npm", "config", "list", "--json", "--global"]
    output = query(preset, command, files) if shutil.which("npm") else _defaults()
    found = json.loads(output)
    # npm won't print credentials, nor a URL that has them, so those are read from its files.
    written = {key: value for file in files(output) for key, value in _npmrc(file).items()}
    written |= {k[11:].lower() if k[11] != "/" else k[11:]: v for k, v in os.environ.items() if _is_npm(k)}
    preset.proxy = written.get("https-proxy") or written.get("https_proxy") or written.get("proxy")
    preset.certificates += filter(None, [found.get("cafile") or written.get("cafile")])
    registries = {
        key: url for key, url in (found | written).items() if re.fullmatch(r"(@[\w.-]+:)?registry", key)
    }
    settings = {key: preset.allow(url) for key, url in registries.items() if http_urls([url])}
    for key, value in written.items():
        match = _NPM_CREDENTIAL.fullmatch(key)
        url = match and next((u for u in registries.values() if host_of(u) == host_of(f"x:{match[1]}")), None)
        if match and url and value:
            settings[key] = _add_npm_credential(preset, match[2], value, url)
    preset.files["NPM_CONFIG_GLOBALCONFIG"] = _as_npmrc(settings)
    _configure_others(preset, settings)


def _defaults() -> str:
    """What npm would say of its settings, for a host that has none on PATH."""
    given = {name.lower(): value for name, value in os.environ.items()}
    own = given.get("npm_config_userconfig") or os.path.expanduser("~/.npmrc")
    files = {"globalconfig": given.get("npm_config_globalconfig", ""), "userconfig": own}
    return json.dumps({"registry": f"https://{_DEFAULT_HOST}/", **files})


def _configure_others(preset: Preset, settings: dict[str, str]) -> None:
    """Configure the clients that do not read npm's global file."""
    main = settings.get("registry", "").rstrip("/")
    is_default = host_of(main) == _DEFAULT_HOST
    logins = [match for match in map(_NPM_CREDENTIAL.fullmatch, settings) if match]
    for_yarn = {key: value for key, value in settings.items() if key != "registry" or not is_default}
    for_yarn |= {f"{login[1]}:always-auth": "true" for login in logins}
    preset.placed |= dict.fromkeys(_YARN_FILES, f"# {MARK}\n{_as_npmrc(for_yarn)}" if for_yarn else "")
    if is_default:
        preset.allow_public(but=[_DEFAULT_HOST])
    elif main:
        variables = ("YARN_REGISTRY", "YARN_NPM_REGISTRY_SERVER", "COREPACK_NPM_REGISTRY")
        preset.env |= dict.fromkeys(variables, main)
        if main.startswith("http:"):
            preset.env["YARN_UNSAFE_HTTP_WHITELIST"] = urlsplit(main).hostname or ""
        own = {each[2]: settings[each[0]] for each in logins if host_of(f"x:{each[1]}") == host_of(main)}
        preset.env |= _login_variables(own)
    corepack = os.environ.get("COREPACK_NPM_REGISTRY", "")
    if http_urls([corepack]) and (is_default or host_of(corepack) == host_of(main)):
        preset.env["COREPACK_NPM_REGISTRY"] = preset.allow(corepack)
    # These are public keys. A mirror may sign with its own.
    preset.env |= {name: os.environ[name] for name in ["COREPACK_INTEGRITY_KEYS"] if name in os.environ}


def _login_variables(login: dict[str, str]) -> dict[str, str]:
    """The variables in which Corepack and Yarn 2 and later take the main registry's credentials."""
    if token := login.get("_authToken"):
        return {"COREPACK_NPM_TOKEN": token, "YARN_NPM_AUTH_TOKEN": token, "YARN_NPM_ALWAYS_AUTH": "true"}
    if "_auth" in login:
        # The pair is one secret, which they can send only as it is.
        return {"YARN_NPM_AUTH_IDENT": login["_auth"], "YARN_NPM_ALWAYS_AUTH": "true"}
    if not {"username", "_password"} <= login.keys():
        return {}
    user, password = login["username"], base64.b64decode(login["_password"]).decode()
    corepack = {"COREPACK_NPM_USERNAME": user, "COREPACK_NPM_PASSWORD": password}
    return corepack | {"YARN_NPM_AUTH_IDENT": f"{user}:{password}", "YARN_NPM_ALWAYS_AUTH": "true"}


def _as_npmrc(settings: dict[str, str]) -> str:
    return "".join(f"{key}={value}\n" for key, value in settings.items())


def _add_npm_credential(preset: Preset, kind: str, value: str, url: str) -> str:
    if kind in ("_authToken", "username"):
        return preset.add_credential(value, url, masked=kind != "username")
    try:
        return base64.b64encode(
            preset.add_credential(base64.b64decode(value).decode(), url).encode()
        ).decode()
    except ValueError:
        raise Unsupported(
            f"network: @npm can't use the {kind} for {host_of(url)}, which isn't base64."
        ) from None


def _is_npm(name: str) -> bool:
    return len(name) > 11 and name.lower().startswith("npm_config_")


def _npmrc(file: str) -> dict[str, str]:
    try:
        content = read_settings(Path(file).read_bytes(), file)
    except (OSError, ValueError):
        return {}
    content = re.sub(r"\$\{(\w+)\??\}", lambda match: os.environ.get(match[1], ""), content)
    pairs = (line.partition("=") for line in content.splitlines() if not line.lstrip().startswith(("#", ";")))
    return {key.strip(): value.strip().strip("\"'") for key, _, value in pairs if value}
