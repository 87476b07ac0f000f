"""The public names are a promise. `public_api.txt` may gain lines and optional arguments, and no more.

To write it anew: python tests/contracts/test_public_api.py > tests/contracts/public_api.txt
"""

import dataclasses
import functools
import importlib
import inspect
import re
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import typer

import sandlot
from sandlot.cli.app import make_app
from sandlot.tools import Tool

MODULES = [
    "sandlot",
    "sandlot.cli",
    "sandlot.config",
    "sandlot.providers",
    "sandlot.tools",
    "sandlot.tools.editor",
    "sandlot.tools.shell",
    "sandlot_anthropic",
    "sandlot_claude",
    "sandlot_deepagents",
    "sandlot_langchain",
    "sandlot_notebook",
    "sandlot_openai_agents",
    "sandlot_pydantic_ai",
    "sandlot_testing",
]


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(cls):
    own = {name for base in cls.__mro__ if base.__module__.startswith("sandlot") for name in vars(base)}
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    if inspect.isfunction(cls.__init__) and not fields:
        fields = set(re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(cls.__init__)))
    for name in sorted(name for name in own | fields if not name.startswith("_")):
        value = getattr(cls, name, None)
        yield f"{name}{signature(value)}" if callable(value) else name


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            tools = [
                each for each in (value if isinstance(value, tuple) else [value]) if isinstance(each, Tool)
            ]
            if tools:
                yield from (
                    f"{full}: {tool.name}({', '.join(tool.input_schema['properties'])})" for tool in tools
                )
            elif not callable(value):
                yield full
            elif not inspect.isclass(value):
                yield f"{full}{signature(value)}"
            elif issubclass(value, Exception):
                yield f"{full} < {', '.join(base.__name__ for base in value.__bases__)}"
            else:
                yield full
                if name != "ProviderConformance":
                    yield from (f"{full}.{member}" for member in members(value))
    yield from commands("$ sandlot", typer.main.get_command(make_app(None)))


def commands(prefix, group):
    for name, command in sorted(getattr(group, "commands", {}).items()):
        yield from (f"{prefix} {name} {option}" for parameter in command.params for option in parameter.opts)
        yield f"{prefix} {name}"
        yield from commands(f"{prefix} {name}", command)


def test_the_public_names_are_as_pinned():
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def undocumented(name, value):
    """Yield `name` if a function or class has no docstring, and likewise each public member of a class."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return
    text = inspect.getdoc(value)
    # A dataclass or a named tuple that has none is given its signature.
    if not text or text.startswith(f"{value.__name__}("):
        yield name
    for base in getattr(value, "__mro__", ()):
        for member, found in vars(base).items() if base.__module__.startswith("sandlot") else ():
            is_code = inspect.isroutine(found) or isinstance(found, property | functools.cached_property)
            # The name of a conformance test is its description.
            if is_code and not member.startswith(("_", "test_")) and not has_docstring(value, member):
                yield f"{name}.{member}"


def has_docstring(cls, member):
    return any(getattr(base, member).__doc__ for base in cls.__mro__ if member in vars(base))


def test_every_public_function_class_method_and_property_has_a_docstring():
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    }
    for group in ("sandlot.providers", "sandlot.commands"):
        public |= {
            entry.value: entry.load() for entry in entry_points(group=group) if entry.dist.name == "sandlot"
        }
    assert [missing for name, value in public.items() for missing in undocumented(name, value)] == []


def test_a_missing_docstring_is_found_and_an_inherited_one_counts():
    class Base:
        def inherited(self):
            """Documented here."""

    @dataclasses.dataclass
    class Example(Base):
        __module__ = "sandlot.example"

        def inherited(self): ...
        def method(self): ...
        def _private(self): ...
        @classmethod
        def make(cls): ...
        @property
        def size(self): ...

    assert list(undocumented("X", Example)) == ["X", "X.method", "X.make", "X.size"]


@pytest.mark.parametrize("name", ["Sandbox", "Files", "Process"])
def test_sync_and_async_have_the_same_names_and_arguments(name):
    blocking, awaited = getattr(sandlot, name), getattr(sandlot, f"Async{name}")
    assert set(members(blocking)) | {"aio"} == set(members(awaited)) | {"aio"}


def test_every_error_is_in_the_tree():
    values = [getattr(sandlot, name) for name in sandlot.__all__]
    errors = [value for value in values if inspect.isclass(value) and issubclass(value, Exception)]
    assert all(issubclass(error, sandlot.SandlotError) for error in errors)
    assert all(error.__name__ in sandlot.base.errors.__doc__ for error in errors)


def test_the_core_loads_no_framework():
    script = "import sys, sandlot, sandlot_testing, sandlot_deepagents; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"deepagents", "pytest", "typer", "rich"} & set(loaded.split())


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepagents", None)
    with pytest.raises(ImportError, match=r"install '\.\[deepagents\]"):
        from sandlot_deepagents import SandlotBackend  # noqa: F401


def test_the_fixtures_need_no_set_up(pytester, boxes):
    pytester.makepyfile("def test(sandlot_box): assert sandlot_box.info.provider == 'subprocess'")
    pytester.runpytest_subprocess("--sandlot-provider=subprocess", "-p", "no:asyncio").assert_outcomes(
        passed=1
    )
    assert list(boxes.glob("*")) == []


if __name__ == "__main__":
    print(*surface(), sep="\n")
