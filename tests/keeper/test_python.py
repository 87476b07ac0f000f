"""`box.python`: values, errors, displays, and what happens to the state when things go wrong."""

import ast
import asyncio
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandlot import InvalidArgument, Sandbox, SandboxGone, Secret, TooLarge
from sandlot.keeper.kernel import wire
from sandlot.keeper.python import interpreter
from support.wheels import make_wheel

PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture
def python(shared):
    """For cells that should leave the state alone."""
    shared.python("kept = 'yes'")
    yield shared.python
    after = shared.python("kept")
    assert (after.value, after.restarted, after.displays) == ("'yes'", False, [])


def until(box, path):
    box.run(f"until [ -e {path} ]; do sleep 0.01; done", timeout=60).check()


class TestCells:
    @pytest.mark.parametrize(
        ("code", "value"),
        [
            ("a = 20\na * 2 + 2", "42"),
            ("'text'", "'text'"),
            ("a = 1", None),
            ("None", None),
            ("", None),
            ("'é';  # hidden", None),
            ("1 # not hidden;", "1"),
            ("\ufeffa = 1\r\na + 1\r\n", "2"),
            ("\n    a = 3\n    a\n", "3"),
            ("__name__", "'__main__'"),
            ("def f(a: int): pass\nf.__annotations__", "{'a': <class 'int'>}"),
            ("import pickle\nclass P: pass\ntype(pickle.loads(pickle.dumps(P()))).__name__", "'P'"),
            ("import asyncio\nawait asyncio.sleep(0, 5)", "5"),
            ("import asyncio\na = await asyncio.sleep(0, 6)\na", "6"),
            ("import asyncio\nasyncio.run(asyncio.sleep(0, 7))", "7"),
            ("import sys; sys.exit()", None),
            ("import sys; sys.stdin.read()", "''"),
        ],
    )
    def test_the_value_is_the_last_expression(self, python, code, value):
        cell = python(code)
        assert (cell.value, cell.error, cell.ok, cell.reason) == (value, None, True, "finished")

    def test_the_last_value_is_kept_in_an_underscore(self, python):
        python("21")
        assert python("_ * 2").value == "42"

    def test_a_traceback_shows_the_lines_of_each_cell_and_nothing_else(self, python):
        python("def halve(n):\n    return n / 0")
        cell = python("print('before')\nhalve(4)")
        assert (cell.ok, cell.reason, cell.stdout, cell.value) == (False, "finished", "before\n", None)
        assert "    halve(4)\n" in cell.error
        assert "    return n / 0\n" in cell.error
        assert cell.error.count("File ") == 2
        assert cell.error.endswith("ZeroDivisionError: division by zero\n")

    @pytest.mark.parametrize(
        ("code", "error"),
        [
            ("print('no')\n1 +", "SyntaxError"),
            ("print('no')\n(yield)", "SyntaxError"),
            ("input()", "EOFError"),
            ("exit(3)", "SystemExit: 3"),
            ("raise KeyboardInterrupt", "KeyboardInterrupt"),
            ("def f(): f()\nf()", "RecursionError"),
            ("import asyncio\nawait asyncio.sleep(0)\n{}['k']", "KeyError"),
            ("class R:\n def __repr__(self): raise OSError('no repr')\nR()", "no repr"),
            ("raise ValueError('\\ud800')", "ValueError: \\ud800"),
        ],
    )
    def test_an_error_ends_only_the_cell(self, python, code, error):
        cell = python(code)
        assert error in cell.error
        assert (cell.stdout, cell.restarted) == ("", False)

    def test_output_of_children_and_c_code_is_caught_in_order(self, python):
        cell = python(
            "import ctypes, os, sys\nprint('é')\nos.system('echo child; echo bad >&2')\n"
            "ctypes.CDLL(None).printf(b'c')\nos.write(1, b'\\xff')\nprint('!', file=sys.stderr)"
        )
        assert (cell.stdout, cell.stderr) == ("é\nchild\nc\ufffd", "bad\n!\n")

    @pytest.mark.parametrize(
        "code", ["sys.stdout.close()", "os.close(1)", "os.set_blocking(1, False)", "exit()"]
    )
    def test_streams_are_mended_for_the_next_cell(self, python, code):
        python(f"import os, sys; {code}")
        assert python("print('a' * 500_000, sys.stdin.read())").stdout == "a" * 500_000 + " \n"

    def test_output_values_and_errors_are_bounded(self, python):
        cell = python("print('head' + 'x' * 20_000_000 + 'tail'); 'v' * 10**6", max_output=2000)
        assert (cell.stdout[:4], cell.stdout[-5:], cell.truncated) == ("head", "tail\n", True)
        assert max(len(cell.stdout), len(cell.value)) <= 2000
        cell = python("raise OSError('e' * 10**6)", max_output=0)
        assert (cell.error[:9], cell.truncated, len(cell.error) <= 1000) == ("Traceback", True, True)

    def test_megabytes_of_code(self, python):
        assert python(f"len('{'a' * 5_000_000}')").value == "5000000"

    def test_a_fork_ends_with_the_cell(self, python):
        assert python("import os\npid = os.fork()\n'parent' if pid else 'child'").value == "'parent'"
        assert python("os.waitpid(pid, 0)[1]").value == "0"
        code = "import multiprocessing as m\ndef sq(n): return n * n\n"
        code += "with m.get_context('fork').Pool(2) as p: r = p.map(sq, [2, 3])\nr"
        assert python(code).value == "[4, 9]"

    def test_tasks_go_on_between_cells(self, python, shared):
        assert python(
            "import asyncio, os\nasync def later():\n"
            " while not os.path.exists('go'): await asyncio.sleep(0.01)\n"
            " os.mkdir('gone')\n return 8\ntask = asyncio.create_task(later())\nawait asyncio.sleep(0)"
        ).ok
        shared.files.write("go", "")
        until(shared, "gone")
        assert python("await task").value == "8"

    def test_calls_take_turns(self, python):
        code = "import time; n = {}; time.sleep(0.002); print(n)"
        with ThreadPoolExecutor(8) as threads:
            cells = list(threads.map(lambda n: python(code.format(n)), range(24)))
        assert [cell.stdout for cell in cells] == [f"{n}\n" for n in range(24)]

    @pytest.mark.parametrize(
        "arguments",
        [
            {"code": b"1"},
            {"code": "\0"},
            {"timeout": 0},
            {"max_output": -1},
            {"on_output": 1},
            {"on_display": 1},
        ],
    )
    def test_a_bad_argument_is_named(self, python, arguments):
        with pytest.raises(InvalidArgument, match=next(iter(arguments))):
            python(**{"code": "1"} | arguments)

    def test_too_much_code_is_refused(self, python):
        with pytest.raises(TooLarge):
            python(" " * (17 << 20))


