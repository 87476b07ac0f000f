"""Follows the manual as a reader would: each fenced block of a page, in order, in one folder."""

import ast
import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import webbrowser
from importlib.metadata import metadata
from typing import NamedTuple

import pytest

import sandlot.config
from sandlot import Sandbox
from support.paths import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# Pages, or sections of one, that tests/hosted, tests/engines and tests/evals run. tests/docs runs the rest.
HOSTED = ("daytona.md", "e2b.md", "hosted.md", "modal.md", "vm.md#boxlite")
ENGINES = (
    "docker.md#docker-podman-gvisor-and-kata",
    "docker.md#gvisor-and-kata",
    "dockerfiles.md",
    "images.md",
    "kubernetes.md",
    "vm.md#qemu",
)
EVALS = ("harbor.md", "inspect.md")
UNFORMATTED = 'colour="red"  # TODO\n'
_FENCE = re.compile(
    r"^(?P<fence> *(?:`{3,}|~{3,}))(?P<language>.*)\n(?P<text>(?:.*\n)*?)(?P=fence) *$", re.MULTILINE
)
_INSTALL = re.compile(r"""^pip install ['"]\.\[(.+?)\]['"]""", re.MULTILINE)
_TEST = "import unittest, app\nclass Test(unittest.TestCase):\n    def test(self): assert app\n"


class Block(NamedTuple):
    page: str
    section: str
    line: int
    language: str
    text: str

    def is_in(self, *places):
        return self.page in places or f"{self.page}#{self.section}" in places


def prose(text):
    return _FENCE.sub("", text)


def anchors(text):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(text), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def blocks():
    for page, path in PAGES.items():
        for found in _FENCE.finditer(text := path.read_text()):
            before, body = text[: found.start()], textwrap.dedent(found["text"])
            yield Block(page, anchors(before)[-1], before.count("\n") + 1, found["language"], body)


def local_blocks():
    return [block for block in blocks() if not block.is_in(*HOSTED, *ENGINES, *EVALS)]


def shows(shown, printed):
    """Whether a page's sample output is what was printed. `...` stands for any text."""
    pattern = ".*".join(map(re.escape, shown.strip().split("...")))
    return re.fullmatch(pattern, printed.strip(), re.DOTALL) is not None


class Reader:
    """Python blocks share their names, and run in this process, which has imported the frameworks already.

    A command that a block runs in a box must succeed, though few examples look at its result.
    A `text` block must show what the block before it printed.
    """

    def __init__(self, unread, patch):
        self.unread, self.patch = list(unread), patch
        self.printed = self._last_printed = ""
        self.failures = []
        self._names, self._uncalled, self._swaps = {"__name__": "the_manual"}, set(), {}

    def __getitem__(self, name):
        self._uncalled.discard(name)
        return self._names[name]

    def swap(self, old, new, *, because):
        """For what can't run here as it is written."""
        assert any(old in block.text for block in self.unread), f"No block has {old!r}: {because}"
        self._swaps[old] = new

    def take(self, language, *, section=None):
        """The next block in that language, which the caller must check by itself."""
        block = next(
            each for each in self.unread if each.language == language and section in (None, each.section)
        )
        self.unread.remove(block)
        return block.text

    def follow(self, *sections):
        """Run what is left of those sections, or of the page."""
        for block in [each for each in self.unread if not sections or each.section in sections]:
            self.unread.remove(block)
            text = block.text
            if block.language == "text":
                assert shows(text, self._last_printed), f"{block.page}:{block.line}\n{self._last_printed}"
                continue
            for old, new in self._swaps.items():
                text = text.replace(old, new)
            ways = {"python": self._python, "sh": self._sh, "console": self._console, "toml": self._toml}
            assert block.language in ways, f"{block.page}:{block.line} can't be run. Its test must take it."
            # So that errors have the page's own line numbers.
            self._last_printed = ways[block.language]("\n" * block.line + text, str(PAGES[block.page]))
            self.printed += self._last_printed

    def finish(self):
        assert not self.unread, "These blocks were not run."
        assert not self._uncalled, "These functions were never called."
        assert not self.failures, "These commands failed."

    def watch(self, method):
        def watched(*arguments, **more):
            if not (result := method(*arguments, **more)).ok:
                self.failures.append(result)
            return result

        return watched

    def _python(self, text, path):
        tree = ast.parse(text, path)
        self._uncalled |= {n.name for n in tree.body if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)}
        self._uncalled -= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(tree, path, "exec"), self._names)
        return printed.getvalue()

    def _sh(self, text, path):
        # sandlot is installed already, with every extra. So of those lines, only the extras are checked.
        for extras in _INSTALL.findall(text):
            assert set(extras.split(",")) <= set(metadata("sandlot").get_all("Provides-Extra"))
        command = ["bash", "-euo", "pipefail", "-xc", _INSTALL.sub(":", text), path]
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": errors}
            with subprocess.Popen(command, start_new_session=True, **streams) as shell:
                try:
                    shell.wait()
                finally:
                    if shell.returncode != 0:
                        with contextlib.suppress(ProcessLookupError):
                            os.killpg(shell.pid, signal.SIGKILL)
            out.seek(0), errors.seek(0)
            assert shell.returncode == 0, f"{path}\n{out.read()}{errors.read()}"
            return out.read()

    def _console(self, text, path):
        commands = re.findall(r"^\$ (.*)", text, re.MULTILINE)
        printed = self._sh("\n".join(commands), path)
        assert shows(re.sub(r"^\$ .*\n", "", text, flags=re.MULTILINE), printed), printed
        return printed

    def _toml(self, text, _):
        (path := sandlot.config.default_path()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        sandlot.config.load()
        return ""


@contextlib.contextmanager
def reading(unread, folder):
    """A `Reader` in a folder that has `my-project`. All of `unread` must have been run by the end."""
    (project := folder / "work/my-project").mkdir(parents=True)
    (project / "app.py").write_text(UNFORMATTED)
    (project / "test_app.py").write_text(_TEST)
    (folder / "home").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        reader = Reader(unread, patch)
        patch.chdir(project.parent)
        patch.setenv("XDG_CONFIG_HOME", str(folder / "home/.config"))
        patch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
        patch.setattr(webbrowser, "open", lambda url: pytest.fail("The test must stand in for a browser."))
        for name in ("run", "python"):
            patch.setattr(Sandbox, name, reader.watch(getattr(Sandbox, name)))
        try:
            yield reader
        except BaseException:
            print(reader.printed, file=sys.stderr)
            raise
    reader.finish()


def reading_elsewhere(place, folder):
    """For one of HOSTED, ENGINES or EVALS."""
    found = [block for block in blocks() if block.is_in(place)]
    assert found, f"{place} has no blocks."
    return reading(found, folder)
