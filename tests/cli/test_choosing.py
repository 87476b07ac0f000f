"""`auto`, `min_isolation` and `sandlot choose`. No test here reaches a real engine."""

import dataclasses
import itertools
import json
import logging
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from sandlot import InvalidArgument, Sandbox, Secret, Unavailable, Unsupported, gc
from sandlot.base.loop import on_loop, run_sync
from sandlot.cli.advice import advise
from sandlot.providers import Spec, discovery
from sandlot.providers.bubblewrap import BubblewrapProvider
from support.command_line import SANDLOT, Terminal, complaint, output

ORDER = ["bubblewrap", "docker", "podman", "gvisor", "kata", "qemu", "boxlite"]


@pytest.fixture
def machine(monkeypatch):
    """Each of auto's providers is bubblewrap by another name. Those in `broken` don't work."""

    class Machine:
        broken, tried = {}, []

    class StandIn(BubblewrapProvider):
        async def create(self, spec):
            Machine.tried.append(self.name)
            if self.name in Machine.broken:
                raise Machine.broken[self.name]
            return await super().create(spec)

    for name, isolation in discovery._AUTO.items():
        stand_in = type(name, (StandIn,), {"name": name, "isolation": isolation})
        monkeypatch.setitem(discovery._providers, name, stand_in())
    # It would not know these names' snapshots for its own.
    monkeypatch.setattr("sandlot.providers.bubblewrap.layers.LAYERS.collect", lambda: None)
    monkeypatch.delenv("SANDLOT_AUTO")
    return Machine


def failing(*names):
    return {name: Unavailable(f"{name} is out of order.") for name in names}


def chosen(*provider, **arguments):
    with Sandbox.create(*provider, **arguments) as box:
        return box.info.provider


class TestAuto:
    def test_it_takes_the_first_that_works_and_logs_why(self, machine, caplog):
        machine.broken = failing("bubblewrap", "docker")
        with caplog.at_level(logging.INFO, "sandlot"):
            assert (chosen(), machine.tried) == ("podman", ORDER[:3])
        assert "passed over docker: docker is out of order" in caplog.text

    @pytest.mark.parametrize(
        ("least", "expected"),
        {
            "process": "bubblewrap",
            "namespace": "bubblewrap",
            "container": "docker",
            "gvisor": "gvisor",
            " VM": "kata",
        }.items(),
    )
    def test_it_starts_at_min_isolation(self, machine, least, expected):
        assert (chosen(min_isolation=least), machine.tried) == (expected, [expected])

    def test_if_none_works_it_says_why_of_each(self, machine, monkeypatch):
        machine.broken = failing(*ORDER)
        monkeypatch.setenv("SANDLOT_AUTO", ", ".join(ORDER[:-1]))
        with pytest.raises(Unavailable) as caught:
            chosen(min_isolation="container")
        assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
            "bubblewrap: Its isolation, 'namespace', is weaker than min_isolation.",
            *(f"{name}: {name} is out of order." for name in ORDER[1:-1]),
            "boxlite: SANDLOT_AUTO leaves it out.",
        ]

    def test_one_that_cannot_be_loaded_is_passed_over(self, machine, monkeypatch):
        monkeypatch.delitem(discovery._providers, "docker")
        monkeypatch.setattr(discovery, "installed", lambda: {"docker": "no_such_module:Provider"})
        assert chosen(min_isolation="container") == "podman"

    def test_a_mistake_is_not_tried_on_the_next(self, machine):
        with pytest.raises(InvalidArgument, match="Did you mean 'cgroups'"):
            chosen(options={"cgroup": False})
        with pytest.raises(InvalidArgument, match="no such file"):
            chosen(image="/no/such")
        assert machine.tried == ["bubblewrap"]

    def test_an_option_of_the_first_does_not_hide_its_failure(self, machine, monkeypatch):
        for name in ORDER[1:]:
            monkeypatch.setattr(discovery.load(name), "options", frozenset())
        with pytest.raises(Unavailable, match=r"(?s)bubblewrap: .*0\.8 or later.*docker: Unknown key"):
            chosen(options={"bwrap": "/bin/false"})

    def test_a_setup_belongs_to_the_provider_that_did_it(self, machine, own_state):
        machine.broken = failing("bubblewrap")
        assert chosen(setup="true") == chosen(setup="true") == "docker"
        machine.broken = {}
        assert chosen(setup="true") == "bubblewrap"
        records = [json.loads(path.read_text()) for path in own_state.glob("snapshots/*.json")]
        assert sorted(record["provider"] for record in records) == ["bubblewrap", "docker"]

    def test_the_variable_narrows_and_orders_it_but_adds_nothing(self, machine, monkeypatch):
        monkeypatch.setenv("SANDLOT_AUTO", "Podman,docker")
        assert chosen() == "podman"
        for name in ("subprocess", "simulated", "e2b"):
            monkeypatch.setenv("SANDLOT_AUTO", name)
            with pytest.raises(InvalidArgument, match="SANDLOT_AUTO"):
                chosen()

    def test_listing_and_gc_ask_no_engine(self, machine, box, monkeypatch):
        # qemu has no engine, and only its stored layers are looked at.
        for name in set(ORDER[1:]) - {"qemu"}:
            monkeypatch.setitem(discovery._providers, name, None)
        assert box.id in [record.id for record in Sandbox.list(provider="auto")]
        assert box.id not in gc("auto")

    def test_nothing_later_is_loaded_while_bubblewrap_works(self):
        program = "import sys, sandlot; sandlot.Sandbox.create(setup='true').close(); print(*sys.modules)"
        env = {**os.environ, "SANDLOT_AUTO": "bubblewrap docker podman"}
        loaded = subprocess.check_output([sys.executable, "-c", program], env=env, text=True).split()
        assert [name for name in loaded if "docker" in name or name == "importlib.metadata"] == []

    @pytest.mark.parametrize("name", ORDER)
    def test_its_table_has_each_providers_own_isolation(self, name):
        assert discovery.load(name).isolation == discovery._AUTO[name]