class TestLiveOutput:
    def test_it_comes_while_the_cell_runs_and_in_the_callers_thread(self, python, shared):
        seen = []

        def on_output(chunk):
            seen.append((chunk.text, threading.get_ident()))
            shared.files.write("seen", "")

        python("import os\nos.write(1, b'a')\nwhile not os.path.exists('seen'): pass", on_output=on_output)
        assert seen == [("a", threading.get_ident())]

    def test_it_is_exact_uncapped_and_in_order_with_displays(self, python):
        parts = []
        python(
            "import sys\nsys.stdout.buffer.write(bytes(range(256)) * 40_000)\ndisplay(1)\nprint('end')",
            max_output=10,
            on_output=lambda chunk: parts.append(chunk.data),
            on_display=lambda display: parts.append(display.data["text/plain"].encode()),
        )
        assert b"".join(parts) == bytes(range(256)) * 40_000 + b"1end\n"

    def test_a_callback_that_raises_interrupts_the_cell(self, python):
        with pytest.raises(ZeroDivisionError):
            python("while True: print('x' * 1000)", on_output=lambda _: 1 / 0)


class TestDisplays:
    def test_rich_forms(self, python):
        cell = python(
            "class A:\n def __repr__(self): return 'A'\n def _repr_html_(self): return '<b>', {}\n"
            " def _repr_png_(self): return b'png'\n def _repr_json_(self): return {'a': 1}\n"
            " def _repr_svg_(self): raise OSError\n def _repr_latex_(self): return None\n"
            " def _repr_mimebundle_(self, **_): return {'image/gif': 'Z2lm', 'bad type': 'x'}\n"
            "display('plain', A.__name__)\nA()"
        )
        assert [display.is_value for display in cell.displays] == [False, False, True]
        assert cell.displays[0].data == {"text/plain": "'plain'"}
        assert cell.displays[2].data == {
            "text/plain": "A",
            "text/html": "<b>",
            "image/png": b"png",
            "image/gif": b"gif",
            "application/json": '{"a": 1}',
        }
        assert (cell.value, "A._repr_svg_ failed" in cell.stderr) == ("A", True)
        assert python("A").displays == python("import unittest.mock as m; m.Mock()").displays == []

    @pytest.mark.parametrize(
        ("code", "count"),
        [
            ("for n in range(10_000): display(n)", 200),
            ("for n in range(4): display({'image/png': bytes(12 << 20)}, raw=True)", 2),
            ("display({'image/png': bytes(40 << 20)}, raw=True); display(1)", 1),
        ],
    )
    def test_they_are_bounded(self, python, code, count):
        cell = python(code)
        assert (len(cell.displays), cell.truncated, cell.ok) == (count, True, True)

    def test_a_noisy_child_does_not_corrupt_them(self, python):
        cell = python(
            "import subprocess\nchild = subprocess.Popen(['yes'])\n"
            "display({'image/png': bytes(range(256)) * 9000}, raw=True)\nchild.kill(); child.wait()"
        )
        assert cell.displays[0].data["image/png"] == bytes(range(256)) * 9000
        assert set(cell.stdout[:1000]) <= set("y\n")

    @pytest.mark.slow
    def test_figures_and_tables(self, sandlot_create):
        packages = {"/packages": sysconfig.get_path("purelib")}
        box = sandlot_create("bubblewrap", mounts=packages, env={"PYTHONPATH": "/packages"})

        def images(code):
            cell = box.python(code)
            assert cell.error is None
            return [display.data["image/png"][:8] for display in cell.displays]

        assert images("import matplotlib.pyplot as plt\nplt.plot([1, 2])") == [PNG]
        assert images("1") == []
        assert images("plt.plot([1]); plt.show(); plt.plot([2]); plt.show()") == [PNG, PNG]
        assert images("figure, axes = plt.subplots()\nfigure") == [PNG]
        assert images("plt.plot([1]); display(plt.gcf()); plt.plot([2])") == [PNG, PNG]
        assert images("plt.switch_backend('Agg'); plt.plot([1]); plt.show(); plt.figure();") == [PNG]
        assert images("plt.plot([1]); plt.savefig('a.png'); plt.close()") == []
        assert len(box.python("plt.plot([1]); 1 / 0").displays) == 1
        table = box.python("import pandas\npandas.DataFrame({'price': [3]})")
        assert ("price" in table.value, "<th>price</th>" in table.displays[0].data["text/html"]) == (
            True,
            True,
        )
        shown = box.python("from IPython.display import HTML, display\ndisplay(HTML('<i>'))")
        assert shown.displays[0].data["text/html"] == "<i>"


