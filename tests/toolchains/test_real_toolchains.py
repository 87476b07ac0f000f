"""`tools=`, with this machine's own compilers and package managers."""

import sys

import pytest

from support import trees
from support.wheels import make_wheel

pytestmark = pytest.mark.slow


@pytest.mark.needs("cargo", "cc")
def test_cargo_builds_tests_and_installs(sandlot_create):
    script = "cargo new -q --vcs none app && cd app && cargo test -q >&2 && cargo install -q --path . && app"
    assert sandlot_create(tools=["cargo"]).run(script).check().stdout == "Hello, world!\n"


def test_npm_installs_globally_in_the_setup(sandlot_create, own_state, tmp_path):
    manifest = '{"name": "hi", "version": "1.0.0", "bin": "hi.js"}'
    project = trees.write(
        tmp_path / "hi", {"package.json": manifest, "hi.js": "#!/usr/bin/env node\nconsole.log(1)"}
    )
    box = sandlot_create(tools=["node"], push=project, setup="npm i -g --offline --install-links .")
    assert box.run("hi; command -v node").stdout == "1\n/opt/tools/node/bin/node\n"


@pytest.mark.needs("javac", "mvn")
def test_java_compiles_and_maven_starts(sandlot_create):
    box = sandlot_create(tools=["maven"])
    call = 'javax.net.ssl.SSLContext.getDefault(); System.out.println(System.getProperty("java.home"));'
    box.files.write(
        "A.java", f"class A {{ public static void main(String[] a) throws Exception {{ {call} }} }}"
    )
    assert box.run("javac A.java && java A && mvn -v >&2").check().stdout == "/opt/tools/java\n"


def test_python_is_the_boxs_python(sandlot_create, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin:/usr/bin:/bin")
    box = sandlot_create(tools=["python"], push=make_wheel(tmp_path))
    assert box.run("pip install -q *.whl && greet").check().stdout == "hello\n"
    assert box.python("import ssl, sqlite3, sys; sys.base_prefix").value == "'/opt/tools/python'"
