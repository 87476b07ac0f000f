"""The code blocks of the README and the manual, on real boxes.

A page needs no test of its own: `test_any_other_page` runs it. One here gives a page the files and keys
that it takes for granted, and looks at what came of it. `swap` and `take` mark all that does not run as
it is written, apart from the lines that install sandlot.
"""

import asyncio
import contextlib
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import sysconfig
import tomllib
import webbrowser
from pathlib import Path

import pytest

import sandlot
from sandlot import Sandbox, Secret
from sandlot.providers.local.jail import find_bwrap
from sandlot.state import box_records
from sandlot_testing.conformance._base import eventually
from support import command_line, git_repositories, manual
from support.manual import ROOT, UNFORMATTED
from support.manual_world import World
from support.offline import run_offline

pytestmark = pytest.mark.slow
TOKEN = "a-dummy-token-0123456789"
FORMATTED = 'colour = "red"  # TODO\n'
_MACHINES_NETWORK = {k: v for k, v in os.environ.items() if re.search("(?i)_proxy$|ssl_cert", k)}
_tested = set()


@contextlib.contextmanager
def visit(page, folder):
    blocks = [block for block in manual.local_blocks() if block.page == page]
    with manual.reading(blocks, folder) as reader, World(folder, reader.patch) as world:
        try:
            yield reader, world
        finally:
            for record in Sandbox.list():
                Sandbox.remove(record.id)


def follows(page, *, offline=False):
    """Makes a test of a function of a `Reader` and a `World`. `offline` gives it a network of its own."""
    _tested.add(page)

    def decorate(check):
        def test(own_state, tmp_path):
            if offline:
                program = f"from docs import test_docs; test_docs.{check.__name__}.here({str(tmp_path)!r})"
                env = {"PYTHONPATH": str(ROOT / "tests"), "SANDLOT_AUTO": "bubblewrap"}
                run_offline(program, cwd=tmp_path, home=tmp_path, env=env)
            else:
                here(tmp_path)

        def here(folder):
            with visit(page, Path(folder)) as (reader, world):
                check(reader, world)

        test.here = here
        return test

    return decorate


def git(folder, *arguments):
    who = ["-c", "user.name=Someone", "-c", "user.email=someone@example.com"]
    subprocess.run(["git", *who, *arguments], cwd=folder, check=True, capture_output=True)


@follows("commits.md")
def test_commits(reader, world):
    git = "git -c user.name=A -c user.email=a@example.com"
    git_repositories.sh("my-project", f"git init -q; git add .; {git} commit -qm First")
    reader.follow()
    assert (
        git_repositories.sh("my-project", "git diff --name-only agent/notes agent/todo")
        == "NOTES.md\nTODO.md\n"
    )


@follows("README.md")
def test_readme(reader, world):
    from support.filings import DECOYS, OLDER, write_pdf

    for script in ("scripts/demo", "scripts/test"):
        exists = f"test -x {shlex.quote(str(ROOT / script))} #"
        reader.swap(script, exists, because="It installs all anew. test_demo.py runs the demo.")
    reader.swap(
        "sandlot claude .", "sandlot claude my-project -p 'List primes.'", because="It has no terminal."
    )
    reader.follow("sandlot", "install", "connect-an-agent", "review-what-it-did")
    assert "\n42\n" in reader.printed and "\nLinux sandlot " in reader.printed
    assert world.primes_seen() == 3
    assert Path("my-project/app.py").read_text() == UNFORMATTED.replace("colour", "color")

    # In this process, which has imported the frameworks already.
    python, script, *arguments = shlex.split(reader.take("sh"))
    write_pdf("FILING.pdf", [DECOYS, OLDER])
    reader.patch.syspath_prepend((ROOT / script).parent)
    reader.patch.setattr(sys, "argv", [script, *arguments])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(ROOT / script), run_name="__main__")
    assert (python, ended.value.code) == (".venv/bin/python", 0)
    assert "Pear Computer" in Path("report.md").read_text()
    reader.follow()


@follows("anthropic.md")
def test_anthropic(reader, world):
    reader.follow()
    assert "229" in reader.printed and "hello world" in reader.printed


