"""A hosted service whose account is in this process's memory. A machine is a folder, in bubblewrap."""

import asyncio
import itertools
import os
import shutil
import subprocess
import threading
import time
from dataclasses import replace

from sandlot import AuthFailed, ProviderError, QuotaExceeded, RateLimited
from sandlot.providers import (
    HostedProvider,
    Machine,
    MachineDetails,
    ResourceMissing,
    Service,
    StoredSecret,
    SupportsPublicUrl,
    SupportsRenewal,
    SupportsSecrets,
    SupportsSnapshots,
    SupportsWrap,
)
from sandlot.providers.local.jail import find_bwrap
from support.bare import Process

KEY = "dummy-key-0123456789"
_ISOLATION = """--unshare-all --as-pid-1 --die-with-parent --new-session --cap-drop ALL --ro-bind /usr /usr
--symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc
--dev /dev --tmpfs /tmp"""


class SdkError(Exception):
    """It quotes the key, as some SDKs' errors do."""

    def __init__(self, kind, detail=""):
        super().__init__(f"{kind} for {os.environ.get('MEMORY_KEY')} {detail}")
        self.kind = kind


class Account:
    """What the service holds and bills for, and the faults that a test has planned."""

    def __init__(self, folder):
        self.folder, self.bwrap = folder, find_bwrap()
        self.machines, self.secrets, self.snapshots = {}, {}, set()
        self.calls, self.processes, self.by_key, self.started_from = [], {}, {}, {}
        self.open_clients = 0
        self.max_lifetime = float("inf")
        self.unlisted_for = 0
        """How many searches find nothing."""
        self.holding, self.released = threading.Event(), threading.Event()
        self._faults, self._numbers = {}, itertools.count()

    def fail(self, call, kind, times=1000, skip=0):
        """Fail a call with "auth", "quota", "rate_limit" or "unavailable", once `skip` have worked.

        "lost" does what was asked and then fails. "held" does it, and answers only once `released` is set.
        """
        self._faults[call] = [kind] * times + [None] * skip

    def heal(self):
        self._faults.clear()
        self.released.set()

    def new_id(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def add(self, labels, **fields):
        machine = Machine(id=self.new_id("m"), labels=labels, created=time.time(), **fields)
        (self.folder / machine.id).mkdir()
        self.machines[machine.id] = machine
        return machine

    def change(self, machine_id, **fields):
        self.machines[machine_id] = replace(self.machines[machine_id], **fields)

    def halt(self, machine_id):
        for process in self.processes.pop(machine_id, ()):
            process.kill()

    def end(self, machine_id):
        if self.machines.pop(machine_id, None) is None:
            raise SdkError("missing")
        self.halt(machine_id)

    async def request(self, call, action, detail=""):
        self.calls.append(call)
        kind = (self._faults.get(call) or [None]).pop()
        if kind not in (None, "lost", "held"):
            raise SdkError(kind, detail)
        result = action()
        if kind == "held":
            self.holding.set()
            await asyncio.to_thread(self.released.wait, 60)
        if kind == "lost":
            raise SdkError("unavailable")
        return result


class MinimalService(Service):
    """Only what every service must have."""

    title = "Memory"
    key_variables = ("MEMORY_KEY",)
    account: Account

    async def open(self):
        await super().open()
        self.account.open_clients += 1

    async def close(self):
        self.account.open_clients -= 1

    def classify(self, error, message):
        kinds = {
            "auth": AuthFailed,
            "quota": QuotaExceeded,
            "rate_limit": RateLimited,
            "missing": ResourceMissing,
        }
        if isinstance(error, SdkError):
            return (
                kinds[error.kind](message) if error.kind in kinds else ProviderError(message, transient=True)
            )
        return None

    async def create(self, request):
        account = self.account

        def make():
            if request.key not in account.by_key:
                machine = account.add(request.labels, expires=time.time() + request.lifetime)
                account.by_key[request.key] = machine
                if request.snapshot:
                    account.started_from[machine.id] = source = request.snapshot["id"]
                    shutil.copytree(account.folder / source, account.folder / machine.id, dirs_exist_ok=True)
            return account.by_key[request.key]

        return await account.request("create", make)

    async def get(self, machine_id):
        return await self.account.request("get", lambda: self.account.machines.get(machine_id))

    async def list(self, labels):
        """It ignores the labels, as a careless service might."""
        self.account.unlisted_for -= 1
        listed = self.account.unlisted_for < 0
        return await self.account.request("list", lambda: [*self.account.machines.values()] * listed)

    async def delete(self, machine_id):
        await self.account.request("delete", lambda: self.account.end(machine_id))

    async def start(self, machine, argv):
        account = self.account

        def spawn():
            command = [
                account.bwrap,
                *_ISOLATION.split(),
                "--bind",
                account.folder / machine.id,
                "/workspace",
            ]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            popen = subprocess.Popen([*command, *argv], env={"PATH": "/bin"}, **pipes)
            account.processes.setdefault(machine.id, []).append(popen)
            return Process(popen)

        return await account.request("start", spawn)


class FullService(
    MinimalService, SupportsRenewal, SupportsSnapshots, SupportsSecrets, SupportsPublicUrl, SupportsWrap
):
    """Every optional part too."""

    search_delays = (0, 0)
    shortens_lifetimes = True

    async def describe(self, machine, spec):
        secrets = [each.name for each in spec.egress.credentials]
        return await self.account.request("describe", lambda: MachineDetails(secrets=secrets))

    async def extend(self, machine, seconds):
        expires = min(time.time() + seconds, machine.created + self.account.max_lifetime)
        await self.account.request("extend", lambda: self.account.change(machine.id, expires=expires))

    async def url(self, machine, port):
        return f"https://{machine.id}-{port}.test"

    async def machine_of(self, native):
        return await self.get(native.id)

    async def snapshot(self, machine, box):
        account = self.account
        snapshot_id = account.new_id("s")
        box.track(snapshot_id)

        def copy():
            shutil.copytree(account.folder / machine.id, account.folder / snapshot_id)
            account.snapshots.add(snapshot_id)
            return {"id": snapshot_id}

        return await account.request("snapshot", copy)

    async def delete_snapshot(self, snapshot_id):
        account = self.account

        def delete():
            if snapshot_id not in account.snapshots:
                raise SdkError("missing")
            if snapshot_id in map(account.started_from.get, account.machines):
                return False
            account.snapshots.remove(snapshot_id)
            return True

        return await account.request("delete_snapshot", delete)

    def secret_name(self, box_id, index):
        return f"{box_id}-{index}"

    async def put_secret(self, box_id, name, credential):
        stored = {name: StoredSecret(name=name, box_id=box_id, created=time.time())}
        await self.account.request(
            "put_secret", lambda: self.account.secrets.update(stored), credential.value
        )

    async def delete_secret(self, name):
        await self.account.request("delete_secret", lambda: self.account.secrets.pop(name, None))

    async def list_secrets(self):
        return await self.account.request("list_secrets", lambda: [*self.account.secrets.values()])


class MinimalProvider(HostedProvider):
    name = "minimal"
    isolation = "namespace"
    service = MinimalService


class FullProvider(HostedProvider):
    name = "memory"
    isolation = "namespace"
    service = FullService
    own_egress = True
