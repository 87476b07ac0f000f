"""Finding the packages that a kept box installed under another version of Python than it has now."""

import logging
import re

from ...base.errors import TooLarge
from ...boxes.interface import Box
from ...model import file_replies

_LIBRARY = re.compile(r"python(3\.\d{1,3})")
_DISTRIBUTION = re.compile(r"([\w.]{1,100})-([\w.!+]{1,50})\.dist-info", re.ASCII)
_MAX_LISTING = 4 << 20
_log = logging.getLogger("sandlot")


async def warn_of_lost_packages(box: Box, venv: str, version: str) -> None:
    """Log the packages in `venv` that are installed for another Python, and not for `version`."""
    libraries = filter(None, map(_LIBRARY.fullmatch, await _names(box, f"{venv}/lib")))
    for other in sorted({found[1] for found in libraries} - {version}):
        present, before = await _packages(box, venv, version), await _packages(box, venv, other)
        if lost := [f"{name}=={release}" for name, release in before.items() if name not in present]:
            _log.warning(
                "The box %s now has Python %s, which lacks the packages that it installed under %s. "
                "Start it from Python %s, or run in it: pip install %s",
                *(box.id, version, other, other, " ".join(lost)),
            )


async def _packages(box: Box, venv: str, version: str) -> dict[str, str]:
    names = await _names(box, f"{venv}/lib/python{version}/site-packages")
    return {found[1].lower(): found[2] for found in map(_DISTRIBUTION.fullmatch, names) if found}


async def _names(box: Box, folder: str) -> list[str]:
    """List a folder, or nothing if that fails: a box must start whatever it has done to its files."""
    try:
        request = {"path": folder, "apart": None, "most": 20_000}
        _, payload = await box.file_call("list", request, None, _MAX_LISTING)
    except TooLarge:
        return []
    return [file_replies.file_info(item).name for item in file_replies.items(payload)] if payload else []
