import runpy
import subprocess
import sys

import pytest

from sandlot.providers.subprocess import SubprocessProvider
from support.paths import ROOT

SCRIPT = ROOT / "scripts" / "provider-table"
table = runpy.run_path(str(SCRIPT))["table"]


@pytest.mark.slow
def test_the_table_in_the_docs_is_current():
    done = subprocess.run([sys.executable, SCRIPT, "--check"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_row_is_what_the_class_declares():
    class New(SubprocessProvider):
        capabilities = frozenset({"stdin", "sync", "python", "ports", "keep", "gpus"})
        enforces = frozenset({"pids", "cpus"})
        tested_on = "a stand-in"

    lines = table({"new": New, "old": SubprocessProvider}).splitlines()
    head, _, new, old = (line.split("|") for line in lines if line.startswith("|"))
    assert {title.strip(): cell.strip() for title, cell in zip(head, new, strict=True) if cell.strip()} == {
        "Provider": "`new`",
        "Isolation": "process",
        "Limits enforced": "CPU, processes",
        "Does not support": "images, Dockerfiles, mounts, `box.share`, network rules and secrets, "
        "direct connections by name, direct connections by address, snapshots, public URLs, "
        "signals, terminals",
        "Caveats": "No isolation from the host. Using too much memory may not stop just that command. "
        "A command can crash its box. **Tested only on a stand-in.**",
    }
    assert old[head.index(" Does not support ")].strip().endswith(", gpus")


def test_a_provider_that_claims_no_test_is_shown_as_untested():
    assert "untested" in table({"new": type("New", (SubprocessProvider,), {"tested_on": None})})


@pytest.mark.parametrize("name", ["bubblewrap", "subprocess"])
def test_a_box_has_what_its_provider_declares(sandlot_create, name):
    from sandlot.providers import discovery

    provider, info = discovery.load(name), sandlot_create(name).info
    # Rule 15 depends on the ids that each box gets.
    assert (15 in info.waived) == (info.users != "enforced")
    declared = {rule: how for rule, how in info.waived.items() if rule != 15}
    assert (info.isolation, declared) == (provider.isolation, provider.waived)
    assert info.capabilities <= provider.capabilities
    assert {
        name for name, limit in info.limits.items() if limit.enforcement == "enforced"
    } <= provider.enforces
