"""`user=`, `workdir=`, `sudo` and `su`. The conformance suite has what every provider must do."""

import os

import pytest

from sandlot import InvalidArgument, Sandbox, Secret, Unsupported, run_sync
from sandlot.guest import wire
from sandlot.tools.shell import Shell
from sandlot_testing.conformance._base import Sleep, eventually
from support import command_line, git_repositories, images
from support.wheels import make_wheel

RULE = "echo '{}' > /etc/sudoers.d/rule"


@pytest.fixture
def box(box):
    box.run("useradd -m -s /bin/bash bob && useradd -m eve").check()
    return box


@pytest.fixture
def many_ids(box):
    if box.info.users != "enforced":
        pytest.skip("this host gives a box one id")
    return box


@pytest.fixture
def one_id(box):
    if box.info.users != "approximate":
        pytest.skip("this host gives a box many ids")
    return box


@pytest.mark.parametrize("user", ["", " bob", "a:b:c", "bob:", ":bob", -1, True, 1.5, "a\nb", "../x"])
def test_a_malformed_user_is_refused(user):
    with pytest.raises(InvalidArgument, match="user"):
        Sandbox.create(user=user)


def test_what_create_cannot_honour_is_refused(sandlot_create):
    with pytest.raises(InvalidArgument, match="absolute"):
        sandlot_create("bubblewrap", workdir="app")
    with pytest.raises(InvalidArgument, match="passwd has no 'app'"):
        sandlot_create("bubblewrap", user="app")
    with pytest.raises(Unsupported, match="workdir"):
        sandlot_create("subprocess", workdir="/app")


def test_a_program_that_cannot_start_is_told_from_one_that_exits(box):
    results = [box.run(each) for each in (["/etc/passwd"], ["nosuch"], ["sh", "-c", "exit 126"], "exit 127")]
    expected = [(126, "EACCES"), (127, "ENOENT"), (126, None), (127, None)]
    assert [(result.exit_code, result.start_error) for result in results] == expected
    assert "could not be started: Permission denied" in results[0].explanation
    assert box.run(["/etc/passwd"], user="bob").start_error == "EACCES"


@pytest.mark.parametrize("saved", ["\ufeff{}\n", "{}\r\n", "# note\n\nbroken\n{}"])
def test_passwd_is_read_however_it_was_saved(box, saved):
    box.files.write("/etc/passwd", saved.format("ann:x:77:78::/home/ann:/bin/sh"))
    assert box.run("echo $(id -u) $(id -g) $HOME", user="ann").stdout == "77 78 /home/ann\n"


def test_a_passwd_that_never_ends_does_not_stop_the_box(box):
    box.run("rm /etc/passwd; mkfifo /etc/passwd").check()
    with pytest.raises(InvalidArgument, match="no 'bob'"):
        box.run("true", user="bob")


def test_the_user_that_setup_makes_lasts_through_forks_rollbacks_and_restarts(kept_state, sandlot_create):
    settings = {"setup": "useradd app; id -u > by-setup", "user": "app", "workdir": "/app"}
    check = "whoami; pwd; cat by-setup; touch by-setup ~/file $VIRTUAL_ENV/lib/file"
    box = sandlot_create("bubblewrap", keep=True, **settings)
    box.rollback(box.snapshot())
    cached = sandlot_create("bubblewrap", **settings)
    with box.fork(1) as (fork,):
        for each in (box, cached, fork):
            assert each.run(check).output == "app\n/app\n0\n"
    box.stop()
    with Sandbox.attach(box.id) as again:
        assert again.run(check).output == "app\n/app\n0\n"
        assert again.python("import getpass, os; getpass.getuser(), os.getuid() > 0").value == "('app', True)"


def test_a_cached_setup_is_not_another_users(many_ids, sandlot_create):
    for uid in (1000, 1001, 0):
        box = sandlot_create("bubblewrap", setup="touch made", user=uid or None)
        assert box.run("stat -c %u made $VIRTUAL_ENV").stdout == f"{uid}\n" * 2


