import os
import subprocess
import sys
import time

import pytest

from sandlot import InvalidArgument, SandlotError, Unavailable
from sandlot_demo import command
from sandlot_demo.walkthrough import choose_model, require_key, run_agent
from sandlot_demo.wirings import CLAUDE, DEEPAGENTS, WIRINGS, named
from sandlot_testing import Reply, ScriptedModel, ToolCall

PRIMES = [n for n in range(2, 230) if all(n % d for d in range(2, n))]
NO_DEEPAGENTS = "sys.modules['deepagents'] = None"
NO_CLAUDE = "sys.modules['claude_agent_sdk'] = None"


@pytest.fixture(params=[pytest.param(each, id=each.name, marks=pytest.mark.slow) for each in WIRINGS])
def wiring(request):
    return request.param


def cli(*arguments, env=None, first=""):
    code = f"import sys; {first}\nfrom sandlot.cli import main; main()"
    return subprocess.run(
        [sys.executable, "-c", code, "demo", *arguments],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        check=False,
    )


def tempting(url):
    """Settings that would send a request, or a secret, somewhere else."""
    places = ["ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_PROXY", "LANGSMITH_GATEWAY"]
    places += ["LANGSMITH_ENDPOINT", "LANGCHAIN_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"]
    places += ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"]
    keys = ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "LANGSMITH_API_KEY", "LANGSMITH_GATEWAY_API_KEY"]
    keys += ["CLAUDE_CODE_OAUTH_TOKEN"]
    return {
        **dict.fromkeys(places, url),
        **dict.fromkeys(keys, "private-dummy"),
        **dict.fromkeys(["LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2", "LANGCHAIN_TRACING"], "true"),
        **dict.fromkeys(["NO_PROXY", "no_proxy"], ""),
        **dict.fromkeys(["CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX"], "1"),
        "ANTHROPIC_CUSTOM_HEADERS": "x-extra: private-dummy",
    }


@pytest.mark.slow
def test_the_demo_finds_the_primes_in_both_wirings_and_calls_nobody():
    with ScriptedModel([]) as elsewhere:
        done = cli(env=tempting(elsewhere.url))
    assert (done.returncode, done.stderr, elsewhere.requests) == (0, "", [])
    shown = " ".join(done.stdout.replace("│", " ").split())
    found = ["$ python primes.py", " ".join(map(str, PRIMES)), f"2 to 229. They add up to {sum(PRIMES):,}."]
    steps = ["Wiring deepagents", "scripted, not Claude", "bubblewrap", "write_file primes.py", *found]
    steps += ["Now the other wiring", "Wiring claude", "Write primes.py", "Bash", *found]
    steps += ["$ printenv ANTHROPIC_API_KEY", "sandlot-placeholder-", f"I was sent {elsewhere.api_key}"]
    for step in steps:
        assert step in shown
        shown = shown.partition(step)[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "first", "runs", "words"),
    [
        ([], NO_DEEPAGENTS, "claude", "'.[deepagents]'"),
        ([], NO_CLAUDE, "deepagents", "'.[claude]'"),
        (["--provider", "subprocess"], "", "deepagents", "Use --provider bubblewrap"),
    ],
)
def test_a_wiring_that_cannot_run_is_skipped_in_one_line(arguments, first, runs, words):
    done = cli(*arguments, first=first)
    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (0, "")
    assert [line.split()[1] for line in lines if line.startswith("Wiring")] == [f"{runs}:"]
    assert "50 primes, from 2 to 229" in done.stdout
    assert "the other wiring" not in done.stdout
    assert "skipped" in lines[-1] and words in lines[-1]


@pytest.mark.parametrize(
    ("names", "meant"),
    [(["tool-backend", "backend", "Tools"], DEEPAGENTS), (["agent_in_the_box", "in-box", "Claude"], CLAUDE)],
)
def test_a_wiring_has_several_names(names, meant):
    assert {named(name) for name in names} == {meant}


