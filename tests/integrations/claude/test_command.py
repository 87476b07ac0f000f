"""`sandlot claude`, with the real CLI in a real box. Only the model is scripted."""

import json
import os
import re
import signal
import subprocess
import threading

import pytest

from sandlot import Sandbox
from sandlot_testing import ScriptedModel, ToolCall
from sandlot_testing.conformance._base import eventually
from support import trees
from support.claude_command import KEY, Screen, bash, claude, environment, make_project, repeat, sent
from support.command_line import PIPES, SANDLOT, output, sandlot
from support.git_repositories import sh

FIX = {
    "file_path": "/workspace/stats.py",
    "old_string": "return ordered[middle]",
    "new_string": "return (ordered[middle] + ordered[~middle]) / 2",
}
COMMIT = "echo fixed > fix.txt; git add fix.txt; git commit -qm 'Fix it'"
BOX = "claude-stats"
MCP_SERVER = """
import json, sys
NOT_FOUND = {"code": -32601, "message": "No such method"}
results = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                   "serverInfo": {"name": "where", "version": "1"}},
    "tools/list": {"tools": [{"name": "host", "description": "Name", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": open("/proc/sys/kernel/hostname").read()}]},
}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        known = message["method"] in results
        reply = {"result": results[message["method"]]} if known else {"error": NOT_FOUND}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
"""


@pytest.fixture
def project(tmp_path, kept_state, git_home):
    return make_project(tmp_path / "stats")


def scripted(*turns):
    return ScriptedModel(turns, api_key=KEY)


def turns(model):
    """On a terminal the CLI also asks the model for a title."""
    return [request for request in model.requests if request.body.get("tools")]


def in_box(script, box=BOX):
    return output("exec", box, "--", script)


def names():
    return sorted(record.name for record in Sandbox.list())


class Gate:
    """A turn that waits until the test opens it."""

    def __init__(self, answer):
        self.reached, self.opened, self._answer = threading.Event(), threading.Event(), answer

    def __call__(self, request):
        if not request.body.get("tools"):
            return "A title"
        self.reached.set()
        assert self.opened.wait(100)
        return self._answer


def test_in_a_terminal_an_agent_fixes_a_test_and_its_branch_arrives(project, kept_state):
    (project / ".env").write_text(f"ANTHROPIC_API_KEY={KEY}\n")
    (project / ".git/info/exclude").write_text(".env\n")
    # The brackets keep this command from finding itself.
    search = "cat /proc/[0-9]*/{environ,cmdline} 2>&1 | grep -ac 'ant-d[u]mmy'"
    search += "; grep -rl 'ant-d[u]mmy' . ~ /tmp /etc"
    script = [
        bash("python -m unittest 2>&1 | tail -1"),
        ToolCall("Read", {"file_path": FIX["file_path"]}),
        ToolCall("Edit", FIX),
        bash("python -m unittest 2>&1 | tail -1; git commit -qam 'Average the two middle values'"),
        bash(f"{search}; echo $ANTHROPIC_API_KEY"),
        "It passes now.",
    ]
    before = sh(project, "git rev-parse HEAD; git status --short; cat .git/config stats.py")
    with scripted(*script) as model, Screen(environment(model), project) as terminal:
        terminal.see("Left out as likely secrets: '.env'")
        terminal.enter("Fix the failing test.")
        terminal.see("It passes now.")
        terminal.enter("/exit")
        terminal.expect(f"To resume it: sandlot claude {project} --name {BOX}")
        terminal.expect("Average the two middle values")
        terminal.expect("M stats.py")
        terminal.expect("Choose b, a, d or l")
        terminal.type("d\r")
        terminal.expect("+    return (ordered")
        terminal.expect("Choose b, a, d or l")
        terminal.type("b\r")
        assert (terminal.wait(), terminal.settings()) == (0, terminal.before)
    failed, _, _, passed, searched = (request.tool_results[0] for request in turns(model)[1:])
    assert (failed, passed) == ("FAILED (failures=1)", "OK")
    assert searched.startswith("0\nsandlot-placeholder-")
    assert {request.headers["x-api-key"] for request in model.requests} == {KEY}
    assert b"refused" not in terminal.screen

    branch = "claude/average-the-two-middle-values"
    assert (
        sh(project, f"git log --format=%ae:%s main..{branch}")
        == "a@example.com:Average the two middle values\n"
    )
    assert sh(project, "git rev-parse HEAD; git status --short; cat .git/config stats.py") == before
    sh(project, f"git merge -q {branch}; python -m unittest")
    # This has the box's disk, its record and its log.
    found = subprocess.run(["grep", "-rlsF", "-D", "skip", KEY, kept_state], capture_output=True, check=False)
    assert found.stdout == b""


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_AUTH_TOKEN"])
def test_a_token_needs_no_dialog_and_the_work_can_be_applied(project, variable):
    script = [bash(f"echo ${variable} > seen.txt"), "Written."]
    with scripted(*script) as model, Screen(environment(model, variable), project, "--", "Go.") as terminal:
        terminal.see("Written.")
        terminal.enter("/exit")
        terminal.expect("Choose")
        terminal.type("yes\r")
        terminal.expect("Choose")
        terminal.type("a\r")
        terminal.expect("sandlot undo")
        assert terminal.wait() == 0
    assert model.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in (project / "seen.txt").read_text()


