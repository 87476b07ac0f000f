"""The context manager that `box.grant` returns."""

from ..base.loop import on_loop, run_sync
from ..keeper.interface import Keeper, new_key
from ..network.access import AccessRequest


class Granted:
    """Widens a box's network policy for a `with` or `async with` block, and gives the variables."""

    def __init__(self, keeper: Keeper, access: AccessRequest) -> None:
        self._keeper = keeper
        self._access = access
        self._keys: list[str] = []

    async def __aenter__(self) -> dict[str, str]:
        key = new_key()
        self._keys.append(key)
        try:
            return await on_loop(self._keeper.grant(key, self._access))
        except BaseException:
            # A cancellation may have come just after the policy was widened.
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        await on_loop(self._keeper.revoke(self._keys.pop()), cancellable=False)

    def __enter__(self) -> dict[str, str]:
        return run_sync(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        run_sync(self.__aexit__())
