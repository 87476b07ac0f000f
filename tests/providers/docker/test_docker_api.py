"""How requests reach an engine, against servers that only play one. tests/engines has the real engines."""

import json
import socket
import tempfile
import threading

import pytest

import sandlot
from sandlot import Sandbox, Unavailable
from support.portable import run
from support.servers import splice


def engine(serve, version):
    """One that has no containers."""
    server = serve(lambda request: request.answer(b"[]"))
    server.routes["/version"] = lambda request: request.answer(json.dumps(version).encode())
    return server


@pytest.mark.parametrize(
    ("oldest", "newest", "used"),
    [("1.12", "1.41", "1.41"), ("1.24", "1.51", "1.41"), ("1.44", "1.52", "1.44"), ("1.9", "1.40", "1.40")],
)
def test_requests_name_a_version_that_the_engine_takes(serve, own_state, monkeypatch, oldest, newest, used):
    server = engine(serve, {"MinAPIVersion": oldest, "ApiVersion": newest})
    monkeypatch.setenv("DOCKER_HOST", f"tcp://{server.host}")
    assert Sandbox.list(provider="docker") == sandlot.gc("docker") == []
    paths = [path.partition("?")[0] for _, path, _ in server.seen]
    assert paths == ["/version", *[f"/v{used}/containers/json"] * 2]


@pytest.mark.parametrize("answer", [None, [], {}, {"ApiVersion": "../new"}])
def test_a_server_that_names_no_version_is_no_engine(serve, own_state, answer):
    with pytest.raises(Unavailable, match="no API version"):
        Sandbox.create("docker", options={"host": engine(serve, answer).host})


def test_on_windows_an_engine_is_reached_through_its_named_pipe(serve, own_state):
    server = engine(serve, {"ApiVersion": "1.41", "Padding": "x" * 3_000_000})
    program = """
        import os
        for name in ("engine", "absent"):
            os.environ["DOCKER_HOST"] = f"npipe://{sys.argv[1]}/{name}"
            try:
                print(Sandbox.list(provider="docker"))
            except Unavailable as error:
                print("it is not running" in str(error))
    """

    def relay_two_requests():
        for _ in range(2):
            with pipe.accept()[0] as client, socket.create_connection(server.server_address) as onward:
                splice(client, onward)

    # pytest's own folders are too deep for a socket.
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(f"{folder}/engine", family=socket.AF_UNIX) as pipe,
    ):
        threading.Thread(target=relay_two_requests, daemon=True).start()
        assert run("win32", program, folder) == ["[]", "True"]
