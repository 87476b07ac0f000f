"""`box.python(inputs=..., outputs=...)`, in real boxes."""

import asyncio
import collections
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sandlot import AsyncSandbox, InvalidArgument, Sandbox, SandlotError, TooLarge
from sandlot.keeper.kernel import values as codec
from sandlot.keeper.rpc.connection import ClientConnection
from sandlot.state import box_records
from support import values
from support.values import assert_same

SITE = Path(sysconfig.get_path("purelib"))
# As `--package pandas` leaves a box: it has no pyarrow, which the host has.
PANDAS = {f"/packages/{name}": SITE / name for name in ("numpy", "numpy.libs", "pandas", "dateutil")}
# Makes the kernel send messages of the cell's choosing.
SEND = "import gc; send = next(o for o in gc.get_objects() if type(o).__name__ == 'Kernel')._stdout.send\n"


@pytest.fixture(scope="module")
def data_box():
    mounts = PANDAS | {"/packages/values.py": Path(values.__file__)}
    with Sandbox.create("bubblewrap", mounts=mounts, env={"PYTHONPATH": "/packages"}) as box:
        cell = box.python("import importlib.util, values, pandas as pd; importlib.util.find_spec('pyarrow')")
        assert (cell.error, cell.value) == (None, None)
        yield box


@pytest.fixture
def python(shared):
    shared.python("kept = 'yes'")
    yield shared.python
    after = shared.python("", outputs="kept")
    assert (after.outputs, after.restarted) == ({"kept": "yes"}, False)


@pytest.mark.parametrize("group", ["plain", "arrays", "frames"])
def test_values_arrive_with_their_types_in_both_directions(data_box, group):
    expected = getattr(values, group)()
    code = f"made = values.{group}(); values.assert_same(given, made)"
    cell = data_box.python(code, inputs={"given": expected}, outputs=["given", "made"])
    assert cell.error is None
    assert_same(cell.outputs, {"given": expected, "made": expected})


def test_what_arrives_can_be_changed(data_box):
    frame, array = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), np.zeros(2)
    code = "frame.loc[0, 'a'] = 9; array[0] = 9"
    got = data_box.python(code, inputs={"frame": frame, "array": array}, outputs=["frame", "array"]).outputs
    got["frame"].loc[1, "a"] = got["array"][1] = 8
    assert (list(got["frame"].a), list(got["array"])) == ([9, 8], [9, 8])
    assert (list(frame.a), list(array)) == ([1, 2], [0, 0])


def test_an_output_names_its_part_that_cannot_cross(data_box):
    cell = data_box.python("df = pd.DataFrame({'a': 1, 'f': [None, len]})", outputs=["df"])
    assert "`df['f'].values[1]` has the type builtin_function_or_method" in cell.error


def test_a_box_without_pandas_says_how_to_add_it_and_runs_nothing(box):
    cell = box.python("ran = True", inputs={"n": 1, "df": pd.DataFrame({"a": [1]})})
    assert cell.error == (
        "The cell did not run. `df` can't go into the box: it needs pandas. "
        "Run `%pip install pandas` in an earlier cell."
    )
    assert box.python("{'ran', 'n', 'df'} & set(dir())").value == "set()"


def test_a_host_without_pandas_gets_the_other_outputs(data_box, monkeypatch):
    codec._module.cache_clear()
    monkeypatch.setitem(sys.modules, "pandas", None)
    cell = data_box.python("s, n = pd.Series([1]), 2", outputs=["s", "n"])
    assert (cell.outputs, "on the host, outside the box, with `pip install pandas`" in cell.error) == (
        {"n": 2},
        True,
    )


