"""`map`'s timeouts, retries and patches."""

import contextlib
import os
import signal
import subprocess
import threading
from pathlib import Path

import anyio
import pytest

import sandlot
from sandlot import AuthFailed, CommandFailed, ProviderError, Sandbox, SandboxGone, Secret, TooLarge
from sandlot.api import rollout
from sandlot.providers import discovery
from sandlot.providers.local.local_box import LocalBox
from sandlot_testing.conformance._base import Sleep, eventually
from support.rollouts import score, scores_with_kills


def kill(box):
    """Kill the box's first process from the host, as the kernel might."""
    namespace = box.run("readlink /proc/self/ns/pid").stdout.strip()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "ns/pid") == namespace:
                os.kill(int(process.name), signal.SIGKILL)
                return
    raise AssertionError(f"No process is in {namespace}.")


def remove(box):
    Sandbox.remove(box.id)


@pytest.fixture(autouse=True)
def _no_waits(monkeypatch):
    monkeypatch.setattr(rollout, "_FIRST_WAIT", 0)


@pytest.fixture
def failing_provider(monkeypatch):
    """Takes what each of the next creations raises. None is a real box."""

    def fail(*errors):
        pending, real = list(errors), discovery.create

        async def create(providers, spec):
            if pending and (error := pending.pop(0)):
                raise error
            return await real(providers, spec)

        monkeypatch.setattr(discovery, "create", create)

    return fail


class TestTimeout:
    def test_it_ends_the_item_and_its_box_and_is_not_retried(self, boxes):
        sleep = Sleep()
        outcomes = sandlot.map(lambda box, line: box.run(line).ok, [str(sleep), "true"], timeout=2, retries=3)
        assert [(each.value, each.attempts) for each in outcomes] == [(None, 1), (True, 1)]
        assert (repr(outcomes[0].error), outcomes[0].infrastructure_failed) == (
            "TimeoutError('The item timed out after 2 s.')",
            False,
        )
        assert outcomes[0].duration >= 2 > outcomes[1].duration > 0
        assert (sleep.count_on_host(), list(boxes.glob("*"))) == (0, [])

    def test_a_function_that_is_stuck_elsewhere_holds_up_no_other(self):
        release = threading.Event()
        try:
            outcomes = sandlot.map(lambda _, n: n or release.wait(), [0, 1], timeout=0.5, concurrency=1)
        finally:
            release.set()
        assert [each.value or type(each.error) for each in outcomes] == [TimeoutError, 1]

    @pytest.mark.parametrize("backend", ["asyncio", "trio"])
    def test_it_cancels_an_async_function(self, backend):
        unwound = []

        async def work(_, waits):
            try:
                return waits and await anyio.sleep_forever()
            finally:
                unwound.append(waits)

        async def main():
            return await sandlot.amap(work, [True, False], timeout=0.5, concurrency=1)

        outcomes = anyio.run(main, backend=backend)
        assert ([type(each.error) for each in outcomes], unwound) == (
            [TimeoutError, type(None)],
            [True, False],
        )


