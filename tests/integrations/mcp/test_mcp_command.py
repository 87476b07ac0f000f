"""The MCP server's flags, its table in sandlot.toml, and the settings that it prints for clients."""

import json
import math
import os
import subprocess
import sys
import tomllib

import pytest
from mcp import Client, StdioServerParameters

from sandlot import InvalidArgument
from sandlot.cli import main
from sandlot_mcp import command
from sandlot_mcp._settings import read_tokens
from support.mcp_servers import TOKENS, Caller

VALUE = "real-0123456789abcdef"


@pytest.fixture
def cli(monkeypatch, capfd, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "project").mkdir()

    def cli(*words):
        monkeypatch.setattr(sys, "argv", ["sandlot", "mcp", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capfd.readouterr()

    return cli


def entry_in(client, text):
    (servers,) = (tomllib.loads if client == "codex" else json.loads)(text).items()
    assert servers[0] == {"codex": "mcp_servers", "vscode": "servers"}.get(client, "mcpServers")
    return servers[1]["sandlot"]


@pytest.mark.parametrize(
    ("client", "passed_on"),
    [
        ("claude-code", "${KEY}"),
        ("Claude Desktop", ""),
        ("cursor", "${env:KEY}"),
        ("vscode", "${env:KEY}"),
        ("codex", None),
    ],
)
def test_settings_have_the_flags_and_no_secret(cli, client, passed_on, tmp_path, only):
    only({"KEY": VALUE})
    odd = 'A="\\é😀\x7f\n'
    code, out, err = cli("--root", "project", "config", client, "--secret", "KEY@api.test", "-e", odd)
    entry = entry_in(client, out)
    assert (code, entry["command"], VALUE in out + err) == (0, sys.executable, False)
    assert entry["args"][4:] == [
        "--root",
        str(tmp_path / "project"),
        "--env",
        odd,
        "--secret",
        "KEY@api.test",
    ]
    assert entry["env"].get("KEY") == passed_on and "KEY" in err
    assert entry.get("env_vars") == (["KEY"] if client == "codex" else None)


@pytest.fixture
def only(monkeypatch):
    """Sets these variables, and takes away all others that a server might be given."""

    def only(variables):
        for name in set(os.environ) - {"HOME", "PATH", "SANDLOT_HOME", "XDG_CONFIG_HOME"}:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return only


@pytest.mark.parametrize("client", ["claude-code", "claude-desktop", "cursor", "vscode", "codex"])
def test_settings_bring_the_server_what_it_reads_and_hold_no_secret(cli, client, only, tmp_path):
    plain = {
        "DOCKER_HOST": "ssh://me@engine.test",
        "XDG_RUNTIME_DIR": "/run/user/7",
        "http_proxy": "http://proxy.test:3128",
        "NO_PROXY": "a.test,b.test",
    }
    secret = {
        "E2B_API_KEY": VALUE,
        "HTTPS_PROXY": f"http://me:{VALUE}@proxy.test",
        "ALL_PROXY": f"{VALUE}@proxy.test",
        "PIP_INDEX_URL": f"https://index.test/{VALUE}/simple",
    }
    only({**plain, **secret, "KUBECONFIG": "a:/b", "DAYTONA_API_KEY": VALUE, "OTHER": "1"})
    code, out, err = cli("config", client, "--provider", "e2b", "--allow", "@pip")
    assert (code, VALUE in out + err) == (0, False)
    entry = entry_in(client, out)
    env = {name: entry["env"][name] for name in entry["env"].keys() - {"SANDLOT_HOME", "XDG_CONFIG_HOME"}}
    reference = {"claude-code": "${{{}}}", "claude-desktop": ""}.get(client, "${{env:{}}}")
    passed_on = {} if client == "codex" else {name: reference.format(name) for name in secret}
    assert env == {**plain, **passed_on, "KUBECONFIG": f"{tmp_path}/a:/b"}
    assert set(entry.get("env_vars", passed_on)) == set(secret)
    assert all(name in err for name in secret)


def test_settings_name_a_providers_key_that_is_not_set_yet(cli, only):
    only({"SANDLOT_PROVIDER": "daytona", "HTTP_PROXY": VALUE})
    _, out, _ = cli("config", "codex", "--secret", "HTTP_PROXY@api.test")
    assert (entry_in("codex", out)["env_vars"], VALUE in out) == (["HTTP_PROXY", "DAYTONA_API_KEY"], False)


@pytest.mark.parametrize("client", ["claude-code", "cursor", "vscode", "codex"])
def test_settings_for_http_name_the_tokens_variable(cli, client, monkeypatch):
    monkeypatch.setenv("SANDLOT_MCP_TOKEN", TOKENS[0])
    _, out, err = cli("config", client, "--http", "--port", "9000", "--memory", "1g")
    assert entry_in(client, out)["url"] == "http://127.0.0.1:9000/mcp"
    assert "SANDLOT_MCP_TOKEN" in out and TOKENS[0] not in out + err
    assert "sandlot mcp --http --port 9000 --memory 1g" in err


@pytest.mark.slow
async def test_printed_settings_work_from_a_repository_that_would_widen_them(cli, tmp_path):
    (tmp_path / "project/a").write_text("hello")
    (tmp_path / "mine.toml").write_text('[mcp]\nroot = "project"\nmax_boxes = 1\n')
    (elsewhere := tmp_path / "repository").mkdir()
    (elsewhere / "mcp.py").write_text("raise SystemExit('the wrong module')")
    (elsewhere / "sandlot.toml").write_text("[mcp]\nallow_write = true\n")
    entry = entry_in(
        "claude-desktop", cli("config", "claude-desktop", "--config", "mine.toml", "-e", "A=b")[1]
    )
    async with Client(StdioServerParameters(**entry, cwd=elsewhere)) as client:
        mcp = Caller(client)
        assert "fork" not in await mcp.names()
        assert "is read-only" in await mcp.error("pull", remote=".")
        await mcp.text("push")
        assert await mcp.text("run", command="cat a; echo $A") == "hellob"


def test_flags_come_before_the_file(cli, tmp_path, monkeypatch):
    served = []
    monkeypatch.setattr(command, "_serve", lambda *arguments: served.append(arguments))
    (tmp_path / "config/sandlot").mkdir(parents=True)
    table = f'root = "{tmp_path}"\nallow_write = true\nhttp = true\nport = 9000\nmax_boxes = 3'
    (tmp_path / "config/sandlot/sandlot.toml").write_text(f'memory = "1g"\n[mcp]\n{table}\n')
    cli()
    cli("--stdio", "--no-allow-write", "--max-boxes", "2", "--memory", "2g")
    cli("--idle-timeout", "2m")
    assert [(s.allow_write, s.max_boxes, s.idle_timeout, port) for s, port, _ in served] == [
        (True, 3, 3600, 9000),
        (False, 2, math.inf, None),
        (True, 3, 120, 9000),
    ]
    assert served[1][0].create["memory"] == "2g"


@pytest.mark.parametrize(
    ("flags", "asked"),
    [
        ("", "network read write"),
        ("--no-ask", ""),
        ("--http", ""),
        ("--http --ask", "network read write"),
        ("--no-allow-write", "network read"),
        ("--allow none", "read write"),
    ],
)
def test_the_operator_chooses_what_may_be_asked(cli, monkeypatch, flags, asked):
    served = []
    monkeypatch.setattr(command, "_serve", lambda settings, *_: served.append(settings))
    cli(*flags.split())
    assert sorted(served[0].ask) == asked.split()


def test_settings_carry_the_flags_for_questions_waits_and_a_kept_box(cli):
    flags = ["--no-ask", "--wait", "unlimited", "--box", "work"]
    assert entry_in("cursor", cli("config", "cursor", *flags)[1])["args"][4:] == flags


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("config", "claude-code"),
        ("serve", "Give only flags"),
        ("config emacs", "Choose from"),
        ("config claude-desktop --http", "Leave out --http"),
        ("config cursor --http --port 0", "Choose a port"),
        ("--allow-write", "needs --root"),
        ("--root missing", "not a folder"),
        ("--root=", "is empty"),
        ("--port 9000", "Add --http"),
        ("--max-boxes 0", "--max-boxes"),
        ("--box=", "not a name"),
        ("--wait soon", "not a length of time"),
        ("--http --port 0 --box a --token-file tokens", "only one token"),
        ("--idle-timeout soon", "not a length of time"),
        ("--http --port 0 --memory lots", "memory"),
        ("--http --token-file missing", "can't be read"),
        ("--http --root project --token-file project/file", "any caller could read it"),
        ("--root project --allow-write --config project/file", "could rewrite it"),
        ("--root project --allow-write --config project/link", "could rewrite it"),
    ],
)
def test_a_mistake_gets_one_line(cli, words, said, tmp_path):
    (tmp_path / "project/file").touch()
    (tmp_path / "outside").touch()
    (tmp_path / "tokens").write_text("\n".join(TOKENS))
    (tmp_path / "project/link").symlink_to("../outside")
    code, out, err = cli(*words.split())
    assert (bool(code), out, err.count("\n")) == (True, "", 1)
    assert said in err


def test_tokens_are_read_as_people_save_them_and_never_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDLOT_MCP_TOKEN", f"{TOKENS[0]}\n")
    assert read_tokens(None) == [TOKENS[0]]
    (file := tmp_path / "tokens").write_text(f"{TOKENS[1]}\r\n", encoding="utf-16")
    assert read_tokens(file) == [TOKENS[1]]
    for text, said in ("\nhunter2", "Line 2"), ("# none", "no token"), ("x" * (2 << 20), "over 1 MiB"):
        file.write_text(text)
        with pytest.raises(InvalidArgument, match=said) as raised:
            read_tokens(file)
        assert "hunter2" not in str(raised.value)


def test_without_the_extra_help_works_and_serving_names_it():
    def without(*words):
        script = "import sys; sys.modules['mcp'] = None; from sandlot.cli import main; main()"
        return subprocess.run(
            [sys.executable, "-c", script, *words], capture_output=True, text=True, check=False
        )

    assert "--allow-write" in without("mcp", "--help").stdout
    (line,) = without("mcp").stderr.splitlines()
    assert "'.[mcp]'" in line
