"""Has a request signed. A signature covers the body, so all of that is read first."""

import contextlib
import dataclasses
import hashlib
from collections.abc import AsyncIterator

import h11

from ..policy import Decision, Headers
from .dialer import Unreachable
from .http import BadRequest, HttpPeer, Origin
from .masking import spellings
from .signing import SignerFailed, Signers

MAX_BODY = 64 << 20
_MAX_BUFFERED = 256 << 20
# These say where a request goes and how it is framed, which is not for a signer to change.
_FRAMING = (b"host", b"content-length", b"transfer-encoding")


@contextlib.asynccontextmanager
async def signed(
    signers: Signers, decision: Decision, client: HttpPeer, origin: Origin, method: str, path: bytes
) -> AsyncIterator[Decision]:
    """Give `decision` with its signers' headers. The body counts as buffered until the block ends."""
    headers, encoded, size = decision.headers, list(decision.encoded), 0
    needed = list(signers.of(decision.used))
    if not needed:
        yield decision
        return
    try:
        if any(name.lower() == b"content-length" and int(value) > MAX_BODY for name, value in headers):
            raise _too_large()
        if client.http.they_are_waiting_for_100_continue:
            await client.send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        digest = hashlib.sha256()
        while isinstance(event := await _receive(client), h11.Data):
            size += len(event.data)
            signers.buffered += len(event.data)
            if size > MAX_BODY:
                raise _too_large()
            if signers.buffered > _MAX_BUFFERED:
                raise BadRequest("too many large requests are waiting to be signed. Try again", 503)
            body += event.data
            digest.update(event.data)
        client.unread += [h11.Data(bytes(body)), h11.EndOfMessage()]
        body.clear()
        url = f"{'https' if origin.tls else 'http'}://{headers[0][1].decode()}{path.decode()}"
        framing = [headers[0], (b"Content-Length", b"%d" % size)]
        headers = _without(headers, (*_FRAMING, b"expect"))
        for held, signer in needed:
            try:
                headers, signature = await signer.sign(method, url, headers, digest.hexdigest())
                headers = _without(headers, _FRAMING)
                h11.Request(method=method, target=path, headers=[*framing, *headers])
            except (SignerFailed, h11.LocalProtocolError):
                # The reason is only logged. It may name the host's files, or quote a credential.
                raise Unreachable(
                    f"sandlot has no credential for {held.secret.name} now. The box's owner may have to log "
                    "in again on the host, where sandlot has logged the reason. Then try again."
                ) from None
            encoded += spellings(signature)
        yield dataclasses.replace(decision, headers=[*framing, *headers], encoded=encoded)
    finally:
        client.unread.clear()
        signers.buffered -= size


async def _receive(client: HttpPeer) -> object:
    try:
        return await client.receive()
    except h11.RemoteProtocolError:
        raise BadRequest("its body is malformed") from None


def _too_large() -> BadRequest:
    return BadRequest(f"its body must be signed, and is over {MAX_BODY >> 20} MiB", 413)


def _without(headers: Headers, names: tuple[bytes, ...]) -> Headers:
    return [header for header in headers if header[0].lower() not in names]
