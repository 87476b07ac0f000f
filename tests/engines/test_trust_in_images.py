"""An image's own stores trust the box's authority."""

import pytest

from engines.cell import PYTHON
from sandlot import Secret

ENGINES = [pytest.param(name, marks=pytest.mark.engine(name)) for name in ("docker", "podman", "gvisor")]
GET = """env -i PATH=$PATH https_proxy=$https_proxy python3 -c 'import sys, urllib.request as u
u.urlopen(u.Request(sys.argv[1], headers={"Authorization": sys.argv[2]}))'"""


@pytest.mark.parametrize("provider", ENGINES)
def test_with_a_cleared_environment_in_a_box_and_its_fork(sandlot_create, serve, provider):
    server = serve(name="api.test")
    secret = Secret("KEY", "real-s3cr3t-0123456789", [f"api.test:{server.port}"])
    box = sandlot_create(provider, image=PYTHON, secrets=[secret])
    command = f"{GET} https://api.test:{server.port} $KEY"
    box.run(command).check()
    if "snapshots" in box.info.capabilities:
        with box.fork(1) as (fork,):
            fork.run(command).check()
    assert {seen[2]["Authorization"] for seen in server.seen} == {"real-s3cr3t-0123456789"}