def test_the_boxs_user_can_work_on_a_project(sandlot_create, serve, tmp_path, monkeypatch):
    git_repositories.isolate(monkeypatch, tmp_path / "home")
    git_repositories.make(project := tmp_path / "project")
    api = serve(name="api.test")
    secret = Secret("KEY", "real-s3cr3t-0123456789", [f"api.test:{api.port}"])
    box = sandlot_create("bubblewrap", user="nobody", secrets=[secret])
    box.push(project, git=True)
    wheel = box.share(make_wheel(tmp_path))
    assert box.run(f"pip install -q --no-index {wheel} && greet").check().stdout.strip() == "hello"
    box.run(f'curl -fsS -H "Authorization: Bearer $KEY" https://api.test:{api.port}').check()
    assert api.header("Authorization") == "Bearer real-s3cr3t-0123456789"
    box.run("git config --global a.b c && echo new > new && git add new && git commit -qm New").check()
    shell = Shell(box)
    run_sync(shell.call({"command": "cd ~; A=kept"}))
    assert "/home/nobody kept nobody" in str(run_sync(shell.call({"command": "echo $PWD $A $(whoami)"})))
    box.diff().apply()
    assert (project / "new").read_text() == "new\n"


def test_the_command_line_and_the_settings_take_a_user_and_a_folder(kept_state, sandlot_create, tmp_path):
    (settings := tmp_path / "sandlot.toml").write_text('user = 1234\nworkdir = "/from/file"\n')
    script = "echo $(id -u) $PWD"
    assert command_line.output("run", "--config", settings, script).strip() == "1234 /from/file"
    assert command_line.output("run", "--config", settings, "-u", 5, "-w", "/a", script).strip() == "5 /a"
    box = sandlot_create("bubblewrap", user=1234)
    assert command_line.output("exec", box.id, "-u", "root", "-w", "/tmp", script).strip() == "0 /tmp"


def test_an_image_with_only_busybox_has_users_and_sudo(sandlot_create, tmp_path):
    passwd = images.entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\nann:x:7:8::/tmp:/bin/sh\n")
    images.layout(tmp_path / "image", [*images.busybox(), images.folder("etc"), passwd])
    box = sandlot_create("bubblewrap", image=str(tmp_path / "image"))
    assert box.run("id -un", user="ann").output == "ann\n"
    assert box.run("sudo id -u; sudo -u ann id -u").output == "0\n7\n"


def test_a_symlink_does_not_win_the_user_another_folder(many_ids, sandlot_create):
    box = sandlot_create("bubblewrap", user=1000, workdir="/tmp/work")
    box.run("cd /tmp; rmdir work; ln -s /etc/sudoers.d work").check()
    box.rollback(box.snapshot())
    assert box.run("stat -c %u /etc/sudoers.d").stdout == "0\n"


def test_a_system_folder_stays_roots_when_it_is_the_working_folder(many_ids, sandlot_create):
    box = sandlot_create("bubblewrap", user=1000, workdir="/")
    assert box.run("stat -c %u / /etc /etc/passwd").stdout == "0\n" * 3


