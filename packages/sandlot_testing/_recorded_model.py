"""A server that records a run's model traffic once, and from then on replays it."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from sandlot import InvalidArgument

from ._loopback import Response
from ._matching import Matcher
from ._model_server import ModelServer
from ._recording import Recorder, Upstream
from ._replaying import Player
from ._script import Request
from ._scrubbing import Scrubber


class RecordedModel(ModelServer):
    """A local server that records Claude's answers once, and then replays them. Tools run for real.

    Use it in a `with` block, and give its `url` and `api_key` to your client. A request gets the answer that
    was recorded for the same prompts and earlier turns, whatever the tools printed.

    Args:
        cassette: The YAML file that holds the recording.
        mode: "replay" reads no key and makes no request. "record" passes requests on to the API, and
            replaces the cassette if every turn was answered and the block ends without an exception.
        api_key: The real key, for recording. By default `ANTHROPIC_API_KEY` or `ANTHROPIC_AUTH_TOKEN`.
            Clients don't get it: the attribute `api_key` is a dummy.
        base_url: The real API, for recording. By default `ANTHROPIC_BASE_URL`, or else Anthropic's.
        scrub: More values to keep out of the cassette, each of six characters or more.
        ignore: Regular expressions for parts of prompts that may differ from the recording.
        match_system: False lets the system prompt differ, as it may after a framework's upgrade.

    Raises:
        CassetteError: On entering the block, if the cassette is missing or damaged. On leaving it, if the
            recording failed or a request had no recorded answer. The message says what changed.

    Example:
        ```python
        with RecordedModel("tests/primes.yaml") as model:
            chat = ChatAnthropic(model="claude-sonnet-5-6", base_url=model.url, api_key=model.api_key)
        ```
    """

    def __init__(
        self,
        cassette: str | os.PathLike[str],
        *,
        mode: Literal["replay", "record"] = "replay",
        api_key: str | None = None,
        base_url: str | None = None,
        scrub: Iterable[str] = (),
        ignore: Iterable[str | re.Pattern[str]] = (),
        match_system: bool = True,
    ) -> None:
        super().__init__("recorded-model-dummy-key")
        if mode not in ("replay", "record"):
            raise InvalidArgument(f'mode must be "replay" or "record", not {mode!r}.')
        self._scrub = [scrub] if isinstance(scrub, str) else list(scrub)
        if not all(isinstance(value, str) and len(value) >= 6 for value in self._scrub):
            raise InvalidArgument("scrub must be a list of strings, each of six characters or more.")
        patterns = [ignore] if isinstance(ignore, str | re.Pattern) else ignore
        try:
            self._matcher = Matcher(patterns, match_system=match_system)
        except (re.error, TypeError) as error:
            raise InvalidArgument(f"ignore must be a list of regular expressions: {error}.") from None
        self._path = Path(cassette).expanduser().resolve()
        self._connect = (lambda: Upstream(api_key, base_url)) if mode == "record" else None
        self._cleanup = contextlib.ExitStack()
        self._source: Player | Recorder

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        with self._cleanup:
            super().__exit__(kind, *rest)
            if kind is None:
                self._source.finish()

    def _prepare(self) -> None:
        scrubber = Scrubber(self._scrub)
        if self._connect is None:
            self._source = Player(self._path, self._matcher, scrubber)
        else:
            upstream = self._cleanup.enter_context(contextlib.closing(self._connect()))
            self._source = Recorder(self._path, upstream, scrubber)

    def _answer(self, request: Request, target: str) -> Response:
        return self._source.answer(request, target)
