"""Recognising files that probably hold a secret, by name or by content. A push leaves them out."""

import re

from ...guest import sync_wire as wire

MAX_SECRET_SIZE = 64 << 10
_SECRET_NAME = re.compile(
    rb"""(?isx)
    \.env (?: [._-] (?! (?:.*[._-])? (?:example|sample|template|dist|defaults) \Z ) .* )?
    | \.envrc | [._]netrc | \.pgpass | \.pypirc | \.git-credentials | \.s3cfg | \.boto | \.vault-token
    | \.?credentials\.json | application_default_credentials\.json | client_secret.*\.json | kubeconfig
    | \.dev\.vars | \.dockercfg | terraform\.tfvars
    | id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)? | \.(?:ssh|aws|azure|kube|gnupg)/
    """
)
_SECRET_ENDINGS = (b".env", b".p12", b".pfx", b".jks", b".keystore", b".ppk", b".tfstate", b".tfstate.backup")
SECRET_PATHS = (
    b".docker/config.json",
    b".config/gcloud/",
    b".config/gh/",
    b".streamlit/secrets.toml",
    b".cargo/credentials.toml",
    b".cargo/credentials",
)
_BACKUP_ENDINGS = (b"~", b"#", b".bak", b".old", b".orig", b".swp")
_SECRET_TAILS = _SECRET_ENDINGS + SECRET_PATHS
_PRIVATE_KEY = re.compile(rb'(?m)(?:^|\xef\xbb\xbf|"private_key": *")-----BEGIN [A-Z0-9 ]*PRIVATE KEY')
_REGISTRY_LOGIN = re.compile(
    rb"(?m)^[^#;\n]*(?:_authToken|_auth|_password|npmAuthToken) *[=:] *(?![\"']?\$)\S"
)
_KEY_FILES = (b".pem", b".key", b".json", b".p8", b".asc", b".txt", b".crt", b".cer")


def holds_secret(path: bytes, data: bytes) -> bool:
    """Whether a file holds a private key or a login. Code that only quotes a key, as tests do, passes."""
    if path.endswith((b".npmrc", b".yarnrc.yml")):
        return bool(_REGISTRY_LOGIN.search(data))
    if path.endswith(b"credentials") and b"aws_secret_access_key" in data:
        return True
    if path.endswith(_KEY_FILES):
        return b"PRIVATE KEY" in data and bool(_PRIVATE_KEY.search(data))
    return bool(_PRIVATE_KEY.match(data))


def is_secret_name(path: bytes, name: bytes) -> bool:
    if name.endswith(_BACKUP_ENDINGS):
        path = name = re.sub(rb"\A#|[~#]\Z|\.(bak|old|orig|swp)\Z", b"", name)
    return path.endswith(_SECRET_TAILS) or bool(_SECRET_NAME.fullmatch(name))


def has_secret_name(path: bytes) -> bool:
    """Whether a path, or a folder above it, is a likely secret by its name."""
    spelled = [path, *(parent + b"/" for parent in (path, *wire.parents(path)))]
    return any(is_secret_name(each, each[each.rfind(b"/", 0, -1) + 1 :]) for each in spelled)
