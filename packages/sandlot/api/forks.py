"""The boxes that one `fork` made."""

from collections.abc import Sequence
from typing import Generic, Self, TypeVar

from ..base.loop import on_loop, run_sync
from ..keeper.interface import Keeper, close_all

B = TypeVar("B")


class Forks(tuple[B, ...], Generic[B]):
    """The boxes that `fork` made, as a tuple. A `with` or `async with` block closes them all at its end."""

    _keepers: Sequence[Keeper]

    def __new__(cls, boxes: Sequence[B], keepers: Sequence[Keeper]) -> Self:
        forks = super().__new__(cls, boxes)
        forks._keepers = keepers
        return forks

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await on_loop(close_all(self._keepers), cancellable=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        run_sync(self.__aexit__())
