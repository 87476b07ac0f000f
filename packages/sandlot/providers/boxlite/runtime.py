"""BoxLite's runtimes, and its errors as sandlot's. The SDK is large, so it is loaded only to make a box."""

import asyncio
import contextlib
import itertools
import os
import platform
import sys
from collections.abc import AsyncIterator
from importlib.util import find_spec
from typing import Any

from ...base.errors import (
    AuthFailed,
    InvalidArgument,
    ProviderError,
    QuotaExceeded,
    SandlotError,
    Unavailable,
    Unsupported,
)
from ...base.loop import in_thread
from ...base.printable import printable
from ...state.owned_folder import OwnedFolder

_TRANSIENT = ("network_unavailable", "upstream_unavailable")


class Missing(ProviderError):
    """BoxLite has no such box, image or process."""


_KINDS: dict[object, type[SandlotError]] = {
    "not_found": Missing,
    "resource_exhausted": QuotaExceeded,
    "unsupported": Unsupported,
}


def require_sdk() -> None:
    if find_spec("boxlite") is None:
        raise Unavailable(
            "The boxlite provider's SDK is not installed. In your sandlot clone: pip install '.[boxlite]'"
        )


def require_hypervisor() -> None:
    if sys.platform == "linux" and not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise Unavailable(
            "BoxLite needs /dev/kvm, which is missing or not yours to use. Turn on virtualization, and join "
            "that file's group."
        )
    if sys.platform != "linux" and (sys.platform, platform.machine()) != ("darwin", "arm64"):
        raise Unavailable("BoxLite needs Linux, or a Mac with Apple silicon. On Windows, use WSL 2.")


def sdk() -> Any:
    require_sdk()
    import boxlite

    return boxlite


@contextlib.asynccontextmanager
async def asking(patience: float | None = 60) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(patience):
            yield
    except TimeoutError:
        raise ProviderError(f"BoxLite gave no answer in {patience:g} s. Try again.") from None
    except RuntimeError as error:
        # Not chained, since the SDK's own words may have the key in them.
        raise _translated(error) from None


def _translated(error: RuntimeError) -> Exception:
    said, code = str(error), getattr(error, "code", None)
    if key := os.environ.get("BOXLITE_API_KEY"):
        said = said.replace(key, "***")
    said = printable(said[:600]).rstrip(".")
    if code == "config_error" and "auth" in said.lower():
        return AuthFailed(f"The BoxLite server refused the key ({said}). Check BOXLITE_API_KEY.")
    if code in ("invalid_argument", "image_pull_failed"):
        return InvalidArgument(f"BoxLite refused: {said}.")
    if code in _KINDS:
        return _KINDS[code](f"BoxLite said: {said}.")
    return ProviderError(f"BoxLite failed: {said}.", transient=code in _TRANSIENT)


class Runtimes:
    def __init__(self) -> None:
        self._local: Any = None
        self._turn = asyncio.Lock()

    async def get(self, url: str | None, path_prefix: str | None = None) -> Any:
        """A server's, or with no `url`, this machine's."""
        if url is None:
            require_hypervisor()
        boxlite = await in_thread(sdk)
        async with asking(None):
            if url is not None:
                key = boxlite.ApiKeyCredential.from_env()
                return boxlite.Boxlite.rest(boxlite.BoxliteRestOptions(url, key, path_prefix))
            async with self._turn:
                if self._local is None:
                    self._local = await _open_local(boxlite)
            return self._local


async def _open_local(boxlite: Any) -> Any:
    """BoxLite lets one process use a home at a time. So each takes the first that is free, for good."""
    homes = (OwnedFolder.claim(str(number), parent="boxlite") for number in itertools.count())
    home = next(filter(None, homes))
    try:
        runtime = await in_thread(lambda: boxlite.Boxlite(boxlite.Options(home_dir=str(home.path))))
        for leftover in await runtime.list_info():
            await runtime.remove(leftover.id, force=True)
    except BaseException as error:
        home.release()
        if isinstance(error, RuntimeError):
            raise Unavailable(f"BoxLite does not work on this machine. {_translated(error)}") from None
        raise
    return runtime
