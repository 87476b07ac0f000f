"""Output that comes after an exit, and where a command starts: on the guest and the sh server."""

import pytest

from sandlot import InvalidCwd
from sandlot_testing.conformance._base import Sleep
from support.bare import registered  # noqa: F401


@pytest.fixture(params=["guest", pytest.param("sh", marks=pytest.mark.needs("busybox"))])
def box(request, sandlot_create):
    if request.param == "guest":
        return sandlot_create("bubblewrap")
    return sandlot_create("bare", image="busybox")


@pytest.mark.parametrize("filters", ["sort", "sort | cat", "sleep 0.3; sort"])
def test_a_filters_output_is_whole(box, filters):
    result = box.run(f"exec > >({filters}); seq 600000", max_output=8 << 20)
    assert (result.stdout.count("\n"), result.ok, result.truncated) == (600000, True, False)


@pytest.mark.parametrize("server", ["", "sleep 99 &"])
def test_a_slow_reader_loses_none_of_it(box, server):
    process = box.spawn(f"{server} exec > >(sort); seq 300000")
    box.run("sleep 0.5")
    assert sum(chunk.text.count("\n") for chunk in process) == 300000


def test_a_filter_ends_beside_a_server(box):
    result = box.run(f"{Sleep()} & exec > >(sleep 0.3; sort); seq 3")
    assert (result.stdout, result.truncated) == ("1\n2\n3\n", False)


def test_a_filter_may_close_its_input_before_it_writes(box):
    result = box.run(f'{Sleep()} & exec > >(a=$(cat); exec <&-; sleep 0.3; echo "$a"); seq 3')
    assert (result.stdout, result.truncated) == ("1\n2\n3\n", False)


@pytest.mark.slow
def test_a_filter_may_end_at_any_moment(box):
    # Many servers make each search for filters long, so that some filters end in the middle of one.
    servers = "for n in $(seq 40); do sleep 1 & done"
    for delay in range(30, 150, 4):
        result = box.run(f"{servers}; exec > >(sleep {delay / 1000}; sort); seq 3")
        assert (result.stdout, result.truncated) == ("1\n2\n3\n", False)


def test_a_timeout_ends_a_filter(box):
    result = box.run(f"exec > >({(sleep := Sleep())}; cat); echo a", timeout=1)
    assert (result.reason, result.truncated, sleep.count(box)) == ("timeout", True, 0)


@pytest.mark.slow
def test_a_filter_that_does_not_end_is_said_to_be_cut(box):
    result = box.run(f"exec > >({Sleep()}; cat); echo a")
    assert (result.stdout, result.ok, result.truncated) == ("", True, True)
    assert "output is missing" in result.explanation


def test_a_background_that_is_still_writing_is_said_to_be_cut(box):
    result = box.run("yes & sleep 0.1", max_output=1 << 30)
    assert (result.ok, result.truncated) == (True, True)
    assert "output is missing" in result.explanation


@pytest.mark.parametrize(
    "start", ["{} &", "echo y | {} &", "{} | cat &", "exec > >(cat); {} &", "setsid sh -c '{} &' <&0"]
)
@pytest.mark.parametrize("stdin", [None, "text"])
def test_a_quiet_background_is_neither_waited_for_nor_cut(box, start, stdin):
    result = box.run(f"echo started; {start.format(Sleep())}", stdin=stdin)
    assert (result.stdout, result.truncated, result.explanation) == ("started\n", False, "")


@pytest.mark.usefixtures("bound_by_modes")
def test_a_command_starts_in_a_working_folder_that_is_shut(box):
    box.run("echo a > a; chmod 644 .").check()
    result = box.run("pwd; cat a")
    assert (result.stdout, "Permission denied" in result.stderr) == (f"{box.workdir}\n", True)
    assert box.run(f"stat -c %a {box.workdir}; chmod 755 {box.workdir}; cat a").stdout == "644\na\n"


def test_a_command_never_starts_elsewhere(box):
    box.run(f"cd /; rmdir {box.workdir}; touch {box.workdir}").check()
    with pytest.raises(InvalidCwd, match=r'The working folder /workspace .* Not a directory.*cwd="/"'):
        box.run("pwd")
    box.run(f"rm {box.workdir}", cwd="/").check()
    assert box.run("pwd").stdout == f"{box.workdir}\n"