def test_without_a_terminal_it_says_how_and_then_goes_on_where_it_was(project):
    script = [bash(COMMIT), "Done.", bash("cat fix.txt new.txt; ls"), repeat]
    with scripted(*script) as model:
        answer, said = claude(model, project, "-p", "Fix it.")
        assert answer == "Done."
        assert f"sandlot fetch {BOX} --branch claude/fix-it\n" in said
        assert f"sandlot apply {BOX}\n" in said
        assert sh(project, "git branch; git status --short") == "* main\n"

        output("stop", BOX)
        sh(project, "echo new > new.txt; rm test_stats.py")
        answer, _ = claude(model, "--", "-p", "Look.", cwd=project)
    assert answer.split() == ["fixed", "new", "fix.txt", "new.txt", "stats.py"]
    assert "Fix it." in sent(model.requests[-1])
    assert names() == [BOX]


@pytest.mark.slow
def test_the_projects_instructions_skills_and_servers_work(project):
    servers = {
        "where": {"command": "python", "args": ["server.py"]},
        "absent": {"command": "no-such-program"},
        "tracker": {"type": "http", "url": "https://mcp.example.com/mcp"},
    }
    files = {
        ".gitignore": ".claude/\nCLAUDE.local.md\n",
        "CLAUDE.md": "Always say MARMALADE.",
        "CLAUDE.local.md": "Never say QUINCE.",
        ".claude/skills/jam/SKILL.md": "---\nname: jam\ndescription: Makes DAMSON jam.\n---\nBoil it.\n",
        ".claude/settings.local.json": json.dumps({"env": {"ANTHROPIC_API_KEY": KEY}}),
        ".mcp.json": json.dumps({"mcpServers": servers}),
        "server.py": MCP_SERVER,
    }
    trees.write(project, files)
    with scripted(ToolCall("mcp__where__host"), repeat) as model:
        answer, said = claude(model, project, "-p", "Where?")
    assert answer == "sandlot"
    for word in ("MARMALADE", "QUINCE", "DAMSON", f"sandlot allow {BOX}"):
        assert word in sent(model.requests[0])
    assert "'tracker' is blocked" in said
    assert "'absent' needs 'no-such-program', which the box lacks" in said
    assert "'where'" not in said
    assert f"sandlot allow {BOX} mcp.example.com" in said
    assert in_box("ls .claude") == "skills"


@pytest.mark.slow
@pytest.mark.parametrize("leaving", ["\x1a", "\x1d" * 3, signal.SIGHUP, signal.SIGKILL])
def test_the_agent_goes_on_when_its_user_leaves_and_comes_back(project, leaving):
    gate = Gate(bash(COMMIT))
    with scripted(gate, "All done.") as model:
        with Screen(environment(model), project, "--", "Go.") as terminal:
            terminal.see("Go.")
            assert gate.reached.wait(60)
            terminal.type(leaving) if isinstance(leaving, str) else terminal.process.send_signal(leaving)
            if terminal.wait() != -signal.SIGKILL:
                assert (terminal.process.returncode, terminal.settings()) == (0, terminal.before)
                terminal.expect(f"Claude goes on in the box {BOX}")
        gate.opened.set()
        assert eventually(lambda: len(turns(model)) == 2)
        with Screen(os.environ, project) as terminal:
            terminal.see("All done.")
            terminal.enter("/exit")
            terminal.expect("Fix it")
            terminal.expect("Choose")
            terminal.type("\r")
            terminal.expect("It stays in the box.")
            assert terminal.wait() == 0
    assert sh(project, "git branch; git status --short") == "* main\n"
    with Sandbox.attach(BOX) as box:
        assert (box.info.network, box.info.secrets) == ("none", {})


