"""Things that coding agents type, and what each prints in a stock Debian container on Docker.

tests/engines/test_same_as_docker.py checks these outcomes on the real engine, and tests/api/test_everyday.py
checks that the default box gives them too.
"""

from dataclasses import dataclass

from sandlot import Sandbox


@dataclass(frozen=True)
class Case:
    script: str
    prints: str
    before: str = ""
    """Run first. A box is then forked, and the script runs in the fork."""
    one_id: str | None = None
    """What a box prints instead where the host can map only one user id."""


def guarded(script):
    """Stop at the first error, and run nowhere but in a box or in the tests' own container."""
    return f'[ "$(hostname)" = sandlot ] || exit 99; set -e\n{script}'


def outcome(exit_code, stdout):
    words = " ".join(stdout.split())
    return f"{words} (exit code {exit_code})".lstrip() if exit_code else words


def run_in_a_box(case, **arguments):
    """Return the outcome, the box's `info`, and the `Result`."""
    with Sandbox.create("bubblewrap", **arguments) as box:
        if not case.before:
            result = box.run(guarded(case.script), timeout=90)
        else:
            box.run(guarded(case.before), timeout=90).check()
            with box.fork(1) as (fork,):
                result = fork.run(guarded(case.script), timeout=90)
        return outcome(result.exit_code, result.stdout), box.info, result


_GIT = "git init -q .; git config user.name a; git config user.email a@example.com; "
_REPOSITORY = _GIT + "mkdir -p src/deep; echo x > src/deep/f; git add .; git commit -qm one; "
_WAIT = "until curl -so /dev/null http://127.0.0.1:{0}/; do sleep 0.05; done; "
_SERVER = "echo hi > page; python -m http.server {0} {1} >/dev/null 2>&1 & " + _WAIT
_C = """printf '#include <stdio.h>\\nint main(void) { puts("built"); }' > a.c; """
_DEB = """
mkdir -p p/DEBIAN p/usr/bin p/usr/share/doc/greet p/usr/share/man/man1 p/etc/greet
printf 'Package: greet\\nVersion: 1\\nArchitecture: all\\nMaintainer: none\\nDescription: x\\n' \\
  > p/DEBIAN/control
printf '#!/bin/sh\\necho hello\\n' > p/usr/bin/greet; chmod +x p/usr/bin/greet
echo x | tee p/usr/share/doc/greet/README p/usr/share/man/man1/greet.1 > p/etc/greet/conf
printf '#!/bin/sh -e\\nuseradd -r greeter; install -d -o greeter /var/lib/greet\\n' > p/DEBIAN/postinst
chmod +x p/DEBIAN/postinst; dpkg-deb -b p greet.deb >/dev/null
"""
_WHEEL = """
mkdir -p w/tool-1.dist-info; cd w; echo 'def main(): print("tool")' > tool.py
printf 'Metadata-Version: 2.1\\nName: tool\\nVersion: 1\\n' > tool-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n' > tool-1.dist-info/WHEEL
printf '[console_scripts]\\ntool = tool:main\\n' > tool-1.dist-info/entry_points.txt
touch tool-1.dist-info/RECORD
python -m zipfile -c ../tool-1-py3-none-any.whl *; cd ..
"""
_BOB = "useradd -m bob; "

