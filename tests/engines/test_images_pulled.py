"""Images pulled from a real registry on loopback, onto bubblewrap, with no engine."""

import os
import subprocess

import pytest

import sandlot
from sandlot import InvalidArgument, Sandbox
from support import images
from support.wheels import make_wheel

pytestmark = [pytest.mark.engine("images"), pytest.mark.usefixtures("own_state")]


def named(name):
    return f"{os.environ['SANDLOT_TEST_REGISTRY']}/{name}"


def skopeo(*arguments):
    return subprocess.run(["skopeo", *arguments], capture_output=True, text=True, check=True).stdout.strip()


def test_a_debian_image_has_its_own_python_and_takes_packages(tmp_path):
    wheel = make_wheel(tmp_path)
    arguments = {
        "image": named("python"),
        "mounts": {"/wheels": tmp_path},
        "packages": [f"/wheels/{wheel.name}"],
    }
    with Sandbox.create("bubblewrap", **arguments) as box, box.fork(1) as (fork,):
        assert fork.run("greet").check().stdout == "hello\n"
        assert fork.python("import sys, greeter; sys.prefix").value == "'/usr'"
        assert (
            fork.run("apt-get check; apt-config dump APT::Sandbox::User").check().stdout.endswith('"root";\n')
        )


def test_a_name_is_pulled_once_until_it_is_asked_for_again(own_state):
    name = named(f"moving-{os.urandom(4).hex()}")

    def publish(mark):
        layout = images.layout(
            own_state.parent / mark, [*images.busybox(), images.entry("mark", mark.encode())]
        )
        skopeo("copy", "--dest-tls-verify=false", f"oci:{layout}", f"docker://{name}")
        return skopeo(
            "inspect", "--tls-verify=false", "--no-tags", "--format={{.Digest}}", f"docker://{name}"
        )

    def mark(image, **options):
        with Sandbox.create("bubblewrap", image=image, options=options) as box:
            return box.run("cat /mark").stdout

    first = publish("one")
    assert mark(name) == "one"
    publish("two")
    assert [mark(name), mark(name, pull=True), mark(name)] == ["one", "two", "two"]
    assert (mark(f"{name}:latest@{first}"), len(os.listdir(own_state / "images"))) == ("one", 2)
    sandlot.gc()
    assert os.listdir(own_state / "images") == []


@pytest.mark.parametrize("name", ["absent", "busybox:absent"])
def test_a_missing_image_is_named(name):
    with pytest.raises(InvalidArgument, match=f"{name} does not exist"):
        Sandbox.create("bubblewrap", image=named(name))
