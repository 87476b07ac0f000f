"""Decodes damaged variables, in a process with little memory: `python -m support.value_mutations SEED COUNT`.

It prints how many were loaded and how many refused. A crash, another exception or a lack of memory fails it.
"""

import contextlib
import faulthandler
import random
import resource
import sys
import warnings

import numpy as np
import pandas as pd

from sandlot.keeper.kernel import values as codec
from sandlot.keeper.kernel.value_format import Budget, CannotCross, Parts, Stream, Writer
from support import values

EXTREMES = [-1, 0, 2**31, 2**62, -(2**63), 10**30, [], [10**15], range(10**15), np.array([2**62, -5, 1])]


def samples():
    found = [pd.array([1, None], "int64[pyarrow]"), pd.array([1], "timestamp[s][pyarrow]")]
    for value in values.everything().values():
        found += value if type(value) is list else [value]
    return [value for value in found if codec.dump(value, Budget()).size < 2000]


def damaged(value, others, chance):
    """Encode `value` with some bytes changed, or with some of its records' fields replaced."""
    if chance.random() < 0.4:
        data = bytearray(b"".join(codec.dump(value, Budget()).chunks()))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 127, 128, 255, chance.randrange(256)])
        return Stream([data])

    def replace(field):
        if isinstance(field, Parts):
            return Parts(list(map(replace, field.values)))
        if chance.random() > 0.15:
            return field
        alike = [other for other in others if isinstance(other, type(field))]
        return chance.choice(chance.choice([EXTREMES, others, alike or others]))

    def split(value, budget):
        kind, *fields = codec._split(value, budget)
        return kind, *map(replace, fields)

    with contextlib.suppress(CannotCross):
        return Writer(Budget(100_000), split).write(value)
    return Stream()


def main(seed, count):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    chance, others, loaded = random.Random(seed), samples(), 0
    with open("/proc/self/statm") as file:
        limit = int(file.read().split()[0]) * resource.getpagesize() + (2 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for _ in range(count):
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            value = codec.load(damaged(chance.choice(others), others, chance), Budget(10**7), "")
        except CannotCross as error:
            assert "MemoryError" not in str(error), error
            continue
        loaded += 1
        # A notebook shows it next. That may raise, as for a date out of range, but must not crash.
        with contextlib.suppress(Exception):
            repr(value)
    print(loaded, count - loaded)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
