"""Finding the packages that a kept box installed under another version of Python than it has now."""

import logging
import re

from ...base.errors import TooLarge
from ...boxes.interface import Box
from ...model import file_replies as answers

_LIBRARY = re.compile(r"python(3\.\d{1,3})")
_DISTRIBUTION = re.compile(r"([\w.]{1,100})-([\w.!+]{1,50})\.dist-info", re.ASCII)
_MOST_LISTING = 4 << 20
_log = logging.getLogger("sandlot")


async def warn_of_lost_packages(box: Box, venv: str, version: str) -> None:
    """Name each package in `venv` that Python `version` doesn't have, until it is installed again."""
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
    """Empty if the folder can't be listed: a box may do as it likes with its files, and must still start."""
    try:
        request = {"path": folder, "apart": None, "most": 20_000}
        _, payload = await box.file_call("list", request, None, _MOST_LISTING)
    except TooLarge:
        return []
    return [answers.file_info(item).name for item in answers.items(payload)] if payload else []
