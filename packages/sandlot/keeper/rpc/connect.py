"""Connects to a keeper: finds a running one, starts one, or stops one of another version."""

import asyncio
import contextlib
import functools
import itertools
import logging
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path
from typing import Any

from ...base.errors import InvalidArgument, NotFound, SandlotError, Unsupported
from ...base.loop import clock, in_thread
from ...base.printable import printable
from ...model.spec import Spec, store_spec
from ...network import stored
from ...network.secret import Secret
from ...providers import discovery
from ...state import box_records
from ...state.home import state_home
from .protocol import VERSION, ConnectionLost, OnNotification, RpcClient, RpcSocket
from .server import address, socket_family

# It forks at once, so that it is nobody's child to wait for. This sandlot may not be an installed one.
_DAEMON_PROGRAM = (
    "import os, sys; os.fork() and os._exit(0); sys.path.append(sys.argv[1]); "
    "from sandlot.keeper.daemon import main; main()"
)
# These hold the keys that an agent's grant brings later, and that the keeper would show for all its life.
_MODEL_VARIABLES = ("ANTHROPIC_", "CLAUDE_CODE_", "AWS_BEARER_TOKEN_")
# How long a keeper may be neither reachable nor dead, as it is while it ends.
_CONNECT_TIMEOUT = 40.0
_STOP_TIMEOUT = 120.0
_POLL_INTERVAL = 0.02
_log = logging.getLogger("sandlot")


async def poll_record(id_or_name: object) -> AsyncIterator[box_records.Record]:
    """Yield a box's current record, once for each try to reach it. Raises `NotFound` once there is none."""
    try:
        record = await in_thread(lambda: box_records.look_up(id_or_name))
    except NotFound:
        if not await _add_record_from_provider(str(id_or_name).strip()):
            raise
        record = await in_thread(lambda: box_records.look_up(id_or_name))
    for tries in itertools.count():
        yield record
        if tries * _POLL_INTERVAL > _CONNECT_TIMEOUT:
            raise Unsupported(
                f"The keeper of {record['id']}, process {record['pid']}, takes no calls from here. "
                "It must be in the same PID namespace, and SANDLOT_HOME on a local disk."
            )
        await asyncio.sleep(_POLL_INTERVAL if tries else 0)
        record = await in_thread(functools.partial(box_records.look_up, record["id"]))


async def connect(
    record: box_records.Record,
    secrets: Sequence[Secret] | None,
    on_notification: OnNotification = lambda *_: None,
) -> RpcClient | None:
    """Connect to a box's keeper. Returns None if it is not there now, or had to be stopped for its version.

    `secrets` are what the box would then be restarted with, or None if it is only to be ended.
    """
    sock = socket.socket(socket_family())
    sock.setblocking(False)
    try:
        with address(box_records.keeper_folder(record)) as path:
            sock.connect(path)
    except OSError as error:
        sock.close()
        if isinstance(error, FileNotFoundError | ConnectionError | BlockingIOError):
            return None
        raise SandlotError(f"The keeper of {record['id']} could not be reached: {error}.") from None
    client, has_box = RpcClient(await RpcSocket.open(sock), on_notification), False
    try:
        has_box = await client.call("hello", VERSION, record["id"])
    except ConnectionLost as error:
        if "suspended" in str(error):
            raise SandlotError(
                f"The keeper of {record['id']}, process {record['pid']}, does not answer. Resume or end it."
            ) from None
    except Unsupported:
        client.disconnect("it is of another version")
        await _stop_other_version(record, secrets)
    finally:
        if not has_box:
            client.disconnect("it was not there")
    return client if has_box else None


@contextlib.asynccontextmanager
async def start_daemon(secrets: Iterable[Secret]) -> AsyncIterator[RpcClient]:
    """Start a detached keeper, and give the connection on which to tell it which box to keep."""
    socket_family()
    # It needs this process's proxies, certificates and mirrors. It must not show a secret in /proc.
    values = {secret._value for secret in secrets}
    env = {
        name: value
        for name, value in os.environ.items()
        if os.fsencode(value.strip()) not in values and not name.startswith(_MODEL_VARIABLES)
    }
    env["SANDLOT_HOME"] = str(state_home())
    ours, theirs = socket.socketpair()
    with theirs, tempfile.TemporaryFile() as stderr:
        client = RpcClient(await RpcSocket.open(ours))

        def start() -> None:
            command = [sys.executable, "-P", "-c", _DAEMON_PROGRAM, str(Path(__file__).parents[3])]
            streams: dict[str, Any] = {"stdin": theirs, "stdout": subprocess.DEVNULL, "stderr": stderr}
            subprocess.run(command, **streams, env=env, start_new_session=True, check=False)

        try:
            try:
                await in_thread(start)
            except OSError as error:
                raise SandlotError(f"A keeper for the box could not be started: {error}.") from None
            theirs.close()
            yield client
        except ConnectionLost as error:
            tail = printable(os.pread(stderr.fileno(), 1 << 16, 0).decode(errors="replace").strip()[-1000:])
            raise SandlotError(f"The box could not be started, since {error}. {tail}".strip()) from None
        finally:
            client.disconnect("it has been started")


async def _add_record_from_provider(box_id: str) -> bool:
    """Record a box that another machine made, as a kept box without a keeper. False if there is none."""
    name = box_id.rpartition("-")[0]
    if not re.fullmatch(r"\w+-[0-9a-f]{12}", box_id) or name not in discovery.installed():
        return False
    for found in await discovery.load(name).list({}) or ():
        if found.id == box_id and not (found.keep and (found.expires or math.inf) <= time.time()):
            record: box_records.Record = {
                "id": box_id,
                "name": None,
                "provider": name,
                "labels": dict(found.labels),
                "secrets": {},
                "keep": True,
                "created": found.created,
                "expires": found.expires if found.keep else None,
                "keeper": "none",
                "pid": 0,
                "spec": store_spec(Spec()),
                "access": None,
            }
            await in_thread(functools.partial(box_records.add_unless_there, record))
            return True
    return False


async def _stop_other_version(record: box_records.Record, secrets: Sequence[Secret] | None) -> None:
    """Stop a kept box whose keeper speaks another version of the protocol, so that this one can start it."""
    box_id, pid = record["id"], record["pid"]
    if not record["keep"]:
        raise Unsupported(
            f"The box {box_id} belongs to process {pid}, which runs another version of sandlot. "
            "Use that version, or restart that program."
        )
    if secrets is not None:
        what = f"The box {box_id} was started by another version of sandlot"
        if missing := sorted(record["secrets"].keys() - {secret.name for secret in secrets}):
            raise InvalidArgument(
                f"{what}, and must be restarted. Secrets are never stored, so attach it with "
                f"secrets=[...] for {', '.join(missing)}, or run `sandlot stop {box_id}` first. Until "
                "then it goes on as it is."
            )
        stored.check_secrets(record["access"], secrets, complete=True)
        _log.warning("%s, so it is restarted. It keeps its files, but its processes end.", what)
    # At this signal a keeper of any version stops its box, and leaves the files.
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
    deadline = clock() + _STOP_TIMEOUT
    while box_records.is_running(record):
        if clock() > deadline:
            raise Unsupported(f"The keeper of {box_id}, process {pid}, did not stop. End it, and try again.")
        await asyncio.sleep(_POLL_INTERVAL)
