"""`tools=`: which install is found, and what a box can see of it. Small scripts stand for the programs."""

import os
import shutil

import pytest

from sandlot import InvalidArgument, Sandbox, Unavailable, Unsupported
from sandlot.toolchains.find import find_tools
from sandlot.toolchains.names import tool_for
from support import images, trees

SECRET = "a-dummy-credential"
RUST = ".rustup/toolchains/{}-x86_64-unknown-linux-gnu"
NVM = ".nvm/versions/node/v{}"
UV = ".local/share/uv/python/cpython-{}-linux-x86_64-gnu"
PROGRAMS = [
    *(".cargo/bin/rustup", *(f"{RUST.format(each)}/bin/cargo" for each in ("stable", "1.80.1"))),
    *(f"{NVM.format(each)}/bin/node" for each in ("18.1.0", "20.9.0", "20.10.0")),
    *(".pyenv/shims/python3", ".pyenv/versions/3.9.1/bin/python3", ".pyenv/versions/3.12.1/bin/python3"),
    *(".asdf/shims/node", ".asdf/installs/nodejs/16.0.0/bin/node"),
    *(".volta/bin/volta-shim", ".volta/tools/image/node/14.0.0/bin/node"),
    *(".local/bin/uv", f"{UV.format('3.13.1')}/bin/python3", "goroot/bin/go"),
    *(".sdkman/candidates/java/21.0.1-tem/bin/java", ".sdkman/candidates/maven/3.9.6/bin/mvn"),
]
SETTINGS = {
    ".rustup/settings.toml": 'default_toolchain = "stable-x86_64-unknown-linux-gnu"',
    ".nvm/alias/default": "18\n",
    ".pyenv/version": "3.9.1\n",
    ".tool-versions": "nodejs 16.0.0\n",
    ".volta/tools/user/platform.json": '{"node": {"runtime": "14.0.0"}}',
    ".sdkman/candidates/java/21.0.1-tem/release": "",
    ".sdkman/candidates/maven/3.9.6/bin/m2.conf": "",
    f"{NVM.format('18.1.0')}/lib/node_modules/npm/package.json": "{}",
    f"{NVM.format('18.1.0')}/lib/node_modules/npm/bin/npm-cli.js": "",
    # Large enough for its folder to be mounted, were it not for what lies beside it.
    f"{NVM.format('18.1.0')}/lib/node_modules/npm/node_modules/large": "x" * (5 << 20),
    f"{RUST.format('stable')}/lib/rustlib/large": "x" * (5 << 20),
    f"{UV.format('3.13.1')}/lib/python3.13/os.py": "",
}
CREDENTIALS = [
    *(".cargo/credentials.toml", ".cargo/config.toml", ".npmrc", ".m2/settings.xml", ".config/go/env"),
    *(".config/uv/uv.toml", ".local/bin/my-script", "goroot/go.env", "goroot/pkg/mod/private/a.go"),
    *(f"{NVM.format('18.1.0')}/{path}" for path in ("etc/npmrc", "bin/my-script", "lib/node_modules/mine/a")),
    *(f"{NVM.format('18.1.0')}/lib/node_modules/npm/{path}" for path in ("npmrc", "node_modules/a/.npmrc")),
    *(f"{UV.format('3.13.1')}/{path}" for path in ("pip.conf", "lib/python3.13/site-packages/mine.py")),
    *(
        f".sdkman/candidates/java/21.0.1-tem/{path}"
        for path in ("conf/net.properties", "lib/security/me.p12")
    ),
    ".sdkman/candidates/maven/3.9.6/conf/settings.xml",
]


