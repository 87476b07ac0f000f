"""The proxy: one connection from a box, from its first request to its end."""

from __future__ import annotations

import asyncio
import contextlib
import re
from typing import TYPE_CHECKING
from urllib.parse import SplitResult

import h11

from ...boxes.interface import Connection
from ..hosts import HostRule, Target, address_of, is_loopback, split_authority
from ..policy import BoxSecret, Decision, NoCredential, Policy, Refused
from . import dialer
from .dialer import Unreachable
from .filter import Filter
from .http import MOST_HEAD, BadRequest, Origin, Peer, exchange, parse_target, understand
from .masking import Masker, Unmaskable, spellings
from .streams import Counted, Layer, Masked, Tls, Watched, peek_tls_name, pour, together
from .traffic import Asked, Passage

if TYPE_CHECKING:
    from ..egress import EgressController

IDLE_TIME = 120.0
# How long a tunnel to a secret's host waits for TLS or HTTP, before it is taken for something else.
_SILENCE = 2.0
_DRAIN_TIME = 2.0
_TLS_HANDSHAKE = b"\x16"
_HTTP_REQUEST = re.compile(rb"[A-Z]{3,20} [/h]")
_IN_THE_BOX = HostRule("the box's own loopback")


class Session:
    def __init__(self, gate: EgressController, connection: Connection) -> None:
        self._gate = gate
        self.abandoned = False
        """The client has ended its side, and has most likely gone."""
        self.passage: Passage | None = None
        self._asked = Asked()
        self._connection = Watched(connection, self._note_end)
        self._blind = False
        self._server: tuple[Origin, HostRule, Peer] | None = None
        # What this connection is relying on now, so that it can be cut when that is withdrawn.
        self._open_to: tuple[Target, HostRule] | None = None
        self._using: list[BoxSecret] = []

    def is_allowed_by(self, policy: Policy) -> bool:
        if any(held not in policy.secrets for held in self._using):
            return False
        if self._open_to is None or self._open_to[1] is _IN_THE_BOX:
            return True
        target, rule = self._open_to
        if self._blind and policy.secrets_for(target):
            # The client must connect again, so that its requests can be seen.
            return False
        rules = [policy.tunnel_rule(target), *(held.rule_for(target) for held in self._using)]
        return any(now and now.exact >= rule.exact for now in rules)

    async def run(self) -> None:
        try:
            await self._serve(Peer(self._connection, h11.SERVER), None)
            # Closing with input unread resets the connection, and a client that is still sending would
            # never read its answer.
            async with asyncio.timeout(_DRAIN_TIME):
                while self._connection.ended and await self._connection.read():  # noqa: ASYNC110
                    await asyncio.sleep(0)
        except (OSError, h11.ProtocolError):
            # The client has gone, or has been told all that it can be.
            pass
        finally:
            self._end_passage()
            self._drop_server()
            self._connection.close()

    def _note_end(self) -> None:
        self.abandoned = True

    def _count(self, sent: int, received: int) -> None:
        self._gate.traffic += sent + received
        if self.passage:
            self.passage.sent += sent
            self.passage.received += received

    def _end_passage(self, error: str | None = None) -> None:
        passage, self.passage = self.passage, None
        if passage:
            passage.end(error)

    def _note_failure(self, error: Exception) -> None:
        if self.passage is None or isinstance(error, Refused):
            self._gate.failed(str(error), self._asked, allowed=isinstance(error, Unreachable))
        self._end_passage(str(error))

    async def _serve(self, client: Peer, within: Origin | None) -> None:
        try:
            while request := await self._next_request(client):
                self._asked = Asked(within and within.target, request.method.decode())
                if request.method == b"CONNECT" and within is None:
                    await self._connect(client, parse_target(request.target, None))
                    self._end_passage()
                    return
                await self._forward(client, request, within)
                self._end_passage()
                self._asked = Asked(within and within.target)
                if not client.reuse():
                    break
            await client.connection.end()
        except NoCredential as refusal:
            self._note_failure(refusal)
            await client.complain(401, str(refusal))
        except Refused as refusal:
            self._note_failure(refusal)
            self._gate.refused(str(refusal))
            await client.complain(403, str(refusal))
        except Unreachable as error:
            self._note_failure(error)
            self._gate.refused(str(error))
            await client.complain(502, str(error))
        except BadRequest as error:
            self._note_failure(error)
            await client.complain(error.status, str(error))

    async def _next_request(self, client: Peer) -> h11.Request | None:
        try:
            async with asyncio.timeout(IDLE_TIME):
                event = await client.receive()
        except TimeoutError:
            return None
        except h11.RemoteProtocolError as error:
            status = error.error_status_hint
            raise BadRequest(
                "its headers are over 64 KiB"
                if status == 431
                else "it isn't HTTP, or its URL needs %-encoding",
                status,
            ) from None
        return event if isinstance(event, h11.Request) else None

    async def _forward(self, client: Peer, request: h11.Request, within: Origin | None) -> None:
        origin, path, headers = understand(request, within)
        target, policy = origin.target, self._gate.policy
        method, bare_path = request.method.decode(), path.partition(b"?")[0].decode()
        self._asked = Asked(target, method, bare_path)
        if self._means_the_box(target) and not origin.tls:
            decision = Decision(_IN_THE_BOX, headers, [], [])
        else:
            decision = policy.decide(target, method, bare_path, headers, tls=origin.tls)
        self._open_to = target, decision.rule
        self._using = decision.used
        names = list(dict.fromkeys(held.secret.name for held in decision.used))
        headers, hidden = decision.headers, dict.fromkeys(decision.made, " and ".join(names))

        proxy = dialer.upstream_proxy(target, decision.rule, tls=origin.tls)
        # Many proxies only tunnel to port 443, and want other requests as they are.
        tunnel = (
            origin.tls or not decision.rule.exact or any(name.lower() == b"upgrade" for name, _ in headers)
        )
        if proxy and not tunnel:
            path = b"http://" + headers[0][1] + path
            headers = headers + (credentials := dialer.proxy_credentials(proxy))
            hidden |= {value.partition(b" ")[2]: "the upstream proxy's login" for _, value in credentials}
        masking = Filter(self._masker(target, hidden))
        try:
            headers = masking.request(request.method, headers)
        except Unmaskable as why:
            raise Refused(
                f"sandlot refused a request to {target.short}, whose answers must be searched for a "
                f"secret: {why}. The box's owner can pass the value in env instead."
            ) from None
        if not (reused := await self._can_reuse(origin, decision.rule)):
            self._drop_server()
            connection = await self._dial(target, decision.rule, proxy, tls=origin.tls, tunnel=tunnel)
            self._server = origin, decision.rule, Peer(Counted(connection, self._count), h11.CLIENT)
        assert self._server is not None
        server = self._server[2]
        self.passage = passage = self._gate.passing(self._asked, names)

        def on_status(status: int) -> None:
            passage.status = status
            for held in decision.used if status == 401 else ():
                held.note_rejection()

        try:
            outgoing = h11.Request(method=method, target=path, headers=headers)
            await exchange(client, server, outgoing, masking, on_status)
        except Unmaskable as why:
            raise Unreachable(
                f"sandlot cut off an answer from {target.short}, in which it can't mask a secret: {why}."
            ) from None
        except (OSError, h11.ProtocolError):
            if client.hung_up:
                # It wanted no more of the answer, which is no fault of the server's.
                return
            if client.http.their_state is h11.ERROR:
                raise BadRequest("its body is malformed") from None
            if reused and client.http.our_state is h11.SEND_RESPONSE:
                # The server closed an idle connection just then. Clients retry when they see that.
                return
            # Not the error's own words, which may quote a header.
            raise Unreachable(f"sandlot got no proper answer from {target.short}.") from None
        self._open_to, self._using = None, []
        if not server.reuse() or (proxy and not origin.tls):
            self._drop_server()

    async def _connect(self, client: Peer, target: Target) -> None:
        policy, self._asked = self._gate.policy, Asked(target, "CONNECT")
        rule = _IN_THE_BOX if self._means_the_box(target) else policy.tunnel_rule(target)
        if not isinstance(await client.receive(), h11.EndOfMessage):
            raise BadRequest("a CONNECT can't have a body")
        if policy.secrets_for(target):
            await client.send(h11.Response(status_code=200, headers=[], reason=b"OK"))
            inside = await self._intercept(client.rest(), target)
            if inside is None:
                return
            # The policy may have changed while that waited.
            rule = self._gate.policy.tunnel_rule(target)
        if rule is None:
            raise policy.refusal(target)
        self._open_to = target, rule
        proxy = dialer.upstream_proxy(target, rule, tls=True)
        with contextlib.closing(await self._dial(target, rule, proxy, tls=False, tunnel=True)) as outside:
            if not policy.secrets_for(target):
                self._blind = True
                await client.send(h11.Response(status_code=200, headers=[], reason=b"OK"))
                inside = client.rest()
            assert inside is not None
            self.passage, counted = self._gate.passing(self._asked, []), Counted(outside, self._count)
            masker = self._masker(target, {})
            answers = Masked(counted, masker) if masker.reach else counted
            await together(self._pour_checked(inside, counted, target, rule), pour(answers, inside))

    def _masker(self, target: Target, others: dict[bytes, str]) -> Masker:
        """A masker for the secrets of `target`, and for `others`, which has a name for each value."""
        held = [each for each in self._gate.policy.secrets_for(target) if each.is_masked]
        names = others | {form: each.secret.name for each in held for form in spellings(each.secret._value)}
        return Masker(names, lambda found: self._gate.masked(names[found], target))

    async def _intercept(self, inside: Connection, target: Target) -> Connection | None:
        """Serve TLS or HTTP here. If it is neither, give the connection back."""
        try:
            async with asyncio.timeout(_SILENCE if self._gate.policy.tunnel_rule(target) else IDLE_TIME):
                first = await inside.read()
        except TimeoutError:
            return inside
        if first.startswith(_TLS_HANDSHAKE):
            async with asyncio.timeout(dialer.DIAL_TIME):
                inside = Layer(inside, await _check_name(inside, first, target))
                inside = Tls(inside, self._gate.authority.context_for(target.host))
                await inside.handshake()
        elif _HTTP_REQUEST.match(first):
            inside = Layer(inside, first)
        else:
            return Layer(inside, first) if first else None
        await self._serve(
            Peer(Watched(inside, self._note_end), h11.SERVER), Origin(target, tls=isinstance(inside, Tls))
        )
        return None

    async def _pour_checked(
        self, inside: Connection, outside: Connection, target: Target, rule: HostRule
    ) -> None:
        first = await inside.read()
        if first.startswith(_TLS_HANDSHAKE) and self._gate.policy.secrets_for(target):
            # Its answers could not be masked.
            raise Refused(
                f"sandlot refused a connection to {target.short}: at a secret's host, TLS must begin "
                f"within {_SILENCE:g} s. Connect again."
            )
        # Hosts share addresses, and a server picks between them by this name.
        if first.startswith(_TLS_HANDSHAKE) and rule.host not in ("*", _IN_THE_BOX.host):
            first = await _check_name(inside, first, target)
        await (pour(Layer(inside, first), outside) if first else outside.end())

    async def _dial(
        self, target: Target, rule: HostRule, proxy: SplitResult | None, *, tls: bool, tunnel: bool
    ) -> Connection:
        if rule is not _IN_THE_BOX:
            return await dialer.dial(target, rule, proxy, self._gate.trusted, tls=tls, tunnel=tunnel)
        for address in [target.host] if address_of(target.host) else ["127.0.0.1", "::1"]:
            with contextlib.suppress(ConnectionRefusedError):
                return await self._gate.box.dial(address, target.port)
        refusal = self._gate.policy.refusal(target)
        raise Refused(f"Nothing in the box listens on {target}, and on the host {refusal}")

    def _means_the_box(self, target: Target) -> bool:
        """Loopback is the box's own, unless the policy names that very host and port."""
        if not is_loopback(target.host):
            return False
        policy = self._gate.policy
        rules = [policy.tunnel_rule(target), *(held.rule_for(target) for held in policy.secrets)]
        return not any(rule and rule.exact for rule in rules)

    async def _can_reuse(self, origin: Origin, rule: HostRule) -> bool:
        if self._server is None or self._server[:2] != (origin, rule):
            return False
        try:
            # If it has anything to say between requests, it is goodbye.
            async with asyncio.timeout(0):
                await self._server[2].connection.read()
        except TimeoutError:
            return not self._server[2].http.trailing_data[0]
        except OSError:
            pass
        return False

    def _drop_server(self) -> None:
        if self._server:
            self._server[2].connection.close()
            self._server = None


async def _check_name(inside: Connection, first: bytes, target: Target) -> bytes:
    """Refuse a TLS greeting for another host than `target`. Returns the bytes that were read."""
    name, seen = await peek_tls_name(inside, first, MOST_HEAD)
    try:
        agrees = name is None or split_authority(name)[0] == target.host
    except ValueError:
        agrees = False
    if not agrees:
        raise Refused(f"sandlot refused a connection to {target.short}: its TLS name was {name!r:.100}.")
    return seen
