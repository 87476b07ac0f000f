"""Outputs that a hostile box has made slow to decode. The host is a process of its own, with limits."""

import itertools
import subprocess
import sys
from decimal import Decimal
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from sandlot.api import trial_decode
from support.value_bytes import dump, record
from support.values import assert_same

pytestmark = pytest.mark.slow

HOST = """
import os, resource, signal, sys, threading
from sandlot import Sandbox
from sandlot.api import trial_decode
trial_decode._STEP_SECONDS, timeout, interrupt = map(float, sys.argv[1:])
check = trial_decode.check
def check_and_interrupt(*arguments):
    os.kill(os.getpid(), signal.SIGINT)
    check(*arguments)
if interrupt:
    trial_decode.check = check_and_interrupt
with Sandbox.create("bubblewrap") as box:
    box.python(
        'import _sandlot.values as v; v.dump = lambda data, _: v.Stream([data])',
        inputs={"bad": sys.stdin.buffer.read(), "good": b"T"},
    )
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
    try:
        cell = box.python("", outputs=["good", "bad"], timeout=timeout)
        print(cell.outputs, cell.error)
    except KeyboardInterrupt:
        print("interrupted")
    for thread in threading.enumerate():
        if thread.name == "sandlot-variables":
            thread.join()
"""
# Its multiples all have the hash 0.
MODULUS = sys.hash_info.modulus
COLLIDING = [n * MODULUS for n in range(100_000)]


def one_probe_sequence(size=1 << 19):
    """Keys with different hashes. Most fill one run of a dict's slots, and the rest must walk along it."""
    run = list(itertools.accumulate(range(size // 2), lambda at, _: (5 * at + 1) % size, initial=0))
    taken = set(run)

    def joins_it(key):
        at = key % size
        while at in taken and key:
            key >>= 5
            at = (5 * at + key + 1) % size
        return at in taken

    keys = run + list(itertools.islice(filter(joins_it, itertools.count(size)), size // 8))
    return record("plain.dict", keys, [None] * len(keys))


SLOW = {
    "one probe sequence": one_probe_sequence,
    "one hash": lambda: record("plain.set", COLLIDING),
    "a Decimal and a long int": lambda: record("plain.set", [MODULUS << 8_000_000, Decimal(0)]),
    "a long division": lambda: record("plain.range", 0, (1 << 16_000_000) - 1, (1 << 8_000_000) - 3),
    "categories": lambda: record(
        "pandas.Categorical", np.array([0]), [pd.Index([0.5, *COLLIDING[::-1]])], False
    ),
}


def host(data, step=0.3, timeout=600, interrupt=0):
    command = [sys.executable, "-c", HOST, str(step), str(timeout), str(interrupt)]
    done = subprocess.run(command, input=data, capture_output=True, timeout=120, check=False)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout.decode()


@pytest.mark.parametrize("name", SLOW)
def test_it_is_refused_and_the_others_come_back(name):
    assert host(SLOW[name]()).startswith("{'good': True} `bad` can't come out of the box: it takes too long")


def test_the_timeout_and_an_interrupt_end_the_decoding():
    data = SLOW["one hash"]()
    said = "{'good': True} `bad` can't come out of the box: decoding it took longer than the timeout.\n"
    assert host(data, step=600, timeout=2) == said
    assert host(data, step=600, interrupt=1) == "interrupted\n"


def test_honest_values_pass_and_no_module_comes_from_the_current_folder(box, tmp_path, monkeypatch):
    for name in ("pandas", "numexpr", "decimal"):
        (tmp_path / f"{name}.py").write_text("import os; os._exit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    value = [pd.Categorical.from_codes([0], -np.arange(20_000)), set(COLLIDING[:200]), 7**999]
    monkeypatch.setattr(trial_decode, "check", spy := mock.Mock(wraps=trial_decode.check))
    assert_same(sent_by(box, value), value)
    assert spy.call_count == 1


def test_usual_values_need_no_other_process(box, monkeypatch):
    monkeypatch.setattr(trial_decode, "check", mock.Mock(side_effect=AssertionError))
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    hours = pd.date_range("2024", periods=9000, freq="h", tz="Europe/Paris")
    value = [{2024: pd.Series(pd.Categorical(["a", "b"] * 4500), hours)}, {str(n): n for n in range(9000)}]
    assert_same(sent_by(box, value), value)


def sent_by(box, value):
    """The box needs no pandas to send these bytes."""
    code = "import _sandlot.values as v; v.dump = lambda data, _: v.Stream([data])"
    cell = box.python(code, inputs={"value": dump(value)}, outputs="value")
    assert cell.error is None
    return cell.outputs["value"]
