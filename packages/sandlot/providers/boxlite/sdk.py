"""BoxLite's runtimes, and its errors as sandlot's. The SDK is large, so it is loaded only to make a box."""

import asyncio
import itertools
import os
import platform
import sys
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
from ...state.owned_folder import OwnedFolder
from ..error_mapping import ErrorMapper, ResourceMissing
from ..reporting import NotSetUp

_TRANSIENT = ("network_unavailable", "upstream_unavailable")
_KINDS: dict[object, type[SandlotError]] = {
    "not_found": ResourceMissing,
    "resource_exhausted": QuotaExceeded,
    "unsupported": Unsupported,
}


def require_sdk() -> None:
    if find_spec("boxlite") is None:
        raise NotSetUp(
            "The boxlite provider's SDK is not installed. In your sandlot clone: pip install '.[boxlite]'"
        )


def require_hypervisor() -> None:
    if sys.platform == "linux" and not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise NotSetUp(
            "BoxLite needs /dev/kvm, which is missing or not yours to use. Turn on virtualization, and join "
            "that file's group."
        )
    if sys.platform != "linux" and (sys.platform, platform.machine()) != ("darwin", "arm64"):
        raise NotSetUp("BoxLite needs Linux, or a Mac with Apple silicon. On Windows, use WSL 2.")


def load() -> Any:
    require_sdk()
    import boxlite

    return boxlite


def _classify(error: Exception, message: str) -> SandlotError | None:
    if not isinstance(error, RuntimeError | TimeoutError):
        return None
    code = getattr(error, "code", None)
    if code == "config_error" and "auth" in message.lower():
        return AuthFailed(f"The BoxLite server refused the key ({message}). Check BOXLITE_API_KEY.")
    if code in ("invalid_argument", "image_pull_failed"):
        return InvalidArgument(f"BoxLite refused: {message}.")
    if code in _KINDS:
        return _KINDS[code](f"BoxLite said: {message}.")
    return ProviderError(f"BoxLite failed: {message}.", transient=code in _TRANSIENT)


calls = ErrorMapper("BoxLite", _classify, key_variables=("BOXLITE_API_KEY",))


class Runtimes:
    """Opens BoxLite's runtimes. This machine's is opened once, and kept."""

    def __init__(self) -> None:
        self._local: Any = None
        self._lock = asyncio.Lock()

    async def get(self, url: str | None, path_prefix: str | None = None) -> Any:
        """Return a server's runtime, or with no `url`, this machine's."""
        if url is None:
            require_hypervisor()
        boxlite = await in_thread(load)
        async with calls.within(None).once():
            if url is not None:
                key = boxlite.ApiKeyCredential.from_env()
                return boxlite.Boxlite.rest(boxlite.BoxliteRestOptions(url, key, path_prefix))
            async with self._lock:
                if self._local is None:
                    self._local = await _open_local(boxlite)
            return self._local


async def _open_local(boxlite: Any) -> Any:
    """Open a runtime in the first home that is free, since BoxLite lets one process use each."""
    homes = (OwnedFolder.claim(str(number), parent="boxlite") for number in itertools.count())
    home = next(filter(None, homes))
    try:
        runtime = await in_thread(lambda: boxlite.Boxlite(boxlite.Options(home_dir=str(home.path))))
        for leftover in await runtime.list_info():
            await runtime.remove(leftover.id, force=True)
    except BaseException as error:
        home.release()
        if isinstance(error, RuntimeError):
            why = _classify(error, calls.text(str(error)))
            raise Unavailable(f"BoxLite does not work on this machine. {why}") from None
        raise
    return runtime
