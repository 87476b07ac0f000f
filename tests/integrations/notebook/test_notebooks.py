"""The notebook extension and the example notebooks, in real kernels and a real browser."""

import base64
import json
import os
import subprocess
import sys
import sysconfig
import time

import nbformat
import pytest
from nbconvert import HTMLExporter

from sandlot import Sandbox, Snapshot, gc
from support import command_line
from support.browser import chromium
from support.jupyter import Kernel, text_of
from support.offline import run_offline
from support.paths import ROOT

pytestmark = pytest.mark.slow

NOTEBOOKS = ROOT / "examples" / "notebooks"
EXPECTED = {
    "1_lifecycle": ["hello from /workspace", "exit code 1", "1 modified", "2.5"],
    "2_magics": ["13 usage.csv", "<th>mean</th>", "image/png", "<Altair chart>", "month,boxes\n1,47"],
    "3_primes_deepagents": ["It printed: 2 3 5 7", "227 229", "python primes.py"],
    "4_primes_claude": ["It printed: 2 3 5 7", "227 229", "primes.py"],
    "5_filing_deepagents": ["<table>", "Total net sales"],
    "6_filing_claude": ["<table>", "Total net sales"],
    "7_ten_forks": ["pass (ordered[middle] + ordered[-middle - 1]) / 2", "Copied 1"],
    "8_flight_delays": ["America/New_York]", "<td>19.5%</td>", "image/png", "<td>60.6%</td>"],
}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        yield kernel


@pytest.fixture
def kernel(running):
    running.ok("box = %sandbox create")
    return running


