"""The server asks its client's user for hosts, files and writes. Only their yes widens anything."""

import asyncio
import os
import shlex

import pytest
from mcp import MCPError, types

from sandlot import Sandbox
from support import trees
from support.mcp_servers import EVERYTHING, MODES, User, in_process, until

both_versions = pytest.mark.parametrize("mode", MODES)
NOT_YES = [
    None,
    False,
    "true",
    types.ElicitResult(action="cancel"),
    types.ElicitResult(action="decline", content={"answer": True}),
]


@pytest.fixture
def home(tmp_path):
    return trees.write(tmp_path / "files", {"a.csv": "1\n", "b.csv": "2\n", "project/code.py": "one\n"})


def fetch(server):
    return f"curl -fsS http://host.docker.internal:{server.port}/"


@both_versions
async def test_a_yes_shares_one_path_for_reading(home, mode):
    async with in_process(user := User(True), mode) as mcp:
        pushed = await mcp.data("push", local=str(home / "a.csv"))
        assert pushed["to"] == "/workspace/a.csv"
        await mcp.text("push", local=str(home / "a.csv"), remote="again/")
        assert len(user.asked) == 1 and f"the file `{home}/a.csv`" in user.asked[0]
        assert f"--root {home}" in await mcp.error("push", local=str(home / "b.csv"))
        await mcp.text("write_file", path="a.csv", content="box")
        assert "did not agree" in await mcp.error("pull", remote="a.csv", local=str(home), overwrite=True)
        assert "Replace: `a.csv`" in user.asked[-1]
        assert (await mcp.text("run", command="ls")).split() == ["a.csv", "again"]
    assert (home / "a.csv").read_text() == "1\n"


@both_versions
async def test_nothing_but_a_yes_widens_anything(home, serve, mode):
    async with in_process(user := User(*NOT_YES * 3), mode) as mcp:
        await mcp.text("write_file", path="mine", content="")
        for _ in NOT_YES:
            assert "did not agree" in await mcp.error("push", local=str(home))
        for _ in NOT_YES:
            assert "did not agree" in await mcp.error("pull", remote="mine", local=str(home))
        for _ in NOT_YES:
            server = serve()
            assert f"--allow localhost:{server.port}" in await mcp.error("run", command=fetch(server))
            assert not server.seen
        assert (len(user.asked), await mcp.text("run", command="ls")) == (15, "mine")
    assert not (home / "mine").exists()


@pytest.mark.parametrize("reason", ["the client can't", "the operator forbids it"])
async def test_without_questions_the_result_names_the_flag(home, serve, reason):
    user = None if reason == "the client can't" else User(True, True, True)
    settings = {"ask": frozenset() if user else EVERYTHING, "root": home / "project"}
    async with in_process(user, **settings) as mcp:
        assert (await mcp.error("push", local="../a.csv")).endswith(f"--root {home}")
        server = serve()
        assert f"--allow localhost:{server.port}" in await mcp.error("run", command=fetch(server))
        if user:
            assert (user.asked, "--allow-write" in mcp.client.instructions) == ([], True)
        else:
            assert (await mcp.error("pull", remote=".")).endswith("flag --allow-write.")
            assert (await mcp.error("pull", remote=".", local="..")).endswith(f"--root {home} --allow-write")


@both_versions
async def test_a_command_waits_for_the_answer_and_runs_once(serve, mode):
    first, second = serve(), serve()
    async with in_process(user := User(True, True), mode) as mcp:
        result = await mcp.text("run", command=f"echo >> runs; {fetch(first)} && {fetch(second)}")
        assert "The user has allowed" in result and "your own machine" in user.asked[0]
        assert (await mcp.text("run", command=f"{fetch(first)} > /dev/null; wc -l < runs")) == "1"
    assert (len(user.asked), len(first.seen), len(second.seen)) == (2, 2, 1)


