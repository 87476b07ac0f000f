"""The ids of cached set-ups. An id is a keyed hash of all that a set-up could have read or reached.

The key is a file in the state folder, so a box or a log that shows an id can't be used to test guesses at a
secret. Whoever reads that folder could still guess a short one. So a set-up with a short secret has a key in
its caller's memory instead, and its snapshot is deleted once that process has gone.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

from ..api.snapshot import from_record
from ..base.errors import SandlotError
from ..network import stored
from ..network.access import AccessRequest
from ..network.secret import Secret
from ..state import snapshot_records
from ..state.files import save_json
from ..state.home import state_folder, state_home
from ..state.locks import locked
from ..state.owned_folder import OwnedFolder, unowned

_SHORTEST_UNGUESSABLE = 20
_KEY_SIZE = 32
_OWNER_SIZE = 6
_ROUNDS = 20_000
_OWNERS = "setup-owners-1"
_PRIVATE_ID = re.compile(r"setup-([0-9a-f]{12})[0-9a-f]{24}")
_MIRROR_VARIABLES = re.compile(r"(?i)(pip|uv)_.*(index|index_url|links)|npm_config_.*(registry|_auth.*)")
_MIRROR_FILES = {
    "PIP_CONFIG_FILE": "~/.pip/pip.conf",
    "NETRC": "~/.netrc",
    "NPM_CONFIG_USERCONFIG": "~/.npmrc",
}
_making = threading.Lock()


def private_key(secrets: Iterable[Secret]) -> bytes | None:
    """This process's own key, if one of `secrets` is too short for the stored one."""
    if all(len(secret._value) >= _SHORTEST_UNGUESSABLE for secret in secrets):
        return None
    with _making:
        return _key_of_process(os.getpid(), state_home())


def snapshot_id(inputs: object, access: AccessRequest, key: bytes | None) -> str:
    """`key` is from `private_key`. This blocks."""
    facts = json.dumps(
        [inputs, stored.fingerprint(access), _mirrors()], sort_keys=True, default=repr
    ).encode()
    values = [secret._value for secret in sorted(access.secrets, key=lambda secret: secret.name)]
    rounds = _ROUNDS if values else 1
    digest = hashlib.pbkdf2_hmac("sha256", b"\n".join([facts, *values]), key or _stored_key(), rounds)
    return f"setup-{(key or b'')[:_OWNER_SIZE].hex()}{digest.hex()[:24]}"


def delete_unreachable(provider: str) -> None:
    """Delete the provider's set-ups whose key ended with its process. This blocks."""
    for folder in unowned(_OWNERS):
        folder.remove()
    for record in snapshot_records.records():
        match = _PRIVATE_ID.fullmatch(record["id"]) if record["provider"] == provider else None
        if match and not (state_folder(_OWNERS) / f"setup-{match[1]}").exists():
            try:
                from_record(record).delete()
            except SandlotError as error:
                logging.getLogger("sandlot").warning("The set-up %s was not deleted: %s", record["id"], error)


@functools.cache
def _key_of_process(pid: int, home: Path) -> bytes:
    """It begins with the name of a folder that stays locked for as long as this process lives."""
    owner = OwnedFolder.create("setup", parent=_OWNERS)
    return bytes.fromhex(owner.id.removeprefix("setup-")) + os.urandom(_KEY_SIZE)


def _stored_key() -> bytes:
    with locked("setup-key-1") as folder:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            if len(key := bytes.fromhex(json.loads((folder / "key.json").read_bytes()))) == _KEY_SIZE:
                return key
        key = os.urandom(_KEY_SIZE)
        save_json(folder / "key.json", key.hex())
        return key


def _mirrors() -> list[str]:
    """Where the host's pip and npm get packages, and as whom. Asking them would take longer than a box."""
    found = sorted(f"{name}={os.environ[name]}" for name in filter(_MIRROR_VARIABLES.fullmatch, os.environ))
    own = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    files = [os.environ.get(name, default) for name, default in _MIRROR_FILES.items()]
    for file in (*files, f"{own}/pip/pip.conf", f"{sys.prefix}/pip.conf", "/etc/pip.conf"):
        with contextlib.suppress(OSError):
            found.append(Path(os.path.expanduser(file)).read_bytes().hex())
    return found
