"""Snapshots that travel between this machine and real pods."""

import re

import pytest

from engines.cell import BUSYBOX, IMAGES, PYTHON, REGISTRY
from engines.kubernetes_cluster import TRUST
from sandlot import ProviderError, Secret, Snapshot, Unsupported
from support.git_repositories import sh
from support.projects_to_build import write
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
    pod.run(
        ["python", "-c", "import os; os.setxattr('a.txt', 'user.a', b'b'); os.chmod('a.txt', 0o444)"]
    ).check()
    pod.rollback(pod.snapshot())
    assert pod.run(["python", "-c", "import os; print(os.listxattr('a.txt'))"]).stdout == "['user.a']\n"
    assert pod.run("stat -c %a a.txt; chmod 644 a.txt").stdout == "444\n"

    back = create("bubblewrap", snapshot=carry(pod, tmp_path / "back.tar", "bubblewrap"))
    assert back.run(look).check().stdout == expected
    assert back.diff().modified == ["a.txt"]


@pytest.mark.timeout(600)
def test_packages_are_refused_with_advice_that_works(create, tmp_path, own_state):
    archive, name = tmp_path / "my snapshot.tar", f"{REGISTRY}/pushed:1"
    base, wheel = create("bubblewrap", image=PYTHON), make_wheel(tmp_path)
    base.push(wheel, "/tmp/")
    local = create("bubblewrap", snapshot=base.snapshot(), packages=[f"/tmp/{wheel.name}"])
    local.run("echo work > a").check()
    with pytest.raises(Unsupported, match=r"(?s)changed '/usr/local/bin/greet'.*--user") as refusal:
        carry(local, archive, "kubernetes")
    assert [*own_state.glob("kubernetes-*/*")] == []
    advice = str(refusal.value).replace("REGISTRY/NAME", name)
    load = f"sandlot snapshots load '{archive}' --provider kubernetes --name pushed"
    sh(tmp_path, f"{load} {re.search(r'(--option .*)[.]', advice)[1]}")
    # The name stands for another image so far.
    sh(tmp_path, f"skopeo copy -q docker://{PYTHON} docker://{name}")
    with pytest.raises(ProviderError, match="--preserve-digests"):
        create(snapshot="pushed")
    sh(tmp_path, re.search(r"skopeo copy .*", advice)[0])
    assert create(snapshot="pushed").run("greet; cat a").stdout == "hello\nwork\n"


def test_a_pods_user_gets_a_builds_working_folder_and_home(create, tmp_path):
    dockerfile = f"FROM {BUSYBOX}\nENV BUILT=yes\nWORKDIR /srv/app\nRUN echo built > a\n"
    dockerfile += "RUN mkdir -p /home/app; chown 7 /home/app\n"
    dockerfile += "RUN echo app:x:7:7::/home/app:/bin/sh >> /etc/passwd\nUSER app\n"
    write(tmp_path / "project", {"Dockerfile": dockerfile})
    local = create("bubblewrap", image=tmp_path / "project")
    local.run("echo home > ~/h").check()
    archive, name = local.snapshot().export(tmp_path / "there.tar"), f"{REGISTRY}/built:1"
    sh(tmp_path, f"skopeo copy -q --preserve-digests oci-archive:{archive} docker://{name}")
    pod = create(snapshot=Snapshot.load(archive, provider="kubernetes", options={"pushed_as": name}))
    pod.run("echo $BUILT >> a").check()
    other = create(snapshot=pod.snapshot())
    back = create("bubblewrap", snapshot=carry(other, tmp_path / "back.tar", "bubblewrap"))
    for box in (other, back):
        assert box.run("pwd; cat a ~/h; touch b").check().stdout == "/srv/app\nbuilt\nyes\nhome\n"


def test_a_certificate_of_the_users_is_not_dropped(create, tmp_path):
    local = create("bubblewrap", image=BUSYBOX, secrets=[Secret("KEY", "dummy-0123456789", ["a.test"])])
    carry(local, tmp_path / "snapshot.tar", "kubernetes")
    pem = r"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    local.run(f"printf -- '{pem}' >> /etc/ssl/certs/ca-certificates.crt").check()
    with pytest.raises(Unsupported, match=r"ca-certificates\.crt"):
        carry(local, tmp_path / "snapshot.tar", "kubernetes")


def test_a_loaded_snapshot_stays_on_its_image_when_the_tag_moves(create, tmp_path):
    def publish(layout):
        # In Docker's format, which has another digest than the copy that this machine keeps.
        sh(tmp_path, f"skopeo copy -q --format=v2s2 oci:{layout} docker://{REGISTRY}/moved:latest")

    publish(f"{IMAGES}/oci:busybox")
    local = create("bubblewrap", image=f"{REGISTRY}/moved:latest")
    local.run("mkdir -m 500 frozen; echo work > a; truncate -s 1M holes").check()
    loaded = carry(local, tmp_path / "snapshot.tar", "kubernetes")
    pod = create(snapshot=loaded)
    assert pod.run("cat a; stat -c %a frozen; wc -c < holes").stdout == "work\n500\n1048576\n"
    pod.rollback(carry(pod, tmp_path / "again.tar", "kubernetes"))
    assert pod.run("cat a; stat -c %a frozen; touch /root/b; ls ~").stdout == "work\n500\nb\n"

    sh(tmp_path, f"skopeo copy -q oci:{IMAGES}/oci:busybox oci:new:new; echo x > added")
    sh(tmp_path, "umoci insert --image new:new added /added")
    publish("new:new")
    assert create(image=f"{REGISTRY}/moved:latest").files.exists("/added")
    # This machine still has the first image under that tag.
    for snapshot in (loaded, carry(local, tmp_path / "later.tar", "kubernetes")):
        assert not create(snapshot=snapshot).files.exists("/added")
