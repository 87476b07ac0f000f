"""The `packages`, `requirements` and `setup` of a box, and the id under which their result is cached.

An id is a keyed hash of all that the setup could read or reach, but for the content of files. The key is a
file in the state folder, so a box or a log that shows an id can't be used to test guesses at a secret.
Whoever reads that folder could still guess a short secret. So a setup with one uses a key in its caller's
memory instead, and its snapshot is deleted once that process has ended.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shlex
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..base.errors import InvalidArgument
from ..images.source import identify
from ..model import arguments
from ..model.spec import Spec
from ..network import stored
from ..network.access import AccessRequest
from ..project.pushes import Push
from ..providers.base import Provider
from ..state import snapshot_records
from ..state.files import save_json
from ..state.home import state_folder, state_home
from ..state.locks import locked
from ..state.owned_folder import OwnedFolder, unowned

if TYPE_CHECKING:
    from ..project.requirements import Requirements

Step = tuple[str, str | list[str]]
"""A command, after the name by which an error refers to it."""

_MIN_UNGUESSABLE = 20
_KEY_SIZE = 32
_OWNER_SIZE = 6
_ROUNDS = 20_000
OWNERS = "setup-owners-1"
_PRIVATE_ID = re.compile(r"setup-([0-9a-f]{12})[0-9a-f]{24}(?:[0-9a-f]{8})?")
_MIRROR_VARIABLES = re.compile(r"(?i)(pip|uv)_.*(index|index_url|links)|npm_config_.*(registry|_auth.*)")
_MIRROR_FILES = {
    "PIP_CONFIG_FILE": "~/.pip/pip.conf",
    "NETRC": "~/.netrc",
    "NPM_CONFIG_USERCONFIG": "~/.npmrc",
}
_key_lock = threading.Lock()


@dataclass(frozen=True)
class Recipe:
    """What to install and run in a new box before it is handed over."""

    packages: tuple[str, ...]
    command: str | list[str] | None
    access: AccessRequest
    """`network` and `secrets` as they were given. They are only hashed into the id."""
    key: bytes | None = field(default=None, repr=False)
    """The caller's in-memory key, which a kept box's keeper must use too."""
    requirements: "Requirements | None" = None
    before: tuple[Step, ...] = ()
    """Commands that run first, such as a devcontainer's."""
    not_before: float = 0.0
    """A result that was cached before this time is built again."""

    @property
    def runs_commands(self) -> bool:
        """Whether it does more than call pip."""
        return bool(self.command or self.before)

    @property
    def sees_files(self) -> bool:
        """Whether it may read pushed files. Packages from an index need none."""
        paths = any(re.search(r"^\.|/|\.(whl|gz|zip)\b", name) for name in self.packages)
        return self.runs_commands or paths or bool(self.requirements and self.requirements.local)

    def steps(self) -> list[Step]:
        """The commands to run, in order."""
        pip = ["pip", "install", "--no-cache-dir"]
        steps = list(self.before)
        if self.requirements:
            steps += [("requirements", [*pip, *each]) for each in self.requirements.installs]
        if self.packages:
            steps.append(("packages", [*pip, *self.packages]))
        return [*steps, ("setup", self.command)] if self.command else steps

    def text(self) -> str:
        """The user's commands as one script, to look for the names of files in."""
        commands = [*(command for _, command in self.before), self.command or "", list(self.packages)]
        return "\n".join(each if isinstance(each, str) else shlex.join(each) for each in commands)

    def project(self, pushes: Sequence[Push]) -> str:
        """A hash of the paths that tell one project from another, or "" if there are none. This blocks."""
        paths = [os.path.realpath(push.local) for push in pushes]
        paths = paths or (self.requirements.given if self.requirements else [])
        return hashlib.sha256(repr(paths).encode()).hexdigest() if paths else ""

    def family(self, provider: Provider, spec: Spec, pushes: Sequence[Push] = ()) -> str:
        """Compute the start that the ids of its cached snapshots have in common. This blocks."""
        inputs: dict[str, object] = {
            "packages": sorted(self.packages),
            "command": [self.before, self.command],
            "requirements": self.requirements and self.requirements.given,
            "pushes": [(os.path.realpath(push.local), push.remote, push.git) for push in pushes],
            "python": sys.version_info[:2],
            # What apt has upgraded must not lie over another release's /usr.
            "system": None if spec.image else _release(),
            "workdir": spec.workdir,
            "user": spec.user,
            "provider": [provider.name, provider.snapshot_scope(spec)],
            "options": {name: value for name, value in spec.options.items() if name not in ("pull", "lease")},
            # A command or a requirements file may read any variable, and pip only its own.
            "env": {
                name: value
                for name, value in spec.env.items()
                if self.sees_files or self.requirements or name.startswith("PIP_") or name == "PATH"
            },
            "mounts": {target: str(source) for target, source in spec.mounts.items()},
            "start": [spec.snapshot, spec.image],
        }
        if spec.built:
            inputs["built"] = spec.built
        if spec.tools:
            from ..toolchains.settings import identity

            inputs["tools"] = identity(spec.tools)
        if spec.image and os.path.isabs(spec.image):
            inputs["image"] = identify(spec.image).stamp()
        if provider.billed:
            # A service's snapshot fixes the size of the boxes that start from it.
            inputs["limits"] = dict(spec.limits)
        access = stored.fingerprint(self.access)
        facts = json.dumps([inputs, access, _mirrors()], sort_keys=True, default=repr)
        values = [secret._value for secret in sorted(self.access.secrets, key=lambda secret: secret.name)]
        message, rounds = b"\n".join([facts.encode(), *values]), _ROUNDS if values else 1
        digest = hashlib.pbkdf2_hmac("sha256", message, self.key or _stored_key(), rounds)
        return f"setup-{(self.key or b'')[:_OWNER_SIZE].hex()}{digest.hex()[:24]}"


