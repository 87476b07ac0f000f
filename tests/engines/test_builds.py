"""Dockerfiles on images from a registry, on each provider that builds, and beside `docker build`."""

import json
import logging
import os
import subprocess

import pytest

import sandlot
from engines.cell import BUSYBOX, PYTHON, REGISTRY
from sandlot import CommandFailed, Sandbox, Secret, Snapshot
from support import images
from support.projects_to_build import project, steps_run, write
from support.wheels import make_wheel

pytestmark = [pytest.mark.usefixtures("kept_state"), pytest.mark.timeout(600)]
ENGINES = {"bubblewrap": "images", "docker": "docker", "podman": "podman", "qemu": "qemu"}


def on(*providers):
    marked = [pytest.param(name, marks=pytest.mark.engine(ENGINES[name])) for name in providers]
    return pytest.mark.parametrize("provider", marked)


def create(provider, image, **more):
    emulated = {"options": {"kvm": False}, "audit": "off"} if provider == "qemu" else {}
    return Sandbox.create(provider, image=str(image), **emulated | more)


def publish(tmp_path, name, entries, *settings):
    layout = images.layout(tmp_path / "layout", entries)
    for setting in settings:
        subprocess.run(["umoci", "config", "--image", f"{layout}:latest", setting], check=True)
    command = ["skopeo", "copy", "-q", "--dest-tls-verify=false", f"oci:{layout}:latest", f"docker://{name}"]
    subprocess.run(command, check=True)


@on(*ENGINES)
def test_a_project_is_built_once(provider, tmp_path, caplog, serve):
    caplog.set_level(logging.INFO, "sandlot.build")
    server = serve(lambda request: request.answer(b"served\n"))
    dockerfile = f"""
        FROM {PYTHON} AS maker
        RUN useradd -u 1200 -m app && mkdir /out && curl -s http://files.test:{server.port} > /out/made
        FROM maker
        ENV PATH=/home/app/bin:$PATH
        USER app
        WORKDIR /home/app/work
        COPY --from=maker --chown=app --chmod=600 /out .
        RUN --mount=source=note,target=/run/note cat /run/note made > both
        """
    image = project(tmp_path / "project", dockerfile, {"note": "note\n"}, base="")
    check, expected = (
        "cat both; stat -c '%U %a' made; id -un; echo ${PATH%%:*}",
        "note\nserved\napp 600\napp\n/home/app/bin\n",
    )
    with create(provider, image, network=[f"files.test:{server.port}"]) as box:
        assert box.run(check).check().stdout == expected
        snapshot = box.snapshot()
    assert len(steps_run(caplog)) == 4
    with create(provider, image, snapshot=snapshot) as box:
        assert box.run(check).check().stdout == expected
    snapshot.delete()
    create(provider, image).close()
    assert steps_run(caplog) == []
    os.unlink(image)
    sandlot.gc()
    assert Snapshot.list() == []


@on(*ENGINES)
def test_images_with_no_python_or_no_shell(provider, tmp_path):
    bare = f"{REGISTRY}/bare-{os.urandom(4).hex()}"
    publish(
        tmp_path,
        bare,
        [images.folder("real"), images.entry("real/tool", b"tool\n"), images.link("tool", "real/tool")],
    )
    dockerfile = f"""
        FROM {BUSYBOX} AS maker
        COPY --from={bare} /tool /usr/bin/
        RUN --mount=type=cache,target=/tmp --mount=from=base,source=/etc,target=/in grep app /in/group > /made
        FROM base
        COPY --from=maker /made /usr/bin/t* /got/
        """
    with create(provider, project(tmp_path / "project", dockerfile)) as box:
        assert box.run("cat /got/made /got/tool").check().stdout == "app:x:1300:\ntool\n"


@on("docker")
def test_a_step_that_can_have_no_network_says_why(provider, tmp_path):
    with pytest.raises(CommandFailed, match="only in an image that has Python"):
        create(provider, project(tmp_path, "RUN false\n", base=f"FROM {BUSYBOX}\n"))


