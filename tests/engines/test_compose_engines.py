"""A Compose file's services on images from a registry, and in containers."""

import functools
import subprocess

import pytest

from engines.cell import BUSYBOX, PYTHON
from sandlot import Sandbox, Unsupported
from sandlot.boxes.link.guest_box import _PROXY_PORT
from support.compose import get, project, web
from support.projects_to_build import write

pytestmark = [pytest.mark.usefixtures("kept_state"), pytest.mark.timeout(600)]
ENGINES = {"bubblewrap": "images", "docker": "docker", "podman": "podman", "gvisor": "gvisor", "qemu": "qemu"}
HEALTH = {"test": "curl -f localhost:18123"}


def on(*providers):
    marked = [pytest.param(name, marks=pytest.mark.engine(ENGINES[name])) for name in providers]
    return pytest.mark.parametrize("provider", marked)


@on(*ENGINES)
def test_services_reach_each_other_and_nothing_else(provider, tmp_path):
    compose = project(
        tmp_path, main={"image": PYTHON}, site=web("$$WHO", 18123, image=PYTHON, healthcheck=HEALTH)
    )
    emulated = {"options": {"kvm": False}, "audit": "off"} if provider == "qemu" else {}
    # The engine has the boxes of other tests too.
    labels = {"test": str(tmp_path)}
    up = functools.partial(compose.up, provider, labels=labels, **emulated)
    with up(env={"WHO": "one"}) as one, up(env={"WHO": "two"}) as two:
        main, site = one.values()
        assert (get(main, "site", 18123), get(two["main"], "site", 18123)) == ("one", "two")
        assert main.run("curl -s http://site:18123").stdout == "one\n"
        assert main.workdir == "/" and get(main, "example.com") == "gaierror"
        # A port that the file doesn't name, and that opens later.
        assert get(main, "site", 5432) == "ConnectionRefusedError"
        site.spawn(web("private", 9000, bind="127.0.0.1")["command"])
        site.spawn(web("late", 5432)["command"])
        site.run("until curl -s localhost:9000 && curl -s localhost:5432; do sleep 0.1; done").check()
        assert get(main, "site", 5432) == "late"
        for port in (9000, _PROXY_PORT):
            assert get(main, "site", port) == "ConnectionRefusedError"
            assert not main.run(f"curl -s http://site:{port}").ok
    assert not Sandbox.list(provider=provider, labels=labels)


@on("bubblewrap", "docker")
def test_a_server_is_never_taken_for_another_on_the_same_port(provider, tmp_path):
    compose = project(tmp_path, **{name: web(name, image=PYTHON, expose=[8000]) for name in "ab"})
    with compose.up(provider) as boxes:
        assert boxes["a"].run("curl -s http://b:8000").stdout == "b\n"
        if provider == "bubblewrap":
            assert get(boxes["a"], "b") == "b"
        else:
            assert get(boxes["a"], "b") == "gaierror"
            assert "both listen on port 8000" in boxes["a"].run("getent hosts b").refusals[0]


@on("docker")
def test_a_clash_that_begins_after_the_look_up_is_reported(provider, tmp_path):
    with project(tmp_path, a=web("a", image=PYTHON, expose=[8000]), b={"image": PYTHON, "tty": True}).up(
        provider
    ) as boxes:
        boxes["a"].run("getent hosts b").check()
        waiting = boxes["a"].spawn("sleep 6")
        boxes["b"].spawn(web("b")["command"])
        assert "both listen on port 8000" in waiting.wait().refusals[0]


@on("docker", "podman", "gvisor")
def test_names_in_a_container(provider, tmp_path):
    site = web("site", image=PYTHON, bind="$$(hostname)", expose=[8000])
    main = web("main", 80, image=PYTHON, expose=[80], extra_hosts=["listed.test:127.0.0.1"])
    with project(tmp_path, main=main, site=site).up(provider) as boxes:
        assert boxes["main"].run("curl -s site:8000 listed.test main").stdout == "site\nmain\nmain\n"
    with pytest.raises(Unsupported, match="share localhost"):
        project(tmp_path, main=main, site=site | {"network_mode": "service:main"}).up(provider)


@on("bubblewrap", "docker", "podman")
def test_images_without_python(provider, tmp_path):
    if provider != "bubblewrap":
        # The default image, which no registry here has.
        subprocess.run([provider, "pull", "-q", PYTHON], check=True)
        subprocess.run([provider, "tag", PYTHON, "docker.io/library/python:3.12-slim"], check=True)
    dockerfile = f"""FROM {BUSYBOX}
WORKDIR /site
EXPOSE 80
HEALTHCHECK --interval=3s CMD wget -qO- http://localhost
ENTRYPOINT ["httpd", "-f"]
"""
    write(tmp_path, {"Dockerfile": dockerfile, "pages/index.html": "small"})
    compose = project(
        tmp_path,
        main={"image": BUSYBOX, "tty": True, "depends_on": {"site": {"condition": "service_healthy"}}},
        site={"build": ".", "volumes": ["./pages:/site"]},
    )
    labels = {"test": str(tmp_path)}
    with compose.up(provider, labels=labels) as boxes:
        assert boxes["main"].run("wget -qO- http://site").check().stdout == "small"
        assert not boxes["main"].run("wget -qO- http://example.com").ok
    assert not Sandbox.list(provider=provider, labels=labels)
