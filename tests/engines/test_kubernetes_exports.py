"""Snapshots that travel between this machine and real pods."""

import pytest

from engines.cell import BUSYBOX, IMAGES, PYTHON, REGISTRY
from engines.kubernetes_cluster import TRUST
from sandlot import InvalidArgument, Secret, Snapshot, Unsupported
from support.git_repositories import sh
from support.wheels import make_wheel

pytestmark = pytest.mark.engine("kubernetes")


@pytest.fixture
def create(sandlot_create, own_state):
    def create(provider=None, **more):
        return sandlot_create(provider or "kubernetes", **more, **({} if provider else {"options": TRUST}))

    return create


def carry(box, path, provider):
    return Snapshot.load(box.snapshot().export(path, overwrite=True), provider=provider)


@pytest.mark.timeout(600)
def test_a_prepared_box_goes_to_the_cluster_and_back(create, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "a.txt").write_text("one\n")
    local = create(
        "bubblewrap", image=PYTHON, push=project, secrets=[Secret("KEY", "dummy-0123456789", ["a.test"])]
    )
    local.files.write("/tmp/greeter-1.0-py3-none-any.whl", make_wheel(tmp_path).read_bytes())
    local.run(
        "pip install -q --user --no-index /tmp/*.whl && cd /tmp && ln -s ~/.local/bin/greet absolute && "
        "mkdir frozen && echo x > frozen/a && ln frozen/a twin && chmod 0 twin && chmod 500 frozen && "
        "truncate -s 3M holes"
    ).check()
    look = "greet; /tmp/absolute; cd /tmp; stat -c '%n %a %h %s' twin holes; stat -c %a frozen; test -O twin"
    expected = "hello\nhello\ntwin 0 2 2\nholes 644 1 3145728\n500\n"

    pod = create(snapshot=carry(local, tmp_path / "there.tar", "kubernetes"))
    assert pod.run(look).check().stdout == expected
    assert "directory = *" in pod.run("cat ~/.gitconfig").stdout
    pod.run("echo two > a.txt").check()
    assert pod.diff().modified == ["a.txt"]

    back = create("bubblewrap", snapshot=carry(pod, tmp_path / "back.tar", "bubblewrap"))
    assert back.run(look).check().stdout == expected
    assert back.diff().modified == ["a.txt"]


def test_what_a_pod_cannot_have_is_refused_until_it_is_pushed(create, tmp_path, own_state):
    archive = tmp_path / "snapshot.tar"
    local = create("bubblewrap", image=BUSYBOX)
    local.run("echo system > /etc/a; echo work > a").check()
    with pytest.raises(Unsupported, match=r"changed '/etc/a'.*skopeo copy"):
        carry(local, archive, "kubernetes")
    assert [*own_state.glob("kubernetes-*/*")] == []
    sh(tmp_path, f"skopeo copy -q --dest-tls-verify=false oci-archive:{archive} docker://{REGISTRY}/pushed:1")
    loaded = Snapshot.load(archive, provider="kubernetes", options={"pushed_as": f"{REGISTRY}/pushed:1"})
    assert create(snapshot=loaded).run("cat /etc/a a").stdout == "system\nwork\n"


def test_a_loaded_snapshot_refuses_a_tag_that_has_moved(create, tmp_path):
    def publish(layout):
        sh(tmp_path, f"skopeo copy -q --dest-tls-verify=false oci:{layout} docker://{REGISTRY}/moved:latest")

    publish(f"{IMAGES}/oci:busybox")
    local = create("bubblewrap", image=f"{REGISTRY}/moved:latest")
    local.run("mkdir -m 500 frozen; echo work > a; truncate -s 1M holes").check()
    loaded = carry(local, tmp_path / "snapshot.tar", "kubernetes")
    pod = create(snapshot=loaded)
    assert pod.run("cat a; stat -c %a frozen; wc -c < holes").stdout == "work\n500\n1048576\n"
    pod.rollback(carry(pod, tmp_path / "again.tar", "kubernetes"))
    assert pod.run("cat a; stat -c %a frozen; touch /root/b; ls ~").stdout == "work\n500\nb\n"

    sh(tmp_path, f"skopeo copy -q oci:{IMAGES}/oci:busybox oci:new:new; cp /bin/busybox .; echo >> busybox")
    sh(tmp_path, "umoci insert --image new:new busybox /bin/busybox")
    publish("new:new")
    with pytest.raises(InvalidArgument, match="has another /bin/busybox"):
        create(snapshot=loaded)
