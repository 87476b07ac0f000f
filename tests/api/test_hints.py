"""What can't work in a box gets a hint. The messages come from the real programs wherever they run here."""

import dataclasses
import subprocess

import pytest

from sandlot import CommandFailed, Sandbox
from sandlot.tools import hint_for
from support.trees import write

COMMANDS = {
    "systemctl start postgresql": "no systemd",
    "docker run hello-world": "no container engine",
    "unshare -Ur true": "can't make namespaces",
    "mkdir m; mount -t tmpfs none m": "can't mount",
    "echo x > /proc/sys/kernel/domainname": "shares the host's kernel",
    "hostname other": "shares the host's kernel",
    "nvidia-smi": "no GPU",
    "read line < /dev/tty": "no terminal",
    "echo x >> /usr/lib/os-release": "sed -i",
    "chmod +x /usr/bin/ls": "sed -i",
    "python -c \"open('/usr/lib/os-release', 'a')\"": "sed -i",
    "service no-such-server start": "apt-get install",
    "gradle build": "tools=['gradle']",
    "touch f; ln f /usr/f": "separate mounts",
    "nvm use 20": "no version manager",
    "mknod null c 1 3": "can't make devices",
    "touch /opt/sandlot/x": "read-only",
    "curl -sS http://localhost:1/": "localhost is the box itself",
    "echo > /dev/tcp/127.0.0.1/1": "localhost is the box itself",
    "python -c \"import asyncio; asyncio.run(asyncio.open_connection('127.0.0.1', 1))\"": "localhost is",
    "python -c \"import socket; socket.create_connection(('localhost', 1))\"": "localhost is",
    "python -c \"import urllib.request as r; r.urlopen('http://127.0.0.1:1')\"": "localhost is",
    "node -e \"require('net').connect(1, '127.0.0.1')\"": "localhost is the box itself",
    "mount -t tmpfs none /mnt 2>&1 | tail -n 3; echo done": "can't mount",
}
MESSAGES = {
    "System has not been booted with systemd as init system (PID 1). Can't operate.": "no systemd",
    "[0101/101010.1:ERROR] Running as root without --no-sandbox is not supported.": "--no-sandbox",
    "_tkinter.TclError: no display name and no $DISPLAY environment variable": "no screen",
    "git@example.com: Permission denied (publickey).\r\n": "none of the user's keys",
    "initdb: error: cannot be run as root": "sudo -u app",
    "InterruptedError: [Errno 4] Interrupted system call: 'a' -> 'b'": "siginterrupt",
    "su: Authentication failure": "NOPASSWD",
    "sh: 1: apt-get: not found": "Debian image",
    "Error: querySrv ENODATA _mongodb._tcp.db.test": "SRV",
    "ping: socket: Operation not permitted": "Only TCP",
    "RTNETLINK answers: Operation not permitted": "change or capture its network",
    "fuse: device not found, try 'modprobe fuse' first": "FUSE",
    "bash: fork: retry: Resource temporarily unavailable": "limit of 1024 processes",
    "cp: error writing 'a': No space left on device": "of disk",
}


@pytest.fixture(scope="module")
def box():
    with Sandbox.create("bubblewrap") as box:
        yield box


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_that_cannot_work_says_why(box, command):
    # Outside a box, some of these would change the machine.
    result = box.run(f'[ "$(hostname)" = sandlot ] || exit; {command}', timeout=60)
    assert COMMANDS[command] in result.hint, result.output
    assert result.notes == (result.hint,)


@pytest.mark.parametrize("message", MESSAGES)
def test_a_message_gets_one_sentence(box, message):
    hint = hint_for(f"before\n{message}\nafter\n", box.info)
    assert MESSAGES[message] in hint
    assert hint.endswith(".") and ". " not in hint
    assert hint_for(message, dataclasses.replace(box.info, isolation="process")) == ""


@pytest.mark.parametrize(
    "command",
    [
        "cat no-such-file",
        "python -c 'import no_such_module'",
        "echo 'We use docker, systemd, mount and ping, and display the result.'; false",
        "curl -sS http://localhost:1/; echo it is up now",
        "echo 'mount: /mnt: permission denied.'; seq 10",
    ],
)
def test_an_ordinary_failure_or_a_mention_gets_none(box, command):
    assert box.run(command).hint == ""


def test_a_refusal_takes_the_place_of_the_hint_on_localhost(sandlot_create):
    box = sandlot_create("bubblewrap", network=["localhost:1"])
    connect = "import socket; socket.create_connection(('localhost', 1))"
    for result in (box.run(["python", "-c", connect]), box.python(connect)):
        assert ("can't reach localhost:1" in result.refusals[0], result.hint) == (True, "")


def test_moving_a_file_that_the_push_left_out_is_explained(sandlot_create, tmp_path):
    write(tmp_path / "p", {"d/.env": "A=1\n", "d/a.py": ""})
    commit = "git init -q && git add -A && git -c user.name=a -c user.email=a@b.test commit -qm first"
    subprocess.run(commit, shell=True, cwd=tmp_path / "p", check=True)
    box = sandlot_create("bubblewrap", push={"local": tmp_path / "p", "git": True})
    assert "add --sparse" in box.run("git mv d e").hint
    box.run("git mv --sparse d e && test -f e/a.py").check()


def test_the_advice_on_the_hosts_files_works(box):
    box.run("sed -i '' /usr/bin/tac; chmod u+s /usr/bin/tac; echo >> /usr/bin/tac; tac --version").check()


def test_a_wrong_owner_is_explained_only_with_one_id(box):
    message = 'FATAL:  data directory "/data" has wrong ownership'
    assert "one user id" in hint_for(message, dataclasses.replace(box.info, users="approximate"))
    assert hint_for(message, dataclasses.replace(box.info, users="enforced")) == ""


def test_a_cell_an_error_and_an_attached_handle_have_it(box):
    assert "read-only" in box.python("open('/opt/sandlot/x', 'w')").hint
    assert "no systemd" in box.python("import os; os.system('systemctl status')").hint
    with pytest.raises(CommandFailed, match="no systemd"):
        box.run("systemctl status").check()
    with Sandbox.attach(box.id) as other:
        assert "no systemd" in other.run("systemctl status").hint


@pytest.mark.parametrize(
    "message",
    [
        "E: Could not open lock file /var/lib/apt/lists/lock - open (13: Permission denied)",
        "ERROR: Unable to lock database: Permission denied",
        "npm error Error: EACCES: permission denied, mkdir '/usr/local/lib/node_modules/a'",
        "mkdir: cannot create directory '/opt/a': Read-only file system",
        "bash: line 1: sudo: command not found",
    ],
)
def test_a_pod_says_where_it_can_write(box, message):
    pod = dataclasses.replace(box.info, provider="kubernetes", isolation="container", users="none")
    assert "can write only in /workspace" in hint_for(message, pod)
    assert "pod" not in hint_for(message, box.info)
    assert hint_for("/usr/bin/bash: line 1: ./run.sh: Permission denied", pod) == ""
