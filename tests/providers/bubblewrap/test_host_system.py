"""What the default box gets of the host's /usr, /etc and /var, and how it follows them.

The host is a stand-in: a private mount namespace, with overlays on those three folders.
"""

import json
import os
import subprocess
import sys

import pytest

from support.debs import make_deb

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("apt-get"),
    pytest.mark.skipif(os.geteuid() != 0, reason="these need root"),
]

# It mounts the overlays, and then calls the function that its input names.
_PROGRAM = """
import json, os, subprocess, sys
assert os.readlink("/proc/self/ns/mnt") != sys.argv[1]
for name in ("usr", "etc", "var"):
    for part in ("upper", "work"):
        os.makedirs(f"{name}/{part}", exist_ok=True)
    layers = f"lowerdir=/{name},upperdir={name}/upper,workdir={name}/work"
    subprocess.run(["mount", "-t", "overlay", "-o", layers, "none", f"/{name}"], check=True)
from sandlot import Sandbox
def on_host(script):
    subprocess.run(["sh", "-ec", script], check=True, stdout=sys.stderr, stdin=subprocess.DEVNULL)
def in_box(script, **more):
    with Sandbox.create(**more) as box:
        return box.run(script).output
def snapshot_after(script, **more):
    with Sandbox.create(**more) as box:
        box.run(script).check()
        return box.snapshot().id
name, script, more = json.loads(sys.stdin.read())
print(json.dumps(globals()[name](script, **more)))
"""