class TestMinIsolation:
    def test_a_named_provider_must_meet_it(self, monkeypatch):
        assert chosen("subprocess", min_isolation="process") == "subprocess"
        with pytest.raises(Unsupported, match="weaker than min_isolation='namespace'"):
            chosen("subprocess", min_isolation="namespace")
        monkeypatch.setenv("SANDLOT_PROVIDER", "bubblewrap")
        with pytest.raises(Unsupported, match="weaker than min_isolation='vm'"):
            chosen(min_isolation="vm")

    def test_a_provider_that_may_be_stronger_is_judged_by_its_box(self, monkeypatch, own_state):
        monkeypatch.setattr(BubblewrapProvider, "at_best", "gvisor")
        with pytest.raises(Unsupported, match="with these options is 'namespace'"):
            chosen("bubblewrap", min_isolation="gvisor")
        assert os.listdir(own_state / "boxes") == []

    def test_an_emulated_vm_meets_it_only_if_that_is_asked_for(self, monkeypatch):
        host = SimpleNamespace(why_no_kvm=lambda: "there is no /dev/kvm")
        monkeypatch.setattr("sandlot.providers.qemu.provider.find_host", lambda _: host)
        monkeypatch.setenv("SANDLOT_AUTO", "bubblewrap qemu")
        with pytest.raises(Unavailable, match="needs KVM, but there is no /dev/kvm"):
            chosen(min_isolation="gvisor")
        for spec in (Spec(), Spec(min_isolation="vm", options={"kvm": False})):
            info, *_ = run_sync(on_loop(discovery.load("qemu")._prepare(spec)))
            assert (info.isolation, "kvm" in info.capabilities) == ("vm", False)

    def test_so_must_a_snapshots(self, box):
        snapshot = box.snapshot()
        with pytest.raises(Unsupported, match="weaker"):
            chosen(snapshot=snapshot, min_isolation="container")
        snapshot.delete()

    @pytest.mark.parametrize("wrong", ["namespaces", "simulated", "", 3, ["vm"]])
    def test_a_wrong_one_is_refused(self, wrong):
        with pytest.raises(InvalidArgument, match=r"min_isolation.*Choose from"):
            chosen(min_isolation=wrong)

    def test_it_is_a_flag_and_a_key(self, tmp_path):
        (config := tmp_path / "sandlot.toml").write_text('min_isolation = "vm"')
        for how in (["--min-isolation", "vm"], ["--config", config]):
            assert "weaker" in complaint("create", "--provider", "bubblewrap", *how)
        config.write_text('min_isolation = "vms"')
        assert "Did you mean 'vm'" in complaint("create", "--config", config)