@on("bubblewrap", "docker")
def test_the_base_images_settings_count_and_so_does_its_content(provider, tmp_path):
    name = f"{REGISTRY}/moving-{os.urandom(4).hex()}"
    image = project(tmp_path / "project", "ENV B=$A!\nRUN cat /mark > seen\n", base=f"FROM {name}\n")

    def seen(mark, **options):
        settings = "--config.env=A=a", "--config.workingdir=/srv"
        publish(tmp_path / mark, name, [*images.busybox(), images.entry("mark", mark.encode())], *settings)
        with create(provider, image, options=options) as box:
            return box.run("echo $A $B $PWD $(cat seen)").check().stdout

    assert [seen("one"), seen("two"), seen("three", pull=True)] == [
        f"a a! /srv {n}\n" for n in ("one", "one", "three")
    ]


@on("bubblewrap")
def test_a_step_can_use_the_secret_that_it_asks_for(provider, tmp_path, serve):
    server, value = serve(lambda request: request.answer(), name="api.test"), "a-dummy-token-0123456789"
    host = f"api.test:{server.port}"
    step = f'RUN --mount=type=secret,id=KEY curl -fsS -H "X-Key: $(cat /run/secrets/KEY)" https://{host}'
    image = project(tmp_path / "project", step, base=f"FROM {PYTHON}\n")
    create(provider, image, secrets=[Secret("KEY", value, hosts=[host])]).close()
    assert server.header("X-Key") == value


@on("bubblewrap")
def test_a_devcontainer_on_an_image_takes_packages(provider, tmp_path):
    wheel = make_wheel(tmp_path)
    settings = {"image": PYTHON, "containerEnv": {"A": "b"}, "postCreateCommand": "echo $A > made"}
    write(tmp_path, {"project/.devcontainer.json": json.dumps(settings)})
    with create(
        provider, tmp_path / "project", mounts={"/in": tmp_path}, packages=[f"/in/{wheel.name}"]
    ) as box:
        assert box.run("cat /workspace/made; greet").check().stdout == "b\nhello\n"


@on("docker")
def test_the_files_are_those_that_docker_build_makes(provider, tmp_path):
    dockerfile = r"""
        ARG VERSION=1.2.3
        RUN useradd -u 1200 -m app && mkdir -p /out/real && ln -s real /out/link
        RUN install -m 4755 /bin/true /out/setuid
        ENV A="x  y" B='$VERSION' C=${VERSION:+v$VERSION} D=\$no
        WORKDIR /out
        COPY src tree
        COPY src/*.sh src/sub ./several/
        COPY --chown=app:root src/run.sh owned/file
        COPY src/run.sh link/
        ADD packed.tar unpacked/
        RUN ["sh", "-c", "echo \"$A|$B|$C|$D|$VERSION\" > variables"]
        USER app
        RUN id > /home/app/id && echo $HOME >> /home/app/id
        FROM PYTHON
        COPY --from=0 /out /out/copied
        COPY --from=0 /home/app/id /out/
        """.replace("PYTHON", PYTHON)
    packed = images.tar([images.folder("d", 0o700), images.entry("d/f", b"f", uid=5, gid=6)])
    files = {
        "src/run.sh": "run",
        "src/sub/a": "a",
        "src/sub/b.log": "",
        "packed.tar": packed,
        ".dockerignore": "**/*.log",
    }
    image = project(tmp_path / "project", dockerfile, files, base=f"FROM {PYTHON}\n")
    (tmp_path / "project/src/run.sh").chmod(0o751)
    (tmp_path / "project/src/alias").symlink_to("sub/a")
    listing = "find /out -printf '%p %y %m %U:%G %l\\n' | sort; cat /out/id /out/copied/variables"

    def docker(*arguments):
        env = os.environ | {"DOCKER_BUILDKIT": "0"}
        return subprocess.run(
            ["docker", *arguments], capture_output=True, text=True, check=True, env=env
        ).stdout

    built = docker("build", "-q", "--network=none", os.path.dirname(image)).strip()
    expected = docker("run", "--rm", "--network=none", built, "sh", "-c", listing)
    for name in ("bubblewrap", provider):
        with create(name, image) as box:
            assert box.run(listing).check().stdout == expected