class TestInterrupts:
    @pytest.mark.parametrize(
        "line",
        ["while True: pass", "time.sleep(99)", "await asyncio.sleep(99)", "subprocess.run(['sleep', '99'])"],
    )
    def test_a_timeout_keeps_the_state(self, python, line):
        python("import asyncio, subprocess, time")
        cell = python(f"print('so far')\n{line}", timeout=0.5)
        assert (cell.reason, cell.ok, cell.restarted, cell.stdout) == ("timeout", False, False, "so far\n")
        assert line in cell.error
        assert "timed out after 0.5 s" in cell.explanation

    def test_a_timeout_at_any_moment_keeps_the_state(self, python):
        for step in range(1, 100):
            assert not python("sum(range(20_000))", timeout=step / 100_000).restarted

    def test_an_interrupt_never_loses_a_step_of_the_event_loop(self, python):
        python("import asyncio; await asyncio.sleep(0)")
        for step in range(1, 100):
            cell = python("while True: await asyncio.sleep(0)", timeout=step / 20_000)
            assert (cell.error.splitlines()[-1], cell.output) == ("KeyboardInterrupt", "")
        assert python("await asyncio.sleep(0, 1)").value == "1"

    async def test_a_cancellation_keeps_the_state_and_a_waiting_cell_never_runs(self, python, shared):
        running = asyncio.Event()
        first = asyncio.create_task(
            shared.aio.python("print()\nwhile 1: pass", on_output=lambda _: running.set())
        )
        await running.wait()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(shared.aio.python("kept = 'no'"), 0.1)
        first.cancel()
        with pytest.raises(asyncio.CancelledError):
            await first


