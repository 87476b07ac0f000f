"""A script is not in the process list, and otherwise runs as under `bash -c`."""

import pytest

from sandlot import Sandbox
from sandlot.tools.shell import Shell

LISTING = "cat /proc/[0-9]*/cmdline | tr '\\0' ' '; : a-word-of-the-script"


@pytest.fixture(scope="module")
def shared_box():
    with Sandbox.create() as box:
        box.run("echo 'FROM_STARTUP=$1yes' > startup").check()
        yield box


@pytest.mark.parametrize(
    "script",
    [
        'echo "$0" $# "$_" $? $- $LINENO $SHLVL "${BASH_SOURCE[@]}" "${FUNCNAME[@]}"',
        'printf "[%s]" "$BASH_EXECUTION_STRING"',
        "echo one\nmissing\ncd missing",
        "echo one\nif then\necho two",
        "echo 'open",
        "echo ends with \\",
        "cat <<END\n$((6 * 7))\nEND",
        "cat <<END\nnever ends",
        "cat; exit 3",
        "env; :",
        "cd /; env",
        "compgen -v | grep -v PIPESTATUS; compgen -A function; trap; set +o; shopt",
        "ls /proc/$$/fd; :",
        "cd /; sh -c 'kill -SEGV $$'",
        "cd / && sh -c 'echo $PPID'",
        "kill -TERM $$; echo late",
        "return; echo $FROM_STARTUP $BASH_ENV",
        "",
        "# é \udcff",
    ],
)
@pytest.mark.parametrize(
    "more",
    [{}, {"env": {"BASH_ENV": "startup"}}, {"env": {"BASH_ENV": "$PWD/startup"}}, {"user": "nobody"}],
    ids=["plain", "startup", "expanded", "user"],
)
def test_it_is_as_under_bash(shared_box, script, more):
    def outcome(command):
        result = shared_box.run(command, stdin="input\n", **more)
        return result.exit_code, result.reason, sorted(result.stdout.splitlines()), result.stderr

    if "env" in more:
        # What the command's own startup file last did is not kept.
        script = script.replace('"$_"', "")
    assert outcome(script) == outcome(["bash", "-c", "--", script])


@pytest.mark.parametrize(
    "more", [{}, {"user": "nobody"}, {"env": {"POSIXLY_CORRECT": "1"}}, {"env": {"SSH_CLIENT": "a"}}]
)
def test_a_script_is_not_listed(shared_box, more):
    listed = shared_box.run(f"({LISTING}); env; ls /proc/self/fd", **more).check().stdout
    assert "bash" in listed and "a-word" not in listed
    assert listed.endswith("\n0\n1\n2\n3\n")


def test_nor_on_a_terminal_or_when_long(shared_box):
    assert "a-word" not in shared_box.spawn(LISTING, pty=True).wait().check().stdout
    assert "a-word" not in shared_box.run(f"{LISTING} {'x' * 200_000}").check().stdout


def test_waiting_for_and_killing_by_name(box):
    assert box.run("while pgrep -f export.py; do sleep 1; done", timeout=30).ok
    box.files.write("server.py", "import time; print(flush=True); time.sleep(60)")
    server = box.spawn("python server.py")
    next(iter(server))
    assert box.run("pkill -f server.py; echo done").stdout == "done\n"
    assert not server.wait().ok


async def test_the_persistent_shell_is_not_listed(shared_box):
    result = await Shell(shared_box).call({"command": LISTING})
    assert "bash" in result.text and "a-word" not in result.text


def test_the_audit_has_the_script(sandlot_create):
    box = sandlot_create(audit="processes")
    assert "a-word" not in box.run(LISTING).check().stdout
    started = [event.detail["argv"] for event in box.audit().of("process")]
    assert ["bash", "-c", "--", LISTING] in started


def test_many_commands_at_once_keep_their_own_streams(box):
    processes = [box.spawn(f"read x; echo {number} $x; echo {number} >&2") for number in range(30)]
    for number, process in enumerate(processes):
        process.write("in\n")
        result = process.wait()
        assert (result.stdout, result.stderr) == (f"{number} in\n", f"{number}\n")


@pytest.mark.parametrize(
    ("script", "listed"),
    [
        ("grep -e 'a; [b]' -e \"a-word | $HOME\" /proc/$$/cmdline -c", "1\n"),
        ("eval 'cat /proc/$$/cmdline; : a-word'", "bash\0"),
        ('echo "$(grep -c a-wor[d] /proc/$$/cmdline)" a-word', "0 a-word\n"),
        ("A=a-word command cat /proc/$$/cmdline 2>&1", "bash\0"),
    ],
)
def test_only_a_program_that_replaces_the_shell_shows_its_words(shared_box, script, listed):
    assert shared_box.run(script).stdout == listed


def test_the_guests_code_is_not_listed_either(shared_box):
    assert shared_box.run("pgrep -f import").stdout == ""
