"""`launch`: run the user's own SDK script in a box."""

import dataclasses
import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from sandlot import (
    AsyncSandbox,
    CommandFailed,
    InvalidArgument,
    Result,
    Sandbox,
    Secret,
    TooLarge,
    internal,
    run_sync,
)

from . import _bootstrap
from ._access import model_access, open_box
from ._bootstrap import OnOutput

StrPath = str | os.PathLike[str]

_ENTRY_POINTS = ("__main__.py", "main.py", "agent.py")
# Built for the host, and large. They are not always in a .gitignore.
_EXCLUDED = (".venv/", "venv/", "node_modules/", "__pycache__/")
_MAX_BYTES = 256 << 20
_MAX_FILES = 10_000


@dataclass(frozen=True, kw_only=True, repr=False)
class LaunchResult(Result):
    """The `Result` of a launched script, with the files that it produced."""

    outputs: Mapping[str, bytes] = field(default_factory=dict)
    """The content of each file that was asked for, by its path. Nothing is written on the host."""


async def alaunch(
    script: StrPath,
    *,
    sandbox: Sandbox | AsyncSandbox | None = None,
    args: Sequence[str] = (),
    requirements: Sequence[str] | StrPath = (),
    secrets: Iterable[Secret] = (),
    outputs: Sequence[str] = (),
    timeout: float | timedelta | None = None,
    on_output: OnOutput | None = None,
    api_key: str | None = None,
    base_url: str | None = None,
) -> LaunchResult:
    """The async form of `launch`. Here `on_output` may also be async."""
    root, entry = _find_script(script)
    if isinstance(args, str):
        raise InvalidArgument("args must be a list of strings, not one string.")
    access = model_access({}, api_key, base_url)
    others = [secrets] if isinstance(secrets, Secret) else list(secrets)
    output_paths = [outputs] if isinstance(outputs, str | os.PathLike) else list(outputs or ())
    on_output = on_output or _bootstrap.print_chunk
    async with AsyncExitStack() as stack:
        box = await open_box(stack, sandbox)
        # This checks the secrets, so that a mistake in them is found before the slow part.
        granting = box.grant(secrets=[*access.secrets, *others])
        await _push_script(box, root, [*access.real_keys, *others])
        wanted = await _pip_arguments(box, root, requirements)
        # Before the secrets are granted: what pip runs gets neither them nor the model.
        with internal("install Claude's SDK and the requirements"):
            await _bootstrap.provide_sdk(box, wanted, on_output)
        await _bootstrap.write_settings(box)
        async with granting as granted:
            command = ["python", f"./{entry}", *(access.scrub(str(word), granted) for word in args)]
            result = await box.run(command, env=access.env(granted), timeout=timeout, on_output=on_output)
        with internal("read the outputs"):
            contents, missing = await _read_outputs(box, output_paths)
    fields = {each.name: getattr(result, each.name) for each in dataclasses.fields(result)}
    launched = LaunchResult(**fields, outputs=contents)
    if missing and result.ok:
        raise CommandFailed(
            f"The script succeeded, but made no {missing[0]!r}, which is in outputs.", launched
        )
    return launched


def launch(
    script: StrPath,
    *,
    sandbox: Sandbox | AsyncSandbox | None = None,
    args: Sequence[str] = (),
    requirements: Sequence[str] | StrPath = (),
    secrets: Iterable[Secret] = (),
    outputs: Sequence[str] = (),
    timeout: float | timedelta | None = None,
    on_output: OnOutput | None = None,
    api_key: str | None = None,
    base_url: str | None = None,
) -> LaunchResult:
    """Run your own Claude Agent SDK script in a box, which gets only a placeholder for the key.

    Args:
        script: A Python file, or a folder with a `__main__.py`, `main.py` or `agent.py`. It is pushed to
            the box's working folder, without ignored files and likely secrets.
        sandbox: The box to run in. By default one with 4 GiB of memory is created, and destroyed afterwards.
        args: The script's arguments.
        requirements: Packages for pip, or the path of a requirements file. A folder's own
            `requirements.txt` is used too. The box can reach `"@pip"` only while they are installed.
        secrets: More secrets, granted while the script runs.
        outputs: Files or folders in the box to return in the result's `outputs`.
        timeout: Seconds that the script may take. By default there is no limit.
        on_output: Called with every `Chunk` of output, pip's too. By default they are printed.
        api_key: By default from the environment.
        base_url: The API's or a gateway's URL. By default `ANTHROPIC_BASE_URL`, or else Anthropic's.

    Returns:
        How the script ended, and its outputs. A script that fails does not raise.

    Raises:
        CommandFailed: pip failed, or the script succeeded without creating one of `outputs`.
        InvalidArgument: `script` does not exist, or contains the value of a secret.
        TooLarge: `script` or `outputs` is over 256 MiB.
    """
    # The parameters are the same, and there are no other locals.
    return run_sync(alaunch(**locals()))


