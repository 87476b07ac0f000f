"""Starting a pod, saying why it is stuck or has ended, and deleting it."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator

from sandlot import Conflict, NotFound, ProviderError, SandboxGone, SandlotError, Unavailable, printable
from sandlot.providers import AtLimit, finish, retry

from .api import Api, Json
from .exec import CONTAINER, KILLED, run_script
from .pod_spec import LEASE_ENDED, container_of

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_NO_CONTAINER = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
# The kubelet's words for a pod past its own limit. A node that runs short is "low on resource" instead.
_OWN_DISK_LIMIT = re.compile(r"Evicted: .*exceed(s|ed) (the|its) .*limit")
_POLL_INTERVAL = 5
_STATUS_DELAY = 20.0
_PINNED = (
    " A snapshot needs the very image that it was made on. To run a cached setup again, pass rebuild=True. "
    "For a loaded snapshot, push its archive with `skopeo copy --preserve-digests`, and load it with "
    "options={'pushed_as': 'REGISTRY/NAME'}."
)


async def submit(api: Api, manifest: Json) -> Json:
    """Create a pod, and return it as the cluster admitted it."""
    try:
        return await retry(lambda: finish(api.call("POST", "pods", manifest)))
    except Conflict:
        # The answer to an earlier try was lost.
        return await retry(lambda: api.call("GET", f"pods/{manifest['metadata']['name']}"))
    except NotFound as error:
        raise Unavailable(f"{error} Create it, or name another in options['namespace'].") from None


async def wait_until_running(api: Api, name: str, timeout: float) -> Json:
    """Wait for a pod to run. A failure that will not pass is raised at once."""
    deadline = time.monotonic() + timeout

    async def follow() -> Json | None:
        seconds = int(min(_POLL_INTERVAL, max(1, deadline - time.monotonic())))
        async with contextlib.aclosing(api.watch(name, seconds)) as changes:
            async for pod in changes:
                if _is_running(pod):
                    return pod
        return None

    while (pod := await retry(follow)) is None:
        pod = await retry(lambda: find(api, name))
        if pod is None:
            raise SandboxGone(f"The pod {name} was deleted before it started. Try again.")
        if _is_running(pod):
            break
        warning = await _last_warning(api, name)
        if "no runtime for" in warning or "failed to find runtime handler" in warning:
            raise Unavailable(f"The pod's node lacks its runtime: {warning}. Check options['runtime_class'].")
        if time.monotonic() > deadline:
            reasons = [each["message"] for each in pod["status"].get("conditions", ()) if "message" in each]
            why = warning or _clean(next(iter(reasons), "it is still pending"))
            raise ProviderError(
                f"The pod {name} did not start in {timeout:g} s: {why}. If the cluster is only slow, "
                "raise options['start_timeout']."
            )
        # A proxy may end every watch at once.
        await asyncio.sleep(0.2)
    return pod


async def find(api: Api, name: str) -> Json | None:
    try:
        return await api.call("GET", f"pods/{name}")
    except NotFound:
        return None


async def delete(api: Api, name: str) -> None:
    with contextlib.suppress(NotFound):
        await api.call("DELETE", f"pods/{name}")


async def why_ended(api: Api, name: str) -> str | None:
    """Ask why a pod that has run has ended. None if it has not."""
    pod = await find(api, name)
    if not end_reason(pod):
        with contextlib.suppress(ProviderError, NotFound):
            await run_script(api, name, ":")
            return None
    # A node kills an evicted pod some seconds before it says why.
    deadline = time.monotonic() + _STATUS_DELAY
    while pod and "deletionTimestamp" not in pod["metadata"] and pod["status"].get("phase") == "Running":
        if time.monotonic() > deadline or _state(pod).get("terminated", {}).get("exitCode", KILLED) != KILLED:
            break
        await asyncio.sleep(0.5)
        pod = await find(api, name)
    return end_reason(pod)


@contextlib.asynccontextmanager
async def unless_ended(api: Api, name: str) -> AsyncIterator[None]:
    """Raise `SandboxGone` in place of the block's error if the pod has ended, since that can cause any."""
    try:
        yield
    except SandlotError as error:
        why = None
        with contextlib.suppress(SandlotError):
            why = await why_ended(api, name)
        if why:
            raise SandboxGone(f"The box {name} is gone: {why}. Create a new one.") from error
        raise


def image_id(pod: Json) -> str:
    """The image that a running pod's node uses: "REPOSITORY@DIGEST", or only a digest."""
    return str(_status(pod).get("imageID", ""))


def end_reason(pod: Json | None) -> str | None:
    """Why a pod has ended, as a clause. None if it has not."""
    if pod is None or "deletionTimestamp" in pod["metadata"]:
        return "its pod was deleted"
    status, ended = pod["status"], _state(pod).get("terminated")
    if status.get("reason") == "DeadlineExceeded":
        seconds = pod["spec"]["activeDeadlineSeconds"]
        return AtLimit(f"it reached its deadline of {seconds} s (options['deadline'])")
    if status.get("phase") == "Failed" and "reason" in status:
        why = f"its node ended it ({_clean(status['reason'])}: {_clean(status.get('message', ''))})"
        return AtLimit(why) if _OWN_DISK_LIMIT.search(why) else why
    if ended is None:
        return "its pod has ended" if status.get("phase") in ("Failed", "Succeeded") else None
    if ended.get("exitCode") == LEASE_ENDED:
        return "its lease ran out, since nobody renewed it"
    if ended.get("reason") == "OOMKilled":
        return AtLimit("its pod was killed for lack of memory")
    return f"its container ended ({_clean(ended.get('message') or ended.get('reason', ''))})"


def _is_running(pod: Json) -> bool:
    """Whether the box's container runs. Raises if it never will."""
    waiting = _state(pod).get("waiting", {})
    reason, message = waiting.get("reason"), _clean(waiting.get("message", ""))
    image = container_of(pod)["image"]
    # A node that is asked for many pods at once puts some of their pulls off.
    if reason in _NO_IMAGE and "QPS exceeded" not in message:
        raise ProviderError(
            f"The cluster can't pull the image {image!r}: {message}. Check its name. A private one needs "
            "options={'pod': {'imagePullSecrets': [{'name': ...}]}}." + (_PINNED if "@" in image else "")
        )
    why = message if reason in _NO_CONTAINER else end_reason(pod)
    if why:
        remedy = "An image needs `sh` and `sleep`." if '"sh"' in why else "Try again."
        # It was deleted, evicted or preempted, so another pod may well start.
        removed = "deletionTimestamp" in pod["metadata"] or "reason" in pod["status"]
        kind = SandboxGone if removed else ProviderError
        raise kind(f"The pod {pod['metadata']['name']} could not start: {why}. {remedy}")
    return "running" in _state(pod)


def _state(pod: Json) -> Json:
    return dict(_status(pod).get("state", {}))


def _status(pod: Json) -> Json:
    return next(
        (each for each in pod["status"].get("containerStatuses", ()) if each["name"] == CONTAINER), {}
    )


async def _last_warning(api: Api, name: str) -> str:
    with contextlib.suppress(ProviderError):
        if events := await api.items("events", fieldSelector=f"involvedObject.name={name},type=Warning"):
            return _clean(events[-1].get("message", ""))
    return ""


def _clean(text: str) -> str:
    return printable(text).strip().rstrip(".")[:600]