@both_versions
async def test_a_background_process_is_asked_about_at_the_next_call(serve, mode):
    server = serve()
    async with in_process(User(True), mode) as mcp:
        process = (await mcp.data("start_process", command=f"sleep 0.2; {fetch(server)}", wait=0))["process"]
        assert (await mcp.data("read_process", process=process, wait=30))["exit_code"] == 0


async def test_a_read_whose_question_is_abandoned_loses_no_output(serve):
    async with in_process(User()) as mcp:
        command = f"until [ -e go ]; do sleep 0.01; done; echo first; {fetch(serve())}"
        process = (await mcp.data("start_process", command=command, wait=0))["process"]
        session, arguments = mcp.client.session, {"process": process, "wait": 30, "until": "second"}
        await session.call_tool("write_file", {"path": "go", "content": ""}, allow_input_required=True)
        assert (await session.call_tool("read_process", arguments, allow_input_required=True)).input_requests
        # Another call gets the answer, and the first read ends with the process.
        await mcp.result("run", command="sleep 1")
        assert (await mcp.data("read_process", process=process, wait=30))["output"].startswith("first\n")


async def test_an_older_client_gets_a_handle_while_its_user_thinks(home):
    decided = asyncio.Event()
    async with in_process(user := User(decided.wait), "legacy", wait=1) as mcp:
        await mcp.text("list_files")
        waiting = await mcp.data("push", local=str(home / "a.csv"))
        assert waiting["running"] and "question to answer" in waiting["warning"]
        assert (await mcp.data("read_process", process=waiting["process"], wait=0))["running"]
        decided.set()
        while (done := await mcp.data("read_process", process=waiting["process"]))["running"]:
            pass
        assert "/workspace/a.csv" in done["output"] and len(user.asked) == 1


@both_versions
async def test_apply_shows_its_summary_and_each_yes_counts_once(home, mode):
    project = trees.write(home / "project", {"old.py": "", "sub/kept.py": ""})
    async with in_process(user := User(None, True), mode, root=project) as mcp:
        await mcp.text("push")
        await mcp.text("run", command="echo two > code.py; rm old.py; touch $'new\\n`x`' .envrc sub/more.py")
        await mcp.text("diff")
        assert "Nothing was written" in await mcp.error("apply")
        assert user.asked[0].split("\n") == [
            f"Let the sandbox delete 1 file, change 1 file, add 2 files in `{project}`?",
            "Delete: `old.py`",
            "Change: `code.py`",
            "Add: `new\\u000a\\u0060x\\u0060`, `sub/more.py`",
        ]
        assert "no such change" in await mcp.error("apply", paths=["/code.py"])
        assert (await mcp.data("apply", paths=["./sub/"]))["copied"] == ["sub/more.py"]
        assert user.asked[1].split("\n")[1:] == ["Add: `sub/more.py`"]
        await mcp.error("apply")
    assert ((project / "code.py").read_text(), (project / "old.py").exists()) == ("one\n", True)


async def pull_while_the_box_changes(before, meanwhile, **arguments):
    """Return the question and the result of a pull, if the box runs `meanwhile` while the user thinks."""

    async def yes():
        box = await asyncio.to_thread(Sandbox.attach, handle)
        assert (await box.aio.run(meanwhile)).ok
        await box.aio.close()
        return True

    async with in_process(user := User(yes)) as mcp:
        await mcp.text("run", command=before)
        handle = (await mcp.data("list_sandboxes"))["sandboxes"][0]["sandbox"]
        result = await mcp.result("pull", overwrite=True, **arguments)
    return user.asked[0], result.structured_content


@pytest.mark.parametrize("exclude", [[], ["!*"]])
async def test_a_pull_writes_only_what_the_user_saw(home, exclude):
    names = ["!x ", "a.csv", "deep/[my] chart*.png", "line\nfeed\r"]
    question, pulled = await pull_while_the_box_changes(
        f"mkdir -p out/deep out/empty; cd out; touch {shlex.join(names)}; mkfifo b.csv",
        "cd out; rm b.csv; mkdir new; echo bad | tee conftest.py b.csv deep/more",
        remote="out",
        local=str(home),
        exclude=exclude,
    )
    assert "replace 1 file, add 3 files" in question and "Add: `!x `, `deep/[my] chart*.png`" in question
    assert (pulled["count"], pulled["to"], pulled["refused"][0][:6]) == (4, str(home), "b.csv:")
    assert sorted(os.listdir(home)) == ["!x ", "a.csv", "b.csv", "deep", "line\nfeed\r", "project"]
    assert (home / "b.csv").read_text() == "2\n"


