"""`@pip`, `@npm` and `@apt`: against this machine's real registries, and against mirrors on loopback."""

import io
import os
import shutil
import tarfile

import pytest

from sandlot import Sandbox, Unsupported
from sandlot.network.presets import resolve_preset
from support.wheels import make_wheel

PASSWORD = "mirror-p@ssword"
needs_npm = pytest.mark.needs("npm")


@pytest.mark.slow
class TestRealRegistries:
    def test_pip_and_uv(self, sandlot_create):
        install = "pip install -q six uv && uv pip install -q iniconfig && python -c 'import six, iniconfig'"
        sandlot_create(network=["@pip"]).run(install).check()

    def test_pip_fails_clearly_without_it(self, box):
        result = box.run("pip install --retries 1 six")
        assert not result.ok
        assert "sandlot refused a connection to" in result.stderr

    @needs_npm
    def test_npm(self, sandlot_create):
        install = """npm install is-number >&2 && node -p 'require("is-number")(1)'"""
        assert sandlot_create(network=["@npm"]).run(install).check().stdout == "true\n"


def guarded(mirror, allowed, pages):
    def answer(request):
        if allowed(request):
            kind = "text/html" if "simple" in request.path else "application/json"
            request.answer(
                pages.get(request.path, b""), 200 if request.path in pages else 404, Content_Type=kind
            )
        else:
            request.answer(status=401, WWW_Authenticate="Basic")

    mirror.otherwise = answer


@pytest.mark.parametrize("kept_in", ["url", "netrc"])
@pytest.mark.slow
def test_a_pip_mirrors_password_becomes_a_secret(sandlot_create, mirror, tmp_path, monkeypatch, kept_in):
    wheel = make_wheel(tmp_path)
    pages = {
        "/simple/greeter/": f'<a href="/{wheel.name}">{wheel.name}</a>'.encode(),
        f"/{wheel.name}": wheel.read_bytes(),
    }
    guarded(mirror, lambda request: request.login == f"greeter:{PASSWORD}", pages)
    login = "greeter:mirror-p%40ssword@" if kept_in == "url" else ""
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = https://{login}{mirror.place}/simple\n")
    (tmp_path / "netrc").write_text(
        f"machine mirror.test login greeter password {PASSWORD}" * (kept_in == "netrc")
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    box = sandlot_create(network=["@PIP"])
    assert box.run("pip install -q greeter && greet").check().stdout == "hello\n"
    assert "ssword" not in box.run("env").stdout
    assert box.info.network == (mirror.place,)
    assert box.run("curl -s -o /dev/null -w '%{http_code}' -d upload $PIP_INDEX_URL").stdout == "401"


@needs_npm
@pytest.mark.slow
def test_an_npm_mirrors_token_becomes_a_secret(sandlot_create, mirror, tmp_path, monkeypatch):
    packed, manifest = io.BytesIO(), b'{"name": "@our/pkg", "version": "1.0.0"}'
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        (member := tarfile.TarInfo("package/package.json")).size = len(manifest)
        archive.addfile(member, io.BytesIO(manifest))
    version = manifest[:-1] + b', "dist": {"tarball": "https://%s/p.tgz"}}' % mirror.place.encode()
    listing = b'{"name": "@our/pkg", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": %s}}' % version
    pages = {"/@our%2fpkg": listing, "/p.tgz": packed.getvalue()}
    guarded(mirror, lambda request: request.headers["Authorization"] == f"Bearer {PASSWORD}", pages)
    settings = [
        "registry=https://main.test/",
        f"@our:registry=https://{mirror.place}/",
        f"//{mirror.place}/:_authToken=${{OUR_TOKEN}}",
    ]
    (tmp_path / "npmrc").write_text("\r\n".join(settings))
    (tmp_path / ".npmrc").write_text("@evil:registry=https://evil.test/")
    monkeypatch.setenv("NPM_CONFIG_USERCONFIG", str(tmp_path / "npmrc"))
    monkeypatch.setenv("OUR_TOKEN", PASSWORD)
    monkeypatch.chdir(tmp_path)
    box = sandlot_create(network=["@npm"])
    box.run("npm install --no-audit --no-update-notifier @our/pkg && ls node_modules/@our/pkg").check()
    assert set(box.info.network) == {"main.test", mirror.place}
    assert PASSWORD not in box.run("env; cat $NPM_CONFIG_GLOBALCONFIG").stdout


@pytest.mark.needs("apt-get")
def test_apt_follows_the_machines_sources(sandlot_create, mirror, tmp_path, monkeypatch):
    guarded(mirror, lambda request: request.login == f"me:{PASSWORD}", {"/debian/a": b"42"})
    (tmp_path / "sources.list").write_text(f"deb https://{mirror.place}/debian stable main\n")
    (tmp_path / "auth.conf").write_text(f"machine {mirror.place}/debian login me password {PASSWORD}\n")
    (tmp_path / "apt.conf").write_text(f'Dir::Etc "{tmp_path}";')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    box = sandlot_create(network=["@apt"])
    fetch = (
        f"/usr/lib/apt/apt-helper -o APT::Sandbox::User=root download-file https://{mirror.place}/debian/a a"
    )
    assert box.run(f"{fetch} >&2 && cat a").check().stdout == "42"
    assert box.info.network == (mirror.place,)
    assert PASSWORD not in box.run("env; cat /opt/sandlot/shared/*").stdout


def test_a_missing_client_is_named_and_leaves_no_box(monkeypatch, boxes):
    monkeypatch.setenv("SANDLOT_BWRAP", os.environ.get("SANDLOT_BWRAP") or shutil.which("bwrap"))
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(Unsupported, match="apt is not installed"):
        Sandbox.create(network=["@apt"])
    assert list(boxes.glob("*")) == []


def test_npm_needs_no_client_on_the_host(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("NPM_CONFIG_USERCONFIG", str(tmp_path / "npmrc"))
    assert {"registry.npmjs.org", "registry.yarnpkg.com"} <= {
        rule.host for rule in resolve_preset("@npm").rules
    }
    (tmp_path / "npmrc").write_text(f"registry=https://{mirror.place}/")
    assert list(map(str, resolve_preset("@npm").rules)) == [mirror.place]