class TestMagics:
    def test_the_first_cell_makes_a_box(self, kernel):
        kernel.ok("%sandbox close")
        assert "no box yet" in text_of(kernel.run("%sandbox status")[1])
        assert kernel.ok("%%sandbox\necho $PWD {not} $expanded") == "/workspace {not}\n"
        assert "bubblewrap, with namespace isolation" in kernel.ok("%sandbox")

    def test_a_hint_is_shown_by_a_magic_and_by_a_result(self, kernel):
        assert "has no systemd" in text_of(kernel.run("%%sandbox\nsystemctl status")[1])
        assert "has no systemd" in kernel.run("box.run('systemctl status')")[1][0]["data"]["text/html"]

    def test_create_pushes_before_its_setup(self, kernel):
        (kernel.folder / "early").write_text("pushed\n")
        assert "The setup ran" in kernel.ok("%sandbox create --push early --setup 'cp early copy'")
        assert kernel.ok("%%sandbox\ncat copy") == "pushed\n"

    def test_output_is_live(self, kernel):
        box = kernel.folder / "signals"
        box.mkdir(0o755)
        kernel.ok("%sandbox create --mount signals:/signals  # it's a comment")
        code = "%%sandbox\necho first; until [ -e /signals/seen ]; do sleep 0.01; done; echo second"
        _, outputs = kernel.run(code, lambda _: (box / "seen").touch())
        assert [output.text for output in outputs] == ["first\n", "second\n"]

    def test_python_keeps_its_state_and_the_order_of_its_output(self, kernel):
        kernel.ok("%%sandbox python\nn = 20")
        picture = "display({'image/png': b'picture'}, raw=True)"
        _, outputs = kernel.run(f"%%sandbox python --out cell\nprint('a'); {picture}; print('b')\nn * 2 + 2")
        assert [output.get("text") or output.data.get("image/png") or output.data for output in outputs] == [
            "a\n",
            base64.b64encode(b"picture").decode(),
            "b\n",
            {"text/plain": "42"},
        ]
        assert kernel.ok("print(cell.value, 'n' in dir())") == "42 False\n"

    @pytest.mark.parametrize(
        ("code", "said"),
        [
            ("\nexit 3", "exited with code 3"),
            (" --timeout 0.2s\nsleep 99", "timed out after 0.2 s"),
            (" python\n1 / 0", "    1 / 0\n"),
            (" python\nimport os; os._exit(1)", "new Python"),
            ("\ncurl -sf http://refused.test", "refused.test"),
        ],
    )
    def test_a_failure_stops_the_notebook_unless_told_not_to(self, kernel, code, said):
        error, outputs = kernel.run(f"%%sandbox{code}")
        assert (error, said in text_of(outputs), "_magics" in text_of(outputs)) == ("CellFailed", True, False)
        assert said in kernel.ok(f"%%sandbox --no-check{code}")

    @pytest.mark.parametrize(
        ("code", "said"),
        [
            ("%sandbox creat", "No such command"),
            ("%sandbox create --memory lots", "memory"),
            ("%sandbox push 'unclosed", "No closing quotation"),
            ("%sandbox push missing", "missing"),
            ("%sandbox rollback", "take one first"),
            ("%sandbox use nobody", "nobody"),
            ("%%sandbox ruby\n1", "ruby"),
            ("%%sandbox --box nobody\n1", "nobody"),
            ("%%sandbox --out 1a\n1", "--out"),
        ],
    )
    def test_a_mistake_gets_one_line_and_costs_nothing(self, kernel, code, said):
        error, outputs = kernel.run(code)
        assert (bool(error), said in text_of(outputs), text_of(outputs).strip().count("\n")) == (
            True,
            True,
            0,
        )
        kernel.ok("box.run('true')")

    def test_help(self, kernel):
        assert "rollback" in kernel.ok("%sandbox --help")
        assert "--memory" in kernel.ok("%sandbox create --help")

    def test_files_and_snapshots(self, kernel):
        (kernel.folder / "my #project").mkdir()
        (kernel.folder / "my #project" / "a.txt").write_text("old\n")
        assert "Copied 1" in kernel.ok("folder = 'my #project'\n%sandbox push '{folder}'")
        kernel.ok("saved = %sandbox snapshot")
        kernel.ok("%%sandbox\necho new > a.txt")
        assert all(part in kernel.ok("%sandbox diff") for part in ("1 modified", "-old", "+new"))
        kernel.ok("%sandbox pull a.txt pulled.txt\n%sandbox rollback\nsaved.delete()")
        assert (kernel.folder / "pulled.txt").read_text() == "new\n"
        assert "No changes" in kernel.ok("%sandbox diff")
        assert "echo new &gt; a.txt" in kernel.ok("%sandbox audit")

    def test_choosing_between_boxes(self, kernel):
        kernel.ok("import sandlot\nother = await sandlot.AsyncSandbox.create(env={'WHO': 'other'})")
        assert kernel.ok("%%sandbox --box other\necho $WHO") == "other\n"
        kernel.ok("%sandbox use other\nbox.run('true')")
        assert kernel.ok("%%sandbox\necho $WHO") == "other\n"
        kernel.ok("%sandbox create")
        assert ("closed" in kernel.ok("box"), "closed" in kernel.ok("other")) == (True, False)
        kernel.ok("await other.close()")

    def test_a_cell_that_names_its_box_can_be_run_again(self, kernel):
        kernel.ok("first = %sandbox create --name again\nsecond = %sandbox create --name again")
        assert kernel.ok("print(first.closed, second.closed, second.name)") == "True False again\n"
        kernel.ok("import sandlot\nother = sandlot.Sandbox.create(name='taken')")
        assert kernel.run("%sandbox create --name taken")[0] == "Conflict"
        kernel.ok("second.run('true'); other.close()")

    def test_an_svg_that_is_not_unicode_is_still_shown(self, kernel):
        code = "import sandlot; sandlot.Display({'image/svg+xml': '<svg>\\udcff</svg>'})"
        assert base64.b64encode(b"<svg>?</svg>").decode() in kernel.ok(code)

    def test_a_flood_is_cut_and_only_colours_get_through(self, kernel):
        shown = kernel.ok("%%sandbox\nseq 1000000")
        assert (len(shown) < 1_100_000, "left out" in shown, shown[-8:]) == (True, True, "1000000\n")
        shown = kernel.ok("%%sandbox\nprintf '\\e[3'; sleep 0.05; printf '1mred\\r\\e[2J\\e]0;title\\a'")
        assert shown == "\x1b[31mred\r\\x1b]0;title\\x07"

    @pytest.mark.parametrize(
        "code",
        [
            "%%sandbox\necho; sleep 987",
            "%%sandbox python\nimport subprocess; print(); subprocess.run(['sleep', '987'])",
            "box.run('echo; sleep 987', on_output=print)",
        ],
    )
    def test_an_interrupt_stops_the_command_and_spares_the_box(self, kernel, code):
        kernel.ok("%%sandbox python\nkept = 5")
        error, _ = kernel.run(code, lambda _: kernel.manager.interrupt_kernel())
        assert error == "KeyboardInterrupt"
        assert "sleep987" not in kernel.ok("%%sandbox\ncat /proc/[0-9]*/cmdline | tr -d '\\0 '")
        assert kernel.ok("%%sandbox python\nprint(kept)") == "5\n"

    def test_markup_that_is_empty_or_built_to_swamp_a_parser_is_shown_as_text(self, kernel):
        swamp = "'<p>' + ''.join(f'<b title={n}>' for n in range(2000)) + '<p>x' * 2000"
        for markup in (swamp, "'<div id=chart></div><script>draw()</script>'"):
            code = f"display({{'text/plain': 'plain', 'text/html': {markup}}}, raw=True)"
            assert kernel.ok(f"%%sandbox python\n{code}") == "text/plain plain\n"

    def test_it_can_be_reloaded(self, kernel):
        kernel.ok("%reload_ext sandlot_notebook")
        assert "closed" in kernel.ok("box")
        assert kernel.ok("%%sandbox\necho again") == "again\n"


