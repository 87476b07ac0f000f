import pytest

from sandlot import Sandbox
from support import harbor_tasks


@pytest.fixture(autouse=True)
def _harbor_keeps_to_itself(monkeypatch, tmp_path):
    monkeypatch.setenv("HARBOR_TELEMETRY", "off")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("HOME", str(tmp_path))
    before = {record.id for record in Sandbox.list()}
    yield
    assert {record.id for record in Sandbox.list()} <= before, "A box was left."


@pytest.fixture
def task(tmp_path):
    return lambda config="", files=None: harbor_tasks.write_task(tmp_path / "task", config, files)
