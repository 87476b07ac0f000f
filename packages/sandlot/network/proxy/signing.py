"""Runs the signers of a box's secrets: programs on the host that add a credential to each request.

A signer is a process of its own because a kept box's keeper has neither the libraries nor the environment
of the caller that grants the secret. `Secret.from_signer` describes the protocol.
"""

import asyncio
import contextlib
import json
import logging
import math
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ...base.errors import AuthFailed, InvalidArgument, SandlotError
from ...base.loop import background, clock, run_in_own_thread
from ...base.printable import printable
from ..policy import BoxSecret, Headers, PolicyViolation
from ..secret import Secret, SignerCommand

_ANSWER_TIME = 60.0
_EXIT_TIME = 2.0
# A box that keeps asking must not make the host try a failed login without a pause.
_RETRY_PAUSE = 1.0
_RENEWAL_INTERVAL = 60.0
_MAX_ANSWER = 1 << 20
_MAX_HIDDEN = 12
_log = logging.getLogger("sandlot")


class SignerFailed(Exception):
    """A signer gave no credential. The message may hold what only the box's owner should see."""


class _Process:
    """A running signer. Its methods block."""

    def __init__(self, command: SignerCommand) -> None:
        self.command = command
        self._lock = threading.Lock()
        self._popen: subprocess.Popen[bytes] | None = None
        self._ended = False

    def ask(self, request: dict[str, object] | None) -> dict[str, Any]:
        """Return the answer to `request`. With None, start the program and return its first line."""
        with self._lock:
            try:
                if request is None and not self._ended:
                    self._popen = self._start()
                if self._ended or not (self._popen and self._popen.stdin and self._popen.stdout):
                    raise SignerFailed("Its signer was stopped.")
                if request is not None:
                    self._popen.stdin.write(json.dumps(request).encode() + b"\n")
                    self._popen.stdin.flush()
                answer = json.loads(self._popen.stdout.readline(_MAX_ANSWER))
            except OSError as error:
                raise SignerFailed(f"Its signer, {self.command[0][0]}, failed: {error.strerror}.") from None
            except ValueError:
                answer = None
        if not isinstance(answer, dict):
            raise SignerFailed("Its signer ended, or printed something other than a line of JSON.")
        if "error" in answer:
            raise SignerFailed(printable(str(answer["error"])[:2000]))
        return answer

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            self.command[0],
            env=self.command[1],
            cwd=os.path.abspath(os.sep),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Away from the terminal: its Ctrl-C is for the agent, and nobody would answer a prompt.
            start_new_session=True,
        )

    def end(self) -> None:
        """End the program and its children. It gets a moment first, since it may be saving a token."""
        self._ended = True
        if self._lock.acquire(timeout=_EXIT_TIME):
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                if self._popen and self._popen.stdin:
                    self._popen.stdin.close()
                    self._popen.wait(_EXIT_TIME)
            self._lock.release()
        if self._popen is None:
            return
        if self._popen.poll() is None:
            if sys.platform == "win32":
                self._popen.kill()
            else:
                os.killpg(self._popen.pid, signal.SIGKILL)
        # This closes the pipes, and waits.
        with contextlib.suppress(OSError), self._popen:
            pass


