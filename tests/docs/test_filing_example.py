"""Every filing here is made up. The layouts follow those of real 10-Ks of different decades."""

import codecs
import importlib
import re
import subprocess
import sys

import pytest

from support.filings import DECOYS, OLDER, write_pdf
from support.paths import ROOT

EXAMPLES = ROOT / "examples"
MODERN = (EXAMPLES / "filing" / "sample_10k.txt").read_text()
MODERN_ROWS = [
    "| Millions of dollars | 2024 | 2023 | 2022 |",
    "| Revenue | 12,000 | 10,000 | 8,000 |",
    "| Operating income | 3,000 | 2,000 | 1,200 |",
    "| Net income | 2,400 | 1,650 | 980 |",
    "| Revenue | +20.0% | +25.0% |",
    "| Gross profit | 45.0% | 40.0% | 35.0% |",
]

OLDER_ROWS = [
    "| Millions of dollars | 2003 | 2002 | 2001 |",
    "| Revenue | 7,000 | 5,000 | 4,000 |",
    "| Operating income | 500 | 100 | -300 |",
    "| Net income | 420 | 120 | -60 |",
    "| Net income | +250.0% | n/m |",
    "| Net income | 6.0% | 2.4% | -1.5% |",
]
TYPEWRITTEN = """\
Consolidated Statements of Income
(Dollars in thousands, except per share amounts)
Three fiscal years ended September 30, 1994      1992        1993        1994
Net sales ............................... $1,000,000  $1,500,000  $1,200,000
                                          ----------  ----------  ----------
Costs and expenses:
  Cost of sales .........................    600,000     900,000     950,000
  Research and development ..............    100,000     200,000     250,000
  Restructuring costs ...................         --      (5,000)    100,000
                                          ----------  ----------  ----------
                                             700,000   1,095,000   1,300,000
Operating income (loss) .................    300,000     405,000    (100,000)
Interest and other income, net ..........     10,000       5,000          --
Income (loss) before provision (benefit)
  for income taxes ......................    310,000     410,000    (100,000)
Provision (benefit) for income taxes ....    110,000     110,000     (40,000)
Net income (loss) ....................... $  200,000  $  300,000  $  (60,000)
                                          ==========  ==========  ==========
"""
TYPEWRITTEN_ROWS = [
    "| Thousands of dollars | 1994 | 1993 | 1992 |",
    "| Revenue | 1,200,000 | 1,500,000 | 1,000,000 |",
    "| Operating income | -100,000 | 405,000 | 300,000 |",
    "| Revenue | -20.0% | +50.0% |",
    "the net loss was $60,000 thousand",
]
UNREADABLE = "No report was made. The income statement could not be read"
STAND_IN = (
    "The scripted stand-in for a model failed, since it knows only the usual layouts. --live uses a model."
)
HEADING = MODERN[MODERN.index("September 28,  ") : MODERN.index("Net sales:")]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def analyse(load, tmp_path):
    def analyse(text):
        (tmp_path / "in.txt").write_text(text)
        load("filing.analyse").main(tmp_path / "in.txt", tmp_path / "out.md")
        return (tmp_path / "out.md").read_text()

    return analyse


