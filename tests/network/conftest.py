import os

import pytest


@pytest.fixture
def mirror(serve, monkeypatch):
    for name in [name for name in os.environ if name.lower().startswith(("pip_", "uv_", "npm_", "apt_"))]:
        monkeypatch.delenv(name)
    server = serve(name="mirror.test")
    server.place = f"mirror.test:{server.port}"
    return server
