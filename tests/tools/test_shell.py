"""The shell whose state lasts."""

import asyncio

import pytest

from sandlot import InvalidArgument, SandboxGone, run_sync
from sandlot.tools.shell import Shell
from sandlot.tools.shell_state import _variables
from sandlot_testing.conformance._base import Sleep, eventually


def shell(box, **arguments):
    made = Shell(box, **arguments)
    return lambda command=None, **more: run_sync(made.call({"command": command, **more}))


@pytest.fixture
def bash(box):
    return shell(box)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ('mkdir "a \'b"; cd a*', "pwd", "/workspace/a 'b"),
        ("cd /tmp; cd /etc", "cd -", "/tmp"),
        ("ln -s /tmp link; cd link", "pwd", "/workspace/link"),
        ("pushd /tmp; pushd /etc", "popd; popd", "/tmp /workspace\n/workspace"),
        ("export A=1; B=2", "echo $A$B; printenv A B || :", "12\n1"),
        ("A=$'x\\ndeclare -- B=\"\\'\\xff'", 'printf %s "$A" | wc -c; echo "[$B]"', "18\n[]"),
        ("A='é \"$x` \\'", 'echo "$A"', 'é "$x` \\'),
        ("a=(1 '2 3'); declare -A m=(['k ]']=v) e", 'e[x]=y; echo "${a[1]}${m[@]}${!e[@]}"', "2 3vx"),
        ("declare -i n=1; declare -n r=n; readonly c=3", "r+=2; echo $n ${c@a}", "3 r"),
        ("unset HOME; export -n LANG", "printenv HOME LANG; echo ${HOME-gone}", "gone"),
        ("f() { echo f$1; }; export -f f", "f 1; bash -c 'f 2'", "f1\nf2"),
        ("f() { cat <<E\n$1\nE\n}", "f here", "here"),
        (
            "shopt -s extglob\nf() { case a in @(a|b)) echo ok;; esac; }\nshopt -u extglob",
            "shopt -s extglob; f",
            "ok",
        ),
        ("f() { echo f; }; alias echo='echo a'", "echo b; f", "a b\nf"),
        ("umask 077; set -o pipefail; shopt -s nullglob", "umask; false | :; echo $? *.x", "0077\n1"),
        ("(exit 7)", "echo $?", "7"),
        ("cd() { :; }; declare() { :; }; printf() { :; }; A=1; IFS=1; PATH=", 'echo "$A"', "1"),
        ("set -au; A=1", "B=2; printenv A B; env | grep -c sandlot_ || :", "1\n2\n0"),
        ("set -o posix; A=1; f() { echo $A; }", "f", "1"),
        ("python -m venv --without-pip v; . v/bin/activate", "which python", "/workspace/v/bin/python"),
    ],
)
def test_what_lasts(bash, first, second, expected):
    bash(first)
    bash("(exit $?)")
    assert bash(second).text == expected


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("exit 3", "[Exit code 3.]"),
        ("f() { exit 0; }; f", "[Exit code 0.]"),
        ("\nif then", "syntax error"),
        ("\necho 'open", "unexpected EOF"),
        ("\ncat <<E\nnever ended", "never ended"),
        ("echo a \\", "a"),
        ("set -e; false; echo not reached", "[Exit code 1.]"),
        ("set -x; echo a", "echo a\na"),
        ("set -u; echo $nope", "unbound variable"),
        ("cat; read x; python", "[Exit code 0.]"),
        ("trap 'echo bye' EXIT", "bye"),
        ("exec >/dev/null 2>&1 3>a 9>b 10>c 99>d", "[Exit code 0.]"),
        ("kill $$", "SIGTERM"),
        ("PS1=x; PROMPT_COMMAND=exit; echo '$ '", "$ "),
    ],
)
def test_it_survives_and_keeps_the_state(bash, command, said):
    assert said in (text := bash(f"cd /tmp; A=1; {command}").text)
    assert "_sandlot" not in text
    assert bash("false; echo $A $PWD").text == "1 /tmp"


@pytest.mark.parametrize("command", ["exec true", "kill -9 $$", "set -n", "printf -v B %5000000s x"])
def test_when_the_state_is_lost_the_one_before_stays(bash, command):
    bash("A=1")
    assert "as they were before this command" in bash(f"A=2; {command}").text
    assert bash("echo $A").text == "1"


