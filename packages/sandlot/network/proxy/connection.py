"""The proxy: one connection from a box, from its first request to its end."""

import asyncio
import contextlib
import functools
import re
from typing import NamedTuple
from urllib.parse import SplitResult

import h11

from ...base.loop import clock
from ...boxes.interface import Connection
from .. import loopback
from ..hosts import HostRule, Target, address_of, is_loopback, split_authority
from ..policy import BoxSecret, Decision, NoCredential, Policy, PolicyViolation
from . import dialer, peers, streams
from .context import ProxyContext, ProxyRequest, TrafficCounter
from .dialer import Unreachable
from .filter import MaskingFilter
from .http import MAX_HEAD, BadRequest, HttpPeer, Origin, exchange, parse_request, parse_target
from .masking import Masker, Unmaskable, spellings
from .signed_request import signed

IDLE_TIME = 120.0
# How long a tunnel to a secret's host waits for TLS or HTTP, before it is taken for something else.
_SNIFF_TIME = 2.0
_TLS_HANDSHAKE = b"\x16"
_HTTP_REQUEST = re.compile(rb"[A-Z]{3,20} [/h]")
_BOX_LOOPBACK = HostRule("the box's own loopback")


class _NothingListens(PolicyViolation):
    """A port of the box's own loopback has no server, and the host's is not allowed."""


class _Spare(NamedTuple):
    """A connection that was dialled before it was known what the client would send."""

    connection: Connection
    dialled_for: tuple[Target, HostRule, SplitResult | None]