class TestChoose:
    @pytest.mark.parametrize(
        ("author", "reach", "runs", "rung", "placement"),
        [
            ("me", "nothing", 1, "process", "this machine"),
            ("semi-trusted", "nothing", 999, "namespace", "this machine"),
            ("model", "nothing", 1, "container", "outside your network"),
            ("model", "private", 1, "gvisor", "inside your network"),
            ("me", "production", 1, "gvisor", "inside your network"),
            ("model", "nothing", 1000, "vm", "outside your network"),
            ("semi-trusted", "private", 5000, "vm", "inside your network"),
        ],
    )
    def test_the_rules(self, author, reach, runs, rung, placement):
        advice = advise(author, reach, runs, egress=False)
        assert (advice.rung, advice.placement, "snapshot=" in advice.create) == (
            rung,
            placement,
            rung == "vm",
        )

    def test_every_call_that_it_gives_is_accepted_and_opens_no_more_than_asked(
        self, machine, monkeypatch, own_state
    ):
        monkeypatch.setitem(discovery._providers, "e2b", discovery.load("kata"))
        monkeypatch.setenv("API_TOKEN", "a-dummy-token")
        with Sandbox.create("kata") as box:
            box.snapshot(name="prepared")
        answers = (
            ("me", "semi-trusted", "model"),
            ("nothing", "private", "production"),
            (1, 1000),
            (False, True),
        )
        calls = {
            advise(*three, egress=egress).create: egress or "production" in three
            for *three, egress in itertools.product(*answers)
        }
        for call, is_open in calls.items():
            with eval(call, {"Sandbox": Sandbox, "Secret": Secret}) as box:
                allowed = ("api.example.com",) if is_open else "none"
                assert box.info.network == ("host" if "subprocess" in call else allowed)

    def test_flags_give_text_or_json(self):
        flags = ["choose", "--author", "Semi trusted", "--reach", "prod", "--runs", "5,000", "--no-egress"]
        advice = advise("semi-trusted", "production", 5000, egress=False)
        assert json.loads(output(*flags, "--json")) == dataclasses.asdict(advice)
        text = " ".join(output(*flags).split())
        assert all(part in text for part in dataclasses.astuple(advice))

    def test_it_says_in_words_what_a_plain_process_lacks(self):
        text = output("choose", "--author", "me", "--reach", "nothing", "--runs", "1", "--no-egress")
        assert text.startswith("Isolation:  process\n")
        assert "Commands run as you" in " ".join(text.split())
        assert not re.search("(?i)rung|waive", text)

    def test_without_a_terminal_it_names_what_is_missing_or_wrong(self):
        assert "give --reach, --runs, --egress or" in complaint("choose", "--author", "me", code=2)
        assert "nothing, private, production" in complaint("choose", "--reach", "pr", code=2)
        assert "must be a count" in complaint("choose", "--runs", "0", code=2)

    def test_on_a_terminal_it_asks_until_it_understands(self):
        with Terminal(SANDLOT, "choose", "--reach", "nothing") as terminal:
            for question, answer in [
                ("Who", "m"),
                ("Who", "model"),
                ("How many", "few"),
                ("other hosts", "n"),
            ]:
                terminal.expect(question)
                terminal.type(f"{answer}\n")
            assert terminal.wait() == 0
            terminal.expect('min_isolation="container", network="none")')

    def test_the_end_of_input_ends_the_questions(self):
        with Terminal(SANDLOT, "choose") as terminal:
            terminal.expect("> ")
            terminal.type("\x04")
            assert terminal.wait() == 130