class TestRestarts:
    DEAF = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); print()\nwhile True: pass"

    def test_a_cell_that_ignores_the_interrupt_is_killed(self, box, monkeypatch):
        monkeypatch.setattr(interpreter, "INTERRUPT_TIMEOUT", 0.05)
        box.python("a = 1")
        cell = box.python(self.DEAF, timeout=0.5)
        assert (cell.reason, cell.restarted, "ignored the interrupt" in cell.explanation) == (
            "timeout",
            True,
            True,
        )
        after = box.python("a")
        assert ("NameError" in after.error, after.restarted) == (True, False)

    def test_a_loss_that_a_cancelled_caller_missed_is_told_to_the_next(self, box, monkeypatch):
        monkeypatch.setattr(interpreter, "INTERRUPT_TIMEOUT", 0.05)
        with pytest.raises(ZeroDivisionError):
            box.python(self.DEAF, on_output=lambda _: 1 / 0)
        cell = box.python("1")
        assert (cell.ok, cell.restarted, "ignored the interrupt" in cell.explanation) == (True, True, True)

    @pytest.mark.parametrize("provider", ["bubblewrap", "subprocess"])
    @pytest.mark.parametrize(
        ("code", "said"),
        [
            ("os._exit(7)", "exited with code 7"),
            ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
            ("sys.modules['_sandlot.wire'].Sender(1, marker).send(b'?'); time.sleep(99)", "made no sense"),
        ],
    )
    def test_a_crash_says_so_and_takes_its_children(self, sandlot_create, provider, code, said):
        box = sandlot_create(provider)
        box.python("import os, subprocess, sys, time; marker = display.__self__._sender._marker")
        child = box.python("subprocess.Popen(['sleep', '99']).pid").value
        cell = box.python(f"print('last words')\n{code}")
        assert (cell.reason, cell.restarted, cell.ok) == ("crash", True, False)
        assert (said in cell.explanation, cell.error) == (True, cell.explanation)
        assert cell.stdout == "last words\n"
        assert not box.run(f"grep -q sleeping /proc/{child}/status").ok
        assert box.python("'os' in dir()").value == "False"

    def test_a_memory_kill_names_the_limit(self, sandlot_create, guard):
        box = sandlot_create("bubblewrap", memory="128MiB", approximate_limits=True)
        check = f"import subprocess, time; subprocess.run({guard + ' true'!r}, shell=True, check=True)"
        cell = box.python(f"{check}\nhog = b'x' * (400 << 20)\ntime.sleep(60)")
        assert (cell.reason, cell.restarted, "128 MiB" in cell.explanation) == ("memory", True, True)
        assert box.python("1").ok

    def test_a_rollback_restarts_it_and_a_snapshot_or_fork_does_not(self, own_state, box):
        box.python("a = 1")
        snapshot = box.snapshot()
        with box.fork(1) as (fork,):
            assert "NameError" in fork.python("a").error
        assert box.python("a").value == "1"
        box.rollback(snapshot)
        cell = box.python("'a' in dir()")
        assert (cell.value, cell.ok, cell.restarted) == ("False", True, True)
        assert "rolled back" in cell.explanation
        cell = box.python(
            "import os; os.write(1, b'.')\nwhile 1: pass", on_output=lambda _: box.rollback(snapshot)
        )
        assert (cell.reason, cell.restarted) == ("rollback", True)

    def test_a_python_that_cannot_start_says_why(self, sandlot_create):
        cell = sandlot_create("bubblewrap", env={"PATH": "/nowhere"}).python("1")
        assert ("could not be started" in cell.error, "python: command not found" in cell.stderr) == (
            True,
            True,
        )

    def test_a_box_that_is_closed_raises(self, box):
        with pytest.raises(SandboxGone):
            box.python("print()\nwhile True: pass", on_output=lambda _: box.close())
        with pytest.raises(SandboxGone):
            box.python("1")


