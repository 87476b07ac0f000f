"""What a deep agent's model sees of the paths that `grep` and `glob` skip."""

import asyncio

import pytest
from deepagents import create_deep_agent
from deepagents.backends import CompositeBackend, FilesystemBackend

from sandlot_deepagents import SandlotBackend
from sandlot_testing import Reply, ScriptedModel, ToolCall
from support.chat import TASK, chat

NOTE = (
    "\n\n[These are ignored, and were not searched: /workspace/.git/, /workspace/lib/. "
    "To search one, give it as the path.]"
)


@pytest.fixture
def backend(box):
    box.run("echo lib > .gitignore; mkdir .git lib; echo pin | tee lib/a.js .git/b; echo top > a.py").check()
    return SandlotBackend(box)


def seen(backend, *calls, sync=True):
    with ScriptedModel([Reply("", list(calls)), "Done."]) as model:
        agent = create_deep_agent(chat(model.url), backend=backend)
        agent.invoke(TASK) if sync else asyncio.run(agent.ainvoke(TASK))
    return list(model.requests[1].tool_results)


@pytest.mark.parametrize("sync", [True, False])
def test_each_empty_search_says_what_it_skipped(backend, sync):
    assert seen(
        backend,
        ToolCall("grep", {"pattern": "pin"}),
        ToolCall("grep", {"pattern": "top"}),
        ToolCall("glob", {"pattern": "*.js"}),
        ToolCall("grep", {"pattern": "pin", "path": "/workspace/lib/"}),
        ToolCall("glob", {"pattern": "lib/*.js"}),
        sync=sync,
    ) == [
        "No matches found" + NOTE,
        "/workspace/a.py",
        "No files found" + NOTE,
        "/workspace/lib/a.js",
        "['/workspace/lib/a.js']",
    ]


def test_deepagents_own_hint_stays(backend):
    (result,) = seen(backend, ToolCall("grep", {"pattern": "pin|nail"}))
    assert "not regex" in result
    assert result.endswith(NOTE)


def test_other_routes_are_still_searched(backend, tmp_path):
    (tmp_path / "memories").mkdir()
    (tmp_path / "memories/note.md").write_text("pin")
    routes = {"/memories/": FilesystemBackend(tmp_path / "memories", virtual_mode=True)}
    calls = ToolCall("grep", {"pattern": "pin"}), ToolCall("glob", {"pattern": "*.md"})
    assert all("/memories/note.md" in result for result in seen(CompositeBackend(backend, routes), *calls))


def test_to_a_program_an_empty_search_is_no_error(backend):
    for result in (backend.grep("pin"), backend.glob("*.js")):
        assert (result.error, result.matches) == (None, [])
