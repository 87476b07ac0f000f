"""A pytest plugin that skips each test whose program the machine lacks. In CI such a test fails.

`scripts/test` provides each program where it can, and `scripts/_programs.sh` lists them.
"""

import functools
import inspect
import os
import re
import shutil

import pytest

from support.paths import ROOT

_UNPACKED = ROOT / ".venv/programs/bin"
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
# Too many tests run these for each to be marked. A test needs one if its source or its parameters name it.
_EVERYDAY = ("cc", "curl", "git", "node", "npm", "pgrep", "wget")
# A box has these only if the system's own folders do.
_IN_BOXES = (*_EVERYDAY, "dash", "make", "mkfs.ext4", "psql", "ssh")


def unavailable(why):
    """Skip this test, or the module that is being imported. In CI, fail."""
    __tracebackhide__ = True
    if os.environ.get("CI"):
        pytest.fail(f"CI may not skip this: {why}", pytrace=False)
    pytest.skip(why, allow_module_level=True)


def require(program):
    """The path of a program that this test can't do without."""
    __tracebackhide__ = True
    return _find(program) or unavailable(f"needs {program}, which is not installed")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*programs): skipped without them, or failed if CI is set")
    # So that plain `pytest` finds what `scripts/test` unpacked.
    if str(_UNPACKED) not in os.environ["PATH"].split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([str(_UNPACKED), os.environ["PATH"]])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    needed = [program for mark in item.iter_markers("needs") for program in mark.args]
    for program in needed + [each for each in _lacking() if re.search(rf"\b{each}\b", _text_of(item))]:
        require(program)


def _find(program):
    return shutil.which(program, path=_SYSTEM_PATH if program in _IN_BOXES else None)


@functools.cache
def _lacking():
    return [program for program in _EVERYDAY if not _find(program)]


def _text_of(item):
    """A test's parameters, and its source with that of the module's functions and fixtures that it names."""
    function = inspect.unwrap(item.function)
    names = {*function.__code__.co_names, *item.fixturenames}
    helpers = [inspect.unwrap(function.__globals__[name]) for name in names & function.__globals__.keys()]
    # A decorator may list other cases' programs.
    own = inspect.getsource(function).partition(f"def {function.__name__}")[2]
    sources = [inspect.getsource(each) for each in helpers if inspect.isfunction(each)]
    return "\n".join([repr(item.callspec.params) if hasattr(item, "callspec") else "", own, *sources])
