"""The real CLI in a real box, and the vendors' real libraries. The clouds themselves are stand-ins."""

import asyncio
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import sandlot_claude
from sandlot import AuthFailed, InvalidArgument, Sandbox, Unavailable
from sandlot_claude import _clouds
from sandlot_claude._access import model_access, split_settings
from sandlot_testing import ToolCall
from support import clouds, trees
from support.clouds import API_KEY, KEY_ID, SECRET_KEY, Clouds
from support.command_line import output
from support.offline import run_offline

ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/mine"
LOOK = (
    "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline | tr '\\0' '\\n' | sort -u | grep -i -e dummy -e aws"
)
LOOK += "; grep -rhsi -e 'dummy[-/]' -e AKIA[D] . ~ /tmp | head -c 4000"
# For each cloud: a login that expires, the variable with the placeholder, and the URL of a model call.
LOGINS = {
    "Bedrock": (
        Clouds.aws_role,
        "AWS_BEARER_TOKEN_BEDROCK",
        "https://bedrock-runtime.eu-west-1.amazonaws.com/model/eu.anthropic.claude-v1:0/invoke",
    ),
    "Vertex": (
        Clouds.google_account,
        "ANTHROPIC_AUTH_TOKEN",
        "https://us-east5-aiplatform.googleapis.com/v1/projects/my-project/locations/us-east5/publishers"
        "/anthropic/models/claude@1:rawPredict",
    ),
    "Foundry": (
        Clouds.azure_application,
        "ANTHROPIC_FOUNDRY_AUTH_TOKEN",
        "https://mine.services.ai.azure.com/anthropic/v1/messages",
    ),
}
each_cloud = pytest.mark.parametrize("cloud", LOGINS)


def offline(test):
    """Runs the test in a network with only loopback, since the libraries look for metadata servers."""

    def run(tmp_path, **arguments):
        program = f"import runpy; runpy.run_path({__file__!r})[{test.__name__!r}].test(**{arguments!r})"
        env = {"PYTHONPATH": str(Path(clouds.__file__).parents[1]), "SANDLOT_AUTO": "bubblewrap"}
        run_offline(program, cwd=tmp_path, home=tmp_path, env=env)

    names = ["tmp_path", *inspect.signature(test).parameters]
    run.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    )
    run.test = test
    return pytest.mark.slow(run)


def converse(box, **options):
    from claude_agent_sdk import ClaudeAgentOptions

    async def run():
        chosen = ClaudeAgentOptions(permission_mode="bypassPermissions", **options)
        return [each async for each in sandlot_claude.query(prompt="Go.", sandbox=box, options=chosen)]

    return asyncio.run(run())[-1].result


def call(box, cloud, url=None, *more):
    """Returns the status and the whole answer."""
    _, variable, usual = LOGINS[cloud]
    script = f'curl -si --path-as-is -w "\\n%{{http_code}}" -H "Authorization: Bearer ${variable}" "$@"'
    body = json.dumps({"messages": [{"role": "user", "content": "Hi."}]})
    answer, _, status = box.run(["sh", "-c", script, "-", "-d", body, url or usual, *more]).stdout.rpartition(
        "\n"
    )
    return int(status), answer


def assert_none_in(text, stand_in):
    stored = (path for path in Path(os.environ["SANDLOT_HOME"]).rglob("*.json*") if path.is_file())
    text += "".join(path.read_text(errors="replace") for path in stored)
    assert [value for value in stand_in.credentials() if value in text] == []


@each_cloud
@offline
def test_an_agent_works_past_its_first_token_and_never_sees_one(cloud):
    def look(_):
        stand_in.expire()
        return ToolCall("Bash", {"command": LOOK})

    stand_in = Clouds(
        [
            lambda request: look(request) if request.body.get("tools") else "Hi.",
            lambda request: request.tool_results[0],
        ],
        lifetime=30,
    )
    os.environ.update(LOGINS[cloud][0](stand_in))
    with Sandbox.create() as box:
        found = converse(box)
        assert f"{LOGINS[cloud][1]}=sandlot-placeholder-" in found
        assert stand_in.refused == []
        assert [event for event in box.audit().of("network") if not event.detail["allowed"]] == []
        assert [(each.detail["name"], each.detail["ok"]) for each in box.audit().of("tool")] == [
            ("Bash", True)
        ]
        assert not box.audit().of("gap")
        assert box.info.network == "none"
    assert LOGINS[cloud][2].split("/")[2] in dict(stand_in.calls)
    assert_none_in(found + json.dumps([request.body for request in stand_in.model.requests]), stand_in)


