"""A real agent in each wiring, with a scripted model. What it did is in the audit."""

import pytest

from sandlot_demo.walkthrough import run_agent
from sandlot_demo.wirings import CLAUDE, WIRINGS

pytestmark = pytest.mark.slow
SCRIPT = "import subprocess\nsubprocess.run(['touch', 'by-a-child'])\n"


@pytest.mark.parametrize("wiring", WIRINGS, ids=lambda wiring: wiring.name)
def test_a_file_a_child_process_and_a_refused_host_are_all_found(sandlot_create, wiring):
    box = sandlot_create("bubblewrap", audit="processes")
    script = [
        wiring.write("/workspace/job.py", SCRIPT),
        wiring.run("python job.py"),
        wiring.run("curl -s https://refused.test/"),
        "Done.",
    ]
    assert run_agent(box, "Do the job.", wiring=wiring, script=script, model=None) == "Done."
    box.close()

    audit = box.audit()
    created = {event.detail["path"]: event for event in audit.of("file") if event.detail["op"] == "created"}
    started = {tuple(event.detail["argv"]): event for event in audit.of("process")}
    (refused,) = (event for event in audit.of("network") if event.detail["host"] == "refused.test")
    file, child = created["/workspace/job.py"], started["touch", "by-a-child"]
    assert (file.detail["size"], "/workspace/by-a-child" in created) == (len(SCRIPT), True)
    assert child.detail["parent"] == started["python", "job.py"].detail["pid"]
    assert refused.detail["allowed"] is False
    assert [event.source for event in (file, child, refused)] == ["host", "box", "host"]
    assert file.time < refused.time > child.time
    keyed = [event.detail for event in audit.of("network") if event.detail["secrets"]]
    assert {tuple(detail["secrets"]) for detail in keyed} == (
        {("ANTHROPIC_API_KEY",)} if wiring is CLAUDE else set()
    )
    for part in ("created /workspace/job.py", "refused.test: 1 refused"):
        assert part in audit.summary()
