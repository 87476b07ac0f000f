"""Finding the cluster, being let in, and losing it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import sandlot
from engines.cell import PYTHON
from engines.kubernetes_cluster import OPERATOR, SHIPPED, TRUST, Namespace, kubeconfig, kubectl
from sandlot import AuthFailed, InvalidArgument, ProviderError, Sandbox, SandboxGone, Unavailable
from sandlot.base import retry
from sandlot_remote.kubernetes import api, login
from sandlot_testing.conformance._base import eventually

pytestmark = pytest.mark.engine("kubernetes")


@pytest.fixture
def create(sandlot_create, own_state):
    return lambda **options: sandlot_create("kubernetes", image=PYTHON, options={**TRUST, **options})


def own_token():
    return yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())["users"][0]["user"]["token"]


def test_the_tests_have_the_shipped_role_and_no_more():
    def granted(namespace):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        asked = json.dumps({**review, "spec": {"namespace": namespace}})
        command = ["kubectl", "create", "--validate=false", "-o", "json", "-f", "-"]
        rules = json.loads(subprocess.check_output(command, input=asked, text=True))["status"][
            "resourceRules"
        ]
        return [rule for rule in rules if not rule["resources"][0].startswith("selfsubject")]

    (role,) = (each for each in yaml.safe_load_all(SHIPPED.read_text()) if each["kind"] == "Role")
    assert sorted(granted("sandlot"), key=lambda rule: rule["resources"]) == sorted(
        role["rules"], key=lambda rule: rule["resources"]
    )
    assert granted("default") == []


@pytest.mark.parametrize("resource", ["pods", "pods/exec", "networkpolicies"])
def test_a_missing_permission_is_named(create, resource):
    def withhold(objects):
        objects["Role"]["rules"] = [
            rule for rule in objects["Role"]["rules"] if rule["resources"] != [resource]
        ]

    namespace = Namespace(change=withhold)
    with pytest.raises(AuthFailed, match=f'resource "{resource}".*{namespace.name}.*deploy/kubernetes.yaml'):
        create(namespace=namespace.name)
    assert namespace.pods() == {}
    assert sandlot.gc() == []


def test_a_wrong_token_is_refused_and_not_shown(create, tmp_path):
    with pytest.raises(AuthFailed, match="Log in again") as refusal:
        create(kubeconfig=kubeconfig(tmp_path / "config", user={"token": "dummy-0123456789"}))
    assert "dummy" not in str(refusal.value)


def test_a_missing_namespace_is_named(create):
    with pytest.raises(Unavailable, match='"absent" not found'):
        create(kubeconfig=OPERATOR, namespace="absent")


def test_a_credential_plugin_is_run(create, tmp_path):
    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": own_token()}}
    (tmp_path / "answer").write_text(json.dumps(answer))
    plugin = {"exec": {"apiVersion": version, "command": "cat", "args": [str(tmp_path / "answer")]}}
    assert create(kubeconfig=kubeconfig(tmp_path / "config", user=plugin)).run("true").ok


def test_a_box_outside_the_default_namespace_is_listed(create):
    box = create(namespace=(namespace := Namespace()).name)
    assert box.id in [each.id for each in Sandbox.list(provider="kubernetes")]
    box.close()
    assert namespace.pods() == {}


def test_the_first_files_context_is_current(tmp_path, monkeypatch):
    for name in ("first", "second"):
        context = {"name": name, "context": {"cluster": "any", "namespace": f"of-{name}"}}
        text = yaml.safe_dump({"current-context": name, "contexts": [context]})
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv(
        "KUBECONFIG", os.pathsep.join(str(tmp_path / name) for name in ("no", "first", "second"))
    )
    assert (login.locate().context, login.locate().namespace) == ("first", "of-first")
    assert login.locate(context="second").namespace == "of-second"


def test_in_a_pod_its_own_account_is_used(own_state, tmp_path):
    (account := tmp_path / "secrets/kubernetes.io/serviceaccount").mkdir(parents=True)
    (account / "token").write_text(own_token())
    (account / "namespace").write_text("sandlot")
    shutil.copy(Path(OPERATOR).with_name("cert.pem"), account / "ca.crt")
    env = {**os.environ, "KUBERNETES_SERVICE_HOST": "10.96.0.1", "KUBERNETES_SERVICE_PORT": "443"}
    del env["KUBECONFIG"]
    program = f"import sandlot; print(sandlot.Sandbox.create('kubernetes', options={TRUST!r}).info.native_id)"
    mount = 'mkdir -p /run/secrets && mount --bind "$0" /run/secrets && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", mount, tmp_path / "secrets", sys.executable, "-c", program]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert (done.stdout.partition("-")[0], done.stderr) == ("sandlot/kubernetes", "")


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"kubeconfig": "/absent"}, Unavailable, "no kubeconfig at /absent"),
        ({"kubeconfig": __file__}, Unavailable, "not a valid kubeconfig"),
        ({"context": "absent"}, Unavailable, "no context 'absent'.*: cell"),
        ({"namespace": "../kube-system"}, InvalidArgument, r"options\['namespace'\]"),
        ({"network_policy": True}, InvalidArgument, "'verify', 'trust' or 'ignore'"),
        ({"pod": {"hostNetwork": True}}, InvalidArgument, "hostNetwork.*nodeSelector"),
        ({"requests": {"memory": "9Gi"}}, InvalidArgument, "less than or equal to memory limit"),
        ({"requests": {"memory": "much"}}, InvalidArgument, "quantities"),
        ({"runtime": "gvisor"}, InvalidArgument, "Did you mean 'runtime_class'"),
    ],
)
def test_bad_options_are_explained(create, options, kind, message):
    with pytest.raises(kind, match=message):
        create(**options)


@pytest.fixture
def own_server():
    """A second API server for the cell's cluster, so that the other tests keep theirs."""
    first = subprocess.check_output(["pgrep", "-xo", "kube-apiserver"], text=True).strip()
    command = Path(f"/proc/{first}/cmdline").read_text().split("\0")[:-1]
    command += ["--secure-port=6443", "--endpoint-reconciler-type=none"]

    def is_ready():
        asking = [
            "kubectl",
            "--kubeconfig",
            OPERATOR,
            "-s",
            "https://10.96.0.1:6443",
            "get",
            "--raw",
            "/readyz",
        ]
        return subprocess.run(asking, capture_output=True, check=False).returncode == 0

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            assert eventually(is_ready, 120)
            yield server
        finally:
            server.kill()


def test_a_stopped_api_server_hangs_nothing(create, own_server, tmp_path, monkeypatch):
    config = kubeconfig(tmp_path / "config", cluster={"server": "https://10.96.0.1:6443"})
    box = create(kubeconfig=config)
    waiting = box.spawn("sleep 100")

    own_server.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, own_server.pid, os.WSTOPPED)
    with monkeypatch.context() as patch, pytest.raises(ProviderError, match="6443 did not answer"):
        patch.setattr(api, "TIMEOUT", 1)
        create(kubeconfig=config)

    own_server.kill()
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.01)
    with pytest.raises(SandboxGone, match="6443 can't be reached"):
        waiting.wait()
    box.close()
    with pytest.raises(ProviderError, match="6443 can't be reached"):
        create(kubeconfig=config)

    kubeconfig(tmp_path / "config")
    assert sandlot.gc() == [box.id]
    assert eventually(lambda: box.id not in kubectl("get", "pods"), 60)