def test_work_comes_home_or_is_saved(own_state, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / ".gitignore").write_text("*.pkl\n")
    with Kernel(tmp_path) as kernel:
        assert "more than once" in text_of(kernel.run("%sandbox create --setup a --setup b")[1])
        kernel.ok("%sandbox push project")
        kernel.ok("%%sandbox\necho 1 > first; echo 2 > m.pkl")
        assert "m.pkl" in kernel.ok("%sandbox diff")
        applied = kernel.ok("%sandbox apply")
        assert "m.pkl" in applied and "undo" in applied and (project / "first").exists()
        kernel.ok("%sandbox undo")
        assert not (project / "first").exists()
        kernel.ok("%%sandbox\necho 3 > later")
        assert "Changed: 'first', 'later'" in kernel.ok("%sandbox create")
        kernel.ok("%sandbox push project")
        kernel.ok("%%sandbox\ntouch second")
    for saved in Snapshot.list():
        command_line.output("apply", saved.name)
    assert sorted(file.name for file in project.iterdir()) == [".gitignore", "first", "later", "second"]


@pytest.mark.parametrize("killed", [False, True])
def test_a_restart_leaks_no_box(own_state, tmp_path, killed):
    mark = f"987.{os.getpid()}"

    def sleepers():
        return subprocess.run(
            ["pgrep", "-fx", f"sleep {mark}"], capture_output=True, check=False
        ).stdout.split()

    def wait_for(count):
        deadline = time.monotonic() + 60
        while len(sleepers()) != count:
            assert time.monotonic() < deadline
            time.sleep(0.02)

    with Kernel(tmp_path) as kernel:
        kernel.ok(f"import sandlot; sandlot.Sandbox.create().spawn('sleep {mark}')")
        kernel.client.execute(f"%%sandbox\nsleep {mark}")
        wait_for(2)
        kernel.manager.restart_kernel(now=killed)
        wait_for(0)
        assert Sandbox.list() == []
        gc()
        assert list((own_state / "boxes").iterdir()) == []


