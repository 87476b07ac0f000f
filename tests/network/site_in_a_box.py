"""A small web application that test_ports.py runs in a box: `python site_in_a_box.py ADDRESS PORT`."""

import base64
import hashlib
import json
import os
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

PAGE = b"<!doctype html><title>loading</title><script src='/app.js'></script>"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, body=b"", status=200, headers=()):
        self.send_response(status)
        for name, value in [("Content-Length", len(body)), *headers]:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with open("requests.log", "a") as log:
            print(self.path, self.headers.get("Cookie"), file=log)
        if self.headers.get("Upgrade") == "websocket":
            self.echo_one_message()
        elif url.path == "/page":
            self.answer(PAGE, headers=[("Content-Type", "text/html")])
        elif url.path == "/app.js":
            self.answer(b"document.title = 'loaded'")
        elif url.path == "/headers":
            headers = parse_qsl(url.query)
            self.answer(status=302 if "Location" in dict(headers) else 200, headers=headers)
        elif url.path == "/mirror":
            self.answer(body)
        elif url.path in ("/events", "/cut"):
            self.stream(whole=url.path == "/events")
        elif url.path == "/nonsense":
            self.wfile.write(b"\0 this is not HTTP\r\n\r\n")
        else:
            said = {"path": self.path, "cookie": self.headers.get("Cookie"), "name": os.environ.get("NAME")}
            self.answer(json.dumps(said).encode())

    do_POST = do_GET

    def stream(self, whole):
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\ndata: 1\n\n\r\n")
        while whole and not os.path.exists("go"):
            time.sleep(0.01)
        self.wfile.write(b"9\r\ndata: 2\n\n\r\n0\r\n\r\n" * whole)

    def echo_one_message(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.wfile.write(
            b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n" % base64.b64encode(hashlib.sha1(key.encode()).digest())
        )
        kind, size, *mask = self.rfile.read(6)
        text = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size & 127)))
        self.wfile.write(bytes([kind, len(text)]) + text + b"\x88\x02\x03\xe8")
        self.rfile.read(8)
        self.close_connection = True


class Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
    request_queue_size = 128


server = Server((sys.argv[1], int(sys.argv[2])), Handler)
print(server.server_address[1])
server.serve_forever()