def test_old_bash_writes_newlines_as_they_are():
    value = b'declare -x A="1\\"\ndeclare -- B=\'"'
    assert _variables(value + b'\ndeclare -- C\ndeclare -- _="x\ny"\n') == {
        b"A": value,
        b"C": b"declare -- C",
    }


def test_output_is_in_order_and_bounded(bash):
    assert (
        bash("for i in 1 2; do echo o$i; echo e$i >&2; done; printf '\\377'").text == "o1\ne1\no2\ne2\n\ufffd"
    )
    text = bash("A=1; seq 2000000").text
    assert len(text) <= 30_000
    assert text.startswith("1\n2\n")
    assert "\n2000000\n[The output was cut." in text
    assert bash(f"echo $A; : {'x' * 300_000}").text == "1"


def test_a_folder_that_has_gone(bash, box):
    bash("mkdir d; cd d; A=1")
    box.files.remove("d")
    assert bash("echo $A").text == "[/workspace/d is gone, so the shell is in /workspace.]\n1"


@pytest.mark.parametrize(("stubborn", "kept"), [("", "2"), ("trap '' TERM;", "1")])
def test_a_timeout_ends_that_command_alone(box, stubborn, kept):
    bash, server, slow = shell(box, timeout=1.5), Sleep(), Sleep()
    assert "Running in the background" in bash(f"A=1; {server} &").text
    result = bash(f"{stubborn} A=2; echo so far; setsid {slow} & {slow}; A=3")
    assert result.is_error
    assert result.text.startswith("so far\n")
    assert "timed out after 1.5 s" in result.text
    assert (server.count(box), slow.count(box)) == (1, 0)
    assert bash("echo $? $A").text == f"124 {kept}"


async def test_a_cancellation_ends_the_command_and_keeps_the_state(box):
    bash, slow = Shell(box.aio), Sleep()
    call = asyncio.create_task(bash.call({"command": f"cd /tmp; {slow}"}))
    assert await asyncio.to_thread(eventually, lambda: slow.count(box))
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert slow.count(box) == 0
    assert (await bash.call({"command": "pwd"})).text == "/tmp"


async def test_calls_at_once_take_turns(box):
    bash = Shell(box)
    results = await asyncio.gather(*(bash.call({"command": "echo $((++n))"}) for _ in range(8)))
    assert [result.text for result in results] == list("12345678")


def test_restart_forgets_the_state_and_ends_the_jobs(bash, box):
    job = Sleep()
    bash(f"cd /tmp; A=1; touch kept; {job} &")
    assert eventually(lambda: job.count(box))
    assert not bash(restart=True).is_error
    assert job.count(box) == 0
    assert bash("echo $PWD ${A-unset} /tmp/k*").text == "/workspace unset /tmp/kept"


def test_shells_are_apart(box):
    shell(box)("A=1")
    assert shell(box)("echo ${A-unset}").text == "unset"


def test_a_memory_kill_is_explained(sandlot_create, guard):
    bash = shell(sandlot_create("bubblewrap", memory="128MiB", approximate_limits=True))
    bash("A=1")
    result = bash(guard + "python -c 'import time; x = b\"x\" * (400 << 20); time.sleep(20)'")
    assert (result.is_error, "memory limit is 128 MiB" in result.text) == (True, True)
    assert bash("echo $A").text == "1"


def test_a_refusal_is_explained(bash):
    assert "network=['wanted.test']" in bash("curl -s https://wanted.test").text


@pytest.mark.parametrize(("provider", "keep"), [("subprocess", False), ("bubblewrap", True)])
def test_on_other_kinds_of_box(sandlot_create, provider, keep):
    bash = shell(box := sandlot_create(provider, keep=keep), timeout=1.5)
    assert "timed out" in bash("mkdir d; cd d; A=1; sleep 50").text
    assert bash("echo $A $PWD").text == f"1 {box.workdir}/d"


def test_bad_input(bash, box):
    assert "Give a command" in bash().text
    assert "command: Input should be a valid string" in bash(3).text
    assert bash("echo \0").is_error
    for arguments in ({"sandbox": "id"}, {"sandbox": box, "timeout": 0}):
        with pytest.raises(InvalidArgument, match=list(arguments)[-1]):
            Shell(**arguments)
    box.destroy()
    with pytest.raises(SandboxGone):
        bash("true")
