import logging

import pytest

from support import projects_to_build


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
