"""Reaching a host that the policy allows: directly, or through the host's own proxy."""

import asyncio
import base64
import contextlib
import ipaddress
import os
import socket
import ssl
import urllib.request
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from ...base.loop import in_thread
from ...boxes.interface import Connection
from ...boxes.sockets import Socket
from ..hosts import Address, HostRule, Target, address_of, is_loopback, is_public, is_reserved
from ..policy import PolicyViolation, denial
from . import trust
from .http import MAX_HEAD
from .streams import TlsStream, Wrapper

DIAL_TIME = 30.0
# For an address that isn't the last, so that a dead IPv6 route doesn't use up all of the time.
_ATTEMPT_TIME = 4.0
# These are reserved for documentation.
_NOBODYS: dict[int, str] = {socket.AF_INET: "203.0.113.251", socket.AF_INET6: "2001:db8:ffff::fb"}

Endpoint = tuple[int, tuple[Any, ...]]


class Unreachable(Exception):
    """The host is allowed, but could not be reached."""

    status = 502


class NotListening(Unreachable):
    """A peer has no server on that port, or has none yet."""


class ClosedAddress(PolicyViolation):
    """A host is allowed, but not at any of the `addresses` that it has."""

    def __init__(self, message: str, addresses: list[Address]) -> None:
        super().__init__(message)
        self.addresses = addresses


async def closed_addresses(target: Target, rule: HostRule) -> list[Address]:
    """The addresses of an allowed host, IPv4 first, if `rule` may lead to none of them and none is denied."""
    try:
        async with asyncio.timeout(DIAL_TIME):
            await _routes(target, rule)
    except ClosedAddress as error:
        return sorted(error.addresses, key=lambda address: (address.version, address))
    except (OSError, PolicyViolation):
        # `dial` says why.
        pass
    return []


def upstream_proxy(target: Target, rule: HostRule, *, tls: bool) -> SplitResult | None:
    if is_loopback(target.host):
        return None
    proxies = urllib.request.getproxies_environment()
    url = rule.proxy or proxies.get("https" if tls else "http") or proxies.get("all")
    if not url or _bypasses(target, proxies):
        return None
    try:
        proxy = urlsplit(url if "://" in url else f"http://{url}")
        if proxy.scheme in ("http", "https") and proxy.hostname and proxy.port != 0:
            return proxy
    except ValueError:
        pass
    raise Unreachable(f"sandlot can't reach {target.short}: the host's proxy must be an http or https URL.")


def proxy_credentials(proxy: SplitResult) -> list[tuple[bytes, bytes]]:
    if proxy.username is None:
        return []
    pair = unquote_to_bytes(proxy.username) + b":" + unquote_to_bytes(proxy.password or "")
    return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(pair))]


async def dial(
    target: Target, rule: HostRule, proxy: SplitResult | None, trusted: bytes, *, tls: bool, tunnel: bool
) -> Connection:
    """Connect to `target`, over verified TLS if `tls`. Without `tunnel`, stop at the upstream proxy."""
    async with _dialling(target, proxy):
        with contextlib.ExitStack() as on_failure:
            endpoints = await (_resolve(_proxy_target(proxy)) if proxy else _routes(target, rule))
            connection = await _connect(endpoints)
            on_failure.callback(connection.close)
            if proxy and proxy.scheme == "https":
                connection = await _start_tls(connection, _proxy_target(proxy).host, trusted)
            if proxy and tunnel:
                # By address if any is closed to it, since the proxy's own look-up might give that one.
                host = (await _routes(target, rule))[0][1][0] if rule.checks_address else target.host
                connection = await _tunnel(connection, Target(host, target.port), proxy)
            if tls:
                connection = await _start_tls(connection, target.host, trusted)
            on_failure.pop_all()
            return connection


async def secure(connection: Connection, target: Target, trusted: bytes) -> Connection:
    """Start verified TLS on a connection from `dial`. It is closed if that fails."""
    try:
        async with _dialling(target, None):
            return await _start_tls(connection, target.host, trusted)
    except BaseException:
        connection.close()
        raise


@contextlib.asynccontextmanager
async def _dialling(target: Target, proxy: SplitResult | None) -> AsyncIterator[None]:
    """Limit the time of the block, and turn its failures into `Unreachable`."""
    try:
        async with asyncio.timeout(DIAL_TIME):
            yield
        return
    except ssl.SSLCertVerificationError as error:
        reason = f"its certificate is not trusted on the host ({error.verify_message})"
    except TimeoutError:
        reason = "it did not answer in time"
    except socket.gaierror as error:
        reason = f"the name could not be looked up on the host ({error.strerror})"
    except OSError as error:
        reason = (
            os.strerror(error.errno) if error.errno and not isinstance(error, ssl.SSLError) else str(error)
        )
    raise Unreachable(f"sandlot can't reach {target.short}{' through the proxy' * bool(proxy)}: {reason}.")


