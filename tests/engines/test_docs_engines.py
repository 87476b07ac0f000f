"""The manual's pages that need an engine or a registry. See tests/docs/test_docs.py."""

import json
import os
from pathlib import Path

import pytest

from engines.cell import IMAGES, PYTHON, REGISTRY
from engines.kubernetes_cluster import OPERATOR, Namespace, kubectl
from sandlot import Sandbox, Snapshot
from support import manual
from support.projects_to_build import write

OFFLINE = "A cell has only its own registry."


def on_an_image(reader):
    reader.swap("python:3.12-slim", PYTHON, because=OFFLINE)
    reader.follow()
    assert reader.printed.startswith("Python 3.")


def dockerfiles(reader):
    Path("my-project/Dockerfile").write_text(reader.take("dockerfile").replace("python:3.12-slim", PYTHON))
    reader.follow()
    assert reader.printed.endswith("hey\n")


def gvisor(reader):
    why = "It would change this machine's Docker."
    reader.swap("sudo runsc install", f"{IMAGES.parent}/runsc install --config_file=daemon.json", because=why)
    reader.swap("sudo systemctl reload docker", "true", because=why)
    reader.follow()
    runtimes = json.loads(Path("daemon.json").read_text())["runtimes"]
    assert runtimes["runsc"]["runtimeArgs"] == ["--overlay2=none"]


def kubernetes(reader):
    Path("deploy").symlink_to(manual.ROOT / "deploy")
    reader.swap("kubectl ", f"kubectl --kubeconfig {OPERATOR} ", because="Those commands are an operator's.")
    own = Namespace().name
    reader.swap("-n sandlot", f"-n {own}", because="Other tests need that namespace as it is.")
    reader.follow("kubernetes", "the-network")
    assert f"\n{reader['box'].info.native_id.partition('/')[2]}\n" in reader.printed
    assert [outcome.value for outcome in reader["outcomes"]] == ["91: 7 13\n", "97: 97\n"]
    policy = json.loads(kubectl("get", "networkpolicy", "sandlot-deny-all", "-n", own, "-o", "json"))
    assert policy["metadata"]["annotations"]["sandlot-enforced"] == "true"

    test = "import shop, unittest\nclass Test(unittest.TestCase):\n    def test(self): assert shop.OPEN\n"
    files = {"setup.py": "import setuptools\nsetuptools.setup(name='shop', package_dir={'': 'src'})\n"}
    files |= {"src/shop.py": "OPEN = True\n", "tests/test_cart.py": test, "tests/test_prices.py": test}
    write(Path("shop"), files)
    reader.swap("-e .", "--no-build-isolation -e .", because=OFFLINE)
    reader.swap('"pytest"', '"unittest"', because=OFFLINE)
    reader.swap("python:3.12-slim", PYTHON, because=OFFLINE)
    reader.swap("registry.example.com", REGISTRY, because=OFFLINE)
    for section in ("snapshots", "to-and-from-your-machine"):
        reader.follow(section)
        assert [outcome.value for outcome in reader["outcomes"]] == [(True, b"")] * 2
    with Sandbox.create(snapshot=reader["loaded"]) as box:
        assert box.run("python -c 'import shop'").ok
    for snapshot in Snapshot.list():
        snapshot.delete()


def qemu(reader):
    installed = "scripts/test-engines has done that."
    reader.swap("sudo apt-get install --no-install-recommends", "dpkg-query -W >&2", because=installed)
    reader.swap("sandlot setup qemu", "sandlot setup qemu --help >&2", because=installed)
    reader.swap("--provider qemu", f"--provider qemu --image {PYTHON}", because=OFFLINE)
    reader.swap("python:3.12-slim", PYTHON, because=OFFLINE)
    reader.swap('"kvm": True', '"kvm": False', because="CI has no KVM.")
    reader.follow()
    first, release = reader.printed.split("\n")[:2]
    assert release in first.split() and release != os.uname().release


CHECKS = {
    "docker.md#docker-podman-gvisor-and-kata": ("docker", on_an_image),
    "docker.md#gvisor-and-kata": ("gvisor", gvisor),
    # It runs on bubblewrap. QEMU's tests unpack the same image.
    "images.md": ("qemu", on_an_image),
    "dockerfiles.md": ("images", dockerfiles),
    "kubernetes.md": ("kubernetes", kubernetes),
    "vm.md#qemu": ("qemu", qemu),
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "place", [pytest.param(place, marks=pytest.mark.engine(CHECKS[place][0])) for place in manual.ENGINES]
)
def test_page(place, tmp_path):
    with manual.reading_elsewhere(place, tmp_path) as reader:
        CHECKS[place][1](reader)