def test_the_boxs_user_cannot_plant_a_program_for_root(many_ids, sandlot_create):
    box = sandlot_create("bubblewrap", user=1000)
    box.run(
        "printf '#!/bin/sh\necho planted' > $VIRTUAL_ENV/bin/whoami; chmod +x $VIRTUAL_ENV/bin/*i"
    ).check()
    assert box.run("whoami").stdout == "planted\n"
    assert box.run("whoami", user="root").stdout == "root\n"


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("sudo true && sudo -v && sudo -k && sudo -n whoami", "root"),
        ("A=kept sudo -E printenv A", "kept"),
        ("sudo A='b c' -H B=d sh -c 'echo $A$B'", "b cd"),
        ("echo password | sudo -S -p '' cat", "password"),
        ("echo text | sudo tee /etc/new > /dev/null; cat /etc/new", "text"),
        ("echo 'echo $USER' | sudo -s", "root"),
        ("echo 'whoami; pwd' | sudo -u bob -i", "bob\n/home/bob"),
        ("sudo -iu bob echo '$HOME' 'a  \"b`;'", '/home/bob a  "b`;'),
        (
            "sudo --user=bob -g eve -D /tmp -- sh -c 'id -un; id -gn; pwd; echo $SUDO_USER'",
            "bob\neve\n/tmp\nroot",
        ),
        ("sudo -u '#4444' id -u", "4444"),
        ("sudo -u bob sh -c 'exit 7'; echo $?", "7"),
        ("sudo -u bob sh -c 'yes | head -1'", "y"),
        ("sudo nosuch; echo $?", "sudo: nosuch: command not found\n1"),
        ("sudo -u nosuch true; echo $?", "sudo: unknown user nosuch\n1"),
        ("bash -lc 'sudo whoami'; PATH=/usr/bin:/bin sudo -u bob whoami", "root\nbob"),
        ("su bob -c whoami; su -c whoami -s /bin/sh nobody", "bob\nnobody"),
        ("su - bob -c 'pwd; echo $0' word", "/home/bob\nword"),
        ("echo whoami | su -l bob", "bob"),
        ("runuser -u bob -- id -un; /usr/sbin/runuser -l bob -c whoami", "bob\nbob"),
        ("su bob -c 'touch /tmp/f; stat -c %U /tmp/f'", "bob"),
    ],
)
def test_sudo_and_su_do_what_models_type(box, command, output):
    result = box.run(f"exec 2>&1; {command}")
    assert (result.output.strip(), result.exit_code) == (output, 0)


@pytest.mark.parametrize(
    ("rules", "allowed"),
    [
        ("bob ALL=(ALL) NOPASSWD: ALL", True),
        ("eve, bob ALL = (root) NOPASSWD:ALL # note\r", True),
        ("%sudo ALL=(ALL:ALL) ALL\nDefaults env_reset\n%bob ALL=(ALL:ALL) NOPASSWD:ALL", True),
        ("ALL ALL=NOPASSWD: ALL\nbob ALL=NOPASSWD: /bin/ls", True),
        ("", False),
        ("# bob ALL=(ALL) NOPASSWD: ALL", False),
        ("eve ALL=(ALL) NOPASSWD: ALL", False),
        ("bob ALL=(ALL) ALL", False),
        ("bob ALL=(eve) NOPASSWD: ALL", False),
        ("bob ALL=() NOPASSWD: ALL", False),
        ("bob elsewhere=(ALL) NOPASSWD: ALL", False),
        ("bob ALL=(ALL, !root) NOPASSWD: ALL", False),
        ("ALL, !bob ALL=(ALL) NOPASSWD: ALL", False),
        ("bob ALL=(ALL) NOPASSWD: /bin/ls", False),
        ("bob ALL=(ALL) NOPASSWD: ALL, !/usr/bin/whoami", False),
        ("bob ALL=(ALL) NOPASSWD: ALL\nbob ALL=(ALL) ALL", False),
        ("bob ALL=(ALL) NOPASSWD: ALL\nUser_Alias SOME = bob\nSOME ALL=(ALL) ALL", False),
    ],
)
def test_a_user_becomes_root_only_if_the_sudoers_allow_it(many_ids, rules, allowed):
    many_ids.files.write("/etc/sudoers.d/rule", rules)
    result = many_ids.run("sudo whoami", user="bob")
    assert (result.stdout, result.exit_code) == (("root\n", 0) if allowed else ("", 1))
    assert allowed or "NOPASSWD: ALL' > /etc/sudoers.d/bob" in result.stderr


@pytest.mark.parametrize("change", ["chown bob rule", "chmod o+w rule", "chmod o+w .", "mv rule rule.old"])
def test_a_rule_that_sudo_would_ignore_is_ignored(many_ids, change):
    many_ids.run(f"{RULE.format('bob ALL=(ALL) NOPASSWD: ALL')}; cd /etc/sudoers.d; {change}").check()
    assert not many_ids.run("sudo true", user="bob").ok