@follows("api.md")
def test_api(reader, world):
    tree, parents, drawn = reader.take("text", section="errors"), [Exception], set()
    for branches, names in re.findall(r"^(\W*)(\w+(?:, \w+)*)", tree, re.MULTILINE):
        del parents[len(branches) // 4 + 1 :]
        errors = [getattr(sandlot, name) for name in names.split(", ")]
        assert all(parents[-1] in error.__bases__ for error in errors), names
        parents.append(errors[0])
        drawn.update(errors)
    public = [getattr(sandlot, name) for name in sandlot.__all__]
    assert drawn == {each for each in public if isinstance(each, type) and issubclass(each, Exception)}
    reader.follow()


@follows("architecture.md")
def test_architecture(reader, world):
    diagram = reader.take("text")
    assert all(hasattr(sandlot, name) for name in re.findall(r"\w*Sandbox", diagram))
    reader.follow()


@follows("audit.md")
def test_audit(reader, world):
    reader.follow()
    assert reader.failures.pop().refusals


# Its last block starts Claude's CLI on the host.
@follows("claude.md", offline=True)
def test_claude(reader, world):
    reader.patch.setenv("CLAUDE_CODE_TMPDIR", os.getcwd())
    Path("agent.py").write_text("import pandas; open('report.md', 'w').write(f'Made with {pandas.__name__}')")
    reader.follow()
    assert b"229" in reader["picture"] and "Made with pandas" in reader.printed
    assert world.primes_seen() == 2


@follows("claude-code.md")
def test_claude_code(reader, world):
    reader.patch.chdir("my-project")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(".", *arguments)
    reader.swap("sandlot claude .\n", "sandlot claude . -p 'List primes.'\n", because="It has no terminal.")
    reader.swap("sandlot review", "sandlot logs -f cart; sandlot review", because="A reader takes longer.")
    reader.follow()
    assert reader.printed.count("227\n229") == 2
    assert {record.name for record in Sandbox.list()} == {"claude-my-project", "cart", "search"}


@follows("claude-background.md")
def test_claude_background(reader, world):
    reader.follow()
    assert "ResultMessage" in reader.printed and "227\n229" in reader.printed and Sandbox.list() == []


@follows("cli.md")
def test_cli(reader, world):
    github = world.site("api.github.com")
    reader.patch.setenv("GH_TOKEN", TOKEN)
    reader.patch.chdir("my-project")
    Path("data.csv").write_text("tea\ncake\ntea\n")
    message = reader.take("text")
    reader.follow()
    Path(".gitignore").write_text("models/\n")
    said = command_line.sandlot("run", "--push", ".", "mkdir models; echo 1 > models/m.pkl").stderr.decode()
    assert manual.shows(message, said), said
    for line in ("42\n", f"+{FORMATTED}", "2 tea\n", f"app.py:{UNFORMATTED}"):
        assert line in reader.printed
    assert github.header("Authorization") == f"Bearer {TOKEN}"
    assert Sandbox.list() == []


@follows("compose.md")
def test_compose(reader, world):
    Path("compose.yaml").write_text(reader.take("yaml"))
    reader.follow()
    assert reader.printed.split() == ["hello", "/app", "None"]


@follows("config.md")
def test_config(reader, world):
    import typer

    reader.follow()
    for folder in ("datasets", "projects"):
        (Path.home() / folder).mkdir()
    reader.patch.setenv("GH_TOKEN", TOKEN)
    sandlot.config.default_path().with_name("keys.env").write_text(f"HF_TOKEN={TOKEN}\n")
    (app := typer.Typer()).command()(reader["hello"])
    with contextlib.redirect_stdout(open("said", "w")) as said, said:
        app(["--name", "there", "--env", "A=1"], standalone_mode=False)
    assert Path("said").read_text() == "hello there\n\n"


@follows("deepagents.md")
def test_deepagents(reader, world):
    Path("data").mkdir()
    # deepagents-code needs another Python. test_deepagents_code.py gives it such a file.
    entry = tomllib.loads(reader.take("toml"))["sandboxes"]["providers"]["sandlot"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert entry["class_path"] == project["entry-points"]["deepagents_code.sandbox_providers"]["sandlot"]
    Sandbox.create(**entry["params"]).close()

    reader.follow()
    assert "229" in reader.printed and "229" in Path("plot.png").read_text()
    told = "".join(result for request in world.model.requests for result in request.tool_results)
    assert set(re.findall(r"Added: '(.*?)'.*?merge_fork", told)) == {"fix1.txt", "fix2.txt", "fix3.txt"}
    assert "Ticket 7" in reader.printed
    assert Sandbox.list() == []


@follows("getting-started.md")
def test_getting_started(reader, world):
    reader.follow()
    assert Path("hello/greet.py").read_text() == 'print("Hello, world")\n'
    assert world.primes_seen() == 1 and "created /workspace/primes.txt" in reader.printed
    assert Sandbox.list() == []


@follows("kept.md")
def test_kept(reader, world):
    reader.follow("keeping-a-box")
    assert "Directory listing" in reader.printed and Sandbox.list() == []

    secret = Secret("GITHUB_TOKEN", "an-earlier-token-0123456789", ["github.com"])
    with Sandbox.create(keep=True, name="research", secrets=[secret]) as box:
        box.files.write("notes.txt", "kept")
    os.kill(box_records.look_up(box.id)["pid"], signal.SIGKILL)
    assert eventually(lambda: Sandbox.list()[0].state == "stopped", 60)
    reader.patch.setenv("GITHUB_TOKEN", TOKEN)
    reader.follow()
    with reader["box"] as box:
        assert box.files.read_text("notes.txt") == "kept"


@follows("langchain.md")
def test_langchain(reader, world):
    reader.follow()
    assert "229" in reader.printed


@follows("pydantic-ai.md")
def test_pydantic_ai(reader, world):
    reader.follow()
    assert reader["bash"] and world.primes_seen() and Sandbox.list() == []


@follows("openai-agents.md")
def test_openai_agents(reader, world):
    from agents import OpenAIProvider
    from agents.testing import assistant_message

    from support.sandbox_agents import run, script

    done = [assistant_message("Done.")]
    model = script(run("python -m unittest", workdir="project"), done, run("echo Tested. > NOTES.md"))
    reader.patch.setattr(OpenAIProvider, "get_model", lambda *_: model)
    reader.patch.delenv("XDG_STATE_HOME", raising=False)
    reader.follow()
    assert "Ran 1 test" in str(model.calls[1].input) and Sandbox.list() == []


# It listens on a fixed port.
@follows("mcp.md", offline=True)
def test_mcp(reader, world):
    serve = """sandlot mcp --http &
        until code=$(curl -so /dev/null -w '%{http_code}' http://127.0.0.1:8765/mcp)
        do kill -0 $!; sleep .2; done
        kill $!; wait $!; test $code = 401 #"""
    reader.swap("sandlot mcp --http ", serve, because="It would serve for ever.")
    reader.follow("the-mcp-server")
    last = reader.printed[reader.printed.rindex('{\n  "mcpServers"') :]
    assert "--allow-write" in json.loads(last)["mcpServers"]["sandlot"]["args"]
    reader.follow()
    assert "http://127.0.0.1:8765/mcp" in reader.printed and "hello from the box" in reader.printed


@follows("network.md")
def test_network(reader, world):
    (repository := Path("private").absolute()).mkdir()
    (repository / "requirements.txt").write_text("pandas\n")
    for command in ("init", "add .", "commit -m first", "update-server-info"):
        git(repository, *command.split())

    def serve(request):
        file = repository / ".git" / request.path.removeprefix("/you/private/").partition("?")[0]
        if "Authorization" not in request.headers or request.login != f"x:{TOKEN}":
            request.answer(status=401, WWW_Authenticate="Basic")
        else:
            request.answer(*([file.read_bytes()] if file.is_file() else [b"", 404]))

    world.site("github.com", serve)
    reader.patch.setenv("GITHUB_TOKEN", TOKEN)
    reader.follow("network-access-and-secrets")
    assert "Successfully installed pandas" in reader["box"].audit().of("command")[-1].detail["output"]
    reader.follow()
    denied, unlisted = reader.failures.pop(), reader.failures.pop()
    assert "deny list" in denied.refusals[0] and "--allow" in unlisted.refusals[0]


@follows("computer.md")
def test_computer(reader, world):
    reader.follow()
    assert "no systemd" in reader.failures.pop().hint


@follows("notebooks.md")
def test_notebooks(reader, world):
    cells = [reader.take("ipython") for _ in range(2)]
    reader.follow()
    program = (
        "import sys, IPython; shell = IPython.InteractiveShell.instance()\n"
        "for cell in sys.argv[1:]: shell.run_cell(cell).raise_error()"
    )
    assert b"hello from /workspace" in subprocess.check_output([sys.executable, "-c", program, *cells])


@follows("ports.md")
def test_ports(reader, world):
    urls = []

    def lists_the_folder():
        # Not urlopen, which would remember this test's proxy.
        return b"Directory listing" in subprocess.check_output(["curl", "-s", *urls], timeout=60)

    def press_enter(_):
        assert eventually(lists_the_folder, 60)

    reader.patch.setattr(webbrowser, "open", urls.append)
    reader.patch.setattr("builtins.input", press_enter)
    reader.follow()
    assert len(urls) == 1 and "Directory listing" in reader.printed


@follows("python.md")
def test_python(reader, world):
    mounted = f"mounts={{'/site': {sysconfig.get_path('purelib')!r}}}, env={{'PYTHONPATH': '/site'}}"
    reader.swap('packages=["matplotlib"]', mounted, because="Installing it takes longer than all this file.")
    reader.follow()
    assert reader["png"].startswith(b"\x89PNG")


@follows("variables.md")
def test_variables(reader, world):
    site = sysconfig.get_path("purelib")
    mounted = f"mounts={{'/site': {site!r}}}, env={{'PYTHONPATH': '/site'}}"
    reader.swap('packages=["pandas"]', mounted, because="Installing it takes longer than all this file.")
    cells = [
        f"%load_ext sandlot_notebook\n%sandbox create --mount {site}:/site --env PYTHONPATH=/site",
        "import pandas; sales = pandas.DataFrame({'region': ['a', 'b'], 'amount': [1, 2]})",
        reader.take("ipython"),
        "assert (largest, totals.sum()) == ('b', 3)",
    ]
    reader.follow()
    assert reader.printed == "{'north': 165, 'south': 80}\n"
    program = (
        "import sys, IPython; shell = IPython.InteractiveShell.instance()\n"
        "for cell in sys.argv[1:]: shell.run_cell(cell).raise_error()"
    )
    subprocess.check_output([sys.executable, "-c", program, *cells])


@follows("simulated.md")
def test_simulated(reader, world):
    reader.follow()
    assert reader.printed == "5\n\n"


@pytest.mark.needs("apt-get")
@follows("packages.md")
def test_packages(reader, world):
    # The package comes from this machine's real mirror.
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "SSL_CERT_FILE"):
        reader.patch.delenv(name)
    for name, value in _MACHINES_NETWORK.items():
        reader.patch.setenv(name, value)
    reader.follow()
    assert "tree v" in reader.printed


@follows("snapshots.md")
def test_snapshots(reader, world):
    reader.follow()
    assert [snapshot.name for snapshot in sandlot.Snapshot.list() if snapshot.name] == ["good"]


@follows("merging.md")
def test_merging(reader, world):
    reader.follow()
    assert "Copied 1 file" in reader.printed


@follows("testing.md")
def test_testing(reader, world):
    reader.follow()
    with Sandbox.create() as box:
        reader["test_the_agent_can_count"](box)
    Path("tests").mkdir()
    for record in ("1", ""):
        reader.patch.setenv("RECORD", record)
        with Sandbox.create() as box:
            asyncio.run(reader["test_the_agent_finds_primes"](box))
    assert world.primes_seen() == 1


@follows("transfer.md")
def test_transfer(reader, world):
    reader.follow()
    assert Path("my-project/NOTES.md").exists() and Path("my-project/test_app.py").exists()
    assert Path("results/numbers.txt").read_text() == "1\n2\n3\n"
    assert Path("my-project/app.py").read_text() == FORMATTED


@follows("writing-a-provider.md")
def test_writing_a_provider(reader, world):
    for _ in range(2):
        text = reader.take("python")
        Path(text.split()[1]).write_text(text)
    # What pip would make of that part of a pyproject.toml.
    ((group, entries),) = tomllib.loads(reader.take("toml"))["project"]["entry-points"].items()
    (installed := Path("mine-1.dist-info")).mkdir()
    (installed / "METADATA").write_text("Name: mine\nVersion: 1\n")
    lines = [f"[{group}]", *(f"{name} = {where}" for name, where in entries.items())]
    (installed / "entry_points.txt").write_text("\n".join(lines))
    reader.patch.setenv("PYTHONPATH", os.getcwd())
    reader.patch.setenv("PATH", os.environ["PATH"] + os.pathsep + os.path.dirname(find_bwrap()))
    # The frameworks' plugins take seconds to load.
    reader.patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    reader.patch.setenv("PYTEST_PLUGINS", "sandlot_testing.plugin")
    reader.follow()
    assert re.search(r"= \d+ passed, \d+ deselected in ", reader.printed)


@pytest.mark.parametrize("page", sorted({block.page for block in manual.local_blocks()} - _tested))
def test_any_other_page(page, own_state, tmp_path):
    with visit(page, tmp_path) as (reader, _):
        reader.follow()
