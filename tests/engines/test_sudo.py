"""`sudo` in containers, whose images have none."""

import pytest

from engines.cell import BUSYBOX, PYTHON

ENGINES = [pytest.param(name, marks=pytest.mark.engine(name)) for name in ("docker", "podman", "gvisor")]
ADD_BOB = "mkdir -p /etc; echo bob:x:1001:1001::/tmp:/bin/sh >> /etc/passwd; echo bob:x:1001: >> /etc/group"


@pytest.mark.parametrize("provider", ENGINES)
def test_root_has_sudo_and_another_user_needs_a_rule(sandlot_create, provider):
    box = sandlot_create(provider, image=PYTHON)
    box.run(ADD_BOB).check()
    assert (
        box.run("sudo -E A=a printenv A; sudo -iu bob whoami; /usr/bin/sudo -n id -u").output == "a\nbob\n0\n"
    )
    assert "needs a rule" in box.run("sudo whoami", user="bob").stderr
    box.files.write("/etc/sudoers.d/bob", "bob ALL=(ALL) NOPASSWD: ALL\n")
    assert box.run("sudo whoami", user="bob").output == "root\n"


@pytest.mark.engine("docker")
def test_root_has_sudo_in_an_image_without_python(sandlot_create):
    box = sandlot_create("docker", image=BUSYBOX)
    box.run(ADD_BOB).check()
    assert box.run("sudo id -u; sudo -u bob id -u").output == "0\n1001\n"
