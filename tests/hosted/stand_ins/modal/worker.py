"""The half of Modal's stand-in that runs commands: the gRPC service that each of Modal's workers has.

As there, a command outlives its client and can't be killed, and input and output resume from byte offsets.
"""

import asyncio
import contextlib
import functools
import secrets
import time

from grpclib import GRPCError, Status
from modal_proto import task_command_router_pb2 as router
from modal_proto.task_command_router_grpc import TaskCommandRouterBase

from hosted.stand_ins import backing
from sandlot import SandboxGone

_FAULTS = {
    "auth": (Status.UNAUTHENTICATED, "Token ID or secret is invalid"),
    "quota": (Status.RESOURCE_EXHAUSTED, "Workspace billing cycle spend limit reached"),
    "rate_limit": (Status.RESOURCE_EXHAUSTED, "Rate limit exceeded"),
    "unavailable": (Status.UNAVAILABLE, "Service unavailable"),
}
_MOST_ARGUMENTS = 1 << 16


def rpc(op):
    """Makes a handler of `method(self, request, stream)`, which gives its answer, or else sends several."""

    def wrap(method):
        @functools.wraps(method)
        async def handle(self, stream):
            request = await stream.recv_message()
            try:
                async with self.service.call(op):
                    self.authenticate(request, stream.metadata)
                    # A service doesn't stop because its client has hung up.
                    answer = await asyncio.shield(method(self, request, stream))
                if hasattr(answer, "__aiter__"):
                    async with contextlib.aclosing(answer):
                        async for message in answer:
                            await stream.send_message(message)
                else:
                    await stream.send_message(answer)
            except backing.Fault as fault:
                raise GRPCError(*_FAULTS[fault.kind]) from None
            except backing.Dropped:
                raise GRPCError(Status.UNAVAILABLE, "Connection reset") from None
            except SandboxGone:
                raise GRPCError(Status.NOT_FOUND, "Task has already finished") from None

        handle.is_rpc = True
        return handle

    return wrap


class Partial:
    """Serves the methods that are marked with `rpc`. The others answer UNIMPLEMENTED."""

    def __new__(cls, *_):
        cls.__abstractmethods__ = frozenset()
        return super().__new__(cls)

    def __mapping__(self):
        return {path: each for path, each in super().__mapping__().items() if hasattr(each.func, "is_rpc")}


class Task:
    """A sandbox, as its worker knows it."""

    def __init__(self, machine, definition):
        self.machine, self.definition = machine, definition
        self.id, self.jwt = f"ta-{secrets.token_hex(12)}V", secrets.token_hex(16)
        self.main, self.commands = None, {}


class Worker(Partial, TaskCommandRouterBase):
    def __init__(self, service, tasks):
        self.service, self._tasks = service, tasks

    def authenticate(self, request, metadata):
        task = self._tasks.get(request.task_id)
        if task is None or task.machine.why:
            raise GRPCError(Status.NOT_FOUND, "Task has already finished")
        if metadata.get("authorization") != f"Bearer {task.jwt}":
            raise GRPCError(Status.UNAUTHENTICATED, "Invalid token")

    @rpc("start")
    async def TaskExecStart(self, request, _):
        task = self._tasks[request.task_id]
        if sum(map(len, request.command_args)) > _MOST_ARGUMENTS:
            raise GRPCError(Status.INVALID_ARGUMENT, "Argument list too long")
        if request.timeout_secs or request.HasField("pty_info"):
            raise GRPCError(Status.UNIMPLEMENTED, "The stand-in has no deadlines or terminals for commands")
        # The id is also the key that makes a repeated request harmless.
        if request.exec_id not in task.commands:
            env = {
                name: value for each in request.secret_sources for name, value in each.env.contents.items()
            }
            start = task.machine.start(request.command_args, cwd=request.workdir or "/", env=env)
            task.commands[request.exec_id] = asyncio.create_task(start)
        await task.commands[request.exec_id]
        return router.TaskExecStartResponse()

    @rpc("stdin")
    async def TaskExecStdinWrite(self, request, _):
        await _feed(await self._process(request), request)
        return router.TaskExecStdinWriteResponse()

    @rpc("renew")
    async def SandboxStdinWriteV2(self, request, _):
        task = self._tasks[request.task_id]
        await _feed(task.main, request)
        task.machine.notes["main_was_told"] = [request.data.decode(), time.time()]
        return router.SandboxStdinWriteV2Response()

    @rpc("output")
    async def TaskExecStdioRead(self, request, _):
        process = await self._process(request)
        wants_stdout = request.file_descriptor == router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDOUT

        async def output():
            async with contextlib.aclosing(process.follow(0)) as events:
                async for event in events:
                    data = event.data[max(0, request.offset - event.offset) :]
                    if data and wants_stdout == (event.stream == "stdout"):
                        yield router.TaskExecStdioReadResponse(data=data)

        return output()

    @rpc("wait")
    async def TaskExecWait(self, request, _):
        code = await (await self._process(request)).wait()
        if self._tasks[request.task_id].machine.why:
            raise SandboxGone
        return router.TaskExecWaitResponse(**({"signal": code - 128} if code > 128 else {"code": code}))

    @rpc("snapshot")
    async def TaskSnapshotFilesystem(self, request, _):
        image_id = f"im-{request.snapshot_id}"
        if image_id not in self.service.snapshots:
            self.service.snapshots[image_id] = await self._tasks[request.task_id].machine.snapshot()
            self.service.snapshot_lives[image_id] = request.ttl_seconds
        return router.TaskSnapshotFilesystemResponse(image_id=image_id)

    async def _process(self, request):
        if (started := self._tasks[request.task_id].commands.get(request.exec_id)) is None:
            raise GRPCError(Status.NOT_FOUND, "No such exec")
        return await started


async def _feed(process, request):
    async with process.notes.setdefault("lock", asyncio.Lock()):
        written = process.notes.get("written", 0)
        if request.offset > written:
            raise GRPCError(Status.FAILED_PRECONDITION, f"Offset {request.offset} is past {written}")
        if process.exit_code is not None:
            raise GRPCError(Status.FAILED_PRECONDITION, "The process has exited")
        if fresh := request.data[written - request.offset :]:
            process.notes["written"] = written + len(fresh)
            await process.write(fresh)
        if request.eof:
            await process.close_stdin()
