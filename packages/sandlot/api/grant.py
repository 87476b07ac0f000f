"""The context manager that `box.grant` returns."""

from ..base.errors import InvalidArgument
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


def key_of(grant: object, box_id: str) -> str | None:
    """Check `spawn`'s `grant`, and return the key by which the keeper knows it."""
    if grant is None:
        return None
    if not isinstance(grant, Granted):
        raise InvalidArgument(
            f"grant must be what box.grant(...) returns, not a {type(grant).__name__}. "
            "Write: `with (granted := box.grant(...)): box.spawn(..., grant=granted)`."
        )
    if grant._keeper.id != box_id:
        raise InvalidArgument(f"grant is for another box, {grant._keeper.id}.")
    if not grant._keys:
        raise InvalidArgument("grant is not in force. Call spawn inside its `with` block.")
    return grant._keys[-1]
