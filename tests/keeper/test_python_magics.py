"""IPython's syntax in `box.python`: `!` lines, magics and `IPython.display`."""

import pytest
from IPython.core.inputtransformer2 import TransformerManager
from IPython.utils.text import DollarFormatter

from sandlot import Sandbox
from sandlot.keeper.kernel import shell, syntax
from support.wheels import make_wheel


@pytest.fixture(scope="module")
def shared():
    with Sandbox.create("bubblewrap") as box:
        yield box


@pytest.fixture
def python(shared):
    shared.python("import os, tempfile; os.chdir(tempfile.mkdtemp())")
    return shared.python


def ok(cell):
    assert cell.error is None, cell.output + cell.error
    return cell


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("!echo a; echo b", "a\nb\n"),
        ("print(1)\n!echo 2\nprint(3)", "1\n2\n3\n"),
        (
            "for n in range(2):\n    if n:\n        !echo {n + 1} $n\n    else:\n\t! echo no".expandtabs(),
            "no\n2 1\n",
        ),
        ("def f(word):\n    !echo $word\nf('local')", "local\n"),
        ("class A:\n    def f(self):\n        !echo in\nA().f()", "in\n"),
        ("!echo a \\\n  b\\\nc\nprint('d')", "a b c\nd\n"),
        ("!echo it\\'s '(' \"#\"\n!echo next", "it's ( #\nnext\n"),
        ("!echo a b | awk '{print $2}'", "b\n"),
        ("!echo $HOME ${HOME}", "/home/agent /home/agent\n"),
        ("x = !echo a; echo b >&2\nprint(x, x.s, repr(x.n))", "['a', 'b'] a b 'a\\nb'\n"),
        ("d = {}\nd['a=!'], b = !seq 2\nprint(d, b)", "{'a=!': '1'} 2\n"),
        ("!exit 3\nprint(_exit_code)", "3\n"),
        ("s = '''\n!a\n%b\n'''\n!true\nprint(s.split())", "['!a', '%b']\n"),
        ("!true\nn = (7\n%4)\nm = 7 \\\n%n\nprint(n, m, (n\n!= m))", "3 1 True\n"),
        ("# it's\n!echo a\nprint('b=!c') # x = !d", "a\nb=!c\n"),
        ("import asyncio\n!echo a\nawait asyncio.sleep(0)", "a\n"),
        ("%matplotlib inline\n%config InlineBackend.figure_formats = {'png', 'retina'}\nprint(1)", "1\n"),
        ("%mkdir 'a b'\n%cd -q a b\nhere = %pwd\n%cd -q -\n%ls\nprint(here[-4:])", "a b\n/a b\n"),
        ("v = 'x=y z'\n%env A=$v\n%env B 2\n!echo $A $B", "env: A=x=y z\nenv: B=2\nx=y z 2\n"),
        ("%%bash\ncat\nfor n in 1 2; do echo $n{x}; done", "1{x}\n2{x}\n"),
        ("\n# A comment\n%%sh -s {1 + 1} 'a b'\necho $2 $1", "a b 2\n"),
        ("%%capture\n%%time\n!echo hidden\nprint('too')", ""),
    ],
)
def test_what_it_prints(python, code, printed):
    assert ok(python(code)).stdout == printed


@pytest.mark.parametrize(
    "code",
    [
        "if a:\n    !ls -l\n    x = !ls \\\n -a\nelse:\n    %cd /",
        "a, (b, c) = %time f(d='=!')",
        "f(a,\n  b) ; s = '''\n%x'''\n%pip install a[b]>=1 # c",
        "x = (1\n  % 2)\n!echo ')\n!echo \"\"\"\ny = f'{x!r}'",
    ],
)
def test_it_finds_the_magics_that_ipython_finds(code):
    def calls(python):
        found = []

        class Shell:
            def system(self, line):
                found.append(("!", line))

            def getoutput(self, line):
                found.append(("!!", line))

            def run_line_magic(self, *call):
                found.append(call)
                return 1, (2, 3)

        names = {"get_ipython": Shell, syntax.CALL: Shell().run_line_magic, "f": max}
        for a in (0, 1):
            exec(python, names | {"a": a, "b": 0})
        return found

    ours = syntax.translate([f"{line}\n" for line in code.split("\n")])
    assert calls("".join(ours)) == calls(TransformerManager().transform_cell(code)) != []
    assert len(ours) == code.count("\n") + 1