@pytest.mark.slow
def test_several_work_on_one_repository_at_once(project):
    together = threading.Barrier(3)

    def work(request):
        together.wait(100)
        word = next(word for word in ("RED", "GREEN", "BLUE") if f"Paint it {word}" in sent(request))
        return bash(f"echo {word} > colour; git add .; git commit -qm {word}")

    with scripted(work, "Painted.") as model:
        assert "goes on" in claude(model, project, "-d", "-p", "Paint it RED")[1]
        commands = ([SANDLOT, "claude", project, "-p", f"Paint it {word}"] for word in ("GREEN", "BLUE"))
        running = [subprocess.Popen(command, env=environment(model), **PIPES) for command in commands]
        assert [each.communicate(timeout=150)[0] for each in running] == [b"Painted.\n"] * 2
        assert eventually(lambda: len(model.requests) == 6)
    assert names() == [BOX, f"{BOX}-2", f"{BOX}-3"]
    for name in names():
        output("fetch", name, "--branch", name)
    assert sorted(sh(project, f"git show {name}:colour") for name in names()) == [
        "BLUE\n",
        "GREEN\n",
        "RED\n",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "homecoming",
    [
        f"sandlot fetch {BOX} --branch work; git merge -q --no-ff -m Merge work",
        f"sandlot apply {BOX}; git add .; git commit -qm Applied",
    ],
)
def test_once_its_work_is_home_the_box_follows_the_host(project, homecoming):
    look = bash("git rev-parse HEAD; git status --short; cat fix.txt; ls")
    with scripted(bash(COMMIT), "Done.", look, repeat) as model:
        claude(model, project, "-p", "Fix it.")
        sh(project, homecoming.replace("sandlot", SANDLOT))
        sh(project, "echo better > fix.txt; git rm -q test_stats.py; git commit -qam Improve")
        answer, said = claude(model, project, "-p", "Look.")
    assert answer.split() == [sh(project, "git rev-parse HEAD").strip(), "better", "fix.txt", "stats.py"]
    assert "has no new work" in said


@pytest.mark.slow
def test_work_that_is_not_home_is_never_replaced(project):
    look = bash("git log -1 --format=%s; cat fix.txt")
    script = [
        bash(COMMIT),
        "Done.",
        look,
        repeat,
        bash("git merge -qX ours -m Merged host; cat fix.txt mine"),
        repeat,
    ]
    with scripted(*script) as model:
        claude(model, project, "-p", "Fix it.")
        sh(project, "echo mine | tee fix.txt > mine")
        answer, said = claude(model, project, "-p", "Look.")
        assert answer == "Fix it\nfixed"
        assert "changed 'fix.txt', so the box goes on without your latest changes" in said
        assert "git merge host" not in sent(model.requests[-1])

        sh(project, "git add .; git commit -qm Mine")
        answer, said = claude(model, project, "-p", "Go on.")
    assert answer.endswith("fixed\nmine")
    assert "Claude is told to merge yours" in said
    assert "git merge host" in sent(model.requests[4])


@pytest.mark.slow
def test_the_box_switches_branch_with_the_host_once_its_work_is_home(project):
    look = [bash("git branch --show-current; git status --short -uno; ls"), repeat]
    (project / ".untracked").write_text("The user's own.")
    with scripted(bash(COMMIT), "Done.", *look * 4) as model:
        claude(model, project, "-p", "Fix it.")
        sh(project, "git checkout -qb other; git rm -q test_stats.py; git commit -qm Remove")
        answer, said = claude(model, project, "-p", "Look.")
        assert answer.split() == ["main", "fix.txt", "stats.py", "test_stats.py"]
        assert "You have switched branch" in said

        output("fetch", BOX, "--branch", "work")
        assert b"no new work: you have fetched these changes" in sandlot("review", BOX).stderr
        for branch, files in (("other", []), ("work", ["fix.txt"]), ("main", [])):
            sh(project, f"git checkout -q {branch}")
            tests = ["test_stats.py"] * (branch != "other")
            assert claude(model, project, "-p", "Look.")[0].split() == [branch, *files, "stats.py", *tests]


