"""A sub-agent's work is saved if its changes can't be read for a merge."""

import re
import shlex

import pytest
from deepagents import create_deep_agent

from sandlot import Sandbox, Snapshot
from sandlot_deepagents import ForkMiddleware, SandlotBackend
from support import obedient, trees
from support.chat import chat
from support.command_line import output
from support.obedient import execute, plan, seen, task

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("kept_state")]


@pytest.mark.parametrize("pushed", [True, False])
def test_work_that_is_too_large_to_merge_is_saved(tmp_path, monkeypatch, pushed):
    monkeypatch.chdir(tmp_path)
    with obedient.obedient_model() as model, Sandbox.create() as box:
        if pushed:
            box.push(trees.write(tmp_path / "project", {"a": "0\n"}))
        backend = SandlotBackend(box)
        forks = ForkMiddleware(backend, merge=True)
        agent = create_deep_agent(chat(model.url), backend=backend, middleware=[forks])
        work = task(execute("echo mine > work; truncate -s 5G large"))
        (answer,) = seen(agent.invoke({"messages": plan(work)}))
        assert "could not be read" in answer and not box.files.exists("work")
    (saved,) = Snapshot.list()
    command = re.findall(r"sandlot (pull .*)", answer)[-1]
    output(*shlex.split(command))
    assert (tmp_path / saved.name / "work").read_text() == "mine\n"
    saved.delete()
