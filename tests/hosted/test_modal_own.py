"""What is particular to Modal. `test_modal.py` has what every hosted provider must do."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from modal._utils.name_utils import check_tag_dict

import sandlot
from hosted.control import StandIn
from hosted.scenarios.base import at_the_service
from hosted.test_modal import OnModal
from sandlot import InvalidArgument, ProviderError, Sandbox, SandboxGone, Secret, Unsupported
from sandlot_testing.conformance import _isolation
from sandlot_testing.conformance._base import eventually
from support import command_line
from support.kept import keeper_of

pytestmark = pytest.mark.slow
VALUE = "real-$value-0123456789"


@pytest.fixture(scope="module")
def stand_in():
    with StandIn("modal") as stand_in:
        yield stand_in


@pytest.fixture
def service(stand_in):
    stand_in.reset()
    yield stand_in
    stand_in.reset()
    assert (stand_in.boxes(), stand_in.secrets(), stand_in.snapshots()) == ([], [], [])


@pytest.fixture
def create(service, sandlot_create):
    return lambda **arguments: sandlot_create("modal", **at_the_service("modal", arguments))


def native(service, box):
    (found,) = (each for each in service.boxes() if each["labels"].get("sandlot-id") == box.id)
    assert found["id"] == box.info.native_id
    return found


def headers_at(box, host):
    return json.loads(box.run(["curl", "-sSf", f"https://{host}/"]).check().stdout)


@pytest.mark.parametrize(
    ("asked", "cpu", "memory"),
    [
        ({}, [0.125, 1], [128, 2048]),
        ({"cpus": 0.5, "memory": "300MiB"}, [0.25, 0.25], [300, 300]),
        ({"cpus": "unlimited", "memory": "unlimited"}, [0, 0], [0, 0]),
    ],
)
def test_a_limit_is_a_pair_in_physical_cores_and_only_what_was_asked_is_reserved(
    create, service, asked, cpu, memory
):
    notes = native(service, create(**asked))["notes"]
    assert (notes["cpu"], notes["memory"]) == (cpu, memory)


def test_the_image_runtime_and_region_are_passed_on(create, service):
    box = create(image="python:3.12-slim", options={"runtime": "vm", "region": "eu"})
    notes = native(service, box)["notes"]
    assert notes["image"].startswith("FROM python:3.12-slim")
    assert "ENTRYPOINT []" in notes["image"]
    assert (notes["runtime"], notes["regions"], box.info.isolation) == ("vm", ["eu"], "vm")
    with pytest.raises(ProviderError, match=r"could not get the image.*manifest unknown"):
        create(image="missing:1")


@pytest.mark.parametrize(
    ("asked", "error", "words"),
    [
        ({"disk": "1g"}, Unsupported, "disk"),
        ({"pids": 100, "approximate_limits": True}, Unsupported, "pids"),
        ({"cpus": 0.1}, Unsupported, "0.25"),
        ({"memory": "64MiB"}, Unsupported, "128 MiB"),
        ({"ttl": 25 * 3600}, Unsupported, "24 hours"),
        ({"network": ["db.test:5432"]}, Unsupported, "port 443"),
        ({"network": ["localhost"]}, Unsupported, "public names"),
        ({"network": ["127.0.0.1"]}, Unsupported, "this machine's network"),
        ({"network": ["1.2.3.4:80"]}, Unsupported, "all of an address's ports"),
        ({"secrets": [Secret("A", VALUE, ["1.2.3.4"])]}, Unsupported, "only to names"),
        ({"secrets": [Secret("A", VALUE, ["a.test"], methods=["GET"])]}, Unsupported, '"egress": "host"'),
        (
            {"secrets": [Secret("A", VALUE, ["*.a.test"]), Secret("B", VALUE, ["b.a.test"])]},
            Unsupported,
            "two",
        ),
        (
            {"secrets": [Secret("A", VALUE, ["a.test"])], "options": {"headers": {"A": "X"}}},
            InvalidArgument,
            "A",
        ),
        ({"options": {"headers": {"A": "X: {}"}}}, InvalidArgument, "secrets"),
        ({"network": ["10.0.0.0/8"]}, Unsupported, "this machine's network"),
        ({"network": "public", "deny": ["a.test"]}, Unsupported, "has no deny list"),
        ({"options": {"ports": "8000"}}, InvalidArgument, "ports"),
        ({"options": {"runtime": "runc"}}, InvalidArgument, "runtime"),
    ],
)
def test_what_modal_cannot_do_is_refused_before_anything_is_made(create, service, asked, error, words):
    with pytest.raises(error, match=words) as refusal:
        create(**asked)
    assert VALUE not in str(refusal.value)
    assert not {"create", "image"} & set(service.calls())


def test_each_secret_goes_in_its_header_to_its_own_hosts(create, service):
    for name in ("api.one.test", "other.one.test", "plain.test", "shut.test"):
        service.site(name)
    box = create(
        network=["plain.test"],
        secrets=[
            Secret("WIDE", VALUE, ["*.one.test"]),
            Secret("ANTHROPIC_API_KEY", "second-value", ["https://api.one.test"]),
            Secret("OWN", "third-value", ["api.one.test"]),
        ],
        options={"headers": {"OWN": "X-Own: token {} $5"}},
    )
    assert box.info.secrets == dict.fromkeys(["WIDE", "ANTHROPIC_API_KEY", "OWN"], "modal")

    def credentials(host):
        return [headers_at(box, host).get(name) for name in ("authorization", "x-api-key", "x-own")]

    assert credentials("api.one.test") == [f"Bearer {VALUE}", "second-value", "token third-value $5"]
    assert credentials("other.one.test") == [f"Bearer {VALUE}", None, None]
    assert credentials("plain.test") == [None, None, None]
    assert not box.run("curl -sSf https://shut.test/").ok
    assert "-value" not in box.run("env").stdout + json.dumps(service.boxes())


def test_a_public_port_is_declared_and_opens_no_way_out(create, service):
    box = create(options={"ports": [8000]})
    assert box.expose(8000, public=True) == f"https://{box.info.native_id}-8000.tunnel.test"
    assert native(service, box)["network"] == []
    with pytest.raises(Unsupported, match=r"'ports': \[9000\]"):
        box.expose(9000, public=True)


def test_the_main_process_ends_the_sandbox_once_nobody_renews_it(service, own_state):
    script = (
        "import sandlot; sandlot.Sandbox.create('modal', options={'lease': 4}); print(flush=True); input()"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], stdin=pipe, stdout=pipe) as owner:
        owner.stdout.readline()
        outlived = time.monotonic() + 5
        assert eventually(lambda: time.monotonic() > outlived and "renew" in service.calls())
        assert len(service.boxes()) == 1
        owner.kill()
    assert eventually(lambda: not service.boxes())


def test_ending_every_python_leaves_the_box(create, guard):
    box = create()
    pythons = "for p in /proc/[0-9]*; do grep -q 'pytho[n]' $p/cmdline && kill -9 ${p#/proc/}; done"
    assert box.run(guard + pythons).exit_code != 99
    assert box.run("echo alive").stdout == "alive\n"


def test_killing_the_main_process_ends_the_box_and_says_so(create, service, guard):
    box = create()
    with pytest.raises(SandboxGone, match="main process"):
        assert box.run(guard + "kill -9 -1").exit_code != 99
        eventually(lambda: not box.run("true"))


@pytest.mark.parametrize(
    ("why", "words"),
    [
        ("memory_limit", "out of memory.*256 MiB"),
        ("spend_limit", "spend limit"),
        ("platform_error", "platform_"),
    ],
)
def test_modals_reason_for_an_end_is_passed_on(create, service, why, words):
    box = create(memory="256MiB")
    waiting = box.spawn("sleep 99")
    service.end(box.info.native_id, why)
    with pytest.raises(SandboxGone, match=words):
        waiting.wait()


def test_a_command_is_killed_short_of_the_limit_at_which_modal_would_end_the_box(create, guard):
    box = create(memory="512MiB")
    result = box.run(guard + _isolation.hog(465, 20))
    assert result.reason == "memory"
    assert "512 MiB" in result.explanation
    assert box.run("echo alive").stdout == "alive\n"


def test_the_part_of_rule_8_that_is_not_waived_holds(create, guard, monkeypatch):
    monkeypatch.setattr(_isolation, "skip_if_waived", lambda *_: None)
    _isolation.IsolationTests().test_rule_8_deleting_everything(create(), guard)


def test_a_sandbox_is_found_by_its_name_when_every_answer_to_its_create_is_lost(create, service):
    service.fail("create", "lost", times=1000)
    assert native(service, create())


def test_a_rollback_that_modal_refuses_leaves_the_box_as_it_was(create, service):
    box = create(network=["a.test"], labels={"a": "b"}, ttl=1000)
    snapshot, before = box.snapshot(), native(service, box)
    box.files.write("later", "")
    service.fail("create", "quota")
    with pytest.raises(sandlot.QuotaExceeded):
        box.rollback(snapshot)
    assert box.files.exists("later")
    box.rollback(snapshot)
    after = native(service, box)
    assert not box.files.exists("later")
    assert (after["network"], after["labels"]["a"]) == (["a.test:443"], "b")
    assert after["id"] != before["id"]
    assert after["expires_in"] < before["expires_in"] + 2
    snapshot.delete()


def test_an_image_is_deleted_only_once_no_sandbox_runs_on_it(create, service):
    box = create()
    with box.fork(2) as forks:
        forks[0].close()
        assert len(service.snapshots()) == 1
    assert service.snapshots() == []
    snapshot = box.snapshot()
    # Modal would drop it after 30 days.
    assert service.ask("snapshot_lives") == [-1]
    child = create(snapshot=snapshot)
    snapshot.delete()
    assert len(service.snapshots()) == 1
    child.close()
    assert service.snapshots() == []


def test_gc_takes_a_sandbox_whose_lease_is_long_over_and_no_other(create, service):
    mine, strays = create(), [f"modal-00000000000{number}" for number in range(3)]
    with contextlib.ExitStack() as natives:
        over = {"sandlot-until": "1"}
        theirs = natives.enter_context(OnModal().make_native(over | {"sandlot-id": "modal-0000000000ff"}))
        for box_id in strays:
            natives.enter_context(OnModal().make_native(over | {"sandlot-box": "true", "sandlot-id": box_id}))
        assert sandlot.gc("modal") == strays
        assert {each["id"] for each in service.boxes()} == {mine.info.native_id, theirs.object_id}


def test_from_another_machine_a_box_is_described_by_its_tags(create, service, tmp_path, monkeypatch):
    box = create(memory="256MiB", secrets=[Secret("A", VALUE, ["a.test"])], env={"B": "b", "PATH": "/bin"})
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("SANDLOT_HOME", str(tmp_path))
        with Sandbox.attach(box.id) as far:
            info = far.info
            assert far.run("echo $A $B").stdout == box.run("echo $A $B").stdout
    assert (info.network, info.secrets, info.limits) == ("unknown", {"A": "modal"}, box.info.limits)
    assert "snapshots" not in info.capabilities


def test_sandlots_own_tags_are_few_and_plain(create, service):
    secrets = [Secret(f"TOKEN_{n}", VALUE, [f"{n}.test"]) for n in range(3)]
    box = create(name="named", ttl=1000, secrets=secrets, labels={"a": "1", "b": "2"})
    tags = native(service, box)["labels"]
    check_tag_dict(tags)
    assert len(tags) <= 10


def test_a_kept_box_is_started_again_with_its_walls_and_can_be_rolled_back(create, service):
    secret = Secret("A", VALUE, ["kept.test"])
    service.site("kept.test")
    with create(keep=True, ttl=3000, cpus=1, memory="1g", secrets=[secret], network=["1.2.3.4"]) as box:
        snapshot, info = box.snapshot(), box.info
        os.kill(keeper_of(box), signal.SIGKILL)
    assert eventually(lambda: Sandbox.list()[0].state == "stopped")
    again = Sandbox.attach(box.id, secrets=[secret])
    try:
        assert again.info == info
        again.rollback(snapshot)
        assert headers_at(again, "kept.test")["authorization"] == f"Bearer {VALUE}"
        assert 2800 < OnModal().life_left(service) <= 3062
    finally:
        again.destroy()
        snapshot.delete()


def test_without_the_sdk_one_line_names_the_extra():
    script = "import sys, sandlot; sys.modules['modal'] = None; sandlot.Sandbox.create('modal')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert re.fullmatch(r".*Unavailable: .*pip install '\.\[modal\]'\.?", done.stderr.splitlines()[-1])


def test_doctor_check_asks_first_and_cleans_up(service):
    check = ["doctor", "--check", "modal", "--only", "rule_3_output"]
    unasked = command_line.sandlot(*check)
    assert (unasked.returncode, b"--yes" in unasked.stderr) == (1, True)
    with command_line.Terminal(command_line.SANDLOT, *check) as terminal:
        terminal.expect("in your modal account, which bills you")
        terminal.expect("[y/N]")
        terminal.type("\n")
        assert terminal.wait() == 1
    assert service.calls() == []
    # The suite's own attempt to delete its box fails, so that there is one to clean up.
    service.fail("delete", "auth", skip=1)
    with command_line.Terminal(command_line.SANDLOT, *check) as terminal:
        terminal.expect("[y/N]")
        terminal.type("y\n")
        terminal.expect("could not be deleted")
        terminal.expect("No box is left")
        assert (terminal.wait(), service.boxes()) == (1, [])


def test_doctor_check_gives_one_line_for_a_wrong_token(service, monkeypatch):
    monkeypatch.setenv("MODAL_TOKEN_SECRET", "as-wrong")
    done = command_line.sandlot("doctor", "--check", "modal", "--yes")
    _, complaint = done.stderr.decode().splitlines()
    assert (done.returncode, "modal token new" in complaint) == (1, True)
