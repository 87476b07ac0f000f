"""Types a `sandlot claude` session into a shell, and saves what its terminal shows as a GIF."""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

import pyte
from matplotlib.font_manager import FontProperties, findfont
from PIL import Image, ImageDraw, ImageFont

from sandlot import Sandbox
from sandlot_testing import Reply, ScriptedModel, ToolCall
from support.claude_command import KEY, bash, make_project
from support.command_line import Terminal

ROWS, COLUMNS = 27, 96
WIDTH, HEIGHT, MARGIN = 9, 19, 14
FRAME = 0.08
BACKGROUND, FOREGROUND = "#16181d", "#e4e4e4"
COLOURS = {"red": "#f07178", "green": "#8fd694", "brown": "#e5c07b", "cyan": "#6cc7d6", "blue": "#82aaff"}
# The font lacks these.
SIMILAR = str.maketrans("⏵⎿⏺", "▸└●")
FONTS = [
    ImageFont.truetype(findfont(FontProperties(family="DejaVu Sans Mono", weight=weight)), 15)
    for weight in ("normal", "bold")
]
FIX = {
    "file_path": "/workspace/stats.py",
    "old_string": "return ordered[middle]",
    "new_string": "return (ordered[middle] + ordered[~middle]) / 2",
}
TURNS = [
    Reply("I'll run the tests first.", [bash("python -m unittest 2>&1 | tail -5")]),
    ToolCall("Read", {"file_path": FIX["file_path"]}),
    Reply("With an even count, the median is the mean of the two middle values.", [ToolCall("Edit", FIX)]),
    bash("python -m unittest && git commit -qam 'Fix the median of an even count'"),
    "Both tests pass, and the fix is committed.",
]


def slowly(turn):
    def answer(request):
        time.sleep(0.9)
        return turn if request.body.get("tools") else "Fix the test"

    return answer


def colour(name, default):
    return f"#{name}" if re.fullmatch("[0-9a-f]{6}", name) else COLOURS.get(name, default)


class Recorder(Terminal):
    def __init__(self, env):
        self._screens = [pyte.Screen(COLUMNS, ROWS) for _ in range(2)]
        self._streams = [pyte.ByteStream(screen) for screen in self._screens]
        self._shown, self._drawn, self.frames = 0, 0, []
        super().__init__("bash", "--norc", size=(ROWS, COLUMNS), env=env)

    def pause(self, seconds):
        for _ in range(max(1, round(seconds / FRAME))):
            time.sleep(FRAME)
            while self._read(0):
                pass
            # pyte has no second screen, and draws some sequences about keys as text.
            data = re.sub(rb"\x1b\[[<>][\d;]*[umq]", b"", self.screen[self._drawn :])
            self._drawn = len(self.screen)
            for piece in re.split(rb"(\x1b\[\?1049[hl])", data):
                if piece.startswith(b"\x1b[?1049"):
                    self._shown = int(piece.endswith(b"h"))
                else:
                    self._streams[self._shown].feed(piece)
            screen = self._screens[self._shown]
            self.frames.append([[screen.buffer[y][x] for x in range(COLUMNS)] for y in range(ROWS)])

    def until(self, text, *, then):
        deadline = time.monotonic() + 60
        while text not in (shown := "\n".join(self._screens[self._shown].display)):
            assert time.monotonic() < deadline, shown
            self.pause(FRAME)
        self.pause(then)

    def enter(self, line):
        for start in range(0, len(line), 2):
            self.type(line[start : start + 2])
            self.pause(FRAME)
        self.pause(0.4)
        self.type("\r")


def draw(rows):
    image = Image.new("RGB", (COLUMNS * WIDTH + 2 * MARGIN, ROWS * HEIGHT + 2 * MARGIN), BACKGROUND)
    pen = ImageDraw.Draw(image)
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            ink, paper = colour(cell.fg, FOREGROUND), colour(cell.bg, BACKGROUND)
            ink, paper = (paper, ink) if cell.reverse else (ink, paper)
            left, top = MARGIN + x * WIDTH, MARGIN + y * HEIGHT
            pen.rectangle((left, top, left + WIDTH - 1, top + HEIGHT - 1), paper)
            pen.text((left, top), cell.data.translate(SIMILAR), ink, FONTS[cell.bold])
    return image.quantize(64, dither=Image.Dither.NONE)


def record(home):
    os.environ.update(
        HOME=str(home), SANDLOT_HOME=str(home / ".sandlot"), XDG_CONFIG_HOME=str(home / ".config")
    )
    (home / ".gitconfig").write_text(
        "[user]\nname = You\nemail = you@example.com\n[init]\ndefaultBranch = main\n"
    )
    os.chdir(make_project(home / "stats"))
    with ScriptedModel(list(map(slowly, TURNS)), api_key=KEY) as model:
        env = {name: os.environ[name] for name in os.environ if re.match("PATH|HOME|SANDLOT_", name)}
        env |= {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url, "LANG": "C.UTF-8"}
        env |= {"PS1": r"\[\e[36m\]\w\[\e[0m\] $ ", "TERM": "xterm-256color", "GIT_PAGER": "cat"}
        try:
            with Recorder(env) as terminal:
                terminal.until("$", then=0.5)
                terminal.enter("sandlot claude .")
                terminal.until("bypass permissions", then=1.5)
                terminal.enter("Fix the failing test, and commit.")
                terminal.until("Both tests pass", then=2.5)
                terminal.enter("/exit")
                terminal.until("Choose", then=2.5)
                terminal.enter("b")
                terminal.until("git merge", then=1.5)
                terminal.enter("git branch -v")
                terminal.until("* main", then=4)
                return terminal.frames
        finally:
            for box in Sandbox.list():
                Sandbox.remove(box.id)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        frames = record(Path(folder))
    starts = [index for index, frame in enumerate(frames) if not index or frame != frames[index - 1]]
    times = [
        (end - start) * FRAME * 1000 for start, end in zip(starts, [*starts[1:], len(frames)], strict=True)
    ]
    first, *rest = (draw(frames[index]) for index in starts)
    first.save(target, save_all=True, append_images=rest, duration=times, loop=0, optimize=True)