def test_nothing_from_a_box_runs_script_or_loads_anything(kernel, serve):
    spy = serve()
    run = "top.ran = (top.ran || 0) + 1"
    markup = (
        f"<script>{run}</script><img src=x onerror='{run}'><a href='javascript:{run}'>link</a>"
        f"<svg onload='{run}'></svg><iframe srcdoc='<script>{run}</script>'></iframe>"
        f"<img src='{spy.url}/img'>"
        f"<style>@import '{spy.url}/css'; body {{display: none}}</style>"
        f"<b style='background:url({spy.url}/b)'>bold</b>"
        f"<link rel=stylesheet href='{spy.url}/link'>"
        f"<math><mtext><table><mglyph><style><img src=x onerror='{run}'>"
    )
    svg = (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='33' height='9' onload='{run}'>"
        f"<script>{run}</script><image href='{spy.url}/svg'/></svg>"
    )
    forms = dict.fromkeys(["text/html", "text/markdown", "text/latex", "text/plain", "image/png"], markup)
    forms |= {"image/svg+xml": svg, "application/javascript": run}
    forms["image/png"] = f'">{markup}'.encode()
    code = f"for form in {forms!r}.items(): display(dict([form]), raw=True)\nprint({markup!r})\n"
    name = f"<img src=x onerror='{run}'>"
    (kernel.folder / "empty").mkdir()
    cells = [
        f"%%sandbox python --no-check\n{code}raise OSError({markup!r})",
        f"box.python({code + repr(markup)!r})",
        f"box.python({code!r}).displays[0]",
        f"box.run(['echo', {markup!r}])",
        f"box.push('empty'); box.files.write({name!r}, {markup!r}); box.diff()",
        "box.audit()",
    ]
    notebook = nbformat.v4.new_notebook()
    for cell in cells:
        error, outputs = kernel.run(cell)
        assert (error, bool(outputs)) == (None, True)
        notebook.cells.append(nbformat.v4.new_code_cell(outputs=outputs))
    # The same markup from the host itself does run, which shows that the test would notice.
    _, control = kernel.run("display({'text/html': '<script>top.control = 1</script>'}, raw=True)")
    notebook.cells.append(nbformat.v4.new_code_cell(outputs=control))
    html = HTMLExporter(template_name="basic").from_notebook_node(notebook)[0]
    with chromium() as browser:
        page = browser.new_page()
        page.goto(serve(lambda request: request.answer(html.encode(), Content_Type="text/html")).url)
        assert page.evaluate("[top.ran, top.control]") == [None, 1]
        assert page.locator("b:text-is('bold')").first.is_visible()
        assert page.locator("a[href^=javascript], iframe").count() == 0
        assert page.locator("img[src^='data:image/svg']").first.evaluate("image => image.naturalWidth") == 33
    assert spy.seen == []


@pytest.mark.parametrize("name", sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb")))
def test_every_example_notebook_runs_twice(own_state, tmp_path, name):
    source = NOTEBOOKS / f"{name}.ipynb"
    assert not any(cell.get("outputs") for cell in json.loads(source.read_text())["cells"])
    # There is no index to install from, so `%sandbox create` is shown this environment's packages.
    (config := tmp_path / ".config" / "sandlot").mkdir(parents=True)
    (config / "host.pth").write_text("/packages")
    pth = f"/opt/venv/lib/python{sysconfig.get_python_version()}/site-packages/host.pth"
    (config / "sandlot.toml").write_text(
        f"[mounts]\n'/packages' = '{sysconfig.get_path('purelib')}'\n'{pth}' = '{config / 'host.pth'}'"
    )
    program = f"""
        import nbclient, nbformat
        notebook = nbformat.read({str(source)!r}, 4)
        # "Run all" twice, in one kernel.
        notebook.cells += nbformat.read({str(source)!r}, 4).cells
        for index, cell in enumerate(notebook.cells):
            cell.id = str(index)
        nbclient.execute(notebook, cwd={str(NOTEBOOKS)!r}, timeout=150)
        nbformat.write(notebook, {str(tmp_path / "ran.ipynb")!r})
    """
    run_offline(program, cwd=tmp_path, home=tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"})
    cells = nbformat.read(tmp_path / "ran.ipynb", 4).cells
    for run in (cells[: len(cells) // 2], cells[len(cells) // 2 :]):
        shown = text_of(output for cell in run for output in cell.get("outputs", []))
        assert [text for text in EXPECTED[name] if text not in shown] == []
        assert "was not drawn" not in shown
    assert list((own_state / "boxes").iterdir()) == []


def test_a_missing_extra_is_named():
    program = "import sys; sys.modules['nh3'] = None; import sandlot_notebook"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stderr.splitlines()[-1].endswith("pip install '.[notebook]'")