@offline
def test_the_command_finds_a_cloud_in_the_users_settings():
    stand_in = Clouds([ToolCall("Bash", {"command": LOOK}), lambda request: request.tool_results[0]])
    trees.write(
        Path.home(), {".claude/settings.json": json.dumps({"env": stand_in.aws_role()}), "app/a": "a"}
    )
    try:
        found = output("claude", "app", "--name", "on-bedrock", "-p", "Go.")
        assert_none_in(found, stand_in)
    finally:
        output("rm", "-f", "on-bedrock")
    assert "AWS_BEARER_TOKEN_BEDROCK=sandlot-placeholder-" in found
    assert stand_in.refused == []


@offline
def test_keys_in_the_options_stay_out_and_an_arn_is_signed():
    stand_in = Clouds([ToolCall("Bash", {"command": LOOK}), lambda request: request.tool_results[0]])
    # The host's login is for something else.
    os.environ.update(AWS_BEARER_TOKEN_BEDROCK="another-key-of-the-host", AWS_PROFILE="missing")
    env = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_ACCESS_KEY_ID": KEY_ID, "COPY": f"also {SECRET_KEY}"}
    settings = {"AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_REGION": "eu-west-1", "ANTHROPIC_MODEL": ARN}
    found = converse(None, env=env, settings=json.dumps({"env": settings}))
    assert "COPY=also sandlot-placeholder-" in found
    assert "AWS_ACCESS_KEY_ID" not in found
    path = f"/model/{ARN.replace('/', '%2F')}/invoke-with-response-stream"
    assert ("bedrock-runtime.eu-west-1.amazonaws.com", path) in stand_in.calls
    assert stand_in.refused == []
    assert_none_in(found, stand_in)


@offline
def test_api_keys_and_gateways():
    stand_in = Clouds([ToolCall("Bash", {"command": LOOK}), lambda request: request.tool_results[0]])
    gateway = {"CLAUDE_CODE_SKIP_VERTEX_AUTH": "1", "ANTHROPIC_VERTEX_BASE_URL": "https://gateway.test/g/v1"}
    header = {"ANTHROPIC_CUSTOM_HEADERS": f"x-api-key: {API_KEY}"}
    cases = [
        ("bedrock-runtime.us-east-1.amazonaws.com", "BEDROCK", {"AWS_BEARER_TOKEN_BEDROCK": API_KEY}),
        ("mine.services.ai.azure.com", "FOUNDRY", {"ANTHROPIC_FOUNDRY_API_KEY": API_KEY}),
        ("gateway.test", "VERTEX", {**gateway, "ANTHROPIC_AUTH_TOKEN": API_KEY, "GCLOUD_PROJECT": "p"}),
        ("mine.services.ai.azure.com", "FOUNDRY", {"CLAUDE_CODE_SKIP_FOUNDRY_AUTH": "1", **header}),
    ]
    with Sandbox.create() as box:
        for host, cloud, env in cases:
            env |= {f"CLAUDE_CODE_USE_{cloud}": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "mine"}
            found = converse(box, env=env)
            assert "sandlot-placeholder-" in found
            assert stand_in.calls[-1][0] == host
            assert_none_in(found, stand_in)
    assert stand_in.refused == []


@offline
def test_a_launched_script():
    stand_in = Clouds()
    os.environ.update(stand_in.azure_application())
    Path("agent.py").write_text(
        "import asyncio, claude_agent_sdk\n"
        "async def main():\n"
        "    print([each async for each in claude_agent_sdk.query(prompt='Go.')][-1].result)\n"
        "asyncio.run(main())\n"
    )
    assert sandlot_claude.launch("agent.py").check().stdout == "Hello.\n"
    Path("agent.py").write_text(f"secret = {clouds.CLIENT_SECRET!r}")
    with pytest.raises(InvalidArgument, match="holds the value of AZURE_CLIENT_SECRET"):
        sandlot_claude.launch("agent.py")