class TestRetries:
    @pytest.mark.parametrize("end", [kill, remove])
    def test_a_lost_box_is_replaced_even_if_the_function_hides_the_loss(self, end):
        ids = []

        def work(box, number):
            ids.append(box.id)
            if len(ids) < 3:
                end(box)
            return score(box, number)

        (outcome,) = sandlot.map(work, [7], retries=2)
        assert (outcome.attempts, outcome.box_id, len(set(ids))) == (3, ids[-1], 3)
        assert outcome == sandlot.map(score, [7])[0]

    @pytest.mark.parametrize("retries", [0, 1])
    def test_a_score_from_a_lost_box_is_never_given(self, retries):
        (outcome,) = sandlot.map(lambda box, n: kill(box) or score(box, n), [7], retries=retries)
        assert (outcome.value, type(outcome.error)) == (None, SandboxGone)
        assert (outcome.attempts, outcome.infrastructure_failed) == (retries + 1, True)

    def test_an_items_own_failures_are_not_retried(self):
        def closed_too_soon(box):
            with box:
                pass
            box.run("true")

        failures = {
            lambda box: box.run("false").check(): CommandFailed,
            lambda box: box.run("sleep 9", timeout=0.01).check(): CommandFailed,
            lambda box: box.files.read("missing"): FileNotFoundError,
            lambda box: Sandbox.attach("no-such-box"): sandlot.NotFound,
            lambda box: (_ for _ in ()).throw(ConnectionError): ConnectionError,
            closed_too_soon: SandboxGone,
        }
        outcomes = sandlot.map(lambda box, fail: fail(box), failures, retries=3)
        assert [type(each.error) for each in outcomes] == [*failures.values()]
        assert {(each.attempts, each.infrastructure_failed) for each in outcomes} == {(1, False)}

    @pytest.mark.parametrize("keep", [False, True])
    def test_nor_is_one_that_outlives_its_ttl(self, kept_state, keep):
        (outcome,) = sandlot.map(lambda box, _: box.run("sleep 100"), [0], retries=3, ttl=2, keep=keep)
        assert (outcome.attempts, outcome.infrastructure_failed) == (1, False)
        assert "its ttl" in str(outcome.error)

    def test_nor_is_one_whose_memory_use_ends_its_box(self):
        def work(box, _):
            if box.info.limits["memory"].enforcement != "enforced":
                pytest.skip("It needs a cgroup.")
            hog = "echo 0 > /proc/self/oom_score_adj; head -c 200M /dev/zero | tail -c 200M"
            box.run(f"test -d /opt/sandlot && echo 1000 > /proc/1/oom_score_adj && {{ {hog}; }}")

        (outcome,) = sandlot.map(work, [0], retries=3, memory="64MiB", approximate_limits=True)
        assert (outcome.attempts, outcome.infrastructure_failed) == (1, False)
        assert "for lack of memory" in str(outcome.error)

    @pytest.mark.usefixtures("box")
    def test_a_first_box_that_is_killed_as_it_starts(self, monkeypatch):
        greeting = LocalBox.greeting

        async def killed(box, timeout):
            monkeypatch.setattr(LocalBox, "greeting", greeting)
            box.protocol.connection_lost(None)
            return await greeting(box, timeout)

        monkeypatch.setattr(LocalBox, "greeting", killed)
        monkeypatch.setattr(LocalBox, "_read_errors", lambda _: "")
        assert sandlot.map(lambda *_: "done", [0], retries=1)[0].value == "done"

    def test_a_function_may_close_its_box(self):
        assert sandlot.map(lambda box, n: box.close() or n, [7], retries=1)[0].value == 7

    def test_a_box_that_could_not_be_made_is_asked_for_again(self, failing_provider):
        busy = ProviderError("The engine is busy.")
        failing_provider(busy, None, busy, None, busy, busy, AuthFailed("The key has expired."))
        outcomes = sandlot.map(lambda *_: "done", range(4), retries=1, concurrency=1)
        assert [(each.value, each.attempts, bool(each.box_id)) for each in outcomes] == [
            ("done", 1, True),
            ("done", 2, True),
            (None, 2, False),
            (None, 1, False),
        ]
        assert [each.infrastructure_failed for each in outcomes] == [False, False, True, True]

    def test_so_is_a_call_that_the_provider_failed(self, failing_provider):
        def work(box, _):
            try:
                with box.fork(1):
                    return "done"
            except ProviderError as error:
                raise RuntimeError("A framework's own error") from error

        failing_provider(None, ProviderError("The engine is busy."))
        assert [(each.value, each.attempts) for each in sandlot.map(work, [0], retries=1)] == [("done", 2)]

    def test_only_the_last_attempts_box_is_kept(self, kept_state):
        failures = [ProviderError("The engine is busy.")]

        def work(*_):
            if failures:
                raise failures.pop()

        (outcome,) = sandlot.map(work, [0], retries=1, keep=True)
        assert ([each.id for each in Sandbox.list()], outcome.attempts) == ([outcome.box_id], 2)

    @pytest.mark.slow
    def test_500_rollouts_score_the_same_twice_and_with_boxes_killed(self, box, boxes):
        box.files.write("seed", "from the snapshot\n")
        snapshot = box.snapshot()
        box.close()
        clean = [each.value for each in sandlot.map(score, range(500), snapshot=snapshot)]
        outcomes, kills = scores_with_kills(500, kill, snapshot=snapshot)
        snapshot.delete()
        assert [each.value for each in outcomes] == clean
        assert sum(each.attempts - 1 for each in outcomes) == kills == 100
        expected = subprocess.check_output("cksum", input="from the snapshot\n499\n249001\n", text=True)
        assert (clean[-1], len(set(clean))) == (expected, 500)
        assert eventually(lambda: list(boxes.glob("*")) == [])


