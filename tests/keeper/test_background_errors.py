"""A failure reaches its caller, or the log if it has none."""

import asyncio
import errno
import gc
import logging
import signal
import subprocess
import sys
import time

import pytest

import sandlot
from sandlot import Pool, ProviderError, RateLimited, Sandbox, Unsupported
from sandlot.base import errors
from sandlot.base.loop import background, on_loop, run_sync, shielded, start_task
from sandlot.boxes.link.guest_box import GuestProcess
from sandlot.keeper import job
from sandlot.keeper.rpc import codec
from sandlot.providers import Running
from sandlot.providers.local.local_box import LocalBox
from sandlot_testing.conformance._base import Sleep, eventually


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


async def fail():
    await asyncio.sleep(0)
    raise ProviderError("It broke.")


class TestTasks:
    @pytest.mark.parametrize("start", [background, start_task])
    def test_a_failure_without_a_caller_is_logged(self, start, caplog):
        async def leave_it():
            await asyncio.wait([start(fail())])

        run_sync(on_loop(leave_it()))
        assert eventually(lambda: gc.collect() >= 0 and logged(caplog))
        assert logged(caplog) == ["A background task failed: ProviderError: It broke."]
        assert caplog.records[0].name == "sandlot"

    @pytest.mark.parametrize("start", [background, start_task])
    def test_a_failure_that_reaches_its_caller_is_not_logged(self, start, caplog):
        async def wait_for_it():
            await shielded(start(fail()))

        with pytest.raises(ProviderError, match="It broke"):
            run_sync(on_loop(wait_for_it()))
        gc.collect()
        assert logged(caplog) == []

    async def test_a_clean_up_that_fails_after_its_caller_was_cancelled_is_logged(self, caplog):
        task = asyncio.create_task(on_loop(fail(), cancellable=False))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert eventually(lambda: "It broke" in caplog.text)

    def test_a_command_that_cannot_start_is_reported_once(self, box, caplog):
        with pytest.raises(sandlot.InvalidCwd):
            box.spawn("true", cwd="nowhere")
        box.close()
        gc.collect()
        assert logged(caplog) == []


class TestCommands:
    @pytest.fixture
    def failing_kills(self, monkeypatch):
        faults, kill = [], GuestProcess.kill

        async def unreliable(self):
            if faults:
                raise faults.pop()
            await kill(self)

        monkeypatch.setattr(GuestProcess, "kill", unreliable)
        monkeypatch.setattr(job, "_BETWEEN_KILLS", 0.01, raising=False)
        return faults

    def test_a_kill_that_fails_once_is_tried_again(self, box, failing_kills):
        failing_kills.append(ProviderError("No answer."))
        assert box.run(str(sleep := Sleep()), timeout=0.1).reason == "timeout"
        assert (sleep.count(box), failing_kills) == (0, [])

    @pytest.mark.parametrize("live", [False, True])
    def test_a_kill_that_keeps_failing_is_raised(self, box, failing_kills, live):
        failing_kills += [ProviderError("No answer.") for _ in range(3)]
        with pytest.raises(ProviderError, match=r"(?s)No answer.*could not be stopped"):
            box.run(str(Sleep()), timeout=0.1, on_output=print if live else None)
        assert box.run("echo alive").stdout == "alive\n"

    @pytest.mark.parametrize("command", ["cat", "true"])
    @pytest.mark.parametrize("live", [False, True])
    def test_input_on_a_provider_that_has_none_is_refused(self, box, monkeypatch, command, live):
        monkeypatch.setattr(GuestProcess, "write", Running.write)
        with pytest.raises(Unsupported, match="input"):
            box.run(command, stdin="text", timeout=5, on_output=print if live else None)

    def test_a_command_does_not_go_on_with_a_part_of_its_input(self, box, monkeypatch):
        process = box.spawn(f"cat; {(sleep := Sleep())}")
        process.write("first\n")
        assert next(iter(process)).text == "first\n"
        monkeypatch.setattr(GuestProcess, "write", lambda *_: fail())
        process.write("second\n")
        process.close_stdin()
        with pytest.raises(ProviderError, match="It broke"):
            process.wait(5)
        assert sleep.count(box) == 0