class Signer:
    """Signs the requests that use one secret, one at a time. A program that fails is started again."""

    def __init__(self, held: BoxSecret, ending: set[asyncio.Task[None]]) -> None:
        self.hidden: deque[Secret] = deque(maxlen=_MAX_HIDDEN)
        """The credentials that the program has used lately."""
        self._held = held
        self._ending = ending
        self._lock = asyncio.Lock()
        self._process: _Process | None = None
        self._renew = False
        self._started = self._next_start = self._next_renewal = -math.inf
        self._last_failure = ""

    async def start(self) -> None:
        """Start the program. Raises `AuthFailed` if it has no credential."""
        try:
            async with self._lock:
                await self._running()
        except SignerFailed as error:
            raise AuthFailed(f"There is no credential for {self._held.secret.name}. {error}") from None

    async def sign(self, method: str, url: str, headers: Headers, body_sha256: str) -> tuple[Headers, bytes]:
        """Return the headers to send, and any signature. Raises `SignerFailed` or `PolicyViolation`."""
        marker = self._held.secret._value
        pairs = [[name.decode(), value.decode("latin-1")] for name, value in headers if marker not in value]
        request = {"method": method, "url": url, "headers": pairs, "body_sha256": body_sha256}
        try:
            async with self._lock:
                answer = await self._ask(await self._running(), dict(request))
            if "refused" in answer:
                why = printable(str(answer["refused"])[:200])
                raise PolicyViolation(f"sandlot refused a request that uses {self._held.secret.name}: {why}.")
            signed = _parse(answer)
        except SignerFailed as error:
            if str(error) != self._last_failure:
                _log.warning("There is no credential for %s. %s", self._held.secret.name, error)
            self._last_failure = str(error)
            raise
        self._last_failure = ""
        return signed

    def note_rejection(self, sent: float) -> None:
        """After a 401, get a new credential. If that is rejected too, stop sending it for a while."""
        if sent < self._started:
            # That request had the credential which has been replaced since.
            return
        if clock() >= self._next_renewal:
            self._renew, self._next_renewal = True, clock() + _RENEWAL_INTERVAL
        elif not self._renew:
            self._held.note_rejection()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:

            async def end() -> None:
                try:
                    await run_in_own_thread(process.end, "sandlot-signer")
                except SandlotError:
                    # The interpreter is exiting, and starts no more threads.
                    process.end()

            task = background(end())
            self._ending.add(task)
            task.add_done_callback(self._ending.discard)

    async def _running(self) -> _Process:
        command = self._held.secret._signer
        assert command is not None
        if self._process and self._process.command == command and not self._renew:
            return self._process
        self.stop()
        await asyncio.sleep(max(0, self._next_start - clock()))
        self._process = process = _Process(command)
        await self._ask(process, None)
        self._renew, self._started = False, clock()
        return process

    async def _ask(self, process: _Process, request: dict[str, object] | None) -> dict[str, Any]:
        try:
            try:
                async with asyncio.timeout(_ANSWER_TIME):
                    answer = await run_in_own_thread(lambda: process.ask(request), "sandlot-signer")
                self._hide(answer.get("secrets", ()))
            except TimeoutError:
                raise SignerFailed(f"Its signer did not answer within {_ANSWER_TIME:g} s.") from None
            except (InvalidArgument, TypeError):
                raise SignerFailed("Its signer's secrets must be a list of one-line strings.") from None
        except BaseException:
            # Also after a cancellation, or the next request would get this one's answer.
            self.stop()
            self._next_start = clock() + _RETRY_PAUSE
            raise
        return answer

    def _hide(self, values: Iterable[str]) -> None:
        for value in values:
            secret = Secret(self._held.secret.name, value, "localhost")
            others = [each for each in self.hidden if each._value != secret._value]
            self.hidden = deque([*others, secret], maxlen=_MAX_HIDDEN)


def _parse(answer: dict[str, Any]) -> tuple[Headers, bytes]:
    try:
        headers = [(name.encode("ascii"), value.encode("latin-1")) for name, value in answer["headers"]]
        return headers, answer.get("signature", "").encode()
    except (LookupError, TypeError, ValueError, AttributeError):
        raise SignerFailed("Its signer's headers must be a list of [name, value].") from None


class Signers:
    """The signers of one box."""

    def __init__(self) -> None:
        self.buffered = 0
        """How many bytes of request bodies are in memory, to be signed and sent."""
        self._signers: dict[BoxSecret, Signer] = {}
        self._ending: set[asyncio.Task[None]] = set()

    def of(self, secrets: Iterable[BoxSecret]) -> Iterator[tuple[BoxSecret, Signer]]:
        """Each of `secrets` that has a signer, with that signer."""
        for held in secrets:
            if held.secret._signer:
                if held not in self._signers:
                    self._signers[held] = Signer(held, self._ending)
                yield held, self._signers[held]

    def hidden(self, secrets: Iterable[BoxSecret]) -> list[Secret]:
        """What must be masked for `secrets`: each itself, or the credentials that its signer has used."""
        found: list[Secret] = []
        for held in secrets:
            signer = self._signers.get(held)
            found += signer.hidden if signer else []
            # A key may have replaced the signer since, by `attach`.
            found += [] if held.secret._signer else [held.secret]
        return found

    def note_rejection(self, secrets: Iterable[BoxSecret], sent: float) -> None:
        """Note a 401 for a request that used `secrets`, and was signed by the time `sent`."""
        secrets = list(secrets)
        # It is a signer's credential that expires, and a key beside it must stay usable for the retry.
        signers = [self._signers[held] for held in secrets if held in self._signers]
        for signer in signers:
            signer.note_rejection(sent)
        for held in () if signers else secrets:
            held.note_rejection()

    async def start(self, secrets: Iterable[BoxSecret]) -> None:
        """Start the signers of `secrets`. Raises `AuthFailed` if one has no credential."""
        for _, signer in self.of(secrets):
            await signer.start()

    def stop(self, secrets: Iterable[BoxSecret]) -> None:
        for held in secrets:
            if held in self._signers:
                self._signers.pop(held).stop()

    async def close(self) -> None:
        self.stop(list(self._signers))
        if self._ending:
            await asyncio.wait(self._ending)
