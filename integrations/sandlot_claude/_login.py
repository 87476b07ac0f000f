"""Finds the key or the cloud that the user has set up for Claude's own command."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandlot import InvalidArgument, Unsupported

from ._access import ModelAccess, model_access, split_settings

_NO_KEY = """\
Claude needs a key, which stays on this machine. Do one of these:
  With an API key:      export ANTHROPIC_API_KEY=...
  With a subscription:  run `claude setup-token`, and export CLAUDE_CODE_OAUTH_TOKEN=...
  On a cloud:           export CLAUDE_CODE_USE_BEDROCK=1, or _VERTEX or _FOUNDRY, with its usual variables"""


def users_model_access(env: Mapping[str, str], arguments: Sequence[str]) -> ModelAccess:
    """Look in `env`, then in the user's own settings for Claude, and then in this process's environment.

    A project's settings are never read here, since they could send the key elsewhere.
    """
    folder, saved = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude"), {}
    with contextlib.suppress(OSError):
        saved = _read_settings(folder / "settings.json")
    try:
        return model_access({**saved, **env}, None, None, models=arguments)
    except Unsupported as error:
        if str(error).startswith("No API key"):
            raise Unsupported(_NO_KEY) from None
        raise


def _read_settings(path: Path) -> dict[str, str]:
    text = path.read_text("utf-8-sig", "replace")
    try:
        json.loads(text)
    except ValueError as error:
        # To go on without the gateway that it names would send that gateway's key, and the code, elsewhere.
        if "ANTHROPIC_" in text or "CLAUDE_CODE_" in text:
            raise InvalidArgument(f"{path} is not valid JSON: {error}. Correct it.") from None
    return split_settings(text)[1]
