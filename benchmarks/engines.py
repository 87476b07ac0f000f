"""What a start and a command cost on each provider, and against the engine's own exec.

scripts/test-engines docker podman --exec python benchmarks/engines.py bubblewrap docker podman gvisor

Elsewhere, it uses the engine that sandlot finds, and the default image.
"""

import os
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import httpx
from harness import Row, clear_environment, ratio, report, timed

from sandlot import Sandbox
from sandlot.providers.docker import address

CONTAINERS: dict[str, address.Family] = {"docker": "docker", "gvisor": "docker", "podman": "podman"}
WITHOUT_IMAGES = ("simulated", "subprocess", "bubblewrap")


def arguments(provider: str) -> dict[str, Any]:
    registry = os.environ.get("SANDLOT_TEST_REGISTRY")
    return {"image": f"{registry}/python:latest"} if registry and provider not in WITHOUT_IMAGES else {}


def median(name: str, samples: list[float]) -> Row:
    detail = f"from {min(samples) * 1000:.3g} to {max(samples) * 1000:.4g} ms"
    return Row(name, detail, statistics.median(samples) * 1000, None, "ms")


def against_exec(box: Sandbox, family: address.Family) -> Row:
    """The engine's side is its API on an open client, which is faster than its command line."""
    transport = httpx.HTTPTransport(uds=address.find(family).url.removeprefix("unix://"))
    with httpx.Client(transport=transport, base_url="http://engine", timeout=60) as engine:

        def own_exec() -> None:
            order = {"Cmd": ["true"], "AttachStdout": True, "AttachStderr": True}
            number = engine.post(f"/containers/{box.info.native_id}/exec", json=order).json()["Id"]
            engine.post(f"/exec/{number}/start", json={}).raise_for_status()
            assert engine.get(f"/exec/{number}/json").json()["ExitCode"] == 0

        name = f'{box.info.provider}: `run("true")`, against the engine\'s exec'
        most = 0.1 if box.info.provider == "docker" else None
        return ratio(
            name, timed(lambda: box.run("true").check()), timed(own_exec), most=most, rounds=6, block=5
        )


def against_pod_exec(box: Sandbox) -> Row:
    """The cluster's side is the official client, which is faster than kubectl."""
    import kubernetes

    sdk: Any = kubernetes
    namespace, pod = str(box.info.native_id).split("/")
    with sdk.config.new_client_from_config() as client:
        call = sdk.client.CoreV1Api(client).connect_get_namespaced_pod_exec

        def own_exec() -> None:
            process = sdk.stream.stream(
                call, pod, namespace, command=["true"], stdout=True, _preload_content=False
            )
            process.run_forever(timeout=60)
            assert process.returncode == 0

        name = 'kubernetes: `run("true")`, against the cluster\'s exec'
        return ratio(
            name, timed(lambda: box.run("true").check()), timed(own_exec), most=0.1, rounds=6, block=5
        )


def measure(provider: str) -> Iterator[Row]:
    def start() -> float:
        boxes: list[Sandbox] = []

        def first_command() -> None:
            boxes.append(Sandbox.create(provider, **arguments(provider)))
            boxes[0].run("true").check()

        try:
            return timed(first_command)()
        finally:
            for box in boxes:
                box.close()

    # The first one pulls the image.
    start()
    yield median(
        f"{provider}: create to the first command", [start() for _ in range(3 if provider == "qemu" else 7)]
    )
    with Sandbox.create(provider, **arguments(provider)) as box:
        run = timed(lambda: box.run("true").check())
        yield median(f'{provider}: `run("true")`', [run() for _ in range(50)])
        if provider in CONTAINERS:
            yield against_exec(box, CONTAINERS[provider])
        if provider == "kubernetes":
            yield against_pod_exec(box)


if __name__ == "__main__":
    clear_environment()
    report(row for provider in sys.argv[1:] or ["bubblewrap", "docker"] for row in measure(provider))