@pytest.mark.parametrize(
    "line",
    [
        "$a/{a}.{b[1:]}",
        "'$a' \"$a\" $$a {{a}}",
        "{a!r} $a.real",
        "$a $unknown",
        "{a} {}",
        "{a",
        "${a}",
        "$a.csv",
    ],
)
def test_it_expands_as_ipython_does(line):
    variables = {"a": 1, "b": "text"}
    try:
        expected = DollarFormatter().vformat(line, [], variables)
    except Exception:
        expected = line
    assert shell.expand(line, variables) == expected


def test_time_keeps_values_variables_and_await(python):
    assert ok(python("%time timed = [n for n in {1, 2}]\n%time sum(timed)")).value == "3"
    assert ok(python("def f(k):\n    n = %time sum(k for _ in 'ab')\n    return n\nf(4)")).value == "8"
    cell = ok(python("%%time\nimport asyncio\nawait asyncio.sleep(0, 4)"))
    assert (cell.value, "Wall time: " in cell.stdout) == ("4", True)
    ok(python("runs = []\n%timeit -n 3 -r2 runs.append(1)"))
    assert "per loop" in ok(python("%%timeit -n1 -r 1 one = 1\nruns.append(one)")).stdout
    assert python("len(runs)").value == "7"


def test_capture_keeps_the_output_and_shows_it_after_an_error(python):
    assert ok(python("%%capture kept\nprint('a')\n!echo b >&2\n1")).output == ""
    assert python("kept.stdout, kept.stderr").value == "('a\\n', 'b\\n')"
    assert python("%%capture\nprint('why')\n1 / 0").stdout == "why\n"


def test_writefile_and_run(python):
    ok(python("%%writefile 'my script.py'\nimport sys\n# %d !\n\ndef given(): return arguments"))
    ok(python("%%writefile -a 'my script.py'\narguments = sys.argv[1:]\nprint(__name__)"))
    cell = ok(python("%run 'my script.py' a 'b c'\ngiven()"))
    assert (cell.stdout, cell.value) == ("__main__\n", "['a', 'b c']")


def test_autoreload_updates_what_was_imported(python):
    module = (
        "%%writefile edited.py\ndef f(): return {0}\n"
        "class A(dict):\n    def g(self): return super().get(0, {0})\n"
        "    @property\n    def p(self): return {0}\n"
    )
    ok(python("%load_ext autoreload\n%autoreload 2"))
    ok(python(module.format(1)))
    ok(python("from edited import f, A; a = A()"))
    for number in (2, 3):
        ok(python(module.format(number)))
        assert python("f(), a.g(), a.p").value == str((number,) * 3)
    ok(python(module.format("(")))
    assert "edited could not be reloaded" in ok(python("%autoreload 0")).stderr


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("!true \\\n  a\n\n1 / 0", "line 4, in <module>\n    1 / 0\n"),
        ("%%time\n%%capture\n!true\n1 / 0", "line 4, in <module>\n    1 / 0\n"),
        ("pass\n%cd /nowhere", "line 2, in <module>\n    %cd /nowhere\nFileNotFoundError"),
        ("!true\nif 1\n  pass", "line 2\n    if 1\n"),
        ("pass\n  !true", "line 2\n    !true\nIndentationError"),
        (
            "%debug",
            "\nUsageError: %debug is not available: a box's Python is not IPython. It has %autoreload, ",
        ),
        ("%%sql\nselect 1", "%%sql is not available"),
        ("pass\n%%time", "%%time must be the first line"),
        ("%load_ext sql", "only extension is autoreload"),
        ("%config InteractiveShell.ast_node_interactivity = 'all'", "Remove the line"),
        ("def f():\n    %time a = 1\nf()", "name = %time"),
        ("%%bash\nexit 4", "exited with code 4"),
        ("%pip install --no-index nothing", "CommandError: pip exited with code 1."),
        ("from IPython.display import Audio", "%pip install ipython"),
    ],
)
def test_an_error_shows_the_users_own_line(python, code, said):
    error = python(code).error
    assert said in error
    assert "sandlot" not in error