async def test_a_folder_replaces_a_file_only_if_the_question_says_so(home):
    before = "mkdir -p out/a.csv out/b.csv; touch out/a.csv/x"
    question, _ = await pull_while_the_box_changes(before, "true", remote="out", local=str(home))
    assert question.split("\n")[1:] == ["Replace: `a.csv`", "Add: `a.csv/x`"]
    assert (home / "a.csv/x").exists() and (home / "b.csv").read_text() == "2\n"


@pytest.mark.parametrize(
    ("before", "meanwhile", "remote"),
    [
        ("echo 1 > a.csv", "echo bad > a.csv", "a.csv"),
        ("touch new", "rm new; mkdir -p new/empty; echo bad > new/new", "new"),
        ("mkdir a.csv; touch a.csv/b.csv", "rm -r a.csv; echo bad > a.csv", "a.csv"),
    ],
    ids=["it was the same", "it becomes a folder", "it becomes a file"],
)
async def test_a_pull_gains_nothing_by_changing_after_the_question(home, before, meanwhile, remote):
    await pull_while_the_box_changes(before, meanwhile, remote=remote, local=str(home))
    assert sorted(path.read_text() for path in home.rglob("*") if path.is_file()) == ["1\n", "2\n", "one\n"]


async def test_a_pull_that_would_fail_is_explained_only_where_the_model_may_read(home):
    async with in_process(user := User(), root=home / "project") as mcp:
        await mcp.text("run", command="touch a.csv code.py")
        assert "overwrite=True" in await mcp.error("pull", remote="code.py") and not user.asked
        assert "overwrite" not in await mcp.error("pull", remote="a.csv", local=str(home))
    assert "would fail" in user.asked[0]


async def test_the_question_names_where_a_symlink_leads_and_a_later_one_is_not_followed(home):
    async def after_a_swap():
        (home / "a.csv").unlink()
        (home / "a.csv").symlink_to("b.csv")
        return True

    (home / "project/link").symlink_to("../a.csv")
    async with in_process(user := User(after_a_swap), root=home / "project") as mcp:
        assert "Nothing was copied" in await mcp.error("push", local="link")
    assert f"`{home}/a.csv`" in user.asked[0]


async def test_secrets_and_settings_are_refused_without_a_question(home, own_state):
    trees.write(home, {".ssh/id_rsa": "", ".env": "", "my.toml": ""})
    async with in_process(user := User(*[True] * 9), private=(home / "my.toml",)) as mcp:
        await mcp.text("run", command="touch a .bashrc")
        for path in home / ".ssh", home / ".env", home / "my.toml", own_state, "/proc/self/environ":
            await mcp.error("push", local=str(path))
        for path in home / "my.toml", home / ".mcp.json":
            await mcp.error("pull", remote="a", local=str(path), overwrite=True)
        assert user.asked == []
        assert "unprompted" in await mcp.error("pull", remote=".bashrc", local=str(home))
        await mcp.text("push", local=str(home), remote="got")
        assert (await mcp.text("run", command="ls -A got")).split() == ["a.csv", "b.csv", "project"]
    assert not (home / ".bashrc").exists()


@pytest.fixture
def kinds(home, own_state):
    """Paths whose names say nothing of what they are."""
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "A" * 70 + "\n-----END OPENSSH PRIVATE KEY-----\n"
    trees.write(home, {"key": key, "plain": "", "folder/a": "", ".ssh/id_rsa": key})
    for name, target in {"link": ".ssh/id_rsa", "state": own_state, "system": "/proc/self/environ"}.items():
        (home / name).symlink_to(target)
    return [str(home / name) for name in ("key", "link", "state", "system", "plain", "folder", "absent")]


