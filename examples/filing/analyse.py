"""Report on the statement of operations in a 10-K.

    python analyse.py FILING.txt REPORT.md

It runs in the box, so it uses the standard library alone.

Text extracted from a PDF can have line breaks and spaces anywhere. So a table
is read as a sequence of labels and figures, ignoring its lines, and it is
accepted only if its figures add up.
"""

from __future__ import annotations

import operator
import re
import sys
import unicodedata
from dataclasses import dataclass
from pathlib import Path


def loosely(*phrases: str) -> str:
    """Return a pattern for any of the phrases that allows spaces between any two letters."""
    return "(?:" + "|".join(r"\s*".join(phrase.replace(" ", "")) for phrase in phrases) + ")"


TITLE = re.compile(loosely("statements of", "statement of") + r"\s*" + loosely("operations", "income"), re.I)
FIRST_ROW = re.compile(f"(?:{loosely('total')}\\s*)?{loosely('net sales')}", re.I)
LONGEST_HEADER = 600
LONGEST_TABLE = 5000
FIGURE = re.compile(r"(?:\(\s*|-)?(?:\d{1,3}(?:,\d{3})+|\d+)|(?<!\S)--?(?!\S)")
# The rows, in their printed order. Each pattern matches the end of a label with all but its letters removed.
LABELS = {
    "net sales": r"netsales",
    "cost of sales": r"costofsales",
    "gross margin": r"gross(margin|profit)",
    "operating income": r"operating(income|loss)+",
    "income before taxes": r"(income|loss)before\w*taxes",
    "income taxes": r"(provision|benefit)\w*taxes|incometax(provision|benefit)+",
    "income before an accounting change": r"(income|loss)before\w*accountingchanges?",
    "net income": r"net(income|loss)+",
}
OPTIONAL = ("gross margin", "income before an accounting change")


class Unreadable(Exception):
    """A table can't be read as the statement of operations. The message says why."""


@dataclass
class Statement:
    page: int | None
    unit: str
    years: list[int]
    rows: dict[str, list[int]]


def find_statement(text: str) -> Statement:
    """Find the statement of operations. Its title also occurs in the contents and notes, so try each one."""
    found, reasons = [], []
    for title in TITLE.finditer(text):
        first = FIRST_ROW.search(text, title.end(), title.end() + LONGEST_HEADER)
        if first is None or TITLE.search(text, title.end(), first.start()):
            continue
        page = text.count("\f", 0, first.start()) + 1 if "\f" in text else None
        # Stop at the next title. Otherwise a partial table would take its missing rows from the next one.
        body = TITLE.split(text[first.start() : first.start() + LONGEST_TABLE])[0]
        try:
            unit, years = read_header(text[title.end() : first.start()])
            rows = read_table(body, len(years))
        except Unreadable as reason:
            # The real statement's title is in capitals, so prefer its error to the others.
            reasons.append((not title[0].isupper(), f"{reason}{f' (page {page})' if page else ''}"))
            continue
        order = sorted(range(len(years)), key=lambda column: -years[column])
        rows = {name: [row[column] for column in order] for name, row in rows.items()}
        found.append(Statement(page, unit, sorted(years, reverse=True), rows))
    if not found:
        raise Unreadable(min(reasons)[1] if reasons else "no table of net sales has that title")
    # Selected data for five years can carry the same title.
    found = [statement for statement in found if len(statement.years) <= 3] or found
    if any((other.years, other.rows) != (found[0].years, found[0].rows) for other in found):
        raise Unreadable("the document has several, and they differ")
    return found[0]


def read_header(header: str) -> tuple[str, list[int]]:
    header = "".join(header.lower().split())
    if re.search(r"(?<!twelve)(?<!12)monthsended|quarter", header):
        raise Unreadable("its columns are not whole years, so this is not a 10-K")
    unit = re.search(r"in(millions|thousands)", header)
    if unit is None:
        raise Unreadable("its heading does not say whether it is in millions or thousands")
    years = [int(year) for year in re.findall(r"19[789]\d|20\d\d", header)]
    # The columns are the last run of years, as in "Three years ended September 25, 2010  2010 2009 2008".
    while len(years) > 1:
        if set(minus(years, years[1:])) in ({1}, {-1}):
            return unit[1], years
        del years[0]
    raise Unreadable("its columns are not headed by consecutive years")


def split_rows(table: str) -> list[tuple[str, str]]:
    """Split a table into (label's letters, figures) pairs, up to the row for net income."""
    # Remove ruled lines, dot leaders and currency signs, and rejoin figures such as "394 ,328".
    table = re.sub(r"[-=_]{3,}|\.(?!\d)|\$", " ", table)
    table = re.sub(r"(?<=\d)\s*,\s*(?=\d{3})", ",", " ".join(table.split()))
    lines = []
    for label, run in re.findall(r"([A-Za-z](?:\D*[A-Za-z])?)([^A-Za-z]*)", table):
        lines.append((re.sub("[^a-z]", "", label.lower()), run))
        if re.search(f"({LABELS['net income']})$", lines[-1][0]):
            break
    return lines