@each_cloud
@offline
def test_only_model_calls_are_authorized_and_an_echo_is_masked(cloud):
    stand_in = Clouds()
    url = LOGINS[cloud][2]
    host = url.split("/")[2]
    others = {
        "Bedrock": [
            [f"https://{host}/guardrail/a/version/1/apply"],
            [f"https://{host}/model/eu.amazon.nova-pro-v1:0/invoke"],
            [url.replace("/invoke", "/converse")],
            [f"https://{host}/model/{ARN}/invoke"],
            [f"https://{host}/model/{ARN.replace('/', '%2F')}/invoke"],
            [f"https://{host}/model/../async-invoke/invoke"],
            ["https://bedrock.eu-west-1.amazonaws.com/inference-profiles"],
            [url.replace("eu-west-1", "us-west-2")],
        ],
        "Vertex": [
            [url.replace("my-project", "another")],
            [url.replace("anthropic/models", "google/models")],
            [url.replace(":rawPredict", ":setIamPolicy")],
            [url.replace("claude@1", "a/../../../../endpoints/1")],
            ["https://storage.googleapis.com/upload/storage/v1/b/mine/o"],
        ],
        "Foundry": [[f"https://{host}/openai/v1/files"], [url.replace("mine.", "another.")]],
    }[cloud]
    others += [[url, "-X", "DELETE"], [f"{url}?$httpMethod=DELETE"], [url, "-H", "x-goog-api-key: theirs"]]
    with (
        Sandbox.create() as box,
        box.grant(secrets=model_access(LOGINS[cloud][0](stand_in), None, None).secrets),
    ):
        for other in others:
            assert "403 sandlot refused" in call(box, cloud, *other)[1], other
        assert stand_in.calls == []
        overrides = ["-H", "X-HTTP-Method-Override: DELETE", "-H", "x-goog-user-project: another"]
        for more in (overrides, ["-H", "Transfer-Encoding: chunked"], ["-H", "Expect: 100-continue"]):
            assert call(box, cloud, url, *more)[0] == 200
        assert not any("DELETE" in str(each[2]) or "another" in str(each[2]) for each in stand_in.seen)
        # One login serves them all.
        assert len(stand_in.issued) == (2 if cloud == "Bedrock" else 1)

        stand_in.echo = True
        status, answer = call(box, cloud)
        assert (status, "*" * 20 in answer) == (307, True)
        assert "403 sandlot refused a connection to elsewhere.test" in call(box, cloud, url, "-L")[1]
        box.run(f"true {stand_in.issued[-1]}")
        assert_none_in(answer + str(list(box.audit())), stand_in)


@each_cloud
@offline
def test_a_login_that_is_missing_or_has_expired(cloud):
    stand_in = Clouds(lifetime=30)
    login = LOGINS[cloud][0](stand_in)
    bare = {name: value for name, value in login.items() if name.startswith(("CLAUDE", "ANTHROPIC"))}
    advice = {"Bedrock": "aws sso login", "Vertex": "gcloud auth", "Foundry": "az login"}[cloud]
    # Without these, each library would go on trying its metadata server for seconds.
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
    os.environ.update(AZURE_TOKEN_CREDENTIALS="EnvironmentCredential", GCLOUD_PROJECT="my-project")
    stand_in.logins_work = False
    with Sandbox.create() as box:
        for env in (bare, login):
            granting = box.grant(secrets=model_access(env, None, None).secrets)
            with (
                pytest.raises(AuthFailed, match=f"no working login for {cloud}.*{advice}") as raised,
                granting,
            ):
                pytest.fail("It was granted.")
            assert_none_in(str(raised.value), stand_in)
        assert box.info.network == "none"


@offline
def test_a_kept_box_renews_its_token_after_its_caller_has_gone():
    stand_in = Clouds(lifetime=30)
    # Its keeper starts with no login in its environment.
    box = Sandbox.create(keep=True)
    try:
        caller = f"""if True:
            import sandlot, sandlot_claude._access as access
            box = sandlot.Sandbox.attach({box.id!r})
            granting = box.grant(secrets=access.model_access({{}}, None, None).secrets)
            with granting as env:
                box.spawn("sleep 100", env=env, grant=granting)
        """
        subprocess.run([sys.executable, "-c", caller], env=os.environ | stand_in.google_account(), check=True)
        for _ in range(2):
            stand_in.expire()
            assert call(box, "Vertex")[0] == 200
        assert_none_in("", stand_in)
    finally:
        box.destroy()


@offline
def test_a_revoked_token_is_replaced_and_a_new_login_is_picked_up():
    stand_in = Clouds()
    with Sandbox.create() as box:
        with box.grant(secrets=model_access(stand_in.azure_application(), None, None).secrets):
            stand_in.expire()
            stand_in.logins_work = False
            assert call(box, "Foundry")[0] == 401
            status, answer = call(box, "Foundry")
            assert (status, "log in again on the host" in answer, "invalid_grant" in answer) == (
                502,
                True,
                False,
            )
            stand_in.logins_work = True
            assert call(box, "Foundry")[0] == 200

        # Many login tools write short-lived keys to this file.
        file = Path("credentials")
        file.write_text("[default]\naws_access_key_id = OLD\naws_secret_access_key = old\n")
        env = {
            "CLAUDE_CODE_USE_BEDROCK": "1",
            "AWS_REGION": "eu-west-1",
            "AWS_SHARED_CREDENTIALS_FILE": str(file),
        }
        with box.grant(secrets=model_access(env, None, None).secrets):
            assert call(box, "Bedrock")[0] == 403
            file.write_text(
                f"[default]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET_KEY}\n"
            )
            assert call(box, "Bedrock")[0] == 200