def test_nothing_from_the_environment_reaches_the_scripted_model(box, wiring, monkeypatch):
    seen = []
    with ScriptedModel([]) as elsewhere:
        for name, value in tempting(elsewhere.url).items():
            monkeypatch.setenv(name, value)
        run_agent(
            box, "Go.", wiring=wiring, script=[lambda request: seen.append(request) or "Done."], model=None
        )
    (request,) = seen
    assert "private-dummy" not in f"{request.headers} {request.body}"
    assert elsewhere.requests == []
    assert os.environ["ANTHROPIC_API_KEY"] == "private-dummy"


def test_the_answer_comes_from_what_the_box_printed(wiring, monkeypatch, capsys):
    monkeypatch.setattr(command, "_PROGRAM", "print(3, 5, 11)")
    command.demo(wiring.name)
    shown = capsys.readouterr().out
    assert "3 primes, from 3 to 11. They add up to 19." in shown
    assert shown.count("Wiring") == 1


def test_a_program_that_fails_is_not_a_success(wiring, monkeypatch):
    monkeypatch.setattr(command, "_PROGRAM", "print(2); raise SystemExit(3)")
    with pytest.raises(SandlotError, match=r"primes\.py failed in the box"):
        command.demo(wiring.name)


def test_steps_are_shown_while_the_agent_is_still_working(box, wiring, capsys):
    def look(_):
        shown, deadline = "", time.monotonic() + 20
        while "42" not in shown and time.monotonic() < deadline:
            time.sleep(0.01)
            shown += capsys.readouterr().out
        return shown

    script = [Reply("Starting.", [wiring.run("expr 6 \\* 7")]), look]
    shown = run_agent(box, "Go.", wiring=wiring, script=script, model=None)
    assert shown.index("Starting.") < shown.index("expr 6") < shown.index("42")


@pytest.mark.slow
def test_text_from_the_box_and_the_model_stays_text(box, capsys):
    nasty = "[red]a[/b] :smile: \x1b]0;t\x07"
    calls = [
        ToolCall("write_file", {"file_path": "[b]\x1b.py", "content": nasty}),
        ToolCall("execute", {"command": f"echo '{nasty}'"}),
        ToolCall("grep", {"pattern": "\x9b[/b]"}),
    ]
    run_agent(box, "Go.", wiring=DEEPAGENTS, script=[Reply(nasty, calls), "Done."], model=None)
    shown = capsys.readouterr().out
    assert not set("\x1b\x07\x9b") & set(shown)
    assert shown.count(r"[red]a[/b] :smile: \x1b]0;t\x07") == 4
    assert r"write_file [b]\x1b.py" in shown


def test_a_model_name_is_refused_while_the_model_is_scripted():
    with pytest.raises(InvalidArgument, match="--model needs --live"):
        choose_model(live=False, model="claude")


def test_a_missing_key_is_named(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", " ")
    with pytest.raises(Unavailable, match="Set ANTHROPIC_API_KEY"):
        require_key()


@pytest.mark.parametrize(
    ("arguments", "first", "words"),
    [
        (["--wiring", "deepagents"], NO_DEEPAGENTS, "'.[deepagents]'"),
        (["--wiring", "deepagents"], "sys.modules['langchain_anthropic'] = None", "'.[deepagents]'"),
        (["--wiring", "claude"], NO_CLAUDE, "'.[claude]'"),
        ([], f"{NO_DEEPAGENTS}; {NO_CLAUDE}", "'.[claude]'"),
        (["--wiring", "claude", "--provider", "subprocess"], "", "Use --provider bubblewrap"),
        (["--wiring", "sideways"], "", "must be deepagents or claude"),
        (["--provider", "nowhere"], "", "nowhere"),
    ],
)
def test_a_failure_is_one_line(arguments, first, words):
    done = cli(*arguments, first=first)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert words in line


def test_listing_the_command_imports_no_framework():
    code = "import sys, sandlot_demo.command; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    frameworks = {"anthropic", "claude_agent_sdk", "deepagents", "langchain_core", "langsmith", "pydantic"}
    assert not frameworks & set(loaded.split())
