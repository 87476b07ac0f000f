"""A script that is only a program and plain words is started without bash, and nobody can tell."""

import subprocess

import pytest

from sandlot import Sandbox
from sandlot.guest import spawning


@pytest.mark.parametrize(
    "script",
    [
        "env",
        "true",
        "false",
        "true --help",
        "  ls   -a . ",
        "missing",
        "./no-first-line a",
        "./not-a-program",
        "./folder",
        "A=b env",
        "echo -e a",
        "cat /proc/self/cmdline",
        "grep -e SigIgn -e SigBlk -e Umask /proc/self/status",
        "readlink /proc/self/fd/0",
    ],
)
@pytest.mark.parametrize("more", [{}, {"cwd": "link"}, {"env": {"BASH_ENV": "no-first-line"}}])
def test_it_is_as_under_bash(shared_box, script, more):
    def outcome(command):
        result = shared_box.run(command, **more)
        return result.exit_code, sorted(result.stdout.splitlines()), result.stderr

    assert outcome(script) == outcome(["bash", "-c", "--", script])


@pytest.fixture(scope="module")
def shared_box():
    with Sandbox.create() as box:
        box.run(
            "echo 'echo ran $1' > no-first-line; chmod +x no-*; touch not-a-program; mkdir folder"
        ).check()
        box.run("ln -s folder link").check()
        yield box


def test_every_builtin_and_keyword_goes_to_bash():
    names = subprocess.check_output(["bash", "-c", "compgen -b; compgen -k"], text=True).split()
    assert [name for name in names if spawning.simple_words(f"{name} a", {"PATH": "/bin"})] == []
    assert spawning.simple_words("ls -l src", {"PATH": "/bin"}) == ["ls", "-l", "src"]
