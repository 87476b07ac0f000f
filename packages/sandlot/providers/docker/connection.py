"""One connection to an engine: a socket, TLS, a named pipe, or a command's streams over SSH."""

import asyncio
import contextlib
import os
import shlex
import socket
import ssl
import subprocess
import sys
from typing import Self
from urllib.parse import unquote, urlsplit

from ...base.loop import background, in_thread, keep_private, release_private
from . import named_pipe
from .address import EngineAddress

_READ_SIZE = 256 << 10


class EngineConnection:
    """A byte stream to an engine. It raises `OSError` once it is broken."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        ssh: "subprocess.Popen[bytes] | None" = None,
    ) -> None:
        self._reader, self._writer, self._ssh = reader, writer, ssh
        own = writer.get_extra_info("socket")
        # A box ends when this does, so no forked child may hold it open.
        self._fd = keep_private(own.fileno()) if own else None
        if own and own.family in (socket.AF_INET, socket.AF_INET6):
            own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    @classmethod
    async def open(cls, address: EngineAddress) -> Self:
        scheme, _, path = address.url.partition("://")
        if scheme == "tcp":
            parts, tls = urlsplit(address.url), _tls(address)
            port = parts.port or (2376 if tls else 2375)
            return cls(*await asyncio.open_connection(parts.hostname, port, ssl=tls, limit=_READ_SIZE))
        if sys.platform == "win32":
            if scheme == "npipe":
                pipe = await named_pipe.connect(path.replace("/", "\\"))
                return cls(*await asyncio.open_connection(sock=pipe, limit=_READ_SIZE))
        elif scheme == "unix":
            return cls(*await asyncio.open_unix_connection(path, limit=_READ_SIZE))
        elif scheme == "ssh":
            ours, theirs = socket.socketpair()
            with theirs, contextlib.ExitStack() as undo:
                undo.callback(ours.close)
                ssh = _start_ssh(address, theirs)
                undo.callback(_end_ssh, ssh)
                connection = cls(*await asyncio.open_connection(sock=ours, limit=_READ_SIZE), ssh)
                undo.pop_all()
            return connection
        raise OSError(f"{scheme}:// can't be used on this system")

    async def read(self) -> bytes:
        return await self._reader.read(_READ_SIZE)

    async def write(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError("it hung up")
        self._writer.write(data)
        await self._writer.drain()

    def close(self) -> None:
        if self._fd is not None:
            release_private(self._fd)
        self._writer.transport.abort()
        if self._ssh:
            _end_ssh(self._ssh)
        self._fd = self._ssh = None


def _tls(address: EngineAddress) -> ssl.SSLContext | None:
    if address.certificates is None:
        return None
    ca, cert, key = (os.path.join(address.certificates, f"{name}.pem") for name in ("ca", "cert", "key"))
    context = ssl.create_default_context(cafile=ca if os.path.exists(ca) else None)
    # Python 3.13 would refuse the certificates that Docker's manual has people make.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not address.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if os.path.exists(cert):
        context.load_cert_chain(cert, key, password=lambda: b"")
    return context


def _start_ssh(address: EngineAddress, streams: socket.socket) -> "subprocess.Popen[bytes]":
    parts = urlsplit(address.url)
    command = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15"]
    command += ["-l", unquote(parts.username)] if parts.username else []
    command += ["-p", str(parts.port)] if parts.port else []
    flag = "--host" if address.family == "docker" else "--url"
    there = [address.family, *([f"{flag}=unix://{parts.path}"] if parts.path.strip("/") else [])]
    command += ["--", str(parts.hostname), shlex.join([*there, "system", "dial-stdio"])]
    fd = streams.fileno()
    return subprocess.Popen(command, stdin=fd, stdout=fd, stderr=subprocess.DEVNULL, start_new_session=True)


def _end_ssh(ssh: "subprocess.Popen[bytes]") -> None:
    ssh.kill()
    background(in_thread(ssh.wait))
