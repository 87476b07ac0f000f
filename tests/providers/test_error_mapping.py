"""Deadlines, retries and redaction around an SDK's calls."""

import asyncio
import traceback

import pytest

from sandlot import ProviderError, RateLimited, Unsupported
from sandlot.base import retry
from sandlot.providers import ErrorMapper

KEY = "dummy-key-0123456789"


def classify(error, message):
    if isinstance(error, BlockingIOError):
        return RateLimited(message)
    return ProviderError(f"Failed: {message}.", transient=True) if isinstance(error, OSError) else None


CALLS = ErrorMapper("Acme", classify, key_variables=("ACME_KEY",))


@pytest.fixture(autouse=True)
def _settings(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0)
    monkeypatch.setenv("ACME_KEY", KEY + "\n")


def failing(error):
    async def request():
        request.tries += 1
        raise error

    request.tries = 0
    return request


@pytest.mark.parametrize(
    ("error", "idempotent", "tries"),
    [(OSError(), True, 6), (OSError(), False, 1), (BlockingIOError(), False, 6)],
)
async def test_tries_are_bounded_however_calls_are_nested(error, idempotent, tries):
    request = failing(error)
    with pytest.raises(ProviderError):
        await CALLS.call(lambda: CALLS.call(request, idempotent=idempotent))
    assert request.tries == tries


@pytest.mark.parametrize("kind", [OSError, Unsupported])
@pytest.mark.parametrize("padding", [0, 585])
async def test_no_part_of_a_key_or_secret_is_shown(kind, padding):
    with pytest.raises((ProviderError, Unsupported)) as failure:
        await CALLS.hiding("dummy-secret").call(failing(kind(f"{'x' * padding} {KEY} dummy-secret")))
    assert "dummy-" not in "".join(traceback.format_exception(failure.value, limit=0))


def test_its_repr_shows_no_secret():
    assert "dummy-" not in repr(CALLS.hiding("dummy-secret"))


def test_a_services_words_become_one_harmless_line():
    assert CALLS.text("one\n  two\x1b[0m.") == "one two\\x1b[0m"


async def test_an_error_that_is_not_the_sdks_is_let_through():
    with pytest.raises(KeyError):
        await CALLS.call(failing(KeyError()))


async def test_a_call_that_hangs_is_given_up():
    with pytest.raises(ProviderError, match=r"Acme did not answer within 0\.01 s") as failure:
        await CALLS.within(0.01).call(asyncio.Event().wait)
    assert not failure.value.transient


async def test_the_sdks_own_timeout_is_classified():
    with pytest.raises(ProviderError, match="Failed: TimeoutError"):
        await CALLS.within(None).call(failing(TimeoutError()))
