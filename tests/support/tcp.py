"""Plain TCP servers on loopback, and a client to run in a box."""

import contextlib
import shlex
import socket
import socketserver
import threading

NO_PROXY_SETTINGS = (
    "unset HTTP_PROXY HTTPS_PROXY http_proxy https_proxy NO_PROXY no_proxy NODE_USE_ENV_PROXY\n"
)
_CLIENT = """
import socket, sys
try:
    with socket.create_connection((sys.argv[1], int(sys.argv[2])), 20) as client:
        print(client.recv(100).decode(), end="")
        client.sendall(b"some words")
        client.shutdown(socket.SHUT_WR)
        print(client.makefile().read(), end="")
except OSError as error:
    print(type(error).__name__, end="")
"""
CONVERSATION = "hello SOME WORDS"


class Greeter(socketserver.ThreadingTCPServer):
    """Speaks first, and answers only once the client has ended its side."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, greeting=b"hello "):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.greeting, self.connections = self.server_address[1], greeting, 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, request, _):
        self.connections += 1
        with contextlib.suppress(OSError), request.makefile("rb") as heard:
            request.sendall(self.greeting)
            request.sendall(heard.read().upper())

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def talk(box, host, port):
    """Have the box talk to a `Greeter`. The output is `CONVERSATION`, or the name of an error."""
    return box.run(f"python3 -I -S -c {shlex.quote(_CLIENT)} {host} {port}", timeout=60)


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
