"""A service's faults are put in sandlot's terms, and never make a command run twice or pass for complete."""

import pytest

import sandlot
from hosted.scenarios.base import Hosted, native_id
from sandlot import AuthFailed, ProviderError, QuotaExceeded, RateLimited, SandboxGone

HALVES = "echo run >> runs; echo first; until [ -e go ]; do sleep 0.02; done; seq 3"


class Faults(Hosted):
    def test_a_missing_key(self, create, service, monkeypatch, tmp_path):
        monkeypatch.setenv("HOME", str(tmp_path))
        for name in self.key_variables:
            monkeypatch.delenv(name)
        with pytest.raises(AuthFailed, match=self.key_variables[0]):
            create()
        assert service.calls() == []

    def test_a_wrong_key_is_not_shown_or_tried_again(self, create, service, monkeypatch):
        name = self.key_variables[-1]
        monkeypatch.setenv(name, wrong := service.env[name][:-8] + "deadbeef")
        with pytest.raises(AuthFailed, match=self.key_variables[0]) as failure:
            create()
        assert wrong not in str(failure.value)
        assert service.calls().count("create") <= 1

    def test_a_quota_is_not_tried_again(self, create, service):
        service.fail("create", "quota")
        with pytest.raises(QuotaExceeded):
            create()

    def test_a_rate_limit_that_lasts(self, create, service):
        service.fail("create", "rate_limit", times=1000)
        with pytest.raises(RateLimited):
            create()
        assert service.calls().count("create") > 1

    @pytest.mark.parametrize("kind", ["rate_limit", "unavailable", "lost"])
    def test_a_create_that_fails_for_a_moment_makes_one_box(self, create, service, kind):
        service.fail("create", kind, times=2)
        assert create().run("true").ok
        assert len(service.boxes()) == 1

    def test_a_call_is_tried_six_times_in_all(self, box, service):
        service.fail("delete", "unavailable", times=1000)
        service.calls()
        with pytest.raises(ProviderError, match="could not be deleted"):
            box.close()
        assert service.calls().count("delete") == 6 * self.sdk_tries
        service.heal()
        assert sandlot.gc() == [box.id]

    def test_a_command_is_started_once_whatever_happens_to_its_request(self, box, service):
        for kind in ("lost", "unavailable", "rate_limit"):
            service.fail("stdin", kind, times=2)
            assert box.run(f"echo {kind} >> runs; echo done").stdout == "done\n"
        assert box.files.read_text("runs").split() == ["lost", "unavailable", "rate_limit"]

    @pytest.mark.parametrize("lose", [False, True], ids=["cut", "lossy"])
    def test_a_dropped_stream_resumes_or_fails_clearly(self, box, service, lose):
        process = box.spawn(HALVES)
        assert next(iter(process)).text == "first\n"
        assert service.drop_streams(lose=lose) > 0
        service.run(native_id(service), f"touch {box.workdir}/go")
        if self.resumes_streams and not lose:
            assert process.wait(100).check().stdout == "first\n1\n2\n3\n"
        else:
            try:
                assert process.wait(100).check().stdout == "first\n1\n2\n3\n"
            except ProviderError as error:
                assert "incomplete" in str(error)
        assert box.run("cat runs").stdout == "run\n"

    def test_a_box_that_expires_says_so(self, box, service):
        process = box.spawn(HALVES)
        next(iter(process))
        service.end(native_id(service))
        for call in (lambda: process.wait(100), lambda: box.run("true"), lambda: box.files.read("runs")):
            with pytest.raises(SandboxGone, match=rf"{box.id}.*Create a new one"):
                call()
        box.close()