class TestDeletes:
    @pytest.fixture
    def deleted(self, monkeypatch):
        """Every delete is done, and then says that it failed."""
        ids, destroy = [], LocalBox.destroy

        async def failing(self, why):
            await destroy(self, why)
            ids.append(self.id)
            raise ProviderError(f"{self.id} is stuck.")

        monkeypatch.setattr(LocalBox, "destroy", failing)
        return ids

    def test_at_ttl_it_is_logged(self, deleted, caplog):
        box = Sandbox.create(ttl=0.1)
        assert eventually(lambda: any(f"{box.id} is stuck" in line for line in logged(caplog)))

    def test_leaving_forks_raises_and_names_each(self, deleted):
        box = Sandbox.create()
        with pytest.raises(ProviderError) as raised, box.fork(2) as forks:
            pass
        assert [str(raised.value), *raised.value.__notes__] == [f"{fork.id} is stuck." for fork in forks]
        with pytest.raises(ProviderError):
            box.close()

    def test_leaving_a_pool_raises(self, deleted):
        with pytest.raises(ProviderError, match="stuck"), Pool(2):
            pass
        assert len(deleted) == 2

    def test_at_exit_it_is_logged(self):
        program = """if True:
            import sandlot
            box = sandlot.Sandbox.create()
            destroy = box.aio._keeper.box.destroy
            async def failing(why):
                await destroy(why)
                raise sandlot.ProviderError("It is stuck.")
            box.aio._keeper.box.destroy = failing
        """
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
        assert "It is stuck." in done.stderr


class Missing(ProviderError):
    """As a provider might define it."""

    def __init__(self, kind, name):
        super().__init__(f"There is no {kind} {name}.", transient=True)
        self.name = name


def crossed(error):
    head, blobs = codec.encode(error)
    return codec.decode(head, b"".join(blobs))


class TestAcrossAKeepersSocket:
    @pytest.mark.parametrize(
        "error",
        [
            *(kind("It failed.") for kind in vars(errors).values() if isinstance(kind, type)),
            ProviderError("It failed.", transient=True, retry_after=2.5),
            RateLimited("It failed.", transient=False),
            Missing("image", "a"),
            errors.EditFailed("It failed.", 3),
            OSError(errno.EXDEV, "Invalid cross-device link", "from", None, "to"),
            ConnectionRefusedError("refused"),
            TimeoutError(),
            KeyError("a"),
            UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        ],
        ids=lambda error: type(error).__name__,
    )
    def test_an_error_is_the_same(self, error):
        def facts(error):
            return type(error), str(error), error.args, vars(error), getattr(error, "errno", None)

        assert facts(crossed(error)) == facts(error)

    def test_a_class_that_the_client_lacks_becomes_its_base(self):
        class Local(RateLimited):
            pass

        (error := Local("Wait.", retry_after=3)).client = object()
        arrived = crossed(error)
        assert (type(arrived), str(arrived), arrived.retry_after) == (RateLimited, "Wait.", 3)

    def test_an_attached_handle_gets_it(self, box, monkeypatch):
        async def refuse(*_, **__):
            raise Missing("image", "a")

        monkeypatch.setattr(box.aio._keeper.box, "start", refuse)
        with Sandbox.attach(box.id) as other, pytest.raises(Missing) as raised:
            other.run("true")
        assert (raised.value.transient, raised.value.name) == (True, "a")


def test_a_suspended_owner_takes_no_box_for_hung():
    # It suspends itself while a snapshot restarts the guest, for longer than that may take.
    program = """if True:
        import os, signal
        from sandlot import Sandbox
        from sandlot.base import loop
        from sandlot.boxes.link import guest_box
        from sandlot.providers.local import local_box

        loop._TICK = 0.05
        box = Sandbox.create()
        box.files.write("a", "mine")
        local_box._BOOT_TIME = 3
        greeting = guest_box.GuestBox.greeting

        def suspending(self, timeout):
            loop.soon(lambda: (print(flush=True), os.kill(os.getpid(), signal.SIGSTOP)))
            # The guest's answer is still on its way when the owner resumes.
            transport = self._link._transport
            transport.pause_reading()
            loop.soon(lambda: loop.soon(lambda: loop._loop.call_later(0.1, transport.resume_reading)))
            return greeting(self, timeout)

        guest_box.GuestBox.greeting = suspending
        box.snapshot().delete()
        print(box.files.read_text("a"))
    """
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as owner:
        try:
            owner.stdout.readline()
            time.sleep(3.2)
            owner.send_signal(signal.SIGCONT)
            assert owner.communicate(timeout=60)[0] == "mine\n"
        finally:
            owner.kill()