@pytest.mark.slow
def test_commits_that_change_no_file_are_not_hidden_in_silence(project):
    with scripted(bash("git commit -q --amend -m Reworded"), "Done.", "Hello.") as model:
        claude(model, project, "-p", "Reword it.")
        sh(project, "echo more > more; git add .; git commit -qm More")
        said = claude(model, project, "-p", "Hi.")[1]
    output(*re.search(r"sandlot (fetch .* NAME)", said)[1].split())
    assert sh(project, "git log --format=%s NAME") == "Reworded\n"


def has_ended():
    with Sandbox.attach(BOX) as box:
        return not any(each.running and each.labels for each in box.processes())


@pytest.mark.slow
def test_the_answer_waits_for_a_user_who_was_away(project):
    with scripted(bash("nohup sleep 600 >/dev/null 2>&1 &"), "It is the median.") as model:
        said = claude(model, project, "-d", "-p", "Explain.", stdin=b"A piped LOG")[1]
        assert eventually(has_ended, 60)
        assert "A piped LOG" in sent(model.requests[0])
        output("stop", BOX)
        # It needs no key.
        assert output(*re.search(r"Get its answer: sandlot (.*)", said)[1].split()) == "It is the median."

        claude(model, project, "-d", "-p", "Hi.", "--", "--no-such-option")
        assert eventually(has_ended, 60)
        assert "unknown option" in claude(model, project, code=1)[1]
    command = [SANDLOT, "claude", project]
    again = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    assert "add -p PROMPT" in again.stderr


@pytest.mark.slow
def test_no_unread_answer_is_lost(project):
    gate = Gate("The first.")
    with scripted(gate, "The second.", "The third.") as model:
        # Under nohup, the command would inherit that a hang-up is to be ignored.
        command = ["env", "--default-signal=HUP", SANDLOT, "claude", project, "-p", "One."]
        with subprocess.Popen(command, env=environment(model), **PIPES) as closed:
            closed.stdin.close()
            assert gate.reached.wait(60)
            closed.send_signal(signal.SIGHUP)
            assert closed.wait(60) == 0
        gate.opened.set()
        assert eventually(has_ended, 60)
        output("stop", BOX)
        claude(model, project, "-d", "-p", "Two.")
        assert eventually(has_ended, 60)
        third, said = claude(model, project, "-p", "Three.")
        assert third == "The third."
        assert [claude(model, project)[0] for _ in range(2)] == ["The second.", "The first."]
        assert "2 unread answers" in said
    assert in_box("ls ~/.claude/sandlot-answers") == ""


@pytest.mark.slow
def test_a_piped_task_is_never_dropped(project):
    gate = Gate("Done.")
    with scripted(gate) as model:
        claude(model, project, "-d", stdin=b"The FIRST task")
        assert gate.reached.wait(60)
        assert "is running" in claude(model, project, "--name", BOX, stdin=b"Another", code=125)[1]
        gate.opened.set()
        assert claude(model, project)[0] == "Done."
        assert claude(model, project, "--new-conversation", "-p", stdin=b"The SECOND task")[0] == "Done."
    assert ["FIRST" in sent(model.requests[0]), "SECOND" in sent(model.requests[-1])] == [True, True]


@pytest.mark.slow
def test_stopping_the_box_says_how_to_go_on(project):
    with scripted("Hello.") as model, Screen(environment(model), project, "--", "Go.") as terminal:
        terminal.see("Hello.")
        output("stop", BOX)
        terminal.expect(f"The box {BOX} has stopped, and keeps its work. To go on: sandlot claude")
        assert (terminal.wait(), terminal.settings()) == (125, terminal.before)


@pytest.mark.slow
def test_a_subfolder_a_plain_folder_and_a_new_conversation(project, tmp_path):
    trees.write(project, {"docs/a.md": "a"})
    plain = trees.write(tmp_path / "other" / "stats", {"notes": "n"})
    with scripted(bash("pwd; git log --format=%s 2>&1 | cut -c-14; touch made"), repeat) as model:
        assert claude(model, project / "docs", "-p", "Hi.")[0] == "/workspace/docs\nAdd the median"
        assert claude(model, project / "docs", "--new-conversation", "-p", "Hi.")[0].startswith("/workspace")
        answer, said = claude(model, plain, stdin=b"Piped in.")
    assert answer == "/workspace\nfatal: not a g"
    assert "Piped in." in sent(model.requests[-1])
    assert f"sandlot apply {BOX}-2" in said
    assert "sandlot fetch" not in said