class TestPatch:
    @pytest.fixture
    def project(self, tmp_path):
        (project := tmp_path / "project").mkdir()
        (project / "a.txt").write_text("start\n")
        return project

    def applied(self, project, outcome):
        subprocess.run(["git", "apply"], input=outcome.patch, cwd=project, check=True)
        text = (project / "a.txt").read_text()
        subprocess.run(["git", "apply", "-R"], input=outcome.patch, cwd=project, check=True)
        return text

    def test_each_rollout_has_its_own_however_it_ends(self, project):
        lines = ["echo good > a.txt", "echo bad > a.txt; false", "echo late > a.txt; sleep 100", "true"]
        outcomes = sandlot.map(
            lambda box, line: box.run(line).check(), lines, push=project, patch=True, timeout=2
        )
        assert [self.applied(project, each) for each in outcomes[:3]] == ["good\n", "bad\n", "late\n"]
        assert ([each.ok for each in outcomes], outcomes[3].patch) == ([True, False, False, True], b"")

    def test_from_a_snapshot_it_has_only_what_the_rollout_did(self, box, project):
        box.push(project, "/testbed")
        box.files.write("/testbed/prepared", "before the snapshot")
        snapshot = box.snapshot()
        (outcome,) = sandlot.map(
            lambda box, _: box.run("echo new > /testbed/a.txt"), [0], snapshot=snapshot, patch="/testbed"
        )
        snapshot.delete()
        assert (self.applied(project, outcome), b"prepared" in outcome.patch) == ("new\n", False)

    def test_while_a_process_keeps_rewriting_a_file(self, project):
        def work(box, _):
            box.run("echo new > a.txt; head -c 8M /dev/zero > busy")
            box.spawn(["python", "-c", "import os\nwhile True: os.utime('busy')"])
            assert eventually(lambda: box.files.stat("busy").mtime != box.files.stat("busy").mtime)

        (outcome,) = sandlot.map(work, [0], push=project, patch=True)
        assert (outcome.error, self.applied(project, outcome)) == (None, "new\n")

    @pytest.mark.parametrize("lost", [SandboxGone("It is gone."), sandlot.Unavailable("It can't start.")])
    @pytest.mark.parametrize(("losses", "attempts"), [(1, 1), (2, 2)])
    def test_the_loss_of_a_box_that_it_needs_is_not_the_items(
        self, box, project, failing_provider, lost, losses, attempts
    ):
        box.push(project)
        snapshot, pending = box.snapshot(), [lost] * losses

        def work(box, _):
            box.run("echo new > a.txt")
            failing_provider(*(pending.pop() for _ in range(len(pending))))

        (outcome,) = sandlot.map(work, [0], snapshot=snapshot, patch=True, retries=1)
        snapshot.delete()
        assert (outcome.error, outcome.attempts) == (None, attempts)
        assert self.applied(project, outcome) == "new\n"

    def test_one_that_is_too_large_is_the_items_error(self, project):
        (outcome,) = sandlot.map(
            lambda box, _: box.run("truncate -s 65M big").ok, [0], push=project, patch=True
        )
        assert (outcome.value, type(outcome.error), outcome.patch) == (True, TooLarge, None)

    def test_a_folder_that_was_not_pushed_is_one_error(self, project):
        with pytest.raises(sandlot.InvalidArgument, match="elsewhere"):
            sandlot.map(print, range(5), push=project, patch="elsewhere")


def test_a_secret_that_is_kept_out_reaches_no_box(tmp_path):
    def plant(*_):
        (tmp_path / "token").write_text("a-dummy-secret-value")

    with sandlot.keep_out([Secret("KEY", "a-dummy-secret-value", hosts=["a.test"])]):
        outcomes = sandlot.map(plant, range(2), push=tmp_path, concurrency=1)
    assert "holds the value of KEY" in str(outcomes[1].error)
