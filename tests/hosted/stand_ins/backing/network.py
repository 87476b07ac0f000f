"""The Internet, as a stand-in's boxes see it. Their own sandlot proxy plays the service's firewall.

This changes that proxy in the stand-in's process alone, where neither the SDK nor the code under test runs.
"""

import dataclasses
import secrets
import socket

from sandlot import Secret
from sandlot.network.policy import Policy
from sandlot.network.proxy import dialer

SITES = {}
"""The only names that there are, and the loopback port that serves each, whichever port is asked for."""


class _Rewrite(Secret):
    """The proxy ends TLS for a secret's hosts, which is what a service does to put a header in."""

    def __init__(self, number, host, function):
        super().__init__(f"STAND_IN_RULE_{number}", secrets.token_hex(16), hosts=[host])
        self.function = function


def as_secrets(rewrites):
    return [_Rewrite(number, *rule) for number, rule in enumerate(rewrites.items())]


def install():
    look_up, decide = socket.getaddrinfo, Policy.decide

    def only_sites(host, port, *arguments, **more):
        if host not in SITES and host not in ("127.0.0.1", "localhost"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return look_up("127.0.0.1", SITES.get(host, port), *arguments, **more)

    def decide_and_rewrite(self, target, method, path, headers, *, tls):
        decision = decide(self, target, method, path, headers, tls=tls)
        if not tls or not (rules := self.secrets_for(target)):
            return decision
        plain = {name.decode().lower(): value.decode("latin-1") for name, value in decision.headers}
        for held in rules:
            plain = held.secret.function(method, path, plain)
        changed = [(name.encode(), value.encode("latin-1")) for name, value in plain.items()]
        return dataclasses.replace(decision, headers=changed)

    socket.getaddrinfo, Policy.decide = only_sites, decide_and_rewrite
    # The sites stand for public ones.
    dialer.is_public, dialer._is_own = (lambda *_: True), (lambda *_: False)