def example(folder, *arguments):
    command = [sys.executable, EXAMPLES / "filing_report.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def missing(rows, report):
    return [row for row in rows if row not in report]


@pytest.mark.parametrize(
    ("text", "rows"),
    [(MODERN, MODERN_ROWS), (DECOYS + OLDER, OLDER_ROWS), (TYPEWRITTEN, TYPEWRITTEN_ROWS)],
    ids=["modern", "older", "typewritten"],
)
@pytest.mark.parametrize(
    "extract",
    [
        pytest.param(str, id="as printed"),
        pytest.param(lambda text: text.replace(" ", " " * 40), id="padded"),
        pytest.param(str.upper, id="capitals"),
        pytest.param(lambda text: "\n".join(text.replace(")", " )").split()), id="a cell a line"),
        pytest.param(lambda text: " ".join(text.split()), id="one line"),
        pytest.param(lambda text: re.sub(r"(?<=[a-z])(?=[aeo])", " ", text), id="split words"),
        pytest.param(lambda text: re.sub(r"(?<=[a-z]) (?=[a-z])", "", text), id="joined words"),
        pytest.param(lambda text: re.sub(r",(?=\d)", " , ", text), id="loose commas"),
        pytest.param(lambda text: re.sub(r"(,\d{3}) +(?=\d)", r"\1", text), id="joined figures"),
        pytest.param(lambda text: text.replace(" -- ", " — ").replace(" ", "\xa0"), id="typographic"),
    ],
)
def test_every_layout_survives_every_extraction(analyse, text, rows, extract):
    assert missing(rows, analyse(extract(text))) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (HEADING, "September 28,\n2024\nSeptember 30,\n2023\nSeptember 24,\n2022\n"),
        (HEADING, "September 28, 2024September 30, 2023September 24, 2022\n"),
        (HEADING, "2024 (52 weeks) 2023 (53 weeks) 2022 (52 weeks)\n"),
        ("12,000", "1 2,000"),
        ("12,000", "12,0\x0000"),
        ("Operating income", "29\n\fTable of Contents\nOperating income"),
    ],
)
def test_headings_and_stray_marks(analyse, old, new):
    assert missing(MODERN_ROWS, analyse(MODERN.replace(old, new))) == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A letter to shareholders.", "no table of whole years"),
        (DECOYS, "no table of whole years"),
        (MODERN.replace("12,000", "12,800"), "do not add up"),
        (MODERN.replace("1,200", "1,700"), "do not add up"),
        (MODERN.replace("980", "930"), "do not add up"),
        (OLDER.replace("$ 420", "$ 470"), "do not add up"),
        (MODERN.replace("Years ended", "Three Months Ended"), "not whole"),
        (MODERN.replace("(In millions)", ""), "millions or thousands"),
        (MODERN.replace(HEADING, "2024 2023\n"), "2 years, but 3 figures"),
        (MODERN.replace(HEADING, "2024 2024 2024\n"), "consecutive years"),
        (MODERN[: MODERN.index("Net income")], "do not add up"),
        (MODERN + TYPEWRITTEN, "several"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_doubt_is_an_error_and_never_a_report(analyse, tmp_path, text, words):
    with pytest.raises(SystemExit, match=words):
        analyse(text)
    assert not (tmp_path / "out.md").exists()


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "utf-8-sig"),
        (b"", "cp1252"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_text_files_as_people_save_them(load, tmp_path, mark, encoding):
    text = "Café’s — " + MODERN
    (tmp_path / "a.TXT").write_bytes(mark + text.replace("\n", "\r\n").encode(encoding))
    assert load("filing.document").read_filing(tmp_path / "a.TXT") == text


@pytest.mark.slow
@pytest.mark.parametrize(("wiring", "tool"), [("deepagents", "write_file"), ("claude", "Write")])
def test_an_encrypted_pdf_becomes_a_report(tmp_path, wiring, tool):
    write_pdf(tmp_path / "my filing.pdf", [DECOYS, "", OLDER], password="")
    done = example(tmp_path, "my filing.pdf", "--out", "out.md", "--wiring", wiring)
    assert (done.returncode, done.stderr) == (0, "")
    assert missing(["scripted", "bubblewrap", f"{tool} analyse.py", "$ python analyse.py"], done.stdout) == []
    report = (tmp_path / "out.md").read_text()
    assert missing(["# Pear Computer, Inc.: 2003", "page 3", *OLDER_ROWS], report) == []
    assert "made-up" not in report


@pytest.mark.slow
def test_with_no_file_the_sample_is_used_and_labelled(tmp_path):
    done = example(tmp_path, "--provider", "subprocess")
    assert (done.returncode, done.stderr) == (0, "")
    assert missing(["made-up sample", "subprocess", "deepagents"], done.stdout) == []
    assert missing(["made-up sample", *MODERN_ROWS], (tmp_path / "report.md").read_text()) == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.pdf"], "absent.pdf: No such file"),
        (["page.pdf"], "page.pdf is not a PDF"),
        (["cut.pdf"], "cut.pdf can't be read as a PDF"),
        (["scan.pdf"], "may be a scan"),
        (["locked.pdf"], "needs a password"),
        (["letter.pdf"], f"{UNREADABLE}: no table of whole years has that title. {STAND_IN}"),
        pytest.param(["letter.pdf", "--wiring", "in-box"], UNREADABLE, marks=pytest.mark.slow),
        (["--wiring", "sideways"], "must be deepagents or claude"),
        (["--wiring", "claude", "--provider", "subprocess"], "Use --provider bubblewrap"),
        (["--out", "."], "is a folder"),
        (["--out", "absent/report.md"], "does not exist"),
        (["letter.pdf", "--out", "letter.pdf"], "the filing itself"),
        (["--provider", "nowhere"], "nowhere"),
    ],
)
@pytest.mark.slow
def test_a_failure_is_one_line_and_keeps_the_old_report(tmp_path, arguments, words):
    (tmp_path / "report.md").write_text("earlier")
    (tmp_path / "page.pdf").write_text("<html>Access denied</html>")
    write_pdf(tmp_path / "scan.pdf", ["", ""])
    write_pdf(tmp_path / "locked.pdf", [MODERN], password="secret")
    write_pdf(tmp_path / "letter.pdf", ["Dear shareholders"])
    (tmp_path / "cut.pdf").write_bytes((tmp_path / "letter.pdf").read_bytes()[:200])
    done = example(tmp_path, *arguments)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, (tmp_path / "report.md").read_text()) == (1, "earlier")
    assert words in line


def test_a_stray_nul_does_not_make_a_file_utf_16(load, tmp_path):
    (tmp_path / "a.txt").write_text("\0" + MODERN)
    assert MODERN in load("filing.document").read_filing(tmp_path / "a.txt")