SAME = {
    # Root
    "whoami": Case("whoami; id -u; id -gn", "root 0 root"),
    "sudo": Case("sudo true; sudo -n id -u; A=1 sudo -E printenv A; sudo B=2 printenv B", "0 1 2"),
    "sudo_tee": Case("echo x | sudo tee -a /etc/motd >/dev/null; tail -n 1 /etc/motd", "x"),
    "sudo_shell": Case("sudo bash -c 'echo $UID'; sudo -i whoami", "0 root"),
    "apt_get_install": Case(_DEB + "apt-get install -y ./greet.deb >/dev/null; greet", "hello"),
    "apt_get_remove": Case(
        _DEB + "sudo dpkg -i greet.deb >/dev/null; apt-get purge -y greet >/dev/null; ! command -v greet", ""
    ),
    "dpkg_queries": Case(
        "dpkg -s bash | grep ^Status; dpkg -S bin/sed | grep -c ^sed:", "Status: install ok installed 1"
    ),
    "update_alternatives": Case(
        "update-alternatives --quiet --install /usr/bin/say say /bin/echo 1; say x", "x"
    ),
    "pip_install": Case(_WHEEL + "pip install -q --no-index tool-1*.whl; tool", "tool"),
    "a_venv": Case(
        _WHEEL + "python -m venv v; . v/bin/activate; pip install -q --no-index tool-1*.whl; tool", "tool"
    ),
    "make_install": Case(
        _C + "printf 'install: a\\n\\tinstall -D a /usr/local/bin/a\\n' > Makefile; make -s install; a",
        "built",
    ),
    "a_shared_library": Case(
        "echo 'int f(void) { return 7; }' > f.c; echo 'int f(void); int main(void) { return f(); }' > m.c; "
        "cc -shared -fPIC -o /usr/local/lib/libf.so f.c; ldconfig; cc m.c -lf; ./a.out || echo $?",
        "7",
    ),
    "writing_deep_in_usr": Case(
        "echo x > /usr/share/perl5/Debconf/new; cat /usr/share/perl5/Debconf/new", "x"
    ),
    "replacing_a_system_file": Case("ln -sf /bin/echo /usr/bin/tac; tac x; sed -i 1d /usr/bin/zcat", "x"),
    "writing_in_etc_opt_and_var": Case(
        "for d in etc opt var/log var/lib srv; do echo $d > /$d/f; done; cat /opt/f", "opt"
    ),
    "editing_etc_hosts": Case("echo '127.0.0.1 db' >> /etc/hosts; getent hosts db | head -c 9", "127.0.0.1"),
    "a_read_only_tree": Case("mkdir -p a/b; touch a/b/f; chmod -R a-w a; rm -rf a; ls", ""),
    "an_unreadable_file": Case("echo x > f; chmod 0 f; echo y >> f; cat f", "x y"),
    "a_low_port": Case(_SERVER.format(80, "") + "curl -s localhost/page", "hi"),
    "chroot": Case("chroot / echo x", "x"),
    # Users
    "useradd_and_su": Case(_BOB + "su bob -c whoami", "bob"),
    "su_with_a_login": Case(_BOB + "su - bob -c 'echo $HOME; pwd; touch f'", "/home/bob /home/bob"),
    "runuser": Case(_BOB + "runuser -u bob -- id -un", "bob"),
    "sudo_as_another": Case(_BOB + "sudo -u bob whoami; sudo -u nobody id -u", "bob 65534"),
    "adduser": Case(
        "adduser -q --disabled-password --gecos '' amy; getent passwd amy | cut -d: -f6", "/home/amy"
    ),
    "groups": Case(_BOB + "groupadd team; usermod -aG team bob; id -nG bob", "bob team"),
    "a_password": Case(_BOB + "echo bob:secret | chpasswd; passwd -S bob | cut -d' ' -f2", "P"),
    "chown": Case(_BOB + "touch f; chown bob: f; stat -c %U:%G f", "bob:bob", one_id="root:root"),
    "permissions_bind_a_user": Case(
        _BOB + "echo x > /tmp/f; chmod 600 /tmp/f; su bob -c 'cat /tmp/f' || echo denied",
        "denied",
        one_id="x",
    ),
    "tar_keeps_owners": Case(
        "touch f; tar cf t --owner=1234 f; rm f; tar xf t; stat -c %u f", "1234", one_id="0"
    ),
    "owners_after_a_fork": Case("stat -c %U f", "bob", before=_BOB + "touch f; chown bob f", one_id="root"),
    "killing_another_users_process": Case(
        _BOB + "su bob -c 'exec sleep 60' & until pgrep -x sleep >/dev/null; do sleep 0.05; done; "
        "pkill -x sleep; wait $! || echo ended",
        "ended",
    ),
    # Files
    "git_commit_and_log": Case(_REPOSITORY + "git log --format=%s; git status -s", "one"),
    "git_clone_and_worktree": Case(
        _REPOSITORY + "git clone -q . /tmp/c; git worktree add -q /tmp/w; cat /tmp/[cw]/src/deep/f", "x x"
    ),
    "git_stash": Case(
        "echo y > src/deep/f; git stash -q; cat src/deep/f; git stash pop -q; git gc -q",
        "x",
        before=_REPOSITORY,
    ),
    "git_mv_after_a_fork": Case(
        "git mv src lib; git status -s", "R src/deep/f -> lib/deep/f", before=_REPOSITORY
    ),
    "os_rename_after_a_fork": Case(
        'python -c \'import os; os.rename("a", "c")\'; find * -type f',
        "c/b/f",
        before="mkdir -p a/b; touch a/b/f",
    ),
    "node_rename_after_a_fork": Case(
        'node -e \'fs.renameSync("/opt/a", "/opt/c")\'; ls /opt/c', "f", before="mkdir /opt/a; touch /opt/a/f"
    ),
    "a_folder_made_again": Case("rm -r a; mkdir a; ls a", "", before="mkdir a; touch a/f"),
    "moving_between_folders": Case(
        'mkdir /tmp/a; touch /tmp/a/f; python -c \'import os; os.rename("/tmp/a", "b")\'; ls b', "f"
    ),
    "links": Case("echo x > f; ln f /tmp/hard; ln -s /tmp/hard soft; echo y >> f; cat soft", "x y"),
    "cp_a_of_a_system_folder": Case("cp -a /usr/share/base-files b; ls b | grep -c motd", "1"),
    "archives": Case("mkdir a; echo x > a/f; tar czf t.tgz a; rm -r a; tar xf t.tgz; cat a/f", "x"),
    "a_large_sparse_file": Case("truncate -s 2G f; stat -c %s f; fallocate -l 1M g", "2147483648"),
    "locks": Case("flock l sh -c 'flock -n l true || echo held'", "held"),
    "sqlite_in_wal_mode": Case(
        'python -c \'from sqlite3 import *; print(*next(connect("d").execute("pragma journal_mode=wal")))\'',
        "wal",
    ),
    "watching_files": Case(
        'node -e \'fs.watch(".", (e, f) => { console.log(f); process.exit() }); fs.writeFileSync("f", "")\'',
        "f",
    ),
    "extended_attributes": Case(
        'touch f; python -c \'import os; os.setxattr("f", "user.a", b"1"); print(*os.listxattr("f"))\'',
        "user.a",
    ),
    "running_from_tmp": Case("cp /bin/echo /tmp/e; /tmp/e x", "x"),
    "standard_streams_by_name": Case(
        "echo a > /dev/stdout; echo b | cat /dev/stdin; cat <(echo c); echo d > /dev/stderr", "a b c"
    ),
    "names_in_any_script": Case("touch 'é 文.txt'; python -c 'import os; print(*os.listdir())'", "é 文.txt"),
    "df_and_du": Case("df -P . | wc -l; mkdir a; du -s a | wc -l", "2 1"),
    "umask": Case("umask; touch f; stat -c %a f /tmp", "0022 644 1777"),
    # Processes
    "a_background_job": Case("sleep 60 & kill $!; wait $! || echo $?", "143"),
    "nohup_and_setsid": Case(
        "nohup setsid sh -c 'echo x > f' >/dev/null 2>&1 & until [ -s f ]; do sleep 0.05; done; cat f", "x"
    ),
    "timeout": Case("timeout 0.1 sleep 60 || echo $?", "124"),
    "ps_and_top": Case(
        "sleep 60 & until ps -eo comm | grep -x sleep; do :; done; top -bn1 | grep -c ' sleep$'", "sleep 1"
    ),
    "a_pipe_that_closes_early": Case("set -o pipefail; yes | head -n 1 || echo $?", "y 141"),
    "multiprocessing": Case(
        "python -c 'import multiprocessing as m; print(*m.Pool(2).map(abs, [-1, -2]))'", "1 2"
    ),
    "shared_memory": Case("echo x > /dev/shm/f; cat /dev/shm/f; ipcmk -M 4096 >/dev/null", "x"),
    "a_terminal_of_its_own": Case("script -qec tty /dev/null | cut -c 1-9", "/dev/pts/"),
    "raising_the_file_limit": Case("ulimit -n 4096; ulimit -n; ulimit -s unlimited", "4096"),
    "nice": Case("nice -n 5 nice", "5"),
    "a_segfault": Case(
        "echo 'int main(void) { return *(volatile int *) 0; }' > a.c; cc a.c; ./a.out || echo $?", "139"
    ),
    "a_static_program": Case(_C + "cc -static a.c; ./a.out", "built"),
    "a_sanitizer": Case(_C + "cc -fsanitize=undefined a.c; ./a.out", "built"),
    "tracing_a_child": Case("python -c 'import ctypes; print(ctypes.CDLL(None).ptrace(0, 0, 0, 0))'", "0"),
    "a_missing_program": Case("no-such-program", "(exit code 127)"),
    "a_login_shell": Case("bash -lc 'python -c \"print(1)\"; pip --version >/dev/null'", "1"),
    "a_cleared_environment": Case("env -i /bin/sh -c 'python3 -c \"print(1)\"'", "1"),
    "a_shebang_with_env": Case("printf '#!/usr/bin/env python\\nprint(1)' > s; chmod +x s; ./s", "1"),
    # The machine
    "the_distribution": Case(". /etc/os-release; echo $ID; uname -s", "debian Linux"),
    "lscpu": Case("lscpu | grep -c '^CPU(s):'; [ $(nproc) -ge 1 ]", "1"),
    "free_and_uptime": Case("free -m | grep -c ^Mem:; uptime | grep -c 'load average'", "1 1"),
    "the_time_zone": Case("date -d @0 +%H%Z", "00UTC"),
    "a_utf8_locale": Case("printf é | LC_ALL=C.UTF-8 wc -m", "1"),
    "services_and_accounts": Case("getent services ssh | grep -o 22/tcp; id -u www-data", "22/tcp 33"),
    "certificates": Case(
        "python -c 'import ssl; print(ssl.create_default_context().cert_store_stats()[\"x509\"] > 50)'",
        "True",
    ),
    # The network
    "a_server_by_each_name": Case(
        _SERVER.format(8000, "")
        + "for h in localhost 127.0.0.1 0.0.0.0 $(hostname); do curl -sf $h:8000/page; done",
        "hi hi hi hi",
    ),
    "a_server_and_each_client": Case(
        _SERVER.format(8000, "") + "u=http://127.0.0.1:8000/page; wget -qO- $u; "
        "python -c \"import urllib.request as r; print(r.urlopen('$u').read().decode())\"; "
        "node -e \"fetch('$u').then(r => r.text()).then(console.log)\"",
        "hi hi hi",
    ),
    "bash_tcp": Case(
        _SERVER.format(8000, "")
        + "exec 3<>/dev/tcp/localhost/8000; printf 'GET /page\\r\\n\\r\\n' >&3; tail -n 1 <&3",
        "hi",
    ),
    "a_closed_port": Case("curl -s localhost:9 || echo $?", "7"),
    "udp_on_loopback": Case(
        'python -c \'from socket import *; s = socket(type=SOCK_DGRAM); s.bind(("", 514)); '
        's.sendto(b"x", ("127.0.0.1", 514)); print(s.recv(1).decode())\'',
        "x",
    ),
    "a_unix_socket": Case(
        "python -c 'from socket import *; s = socket(AF_UNIX); s.bind(\"/run/s\")'; stat -c %F /run/s",
        "socket",
    ),
    "its_own_name": Case("python -c 'from socket import *; print(gethostbyname(gethostname())[:4])'", "127."),
    # What can't work in either
    "mount": Case("mount -t tmpfs none /mnt || echo refused", "refused"),
    "unshare": Case("unshare -Ur true || echo refused", "refused"),
    "sysctl": Case("echo x > /proc/sys/kernel/domainname || echo refused", "refused"),
    "hostname": Case("hostname other || echo refused", "refused"),
    "a_higher_priority": Case("nice -n -5 nice", "0"),
}

