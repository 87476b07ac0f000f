"""`%sandbox`: adding to a live box, running a notebook again, and losing no files."""

import re
from pathlib import Path

import pytest
import typer

from sandlot import Sandbox, Snapshot
from sandlot.cli.app import make_app
from support import command_line
from support.jupyter import Kernel, text_of
from support.wheels import make_wheel

pytestmark = pytest.mark.slow


@pytest.fixture
def kernel(kept_state, tmp_path):
    (folder := tmp_path / "notebook").mkdir()
    with Kernel(folder) as kernel:
        yield kernel


def saved_name(text):
    return re.search(r"%sandbox create --snapshot (\S+)", text)[1]


def test_create_takes_every_flag_of_the_cli(kernel):
    create = typer.main.get_command(make_app()).commands["create"]
    theirs = {name for each in create.params for name in each.opts if name.startswith("-")}
    ours = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", kernel.ok("%sandbox create --help")))
    # These two say what the CLI prints, and the magic returns the box.
    assert theirs - ours == {"--dry-run", "--json"}
    (project := kernel.folder / "project").mkdir()
    for name in ("a", "b", ".env"):
        (project / name).write_text(name)
    flags = "--push project --exclude b --include .env -l k=v -v ./project:/p:ro --network none --pull a:copy"
    kernel.ok(f"box = %sandbox create {flags}")
    assert kernel.ok("%%sandbox\nls -A; cat /p/b") == ".env\na\nb"
    assert (kernel.ok("print(box.labels)"), (kernel.folder / "copy").read_text()) == ("{'k': 'v'}\n", "a")


def test_a_package_is_installed_and_the_box_is_no_wider(kept_state, tmp_path, serve, monkeypatch):
    wheel = make_wheel(tmp_path)

    def index(request):
        if request.path.endswith(".whl"):
            return request.answer(wheel.read_bytes())
        return request.answer(f'<a href="/{wheel.name}">a</a>'.encode(), Content_Type="text/html")

    monkeypatch.setenv("PIP_INDEX_URL", f"{serve(index).url}/simple")
    with Kernel(tmp_path) as kernel:
        error, outputs = kernel.run("%%sandbox python\nkept = 1\n%pip install greeter")
        assert (error, "`%sandbox install PACKAGE`" in text_of(outputs)) == ("CellFailed", True)
        assert kernel.ok("%sandbox install -q greeter>=1") == "Installed greeter>=1.\n"
        assert kernel.ok("%%sandbox python\nimport greeter; greeter.main(); print(kept)") == "hello\n1\n"
        error, outputs = kernel.run("%sandbox install missing")
        assert (error, "No matching distribution" in text_of(outputs)) == ("SandlotError", True)
        assert kernel.ok("%sandbox allow") == "The box can reach: none\n"
        kernel.ok("%sandbox allow @pip")
        kernel.ok("%%sandbox python\n%pip install --force-reinstall greeter")


def test_a_refusal_names_the_magic_that_lifts_it(kernel, serve):
    server = serve(lambda request: request.answer(b"reached"))
    fetch = f"curl -s http://host.docker.internal:{server.port}"
    for cell in (f"%%sandbox\n{fetch}", f"%%sandbox python\n!{fetch}"):
        refused = kernel.ok(cell)
        assert "sandlot allow" not in refused
    (magic,) = set(re.findall(r"`(%sandbox allow \S+)`", refused))
    kernel.ok("box = %sandbox status")
    assert "`%sandbox use box`" in kernel.ok(f"%%sandbox --box box\n{fetch}")
    assert "call the box&#39;s allow(" in kernel.ok(f"box.run({fetch!r})")
    kernel.ok(magic)
    assert kernel.ok(cell) == "reached"
    assert kernel.ok(f"{magic} --remove") == "The box can reach: none\n"


@pytest.mark.parametrize(
    "flags", ["", "--name work", "--keep", "--keep --name work", "--keep --name w --replace"]
)
def test_run_all_works_again_and_leaves_no_more_behind(kernel, flags):
    (project := kernel.folder / "project").mkdir()
    (project / "a.txt").write_text("old\n")
    cells = [
        f"%load_ext sandlot_notebook\n%sandbox create {flags}",
        "%sandbox push project",
        "%sandbox snapshot start",
        "%%sandbox\ndate +%N > a.txt; date +%N > /tmp/chart.png",
        "%sandbox diff",
        "%sandbox apply",
        "%sandbox pull /tmp/chart.png",
    ]
    seen = set()
    for _ in range(3):
        for cell in cells:
            kernel.ok(cell)
        seen |= {(project / "a.txt").read_text(), (kernel.folder / "chart.png").read_text()}
        assert len(Sandbox.list()) == 1
    assert len(seen) == 6
    assert [each.name[:6] for each in Snapshot.list()] == ["start-", "start-", "start"]


