"""`%%sandbox python -i NAME -o NAME`, in IPython."""

import sys

import numpy as np
import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from sandlot import Cell, InvalidArgument
from sandlot_notebook import CellFailed


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        # IPython replaces this module with its own.
        patch.setitem(sys.modules, "__main__", sys.modules["__main__"])
        shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
        shell.run_line_magic("load_ext", "sandlot_notebook")
        yield shell
        shell.run_line_magic("unload_ext", "sandlot_notebook")


@pytest.fixture
def shell(loaded):
    loaded.user_ns.update(a=1, b=(2, 3), c={4: None})
    return loaded


def test_the_flags_repeat_and_take_lists_beside_out(shell):
    flags = "python -i a,b -i c -o d --output 'e, a' --out cell"
    shell.run_cell_magic("sandbox", flags, "d, e, a, b = [b, c], {a}, 9, 0")
    got = shell.user_ns
    assert (got["d"], got["e"], got["a"], got["b"]) == ([(2, 3), {4: None}], {1}, 9, (2, 3))
    assert isinstance(got["cell"], Cell)


def test_an_output_that_fails_stops_the_notebook_after_the_others_are_set(shell):
    with pytest.raises(CellFailed, match="`a` can't come out of the box"):
        shell.run_cell_magic("sandbox", "python -o a,b", "a, b = print, 'new'")
    assert (shell.user_ns["a"], shell.user_ns["b"]) == (1, "new")


def test_a_cell_that_raises_sets_nothing(shell, capsys):
    shell.run_cell_magic("sandbox", "python -o a --no-check", "a = 2; 1 / 0")
    assert (shell.user_ns["a"], "ZeroDivisionError" in capsys.readouterr().err) == (1, True)


def test_an_input_that_cannot_cross_is_named(shell):
    shell.user_ns["a"] = [print]
    with pytest.raises(InvalidArgument, match=r"`a\[0\]` has the type"):
        shell.run_cell_magic("sandbox", "python -i a", "1")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-i a", "are for `%%sandbox python`"),
        ("bash -o a", "use --out"),
        ("python -i absent", "-i absent: this notebook has no such variable"),
        ("python -i a,", "Write -i a,b or -i a -i b"),
        ("python -o a.b", "can't be a variable's name"),
        ("python -o a --out a", "would both set a"),
        ("python -out a", "unexpected extra argument"),
    ],
)
def test_wrong_flags_say_what_is_wrong(shell, flags, said):
    with pytest.raises(UsageError, match=said):
        shell.run_cell_magic("sandbox", flags, "1")


def test_a_missing_library_is_not_to_be_installed_on_the_host(shell):
    shell.user_ns["array"] = np.zeros(1)
    with pytest.raises(CellFailed, match="Run `%sandbox install numpy` in an earlier cell"):
        shell.run_cell_magic("sandbox", "python -i array", "array")
