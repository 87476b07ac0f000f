"""A cassette on disk: vcrpy's YAML, with a format version of sandlot's own.

Every later release must open every earlier format. `tests/contracts/cassettes/` has a file of each.
"""

import json
import os
import secrets
from pathlib import Path
from typing import Any

import yaml
from vcr.serialize import deserialize, serialize

from sandlot import SandlotError

from ._model_server import EVENT_STREAM, Json, parse, read_event

_FORMAT = 1
_FORMAT_KEY = "sandlot_format"
RECORD_AGAIN = 'Record it again with mode="record".'


class CassetteError(SandlotError):
    """A cassette is missing or damaged, lacks a turn that was asked for, or could not be recorded."""


def as_response(status: int, content_type: str, body: str) -> Json:
    """Return a response in vcrpy's form."""
    headers = {"content-type": [content_type]}
    return {"status": {"code": status, "message": ""}, "headers": headers, "body": {"string": body}}


def load_cassette(path: Path) -> list[tuple[Any, Json]]:
    """Return each request with its response. vcrpy's own loader would read a damaged file as empty."""
    try:
        # As bytes, so that YAML goes by the BOM and not by the locale.
        exchanges = list(zip(*deserialize(path.read_bytes(), _Yaml), strict=True))
        for request, response in exchanges:
            _check_request(json.loads(request.body))
            _check_response(response)
    except FileNotFoundError:
        raise CassetteError(f'There is no cassette at {path}. Record one with mode="record".') from None
    except OSError as error:
        raise CassetteError(f"The cassette {path} can't be read: {error.strerror}.") from None
    except _TooNew:
        raise CassetteError(f"The cassette {path} is from a later release. Upgrade sandlot.") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CassetteError(
            f"The cassette {path} is damaged, or was not made by RecordedModel. {RECORD_AGAIN}"
        ) from error
    return exchanges


def save_cassette(path: Path, requests: list[Any], responses: list[Json]) -> None:
    """Replace the file in one step. vcrpy's own saver would overwrite it in place."""
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.write_bytes(serialize({"requests": requests, "responses": responses}, _Yaml).encode())
        os.replace(draft, path)
    except OSError as error:
        raise CassetteError(f"The cassette {path} can't be written: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Create the cassette's folder and check it, so that a paid recording is not lost at its end."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CassetteError(f"The folder of the cassette {path} can't be made: {error.strerror}.") from None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise CassetteError(f"The cassette {path} can't be written. Name a file in a folder of your own.")


class _TooNew(Exception):
    """The cassette has a later format than this release knows."""


class _Yaml:
    """vcrpy's serializer, with the format version added."""

    @staticmethod
    def serialize(data: Json) -> str:
        dumper = type("Dumper", (yaml.SafeDumper,), {})
        yaml.add_representer(str, _as_lines, dumper)
        # The version comes last, so a file that was cut short has none.
        return str(yaml.dump({**data, _FORMAT_KEY: _FORMAT}, Dumper=dumper, sort_keys=False))

    @staticmethod
    def deserialize(content: bytes) -> Json:
        data: Json = yaml.safe_load(content)
        if data[_FORMAT_KEY] > _FORMAT:
            raise _TooNew
        return data


def _as_lines(dumper: Any, text: str) -> Any:
    """Write multi-line text as a YAML block, so that a cassette can be reviewed as a diff."""
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)


def _check_request(outlined: Json) -> None:
    texts = [*outlined["system"]]
    for message in outlined["messages"]:
        texts += [message["role"], *message["content"]]
    if not isinstance(outlined["stream"], bool) or not all(isinstance(text, str) for text in texts):
        raise ValueError("A request is not an outline.")


def _check_response(response: Json) -> None:
    status, body = response["status"]["code"], response["body"]["string"].decode()
    (content_type,) = response["headers"]["content-type"]
    if content_type == EVENT_STREAM:
        events = [read_event(line) for line in body.split("\n") if line.startswith("data:")]
        whole = all(events) and events[-1]["type"] == "message_stop"
    else:
        whole = status != 200 or bool(parse(body))
    if not (whole and 200 <= status < 500 and content_type.isascii() and content_type.isprintable()):
        raise ValueError("An answer is not whole.")