def make_recipe(
    packages: object,
    setup: object,
    access: AccessRequest,
    *,
    requirements: "Requirements | None" = None,
    before: Iterable[Step] = (),
    rebuild: object = False,
) -> Recipe | None:
    """Check the `packages`, `setup` and `rebuild` arguments. Returns None if there is nothing to do."""
    given = [packages] if isinstance(packages, str) else [] if packages is None else packages
    if not isinstance(given, Iterable):
        raise InvalidArgument(f"packages must be a list of names, not {packages!r:.80}.")
    names = tuple(arguments.text("An entry in packages", name).strip() for name in given)
    if wrong := [name for name in names if not name or name.startswith("-")]:
        raise InvalidArgument(f"packages: {wrong[0]!r} is not a package. For pip's options, use setup.")
    try:
        command = arguments.command(setup) if setup else None
    except InvalidArgument as error:
        raise InvalidArgument(f"setup: {error}") from None
    since = arguments.rebuild(rebuild)
    recipe = Recipe(
        names, command, access, None, requirements, tuple(before), since.timestamp() if since else 0
    )
    if not recipe.steps():
        return None
    if all(len(secret._value) >= _MIN_UNGUESSABLE for secret in access.secrets):
        return recipe
    with _key_lock:
        return replace(recipe, key=_key_of_process(os.getpid(), state_home()))


def unreachable_snapshots(provider: str) -> Iterator[str]:
    """Yield the ids of the provider's cached setups whose key ended with its process. This blocks."""
    for folder in unowned(OWNERS):
        folder.remove()
    for record in snapshot_records.records():
        match = _PRIVATE_ID.fullmatch(record["id"]) if record["provider"] == provider else None
        if match and not (state_folder(OWNERS) / f"setup-{match[1]}").exists():
            yield record["id"]


@functools.cache
def _key_of_process(pid: int, home: Path) -> bytes:
    """Make an in-memory key. It begins with the name of a folder that is locked while this process lives."""
    owner = OwnedFolder.create("setup", parent=OWNERS)
    return bytes.fromhex(owner.id.removeprefix("setup-")) + os.urandom(_KEY_SIZE)


def _stored_key() -> bytes:
    with locked("setup-key-1") as folder:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            key = bytes.fromhex(json.loads((folder / "key.json").read_bytes()))
            if len(key) == _KEY_SIZE:
                return key
        key = os.urandom(_KEY_SIZE)
        save_json(folder / "key.json", key.hex())
        return key


def _release() -> list[str | None]:
    import platform

    with contextlib.suppress(OSError):
        return [platform.freedesktop_os_release().get(name) for name in ("ID", "VERSION_ID")]
    return []


def _mirrors() -> list[str]:
    """The settings for the host's mirrors, as files and variables. Asking pip and npm is too slow."""
    from ..network import presets

    found = sorted(f"{name}={os.environ[name]}" for name in filter(_MIRROR_VARIABLES.fullmatch, os.environ))
    own = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    files = [os.environ.get(name, default) for name, default in _MIRROR_FILES.items()]
    for file in (*files, f"{own}/pip/pip.conf", f"{sys.prefix}/pip.conf", "/etc/pip.conf"):
        with contextlib.suppress(OSError):
            found.append(Path(os.path.expanduser(file)).read_bytes().hex())
    return found + presets.mirror_settings()
