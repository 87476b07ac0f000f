"""`why_blocked`, which judges a URL by a box's `Info` alone."""

import pytest

from sandlot import Info, why_blocked


@pytest.mark.parametrize(
    ("url", "network", "deny", "said"),
    [
        (
            "https://user:hunter2@MCP.example.test/x?key=hunter2",
            "none",
            (),
            "doesn't allow mcp.example.test.",
        ),
        ("https://mcp.example.test", ("*.example.test",), (), ""),
        ("https://mcp.example.test:8443", ("mcp.example.test:9000",), (), "allow mcp.example.test:8443"),
        ("https://mcp.example.test", "public", (), ""),
        ("https://mcp.example.test", "public", ("*.example.test",), "deny list"),
        ("http://10.1.2.3:9000", "public", (), "allow 10.1.2.3:9000"),
        ("http://10.1.2.3:9000", ("public", "10.0.0.0/8"), (), ""),
        ("http://host.docker.internal:9000", "public", (), "allow localhost:9000"),
        ("http://host.docker.internal:9000", ("127.0.0.1:9000",), (), ""),
        ("http://localhost:9000", "none", (), ""),
        ("https://mcp.example.test", "unknown", (), ""),
        ("https://${HOST}/mcp", "none", (), ""),
        ("http://[", "none", (), ""),
    ],
)
def test_it_names_the_host_to_allow(url, network, deny, said):
    fixed = {"provider": "any", "isolation": "vm", "capabilities": frozenset(), "limits": {}, "waived": {}}
    why = why_blocked(url, Info(network=network, deny=deny, **fixed))
    assert said in why and bool(why) == bool(said) and "hunter2" not in why
