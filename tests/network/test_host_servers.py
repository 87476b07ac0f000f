"""A box uses a real PostgreSQL and a real sshd on the host's loopback, with their own clients."""

import contextlib
import socket
import subprocess

import pytest

from sandlot.providers.local import jail
from sandlot_testing.conformance._base import eventually
from support.programs import require
from support.tcp import unused_port

pytestmark = [pytest.mark.slow, pytest.mark.needs("pg_ctl", "psql", "sshd", "ssh")]
SSH = "ssh -i key -o StrictHostKeyChecking=accept-new -o BatchMode=yes"


@contextlib.contextmanager
def serving(folder, script, *ports):
    """Run a server as a user who has an account and is not root, whoever runs the tests."""
    (folder / "passwd").write_text(f"tester:x:1000:1000::{folder}:/bin/sh\n")
    as_tester = ["--unshare-user", "--uid", "1000", "--gid", "1000", "--unshare-pid", "--die-with-parent"]
    files = [
        "--dev-bind",
        "/",
        "/",
        "--proc",
        "/proc",
        "--tmpfs",
        "/dev/shm",
        "--ro-bind",
        folder / "passwd",
        "/etc/passwd",
    ]
    with subprocess.Popen([jail.find_bwrap(), *as_tester, *files, "sh", "-ec", script], cwd=folder) as server:

        def listens():
            assert server.poll() is None
            with contextlib.suppress(ConnectionRefusedError):
                for port in ports:
                    socket.create_connection(("127.0.0.1", port)).close()
                return True
            return False

        try:
            assert eventually(listens, 60)
            yield
        finally:
            server.kill()


def test_psql_reaches_a_listed_database_and_no_other(sandlot_create, tmp_path):
    port = unused_port()
    script = f"""
        export LC_ALL=C
        pg_ctl init -s -D data -o '-N -A trust'
        pg_ctl start -D data -o '-h 127.0.0.1 -p {port} -c unix_socket_directories='
        touch up; sleep 600"""
    with serving(tmp_path, script, port):
        assert eventually((tmp_path / "up").exists, 60)

        def select(box, host):
            return box.run(f"psql -h {host} -p {port} -U tester postgres -Atc 'select 6 * 7'", timeout=60)

        box = sandlot_create(network=[f"localhost:{port}"])
        for host in ("localhost", "127.0.0.1", "host.docker.internal"):
            assert select(box, host).check().stdout == "42\n"

        other = sandlot_create(network=[f"localhost:{unused_port()}"])
        own, hosts = select(other, "localhost"), select(other, "host.docker.internal")
        assert "Connection refused" in own.stderr and "localhost:PORT" in own.hint
        assert "Connection refused" in hosts.stderr and f"--allow localhost:{port}" in hosts.refusals[0]


def test_ssh_and_git_reach_a_listed_port_and_no_other(sandlot_create, tmp_path):
    listed, other = unused_port(), unused_port()
    settings = [
        *(f"ListenAddress 127.0.0.1:{port}" for port in (listed, other)),
        *(
            f"HostKey {tmp_path}/host",
            f"AuthorizedKeysFile {tmp_path}/key.pub",
            "StrictModes no",
            "PidFile none",
        ),
        "PermitTTY no",
    ]
    (tmp_path / "config").write_text("\n".join(settings) + "\n")
    script = f"""
        for name in host key; do ssh-keygen -q -t ed25519 -N '' -f $name; done
        git init -q project
        git -C project -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m first
        exec {require("sshd")} -D -e -f config"""
    with serving(tmp_path, script, listed, other):
        box = sandlot_create(network=[f"127.0.0.1:{listed}"], env={"GIT_SSH_COMMAND": SSH})
        box.files.write("key", (tmp_path / "key").read_bytes())
        box.run("chmod 600 key").check()
        assert (
            box.run(f"echo words | {SSH} -p {listed} tester@localhost tr a-z A-Z").check().stdout == "WORDS\n"
        )
        box.run(f"git clone -q ssh://tester@localhost:{listed}{tmp_path}/project", timeout=60).check()
        assert box.run("git -C project log --format=%s").stdout == "first\n"

        refused = box.run(f"{SSH} -p {other} tester@host.docker.internal true")
        assert "Connection refused" in refused.stderr and f"--allow localhost:{other}" in refused.refusals[0]
        assert "Connection refused" in box.run(f"{SSH} -p {other} tester@localhost true").stderr
        requests = [(event.detail["port"], event.detail["allowed"]) for event in box.audit().of("network")]
        assert requests == [(listed, True), (listed, True), (other, False)]
