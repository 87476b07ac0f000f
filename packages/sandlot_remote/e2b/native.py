"""Starting, finding and reaching the SDK's own sandboxes."""

import json
from collections.abc import Mapping
from typing import Any

import e2b

from sandlot import NotFound, Unsupported
from sandlot.providers import Spec, finish

from .network import Network
from .sdk import Missing, call, defaults, every

VARIABLES = "sandlot-env"


def variables_label(spec: Spec) -> dict[str, str]:
    """Their names alone."""
    return {VARIABLES: json.dumps(sorted(spec.env))} if spec.env else {}


async def launch(
    template: str, key: str, network: Network, placeholders: Mapping[str, str], **given: Any
) -> e2b.AsyncSandbox:
    """Requests with one `key` start one sandbox between them. A cancellation waits for the answer."""
    given |= {"envs": {**given["envs"], **placeholders}, "network": network.options(placeholders)}
    given |= {"lifecycle": {"on_timeout": "kill"}, "idempotency_key": key, **defaults()}
    return await call(lambda: finish(e2b.AsyncSandbox.create(template, **given)))


async def find(labels: Mapping[str, str]) -> list[e2b.SandboxInfo]:
    """Only sandlot's own."""
    query = e2b.SandboxQuery(metadata={**labels, "sandlot-box": "true"})
    return await every(e2b.AsyncSandbox.list(query, **defaults()))


async def newest(box_id: str) -> e2b.SandboxInfo | None:
    """During a rollback, a box has two."""
    return max(await find({"sandlot-id": box_id}), key=lambda each: each.started_at, default=None)


async def connect(found: e2b.SandboxInfo, account: e2b.ApiParams) -> e2b.AsyncSandbox:
    if found.state == e2b.SandboxState.PAUSED:
        raise Unsupported(f"The sandbox {found.sandbox_id} is paused. Resume it with E2B's SDK or CLI first.")
    try:
        # This only ever lengthens a lifetime, and by default to five minutes.
        return await call(lambda: e2b.AsyncSandbox.connect(found.sandbox_id, timeout=1, **account))
    except Missing:
        raise NotFound(f"The E2B sandbox {found.sandbox_id} has just ended. Create a new one.") from None


async def shell(native: e2b.AsyncSandbox, script: str, user: str | None = "root") -> str:
    """For short scripts of sandlot's own, which are all safe to repeat."""
    return (await call(lambda: native.commands.run(script, user=user, shell=["/bin/sh", "-c"]))).stdout