def _find_script(script: StrPath) -> tuple[Path, str]:
    """Return the file or folder to push, and the name of the file to run."""
    root = Path(script).expanduser()
    if os.path.isfile(root):
        return root, root.name
    if not os.path.isdir(root):
        raise InvalidArgument(f"script={str(script)[:200]!r} is not a file or a folder on the host.")
    if entry := next((name for name in _ENTRY_POINTS if os.path.isfile(root / name)), None):
        return root, entry
    raise InvalidArgument(f"script={str(root)!r} has none of {', '.join(_ENTRY_POINTS)}. Add one.")


async def _push_script(box: AsyncSandbox, root: Path, secrets: Sequence[Secret]) -> None:
    planned = await box.push(root, exclude=_EXCLUDED, overwrite=True, dry_run=True)
    if planned.size > _MAX_BYTES:
        raise TooLarge(f"{root} holds over 256 MiB. Give the box large data with mounts or push.")
    _require_no_secret(root, planned.copied, secrets)
    await box.push(root, exclude=_EXCLUDED, overwrite=True)


def _require_no_secret(root: Path, names: list[str], secrets: Sequence[Secret]) -> None:
    paths = [root / name for name in names if not (root / name).is_symlink()] if root.is_dir() else [root]
    for path in paths:
        content = path.read_bytes()
        if secret := next((each for each in secrets if each.is_in(content)), None):
            raise InvalidArgument(
                f"{path} holds the value of {secret.name}, which must not enter the box. "
                "Take it out, and read that variable instead."
            )


async def _pip_arguments(box: AsyncSandbox, root: Path, requirements: Sequence[str] | StrPath) -> list[str]:
    """Return pip's arguments. Requirements files are passed whole, since pip reads any encoding."""
    arguments = ["--requirement=requirements.txt"] if (root / "requirements.txt").is_file() else []
    if isinstance(requirements, str) and not requirements.endswith(".txt"):
        requirements = [requirements]
    if isinstance(requirements, str | os.PathLike):
        name = "/tmp/sandlot-requirements.txt"
        await box.push(requirements, name)
        requirements = [f"--requirement={name}"]
    return [*arguments, *requirements]


async def _read_outputs(box: AsyncSandbox, names: Sequence[str]) -> tuple[dict[str, bytes], list[str]]:
    contents: dict[str, bytes] = {}
    missing, bytes_left = [], _MAX_BYTES
    wanted = [(os.fspath(name), True) for name in names]
    for name, named in wanted:
        if not await box.files.exists(name):
            missing.append(name)
            continue
        info = await box.files.stat(name)
        if info.is_dir and (named or not info.is_symlink):
            # Only the last part of each name is taken from the box, so that none can lead elsewhere.
            entries = [
                entry.name for entry in await box.files.list(name) if entry.name not in ("", ".", "..")
            ]
            wanted += [(posixpath.join(name, entry), False) for entry in entries]
        elif info.is_file:
            contents[name] = await box.files.read(name, length=bytes_left) if info.size <= bytes_left else b""
            bytes_left -= max(info.size, len(contents[name]))
        if bytes_left < 0 or len(wanted) > _MAX_FILES:
            raise TooLarge(
                f"outputs come to over {_MAX_FILES:,} files or 256 MiB. Pass a sandbox, and use its files."
            )
    return contents, missing