def read_table(table: str, columns: int) -> dict[str, list[int]]:
    lines = split_rows(table)
    rows: dict[str, list[int]] = {}
    places, start = {}, 0
    for name, pattern in LABELS.items():
        place = next(
            (at for at in range(start, len(lines)) if re.search(f"({pattern})$", lines[at][0])), None
        )
        if place is None:
            if name in OPTIONAL:
                continue
            raise Unreadable(f"it has no row for {name}")
        row = read_figures(lines[place][1], columns)
        # A page number or an unlabelled total may follow a row, but the first must match the years.
        if len(row) < columns or (len(row) > columns and not rows):
            raise Unreadable(f"it has {columns} years, but {len(row)} figures for {name}")
        rows[name], places[name], start = row[:columns], place, place + 1
    expenses = read_figures(lines[places["operating income"] - 1][1], columns)
    adjustments = [abs(n) for n in read_figures(lines[places["net income"] - 1][1], columns)]
    return checked(rows, expenses, adjustments)


def read_figures(run: str, columns: int) -> list[int]:
    figures = FIGURE.findall(run)
    if len(figures) > columns and re.fullmatch(r"\(\s*\d", figures[0]):
        return read_figures(re.sub(r"\(\s*\d", "", run, count=1), columns)  # A footnote's mark.
    if len(figures) > columns and len(joined := FIGURE.findall("".join(run.split()))) == columns:
        figures = joined  # A space fell inside a figure.
    return [int(re.sub(r"\D", "", figure) or 0) * (-1 if figure[0] in "(-" else 1) for figure in figures]


def checked(rows: dict[str, list[int]], expenses: list[int], adjustments: list[int]) -> dict[str, list[int]]:
    """Check that the rows add up, and return those that go in the report."""
    sales, operating, net = rows["net sales"], rows["operating income"], rows["net income"]
    gross = minus(sales, rows["cost of sales"])
    after_tax = minus(rows["income before taxes"], rows["income taxes"])
    if rows.get("gross margin", gross) != gross:
        raise Unreadable("net sales less cost of sales is not the gross margin")
    # Statements that print no gross margin count the cost of sales among the expenses.
    spent = minus(gross if "gross margin" in rows else sales, operating)
    # Their total is above the operating income, with or without a label, and maybe a page number.
    if not any(expenses[at : at + len(spent)] == spent for at in range(len(expenses))):
        raise Unreadable("sales less costs and expenses is not the operating income")
    if after_tax != net and not (
        after_tax == rows.get("income before an accounting change")
        and all(abs(gap) in adjustments for gap in minus(net, after_tax) if gap)
    ):
        raise Unreadable("income less taxes is not the net income")
    return {"Total net sales": sales, "Gross margin": gross, "Operating income": operating, "Net income": net}


def minus(left: list[int], right: list[int]) -> list[int]:
    return list(map(operator.sub, left, right))


def find_company(text: str) -> str:
    cover = re.search(r"\(\s*" + loosely("exact name of"), text, re.I)
    lines = [
        line for line in text[: cover.start() if cover else 0].splitlines() if re.search("[A-Za-z]", line)
    ]
    # Keep only characters that can't be interpreted as Markdown or HTML.
    return " ".join(re.sub(r"[^\w.,&'()-]|_", " ", lines[-1]).split())[-80:] if lines else "Annual report"


def percent(part: int, whole: int, sign: str = "") -> str:
    return f"{part / whole:{sign}.1%}" if whole > 0 else "n/m"


def table(corner: str, years: list[int], rows: dict[str, list[str]]) -> str:
    lines = [[corner, *map(str, years)], ["---", *["---:"] * len(years)]]
    lines += [[name, *cells] for name, cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_report(company: str, statement: Statement) -> tuple[str, str]:
    """Return the Markdown report and its one-sentence summary."""
    years, rows, unit = statement.years, statement.rows, statement.unit
    sales, net = rows["Total net sales"], rows["Net income"]
    amounts = {name: [f"{n:,}" for n in row] for name, row in rows.items()}
    growth = {
        name: [percent(row[at] - row[at + 1], row[at + 1], "+") for at in range(len(years) - 1)]
        for name, row in rows.items()
    }
    margins = {name: list(map(percent, row, sales)) for name, row in rows.items() if row is not sales}
    summary = (
        f"In fiscal {years[0]}, net sales were ${sales[0]:,} {unit[:-1]} "
        f"({growth['Total net sales'][0]} on {years[1]}), and the net {'loss' if net[0] < 0 else 'income'} "
        f"was ${abs(net[0]):,} {unit[:-1]} (a margin of {margins['Net income'][0]})."
    )
    sections = [
        f"# {company}: fiscal {years[0]}",
        summary,
        "## Results",
        table(f"{unit.capitalize()} of dollars", years, amounts),
        "## Growth",
        table("On the year before", years[:-1], growth),
        "Growth is not adjusted for years of 53 weeks. From a loss it is not meaningful (n/m).",
        "## Margins",
        table("Share of net sales", years, margins),
        "## Source",
        f"The statement of operations{f', on page {statement.page} of the file' if statement.page else ''}. "
        "Each figure was checked against the statement's own arithmetic.",
    ]
    return "\n\n".join(sections) + "\n", summary


def main(source: str, target: str) -> None:
    text = unicodedata.normalize("NFKC", Path(source).read_text(encoding="utf-8"))
    text = re.sub("[\u2010-\u2015\u2212]", "-", re.sub("[\0\u00ad\u200b\ufeff]", "", text))
    # Padding must not count towards the length of a header.
    text = re.sub(r"\n[ \n]+", "\n", re.sub(r"[ \t]+", " ", text))
    try:
        statement = find_statement(text)
    except Unreadable as reason:
        sys.exit(f"The statement of operations could not be read: {reason}.")
    report, summary = write_report(find_company(text), statement)
    Path(target).write_text(report, encoding="utf-8")
    print(summary)


if __name__ == "__main__":
    main(*sys.argv[1:])
