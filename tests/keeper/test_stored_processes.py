"""A kept box's commands, which outlast a stop."""

import base64
import json
import signal
import time

import pytest

import sandlot
from sandlot import Sandbox, SandlotError, Secret
from sandlot.keeper.history import MAX_HISTORY
from sandlot.keeper.processes import MAX_ENDED
from sandlot_testing.conformance._base import eventually
from support.command_line import complaint, output
from support.command_line import sandlot as run
from support.kept import kill_keeper, state_of
from support.mcp_servers import in_process

pytestmark = pytest.mark.slow


@pytest.fixture
def kept(kept_state):
    with Sandbox.create(keep=True, name="dev") as box:
        yield box


@pytest.fixture
def folder(kept, kept_state):
    return kept_state / "processes-1" / kept.id


def waiting(box, **more):
    """A process that has written a line, and never ends."""
    process = box.spawn("echo begun; sleep 999", **more)
    assert eventually(process.recent)
    return process


def is_stored(folder, process, data):
    file = folder / f"{process.id}.json"
    pieces = json.loads(file.read_text())["output"] if file.exists() else None
    return pieces is not None and b"".join(base64.b64decode(each) for _, each in pieces) == data


@pytest.mark.parametrize("how", ["stop", "upgrade"])
def test_commands_outlast_a_stop(kept, how):
    ended = kept.spawn(r"printf 'caf\303\251 \377'; sleep 0.05; echo bad >&2; exit 3", labels={"role": "job"})
    result, killed = ended.wait(), waiting(kept, pty=True)
    before = kept.processes()[0]
    kept.stop() if how == "stop" else kill_keeper(kept, signal.SIGTERM)
    for _ in range(2):
        with Sandbox.attach("dev") as box:
            first, second = box.processes()
            assert first == before and first.labels == {"role": "job"}
            assert (second.id, second.running, second.exit_code, second.pty) == (killed.id, False, 137, True)
            again = box.process(ended.id)
            assert b"".join(chunk.data for chunk in again) == b"caf\xc3\xa9 \xffbad\n"
            assert again.wait() == result
            with pytest.raises(BrokenPipeError):
                again.write("more")
            process = box.process(killed.id)
            process.close_stdin(), process.send_signal("SIGINT"), process.resize(9, 9), process.kill()
            assert process.wait().output == "begun\r\n" and "its box stopped" in process.result.explanation
            box.stop()


def test_the_command_line_shows_an_idle_box_without_starting_it(kept_state):
    with Sandbox.create(keep=True, name="dev", idle_timeout=0.5) as box:
        job = output("exec", "-d", "dev", "--", "seq 300000; echo last >&2; exit 3")
        box.process(job).wait()
    assert eventually(lambda: state_of(box) == "stopped", 30)
    assert "exited (3)" in output("ps", "dev")
    assert [each["id"] for each in json.loads(output("ps", "dev", "--json"))] == [job]
    whole = run("logs", "dev", "-f")
    assert whole.stdout.endswith(b"\n300000\n") and len(whole.stdout) == MAX_HISTORY - len("last\n")
    assert b"no longer kept" in whole.stderr and b"last\n" in whole.stderr
    assert output("logs", "dev", job[:5], "--tail", "3").split()[-1] == "300000"
    assert "has no process" in complaint("logs", "dev", "nope")
    assert state_of(box) == "stopped"
    with Sandbox.attach("dev") as box:
        assert box.process(job).skipped > 0 and box.process(job).wait().truncated


def test_what_had_ended_outlasts_a_killed_keeper(kept, folder):
    process = kept.spawn("echo done")
    assert eventually((folder / f"{process.id}.json").exists)
    kill_keeper(kept)
    with Sandbox.attach("dev") as box:
        assert box.process(process.id).wait().stdout == "done\n"


def test_what_was_running_outlasts_a_killed_keeper(kept, folder):
    process = kept.spawn("echo one; read; echo two; sleep 999", labels={"role": "job"})
    assert eventually(lambda: is_stored(folder, process, b"one\n"))
    process.write("\n")
    assert eventually(lambda: is_stored(folder, process, b"one\ntwo\n"))
    kill_keeper(kept)
    assert output("logs", "dev") == "one\ntwo"
    with Sandbox.attach("dev") as box:
        (record,) = box.processes()
        assert (record.running, record.exit_code, record.labels) == (False, None, {"role": "job"})
        with pytest.raises(SandlotError, match="last output may be missing"):
            box.process(process.id).wait()