class TestCells:
    def test_inputs_stay_and_outputs_come_beside_the_value(self, python):
        cell = python("b = a * 2; print('hi'); b + 1", inputs={"a": 20}, outputs=["b", "a", "b"])
        assert (cell.ok, cell.outputs, cell.value, cell.output) == (True, {"b": 40, "a": 20}, "41", "hi\n")
        assert "outputs=<b, a>" in repr(cell)
        assert (python("a").value, python("a").outputs) == ("20", {})

    def test_a_name_is_read_as_python_reads_it(self, python):
        assert python("\u00b5 += 1", inputs={"\u00b5": 1}, outputs="\u00b5").outputs == {"\u00b5": 2}

    def test_large_values_cross_beside_live_output(self, python):
        data, seen = bytes(range(256)) * 40_001, []
        code = "print('x' * 5_000_000); b = a[::-1]"
        cell = python(code, inputs={"a": data, "z": 1}, outputs=["b", "z"], on_output=seen.append)
        assert cell.outputs == {"b": data[::-1], "z": 1}
        assert sum(len(chunk.data) for chunk in seen) == 5_000_001

    def test_a_failed_cell_gives_no_old_values(self, python):
        cell = python("1 / 0; a = 2", inputs={"a": 1}, outputs=["a"])
        assert (cell.outputs, cell.error.endswith("division by zero\n")) == ({}, True)
        assert python("a = 3; exit()", outputs=["a"]).outputs == {"a": 3}

    def test_a_failed_output_loses_nothing_else(self, python):
        cell = python("a, b, c = 1, {'k': [0, open]}, 3\n'value'", outputs=["a", "b", "typo", "c"])
        assert (cell.ok, cell.outputs, cell.value) == (False, {"a": 1, "c": 3}, "'value'")
        assert cell.error.splitlines() == [
            "`b` can't come out of the box: `b['k'][1]` has the type builtin_function_or_method, "
            "which can't cross.",
            "`typo` can't come out of the box: it is not defined there.",
        ]
        assert python("b['k'][1] is open").value == "True"

    def test_an_output_over_the_limit_is_refused_in_the_box(self, python):
        cell = python("big, small = ['x' * 10**6] * 2000, 1", outputs=["big", "small"])
        assert (cell.outputs, "`big` can't come out of the box: it is too large" in cell.error) == (
            {"small": 1},
            True,
        )

    @pytest.mark.parametrize(
        ("arguments", "error", "said"),
        [
            (
                {"inputs": {"a": 1, "b": [{"f": object()}]}},
                InvalidArgument,
                "`b[0]['f']` has the type object",
            ),
            ({"inputs": {"a": collections.defaultdict(list)}}, InvalidArgument, "Convert it to a plain dict"),
            ({"inputs": {"a": np.broadcast_to(0.0, 10**12)}}, TooLarge, "`a` can't go into the box"),
            ({"inputs": ["a"]}, InvalidArgument, "inputs must be a dict"),
            ({"inputs": {"a b": 1}}, InvalidArgument, "'a b' in inputs"),
            ({"outputs": ["class"]}, InvalidArgument, "'class' in outputs"),
            ({"outputs": "a,b"}, InvalidArgument, "'a,b' in outputs"),
            ({"outputs": [1]}, InvalidArgument, "names of variables"),
            ({"outputs": 1}, InvalidArgument, "outputs must be a list"),
        ],
    )
    def test_bad_arguments_raise_before_anything_runs(self, python, arguments, error, said):
        with pytest.raises(error) as raised:
            python("kept = 'no'", **arguments)
        assert said in str(raised.value)

    async def test_calls_at_once_each_get_their_own(self, shared):
        calls = (
            shared.aio.python("b = a[:1]", inputs={"a": b"%d" % n * 2_000_000}, outputs="b") for n in range(4)
        )
        assert [cell.outputs["b"] for cell in await asyncio.gather(*calls)] == [b"0", b"1", b"2", b"3"]

    async def test_a_cancel_between_two_chunks_sets_nothing_and_keeps_the_rest(
        self, shared, python, monkeypatch
    ):
        interpreter, written = shared.aio._keeper.interpreter, []
        write = interpreter.write

        async def write_three(key, chunk):
            written.append(await write(key, chunk))
            if len(written) == 3:
                raise InterruptedError
            return True

        monkeypatch.setattr(interpreter, "write", write_three)
        with pytest.raises(InterruptedError):
            await shared.aio.python("kept = 'ran'", inputs={"kept": bytes(9_000_000)})

    def test_a_timeout_while_a_value_is_encoded_keeps_the_variables(self, python):
        cell = python(
            "twice = [()]\nfor _ in range(60): twice = [twice, twice]", outputs="twice", timeout=0.3
        )
        assert (cell.reason, cell.outputs) == ("timeout", {})


