import logging

import pytest

from sandlot.builder import runner
from support import projects_to_build

_registries = {}


@pytest.fixture(autouse=True)
def _registries_are_resolved_once(monkeypatch):
    """Asking pip, npm and apt for their settings takes longer than one of these builds."""
    resolve = runner._resolve_registries

    async def once(presets):
        if presets not in _registries:
            _registries[presets] = await resolve(presets)
        return _registries[presets]

    monkeypatch.setattr(runner, "_resolve_registries", once)


@pytest.fixture
def folder(tmp_path, kept_state):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def build(folder, sandlot_create):
    """Writes a Dockerfile, whose first two lines make a stage of busybox, and starts a box from it."""

    def build(dockerfile, files=None, *, base=projects_to_build.BASE, **arguments):
        image = projects_to_build.project(folder, dockerfile, files, base=base)
        return sandlot_create("bubblewrap", image=image, **arguments)

    return build


@pytest.fixture
def steps_run(caplog):
    caplog.set_level(logging.INFO, "sandlot.build")
    return lambda: projects_to_build.steps_run(caplog)
