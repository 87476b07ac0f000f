"""The agent-facing tools."""

import json

import pytest

from sandlot import SandboxGone, run_sync
from sandlot.tools import TOOLS

BY_NAME = {tool.name: tool for tool in TOOLS}


@pytest.fixture
def call(box):
    return lambda name, **arguments: run_sync(BY_NAME[name].call(box, arguments))


def test_each_is_described_briefly():
    described = [[tool.name, tool.description, tool.input_schema] for tool in TOOLS]
    assert all(description and schema["type"] == "object" for _, description, schema in described)
    assert len(json.dumps(described)) < 5000
    assert [tool.name for tool in TOOLS if tool.read_only] == ["read_file", "list_files", "search"]


def test_a_round_of_work(call):
    assert (
        call("write_file", path="src/a.py", content="x = 1\nprint(x)\n").text == "Wrote /workspace/src/a.py."
    )
    assert not call("edit_file", path="src/a.py", old="1", new="42").is_error
    assert call("read_file", path="src/a.py").text == "1\tx = 42\n2\tprint(x)"
    assert call("run", command="python src/a.py").text == "42"
    assert call("list_files").text == "src/"
    assert call("list_files", pattern="*.py").text == "src/a.py\t16 bytes"
    assert call("search", pattern=r"\d", regex=True).text == "src/a.py:1:x = 42"
    assert call("search", pattern="nothing").text == "[Nothing found.]"


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("run", {"command": "echo a; exit 3"}, "a\n[Exit code 3.]"),
        ("run", {"command": "sleep 50", "timeout": 0.1}, "timed out after 0.1 s"),
        ("run", {"command": "curl -s https://wanted.test"}, "network=['wanted.test']"),
        ("run", {"cmd": "true"}, "command: Field required"),
        ("run", {"command": "true", "timeout": -1}, "timeout:"),
        ("read_file", {"path": "nope"}, "nope: No such file"),
        ("read_file", {"path": "/bin/ls"}, "binary file"),
        ("edit_file", {"path": "/etc/hosts", "old": "localhost", "new": ""}, "multiple times"),
        ("search", {"pattern": "(", "regex": True}, "not a regular expression"),
        ("list_files", {"path": "nope"}, "No such file"),
    ],
)
def test_a_failure_is_words_for_the_model(call, name, arguments, said):
    result = call(name, **arguments)
    assert (result.is_error, said in result.text) == (True, True)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("read_file", {"path": "a"}), ("search", {"pattern": "x"}), ("list_files", {"path": "d"})],
)
@pytest.mark.slow
def test_pages_are_bounded_and_add_up(box, call, name, arguments):
    box.run("seq -f '%0100.0fx' 2500 > a; mkdir d; cd d; xargs touch < ../a").check()
    offset, lines = 0, []
    while offset is not None:
        text = call(name, offset=offset, **arguments).text
        assert len(text) <= 30_000
        page, _, more = text.partition("\n[There is more. Continue with offset=")
        lines += page.split("\n")
        offset = int(more.rstrip(".]")) if more else None
    assert len(set(lines)) == len(lines) == 2500


def test_long_output_is_bounded(call):
    assert len(call("run", command="seq 1000000; seq 1000000 >&2").text) <= 30_000


def test_only_a_dead_box_raises(box, call):
    box.destroy()
    with pytest.raises(SandboxGone):
        call("list_files")


def test_python_keeps_its_state_and_tells_its_failures(call):
    assert call("python", code="x = 6").text == "[No output.]"
    assert call("python", code="print('a'); x * 7").text == "a\n42"
    failed = call("python", code="print('y' * 1_000_000); 1 / 0")
    assert (failed.is_error, "ZeroDivisionError" in failed.data["error"]) == (True, True)
    assert failed.text.endswith("division by zero") and len(failed.text) <= 30_000
    late = call("python", code="while True: pass", timeout=0.1)
    assert (late.is_error, late.data["reason"], call("python", code="x").text) == (True, "timeout", "6")


def test_whatever_a_box_or_a_model_sends_the_result_is_bounded_json(box, call):
    box.run("touch $'\\xff'").check()
    listed = call("list_files")
    assert json.loads(json.dumps(listed.data, ensure_ascii=False).encode())["entries"][0]["path"] == "\\udcff"
    assert len(call("read_file", path="a" * 100_000).text) <= 30_000
