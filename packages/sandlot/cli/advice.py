"""The lowest rung that holds a threat model, from four answers."""

from dataclasses import dataclass
from typing import Literal

from ..model.info import Isolation

Author = Literal["me", "semi-trusted", "model"]
Reach = Literal["nothing", "private", "production"]
Placement = Literal["this machine", "inside your network", "outside your network"]
THOUSANDS = 1000

_BY_AUTHOR: dict[Author, tuple[Isolation, Placement, str]] = {
    "me": ("process", "this machine", "Your own reviewed code may run as a process."),
    "semi-trusted": (
        "namespace",
        "this machine",
        "Semi-trusted code needs namespaces, which keep it from your files and your network.",
    ),
    "model": (
        "container",
        "outside your network",
        "Unreviewed code from a model goes in a container or microVM that is thrown away. It needs nothing "
        "private, so it runs outside your network, where an escape finds nothing.",
    ),
}
_PRIVATE = (
    "Code that needs {} stays inside your network, so its wall must not be the host's kernel: use gVisor "
    "or a VM. Give it only scoped credentials, as secrets."
)
_HOST = '["api.example.com"]'


@dataclass(frozen=True, kw_only=True)
class Advice:
    rung: Isolation
    placement: Placement
    reason: str
    create: str
    """The call, as Python. Its hosts and names are examples."""


def advise(author: Author, reach: Reach, runs: int, *, egress: bool) -> Advice:
    """Where two rules apply, the stricter wins."""
    rung, placement, reason = _BY_AUTHOR[author]
    if reach != "nothing":
        rung, placement = "gvisor", "inside your network"
        reason = _PRIVATE.format("private data" if reach == "private" else "production secrets")
    reasons = [reason]
    if many := runs >= THOUSANDS:
        rung = "vm"
        placement = "outside your network" if placement == "this machine" else placement
        reasons.append("But thousands of runs favour microVMs, each started from one snapshot.")
    if rung == "process":
        reasons.append("It then has your files and your network. If it should not, use namespaces.")
        return Advice(
            rung=rung, placement=placement, reason=" ".join(reasons), create='Sandbox.create("subprocess")'
        )

    arguments = [f'min_isolation="{rung}"', *(['snapshot="prepared"'] if many else [])]
    if placement == "outside your network":
        arguments.insert(0, '"e2b"')
        reasons.append("Any hosted provider will do.")
    if egress:
        arguments.append(f"network={_HOST}")
        reasons.append("Egress is denied but for the hosts that you name.")
    elif reach == "production":
        reasons.append("Egress is denied but for each secret's own hosts.")
    else:
        arguments.append('network="none"')
        reasons.append("Egress is off.")
    if reach == "production":
        arguments.append(f'secrets=[Secret.from_env("API_TOKEN", hosts={_HOST})]')
    create = f"Sandbox.create({', '.join(arguments)})"
    return Advice(rung=rung, placement=placement, reason=" ".join(reasons), create=create)
