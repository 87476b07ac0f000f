"""A threaded HTTP/1.1 server on loopback that stops at once, whatever its clients are doing."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler


@dataclass(frozen=True)
class Response:
    """An HTTP response. A body that is not `bytes` is sent piece by piece, as it comes."""

    status: int
    headers: Mapping[str, str]
    body: bytes | Iterable[bytes]


# From the method, the target, the headers and the body.
Responder = Callable[[str, str, dict[str, str], bytes], Response]


class LoopbackServer(socketserver.ThreadingTCPServer):
    """Serves `respond` on a free port, from when it is created until `stop`."""

    # A responder may block for ever.
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, respond: Responder) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self._connections: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, args=(0.05,), name=self.url, daemon=True).start()

    def get_request(self) -> tuple[socket.socket, object]:
        connection, address = super().get_request()
        self._connections = {known for known in self._connections if known.fileno() >= 0} | {connection}
        return connection, address

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    """Passes each request to the server's `respond`."""

    server: LoopbackServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # A client that was interrupted hangs up in the middle of an answer.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing: the terminal belongs to the program under test."""

    def do_POST(self) -> None:
        try:
            body = self._read_body()
        except ValueError:
            self.send_error(400, "The body's length is not a number")
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        self._send(self.server.respond(self.command, self.path, headers, body))

    do_GET = do_HEAD = do_PUT = do_PATCH = do_DELETE = do_POST

    def _read_body(self) -> bytes:
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            return self.rfile.read(max(0, int(self.headers.get("content-length", 0))))
        body = bytearray()
        while (size := int(self.rfile.readline().partition(b";")[0], 16)) > 0:
            body += self.rfile.read(size)
            self.rfile.readline()
        while self.rfile.readline().strip():
            pass  # Trailers.
        return bytes(body)

    def _send(self, response: Response) -> None:
        self.send_response(response.status)
        for name, value in response.headers.items():
            self.send_header(name, value)
        if isinstance(response.body, bytes):
            self.send_header("content-length", str(len(response.body)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(response.body)
            return
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in response.body:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")
