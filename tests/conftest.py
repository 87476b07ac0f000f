import contextlib
import gc
import os
import signal
import socket
from pathlib import Path

import pytest
from hypothesis import settings

from sandlot import Sandbox, state_folder
from sandlot.network.proxy.authority import Authority
from sandlot.providers.bubblewrap.launch import CAPABILITIES
from sandlot_testing.conformance import _base
from support import git_repositories, servers

pytest_plugins = ["support.engine_marks", "support.programs", "pytester"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")

# A shell starts background jobs with these ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)

_UNWANTED = (
    "ANTHROPIC_",
    "CLAUDE",
    *("AWS_", "AZURE_", "CLOUD_ML_", "CLOUDSDK_", "GCLOUD_", "GOOGLE_", "VERTEX_"),
    "LANGSMITH_",
    "LANGCHAIN_",
    "OPENAI_",
    "DAYTONA_",
    "MODAL_",
    "E2B_",
    "BOXLITE_",
    "KUBERNETES_",
    "SANDLOT_KUBERNETES_",
)


def pytest_collection_finish():
    # The frameworks' million objects would be searched again by each collection of garbage.
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _clean_environment(tmp_path_factory):
    """No test may find a real key, or touch the user's own boxes."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_UNWANTED) or name == "SANDLOT_PROVIDER":
                patch.delenv(name)
        patch.setenv("SANDLOT_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        # Or a test that breaks bubblewrap would go on to this machine's own container engine.
        patch.setenv("SANDLOT_AUTO", "bubblewrap")
        for name in ("DOCKER_HOST", "CONTAINER_HOST"):
            patch.setenv(name, f"unix://{tmp_path_factory.getbasetemp()}/no-engine.sock")
        if "SANDLOT_TEST_OPERATOR" not in os.environ:
            patch.setenv("KUBECONFIG", f"{tmp_path_factory.getbasetemp()}/no-kubeconfig")
        yield


@pytest.fixture
def box(sandlot_create):
    return sandlot_create("bubblewrap")


@pytest.fixture
def bound_by_modes(monkeypatch):
    """File modes bind the root of bubblewrap boxes, as they do the user of a pod or a hosted box."""
    monkeypatch.delitem(CAPABILITIES, "CAP_DAC_OVERRIDE")


@pytest.fixture
def guard(tmp_path):
    return _base.guard(tmp_path)


@pytest.fixture
def own_state(tmp_path, monkeypatch):
    """A state folder for this test alone. It shares the cache, which is slow to fill."""
    cache = state_folder("cache")
    (home := tmp_path / "state").mkdir(0o700)
    (home / "cache").symlink_to(cache)
    monkeypatch.setenv("SANDLOT_HOME", str(home))
    return home


@pytest.fixture
def kept_state(own_state):
    """Like `own_state`, and removes the kept boxes that the test leaves."""
    yield own_state
    for record in Sandbox.list():
        Sandbox.remove(record.id)


@pytest.fixture
def boxes():
    return Path(os.environ["SANDLOT_HOME"], "boxes")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts servers on loopback. Names under .test lead there, and no other name can be looked up.

    With `name`, a server speaks TLS, and has a certificate for that name which the host trusts.
    """
    authority, look_up = Authority("of the tests"), socket.getaddrinfo
    (tmp_path / "trusted.pem").write_bytes(authority.certificate)

    def only_loopback(host, *arguments, **more):
        if not host.endswith(".test") and host not in ("127.0.0.1", "localhost"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return look_up("127.0.0.1", *arguments, **more)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or "SSL_CERT" in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "trusted.pem"))
    with contextlib.ExitStack() as running:

        def serve(otherwise=servers.echo, *, name=None):
            return running.enter_context(servers.Server(otherwise, name and authority.context_for(name)))

        yield serve


@pytest.fixture
def git_home(tmp_path, monkeypatch):
    """The home folder of a user whose git settings are the only ones that the host has."""
    return git_repositories.isolate(monkeypatch, tmp_path / "user")