def test_a_question_mark_shows_help(python):
    for code in ("os.getcwd?", "if True:\n    ??os.getcwd"):
        assert "current working directory" in ok(python(code)).stdout


def test_the_exit_code_of_a_filter_is_not_pips(python):
    ok(python("!pip install --help | grep -q 'no such words'"))


def test_a_failed_command_says_so_and_the_cell_goes_on(python):
    cell = ok(python("!false\n1"))
    assert (cell.value, cell.stderr) == ("1", "[The command exited with code 1.]\n")


def test_a_timeout_ends_the_command(python, shared):
    cell = python("!sleep 876; echo later\nprint('later')", timeout=0.3)
    assert (cell.reason, cell.restarted, cell.stdout) == ("timeout", False, "")
    assert "sleep876" not in shared.run("cat /proc/[0-9]*/cmdline | tr -d '\\0 '").stdout


@pytest.mark.slow
@pytest.mark.parametrize("pip", ["%pip", "!pip", "pip"])
def test_pip_installs_for_the_same_cell(box, tmp_path, pip):
    box.push(make_wheel(tmp_path))
    assert not box.python("import greeter").ok
    cell = box.python(f"{pip} install -q --no-index -f . greeter>=1.0\nimport greeter\ngreeter.main()")
    assert ok(cell).output == "hello\n"
    assert not box.files.exists("=1.0")


@pytest.mark.slow
@pytest.mark.parametrize("pip", ["%pip", "!pip"])
def test_a_chart_library_brings_its_renderer(box, tmp_path, pip):
    for package in (("plotly",), ("kaleido", "0.2.1"), ("altair",)):
        box.push(make_wheel(tmp_path, *package))
    box.python("%env PIP_NO_INDEX=1\n%env PIP_FIND_LINKS=.")
    assert ok(box.python(f"{pip} install -q --no-deps plotly")).stderr == ""
    cell = ok(box.python(f"{pip} install -q plotly altair\nimport kaleido"))
    assert "Installing kaleido==0.2.1 too" in cell.stderr
    assert "vl-convert-python was not installed" in cell.stderr


@pytest.mark.slow
def test_pip_says_that_an_imported_package_stays(box, tmp_path):
    box.push(wheel := make_wheel(tmp_path))
    cell = box.python(f"%pip install -q {wheel.name}\nimport greeter\n%pip uninstall -qy greeter")
    assert "keeps the greeter that it has imported" in ok(cell).stderr


@pytest.mark.parametrize("pip", ["%pip", "!python -m pip"])
def test_a_refused_install_fails_the_cell_at_once_and_says_what_to_allow(python, pip):
    cell = python(f"{pip} install -q greeter\nprint('went on')")
    assert (cell.output, cell.error.splitlines()[-1]) == (
        "",
        "CommandError: pip was refused by the box's network policy.",
    )
    assert "@pip" in cell.refusals[0]


def test_ipython_display_works_without_ipython_and_libraries_do_not_see_it(python):
    code = """
        from IPython.display import display, HTML, Image, Markdown as M, clear_output
        import os, IPython.display
        from IPython import display as shown
        open("a.png", "wb").write(b"\\x89PNG...")
        clear_output(wait=True)
        display(HTML("<b>a</b>"), M("# b"), Image("a.png"))
        IPython.display.display(shown.Image(filename="a.png", width=9))
        import sys
        "IPython" in sys.modules
    """
    cell = ok(python(code))
    assert [list(each.data.items())[-1] for each in cell.displays] == [
        ("text/html", "<b>a</b>"),
        ("text/markdown", "# b"),
        *[("image/png", b"\x89PNG...")] * 2,
    ]
    assert cell.value == "False"