class TestChoosing:
    """Nothing here starts a signer."""

    @pytest.fixture(autouse=True)
    def _home(self, tmp_path, monkeypatch):
        monkeypatch.setenv("HOME", str(tmp_path))

    @staticmethod
    def env_of(access):
        return access.env({secret.name: "placeholder" for secret in access.secrets})

    def test_the_hosts_cloud_brings_its_models_and_regions(self, monkeypatch):
        host = {
            "CLAUDE_CODE_USE_VERTEX": "1",
            "ANTHROPIC_VERTEX_PROJECT_ID": "p",
            "CLOUD_ML_REGION": "global",
        }
        host |= {"VERTEX_REGION_CLAUDE_HAIKU_4_5": "eu", "ANTHROPIC_DEFAULT_OPUS_MODEL": "claude-opus@1"}
        for name, value in {**host, "ANTHROPIC_API_KEY": API_KEY, "GOOGLE_OTHER": "1"}.items():
            monkeypatch.setenv(name, value)
        access = model_access({}, None, None)
        (secret,) = access.secrets
        assert secret.hosts == ("aiplatform.googleapis.com", "aiplatform.eu.rep.googleapis.com")
        assert self.env_of(access).items() >= host.items()
        assert not {"ANTHROPIC_API_KEY", "GOOGLE_OTHER"} & set(self.env_of(access))
        for env, key in (({}, API_KEY), ({"CLAUDE_CODE_USE_VERTEX": "0"}, None)):
            assert model_access(env, key, None).secrets[0].hosts == ("api.anthropic.com",)

    def test_the_boxs_variables_do_not_reach_the_signer(self):
        env = {"CLAUDE_CODE_USE_BEDROCK": "1", "HOME": "/box", "PYTHONPATH": "/box", "AWS_PROFILE": "dev"}
        given = model_access(env, None, None).secrets[0]._signer[1]
        assert ("/box" in given.values(), given["AWS_PROFILE"]) == (False, "dev")

    def test_an_arn_is_allowed_once_the_user_names_it(self):
        access = model_access({"CLAUDE_CODE_USE_BEDROCK": "1"}, None, None, models=[f"--model={ARN}"])
        assert f"POST /model/{ARN.replace('/', '%2F')}/invoke" in access.secrets[0].paths

    def test_so_is_a_gateways_own_name_for_a_model(self):
        env = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_DEFAULT_OPUS_MODEL": "big[1m]"}
        paths = model_access(env, None, None, models=["xy.anthropic.claude"]).secrets[0].paths
        assert {"POST /model/big/invoke", "POST /model/xy.anthropic.*/invoke"} <= set(paths)

    def test_settings_lose_only_their_credentials(self):
        env = {"AWS_PROFILE": "dev", "AWS_SESSION_TOKEN": "t", "AWS_REGION": "eu-west-1", "OTHER": "1"}
        left, found = split_settings(json.dumps({"env": env}))
        assert json.loads(left) == {"env": {"AWS_REGION": "eu-west-1", "OTHER": "1"}}
        assert found | {"OTHER": "1"} == env

    @pytest.mark.parametrize(
        ("cloud", "env", "message"),
        [
            ("VERTEX", {}, "needs a project"),
            ("VERTEX", {"GCLOUD_PROJECT": "a/*"}, "GCLOUD_PROJECT='a/\\*' is not a name"),
            ("BEDROCK", {"AWS_REGION": "a.test/"}, "AWS_REGION='a.test/' is not a name"),
            ("BEDROCK", {"ANTHROPIC_BEDROCK_BASE_URL": "a.test"}, "ANTHROPIC_BEDROCK_BASE_URL must be like"),
            ("BEDROCK", {"CLAUDE_CODE_USE_VERTEX": "1"}, "BEDROCK and CLAUDE_CODE_USE_VERTEX are set"),
            ("FOUNDRY", {}, "ANTHROPIC_FOUNDRY_RESOURCE or"),
        ],
    )
    def test_a_mistake_is_named(self, cloud, env, message):
        with pytest.raises(InvalidArgument, match=message):
            model_access({f"CLAUDE_CODE_USE_{cloud}": "1", **env}, None, None)

    def test_only_a_login_needs_the_extra(self, monkeypatch):
        monkeypatch.setattr(_clouds, "find_spec", lambda _: None)
        env = {"CLAUDE_CODE_USE_BEDROCK": "1"}
        with pytest.raises(Unavailable, match=r"pip install '\.\[bedrock\]'"):
            model_access(env, None, None)
        assert model_access(env | {"AWS_BEARER_TOKEN_BEDROCK": API_KEY}, None, None).secrets

    def test_no_library_is_imported(self):
        program = (
            "import sys; from sandlot_claude._access import model_access\n"
            "model_access({'CLAUDE_CODE_USE_BEDROCK': '1'}, None, None)\n"
            "assert not {'botocore', 'google.auth', 'azure.identity', 'claude_agent_sdk'} & set(sys.modules)"
        )
        subprocess.run([sys.executable, "-c", program], check=True)