def _proxy_target(proxy: SplitResult) -> Target:
    return Target(proxy.hostname or "", proxy.port or (443 if proxy.scheme == "https" else 80))


async def _resolve(target: Target) -> list[Endpoint]:
    # Names under .localhost are loopback by definition, whatever a resolver says.
    host = "localhost" if target.host.endswith(".localhost") else target.host
    found = await asyncio.get_running_loop().getaddrinfo(host, target.port, type=socket.SOCK_STREAM)
    return [(family, address) for family, _, _, _, address in found]


async def _routes(target: Target, rule: HostRule) -> list[Endpoint]:
    """The addresses that may be dialled. They are checked after the look-up, and not looked up again."""
    endpoints = await _resolve(target)
    if is_loopback(target.host):
        endpoints = [endpoint for endpoint in endpoints if ipaddress.ip_address(endpoint[1][0]).is_loopback]
    allowed, denied = [], []
    for endpoint in endpoints:
        address = ipaddress.ip_address(endpoint[1][0])
        if entries := [entry for entry in rule.deny if entry.includes(address)]:
            denied += entries
        elif rule.exact or str(address) in rule.pinned or _is_open(address, rule):
            allowed.append(endpoint)
    if allowed:
        return allowed
    if denied:
        raise denial(target, denied[0])
    kind = "outside the allowed ranges, or is one that no range opens" if rule.ranges else "a private address"
    raise ClosedAddress(
        f"sandlot refused a connection to {target.short}: it is {kind}, which is only "
        "allowed for a host that is named exactly.",
        [ipaddress.ip_address(endpoint[1][0]) for endpoint in endpoints],
    )


def _is_open(address: Address, rule: HostRule) -> bool:
    """Whether a wildcard or a range may lead to `address`."""
    if isinstance(address, ipaddress.IPv6Address):
        address = address.ipv4_mapped or address
    in_range = any(each.network and address in each.network for each in rule.ranges)
    if not (is_public(address) or (in_range and not is_reserved(address))):
        return False
    return not _is_own(address, socket.AF_INET if address.version == 4 else socket.AF_INET6)


def _is_own(address: Address, family: int) -> bool:
    """Whether this is one of the host's own addresses, which lead to services behind its firewall."""
    # The route below misses an interface's second address. Some hosts let a program bind any address.
    if _can_bind(str(address), family) and not _can_bind(_NOBODYS[family], family):
        return True
    # Connecting a UDP socket only picks the route: it sends nothing.
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 9))
        return bool(ipaddress.ip_address(probe.getsockname()[0]) == address)
    return False


def _can_bind(address: str, family: int) -> bool:
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind((address, 0))
        return True
    return False


async def _connect(endpoints: list[Endpoint]) -> Connection:
    for endpoint in endpoints[:-1]:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_ATTEMPT_TIME):
                return await _attempt(*endpoint)
    return await _attempt(*endpoints[-1])


async def _attempt(family: int, address: tuple[Any, ...]) -> Connection:
    raw = socket.socket(family)
    connection = Socket(raw)
    try:
        await asyncio.get_running_loop().sock_connect(raw, address)
    except BaseException:
        connection.close()
        raise
    return connection


async def _start_tls(connection: Connection, name: str, trusted: bytes) -> Connection:
    tls = TlsStream(connection, await in_thread(lambda: trust.client_context(trusted)), name)
    await tls.handshake()
    return tls


async def _tunnel(connection: Connection, target: Target, proxy: SplitResult) -> Connection:
    headers = [(b"Host", str(target).encode()), *proxy_credentials(proxy)]
    lines = [f"CONNECT {target} HTTP/1.1".encode(), *(b": ".join(header) for header in headers), b"", b""]
    await connection.write(b"\r\n".join(lines))
    response = b""
    while b"\r\n\r\n" not in response:
        data = await connection.read()
        response += data
        if not data or len(response) > MAX_HEAD + len(data):
            raise OSError("the proxy gave no answer")
    head, _, early = response.partition(b"\r\n\r\n")
    status = head[9:12]
    if not status.startswith(b"2"):
        raise OSError(f"the proxy answered {int(status) if status.isdigit() else 'nonsense'}")
    return Wrapper(connection, early)


def _bypasses(target: Target, proxies: dict[str, str]) -> bool:
    if address := address_of(target.host):
        for entry in proxies.get("no", "").split(","):
            with contextlib.suppress(ValueError):
                if address in ipaddress.ip_network(entry.strip(), strict=False):
                    return True
    names = {"no": proxies.get("no", "").replace("*.", ".")}
    return bool(urllib.request.proxy_bypass_environment(str(target), names))  # type: ignore[attr-defined]
