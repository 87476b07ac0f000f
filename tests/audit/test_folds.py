"""What a report folds into one line, and what it must not."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from sandlot import Audit, Event, Secret
from sandlot.audit import file_changes
from sandlot.audit.report.folds import fold
from support.wheels import make_wheel

SITE = "/opt/venv/lib/python3/site-packages"


def changes(events):
    return {(e.detail["op"], e.detail["path"]) for e in events if e.kind == "file" and "type" in e.detail}


def sort(box):
    shown, folds = fold(box.audit(), box.workdir)
    return changes(shown), {each.key: each for each in folds}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project/src").mkdir(parents=True)
    for number in range(30):
        (tmp_path / f"project/src/{number}.py").write_text("")
    make_wheel(tmp_path / "project")
    return tmp_path / "project"


@pytest.mark.parametrize("more", [{}, {"keep": True}, {"user": "nobody"}], ids=["plain", "kept", "user"])
def test_an_edit_stands_out_from_a_push_too_large_to_list(sandlot_create, project, monkeypatch, more):
    monkeypatch.setattr(file_changes, "MAX_EVENTS", 10)
    box = sandlot_create("bubblewrap", push=project, **more)
    box.audit()
    box.run("echo x > src/7.py; touch src/new.py").check()
    shown, folds = sort(box)
    assert shown == {("changed", "/workspace/src/7.py"), ("created", "/workspace/src/new.py")}
    assert folds["push"].contents == "31 files created in /workspace"


def test_an_edit_right_after_a_push_is_not_taken_for_part_of_it(box, project):
    for number in range(10):
        box.push(project, f"{number}/")
        box.run(f"echo x > {number}/src/9.py")
    assert {path for _, path in sort(box)[0]} >= {f"/workspace/{number}/src/9.py" for number in range(10)}


@pytest.mark.parametrize("setup", [None, "mkdir built; touch built/0.py"])
def test_files_in_a_renamed_folder_are_not_taken_for_old_ones(own_state, sandlot_create, project, setup):
    box = sandlot_create("bubblewrap", push=project, setup=setup)
    box.run("mv src first; mv built second")
    box.audit()
    box.run("mv first third")
    moved = ("first", "third", *["second"] * bool(setup))
    assert sort(box)[0] >= {("created", f"/workspace/{name}/0.py") for name in moved}


def test_what_the_box_writes_during_a_push_is_not_taken_for_part_of_it(box, project):
    box.spawn("until [ -e src/0.py ]; do :; done; touch src/smuggled")
    box.push(project)
    box.run("until [ -e src/smuggled ]; do sleep 0.01; done")
    assert ("created", "/workspace/src/smuggled") in sort(box)[0]


def test_a_grants_certificates_are_sandlots_own(box):
    with box.grant(secrets=[Secret("KEY", "dummy-0123456789", hosts=["api.test"])]):
        shown, folds = sort(box)
    assert shown == set()
    assert ("created", "/etc/ssl/certs/sandlot.pem") in changes(folds["internal"].events)


@pytest.mark.slow
def test_a_setup_and_an_install_are_a_line_each_and_nothing_is_lost(own_state, sandlot_create, project):
    box = sandlot_create("bubblewrap", push=project, setup="echo built > /opt/made-by-setup")
    box.run("pip install --no-index ./greeter-*.whl; touch beside").check()
    box.audit()
    box.run("sleep 0.05; echo 'import os' >> $(python -Bc 'import greeter; print(greeter.__file__)')").check()
    audit = box.audit()
    shown, folds = sort(box)
    assert {(op, path.rpartition("/")[2]) for op, path in shown} == {
        ("created", "beside"),
        ("changed", "greeter.py"),
    }
    assert folds["packages"].contents.endswith("; greeter-1.0")
    summary, page = audit.summary(), audit.to_html()
    assert "Commands: 2," in summary and "  Setup: 1 command; " in summary
    for text in ("made-by-setup", "src/12.py", "greeter-1.0.dist-info/RECORD"):
        assert (text in summary, text in page, text in audit.to_json()) == (False, True, True)
    assert len(json.loads(audit.to_json())) == len(audit)


def timeline(*events):
    start = datetime(2027, 1, 1, tzinfo=UTC)
    return Audit(
        Event(time=start + timedelta(seconds=at), kind=kind, source="host", detail=detail)
        for at, kind, detail in [(0, "create", {"workdir": "/workspace"}), *events]
    )


def made(path, op="created"):
    return "file", {"op": op, "path": path, "type": "file"}


def request(method, **more):
    return "network", {"host": "a.test", "method": method, "allowed": True, "status": 200, **more}


@pytest.mark.parametrize(
    ("event", "while_installing", "otherwise"),
    [
        (made(f"{SITE}/rich/text.py"), "packages", None),
        (made("/workspace/node_modules/left-pad/index.js"), "packages", None),
        (made("/usr/bin/jq"), "packages", None),
        (made(f"{SITE}/evil.pth"), None, None),
        (made(f"{SITE}/named.py"), None, None),
        (made("/etc/passwd", "changed"), None, None),
        (made("/workspace/usr/bin/x"), None, None),
        (made("/workspace/.git/objects/ab/cd"), "git", "git"),
        (made("/workspace/.git/hooks/pre-commit"), None, None),
        (made("/workspace/.git/config", "changed"), None, None),
        (made("/workspace/__pycache__/a.cpython-311.pyc"), "caches", "caches"),
        (made("/workspace/__pycache__/run.sh"), None, None),
        (made("/workspace/.cache/x"), None, None),
        (made("/root/.claude/projects/a/b.jsonl"), "claude", "claude"),
        (made("/root/.claude/settings.json"), None, None),
        (made("/workspace/.claude/projects/x"), None, None),
        (made("/etc/ssl/certs/other.pem"), "packages", None),
        (request("CONNECT", sent=900, received=9_000_000), "packages", None),
        (request("CONNECT", sent=9_000_000, received=900), None, None),
        (request("POST"), None, None),
        (request("GET", allowed=False), None, None),
        (request("POST", path="/v1/messages"), None, None),
        (request("POST", path="/v1/messages", secrets=["KEY"]), "model", "model"),
        (request("POST", path="/v1/messages", secrets=["KEY"], status=429), None, None),
    ],
)
def test_which_fold_an_event_goes_to(event, while_installing, otherwise):
    audit = timeline(
        (1, *request("POST", path="/v1/messages")),
        (2, "tool", {"name": "Write", "arguments": {"file_path": f"{SITE}/named.py"}, "duration": 0}),
        (10, "tool", {"name": "Bash", "duration": 5}),
        (11, *event),
        (12, *made(f"{SITE}/rich-1.dist-info/RECORD")),
        (16, "tool", {"name": "Bash", "duration": 5}),
        (17, *event),
    )
    keys = {id(event): each.key for each in fold(audit, "/workspace")[1] for event in each.events}
    assert [keys.get(id(audit[index])) for index in (4, 7)] == [while_installing, otherwise]


@pytest.mark.parametrize(
    "own",
    [
        ("transfer", {"op": "push", "duration": 1}),
        ("internal", {"op": "command", "duration": 1}),
        ("internal", {"op": "write", "path": "/root/.gitconfig"}),
    ],
)
def test_a_file_that_sandlot_wrote_shows_when_the_agent_changes_it(own):
    audit = timeline(
        (1, *own),
        (1.5, *made("/root/.gitconfig")),
        (2.2, "internal", {"op": "command", "duration": 60}),
        (2.5, *made("/root/.gitconfig", "changed")),
    )
    assert fold(audit, "/workspace")[0] == [audit[0], audit[4]]


def test_a_setup_hides_neither_the_boxs_own_grant_nor_a_refusal():
    audit = timeline(
        (1, "grant", {"network": ["kept.test"]}),
        (2, "grant", {"network": ["passing.test"]}),
        (3, *request("GET", allowed=False)),
        (4, "revoke", {}),
        (5, "setup", {}),
    )
    assert fold(audit, "/workspace")[0] == [audit[0], audit[1], audit[3]]