@pytest.fixture
def home(tmp_path, monkeypatch, kept_state):
    """A user's home folder with many toolchains, none of them on PATH."""
    scripts = {path: f"#!/bin/sh\necho {path}\n" for path in PROGRAMS}
    home = trees.write(tmp_path / "user", scripts | SETTINGS | dict.fromkeys(CREDENTIALS, SECRET))
    for path in PROGRAMS:
        (home / path).chmod(0o755)
    os.link(home / ".cargo/bin/rustup", home / ".cargo/bin/cargo")
    (home / ".volta/bin/node").symlink_to("volta-shim")
    (home / NVM.format("18.1.0") / "bin/npm").symlink_to("../lib/node_modules/npm/bin/npm-cli.js")
    (home / NVM.format("18.1.0") / "lib/node_modules/npm/bin/out").symlink_to(home / ".npmrc")
    home.chmod(0o700)
    starts = ("RUSTUP_", "CARGO_", "NVM_", "PYENV_", "UV_", "ASDF_", "MISE_", "VOLTA_", "FNM_", "SDKMAN_")
    for name in os.environ:
        if name.startswith(starts) or name in ("JAVA_HOME", "MAVEN_HOME", "XDG_DATA_HOME"):
            monkeypatch.delenv(name)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bwrap").symlink_to(shutil.which("bwrap") or "none")
    for program in filter(None, map(shutil.which, ("skopeo", "umoci", "newuidmap", "newgidmap", "busybox"))):
        (tmp_path / "bin" / os.path.basename(program)).symlink_to(program)
    for name, value in {"HOME": home, "PATH": tmp_path / "bin", "GOROOT": home / "goroot"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(trees.write(tmp_path / "project", {"a": ""}))
    return home


class TestFinding:
    @pytest.mark.parametrize(
        ("name", "on_path", "files", "expected"),
        [
            ("cargo", ".cargo/bin", {}, RUST.format("stable")),
            ("rust", "", {"rust-toolchain.toml": '[toolchain]\nchannel = "1.80"'}, RUST.format("1.80.1")),
            ("cargo@1.80.1", ".cargo/bin", {}, RUST.format("1.80.1")),
            ("node", NVM.format("20.9.0") + "/bin", {}, NVM.format("20.9.0")),
            ("npm", "", {}, NVM.format("18.1.0")),
            ("node@20", "", {}, NVM.format("20.10.0")),
            ("node", ".asdf/shims", {}, ".asdf/installs/nodejs/16.0.0"),
            ("node", ".volta/bin", {}, ".volta/tools/image/node/14.0.0"),
            ("python", ".pyenv/shims", {}, ".pyenv/versions/3.9.1"),
            ("python", ".pyenv/shims", {".python-version": "\ufeff3.12\r\n"}, ".pyenv/versions/3.12.1"),
            ("python@3.13", "", {}, UV.format("3.13.1")),
            ("go", "", {}, "goroot"),
            ("Java", "", {}, ".sdkman/candidates/java/21.0.1-tem"),
        ],
    )
    def test_it_is_the_one_that_the_shell_would_run(self, home, monkeypatch, name, on_path, files, expected):
        trees.write(home.parent / "project", files)
        if on_path:
            monkeypatch.setenv("PATH", str(home / on_path))
        (found,) = find_tools([name]).values()
        assert found.startswith(f"{home / expected}/bin/")

    @pytest.mark.parametrize(
        ("tools", "error", "message"),
        [
            (["carg"], InvalidArgument, "Did you mean 'cargo'"),
            (["node@18", "node@20"], InvalidArgument, "two versions"),
            (5, InvalidArgument, "list of names"),
            (["gradle"], Unavailable, "gradle is not on this machine's PATH"),
            (["node@99"], Unavailable, "There are: v20.10.0, v20.9.0"),
        ],
    )
    def test_what_is_unknown_or_missing(self, home, tools, error, message):
        with pytest.raises(error, match=message):
            Sandbox.create(tools=tools)

    def test_a_project_can_only_choose_among_the_installs(self, home):
        (home.parent / "project/.python-version").write_text("../../goroot")
        with pytest.raises(Unavailable, match=r"pyenv is set to python '.*/goroot', which is not installed"):
            find_tools("python")

    def test_a_version_file_that_links_to_a_credential_is_not_quoted(self, home):
        (home.parent / "project/.python-version").symlink_to(home / ".npmrc")
        with pytest.raises(InvalidArgument, match=r"\.python-version is a symlink") as caught:
            find_tools("python")
        assert SECRET not in str(caught.value)

    def test_a_version_file_may_link_to_another(self, home):
        (home / "python-version").write_text("3.12.1")
        (home.parent / "project/.python-version").symlink_to(home / "python-version")
        assert "3.12.1" in find_tools("python")["python"]

    def test_the_name_for_a_missing_program(self):
        assert list(map(tool_for, ["rustc", "npx", "mvn", "tree"])) == ["cargo", "node", "maven", None]


class TestInABox:
    TOOLS = ("cargo", "node", "uv", "go", "maven")
    RUN = "cargo && node && uv && python3.13 && go && java && mvn"

    def test_they_run_and_no_credential_comes_with_them(self, home, sandlot_create):
        box = sandlot_create(tools=self.TOOLS)
        assert len(box.run(self.RUN).check().stdout.split()) == 7
        search = box.run(f"grep -Rls {SECRET} /opt/tools ~ {home}; env | grep {SECRET}")
        assert search.stdout == ""
        assert box.run("stat -c %s /opt/tools/node/lib/node_modules/npm/node_modules/large").ok

    def test_they_are_read_only(self, home, sandlot_create):
        box = sandlot_create(tools=["cargo"])
        for path in ("bin/cargo", "bin/new", "lib/rustlib/large", "lib/rustlib/new"):
            assert "Read-only file system" in box.run(f"echo x > /opt/tools/cargo/{path}").stderr
        assert not box.run("mount -o remount,rw /opt/tools/cargo/lib/rustlib").ok

    def test_with_a_user_a_path_a_fork_and_a_restart(self, home):
        box = Sandbox.create(tools=self.TOOLS, user="1234", env={"PATH": "/x:$PATH"}, keep=True)
        with box.fork(1) as (fork,):
            fork.run(f'{self.RUN} && [[ $PATH = /x:$HOME/.cargo/bin:* ]] && touch "$HOME/a"').check()
        box.stop()
        (home / RUST.format("stable") / "bin/cargo").write_text("#!/bin/sh\necho upgraded\n")
        shutil.rmtree(home / "goroot")
        assert Sandbox.attach(box.id).run(
            "cargo; test -e /opt/tools/go/bin/go || echo gone"
        ).stdout.split() == [*("upgraded", "gone")]

    def test_what_the_setup_installed_is_the_users(self, home, sandlot_create):
        setup = "mkdir -p ~/.cargo/bin; cp /opt/tools/cargo/bin/cargo ~/.cargo/bin/installed"
        box = sandlot_create(tools=["cargo"], user="1234", setup=setup)
        box.run("installed && touch ~/.cargo/bin/installed ~/.cargo/new").check()

    def test_another_version_is_another_setup(self, home, sandlot_create):
        made = [sandlot_create(tools=[f"node@{n}"], setup="node > v") for n in (18, 20, 18)]
        assert [box.setup.cached for box in made] == [False, False, True]
        assert "v20" in made[1].files.read_text("v")

    @pytest.mark.needs("busybox", "skopeo", "umoci")
    @pytest.mark.slow
    def test_on_an_image_each_is_tried(self, home, sandlot_create, tmp_path, monkeypatch):
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{os.defpath}")
        image = images.layout(tmp_path / "image", images.busybox())
        assert sandlot_create(image=str(image), tools=["go"]).run("go").stdout == "goroot/bin/go\n"
        (home / "goroot/bin/go").write_text("#!/lib/no-such-loader\n")
        with pytest.raises(Unsupported, match="go does not start in the box"):
            sandlot_create(image=str(image), tools=["go"])

    def test_a_provider_without_mounts_says_so(self, home):
        with pytest.raises(Unsupported, match="Leave out tools"):
            Sandbox.create("simulated", tools=["go"])
