"""The manual's pages on hosted providers, against the stand-ins. See tests/docs/test_docs.py."""

import contextlib
import re
import socket
from pathlib import Path

import pytest

from hosted.control import StandIn
from sandlot.network.proxy import dialer
from sandlot_remote.e2b.network import _HEADERS
from support import manual

TOKEN = "a-dummy-token-0123456789"


@pytest.fixture(scope="module")
def start():
    """Each stand-in is started once."""
    started = {}
    with contextlib.ExitStack() as held:

        def start(name):
            if name not in started:
                started[name] = held.enter_context(StandIn(name))
            return started[name]

        yield start


def reach_from_this_machine(patch, service, name, site):
    """The proxy that holds the secret is in this process, so that must take the site for a public one."""
    look_up = socket.getaddrinfo

    def with_the_site(host, port, *arguments, **more):
        return look_up(*(("127.0.0.1", site.port) if host == name else (host, port)), *arguments, **more)

    patch.setattr(socket, "getaddrinfo", with_the_site)
    patch.setattr(dialer, "is_public", lambda *_: True)
    patch.setattr(dialer, "_is_own", lambda *_: False)
    patch.setenv("SSL_CERT_FILE", str(service.certificate))


def with_a_key(reader, service, variable):
    reader.swap(f"{variable}=...", f"{variable}=${variable}", because="The stand-in has a key of its own.")
    reader.patch.setenv("OPENAI_API_KEY", TOKEN)
    api = service.site("api.openai.com")
    reach_from_this_machine(reader.patch, service, "api.openai.com", api)
    reader.follow()
    assert reader.printed.startswith("Linux ")
    assert api.header("Authorization") == f"Bearer {TOKEN}"
    assert service.boxes() == []


def daytona(reader, start):
    with_a_key(reader, start("daytona"), "DAYTONA_API_KEY")


def e2b(reader, start):
    headers = re.findall(r"([\w-]+): ((?:Bearer )?)\$NAME", reader.take("text"))
    assert {name: f"{prefix}{{}}" for name, prefix in headers} == _HEADERS
    with_a_key(reader, start("e2b"), "E2B_API_KEY")


def hosted(reader, start):
    service = start("daytona")
    reader.follow()
    assert "color" in Path("my-project/app.py").read_text()
    assert reader.printed.startswith("Linux ")
    assert [box["id"] for box in service.boxes()] == [reader["native"].id]
    service.end(reader["native"].id)


def modal(reader, start):
    gitlab = start("modal").site("gitlab.com")
    reader.swap("modal token new", "modal token new --help >&2", because="It logs in through a browser.")
    reader.patch.setenv("GITLAB_TOKEN", TOKEN)
    reader.follow()
    assert reader.printed.startswith("Linux ")
    assert gitlab.header("PRIVATE-TOKEN") == TOKEN


def boxlite(reader, start):
    url = start("boxlite").env["BOXLITE_REST_URL"]
    reader.swap("https://boxes.example.com", url, because="That is no server.")
    reader.follow()
    assert reader.printed[0].isdigit()


CHECKS = {
    "daytona.md": daytona,
    "e2b.md": e2b,
    "hosted.md": hosted,
    "modal.md": modal,
    "vm.md#boxlite": boxlite,
}


@pytest.mark.parametrize("place", manual.HOSTED)
def test_page(place, start, own_state, tmp_path):
    with manual.reading_elsewhere(place, tmp_path) as reader:
        CHECKS[place](reader, start)
