"""Servers on loopback for a box to reach, or not to."""

import base64
import contextlib
import json
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, parts):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for part in parts:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        self.wfile.write(b"0\r\n\r\n")

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def handle_any(self):
        self.body = self.read_body()
        self.server.seen.append((self.command, self.path, self.headers))
        with contextlib.suppress(OSError):
            self.server.routes.get(urlsplit(self.path).path, self.server.otherwise)(self)

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = handle_any

    @property
    def login(self):
        return base64.b64decode(self.headers.get("Authorization", " ").split(" ")[1]).decode()


def echo(request):
    said = {
        "path": request.path,
        "size": len(request.body),
        **{k.lower(): v for k, v in request.headers.items()},
    }
    request.answer(json.dumps(said).encode(), X_Echo=request.headers.get("Authorization", ""))


def splice(one, other):
    while data := (source := select.select([one, other], [], [], 30)[0][0]).recv(65536):
        (other if source is one else one).sendall(data)


def act_as_proxy(request):
    """It only ever dials loopback, whatever name it is given."""
    if request.command != "CONNECT":
        request.answer(b"from the proxy")
        return
    with socket.create_connection(("127.0.0.1", int(request.path.rpartition(":")[2]))) as onward:
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        request.close_connection = True
        splice(request.connection, onward)


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, otherwise=echo, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.otherwise, self.routes, self.seen, self.connections = otherwise, {}, [], 0
        self.port = self.server_address[1]
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"http{'s' * bool(tls)}://{self.host}"
        self.tls = tls
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, request, address):
        self.connections += 1
        with contextlib.suppress(OSError):
            if self.tls:
                request = self.tls.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, address)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def header(self, name):
        return self.seen[-1][2][name]
