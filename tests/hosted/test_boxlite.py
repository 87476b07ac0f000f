"""The boxlite provider, on BoxLite's own SDK in its REST mode, against a stand-in. No VM boots here."""

import os
import subprocess
import sys

import pytest

import sandlot
from hosted import scenarios
from hosted.control import StandIn
from hosted.scenarios.base import kept_in, native_id
from sandlot import AuthFailed, InvalidArgument, QuotaExceeded, SandboxGone, Secret, Unavailable, Unsupported
from sandlot_testing.conformance._base import Sleep, eventually


@pytest.fixture(scope="module")
def service():
    with StandIn("boxlite") as service:
        yield service


class OnBoxlite:
    provider = "boxlite"

    @property
    def create_args(self):
        return {"options": {"url": os.environ["BOXLITE_REST_URL"]}}


class TestConformance(OnBoxlite, scenarios.Conformance):
    @pytest.fixture
    def create(self, sandlot_create, _nothing_is_left):
        return lambda **arguments: sandlot_create(self.provider, **{**self.create_args, **arguments})


class TestBoxlite(OnBoxlite, scenarios.Hosted):
    def test_what_is_asked_of_boxlite(self, create, service):
        box = create(image="node:22", cpus=3, memory="512MiB", env={"TOKEN": "plain"})
        (native,) = service.boxes()
        asked = native["notes"]
        assert (asked["name"], asked["image"], asked["cpus"], asked["memory_mib"]) == (
            box.id,
            "node:22",
            3,
            512,
        )
        assert (asked["auto_stop"], asked["auto_delete"], asked["auto_resume"]) == (300, 360, False)
        assert (native["network"], box.info.network, box.info.native_id) == ([], "none", native["id"])
        assert "plain" not in str(asked)

    def test_a_secret_and_its_host_go_through_this_machine(self, create, service, serve):
        api, value = serve(name="api.test"), "real-s3cr3t-0123456789"
        box = create(secrets=[Secret("KEY", value, [f"api.test:{api.port}"])])
        said = box.run(f'echo $KEY; curl -sS -H "Authorization: Bearer $KEY" https://api.test:{api.port}')
        assert api.header("Authorization") == f"Bearer {value}"
        assert value not in said.check().output + str(service.boxes())
        assert box.run("curl -fsS http://other.test").refusals

    def test_cells_and_a_diff(self, box, tmp_path):
        (project := tmp_path / "project").mkdir()
        (project / "a.txt").write_text("one\n")
        box.push(project)
        assert box.python("from pathlib import Path; Path('a.txt').write_text('two')").value == "3"
        assert list(box.diff().modified) == ["a.txt"]

    def test_a_box_with_a_way_out_is_refused(self, create, service):
        service.ask("set", "ignores_network", True)
        try:
            with pytest.raises(Unsupported, match="a way out"):
                create()
        finally:
            service.ask("set", "ignores_network", False)
        assert service.boxes() == []

    def test_a_box_that_is_deleted_from_outside_is_gone(self, box, service):
        waiting = box.spawn(str(Sleep()))
        service.end(native_id(service), "deleted")
        for call in (waiting.wait, lambda: box.run("true")):
            with pytest.raises(SandboxGone, match="it was deleted"):
                call()

    def test_the_lease_is_renewed(self, create, service):
        create(options={**self.create_args["options"], "lease": 10})
        service.calls()
        assert eventually(lambda: "start" in service.calls())

    def test_gc_ends_a_killed_owners_box(self, service):
        with self.owner() as (owner, box_id):
            owner.kill()
            owner.wait()
        assert len(service.boxes()) == 1
        assert (sandlot.gc(), service.boxes()) == ([box_id], [])

    def test_a_create_whose_answer_is_lost_makes_one_box(self, create, service):
        service.fail("create", "lost")
        assert create().run("true").ok
        assert len(service.boxes()) == 1

    def test_a_full_server_leaves_nothing(self, create, service):
        service.fail("boot", "quota", times=100)
        with pytest.raises(QuotaExceeded):
            create()
        assert service.boxes() == []

    def test_a_missing_image_is_named(self, create):
        with pytest.raises(InvalidArgument, match="absent:1"):
            create(image="absent:1")

    def test_a_wrong_key_is_named_and_not_kept(self, create, monkeypatch, own_state):
        monkeypatch.setenv("BOXLITE_API_KEY", "wrong-0123456789")
        with pytest.raises(AuthFailed, match="BOXLITE_API_KEY") as refusal:
            create()
        assert "wrong-0123456789" not in str(refusal.value)
        assert kept_in(own_state, "wrong-0123456789") == []

    def test_a_server_that_is_down_is_an_error(self, create):
        with pytest.raises(sandlot.ProviderError, match="BoxLite"):
            create(options={"url": "http://127.0.0.1:1"})

    def test_the_environment_alone_never_leads_to_a_server(self, create, service, monkeypatch):
        monkeypatch.setattr(os, "access", lambda path, mode: False)
        with pytest.raises(Unavailable, match="/dev/kvm"):
            create(options=None)
        assert service.calls() == []

    @pytest.mark.parametrize(
        ("asked", "error", "said"),
        [
            ({"keep": True}, Unsupported, "keep"),
            ({"cpus": "unlimited"}, Unsupported, "cpus"),
            ({"memory": "64MiB"}, Unsupported, "128 MiB"),
            ({"options": {"url": "boxes.example.com"}}, InvalidArgument, "url"),
            ({"options": {"url": "http://me:password@127.0.0.1"}}, InvalidArgument, "no password"),
            ({"options": {"path_prefix": "team"}}, InvalidArgument, "path_prefix"),
        ],
    )
    def test_what_cannot_be_had_is_refused_before_any_call(self, create, service, asked, error, said):
        with pytest.raises(error, match=said):
            create(**asked)
        assert service.calls() == []


def test_without_the_sdk_the_extra_is_named():
    program = "import sys; sys.modules['boxlite'] = None; import sandlot; "
    program += "sandlot.Sandbox.create('boxlite', options={'url': 'http://127.0.0.1:1'})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stderr.splitlines()[-1].endswith("pip install '.[boxlite]'")
