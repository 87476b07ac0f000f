"""A wrong argument gets one clear error that names it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandlot import InvalidArgument, Sandbox, SandlotError, TooLarge, Unsupported
from sandlot.base.sizes import parse_size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"provider": "bubblewarp"}, "provider 'bubblewarp'. Did you mean 'bubblewrap'"),
        ({"provider": 3}, "provider=3"),
        ({"memory": "lots"}, "memory='lots' is not a size"),
        ({"memory": 512}, "memory=512 must be at least 32 MiB.*counts bytes"),
        ({"memory": -1}, "memory=-1"),
        ({"memory": True}, "memory=True"),
        ({"disk": "1,5 GB"}, "disk='1,5 GB'"),
        ({"disk": "9999999 TiB"}, "disk='9999999 TiB' must be at most"),
        ({"cpus": 0}, "cpus=0"),
        ({"cpus": float("nan")}, "cpus=nan"),
        ({"pids": 10.5}, "pids=10.5 must be a whole number"),
        ({"env": ["A=1"]}, "env must map"),
        ({"env": {"A": 1}}, r"env\['A'\] must be a string"),
        ({"env": {"A=B": "1"}}, "env has a name"),
        ({"mounts": {"data": "."}}, "mounts.*'data' must be absolute"),
        ({"mounts": {"/data": "/no/such"}}, "mounts.*'/no/such'"),
        ({"mounts": {"/data": "/dev/null"}}, "mounts.*neither a folder"),
        ({"mounts": {"/a": ".", "//a/": "."}}, "'/a' twice"),
        ({"approximate_limits": "no"}, "approximate_limits='no'"),
        ({"options": {"cgroup": False}}, "options.*'cgroup'. Did you mean 'cgroups'"),
        ({"options": {"bwrap": "/no/such"}}, "bwrap.*'/no/such'"),
    ],
)
def test_create(arguments, message, boxes):
    with pytest.raises(InvalidArgument, match=message) as caught:
        Sandbox.create(**arguments)
    assert caught.value.__context__ is None or caught.value.__suppress_context__
    assert list(boxes.glob("*")) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"timeout": -1}, "timeout=-1"),
        ({"timeout": 0}, "timeout=0"),
        ({"timeout": "5"}, "timeout='5'"),
        ({"timeout": float("nan")}, "timeout=nan"),
        ({"cwd": "/nope"}, "cwd='/nope'"),
        ({"cwd": "/etc/hosts"}, "cwd='/etc/hosts'.*Not a directory"),
        ({"cwd": ""}, "cwd is empty"),
        ({"command": []}, "command must be"),
        ({"command": b"true"}, "command must be"),
        ({"command": ["echo", 1]}, r"command\[1\]"),
        ({"command": "a\0b"}, "command contains a NUL"),
        ({"command": "\ud800"}, "command has a lone surrogate"),
        ({"command": "x" * (17 << 20)}, "command is over 16 MiB"),
        ({"env": {"A": "x" * 200_000}}, r"env\['A'\] is over 128 KiB"),
        ({"stdin": 5}, "stdin must be"),
        ({"max_output": -1}, "max_output=-1"),
        ({"on_output": "print"}, "on_output must be"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_run(box, arguments, message):
    with pytest.raises((InvalidArgument, TooLarge), match=message):
        box.run(**{"command": "touch ran", **arguments})
    assert box.files.list() == []


def test_an_error_about_env_does_not_show_the_value():
    with pytest.raises(InvalidArgument) as caught:
        Sandbox.create(env={"KEY": "hunter2\0"})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MiB", 512 << 20),
        ("2g", 2 << 30),
        ("2Gi", 2 << 30),
        (" 1.5 GB ", 1_500_000_000),
        ("64 mib", 64 << 20),
        ("1000", 1000),
        (1e9, 10**9),
    ],
)
def test_sizes(text, size):
    assert parse_size("memory", text) == size


@given(st.text("0123456789.,-+e kKmMgGiIbB", max_size=8))
def test_any_text_is_a_size_or_a_clear_error(text):
    try:
        assert parse_size("memory", text) >= 0
    except SandlotError as error:
        assert repr(text) in str(error)


class TestChoosingAProvider:
    def test_letter_case_does_not_matter(self, sandlot_create, monkeypatch):
        monkeypatch.setenv("SANDLOT_PROVIDER", " BubbleWrap ")
        assert sandlot_create().info.provider == "bubblewrap"

    def test_the_environment_cannot_take_isolation_away(self, sandlot_create, monkeypatch):
        monkeypatch.setenv("SANDLOT_PROVIDER", "Subprocess")
        with pytest.raises(Unsupported, match="Name it in the call"):
            Sandbox.create()
        assert sandlot_create("subprocess").info.isolation == "process"

    def test_a_wrong_variable_is_named(self, monkeypatch):
        monkeypatch.setenv("SANDLOT_PROVIDER", "nope")
        with pytest.raises(InvalidArgument, match="SANDLOT_PROVIDER: Unknown provider 'nope'"):
            Sandbox.create()

    def test_another_packages_provider_is_found_by_entry_point(self, sandlot_create, tmp_path, monkeypatch):
        (tmp_path / "theirs.py").write_text(
            "from sandlot.providers.subprocess import SubprocessProvider\n"
            "class Theirs(SubprocessProvider): name = 'theirs'\n"
        )
        (metadata := tmp_path / "theirs-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: theirs\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[sandlot.providers]\ntheirs = theirs:Theirs\n")
        monkeypatch.syspath_prepend(tmp_path)
        box = sandlot_create("theirs")
        assert (box.info.provider, box.run("echo hi").stdout) == ("theirs", "hi\n")
