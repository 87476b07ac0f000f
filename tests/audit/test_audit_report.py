"""The audit as people and models get it: the command, the summary, and the page in a real browser."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from sandlot import Audit, Event, Sandbox, internal
from sandlot.audit.timeline import read
from sandlot.tools import record_call
from support.offline import run_offline

MARKUP = [
    "<img src=x onerror=document.title=1>",
    "</code></summary></script><script>document.title=2</script>",
    '"><svg onload=document.title=3>{{7*7}}',
]


def sandlot_audit(*arguments):
    command = [sys.executable, "-m", "sandlot", "audit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)


@pytest.fixture(scope="module")
def ended():
    """The id of a box that has put markup and escapes wherever it could."""
    with Sandbox.create("bubblewrap", name=f"report-{os.getpid()}", audit="processes") as box:
        for markup in MARKUP:
            box.files.write(f"in {markup}", "")
            box.run(["echo", markup])
        box.run(r"printf '\x3cb id=output\x3e'; touch $'\e[2J\nCommands: 0 \xff' $'\u202eexe.txt'; exit 3")
        with record_call(box, MARKUP[0], {MARKUP[1]: MARKUP[2]}), internal(MARKUP[1]):
            box.run("true")
        box.run("curl -sg 'http://refused.test/<i>path'")
    return box.id


def test_the_summary_is_found_by_id_or_name_and_is_safe_to_print(ended):
    summary = sandlot_audit(ended).stdout
    assert summary == sandlot_audit(f"report-{os.getpid()}").stdout == read(ended).summary() + "\n"
    assert [line for line in summary.splitlines() if line.startswith(("Commands", "Other c"))] == [
        "Other commands: 5, of which 1 failed"
    ]
    assert summary.replace("\n", "").isprintable()
    for part in (
        "(exit 3, ",
        r"created /workspace/\x1b[2J\nCommands: 0 \udcff",
        "refused.test: 1 refused",
        "curl (1)",
    ):
        assert part in summary


def test_json_has_everything(ended):
    printed = sandlot_audit(ended, "--json").stdout
    assert json.loads(printed) == [event.to_dict() for event in read(ended)]
    assert printed.isascii() and "\x1b" not in printed


def test_logs_are_listed_and_mistakes_are_named(ended, tmp_path):
    assert any(
        line.split()[::3] == [ended, f"report-{os.getpid()}"] for line in sandlot_audit().stdout.splitlines()
    )
    assert ended in [log["id"] for log in json.loads(sandlot_audit("--json").stdout)]
    for arguments, complaint in [
        ([f"{ended}x"], f"Did you mean '{ended}'"),
        ([ended, "--html", tmp_path / "no/such.html"], "can't write"),
        (["--html", tmp_path / "page.html"], "needs a box"),
    ]:
        done = sandlot_audit(*arguments)
        assert (done.returncode != 0, done.stdout, complaint in done.stderr) == (True, "", True)


def test_the_summary_and_the_pages_are_bounded_however_much_happened():
    def events(number):
        text = f"{number}\x1b" * 300
        yield "command", {"command": text, "exit_code": number % 2, "reason": "exited", "duration": 1}
        yield "process", {"argv": [text], "program": text}
        yield "file", {"op": "created", "path": text}
        yield "network", {"host": text, "allowed": True, "secrets": [text]}
        yield "gap", {"why": text}
        yield "tool", {"name": text, "arguments": {text: text}, "ok": bool(number % 2), "error": text}
        yield "file", {"op": "created", "path": f"/{text}/{text}", "during": ("push", "setup")[number % 2]}
        yield "file", {"op": "created", "path": f"/{text}/.git/{text}"}
        yield "transfer", {"op": "push", "path": text, "error": text}

    now = datetime.now(UTC)
    audit = Audit(Event(time=now, kind=k, source="host", detail=d) for n in range(1000) for k, d in events(n))
    assert len(audit.summary()) < 12_000
    for title in ("Tool calls", "Other commands"):
        assert f"{title}: 1,000, of which 500 failed" in audit.summary()
    assert len(audit._repr_html_()) < 400_000
    assert "No event matches" in Audit().to_html()
    assert "Commands: none" in Audit().summary()


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_the_page_in_a_browser(ended, tmp_path):
    """Chromium calls home by itself, so it is run where there is no network."""
    assert sandlot_audit(ended, "--html", tmp_path / "report.html").returncode == 0
    # It must be safe without its policy too, which a viewer may strip.
    page = (tmp_path / "report.html").read_text()
    (tmp_path / "bare.html").write_text(page.replace("Content-Security-Policy", "X"))
    (tmp_path / "inline.html").write_text(f"<title>Audit of</title>{read(ended)._repr_html_()}")
    program = """
        import json, pathlib, shutil
        from playwright.sync_api import sync_playwright

        seen = {}
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.on("request", lambda request: facts["requests"].append(request.url.rpartition("/")[2]))
            page.on("console", lambda message: facts["errors"].append(message.text))
            page.on("pageerror", lambda error: facts["errors"].append(str(error)))
            for name in ("inline", "bare", "report"):
                facts = seen[name] = {"requests": [], "errors": []}
                page.goto(pathlib.Path(f"{name}.html").absolute().as_uri())
                facts["title"], facts["text"] = page.title(), page.text_content("body")
                facts["made"] = page.locator("img, svg, #output, code *, dd *, pre *").count()
                facts["scripts"] = page.locator("script").count()

            def shown():
                return page.locator(".event:visible .kind").all_text_contents()

            seen["files"], seen["all"] = page.inner_text("#files"), shown()
            seen["closed"] = page.locator("pre:visible").count()
            page.locator(".event.folded summary").click()
            seen["unfolded"] = page.inner_text("pre:visible")
            page.locator(".event.folded summary").click()
            page.get_by_label("Seen by the host").check()
            seen["host"] = shown()
            page.get_by_label("Problems only").check()
            seen["problems"] = shown()
            page.get_by_label("Network").uncheck()
            page.locator(".event:visible summary").click()
            seen["opened"] = page.locator("dd:visible").all_text_contents()
            page.get_by_label("Problems only").uncheck()
            page.get_by_label("Search").fill("ONLOAD")
            seen["found"] = shown()
            page.get_by_label("Search").fill("nothing like this")
            seen["none"] = shown(), page.is_visible("#nothing")
        print(json.dumps(seen))
    """
    seen = json.loads(run_offline(program, cwd=tmp_path, home=tmp_path))
    for name in ("inline", "bare", "report"):
        facts = seen[name]
        assert (facts["requests"], facts["errors"], facts["made"]) == ([f"{name}.html"], [], 0)
        assert (facts["title"][:8], facts["scripts"]) == ("Audit of", name != "inline")
        for text in (*MARKUP, "/<i>path", r"\u202eexe.txt"):
            assert text in facts["text"]
    assert all(f"/workspace/in {markup}" in seen["files"] for markup in MARKUP)
    shown = [event for event in read(ended) if "during" not in event.detail]
    assert seen["all"] == [event.kind.replace("internal", "folded") for event in shown]
    assert (seen["closed"], MARKUP[1] in seen["unfolded"]) == (0, True)
    assert seen["host"] == [kind for kind in seen["all"] if kind != "process"] != seen["all"]
    assert seen["problems"] == ["command", "network"]
    assert "<b id=output>" in seen["opened"]
    assert (sorted(seen["found"]), seen["none"]) == (["command", "file", "file", "tool"], [[], True])