@pytest.mark.slow
def test_flags_reach_an_existing_box_or_are_refused(project):
    with scripted(bash("echo $A"), repeat, bash("echo $A"), repeat) as model:
        assert claude(model, project, "-e", "A=1", "--deny", "a.test", "-p", "Hi.")[0] == "1"
        assert claude(model, project, "-e", "A=2", "--allow", "b.test", "-p", "Hi.")[0] == "2"
        for flags in (["--deny", "c.test"], ["--allow", "none"], ["--min-isolation", "vm"]):
            assert "add --new" in claude(model, project, *flags, "-p", "Hi.", code=125)[1]
    with Sandbox.attach(BOX) as box:
        assert box.info.network == ("b.test",)


@pytest.mark.slow
def test_an_audit_of_programs_leaves_the_prompt_out(project):
    with scripted(bash("uname -m"), "Done.") as model:
        claude(model, project, "--audit", "processes", "-p", "A PRIVATE task")
    events = output("audit", BOX, "--json")
    assert '"uname"' in events and "PRIVATE" not in events


def test_ctrl_c_ends_an_agent_that_prints(project):
    gate = Gate("Too late.")
    with scripted(gate) as model:
        running = subprocess.Popen([SANDLOT, "claude", project, "-p", "Go."], env=environment(model), **PIPES)
        running.stdin.close()
        assert gate.reached.wait(60)
        running.send_signal(signal.SIGINT)
        running.stdin = None
        running.communicate(timeout=60)
        gate.opened.set()
    assert running.returncode == 130
    with Sandbox.attach(BOX) as box:
        assert not [each for each in box.processes() if each.running]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Fix the tests"], "is not a folder. A prompt goes after --"),
        ([".", "Fix the tests"], "go after --"),
        (["--model", "opus"], "go after --"),
        (["-p", "--output-format", "json"], "claude -- --output-format"),
        (["--rm"], "until `sandlot rm BOX`"),
        (["-it"], "Leave it out"),
        (["~"], "your whole home folder"),
        (["/"], "your whole home folder"),
        (["--", "-p", "Hi."], "claude setup-token"),
    ],
)
def test_a_mistake_makes_no_box(project, arguments, message):
    done = sandlot("claude", *arguments, cwd=project)
    assert (done.returncode, names()) == (125, [])
    assert message in done.stderr.decode()


def test_with_no_terminal_and_no_task_it_says_so(project):
    command = [SANDLOT, "claude", project]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    assert (done.returncode, names()) == (125, [])
    assert "add -p PROMPT" in done.stderr


def test_damaged_settings_that_name_a_gateway_are_not_passed_over(project, tmp_path):
    text = '{"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:1",}}'
    folder = trees.write(tmp_path / "config", {"settings.json": text})
    with scripted() as model:
        done = sandlot("claude", project, "-p", "Hi.", env=environment(model) | {"CLAUDE_CONFIG_DIR": folder})
    assert (done.returncode, names(), model.requests) == (125, [], [])
    assert b"settings.json is not valid JSON" in done.stderr


@pytest.mark.parametrize("path", [".claude/settings.json", ".claude/skills/a/run.sh", "deep/notes.txt"])
def test_a_file_with_the_key_in_it_is_refused(project, path):
    trees.write(project, {path: "\n" * 100_000 * path.startswith("deep") + KEY})
    with scripted() as model:
        said = claude(model, project, "-p", "Hi.", code=125)[1]
    assert f"'{path}' holds the value of ANTHROPIC_API_KEY" in said
    assert names() == []


@pytest.mark.slow
def test_the_key_is_kept_out_of_a_later_run_too(project):
    with scripted("Hello.", "Hello again.") as model:
        claude(model, project, "-p", "Hi.")
        sh(project, f"echo {KEY} > run.sh")
        assert "'run.sh' holds the value" in claude(model, project, "-p", "Hi.", code=125)[1]
        assert claude(model, project, "--exclude", "run.sh", "-p", "Hi.")[0] == "Hello again."
        sh(project, "git add run.sh; git commit -qm Run")
        assert "'run.sh' holds the value" in claude(model, project, "-p", "Hi.", code=125)[1]
    assert "run.sh" not in in_box("ls; git log --all --stat")
