"""The bytes of a variable, also of one that no honest box would send."""

from sandlot.keeper.kernel import values as codec
from sandlot.keeper.kernel.value_format import Budget


def dump(value):
    return b"".join(codec.dump(value, Budget()).chunks())


def record(kind, *fields):
    return b"r%c%c%b" % (len(fields), len(kind), kind.encode()) + b"".join(map(dump, fields))
