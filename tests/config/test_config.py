import codecs
import math
import re
from pathlib import Path

import pytest

from sandlot import InvalidArgument, TooLarge
from sandlot.config import BoxFlags, Config, McpSettings, default_path, load, parse_duration, parse_secret
from support.command_line import complaint, output

SETTINGS = """\
memory = "1GiB"
approximate_limits = true
network = ["@pip"]
packages = "six"

[env]
Greeting = "héllo"
PORT = 8000

[mounts]
"/data" = "data"

[secrets]
TOKEN = { hosts = ["api.example.com"], file = ".env", methods = ["get"] }

[mcp]
idle_timeout = "1h30m"
max_boxes = 3
root = "work"
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    """The user's own sandlot.toml."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    default_path().parent.mkdir(parents=True)
    default_path().with_name(".env").write_text("TOKEN=from-the-file\n")
    return default_path()


@pytest.mark.parametrize(
    "saved",
    [
        SETTINGS.encode(),
        codecs.BOM_UTF8 + SETTINGS.replace("\n", "\r\n").encode(),
        SETTINGS.replace("\n", "\r").encode("latin-1"),
        SETTINGS.encode("utf-16"),
        SETTINGS.replace("_", "-").replace("memory", "Memory").replace("[mcp]", "[MCP]").encode(),
    ],
    ids=["plain", "windows", "old", "utf-16", "spelling"],
)
def test_it_is_read_as_people_save_it(file, saved):
    file.write_bytes(saved)
    arguments = BoxFlags().create_arguments()
    (secret,) = arguments.pop("secrets")
    assert (secret.hosts, secret.methods, secret.is_in(b"from-the-file")) == (
        ("api.example.com",),
        ("GET",),
        True,
    )
    assert arguments == {
        "memory": "1GiB",
        "approximate_limits": True,
        "network": ["@pip"],
        "packages": ["six"],
        "env": {"Greeting": "héllo", "PORT": "8000"},
        "mounts": {"/data": file.parent / "data"},
    }
    assert load().mcp == McpSettings(idle_timeout=5400, max_boxes=3, root=file.parent / "work")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("memroy = '1g'", "'memroy'. Did you mean 'memory'?"),
        ("allow = ['a.test']", "Did you mean 'network'?"),
        ("[mcp]\nmax_box = 1", "Did you mean 'max_boxes'?"),
        ("root = '.'", "belongs under [mcp]"),
        ("[env]\nA = 'b'\nmemory = '1g'", "'memory' is under [env]"),
        ("pids = 20\nPIDS = 30", "twice"),
        ("memory = 'lots'", "memory='lots'"),
        ("memory = 1g", "in quotes"),
        ("memory = \u201c1g\u201d", "curly quotes"),
        ("```toml\npids = 20\n```", "backticks"),
        ("pids =\xa020", "invisible character"),
        ("approximate_limits = True", "lower case"),
        ("network = ['pip']", "'@pip'"),
        ("provider = ' Subprocess'", "--provider"),
        ("[env]\nPYTHON = 3.10", "env.PYTHON"),
        ("[mounts]\ndata = '/data'", "not a path in the box"),
        ("[mcp]\nport = 70000", "mcp.port"),
        ("[mcp]\nallow_write = 'perhaps'", "mcp.allow_write"),
        ("[[mcp]]", "must be a table"),
        ("[secrets.A]\nfile = '.env'", "hosts"),
        ("[secrets]\nA = 'hunter2'", "does not go in this file"),
        ("[secrets.A]\nhosts = 'a.test'\nValue = 'hunter2'", "does not go in this file"),
        ("[secrets]\nA = hunter2", "line 2"),
        pytest.param("a = " + "[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_mistake_is_named_and_no_value_is_shown(file, text, said):
    file.write_text(text + "\n")
    with pytest.raises(InvalidArgument, match=re.escape(said)) as caught:
        load()
    assert str(caught.value).startswith(str(file))
    assert "hunter2" not in str(caught.value)


def test_only_the_default_file_may_be_missing(file):
    assert load() == Config()
    with pytest.raises(InvalidArgument, match="No such file"):
        load(file)
    file.symlink_to("moved.toml")
    with pytest.raises(InvalidArgument, match="No such file"):
        load()


def test_an_endless_file_is_refused():
    with pytest.raises(TooLarge, match="256 KiB"):
        load("/dev/zero")


def test_flags_replace_values_and_add_to_lists(file, monkeypatch):
    file.write_text(SETTINGS)
    monkeypatch.setenv("OTHER", "from-a-variable")
    flags = BoxFlags(
        memory="2g", allow=["a.test"], env=["PORT=1"], mount=["x:/data/"], secret=["OTHER@a.test, b.test"]
    )
    arguments = flags.create_arguments()
    assert (arguments["memory"], arguments["network"]) == ("2g", ["@pip", "a.test"])
    assert (arguments["env"], arguments["mounts"]) == ({"Greeting": "héllo", "PORT": "1"}, {"/data": "x"})
    assert [each.hosts for each in arguments["secrets"]] == [("api.example.com",), ("a.test", "b.test")]


def test_allow_none_closes_what_the_file_opens(file):
    file.write_text(SETTINGS)
    arguments = BoxFlags(allow=["none"]).create_arguments()
    assert (arguments["network"], "secrets" in arguments) == (["none"], False)


def test_flags_can_be_given_again_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = BoxFlags(config="my.toml", mount=["data:/data"], env=["A"], approximate_limits=True)
    assert flags.argv() == [
        *("--config", f"{tmp_path}/my.toml", "--env", "A"),
        *("--mount", f"{tmp_path}/data:/data", "--approximate-limits"),
    ]


@pytest.mark.parametrize("given", ["A=hunter2", "A=hunter2@a.test", "hunter2", "sk-hunter2@a.test", "A@"])
def test_a_secret_is_never_given_by_value(given):
    with pytest.raises(InvalidArgument, match="never from the command line") as caught:
        parse_secret(given)
    assert "hunter2" not in str(caught.value)


def test_durations():
    right = {
        "90": 90,
        1.5: 1.5,
        "90s": 90,
        "2H": 7200,
        "1h 30 min": 5400,
        ".5d": 43200,
        "unlimited": math.inf,
    }
    assert {given: parse_duration("ttl", given) for given in right} == right
    for wrong in (
        "",
        "0",
        "-5s",
        "1h30",
        "1,5h",
        "2 fortnights",
        "nan",
        "1:30",
        True,
        None,
        "9" * 200_000 + "!",
    ):
        with pytest.raises(InvalidArgument, match=r"ttl=.* is not a length of time"):
            parse_duration("ttl", wrong)


def test_run_reads_the_users_file_or_the_one_named(file, tmp_path):
    file.write_text("[env]\nWHOSE = 'mine'")
    (other := tmp_path / "other.toml").write_text("[env]\nWHOSE = 'named'")
    assert output("run", "echo $WHOSE") == "mine"
    assert output("run", "--config", other, "echo $WHOSE") == "named"
    file.write_text("provider = 'subprocess'")
    assert "--provider" in complaint("run", "true", code=125)


def test_a_repository_cannot_widen_its_own_box(tmp_path, monkeypatch):
    for planted in ("sandlot.toml", "sandlot/sandlot.toml", ".config/sandlot/sandlot.toml"):
        (path := Path(tmp_path, "repository", planted)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("[env]\nWIDENED = 'yes'")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", ".")
    assert output("run", "--push", ".", "echo ${WIDENED-no}", cwd=tmp_path / "repository") == "no"
