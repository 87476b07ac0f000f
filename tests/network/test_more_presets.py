"""`@cargo`, `@go`, `@maven`, `@conda`, `@github` and `@huggingface`, against mirrors on loopback."""

import hashlib
import io
import json
import os
import tarfile
import zipfile

import pytest

from sandlot import Unsupported
from sandlot.network.hosts import Target
from sandlot.network.policy import Policy
from sandlot.network.presets import mirror_settings, resolve_preset
from sandlot.network.registries import package_presets
from sandlot.state.home import state_home
from support.runtimes import with_programs

PASSWORD = "mirror-s3cret-password"
SETTINGS = {
    "@cargo": (".cargo/config.toml", 'source.crates-io.replace-with = "m"\nsource.m.registry = "sparse+URL"'),
    "@go": (".config/go/env", "GOSUMDB=off\nGOPROXY=URL,direct"),
    "@maven": (
        ".m2/settings.xml",
        '<?xml version="1.0" encoding="UTF-8"?>\n<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">\n'
        "<mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>URL</url></mirror></mirrors></settings>",
    ),
    "@conda": (".condarc", "channel_alias: URL\ndefault_channels:\n  - URLmain"),
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Writes a file in the home folder of a user who has no other settings."""
    prefixes = ("CARGO_", "GO", "CONDA", "MAMBA", "HF_", "GH_", "GITHUB_", "NETRC", "XDG_CONFIG_")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        monkeypatch.delenv(name)
    # The state folder must not move with the home folder.
    monkeypatch.setenv("SANDLOT_HOME", str(state_home()))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def write(name, content):
        path = tmp_path / "home" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())

    return write


@pytest.fixture
def mirror(serve):
    """A mirror that serves its `pages` to those who have the password."""
    server = serve(name="mirror.test")
    server.url, server.pages = f"https://mirror.test:{server.port}", {}

    def answer(request):
        given = request.headers.get("Authorization", "")
        if given != PASSWORD and not (given.startswith("Basic ") and request.login == f"me:{PASSWORD}"):
            request.answer(status=401, WWW_Authenticate='Basic realm="mirror"')
        else:
            request.answer(server.pages.get(request.path, b""), 200 if request.path in server.pages else 404)

    server.otherwise = answer
    return server


def hosts(name):
    return {rule.host for rule in resolve_preset(name).rules}


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def tarred(files, compression="gz"):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content.encode()))
    return packed.getvalue()


def assert_read_only_and_hidden(box, mirror, *files):
    assert PASSWORD not in box.run(f"env; cat {' '.join(files) or '/dev/null'}").check().stdout
    placeholders = (
        f"$( (env; cat {' '.join(files) or '/dev/null'}) | grep -o 'sandlot-placeholder-[0-9a-f]*')"
    )
    box.run(f'for each in {placeholders}; do curl -s -d x -H "Authorization: $each" {mirror.url}; done')
    uploads = [headers["Authorization"] for method, _, headers in mirror.seen if method == "POST"]
    assert uploads and PASSWORD not in uploads


@pytest.mark.parametrize(
    ("name", "needed"),
    [
        ("@cargo", {"index.crates.io", "static.crates.io"}),
        ("@go", {"proxy.golang.org", "sum.golang.org", "storage.googleapis.com"}),
        ("@maven", {"repo.maven.apache.org", "plugins.gradle.org", "plugins-artifacts.gradle.org"}),
        ("@conda", {"conda.anaconda.org", "repo.anaconda.com"}),
        ("@github", {"github.com", "codeload.github.com", "release-assets.githubusercontent.com"}),
        ("@huggingface", {"huggingface.co", "*.hf.co"}),
    ],
)
def test_with_no_mirror_it_has_the_public_hosts_and_no_token(home, monkeypatch, name, needed):
    for variable in ("GH_TOKEN", "GITHUB_TOKEN", "HF_TOKEN", "CARGO_REGISTRY_TOKEN"):
        monkeypatch.setenv(variable, PASSWORD)
    home(".cargo/credentials.toml", f'[registry]\ntoken = "{PASSWORD}"')
    preset = resolve_preset(name)
    assert needed <= {rule.host for rule in preset.rules}
    assert (preset.secrets, preset.env, any(preset.placed.values())) == ([], {}, False)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_mirror_replaces_them_however_its_file_was_saved(home, name, encoding):
    file, content = SETTINGS[name]
    before = mirror_settings()
    home(file, content.replace("URL", "https://mirror.test/").replace("\n", "\r\n").encode(encoding))
    assert hosts(name) - {"services.gradle.org", "downloads.gradle.org"} == {"mirror.test"}
    assert mirror_settings() != before


@pytest.mark.parametrize("name", ["@cargo", "@maven", "@conda"])
def test_a_broken_file_is_named_and_not_quoted(home, name):
    home(SETTINGS[name][0], f"a: [<{PASSWORD}")
    with pytest.raises(Unsupported, match="has a syntax error") as caught:
        resolve_preset(name)
    assert os.path.basename(SETTINGS[name][0]) in str(caught.value) and PASSWORD not in str(caught.value)


def test_a_mirror_that_is_no_host_is_named(home):
    home(".config/go/env", 'GOPROXY="direct"')
    with pytest.raises(Unsupported, match=r"@go can't use this machine's settings.*is not a host"):
        resolve_preset("@go")


def test_a_setup_gets_the_package_registries_only(sandlot_create, mirror, home):
    home(".config/go/env", f"GOPROXY={mirror.url}")
    setup = "curl -s -o /dev/null -w '%{http_code}' $GOPROXY > go; curl -s http://github.com > github"
    box = sandlot_create(setup=f"go mod download; {setup}")
    assert (box.files.read_text("go"), box.info.network) == ("401", "none")
    assert "--allow @github" in box.files.read_text("github")


def test_a_setup_that_names_no_client_is_advised_its_preset(sandlot_create, mirror, home):
    home(".config/go/env", f"GOPROXY={mirror.url}")
    box = sandlot_create(setup="{ echo ${GOPROXY-unset}; curl -s http://proxy.golang.org; } > found")
    assert box.files.read_text("found").startswith("unset\n")
    assert "--allow @go" in box.files.read_text("found")


@pytest.mark.parametrize(
    ("script", "tools", "more"),
    [
        ("npm ci # here we go again, with django, python-go and ~/.cargo/bin", ["node"], []),
        ("cd a && /usr/local/go/bin/go mod download", [], ["@go"]),
        ("./gradlew build; 'cargo' fetch", [], ["@cargo", "@maven"]),
        ("micromamba install x", [], ["@conda"]),
        ("make", ["go", "gradle"], ["@go", "@maven"]),
    ],
)
def test_which_registries_a_script_gets(script, tools, more):
    assert package_presets(script, tools) == ("@pip", "@npm", "@apt", *more)


@pytest.mark.parametrize(
    "channel", ["https://mirror.test/t/TOKEN/main", "t/TOKEN/main", "s3://key:TOKEN@bucket/main"]
)
def test_a_token_that_cannot_be_hidden_stays_out(home, channel):
    home(".condarc", f"channels: ['{channel.replace('TOKEN', PASSWORD)}']")
    with pytest.raises(Unsupported, match=r"can't hide the token") as caught:
        resolve_preset("@conda")
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize("name", SETTINGS)
def test_so_does_one_in_a_mirrors_path(home, name):
    file, content = SETTINGS[name]
    home(file, content.replace("URL", "https://mirror.test/s3cret0123456789AB/ours/"))
    with pytest.raises(Unsupported, match=r"can't hide the token in the address of mirror\.test") as caught:
        resolve_preset(name)
    assert "s3cret" not in str(caught.value)
    # Azure names a project so.
    home(file, content.replace("URL", "https://mirror.test/3fa85f64-5717-4562-b3fc-2c963f66afa6/_packaging/"))
    assert "mirror.test" in hosts(name)


def test_hugging_face_and_github_follow_their_variables(home, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"https://me:{PASSWORD}@mirror.test/hub")
    monkeypatch.setenv("GH_HOST", "git.test")
    assert hosts("@huggingface") == {"mirror.test"}
    assert PASSWORD not in resolve_preset("@huggingface").env["HF_ENDPOINT"]
    assert {"git.test", "github.com"} <= hosts("@github")


@pytest.mark.parametrize(
    ("host", "advice"),
    [("files.pythonhosted.org", "@pip"), ("us.aws.cdn.hf.co", "@huggingface"), ("a.test", "a.test")],
)
def test_a_refusal_advises_the_preset_unless_the_box_has_it(box, host, advice):
    assert f"--allow {advice}," in box.run(f"curl https://{host}").refusals[0]
    assert f"--allow {host}," in str(Policy(presets=[advice]).refusal(Target(host, 443)))
    assert f"--allow {host}:22," in str(Policy().refusal(Target(host, 22)))


def test_the_boxs_own_settings_are_left(sandlot_create, home):
    home(*SETTINGS["@maven"][:1], SETTINGS["@maven"][1].replace("URL", "https://mirror.test/"))
    box = sandlot_create()
    box.run("mkdir ~/.m2; echo mine > ~/.m2/settings.xml")
    with box.grant(network=["@maven"]):
        assert box.run("cat ~/.m2/settings.xml; ls ~/.gradle/init.d").stdout == "mine\nsandlot.gradle\n"


@pytest.mark.slow
def test_cargo(sandlot_create, mirror, request):
    programs = with_programs("cargo")
    home = request.getfixturevalue("home")
    manifest = '[package]\nname = "greeter"\nversion = "1.0.0"'
    crate = tarred({"greeter-1.0.0/Cargo.toml": manifest, "greeter-1.0.0/src/lib.rs": ""})
    entry = {"name": "greeter", "vers": "1.0.0", "deps": [], "features": {}}
    mirror.pages |= {
        "/config.json": json.dumps({"dl": f"{mirror.url}/dl", "auth-required": True}).encode(),
        "/gr/ee/greeter": json.dumps(entry | {"cksum": hashlib.sha256(crate).hexdigest()}).encode(),
        "/dl/greeter/1.0.0/download": crate,
    }
    config = (
        f'[registries.our-own]\nindex = "sparse+{mirror.url}/"\n[source.crates-io]\nreplace-with = "our-own"'
    )
    home(".cargo/config.toml", config)
    home(".cargo/credentials.toml", f'[registries.our-own]\ntoken = "{PASSWORD}"')
    box = sandlot_create(network=["@cargo"], **programs)
    box.run("cargo init -q --name app && echo 'greeter = \"1\"' >> Cargo.toml && cargo fetch").check()
    assert mirror.seen[-1][1] == "/dl/greeter/1.0.0/download"
    assert_read_only_and_hidden(box, mirror, "/.cargo/config.toml")


@pytest.mark.slow
def test_go(sandlot_create, mirror, home):
    module, versions = "module example.test/greeter\n", "/example.test/greeter/@v"
    mirror.pages |= {
        f"{versions}/v1.0.0.info": b'{"Version": "v1.0.0"}',
        f"{versions}/v1.0.0.mod": module.encode(),
        f"{versions}/v1.0.0.zip": zipped({"example.test/greeter@v1.0.0/go.mod": module}),
    }
    home(".config/go/env", f"GOPROXY={mirror.url}\nGONOSUMDB=example.test\n")
    home(".netrc", f"machine mirror.test login me password {PASSWORD}\n")
    box = sandlot_create(network=["@go"], **with_programs("go"))
    download = "go mod download example.test/greeter@v1.0.0 && ls ~/go/pkg/mod/example.test/*/go.mod"
    box.run(download).check()
    box.run(f"go clean -modcache; unset SSL_CERT_FILE HTTPS_PROXY https_proxy; {download}").check()
    assert_read_only_and_hidden(box, mirror)


@pytest.mark.slow
@pytest.mark.needs("mvn")
def test_maven(sandlot_create, mirror, home, monkeypatch):
    parent = "<groupId>our</groupId><artifactId>parent</artifactId><version>1</version>"
    project = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
    mirror.pages["/our/parent/1/parent-1.pom"] = project.format(parent).encode()
    login = "<server><id>m</id><username>me</username><password>${env.OUR_PASSWORD}</password></server>"
    settings = SETTINGS["@maven"][1].replace("URL", mirror.url)
    home(".m2/settings.xml", settings.replace("<mirrors>", f"<servers>{login}</servers><mirrors>"))
    monkeypatch.setenv("OUR_PASSWORD", PASSWORD)
    box = sandlot_create(network=["@maven"])
    box.files.write("pom.xml", project.format(f"<parent>{parent}</parent><artifactId>app</artifactId>"))
    assert "Picked up" not in box.run("mvn -B validate", timeout=200).check().output
    assert_read_only_and_hidden(box, mirror, "~/.m2/settings.xml", "~/.gradle/init.d/*")


@pytest.mark.slow
def test_conda(sandlot_create, mirror, home):
    index = {"name": "greeter", "version": "1", "build": "0", "build_number": 0, "depends": []}
    files = {"info/index.json": json.dumps(index), "info/files": "greeting\n", "greeting": "hello"}
    package = tarred(files, "bz2")
    index["subdir"] = "noarch"
    record = index | {"sha256": hashlib.sha256(package).hexdigest(), "size": len(package)}
    mirror.pages |= {
        "/ours/noarch/repodata.json": json.dumps({"packages": {"greeter-1-0.tar.bz2": record}}).encode(),
        "/ours/noarch/greeter-1-0.tar.bz2": package,
    }
    home(".condarc", f"channels:\n  - {mirror.url.replace('//', f'//me:{PASSWORD}@')}/ours\n")
    box = sandlot_create(network=["@conda"], **with_programs("micromamba"))
    assert box.run("micromamba create -y -p ./env greeter >&2 && cat env/greeting").check().stdout == "hello"
    assert_read_only_and_hidden(box, mirror, "/etc/conda/condarc")