def test_an_input_that_is_larger_than_the_box_is_refused():
    with (
        Sandbox.create("bubblewrap", memory="64MiB", approximate_limits=True) as box,
        pytest.raises(TooLarge, match="has 64 MiB of memory"),
    ):
        box.python("", inputs={"a": np.zeros(10**7)})


def test_the_audit_has_names_and_sizes_and_no_file_is_left(box):
    box.python("b = a + a", inputs={"a": "private" * 1000}, outputs=["b"])
    events = list(box.audit())
    (event,) = (event for event in events if event.kind == "python")
    assert (event.detail["inputs"], event.detail["outputs"]) == ({"a": 7005}, {"b": 14005})
    assert "a in (6.84 KiB), b out (13.68 KiB)" in str(event)
    assert "private" not in repr([event.detail for event in events])
    assert box.run("find /workspace /tmp -mindepth 1").output == ""


class TestOtherProcesses:
    async def test_a_kept_box_streams_values_through_its_keeper(self, kept_state):
        async with await AsyncSandbox.create("bubblewrap", keep=True) as box:
            pid = box_records.look_up(box.id)["pid"]
            before, data = peak_memory(pid), bytes(range(250)) * 400_000
            cell = await box.python("b = a[1:]", inputs={"a": data}, outputs=["b"])
            assert cell.outputs["b"] == data[1:]
            assert peak_memory(pid) - before < len(data) / 3

    def test_an_older_keeper_says_what_to_do(self, box, monkeypatch):
        handlers = ClientConnection._box_handlers

        def older(*arguments):
            return {name: call for name, call in handlers(*arguments).items() if name != "cell.variables"}

        monkeypatch.setattr(ClientConnection, "_box_handlers", older)
        with Sandbox.attach(box.id) as attached:
            with pytest.raises(SandlotError, match="older sandlot"):
                attached.python("ran = 1", inputs={"a": 1})
            assert attached.python("'ran' in dir()").value == "False"


def peak_memory(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


class TestHostileKernel:
    @pytest.mark.parametrize(
        "code",
        [
            "send(b'variable', b'other', (1).to_bytes(8, 'big')); send(b'chunk', b'N')",
            "send(b'variable', b'a', (2**30 + 1).to_bytes(8, 'big'))",
            "send(b'variable', b'a', (1).to_bytes(8, 'big')); send(b'chunk', b'NN')",
            "send(b'variable', b'a', (99).to_bytes(8, 'big')); send(b'chunk', b'N')",
            "send(b'chunk', b'N')",
            "for _ in range(2): send(b'problem', b'x')",
        ],
    )
    def test_one_that_sends_what_was_not_asked_for_is_killed(self, box, code):
        cell = box.python(f"{SEND}{code}\nimport time; time.sleep(60)", outputs=["a"])
        assert (cell.reason, cell.outputs, "made no sense" in cell.explanation) == ("crash", {}, True)

    def test_a_cell_with_no_outputs_gets_none(self, box):
        cell = box.python(SEND + "send(b'variable', b'a', (1).to_bytes(8, 'big')); send(b'chunk', b'N')")
        assert (cell.reason, cell.outputs) == ("crash", {})

    def test_a_pickle_is_not_loaded_and_a_missing_output_is_an_error(self, box, tmp_path):
        pickled = b"cos\nmkdir\n(V%b\ntR." % bytes(tmp_path / "ran")
        code = f"send(b'variable', b'a', ({len(pickled)}).to_bytes(8, 'big')); send(b'chunk', {pickled!r})\n"
        code += "import sys; sys.modules['_sandlot.variables'].Variables.send_outputs = lambda *_: None"
        cell = box.python(SEND + code, outputs=["a", "b"])
        assert cell.error.splitlines() == [
            "`a` can't come out of the box: it is malformed (it has an unknown tag).",
            "`b` can't come out of the box: it was not sent.",
        ]
        assert (cell.outputs, list(tmp_path.iterdir())) == ({}, [])
