"""What a box's pod is, and how it ends."""

import json
import os
import subprocess
import sys

import pytest

import sandlot
from engines.cell import BUSYBOX, PYTHON
from engines.kubernetes_cluster import TRUST, Namespace, add, kubectl, pod_of
from sandlot import (
    InvalidArgument,
    ProviderError,
    QuotaExceeded,
    Sandbox,
    SandboxGone,
    Unavailable,
    Unsupported,
)
from sandlot.base import retry
from sandlot.providers import AtLimit
from sandlot_remote.kubernetes import box as _box
from sandlot_remote.kubernetes import lifecycle
from sandlot_testing.conformance._base import eventually

pytestmark = pytest.mark.engine("kubernetes")


@pytest.fixture
def create(sandlot_create):
    def create(options=(), **more):
        return sandlot_create("kubernetes", **{"image": PYTHON, **more}, options={**TRUST, **dict(options)})

    return create


def test_a_default_pod_is_hardened_and_fit_for_work(create, tmp_path):
    box = create(image=None, env={"TOKEN": "dummy-0123456789"}, labels={"any text": "at/all, é"})
    status = dict(line.split(":\t") for line in box.run("cat /proc/self/status").stdout.splitlines())
    assert (int(status["CapBnd"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    assert (
        box.run("whoami; id -u").stdout.split() == ["sandlot", status["Uid"].split()[0]] != ["sandlot", "0"]
    )
    assert "Read-only" in box.run("touch /var/tmp/a").stderr
    assert not box.files.exists("/var/run/secrets")
    box.run("touch ~/a /tmp/a a && pip --version && bash --version").check()

    pod = pod_of(box)
    assert pod["spec"]["activeDeadlineSeconds"] == 24 * 3600
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "2", "memory": str(2 << 30)}
    assert "dummy-0123456789" not in json.dumps(pod)
    assert kubectl("logs", box.id) == ""
    assert [each.id for each in Sandbox.list(provider="kubernetes", labels=dict(box.labels))] == [box.id]


def test_root_needs_a_namespace_that_allows_it(create):
    with pytest.raises(Unsupported, match="PodSecurity"):
        create({"user": 0})

    def relax(objects):
        objects["Namespace"]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = "baseline"

    box = create(Namespace(change=relax).options(user=0))
    assert box.run("touch /usr/a && chown 1 /usr/a && id -u").check().stdout == "0\n"
    assert box.info.limits["pids"].value is None


def test_a_runtime_class_is_used_or_refused(create, monkeypatch):
    monkeypatch.setattr(lifecycle, "_POLL_INTERVAL", 1)
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    add(
        *({**kind, "metadata": {"name": a}, "handler": b} for a, b in [("gvisor", "second"), ("odd", "none")])
    )
    box = create({"runtime_class": "gvisor"})
    assert pod_of(box)["spec"]["runtimeClassName"] == "gvisor"
    # Its handler is runc, whatever it is called.
    assert box.info.isolation == "container"
    with pytest.raises(Unsupported, match="min_isolation"):
        create({"runtime_class": "gvisor"}, min_isolation="gvisor")
    with pytest.raises(Unsupported, match='RuntimeClass "absent" not found'):
        create({"runtime_class": "absent"})
    with pytest.raises(Unavailable, match="lacks its runtime"):
        create({"runtime_class": "odd"})


def test_info_has_the_limits_that_the_cluster_set(create):
    namespace = Namespace()
    defaults = {"cpu": "500m", "ephemeral-storage": "1Gi"}
    namespace.add("v1", "LimitRange", "usual", {"limits": [{"type": "Container", "default": defaults}]})
    info = create(namespace.options(), cpus="unlimited").info
    assert (info.limits["cpus"].value, info.limits["cpus"].enforcement) == (0.5, "enforced")
    assert (info.limits["disk"].value, info.limits["disk"].enforcement) == (1 << 30, "approximate")
    assert "evicted" in info.waived[8]


def test_where_the_kernel_would_kill_the_pod_the_guest_is_first(create, guard, monkeypatch):
    monkeypatch.setattr(_box, "_INSPECT", "echo 1:python:Linux")
    box = create(memory="256MiB")
    # Less than the limit, so the kernel does nothing.
    result = box.run(f"{guard} python -c 'import time; held = b\"x\" * (228 << 20); time.sleep(60)'")
    assert result.reason == "memory"
    assert box.run("echo alive").stdout == "alive\n"


def test_an_image_without_python_keeps_its_limits(create):
    box = create(image=BUSYBOX, pids=50)
    assert box.info.limits["pids"].enforcement == "enforced"
    assert box.run("grep processes /proc/self/limits").stdout.split()[2:4] == ["50", "50"]


def test_a_pod_that_fits_nowhere_says_why(create):
    namespace = Namespace()
    with pytest.raises(ProviderError, match=r"did not start in 2 s.*node affinity/selector"):
        create(namespace.options(pod={"nodeSelector": {"pool": "none"}}, start_timeout=2))
    assert namespace.pods() == {}


def test_a_full_quota_says_so(create, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.01)
    namespace = Namespace()
    namespace.add("v1", "ResourceQuota", "none", {"hard": {"pods": 0}})
    assert eventually(lambda: "used" in kubectl("get", "quota", "-n", namespace.name, "-o", "yaml"), 60)
    with pytest.raises(QuotaExceeded, match="exceeded quota"):
        create(namespace.options())


def test_a_deadline_ends_a_pod_whatever_its_owner_does(create):
    with pytest.raises(InvalidArgument, match="before its ttl"):
        create({"deadline": 60}, ttl=600)
    box = create({"deadline": 600})
    # Brought forward, so that a slow start can't use it up.
    kubectl("patch", "pod", box.id, "-p", '{"spec": {"activeDeadlineSeconds": 1}}')
    with pytest.raises(SandboxGone):
        box.run("sleep 100")


def test_an_orphan_ends_by_itself_and_another_machine_clears_it(create, own_state, tmp_path, monkeypatch):
    namespace = Namespace()
    monkeypatch.setenv("SANDLOT_KUBERNETES_NAMESPACE", namespace.name)
    # Made first, so each has outlived its first lease by the time that the orphan has.
    held, kept = create({"lease": 10}), create({"lease": 10}, keep=True)
    owner = f"""
import os, sandlot
box = sandlot.Sandbox.create("kubernetes", image={PYTHON!r}, options={ ({**TRUST, "lease": 10})!r})
print(box.id, flush=True)
os._exit(0)
"""
    elsewhere = {**os.environ, "SANDLOT_HOME": str(tmp_path / "elsewhere")}
    orphan = subprocess.check_output([sys.executable, "-c", owner], env=elsewhere, text=True).strip()
    assert eventually(lambda: orphan not in [box.id for box in Sandbox.list(provider="kubernetes")], 90)
    assert orphan in namespace.pods()
    assert sandlot.gc("kubernetes") == [orphan]
    assert set(namespace.pods()) == {held.id, kept.id}
    assert held.run("true").ok
    assert kept.run("true").ok
    kept.destroy()


def test_another_machine_attaches_by_id(create, own_state, tmp_path, monkeypatch):
    box = create(keep=True, ttl=600, memory="300MiB")
    box.files.write("a.txt", "from the first")
    with monkeypatch.context() as other:
        other.setenv("SANDLOT_HOME", str(tmp_path / "other"))
        (listed,) = (each for each in Sandbox.list(provider="kubernetes") if each.id == box.id)
        assert 600 <= (listed.expires - listed.created).total_seconds() < 780
        again = Sandbox.attach(box.id)
        assert again.run("cat a.txt").stdout == "from the first"
        assert again.info == box.info
        again.destroy()
    with pytest.raises(SandboxGone, match=box.id):
        box.run("sleep 100")


@pytest.mark.parametrize(
    ("message", "own"),
    [
        ("Pod ephemeral local storage usage exceeds the total limit of containers 8Mi. ", True),
        ('Container box exceeded its local ephemeral storage limit "8Mi". ', True),
        ("The node was low on resource: memory. Container box was using 1Gi, request is 128Mi. ", False),
    ],
)
def test_only_an_eviction_for_its_own_disk_is_the_boxs_doing(message, own):
    pod = {"metadata": {}, "status": {"phase": "Failed", "reason": "Evicted", "message": message}}
    assert isinstance(lifecycle.end_reason(pod), AtLimit) == own
