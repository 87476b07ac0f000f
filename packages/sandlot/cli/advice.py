"""Which isolation level some code needs, and what each provider lacks."""

from dataclasses import dataclass
from typing import Literal

from ..model.info import Isolation
from ..providers.base import Provider

Author = Literal["me", "semi-trusted", "model"]
Reach = Literal["nothing", "private", "production"]
Placement = Literal["this machine", "inside your network", "outside your network"]
THOUSANDS = 1000

_BY_AUTHOR: dict[Author, tuple[Isolation, Placement, str]] = {
    "me": ("process", "this machine", "Code that you have reviewed can run as a plain process."),
    "semi-trusted": (
        "namespace",
        "this machine",
        "Semi-trusted code needs namespaces, which keep it from your files and your network.",
    ),
    "model": (
        "container",
        "outside your network",
        "Unreviewed code from a model belongs in a disposable container or microVM. It needs nothing "
        "private, so run it outside your network, where an escape can reach nothing of yours.",
    ),
}
_PRIVATE = (
    "Code that needs {} runs inside your network, so it must not share the host's kernel: use gVisor "
    "or a VM. Give it only scoped credentials, as secrets."
)
_HOST = '["api.example.com"]'
_FEATURES = {
    "images": "images",
    "builds": "Dockerfiles",
    "mounts": "mounts",
    "share": "box.share",
    "egress": "network rules and secrets",
    "names": "direct connections by name",
    "tcp": "direct connections by address",
    "snapshots": "snapshots",
    "keep": "kept boxes",
    "sync": "file transfers",
    "python": "Python cells",
    "ports": "exposed ports",
    "public": "public URLs",
    "stdin": "streamed input",
    "signals": "signals",
    "pty": "terminals",
}
_LIMITS = {"cpus": "CPU", "memory": "memory", "disk": "disk space", "pids": "processes"}


@dataclass(frozen=True, kw_only=True)
class Advice:
    """What `sandlot choose` recommends."""

    rung: Isolation
    """The isolation level. The field names are the keys of `choose --json`."""
    placement: Placement
    reason: str
    create: str
    """The call, as Python. Its hosts and names are examples."""


def advise(author: Author, reach: Reach, runs: int, *, egress: bool) -> Advice:
    """Recommend the weakest isolation that is safe. Where two rules apply, the stricter wins."""
    isolation, placement, reason = _BY_AUTHOR[author]
    if reach != "nothing":
        isolation, placement = "gvisor", "inside your network"
        reason = _PRIVATE.format("private data" if reach == "private" else "production secrets")
    reasons = [reason]
    many = runs >= THOUSANDS
    if many:
        isolation = "vm"
        placement = "outside your network" if placement == "this machine" else placement
        reasons.append("For thousands of runs, use microVMs, each started from one snapshot.")
    if isolation == "process":
        reasons.append("If it should not have your files and your network, use namespaces.")
        create = 'Sandbox.create("subprocess")'
        return Advice(rung=isolation, placement=placement, reason=" ".join(reasons), create=create)

    arguments = [f'min_isolation="{isolation}"', *(['snapshot="prepared"'] if many else [])]
    if placement == "outside your network":
        arguments.insert(0, '"e2b"')
        reasons.append("Any hosted provider will do.")
    if egress:
        arguments.append(f"network={_HOST}")
        reasons.append("It can reach only the hosts that you list.")
    elif reach == "production":
        reasons.append("It can reach only each secret's own hosts.")
    else:
        arguments.append('network="none"')
        reasons.append("It gets no network access.")
    if reach == "production":
        arguments.append(f'secrets=[Secret.from_env("API_TOKEN", hosts={_HOST})]')
    create = f"Sandbox.create({', '.join(arguments)})"
    return Advice(rung=isolation, placement=placement, reason=" ".join(reasons), create=create)


def limitations(provider: Provider) -> list[str]:
    """What a provider lacks even at its best, in sentences."""
    lacking = {
        "Does not support": [words for name, words in _FEATURES.items() if name not in provider.capabilities],
        "Enforces no limit on": [words for name, words in _LIMITS.items() if name not in provider.enforces],
    }
    lists = [f"{lead} {', '.join(items)}." for lead, items in lacking.items() if items]
    return [*provider.waived.values(), *lists]
