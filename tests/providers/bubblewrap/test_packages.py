"""apt, dpkg and global installs in the default box."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from sandlot import Sandbox, Unsupported
from sandlot.network.access import make_access
from support import images
from support.debs import make_deb

needs_apt = pytest.mark.needs("apt-get")


def give(box, deb):
    box.files.write(deb.name, deb.read_bytes())
    return deb.name


def state_of_the_host():
    """What an install would change, if it got out of its box."""
    paths = ["/var/lib/dpkg", "/var/lib/dpkg/info", "/var/lib/dpkg/status", "/var/lib/apt/lists", "/etc"]
    paths += [
        "/etc/passwd",
        "/etc/ld.so.cache",
        "/usr/bin",
        "/usr/sbin",
        "/usr/bin/hostname",
        "/usr/bin/gzip",
    ]
    paths += ["/var/lib/dpkg/info/hostname.list", "/usr/share/doc", "/etc/ssl/certs/ca-certificates.crt"]
    return {path: os.stat(path).st_ctime_ns for path in paths}


@needs_apt
class TestDpkg:
    def test_it_knows_the_hosts_packages(self, box):
        query = ["dpkg-query", "--show", "bash", "coreutils"]
        assert box.run(query).check().stdout == subprocess.check_output(query, text=True)
        assert "/usr/bin/env\n" in box.run("dpkg -L coreutils").check().stdout
        assert box.run("dpkg --audit && apt-get -qq check").check().output == ""

    def test_a_package_makes_a_user_and_runs_triggers(self, box, tmp_path):
        files = {"/usr/share/man/man1/probe.1": ".TH PROBE 1\n", "/usr/bin/probe": "#!/bin/sh\necho 42\n"}
        postinst = "#!/bin/sh\nset -e\nuseradd --system probe\ninstall -d -o probe /var/lib/probe\n"
        deb = make_deb(
            tmp_path, "probe", files=files, postinst=postinst, triggers="activate-noawait ldconfig\n"
        )
        assert "Processing triggers for libc-bin" in box.run(["dpkg", "-i", give(box, deb)]).check().stdout
        assert box.run("probe; id -un probe").check().stdout == "42\nprobe\n"
        box.run("dpkg --purge probe && ! command -v probe").check()

    @pytest.mark.parametrize("sums", [True, False])
    def test_a_file_of_the_hosts_is_replaced_in_that_box_alone(self, box, sandlot_create, tmp_path, sums):
        before = state_of_the_host()
        deb = make_deb(tmp_path, "probe", files={"/usr/bin/yes": "#!/bin/sh\necho no\n"}, sums=sums)
        box.run(["dpkg", "--force-overwrite", "-i", give(box, deb)]).check()
        assert box.run("yes | head -1").stdout == "no\n"
        assert sandlot_create().run("yes | head -1").stdout == "y\n"
        assert state_of_the_host() == before

    def test_a_package_with_a_setuid_program_is_removed(self, box, guard):
        assert os.stat("/usr/bin/mount").st_mode & 0o4000
        box.run(guard + "dpkg --force-depends --force-remove-protected --remove mount").check()
        assert not box.files.exists("/usr/bin/mount")
        assert os.stat("/usr/bin/mount").st_mode & 0o4000

    def test_nothing_asks_a_question(self, box, tmp_path):
        templates = "Template: probe/name\nType: string\nDefault: nobody\nDescription: Your name?\n"
        postinst = "#!/bin/sh\n. /usr/share/debconf/confmodule\ndb_input critical probe/name\ndb_go\n"
        first, second = (
            make_deb(tmp_path, "probe", n, {"/etc/probe": n}, templates=templates, postinst=postinst)
            for n in "12"
        )
        script = f"dpkg -i {give(box, first)} && echo mine >/etc/probe && dpkg -i {give(box, second)}"
        box.spawn(script, pty=True, env={"TERM": "xterm"}).wait(timeout=60).check()
        assert box.files.read("/etc/probe") == b"mine\n"

    @pytest.mark.parametrize("match", ["--exec /tmp/a-long-named-daemon", "--exec=/tmp/a-long-named-daemon"])
    def test_a_daemon_of_another_user_is_found_and_stopped(self, box, match):
        tool = f"/sbin/start-stop-daemon --pidfile /run/d.pid {match}"
        start = f"{tool} --start --background --make-pidfile --chuid nobody -- 100"
        box.run(f"cp /bin/sleep /tmp/a-long-named-daemon && {start}").check()
        box.run("until pgrep -x a-long-named-da; do sleep 0.02; done", timeout=30).check()
        assert "already running" in box.run(start).output
        box.run(f"{tool} --stop --oknodo --retry 10").check()
        assert not box.run("pgrep -x a-long-named-da").ok

    def test_the_hosts_database_is_read_only(self, box, guard):
        before = state_of_the_host()
        for change in ("echo /x >>", "chmod 666"):
            assert box.run(f"{guard}{change} /var/lib/dpkg/info/hostname.list").exit_code == 1
        box.run(guard + "rm -rf /var/lib/dpkg /etc/apt").check()
        assert state_of_the_host() == before


@needs_apt
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_apt_installs_reinstalls_and_removes_and_the_host_is_unchanged(sandlot_create, guard):
    before = state_of_the_host()
    box = sandlot_create()
    with box.grant(network="@apt"):
        packages = (
            "--no-install-recommends --reinstall hostname ca-certificates tree nginx-light redis-server"
        )
        box.run(f"apt-get update && apt-get install -y {packages}", timeout=500).check()
    assert not box.run("redis-cli ping").ok
    with box.fork(1) as (fork,):
        fork.run("service nginx start && service redis-server start").check()
        get = "import urllib.request as r; print(r.urlopen('http://localhost').status)"
        ping = "until redis-cli ping 2>/dev/null; do sleep 0.1; done"
        assert fork.run(f'python -c "{get}" && {ping}').check().stdout == "200\nPONG\n"
        fork.run("service redis-server stop && ! redis-cli ping").check()
        fork.run(guard + "apt-get remove -y tree && ! command -v tree").check()
    assert box.run("tree --version >&2 && hostname && dpkg --audit").check().stdout == "sandlot\n"
    assert state_of_the_host() == before


class TestThePreset:
    def test_an_image_gets_the_official_archives(self, sandlot_create, tmp_path):
        image = images.layout(tmp_path / "image", images.busybox())
        archives = {"deb.debian.org", "security.debian.org", "archive.ubuntu.com", "security.ubuntu.com"}
        box = sandlot_create(image=image, network="@apt")
        assert archives <= set(box.info.network)
        with box.fork(1, network="@apt") as (fork,):
            assert archives <= set(fork.info.network)
        later = sandlot_create(image=image)
        with later.grant(network="@apt"):
            assert archives <= set(later.info.network)

    @needs_apt
    def test_the_hosts_sources_stay_out_of_an_image_that_is_only_a_fallback(self):
        access = asyncio.run(make_access("@apt", ()).resolve())
        assert access.placed
        access.move_to_image()
        assert not access.placed
        assert "archive.ubuntu.com" in {rule.host for rule in access.rules}

    def test_a_host_without_apt_needs_an_image(self, sandlot_create, tmp_path, monkeypatch):
        image = images.layout(tmp_path / "image", images.busybox())
        which = shutil.which
        monkeypatch.setattr(
            shutil, "which", lambda name, **more: None if name == "apt-get" else which(name, **more)
        )
        with pytest.raises(Unsupported, match="apt is not installed here"):
            Sandbox.create(network="@apt")
        assert "deb.debian.org" in sandlot_create(image=image, network="@apt").info.network


class TestGlobalInstalls:
    def test_every_folder_of_usr_takes_a_file(self, box):
        script = "find /usr -xdev -type d -perm -005 ! -writable -print -o -type d ! -perm -005 -prune"
        assert box.run(script).check().stdout == ""

    def test_make_install(self, box):
        box.files.write("Makefile", "install:\n\tinstall -D Makefile $(TO)/probe/probe.conf\n")
        for folder in ("/usr/local/etc", "/usr/share/doc/bash", "/usr/local/share/man/man1"):
            box.run(f"make install TO={folder} && test -f {folder}/probe/probe.conf").check()
            assert not Path(folder, "probe").exists()

    def test_a_file_of_the_hosts_is_edited_once_it_is_copied(self, box, guard):
        original = Path("/usr/lib/os-release").read_bytes()
        box.run("f=/usr/lib/os-release; sed -i '' $f && echo A=1 >>$f && chmod 600 $f").check()
        assert box.files.read("/usr/lib/os-release") == original + b"A=1\n"
        box.run(guard + "rm -r /usr/share/doc/bash").check()
        assert Path("/usr/lib/os-release").read_bytes() == original
        assert os.listdir("/usr/share/doc/bash")

    def test_the_file_calls_change_a_file_of_the_hosts(self, box):
        box.files.edit("/usr/lib/os-release", "PRETTY_NAME", "UGLY_NAME")
        assert b"UGLY_NAME" in box.files.read("/usr/lib/os-release")
        box.files.write("/usr/bin/yes", "#!/bin/sh\necho no\n")
        assert box.run("yes").check().stdout == "no\n"

    @pytest.mark.slow
    def test_npm_replaces_itself(self, sandlot_create):
        box = sandlot_create(network="@npm")
        assert (
            box.run("npm i -g npm@10.8.0 >&2 && hash -r && npm -v", timeout=170).check().stdout == "10.8.0\n"
        )


class TestEtc:
    def test_users_can_be_added_and_become(self, box):
        script = "useradd -m -s /bin/bash bob && su - bob -c 'whoami; pwd; command -v python; ls .profile'"
        assert box.run(script).check().stdout == "bob\n/home/bob\n/opt/venv/bin/python\n.profile\n"

    def test_a_login_shell_keeps_the_path(self, box):
        assert box.run("bash --login -c 'echo $PATH'").check().output == box.run("echo $PATH").output

    def test_a_login_shell_finds_python_in_an_image_that_has_only_python3(self, sandlot_create, tmp_path):
        profile = b'PATH=/bin\nfor i in /etc/profile.d/*.sh; do . "$i"; done\n'
        python3 = images.entry("bin/python3", b"#!/bin/sh\necho 42\n", mode=0o755)
        entries = [*images.busybox(), python3, images.folder("etc"), images.entry("etc/profile", profile)]
        box = sandlot_create(image=images.layout(tmp_path / "image", entries))
        assert box.run("sh -l -c python").check().stdout == "42\n"