def test_a_command_that_was_stored_while_it_ran_gets_its_result(kept, folder):
    process = kept.spawn("read; exit 3")
    assert eventually(lambda: is_stored(folder, process, b""))
    process.write("\n")
    result = process.wait()
    kept.stop()
    with Sandbox.attach("dev") as box:
        assert box.process(process.id).wait() == result


def test_the_limits_count_the_commands_of_earlier_starts(kept, folder):
    unseen, old = waiting(kept), waiting(kept)
    kept.stop()
    file = folder / f"{old.id}.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"ended": time.time() - 30 * 86400}))
    with Sandbox.attach("dev") as box:
        for _ in range(MAX_ENDED + 2):
            box.spawn("true").wait()
        box.stop()
    stored = {path.stem for path in folder.iterdir()}
    assert len(stored) == MAX_ENDED and {unseen.id, old.id} <= stored


def test_the_files_are_private_and_hold_no_secret(kept, folder):
    value = "a-dummy-value-0123456789"
    with kept.grant(secrets=[Secret("TOKEN", value, ["example.test"])]):
        kept.run("true")
    # The other stream comes between the value's halves.
    script = f"printf {value[:9]}; sleep 0.05; echo x >&2; sleep 0.05; echo {value[9:]} # {value}"
    kept.spawn(script, labels={"note": value}).wait()
    kept.stop()
    (file,) = folder.iterdir()
    assert [path.stat().st_mode & 0o077 for path in (file, folder, folder.parent)] == [0, 0, 0]
    pieces = json.loads(file.read_text())["output"]
    stdout = b"".join(base64.b64decode(data) for stream, data in pieces if stream == "stdout")
    assert value not in file.read_text() and stdout == b"*" * len(value) + b"\n"


@pytest.mark.parametrize("how", ["running", "stopped", "expired"])
def test_the_files_go_with_the_box(kept, folder, kept_state, how):
    kept.spawn("true").wait()
    waiting(kept)
    assert eventually(folder.exists)
    if how != "running":
        kept.stop()
    if how == "expired":
        record = kept_state / "records" / f"{kept.id}.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"expires": 1}))
        sandlot.gc()
    else:
        Sandbox.remove("dev")
    assert not folder.exists()


def test_a_damaged_file_costs_only_its_own_command(kept, folder):
    good = waiting(kept)
    kept.stop()
    text = (folder / f"{good.id}.json").read_text()
    changes = {"output": [["stdout", "?"]], "result": {}, "started": 1e99, "labels": None, "format": 2}
    damaged = [
        "",
        text[:-9],
        "[" * 10**5,
        *(json.dumps(json.loads(text) | dict([c])) for c in changes.items()),
    ]
    for number, content in enumerate(damaged):
        (folder / f"p{number}.json").write_text(content)
    assert output("ps", "dev", "-q") == good.id
    with Sandbox.attach("dev") as box:
        assert [each.id for each in box.processes()] == [good.id]
        box.stop()


def test_a_full_disk_does_not_hold_up_a_stop_or_cost_earlier_output(kept, folder, kept_state):
    first = kept.spawn("true")
    assert eventually((folder / f"{first.id}.json").exists)
    second = waiting(kept)
    assert eventually(lambda: is_stored(folder, second, b"begun\n"))
    (folder / f"{second.id}.json.draft").symlink_to("/dev/full")
    kept.stop()
    assert "No space left" in (kept_state / "keepers.log").read_text()
    with Sandbox.attach("dev") as box:
        assert [each.id for each in box.processes()] == [first.id, second.id]
        assert [chunk.text for chunk in box.process(second.id).recent()] == ["begun\n"]


def test_a_box_that_is_not_kept_stores_nothing(kept_state):
    with Sandbox.create() as box:
        box.spawn("true").wait()
        assert box.processes() and not (kept_state / "processes-1").exists()


async def test_an_mcp_server_reads_a_handle_from_before_a_stop(kept_state):
    async with in_process(box="dev") as mcp:
        job = await mcp.data("start_process", command="echo result; exit 3", wait=30)
    output("stop", "dev")
    async with in_process(box="dev") as mcp:
        read = await mcp.data("read_process", process=job["process"], wait=30)
        assert (read["output"], read["exit_code"]) == ("result\n", 3)
        assert (await mcp.data("start_process", command="true"))["process"] != job["process"]