@pytest.mark.parametrize(
    ("tool", "more"),
    [
        ("push", {}),
        ("list_host_files", {}),
        *(("pull", {"remote": remote}) for remote in (".bashrc", "a", "out")),
    ],
)
async def test_without_a_yes_the_model_learns_nothing_of_a_path(kinds, tool, more):
    async with in_process(user := User()) as mcp:
        await mcp.text("run", command="mkdir out; echo 1 | tee .bashrc a out/a")
        answers = {(await mcp.error(tool, local=path, **more)).replace(path, "PATH") for path in kinds}
    assert (len(answers), len(user.asked)) == (1, len(kinds)), answers


async def test_a_yes_does_not_share_a_secret(kinds):
    async with in_process(User(*[True] * 4)) as mcp:
        for path in kinds[:4]:
            assert "did not agree" not in await mcp.error("push", local=path)
        assert await mcp.text("list_files") == "[Nothing found.]"


@pytest.mark.parametrize(
    "typed", ["{}/my data.csv", "'{}/my data.csv' ", '"{}/my data.csv"', "{}/my\\ data.csv"]
)
async def test_the_user_corrects_a_path_as_they_would_paste_it(home, typed):
    (home / "my data.csv").touch()
    async with in_process(user := User(typed.format(home))) as mcp:
        assert (await mcp.data("push", local="/no/such.csv"))["to"] == "/workspace/my data.csv"
    assert "does not exist" in user.asked[0]


async def test_a_whole_home_folder_is_never_shared(home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    async with in_process(User(True, "~")) as mcp:
        assert "did not agree" in await mcp.error("push", local="~")
        assert "whole home folder" in await mcp.error("push", local="/")
        assert await mcp.text("list_files") == "[Nothing found.]"


async def test_the_root_is_listed_freely_and_other_folders_after_a_yes(home):
    async with in_process(user := User(None, True), root=home / "project") as mcp:
        assert (await mcp.data("list_host_files"))["entries"] == [{"path": "code.py", "size": 4}]
        assert "b.csv" not in await mcp.error("list_host_files", local="..")
        assert (await mcp.text("list_host_files", local="..", offset=1)).split("\n")[1:] == [
            "b.csv\t2 bytes",
            "project/",
        ]
        assert "did not agree" in await mcp.error("push", local="../b.csv")
    assert len(user.asked) == 3


async def test_an_answer_counts_only_for_the_question_that_was_put(home):
    yes = types.ElicitResult(action="accept", content={"answer": True})

    async def call(name, **more):
        arguments = {"local": str(home / name)}
        return await mcp.client.session.call_tool("push", arguments, allow_input_required=True, **more)

    async with in_process(User()) as mcp:
        first, second = await call("a.csv"), await call("b.csv")
        answers = dict.fromkeys(first.input_requests, yes)
        assert (await call("b.csv", input_responses=answers)).input_requests == second.input_requests
        assert (await call("b.csv", input_responses=answers, request_state=second.request_state)).is_error
        for state in second.request_state, "made up", first.request_state + "0":
            with pytest.raises(MCPError, match="no longer open"):
                await call("b.csv", input_responses=answers, request_state=state)
        assert await mcp.text("run", command="ls") == "[Exit code 0.]"


async def test_a_cancelled_call_withdraws_its_question(home):
    never = asyncio.Event()
    async with in_process(user := User(never.wait), "legacy") as mcp:
        await mcp.text("write_file", path="mine", content="")
        call = asyncio.create_task(mcp.result("pull", remote="mine", local=str(home)))
        await until(lambda: user.asked)
        call.cancel()
        await asyncio.wait([call])
        await mcp.text("list_files")
        never.set()
        await mcp.text("run", command="sleep 0.2")
    assert "mine" not in os.listdir(home)