# Each is the command as docs/computer.md shows it, what it prints on Docker, and what it prints in a box.
# Both have one CPU and 256 MiB.
DIFFERENT = {
    "pgrep -cf export.py": ("1", "0 (exit code 1)"),
    "grep -c 'MemTotal: *262144' /proc/meminfo": ("0 (exit code 1)", "1"),
    'python -c \'import os; os.rename("/etc/apt", "/etc/old")\'': ("(exit code 1)", ""),
    "echo $HOME": ("/root", "/home/agent"),
    "command -v python": ("/usr/bin/python", "/opt/venv/bin/python"),
    "printenv HTTPS_PROXY": ("(exit code 1)", "http://127.0.0.1:61080"),
    "chmod +x /usr/lib/os-release": ("", "(exit code 1)"),
    "touch f; ln f /usr/f": ("", "(exit code 1)"),
    "cp /bin/id /tmp; chmod u+s /tmp/id; sudo -u nobody /tmp/id -u": ("0", "65534"),
    "mknod null c 1 3": ("", "(exit code 1)"),
    "mkdir /dev/x": ("", "(exit code 1)"),
    "python -c 'import socket; socket.socket(2, socket.SOCK_RAW, 1)'": ("", "(exit code 1)"),
    "ls /sys/block >/dev/null": ("", "(exit code 2)"),
    "cat /proc/1/environ >/dev/null": ("", "(exit code 1)"),
}