def test_a_users_sudo_has_its_streams_folder_signals_and_timeout(box):
    box.run(RULE.format("bob ALL=(ALL) NOPASSWD: ALL")).check()
    result = box.run("cd /tmp; echo in | A=a sudo sh -c 'cat; pwd; whoami; echo $A >&2; exit 3'", user="bob")
    assert (result.stdout, result.stderr, result.exit_code) == ("in\n/tmp\nroot\n", "a\n", 3)
    assert box.run("sudo -u eve sudo -u eve whoami", user="bob").stdout == "eve\n"
    sleep = Sleep()
    process = box.spawn(f"exec sudo {sleep}", user="bob")
    assert eventually(lambda: box.run("pgrep -x sleep").ok)
    process.send_signal("SIGTERM")
    assert process.wait().exit_code == 143
    process = box.spawn(f"sudo setsid -f {sleep}; {sleep}", user="bob")
    assert eventually(lambda: box.run("pgrep -cx sleep").stdout == "2\n")
    process.kill()
    assert sleep.count(box) == 0


def test_a_bad_request_for_sudo_does_the_guest_no_harm(many_ids):
    program = f"""
import socket
for junk in (b"", b"x", b"\\xff" * 100):
    with socket.socket(socket.AF_UNIX) as guest:
        guest.connect({wire.SUDO_SOCKET!r})
        guest.sendall(junk)
"""
    many_ids.run(["python", "-c", program], user="bob").check()
    assert many_ids.run("sudo whoami").stdout == "root\n"


@pytest.mark.parametrize("prefix", ["", "sudo"])
def test_another_user_has_no_new_power(box, prefix):
    box.run(RULE.format("bob ALL=(ALL) NOPASSWD: ALL")).check()
    status = "grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status"
    roots = box.run(status).stdout.split()
    assert box.run(f"{prefix} {status}", user="bob").stdout.split() == (
        roots if prefix else [roots[0], "0" * 16, *roots[2:]]
    )
    for attempt in ("unshare -Ur true", "unshare -n true", "cat /proc/1/environ", "ls /proc/1/fd/0"):
        assert not box.run(f"{prefix} {attempt}", user="bob").ok, attempt
    assert box.run(f"{prefix} ls /proc/self/fd", user="bob").stdout.split() == ["0", "1", "2", "3"]


def test_a_file_call_as_a_user_leaves_the_guest_as_it_was(box):
    status = "grep -E '^(Uid|Gid|Groups|Cap...):' /proc/1/status"
    before = box.run(status).check().stdout
    box.files.write("/tmp/file", "a", user="bob")
    with pytest.raises(FileNotFoundError):
        box.files.read("nosuch", user="bob")
    assert box.run(status).stdout == before
    assert not box.run("cat /proc/1/environ").ok


ASK_FOR_NAMESPACES = f"""
import os, socket, struct
def send(request):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as host:
        host.connect({wire.NAMESPACE_SOCKET!r})
        host.send(request)
        return len(socket.recv_fds(host, 1, 1)[1])
def ask(number, parent=os.stat("/proc/self/ns/user").st_ino):
    return send(struct.pack({wire.NAMESPACE_REQUEST!r}, parent, number, number))
"""


def test_with_one_id_a_box_gets_a_bounded_number_of_its_own_namespaces(one_id, monkeypatch):
    monkeypatch.setattr("sandlot.providers.bubblewrap.nested_users._MAX_NAMESPACES", 2)
    hosts = os.stat("/proc/self/ns/user").st_ino
    program = f"print(send(b'junk'), ask(5, {hosts}), *map(ask, (2**32 - 1, 5, 6, 7, 5)))"
    assert one_id.run(["python", "-c", ASK_FOR_NAMESPACES + program]).output == "0 0 0 1 1 0 1\n"
    assert "Too many users" in one_id.run("true", user=8).stderr


def test_a_failed_request_for_a_namespace_does_not_fail_the_next(one_id):
    program = "print({(ask(2**32 - 1), ask(number)) for number in range(1, 41)})"
    assert one_id.run(["python", "-c", ASK_FOR_NAMESPACES + program]).output == "{(0, 1)}\n"
