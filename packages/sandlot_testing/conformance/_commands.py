"""Conformance tests of running commands."""

import asyncio
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest

from sandlot import Chunk, InvalidCwd, Sandbox

from ._base import Base, Create, Sleep, eventually, output_size, skip_if_simulation_waives, skip_without

NOISE = random.Random(0).randbytes(5_000_000)


class CommandTests(Base):
    """Rules 3 to 6, and 9, for commands."""

    def test_the_usual_tools_are_there(self, box: Sandbox) -> None:
        skip_without(box, "python")
        result = box.run("[[ $BASH_VERSION ]] && python -c 'print(6 * 7)' && pip --version").check()
        assert result.stdout.startswith("42\npip ")

    def test_a_failure_is_a_result(self, box: Sandbox) -> None:
        result = box.run("echo out; echo err >&2; exit 3")
        assert (result.exit_code, result.reason) == (3, "exited")
        assert (result.stdout, result.stderr) == ("out\n", "err\n")
        assert box.run(["no-such-program"]).exit_code == box.run("no-such-program").exit_code == 127

    def test_an_argument_list_meets_no_shell(self, box: Sandbox) -> None:
        assert box.run(["printf", "%s|", "$HOME; `x`", "", "a b"]).stdout == "$HOME; `x`||a b|"

    def test_cwd_and_env_last_one_command(self, create: Create) -> None:
        box = create(env={"A": "box", "B": "box"})
        box.files.mkdir("sub")
        assert (
            box.run("echo $PWD $A $B", cwd="sub", env={"B": "run"}).stdout == f"{box.workdir}/sub box run\n"
        )
        assert box.run("echo $PWD $A $B").stdout == f"{box.workdir} box box\n"

    def test_rule_3_output_bytes_are_exact(self, box: Sandbox) -> None:
        result = box.run(r"printf '\377a\r\n\0'; printf '\377' >&2")
        assert (result.stdout_bytes, result.stderr_bytes) == (b"\xffa\r\n\0", b"\xff")
        assert (result.stdout, result.stderr) == ("\ufffda\r\n\0", "\ufffd")

    def test_rule_3_a_character_may_come_in_halves(self, box: Sandbox) -> None:
        chunks: list[Chunk] = []
        halves = r"printf '\303'; sleep 0.1; printf x >&2; sleep 0.1; printf '\251\303'"
        result = box.run(halves, on_output=chunks.append)
        assert result.output == "".join(chunk.text for chunk in chunks) == "x\u00e9\ufffd"

    def test_rules_3_and_4_megabytes_of_input(self, box: Sandbox) -> None:
        assert box.run("cat", stdin=NOISE, max_output=len(NOISE)).stdout_bytes == NOISE

    def test_rule_4_unread_input_is_no_obstacle(self, box: Sandbox) -> None:
        assert box.run("head -c 3", stdin=NOISE, timeout=60).check().stdout_bytes == NOISE[:3]

    def test_rule_4_stdin_is_at_its_end(self, box: Sandbox) -> None:
        assert box.run("cat", timeout=60).check().output == ""

    def test_rule_4_a_here_document_needs_no_last_newline(self, box: Sandbox) -> None:
        assert box.run("cat <<'EOF'\n$x\nEOF").check().output == "$x\n"

    @pytest.mark.parametrize("size", [200_000, 3_000_000])
    def test_rule_4_a_long_command(self, box: Sandbox, size: int) -> None:
        result = box.run(f"wc -c <<'EOF'\n{'x' * size}\nEOF\ncat; exit 7", stdin="input")
        assert (result.stdout.split(), result.exit_code) == ([str(size + 1), "input"], 7)

    def test_rule_4_the_background_lives_on(self, box: Sandbox) -> None:
        skip_if_simulation_waives(box, 4)
        sleep = Sleep()
        assert box.run(f"{sleep} & echo started", timeout=60).check().stdout == "started\n"
        assert eventually(lambda: sleep.count(box) == 1)

    def test_rule_4_background_output_is_drained(self, box: Sandbox) -> None:
        box.run("(sleep 0.2; head -c 20000000 /dev/zero && touch finished) &")
        assert eventually(lambda: box.files.exists("finished"))

    def test_rule_5_a_timeout_keeps_the_output_so_far(self, box: Sandbox) -> None:
        result = box.run("echo a; sleep 50; echo b", timeout=1)
        assert (result.stdout, result.reason, result.exit_code) == ("a\n", "timeout", 124)
        assert result.duration >= 1

    def test_rule_5_a_timeout_ends_the_whole_tree_and_no_other(self, box: Sandbox) -> None:
        skip_if_simulation_waives(box, 4)
        doomed, spared = Sleep(), Sleep()
        box.run(f"{spared} &")
        escapes = (
            f"{doomed} & setsid {doomed} & (env -i setsid {doomed} &); trap '' TERM; (ulimit -x 9; {doomed})"
        )
        assert box.run(f"{escapes} & wait", timeout=1).reason == "timeout"
        assert (doomed.count(box), spared.count(box)) == (0, 1)

    def test_rule_5_a_timeout_ends_endless_output(self, box: Sandbox) -> None:
        skip_if_simulation_waives(box, 6)
        assert box.run("yes", timeout=0.5).reason == "timeout"
        assert box.spawn("yes").wait(0.5).reason == "timeout"

    def test_rule_5_kill_ends_the_whole_tree(self, box: Sandbox) -> None:
        skip_if_simulation_waives(box, 4)
        sleep = Sleep()
        process = box.spawn(f"sh -c '{sleep}; :'; :")
        assert eventually(lambda: sleep.count(box) == 1)
        process.kill()
        assert sleep.count(box) == 0
        assert (process.wait().reason, process.wait().exit_code) == ("signal", 137)

    def test_rule_5_a_cancellation_ends_the_whole_tree(self, box: Sandbox) -> None:
        skip_if_simulation_waives(box, 4)
        sleep = Sleep()

        async def cancel() -> None:
            task = asyncio.create_task(box.aio.run(f"setsid {sleep} & {sleep}"))
            assert await asyncio.to_thread(eventually, lambda: sleep.count(box) == 2)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

        asyncio.run(cancel())
        assert sleep.count(box) == 0

    def test_rule_6_head_and_tail_are_kept_in_flat_memory(self, box: Sandbox) -> None:
        tracemalloc.start()
        try:
            result = box.run(
                "echo head; head -c 30000000 /dev/zero; echo tail; echo err >&2", max_output=10_000
            )
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert result.truncated
        assert result.stdout_bytes == b"head\n" + bytes(9_990) + b"tail\n"
        assert result.stdout.startswith("head\n")
        assert result.stdout.endswith("tail\n")
        assert result.stderr == "err\n"
        assert peak < 20_000_000

    def test_rule_6_on_output_gets_everything_in_the_callers_thread(self, box: Sandbox) -> None:
        skip_if_simulation_waives(box, 6)
        seen: list[tuple[int, int]] = []
        result = box.run(
            f"head -c {output_size(box, 30_000_000)} /dev/zero",
            max_output=100,
            on_output=lambda chunk: seen.append((len(chunk.data), threading.get_ident())),
        )
        assert result.truncated
        assert sum(size for size, _ in seen) == output_size(box, 30_000_000)
        assert {thread for _, thread in seen} == {threading.get_ident()}

    def test_rule_6_a_slow_reader_holds_up_only_its_own_process(self, box: Sandbox) -> None:
        skip_if_simulation_waives(box, 6)
        unread = box.spawn(f"head -c {output_size(box, 50_000_000)} /dev/zero; touch finished")
        assert box.run("sleep 0.5; echo other", timeout=60).stdout == "other\n"
        assert not box.files.exists("finished")
        assert sum(len(chunk.data) for chunk in unread) == output_size(box, 50_000_000)

    def test_rule_9_commands_run_at_once_from_threads(self, box: Sandbox) -> None:
        # Each can only end once all have begun.
        meet = "touch $N; until [ $(ls | wc -l) = 8 ]; do sleep 0.05; done; echo $N"
        with ThreadPoolExecutor(8) as pool:
            results = pool.map(lambda n: box.run(meet, env={"N": str(n)}, timeout=60).stdout, range(8))
            assert list(results) == [f"{n}\n" for n in range(8)]

    def test_rule_9_commands_run_at_once_from_tasks(self, box: Sandbox) -> None:
        skip_if_simulation_waives(box, 4)

        async def meet() -> list[str]:
            commands = ("mkfifo f; cat f", "until [ -p f ]; do sleep 0.05; done; echo met > f")
            return [r.stdout for r in await asyncio.gather(*(box.aio.run(c, timeout=60) for c in commands))]

        assert asyncio.run(meet()) == ["met\n", ""]

    def test_rule_11_a_missing_cwd_is_an_error(self, box: Sandbox) -> None:
        for start in (box.run, box.spawn):
            with pytest.raises(InvalidCwd, match="nope"):
                start("true", cwd="nope")

    def test_a_process_can_be_talked_to(self, box: Sandbox) -> None:
        skip_without(box, "stdin")
        process = box.spawn("while read line; do echo got $line; done; exit 4")
        chunks = iter(process)
        for word in ("one", "two"):
            process.write(f"{word}\n")
            assert next(chunks).text == f"got {word}\n"
        process.close_stdin()
        assert (process.wait(60).exit_code, process.wait().stdout) == (4, "got one\ngot two\n")

    def test_a_process_can_be_signalled(self, box: Sandbox) -> None:
        skip_without(box, "signals")
        process = box.spawn("trap 'exit 5' INT; echo ready; while :; do sleep 0.1; done")
        next(iter(process))
        process.send_signal("SIGINT")
        assert process.wait(60).exit_code == 5

    def test_a_terminal_loses_no_line(self, box: Sandbox) -> None:
        skip_without(box, "pty")
        text = "".join(chunk.text for chunk in box.spawn("seq 100000", pty=True))
        assert text == "".join(f"{n}\r\n" for n in range(1, 100_001))

    def test_a_terminal_has_a_size_and_a_ctrl_c(self, box: Sandbox) -> None:
        skip_without(box, "pty")
        script = "import os, time; input(); print(*os.get_terminal_size(os.open('/dev/tty', 0)))"
        # Short waits, since Python misses a signal that comes just before a call blocks.
        script += "\nwhile True: time.sleep(0.05)"
        process = box.spawn(["python", "-c", script], pty=True, timeout=60)
        process.resize(30, 100)
        process.write("\n")
        assert any("100 30" in seen for seen in accumulate(chunk.text for chunk in process))
        process.write("\x03")
        assert process.wait().exit_code == 130
