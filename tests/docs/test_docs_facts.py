"""What the README and the manual say outside their code blocks, where that can be checked."""

import re

import pytest

import sandlot
from support.manual import PAGES, ROOT, anchors, prose


@pytest.fixture(scope="module")
def source():
    """All of it, with strings that go on over several lines joined."""
    files = [
        path for part in ("packages", "integrations", "mcp_server") for path in (ROOT / part).rglob("*.py")
    ]
    return re.sub(r"""["']\n *f?["']""", "", "\n".join(path.read_text() for path in files))


def links(page):
    """Each relative one, as a path and an anchor."""
    for target in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page.read_text())):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def test_every_link_leads_somewhere():
    broken = [
        f"{name}: {path.name}#{anchor}"
        for name, page in PAGES.items()
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path.read_text()))
    ]
    assert broken == []


def test_every_page_has_a_link_to_it():
    linked = {path.name for page in PAGES.values() for path, _ in links(page) if path.name != page.name}
    assert PAGES.keys() - linked <= {"README.md"}


def test_the_index_lists_every_page():
    listed = {path.name for path, _ in links(PAGES["index.md"])}
    assert PAGES.keys() - listed == {"README.md", "index.md"}


def test_the_api_reference_has_every_public_name():
    text = "".join(page.read_text() for name, page in PAGES.items() if name.startswith("reference"))
    assert set(sandlot.__all__) - set(re.findall(r"^::: sandlot\.(\w+)$", text, re.MULTILINE)) == set()


def test_nothing_installs_sandlot_from_pypi(source):
    """It is not there, so the name could lead to someone else's package."""
    texts = {name: page.read_text() for name, page in PAGES.items()} | {"the source": source}
    by_name = r"""(pipx? install|uv add|uv tool install|uvx) (-\S+ )*['"]?sandlot\b|[Ii]nstall `sandlot\["""
    assert [name for name, text in texts.items() if re.search(by_name, text)] == []


def test_troubleshooting_quotes_real_messages(source):
    quotes = re.findall(r'"(.+?)"', re.sub("`.*?`", "", PAGES["troubleshooting.md"].read_text()))
    assert len(quotes) > 20
    assert [
        each for each in quotes if not re.search(".+".join(map(re.escape, each.split("..."))), source)
    ] == []


def test_every_state_folder_is_described(source):
    folders = set(re.findall(r'(?:state_folder\(|locked\(|parent=)"([\w-]+)"', source))
    assert len(folders) > 20
    assert folders - set(re.findall(r"`([\w-]+)/", PAGES["stored.md"].read_text())) == set()