class TestTheBox:
    def test_files_in_the_working_folder_are_imported_but_break_nothing(self, box):
        for name in ("json", "ast", "select", "traceback", "asyncio", "token", "linecache"):
            box.files.write(f"{name}.py", "raise SystemError")
        assert "ZeroDivisionError" in box.python("import asyncio, json\nawait asyncio.sleep(0)\n1 / 0").error
        box.files.write("mine.py", "answer = 42")
        box.files.write("script.py", "import mine")
        assert box.python("import os; os.system('python script.py')").value == "0"
        assert box.python("import mine; mine.answer").value == "42"

    def test_a_package_can_be_imported_once_it_is_installed(self, box, tmp_path):
        assert not box.python("import greeter").ok
        box.push(wheel := make_wheel(tmp_path))
        box.run(["pip", "install", "--no-index", wheel.name]).check()
        assert box.python("import greeter; greeter.main()").stdout == "hello\n"

    def test_refusals_are_reported_and_a_grant_reaches_cells(self, box, serve):
        server = serve(lambda request: request.answer(b"ok"))
        url = f"http://api.test:{server.port}"
        box.python("import os; from urllib.request import Request, urlopen")
        assert "api.test" in box.python(f"urlopen({url!r})").refusals[0]
        with box.grant(secrets=[Secret("KEY", "the-real-key", hosts=[url])]):
            cell = box.python(
                f"urlopen(Request({url!r}, headers={{'Authorization': os.environ['KEY']}})).status"
            )
        assert (cell.value, cell.refusals, server.header("Authorization")) == ("200", (), "the-real-key")
        assert box.python("'KEY' in os.environ").value == "False"

    def test_each_cell_is_in_the_audit(self, box):
        box.python("1 / 0")
        (event,) = box.audit().of("python")
        assert (event.detail["code"], event.detail["ok"]) == ("1 / 0", False)
        assert "ZeroDivisionError" in event.detail["error"]

    def test_a_kept_box_keeps_its_state_for_other_handles(self, sandlot_create):
        kept, shown = sandlot_create("bubblewrap", keep=True), []
        kept.python("a = 1; display({'image/png': b'png'}, raw=True)", on_display=shown.append)
        assert shown[0].data == {"image/png": b"png"}
        with Sandbox.attach(kept.id) as other:
            with pytest.raises(ZeroDivisionError):
                other.python("print()\nwhile True: pass", on_output=lambda _: 1 / 0)
            assert other.python("a").value == "1"


def test_the_kernel_is_written_for_python_3_9():
    for path in Path(wire.__file__).parent.glob("*.py"):
        assert ast.parse(path.read_text(), feature_version=(3, 9)).body


@given(
    st.lists(st.binary(max_size=30) | st.lists(st.binary(max_size=30), min_size=1, max_size=4)),
    st.integers(1, 40),
)
def test_messages_are_told_from_output_wherever_the_stream_is_cut(parts, size):
    marker = b"\xff" + b"0123456789abcde"
    stream = b""
    for part in [*parts, [b"end"]]:
        body = wire.pack(*part) if isinstance(part, list) else None
        stream += part if body is None else marker + b"\x03" + len(body).to_bytes(2) + body
    splitter = wire.Splitter(marker)
    found = [part for at in range(0, len(stream), size) for part in splitter.feed(stream[at : at + size])]

    def flat(parts):
        return [item for part in parts for item in ([part] if isinstance(part, list) else part)]

    assert flat(found) == flat([*parts, [b"end"]])