class Host:
    """Each call runs in a new process and namespace. The overlays' changes last from one to the next."""

    def __init__(self, folder):
        self.folder = folder

    def layers(self):
        return {path.name for kind in ("base", "usr") for path in self.folder.glob(f"state/cache/{kind}-*")}

    def _call(self, name, script, more):
        namespace = os.readlink("/proc/self/ns/mnt")
        done = subprocess.run(
            ["unshare", "--mount", "--propagation", "private", sys.executable, "-c", _PROGRAM, namespace],
            input=json.dumps([name, script, more]),
            cwd=self.folder,
            env=os.environ | {"SANDLOT_HOME": str(self.folder / "state")},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def run(self, script):
        self._call("on_host", script, {})

    def in_box(self, script, **more):
        return self._call("in_box", script, more)

    def snapshot_after(self, script, **more):
        return self._call("snapshot_after", script, more)


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def test_only_what_packages_shipped_gets_in(host, tmp_path):
    files = {f"/etc/probe/{name}": f"{name}\n" for name in ("stock", "edited", "private", "closed/inner")}
    files["/etc/probe/login"] = "url = https://me:CANARY@a.test/\n"
    files["/etc/probe/swapped"] = "CANARY\n"
    make_deb(tmp_path, "probe", files=files)
    host.run("""
        dpkg -i probe_1.deb
        cd /etc/probe
        echo CANARY >>edited; echo CANARY >unowned; chmod 600 private; chmod 700 closed
        mkdir CANARY-folder; ln -s stock CANARY-link; mv swapped /var/swapped; ln -s /var/swapped .
        echo CANARY >/var/lib/misc/unowned
        mkdir -p /etc/ssl/certs /etc/R
        printf '%s\\n' '-----BEGIN PRIVATE KEY-----' CANARY >/etc/ssl/certs/server.pem
        echo 'https_proxy=http://me:CANARY@a.test' >>/etc/R/Renviron
        mkdir /etc/java-probe; echo 'http.proxyPassword = CANARY' >/etc/java-probe/net.properties

        useradd -c CANARY -p CANARY -u 4321 CANARY-person --badname
        useradd -c CANARY -p CANARY --system probe-daemon
        useradd -u 765 -d /home/. -s /bin/bash CANARY-with-a-low-id --badname
        usermod -aG adm CANARY-person; usermod -aG adm probe-daemon

        cd /usr/share
        mkdir -p probe/open/deep probe/closed/CANARY probe/unlisted/CANARY /usr/local/etc/CANARY
        chmod 700 probe/closed; chmod 711 probe/unlisted
        echo CANARY >probe/closed/file
        echo CANARY >probe/open/private; chmod 600 probe/open/private
    """)
    search = "{ find /etc /var /usr/share/probe /usr/local/etc; grep -rh CANARY /etc /var /usr/share/probe; }"
    found = host.in_box(f"""
        {search} 2>/dev/null | grep CANARY
        find /etc/probe ! -type d
        cat /etc/probe/stock
        id -Gn probe-daemon
        cd /usr/share/probe; touch open/deep/new closed/new; ls closed; ls unlisted; cat open/private
        {{ mv open/private x; ln open/private x; cat x; }} 2>/dev/null
    """)
    assert found.splitlines() == [
        *("/etc/probe/stock", "stock", "probe-daemon adm"),
        "new",
        "ls: cannot open directory 'unlisted': Permission denied",
        "cat: open/private: Permission denied",
    ]


def test_private_sources_come_only_with_the_preset_and_logins_never(host):
    host.run("""
        cd /etc/apt
        rm -rf sources.list sources.list.d/* trusted.gpg trusted.gpg.d/* preferences preferences.d/*
        echo 'machine a.test login me password CANARY' >auth.conf.d/probe.conf
        echo 'Acquire::ftp::Proxy "ftp://me:CANARY@a.test";' >apt.conf.d/probe
        printf '\\231key' >keyrings/probe.gpg
        printf 'Package: *\\nPin: origin a.test\\nPin-Priority: 1' >preferences.d/probe
        cd sources.list.d
        echo '# CANARY
deb [signed-by=/etc/apt/keyrings/probe.gpg] https://me:CANARY@a.test/debian stable main # CANARY
deb https://a.test/CANARY0123456789abcdef/debian stable main' >probe.list
        printf '%s\\r\\n' 'Types: deb' 'URIs: https://me:CANARY@b.test/x' 'Suites: s/' >probe.sources
        echo 'deb https://c.test/CANARY stable main' >private.list; chmod 600 private.list
    """)
    found = host.in_box("grep -rl -e CANARY -e '[abc][.]test' /etc/apt /opt/sandlot/shared; apt-get update")
    assert found.startswith('sandlot: apt has no sources. A box gets those of the host with network="@apt".')

    script = """
        env | grep -r CANARY - /etc/apt /opt/sandlot/shared
        apt-get indextargets --no-release-info --format '$(SITE)' | sort -u
        grep origin /etc/apt/preferences.d/*
        sed '/^[-C]/d' /etc/apt/keyrings/host-*.asc | base64 -d | tail -c 3
    """
    assert host.in_box(script, network="@apt").splitlines() == [
        *("https://a.test/debian", "https://b.test/x", "Pin: origin a.test", "key")
    ]


def test_boxes_and_snapshots_follow_the_hosts_packages(host, tmp_path):
    for name in ("upgraded", "removed", "added", "own", "dropped"):
        for version in "123":
            make_deb(tmp_path, f"probe-{name}", version, {f"/usr/share/probe-{name}/{version}/file": version})
    init = "#!/bin/sh\n# Default-Start: 2 3 4 5\n"
    make_deb(
        tmp_path, "probe-server", files={"/etc/init.d/probe": init, "/usr/bin/probe": "#!/bin/sh\necho 1\n"}
    )
    make_deb(tmp_path, "probe-plugin", fields="Depends: probe-server\n")
    host.run("dpkg -i probe-[uro]*_1.deb probe-dropped_1.deb probe-server_1.deb probe-plugin_1.deb")
    (tmp_path / "debs").mkdir()
    for name in ("probe-own_3.deb", "probe-server_1.deb"):
        os.link(tmp_path / name, tmp_path / "debs" / name)
    mounts = {"/debs": str(tmp_path / "debs")}
    snapshot = host.snapshot_after("dpkg -i /debs/probe-own_3.deb && dpkg -P probe-dropped", mounts=mounts)
    first = host.layers()

    host.run("dpkg -i probe-[uao]*_2.deb probe-dropped_2.deb; dpkg -P probe-removed")
    show = "dpkg-query -W -f '${Package}=${Version} ' 'probe-*'"
    assert host.in_box(f"{show}; cd /usr/share; touch probe-added/2/new; echo probe-[aur]*/*; probe") == (
        "probe-added=2 probe-dropped=2 probe-own=2 probe-upgraded=2 probe-added/2 probe-upgraded/2\n1\n"
    )
    # The old base and mirror are gone.
    assert len(first) == len(host.layers() - first) == len(host.layers()) == 2

    script = f"dpkg -i /debs/probe-server_1.deb >/dev/null; {show}; dpkg --audit; ls /etc/init.d/probe"
    assert host.in_box(script, snapshot=snapshot, mounts=mounts) == (
        "probe-added=2 probe-own=3 probe-server=1 probe-upgraded=2 /etc/init.d/probe\n"
    )


def test_a_host_of_another_family_still_gives_accounts_and_logins(host):
    host.run("rm -r /etc/debian_version /var/lib/dpkg")
    script = "useradd -m -s /bin/bash bob && su - bob -c 'whoami; command -v python'; ls /var/lib/dpkg"
    assert host.in_box(script) == (
        "bob\n/opt/venv/bin/python\nls: cannot access '/var/lib/dpkg': No such file or directory\n"
    )