def test_a_kept_box_is_resumed_after_a_restart_and_only_with_the_same_flags(kernel):
    (data := kernel.folder / "data.csv").write_text("1\n")
    create = "%sandbox create --keep --name work --push data.csv"
    kernel.ok(create)
    kernel.ok("%%sandbox python\nn = 7\n!echo mine > result")
    data.write_text("2\n")
    with Kernel(kernel.folder) as later:
        assert "kept box from before" in later.ok(create)
        assert later.ok("%%sandbox python\nprint(n)\n!cat data.csv") == "7\n2\n"
        error, outputs = later.run(f"{create} -e A=1")
        assert (error, "--replace" in text_of(outputs)) == ("Conflict", True)
        assert later.run(f"{create} --memory lots --replace")[0] == "InvalidArgument"
        assert Snapshot.list() == []
        name = saved_name(later.ok(f"{create} -e A=1 --replace"))
        assert later.ok("%%sandbox\nls") == "data.csv\n"
        later.ok(f"%sandbox create --snapshot {name}")
        assert later.ok("%%sandbox\ncat result") == "mine\n"


def test_a_kept_box_is_not_resumed_with_a_secret_that_is_wider_than_asked(kernel):
    (kernel.folder / "keys").write_text("KEY=a-dummy-value\n")
    secret = '[secrets.KEY]\nhosts = ["a.test"]\nfile = "keys"\n'
    (settings := kernel.folder / "box.toml").write_text(secret)
    create = "%sandbox create --keep --name work --config box.toml"
    kernel.ok(create)
    assert "kept box from before" in kernel.ok(create)
    for limit in 'paths = ["/a"]', 'methods = ["GET"]', "exclusive = true":
        settings.write_text(secret + limit)
        assert kernel.run(create)[0] == "Conflict", limit


def test_no_command_discards_a_file_without_saying_how_to_get_it(kernel):
    kernel.ok("%sandbox create\n%sandbox snapshot empty")
    assert "saved" not in kernel.ok("%sandbox rollback\n%sandbox create\n%sandbox close")
    kernel.ok("import sandlot; mine = sandlot.Sandbox.create()\n%sandbox use mine")
    for number, command in enumerate(["close", "create", "rollback empty", "close"]):
        kernel.ok(f"%%sandbox\necho {number} > /tmp/result")
        said = kernel.ok(f"%sandbox {command}")
        kernel.ok(re.search(r"Fetch it: (.*)", said)[1])
        assert (kernel.folder / saved_name(said) / "result").read_text() == f"{number}\n"


def test_no_command_is_offered_in_which_ipython_would_run_a_files_name(kernel):
    kernel.ok("%%sandbox\ntouch '{print(6 * 7)}' '$name'")
    assert re.findall(r"(?m)^  [\w ]+: [!%].*", said := kernel.ok("%sandbox close")) == [
        f"  Start a box from it: %sandbox create --snapshot {saved_name(said)}"
    ]


@pytest.mark.parametrize("in_time", [True, False])
def test_a_restart_saves_files_even_if_the_snapshot_takes_too_long(kernel, in_time):
    kernel.ok("%%sandbox\nmkdir .git; echo mine | tee result > .git/config")
    if not in_time:
        kernel.ok("import os, sandlot; sandlot.Sandbox.snapshot = lambda *_, **__: os.kill(os.getpid(), 15)")
    kernel.manager.shutdown_wait_time = 120
    kernel.manager.restart_kernel()
    said = command_line.sandlot("snapshots").stderr.decode()
    copies = [Path(folder, "workspace") for folder in re.findall(r"in the folder (.*)", said)]
    files = [{file.name: file.read_text() for file in folder.iterdir()} for folder in copies]
    assert (len(Snapshot.list()), files) == ((1, []) if in_time else (0, [{"result": "mine\n"}]))
