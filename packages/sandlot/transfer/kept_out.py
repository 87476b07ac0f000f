"""Secrets that no push may carry into a box."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Protocol

from ..base.errors import InvalidArgument
from .paths import quoted


class Searchable(Protocol):
    """What a push needs of a `Secret`."""

    @property
    def name(self) -> str: ...

    def is_in(self, data: bytes) -> bool: ...


KEPT_OUT: ContextVar[tuple[Searchable, ...]] = ContextVar("kept_out", default=())


@contextlib.contextmanager
def keep_out(secrets: Iterable[Searchable]) -> Iterator[None]:
    """Have each push that starts in this block raise `InvalidArgument` rather than send one of `secrets`.

    That includes the pushes of `Sandbox.create`. Files of up to 8 MiB are searched as they are sent, so
    compressed data, such as git's history, is not. Use a plain `with`, also in async code.

    Args:
        secrets: Each is a `Secret`, whose value is looked for.
    """
    token = KEPT_OUT.set((*KEPT_OUT.get(), *secrets))
    try:
        yield
    finally:
        KEPT_OUT.reset(token)


def require_absent(secrets: Iterable[Searchable], path: bytes, content: bytes) -> None:
    for secret in secrets:
        if secret.is_in(content):
            raise InvalidArgument(
                f"{quoted([path])} holds the value of {secret.name}, which must not enter the box. "
                "Take it out, or exclude that file."
            )
