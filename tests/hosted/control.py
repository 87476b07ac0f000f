"""The tests' side of a stand-in: starting its process, and steering it."""

import contextlib
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from sandlot import state_folder
from sandlot.network.proxy.authority import Authority
from support import servers

_HERE = Path(__file__).parent


def is_offline():
    """Whether loopback is the only network device that is up."""
    get_flags, up = 0x8913, 1
    with socket.socket() as any_socket:

        def is_up(name):
            answer = fcntl.ioctl(any_socket, get_flags, struct.pack("16s24x", name.encode()))
            return struct.unpack_from("H", answer, 16)[0] & up

        return [name for _, name in socket.if_nameindex() if is_up(name)] == ["lo"]


class StandIn:
    """`with StandIn("e2b") as service`. Meanwhile this process's variables lead the SDK there."""

    def __init__(self, name):
        self._name, self._lock, self._held = name, threading.Lock(), contextlib.ExitStack()
        self._authority = Authority("of the stand-in's sites")

    def __enter__(self):
        assert is_offline(), "An SDK may call its real service. Run this through scripts/test-hosted."
        with contextlib.ExitStack() as held:
            home = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="stand-in-")))
            # Its boxes are none of the tests' business, but the cache is slow to fill.
            (home / "cache").symlink_to(state_folder("cache"))
            self.certificate = home / "sites.pem"
            self.certificate.write_bytes(self._authority.certificate)
            env = {
                name: os.environ[name] for name in ("PATH", "TMPDIR", "SANDLOT_BWRAP") if name in os.environ
            }
            env |= {"HOME": str(home), "SANDLOT_HOME": str(home), "SSL_CERT_FILE": str(self.certificate)}
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"hosted.stand_ins.{self._name}.server"],
                stdin=pipe,
                stdout=pipe,
                text=True,
                env=env | {"LANG": "C.UTF-8", "PYTHONPATH": str(_HERE.parent)},
            )
            held.callback(self._stop)
            self.env = self._answer()
            """What points the SDK at the stand-in, with a dummy key."""
            os.environ.update(self.env)
            held.callback(lambda: [os.environ.pop(name, None) for name in self.env])
            self._held = held.pop_all()
        return self

    def __exit__(self, *_):
        self._held.close()

    def boxes(self):
        """The boxes being billed: id, labels, expires_in, network, limits, running (processes) and notes."""
        return self.ask("boxes")

    def secrets(self):
        return self.ask("secrets")

    def snapshots(self):
        return self.ask("snapshots")

    def calls(self):
        """The `op` of each request since this was last called. See `backing.Service.call`."""
        return [call["op"] for call in self.ask("calls")]

    def latency(self, seconds):
        """Add this to each round trip. Output takes half of it to arrive."""
        self.ask("latency", seconds)

    def fail(self, op, kind, *, times=1, skip=0):
        """After `skip` more requests of `op` ("*" is any), fail the next `times`.

        "auth", "quota", "rate_limit" and "unavailable" do nothing but answer so. "lost" does what was
        asked, and then answers "unavailable". "held" does what was asked, and answers only after `heal`.
        """
        self.ask("fail", op, kind, times, skip)

    def heal(self):
        self.ask("heal")

    def drop_streams(self, *, lose=False):
        """Cut every output stream, and say how many there were. With `lose`, their next output is lost."""
        return self.ask("drop_streams", lose)

    def advance(self, seconds):
        """Put the service's clock forward. Boxes whose time is up are gone when this returns."""
        self.ask("advance", seconds)

    def end(self, id, why="expired"):
        """End one box from the service's side. `id` is the service's own."""
        self.ask("end", id, why)

    def run(self, id, command):
        """The exit code and output of a command in a box, behind sandlot's back."""
        return tuple(self.ask("run", id, command))

    def share(self, id, path):
        """Show a large host file in a box, as if its image had it. Gives its path there."""
        return self.ask("share", id, str(path))

    def site(self, name, handler=servers.echo, *, tls=True):
        """Put a server on the boxes' Internet, at `https://name`. Gives the `servers.Server`."""
        server = servers.Server(handler, self._authority.context_for(name) if tls else None)
        self.ask("site", name, self._held.enter_context(server).port)
        return server

    def reset(self):
        """No faults, no latency and an empty log. Boxes stay."""
        self.ask("reset")

    def ask(self, command, *arguments):
        """Also reaches what a stand-in has put in `Service.commands`."""
        with self._lock:
            print(json.dumps([command, arguments]), file=self._process.stdin, flush=True)
            return self._answer()

    def _answer(self):
        line = self._process.stdout.readline()
        assert line, f"The stand-in for {self._name} has ended. See what it wrote to stderr."
        answer = json.loads(line)
        assert "error" not in answer, answer["error"]
        return answer["value"]

    def _stop(self):
        with self._process:
            self._process.stdin.close()
            try:
                self._process.wait(30)
            finally:
                self._process.kill()
