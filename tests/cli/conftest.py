import os

import pytest

from sandlot import Sandbox, Snapshot
from sandlot.cli import main


@pytest.fixture
def cli(own_state, tmp_path, monkeypatch, capfd):
    """Runs a command line in this process, from an empty folder. It gives the exit code and output."""
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    # `main` prepares a process of its own.
    monkeypatch.setattr("sandlot.cli.EXIT_SIGNALS", [])
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["sandlot", *map(os.fspath, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return int(ended.value.code), *capfd.readouterr()

    yield run
    for record in Sandbox.list():
        Sandbox.remove(record.id)
    for snapshot in Snapshot.list():
        snapshot.delete()
