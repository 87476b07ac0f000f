import pytest


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    """Inspect writes logs to the current folder and traces to the user's, and looks for a Dockerfile."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("INSPECT_DISPLAY", "none")
    for name in ("SANDLOT_INSPECT_SETTINGS", "SANDLOT_INSPECT_IGNORE_SETUID"):
        monkeypatch.delenv(name, raising=False)
