"""When a pod's network is said to be closed. kubernetes_policies.py enforces policies, or fails to."""

import os
import signal

import pytest

from engines.cell import BUSYBOX, PYTHON
from engines.kubernetes_cluster import OPERATOR, TRUST, Namespace, kubectl, pod_of
from sandlot import Sandbox, Secret, Unsupported
from sandlot.state import box_records
from sandlot_remote.kubernetes import network
from sandlot_testing.conformance._base import eventually

pytestmark = pytest.mark.engine("kubernetes")


@pytest.fixture
def create(sandlot_create):
    return lambda options=None, **more: sandlot_create(
        "kubernetes", **{"image": PYTHON, **more}, options=options
    )


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(network, "SETTLING_TIME", 0)


def reaches(box, address, port):
    dial = f"import socket; socket.create_connection(({address!r}, {port}), 1)"
    return box.run(["python", "-c", dial]).ok


def add_policy(namespace, name, **spec):
    namespace.add("networking.k8s.io/v1", "NetworkPolicy", name, spec)


def test_where_policies_are_enforced_a_box_is_closed(create):
    server = create(Namespace("unenforced").options(network_policy="ignore"))
    server.spawn("python -m http.server 3000")
    address = pod_of(server)["status"]["podIP"]
    assert eventually(lambda: reaches(server, address, 3000), 60)

    namespace = Namespace()
    box = create(namespace.options())
    assert box.info.network == "none"
    assert not reaches(box, address, 3000)
    assert list(namespace.pods()) == [box.id]


@pytest.mark.parametrize("image", [PYTHON, BUSYBOX])
def test_where_they_are_not_create_refuses(create, impatient, image):
    namespace = Namespace("unenforced")
    with pytest.raises(Unsupported, match=r"reaches the cluster's API Service.*network plugin.*\"ignore\""):
        create(namespace.options(), image=image)
    assert namespace.pods() == {}


def test_a_way_to_the_node_is_not_closed(create, monkeypatch):
    monkeypatch.setattr(network, "SETTLING_TIME", 5)
    with pytest.raises(Unsupported, match=r"reaches its own node.*\"trust\""):
        create(Namespace("leaky").options())


def test_silence_is_no_evidence_without_a_control(create, monkeypatch):
    monkeypatch.setattr(network, "SETTLING_TIME", 0)
    namespace = Namespace("isolated")
    with pytest.raises(Unsupported, match=r"control pod.*reaches neither.*\"trust\""):
        create(namespace.options())
    assert namespace.pods() == {}


def test_the_operators_word_is_taken(create):
    namespace = Namespace("unenforced")
    assert create(namespace.options(**TRUST)).info.network == "none"
    kubectl("annotate", "networkpolicy", "sandlot-deny-all", "sandlot-enforced=true", "-n", namespace.name)
    assert create(namespace.options()).info.network == "none"


def test_a_box_whose_network_is_unknown_promises_nothing(create):
    options = Namespace("unenforced").options(network_policy="ignore")
    box = create(options)
    assert box.info.network == "unknown"
    with pytest.raises(Unsupported, match="network"), box.grant(network=["example.test"]):
        pass
    for asked in ({"network": "none"}, {"secrets": [Secret("KEY", "dummy-0123456789", ["api.test"])]}):
        with pytest.raises(Unsupported, match="network"):
            create(options, **asked)


@pytest.mark.parametrize("way", ["ingress", "egress"])
def test_another_policy_that_opens_it_is_named(create, way):
    namespace = Namespace()
    spared = {"matchExpressions": [{"key": "sandlot-box", "operator": "DoesNotExist"}]}
    add_policy(namespace, "for-others", podSelector=spared, **{way: [{}]})
    add_policy(namespace, "for-web", podSelector={"matchLabels": {"app": "web"}}, **{way: [{}]})
    add_policy(namespace, "lets-dns-through", podSelector={}, **{way: [{"ports": [{"port": 53}]}]})
    with pytest.raises(Unsupported, match="'lets-dns-through'"):
        create(namespace.options(**TRUST))


def test_a_missing_policy_is_added_by_whoever_may(create):
    namespace = Namespace(change=lambda objects: objects.pop("NetworkPolicy"))
    with pytest.raises(Unsupported, match=r"No NetworkPolicy.*deploy/kubernetes.yaml"):
        create(namespace.options(**TRUST))
    assert create(namespace.options(kubeconfig=OPERATOR)).info.network == "none"


def test_a_box_is_no_longer_called_closed_once_its_policy_has_gone(create, own_state):
    namespace = Namespace()
    box = create(namespace.options(**TRUST), keep=True, ttl=600)
    os.kill(box_records.look_up(box.id)["pid"], signal.SIGKILL)
    kubectl("delete", "networkpolicy", "sandlot-deny-all", "-n", namespace.name)
    assert eventually(lambda: Sandbox.list()[0].state == "stopped")
    again = Sandbox.attach(box.id)
    assert again.info.network == "unknown"
    again.destroy()
    assert namespace.pods() == {}