class ProxyConnection:
    """Serves one client of the proxy, checking each of its requests against the current policy."""

    def __init__(self, context: ProxyContext, connection: Connection) -> None:
        self._context = context
        self.abandoned = False
        """The client has ended its side, and has most likely gone."""
        self.counter: TrafficCounter | None = None
        self._request = ProxyRequest()
        self._connection = streams.EndWatcher(connection, self._note_end)
        self._opaque = False
        self._server: HttpPeer | None = None
        self._dialled_for: tuple[Origin, HostRule] | None = None
        self._spare: _Spare | None = None
        # What this connection is relying on now, so that it can be cut when that is withdrawn.
        self._destination: tuple[Target, HostRule] | None = None
        self._secrets_in_use: list[BoxSecret] = []

    @property
    def between_requests(self) -> bool:
        return self._request.method is None

    @property
    def is_tunnel(self) -> bool:
        return self._opaque

    def is_allowed_by(self, policy: Policy) -> bool:
        if any(held not in policy.secrets for held in self._secrets_in_use):
            return False
        if self._destination is None or self._destination[1] is _BOX_LOOPBACK:
            return True
        target, rule = self._destination
        if self._opaque and policy.secrets_for(target):
            # The client must connect again, so that its requests can be seen.
            return False
        rules = [policy.tunnel_rule(target), *(held.rule_for(target) for held in self._secrets_in_use)]
        now = policy.choose(rules, target)
        return now is not None and now.allows_as_much_as(rule)

    async def run(self) -> None:
        try:
            await self._begin()
            await self._connection.drain()
        except (OSError, h11.ProtocolError):
            # The client has gone, or has been sent an error already.
            pass
        finally:
            self._end_counter()
            self._drop_server()
            self._drop_spare()
            self._connection.close()

    async def _begin(self) -> None:
        await self._serve(HttpPeer(self._connection, h11.SERVER), None)

    def _note_end(self) -> None:
        self.abandoned = True

    def _count(self, sent: int, received: int) -> None:
        self._context.traffic += sent + received
        if self.counter:
            self.counter.sent += sent
            self.counter.received += received

    def _end_counter(self, error: str | None = None) -> None:
        counter, self.counter = self.counter, None
        if counter:
            counter.end(error)

    async def _serve(self, client: HttpPeer, tunnel_to: Origin | None) -> None:
        try:
            while request := await self._next_request(client):
                self._request = ProxyRequest(tunnel_to and tunnel_to.target, request.method.decode())
                if request.method == b"CONNECT" and tunnel_to is None:
                    await self._connect(client, parse_target(request.target, None))
                    self._end_counter()
                    return
                # A GET may be a subscription to events, which never ends.
                is_work = request.method != b"GET"
                self._context.unanswered += is_work
                try:
                    await self._forward(client, request, tunnel_to)
                finally:
                    self._context.unanswered -= is_work
                self._end_counter()
                self._request = ProxyRequest(tunnel_to and tunnel_to.target)
                if not client.reuse():
                    break
            await client.connection.end()
        except (PolicyViolation, Unreachable, BadRequest) as error:
            self._note_error(error)
            # `until curl URL` waits for the box's own server, and would end at any complete response.
            not_yet = isinstance(error, _NothingListens | dialer.NotListening)
            await client.send_error(error.status, str(error), cut_short=not_yet)

    def _note_error(self, error: PolicyViolation | Unreachable | BadRequest) -> None:
        if self.counter is None or isinstance(error, PolicyViolation):
            self._context.note_failure(str(error), self._request, allowed=isinstance(error, Unreachable))
        self._end_counter(str(error))
        if not isinstance(error, NoCredential | BadRequest):
            self._context.note_refusal(str(error))

    async def _next_request(self, client: HttpPeer) -> h11.Request | None:
        try:
            async with asyncio.timeout(IDLE_TIME):
                event = await client.receive()
        except TimeoutError:
            return None
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise BadRequest("its headers are over 64 KiB", 431) from None
            raise BadRequest("it isn't HTTP, or its URL needs %-encoding", error.error_status_hint) from None
        return event if isinstance(event, h11.Request) else None

    async def _forward(self, client: HttpPeer, request: h11.Request, tunnel_to: Origin | None) -> None:
        is_same = functools.partial(loopback.is_same, self._context.policy)
        origin, path, headers = parse_request(request, tunnel_to, is_same)
        await self._ask_owner(origin.target)
        policy = self._context.policy
        target = loopback.as_listed(policy, origin.target)
        origin = Origin(target, origin.tls)
        method, bare_path = request.method.decode(), path.partition(b"?")[0].decode()
        self._request = ProxyRequest(target, method, bare_path)
        loopback.check_host_name(policy, target)
        if self._is_box_loopback(target) and not origin.tls:
            decision = Decision(_BOX_LOOPBACK, headers, [], [])
        else:
            decision = policy.decide(target, method, bare_path, headers, tls=origin.tls)
        self._destination = target, decision.rule
        self._secrets_in_use = decision.used
        async with signed(self._context.signers, decision, client, origin, method, path) as decision:
            await self._send_on(client, request, origin, path, decision)

    async def _send_on(
        self, client: HttpPeer, request: h11.Request, origin: Origin, path: bytes, decision: Decision
    ) -> None:
        target, method, signed_at = origin.target, request.method.decode(), clock()
        names = list(dict.fromkeys(held.secret.name for held in decision.used))
        headers, hidden = decision.headers, dict.fromkeys(decision.encoded, " and ".join(names))

        proxy = self._upstream(target, decision.rule, tls=origin.tls)
        # Many proxies only tunnel to port 443, and want other requests as they are.
        tunnel = (
            origin.tls
            or decision.rule.checks_address
            or any(name.lower() == b"upgrade" for name, _ in headers)
        )
        if proxy and not tunnel:
            path = b"http://" + headers[0][1] + path
            credentials = dialer.proxy_credentials(proxy)
            headers = headers + credentials
            hidden |= {value.partition(b" ")[2]: "the upstream proxy's login" for _, value in credentials}
        masking = MaskingFilter(self._masker(target, hidden))
        try:
            headers = masking.request(request.method, headers)
        except Unmaskable as reason:
            raise PolicyViolation(
                f"sandlot refused a request to {target.short}, whose answers must be searched for a "
                f"secret: {reason}. The box's owner can pass the value in env instead."
            ) from None
        reused = await self._can_reuse(origin, decision.rule)
        if not reused:
            self._drop_server()
            connection = await self._dial(target, decision.rule, proxy, tls=origin.tls, tunnel=tunnel)
            self._server = HttpPeer(streams.ByteCounter(connection, self._count), h11.CLIENT)
            self._dialled_for = origin, decision.rule
        server = self._server
        assert server is not None
        self.counter = counter = TrafficCounter(self._context.event, self._request, names)
        # A model's gateway may need no credential, and then has a secret that is never sent.
        held = decision.used or self._context.policy.secrets_for(target)
        observer = self._context.watch_request(self._request, held[0]) if held else None
        server.on_send, client.on_send = (
            (observer.to_server, observer.to_client) if observer else (None, None)
        )

        def on_status(status: int) -> None:
            counter.status = status
            if status == 401:
                self._context.signers.note_rejection(decision.used, signed_at)

        try:
            outgoing = h11.Request(method=method, target=path, headers=headers)
            await exchange(client, server, outgoing, masking, on_status)
        except Unmaskable as reason:
            raise Unreachable(
                f"sandlot cut off an answer from {target.short}, in which it can't mask a secret: {reason}."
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
            # The error's own text is left out, since it may quote a header.
            raise Unreachable(f"sandlot got no proper answer from {target.short}.") from None
        self._destination, self._secrets_in_use = None, []
        if not server.reuse() or (proxy and not origin.tls):
            self._drop_server()

    async def _ask_owner(self, target: Target) -> None:
        """Wait while the owner decides on a host that would be refused. The policy then has the answer."""
        if questions := self._context.questions:
            await questions.ask(loopback.as_listed(self._context.policy, target), self._request.method or "")

    async def _connect(self, client: HttpPeer, target: Target) -> None:
        await self._ask_owner(target)
        target = loopback.as_listed(self._context.policy, target)
        self._request = ProxyRequest(target, "CONNECT")
        if not isinstance(await client.receive(), h11.EndOfMessage):
            raise BadRequest("a CONNECT can't have a body")
        loopback.check_host_name(self._context.policy, target)
        has_secrets = bool(self._context.policy.secrets_for(target))
        if not has_secrets:
            await self._dial_ahead(target, self._require_tunnel(target))
        await client.send(h11.Response(status_code=200, headers=[], reason=b"OK"))
        inside = await self._intercept(client.raw_stream(), target) if has_secrets else client.raw_stream()
        if inside:
            await self._tunnel(inside, target)

    def _require_tunnel(self, target: Target) -> HostRule:
        """Rely on the rule that now allows any traffic to `target`. Raises `PolicyViolation`."""
        policy = self._context.policy
        rule = _BOX_LOOPBACK if self._is_box_loopback(target) else policy.tunnel_rule(target)
        if rule is None:
            raise policy.refusal(target)
        self._destination = target, rule
        return rule

    async def _tunnel(self, inside: Connection, target: Target) -> None:
        """Copy bytes both ways. The policy is asked again, since it may have changed."""
        rule = self._require_tunnel(target)
        proxy = self._upstream(target, rule, tls=True)
        with contextlib.closing(await self._dial(target, rule, proxy, tls=False, tunnel=True)) as outside:
            self._opaque = not self._context.policy.secrets_for(target)
            self.counter = TrafficCounter(self._context.event, self._request, [])
            counted = streams.ByteCounter(outside, self._count)
            masker = self._masker(target, {})
            responses = streams.MaskedStream(counted, masker) if masker.reach else counted
            requests = self._copy_checked(inside, counted, target, rule)
            await streams.run_together(requests, streams.copy_stream(responses, inside))

    def _masker(self, target: Target, others: dict[bytes, str]) -> Masker:
        """A masker for the secrets of `target`, and for `others`, which has a name for each value."""
        held = [each for each in self._context.policy.secrets_for(target) if each.is_masked]
        hidden = self._context.signers.hidden(held)
        names = others | {form: secret.name for secret in hidden for form in spellings(secret._value)}
        return Masker(names, lambda found: self._context.note_masking(names[found], target))

    async def _intercept(self, inside: Connection, target: Target) -> Connection | None:
        """Serve the TLS or HTTP inside a tunnel. If it is neither, return the connection."""
        timeout = _SNIFF_TIME if self._context.policy.tunnel_rule(target) else IDLE_TIME
        try:
            async with asyncio.timeout(timeout):
                first = await inside.read()
        except TimeoutError:
            return inside
        if first.startswith(_TLS_HANDSHAKE):
            async with asyncio.timeout(dialer.DIAL_TIME):
                inside = streams.Wrapper(
                    inside, await _check_name(inside, first, target, self._context.policy)
                )
                inside = streams.TlsStream(inside, self._context.authority.context_for(target.host))
                await inside.handshake()
        elif _HTTP_REQUEST.match(first):
            inside = streams.Wrapper(inside, first)
        else:
            return streams.Wrapper(inside, first) if first else None
        origin = Origin(target, tls=isinstance(inside, streams.TlsStream))
        self._request = ProxyRequest(target)
        await self._serve(HttpPeer(streams.EndWatcher(inside, self._note_end), h11.SERVER), origin)
        return None

    async def _copy_checked(
        self, inside: Connection, outside: Connection, target: Target, rule: HostRule
    ) -> None:
        first = await inside.read()
        if first.startswith(_TLS_HANDSHAKE) and self._context.policy.secrets_for(target):
            # Its answers could not be masked.
            raise PolicyViolation(
                f"sandlot refused a connection to {target.short}: at a secret's host, TLS must begin "
                f"within {_SNIFF_TIME:g} s. Connect again."
            )
        # Hosts share addresses, and a server picks between them by this name.
        is_outside = rule is not _BOX_LOOPBACK and target.host not in self._context.peers
        if first.startswith(_TLS_HANDSHAKE) and rule.host != "*" and is_outside:
            first = await _check_name(inside, first, target, self._context.policy)
        elif first.startswith(_TLS_HANDSHAKE) and rule.host == "*" and self._context.policy.deny:
            first = await _check_not_denied(inside, first, target, self._context.policy)
        await (streams.copy_stream(streams.Wrapper(inside, first), outside) if first else outside.end())

    async def _dial_ahead(self, target: Target, rule: HostRule) -> streams.ReadAhead:
        """Connect to `target`, and keep the connection for the next `_dial`."""
        proxy = self._upstream(target, rule, tls=True)
        connection = streams.ReadAhead(await self._dial(target, rule, proxy, tls=False, tunnel=True))
        self._spare = _Spare(connection, (target, rule, proxy))
        return connection

    async def _dial(
        self, target: Target, rule: HostRule, proxy: SplitResult | None, *, tls: bool, tunnel: bool
    ) -> Connection:
        if self._spare and self._spare.dialled_for == (target, rule, proxy) and (tunnel or not proxy):
            spare, self._spare = self._spare.connection, None
            return await dialer.secure(spare, target, self._context.trusted) if tls else spare
        self._drop_spare()
        if peer := self._context.peers.get(target.host):
            connection = await peers.dial([peer, *self._context.sharing.get(peer, ())], target)
            return await dialer.secure(connection, target, self._context.trusted) if tls else connection
        if rule is not _BOX_LOOPBACK:
            try:
                return await dialer.dial(target, rule, proxy, self._context.trusted, tls=tls, tunnel=tunnel)
            except dialer.ClosedAddress as error:
                raise PolicyViolation(f"{error} {self._context.policy.advice(target)}") from None
        literal = address_of(target.host)
        addresses = [target.host] if literal and literal.is_loopback else ["127.0.0.1", "::1"]
        if others := self._context.sharing.get(self._context.box):
            return await peers.dial([self._context.box, *others], target, addresses)
        for address in addresses:
            with contextlib.suppress(ConnectionRefusedError):
                return await self._context.box.dial(address, target.port)
        # Listing another of the box's own names would not lead to the host.
        advised = target if is_loopback(target.host) else Target("localhost", target.port)
        refusal = self._context.policy.refusal(advised)
        raise _NothingListens(f"{refusal} Nothing in the box listens on {target} either.")

    def _upstream(self, target: Target, rule: HostRule, *, tls: bool) -> SplitResult | None:
        return None if target.host in self._context.peers else dialer.upstream_proxy(target, rule, tls=tls)

    def _is_box_loopback(self, target: Target) -> bool:
        return loopback.is_in_box(self._context.policy, target, self._context.hostname)

    async def _can_reuse(self, origin: Origin, rule: HostRule) -> bool:
        if self._server is None or self._dialled_for != (origin, rule):
            return False
        try:
            # Anything that a server sends between requests means that it is closing.
            async with asyncio.timeout(0):
                await self._server.connection.read()
        except TimeoutError:
            return not self._server.http.trailing_data[0]
        except OSError:
            pass
        return False

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare.connection.close()
            # It carried nothing, but the host was reached.
            request = ProxyRequest(self._spare.dialled_for[0], "CONNECT")
            TrafficCounter(self._context.event, request, []).end(None)
            self._spare = None

    def _drop_server(self) -> None:
        if self._server:
            self._server.connection.close()
            self._server = None


async def _check_not_denied(inside: Connection, first: bytes, target: Target, policy: Policy) -> bytes:
    """Refuse a TLS ClientHello for a denied name, whichever address it goes to. Returns what was read."""
    name, seen = await streams.peek_tls_name(inside, first, MAX_HEAD)
    with contextlib.suppress(ValueError):
        named = Target(split_authority(name or "")[0], target.port)
        if policy.denies(named):
            raise policy.refusal(named)
    return seen


async def _check_name(inside: Connection, first: bytes, target: Target, policy: Policy) -> bytes:
    """Refuse a TLS ClientHello for another host than `target`. Returns the bytes that were read."""
    name, seen = await streams.peek_tls_name(inside, first, MAX_HEAD)
    try:
        agrees = name is None or loopback.is_same(
            policy, Target(split_authority(name)[0], target.port), target
        )
    except ValueError:
        agrees = False
    if not agrees:
        raise PolicyViolation(
            f"sandlot refused a connection to {target.short}: its TLS name was {name!r:.100}."
        )
    return seen
