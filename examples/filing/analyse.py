"""Report on the income statement in a 10-K.

    python analyse.py FILING.txt REPORT.md

It runs in the box, so it uses the standard library alone.

Text extracted from a PDF can have line breaks and spaces anywhere. So a table is read as a sequence of labels
and figures, ignoring its lines, and it is accepted only if its rows lead from the revenue to the net income.
"""

from __future__ import annotations

import itertools
import operator
import re
import sys
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path


def loosely(phrases: str) -> str:
    """Return a pattern for phrases such as "a b|c" that allows spaces between any two letters."""
    return "(?:" + "|".join(r"\s*".join(each) for each in phrases.replace(" ", "").split("|")) + ")"


TITLE = re.compile(
    rf"{loosely('statements of|statement of')}\s*{loosely('consolidated|comprehensive|net')}?\s*\(?"
    f"{loosely('operations|income|earnings|loss')}|{loosely('income statement|consolidated results of op')}",
    re.I,
)
FIGURE = re.compile(r"(?:\(\s*|-)?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|(?<!\S)--?(?!\S)")
YEAR = r"19[789]\d|20\d\d"
# These match text in lower case, without its spaces. A label also loses its digits and punctuation.
EXCERPT = "parent|condensed|summar|proforma|segment|combining|consolidating|unaudited|follow|selected"
EPS = r"(share|unit|basic|diluted)\D{0,80}\d?\.\d\d[$()-]*\d*\.\d\d"
PER_SHARE = "per(common|ordinary|class[a-c])*(share|unit)|basic|diluted"
NOT_REVENUE = "cost|before|after|gain|loss|profit|margin|less|interestrev|(?<!netofinterest)expense"
COST = "cost|expense|deduction|provision|research|selling|administrative|salaries|compensation|fuel"
NET = "(net|^(?=.*ableto))(income|earnings|loss|profit)+(andcomprehensive.*|a.{3,8}ableto(?!.*continu).*)?$"
OTHER_OWNERS = "^(?!.*comprehensive).*(noncontrolling|minority)"
OWN = "attributableto(?!.*(common|preferred|class|participating|noncontrolling|minority))"
SUBTOTALS = {
    "Gross profit": "gross(margin|profit|loss)+$",
    "Operating income": "operating(income|loss|profit|earnings)+$|(income|loss|earnings)fromoperations$",
}


class Unreadable(Exception):
    """A table can't be read as the income statement. The message says why."""


@dataclass
class Row:
    heading: str
    label: str
    readings: list[tuple[Decimal, ...]]  # Several, if a cell is blank or the row has a stray number.
    is_balance: bool = False  # It is what all the rows above it come to.
    total: Row | None = None  # The row that it adds up to.

    def says(self, pattern: str, *, whole: bool = False) -> bool:
        """Whether the label matches. `whole` includes the heading above it."""
        return bool(re.search(pattern, re.sub("[^a-z]", "", (self.heading * whole + self.label).lower())))


@dataclass
class Statement:
    place: str
    unit: str
    years: list[int]
    rows: dict[str, Row]

    def figures(self, name: str) -> tuple[Decimal, ...]:
        """A row's figures, from the latest year back."""
        return self.rows[name].readings[0][:: self.years[0] - self.years[1]]


def squeezed(text: str) -> str:
    return "".join(text.lower().split())


def find_statement(text: str) -> Statement:
    """Find the income statement. Its title also occurs in the contents and notes, so try each one."""
    # A subsidiary's statement or a note's table has no earnings per share, and selected data has five years.
    required = EPS if re.search(EPS, squeezed(text)) else ""
    found, failed = [], []
    for title in TITLE.finditer(text):
        table = TITLE.split(text[title.end() : title.end() + 7000])[0]
        table = re.split(loosely("accompanying notes|see notes"), table, flags=re.I)[0]
        money = re.search(r"\$\s*(?!000)[(\d]|\d ?, ?\d{3}(?!\d)", table[:600])
        header = table[: money.start() if money else 0]
        top = max((year.end() for year in re.finditer(YEAR, header)), default=0)
        excerpt = re.search(EXCERPT, squeezed(text[max(0, title.start() - 50) : title.end() + top]))
        if top and not excerpt and len(read_years(header)) <= 3 and re.search(required, squeezed(table)):
            page = text.count("\f", 0, title.end()) + 1
            place = f" on page {page}" if "\f" in text else ""
            try:
                found.append(read_statement(place, header, table[top:]))
            except Unreadable as reason:
                failed += [] if found else [(read_years(header), squeezed(table), f"{reason}{place}")]
    if not found:
        raise Unreadable(max(failed)[2] if failed else "no table of whole years has that title")
    results = {(max(each.years), each.figures("Revenue")[0], each.figures("Net income")[0]) for each in found}
    # The company's own statement comes first. If that is unreadable, a later one may be an affiliate's.
    net = f"{abs(max(results)[2]):,}"
    if len(results) > 1 or any(years and net not in table for years, table, _ in failed):
        raise Unreadable("the document has several, and they differ")
    return found[0]


def read_years(header: str) -> list[int]:
    """The columns are the last run of years, as in "Three years ended September 25, 2010  2010 2009 2008"."""
    years = [int(year) for year in re.findall(YEAR, squeezed(re.sub(r"\d\d?\s*,", ",", header)))]
    # A year of 52 or 53 weeks may end in the first days of the next.
    late = [month == "jan" for month in re.findall(r"(jan|dec)[a-z.]*\d", squeezed(header))]
    for count in range(len(years), 1, -1):
        for run in (years[-count:], list(map(operator.sub, years[-count:], late[-count:]))):
            if len(run) == count and set(map(operator.sub, run, run[1:])) in ({1}, {-1}):
                return run
    return []


def read_statement(place: str, header: str, body: str) -> Statement:
    years, words = read_years(header), squeezed(header)
    if not years or re.search(r"(?<!ve|12)monthsended|(?<!5[23]|wo|ee)weeksended|quarter|periodfrom", words):
        raise Unreadable("its columns are not whole, consecutive years")
    if re.search("canadian|euros|rmb|renminbi|[€£¥]", words) or not re.search(r"\$|dollars", words + body):
        raise Unreadable("it is not in US dollars")
    rows = split_rows(body, len(years))
    end = next((at for at, row in enumerate(rows) if at and row.says(PER_SHARE, whole=True)), len(rows))
    words = re.sub(r"except.*?(\)|$)|(?<!and)shares?(amounts|data)?in(thousand|million)", "", words)
    units = {unit or "thousand" for unit in re.findall("(thousand|[mb]illion)|[$(n]000", words)}
    statement = Statement(place, "".join(units), years, choose_rows(add_up(rows[:end])))
    # With no unit it is in whole dollars, if a number of shares and the earnings per share bear that out.
    net, rest = statement.figures("Net income")[0], {n for row in rows[end:] for n in row.readings[0] if n}
    if len(units) > 1 or not (units or any(n > 10**6 and round(net / n, 2) in rest for n in rest)):
        raise Unreadable("its heading does not say whether it is in millions or thousands")
    return statement


def split_rows(body: str, columns: int) -> list[Row]:
    # Remove ruled lines, dot leaders, currency signs and "(Note 4)", and rejoin figures such as "394 ,328".
    body = re.sub(r"[-=_]{3,}|\.{2,}|\.(?!\d)|\$|\((?=[^()]*\d)[^()]*[A-Za-z][^()]*\)", " ", body)
    body = re.sub(r"(?<=\d)\s*,\s*(?=\d{3})", ",", " ".join(body.split()))
    rows: list[Row] = []
    carried = ""
    for words, run in re.findall(r"([A-Za-z](?:\D*[A-Za-z])?\)?)([^A-Za-z]*)", body):
        found = FIGURE.findall(run)
        if len(found) > columns and len(found) % columns == 1 and re.fullmatch(r"\(\s*\d", found[0]):
            del found[0]  # A footnote's mark.
        if len(found) > columns and len(joined := FIGURE.findall("".join(run.split()))) == columns:
            found = joined  # A space fell inside a figure.
        cells = [Decimal(re.sub(r"[^\d.]", "", n) or 0) * (-1 if n[0] in "(-" else 1) + 0 for n in found]
        heading, _, label = (carried + words).rpartition(":")
        # The number may be part of the label, as in "net of tax of 12".
        unfinished = len(cells) < columns and re.search(r"(?i)\b(to|of|and)$", words)
        carried = carried + words + run if unfinished else ""
        if not rows and len(cells) > columns:
            raise Unreadable(f"it has {columns} years, but {len(cells)} figures in its first row")
        if rows and len(cells) < columns and not carried:
            # Blank cells leave no trace, so try the figures in any columns, and in none.
            padded = cells + [Decimal(0)] * (columns - len(cells))
            rows.append(Row(heading, label, [*set(itertools.permutations(padded)), (Decimal(0),) * columns]))
        # A total may have no label, and there may be a page number on either side.
        for at in range(0, len(cells) - columns + 1, columns):
            readings = list({tuple(cells[at + skip :][:columns]) for skip in (0, len(cells) % columns)})
            rows.append(Row("", "Total", readings) if at else Row(heading, label, readings))
    return rows


def add_up(rows: list[Row]) -> list[Row]:
    """Mark each row that is a sum or difference of the last few above it, in every year at once."""

    def packed(figures: tuple[Decimal, ...]) -> int:
        return sum(int(n * 100) << 60 * at for at, n in enumerate(figures))

    pending: list[Row] = []
    for row in rows:
        sums: list[set[int]] = []
        signed, straight = {0}, {0}
        for above in reversed(pending):
            terms = set(map(packed, above.readings))
            signed = signed if len(signed) < 9999 else straight
            # The revenue is never subtracted, or a loss that is printed without its sign would pass.
            signs = (1,) if above is pending[0] else (1, -1)
            signed = {a + sign * b for a in signed for b in terms for sign in signs}
            straight = {a + b for a in straight for b in terms if len(straight) < 9999}
            # With any signs, a long list could fit by chance. Only a balance needs them.
            sums.append(signed if len(sums) < 4 or above is pending[0] else straight)
        # A large figure may be off by one in its last digit, since each was rounded by itself.
        steps = [Decimal("0.1" if n % 1 else 1) * (abs(n) > 100) for n in row.readings[0]]
        for errors in itertools.product(*([0 * step, step, -step] for step in steps)):
            targets = {packed(each) + packed(errors): each for each in row.readings if any(each)}
            fits = [(at + 1, targets[n]) for n in targets for at, each in enumerate(sums) if n in each]
            if fits and len(row.readings) <= 2:
                count, row.readings = max(fits)[0], [max(fits)[1]]
                for _ in range(count):
                    pending.pop().total = row
                break
        row.is_balance = not pending and len(row.readings) == 1
        pending.append(row)
    return rows


def find_revenue(rows: list[Row]) -> tuple[Row, list[Row]]:
    """Return the total revenue, and the rows below it."""
    balances = [at for at, row in enumerate(rows[:-1]) if row.is_balance]
    above_costs = [at for at in balances if rows[at + 1].says(COST, whole=True)]
    named = [at for at in balances if rows[at].says("revenue|sales") and not rows[at].says(NOT_REVENUE)]
    if above_costs and rows[above_costs[0]].says("^total$") and rows[0].says("revenue|sales", whole=True):
        named.append(above_costs[0])
    if named:
        revenue, *below = rows[max(named) :]
        # A statement may list several kinds of revenue, and never add them up.
        more = [row for row in below if row.says("revenues?$") and not row.says(COST, whole=True)]
        is_total = max(named) in above_costs or revenue.says("total(net|operating)?revenue")
        if is_total and all(row.total and row.total.says("cost") for row in more):
            return revenue, below
    interest = [row for row in rows if row.is_balance and row.says("netinterest(anddividend)?income$")]
    fees = [row for row in rows if row.says("total(noninterest|other)income$") and len(row.readings) == 1]
    if interest and len(fees) == 1 and any(row.says("deposits") for row in rows):
        both = tuple(map(operator.add, interest[0].readings[0], fees[0].readings[0]))
        return Row("", f"{interest[0].label} plus {fees[0].label}", [both]), rows
    raise Unreadable("its rows do not add up to a total revenue")


def choose_rows(rows: list[Row]) -> dict[str, Row]:
    """Pick the rows for the report. The net income is a balance, so all above it were read right."""
    revenue, rows = find_revenue(rows)
    # The company's own net income is what is left after the share of its subsidiaries' other owners.
    others = [at for at, row in enumerate(rows) if row.says(OTHER_OWNERS)]
    last = max(others, default=-1)
    if others and rows[last].is_balance and last - 1 not in others and rows[last - 1].says(OWN):
        # The company's share came first.
        rows[last - 1].is_balance, last = len(rows[last - 1].readings) == 1, last - 2
    nets = [row for row in rows[last + 1 :] if row.says(NET)]
    net = next((row for row in [row for row in nets if row.says(OWN)] or nets if row.is_balance), None)
    if not net or (net.says("ableto") and any(row.total is net and row.says("preferred") for row in rows)):
        raise Unreadable("its rows do not add up to the company's own net income")
    found = {name: row for name in SUBTOTALS for row in rows if row.is_balance and row.says(SUBTOTALS[name])}
    return {"Revenue": revenue, **found, "Net income": net}


def plain(text: str) -> str:
    """Keep only characters that can't be interpreted as Markdown or HTML."""
    return " ".join(re.sub(r"[^\w.,&'()-]|_", " ", text).split())[-100:]


def find_company(text: str) -> str:
    """The name is on the cover: above the words "Exact name of registrant", or else below the file number."""
    above = re.search(r"\(\s*" + loosely("exact name of"), text, re.I)
    below = re.search(r"commission file n\D+[\d -]+\n(.*)", text, re.I)
    lines = text[: above.start()].splitlines() if above else [below[1]] if below else []
    return next((plain(line) for line in reversed(lines) if re.search("[A-Za-z]", line)), "Annual report")


def percent(part: Decimal, whole: Decimal, sign: str = "") -> str:
    return f"{part / whole:{sign}.1%}" if whole > 0 else "n/m"


def table(corner: str, years: list[int], rows: dict[str, list[str]]) -> str:
    lines = [[corner, *map(str, years)], ["---", *["---:"] * len(years)]]
    lines += [[name, *cells] for name, cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_report(company: str, statement: Statement) -> tuple[str, str]:
    """Return the Markdown report and its one-sentence summary."""
    years, unit = sorted(statement.years, reverse=True), statement.unit and f" {statement.unit}"
    rows = {name: statement.figures(name) for name in statement.rows}
    revenue, net = rows["Revenue"], rows["Net income"]
    amounts = {name: [f"{n:,}" for n in row] for name, row in rows.items()}
    growth = {
        name: [percent(row[at] - row[at + 1], row[at + 1], "+") for at in range(len(years) - 1)]
        for name, row in rows.items()
    }
    margins = {name: list(map(percent, row, revenue)) for name, row in rows.items() if name != "Revenue"}
    summary = (
        f"In {years[0]}, revenue was ${revenue[0]:,}{unit} ({growth['Revenue'][0]} on {years[1]}), "
        f"and the net {'loss' if net[0] < 0 else 'income'} was ${abs(net[0]):,}{unit} "
        f"(a margin of {margins['Net income'][0]})."
    )
    labels = [plain(statement.rows[name].label) for name in ("Revenue", "Net income")]
    sections = [
        f"# {company}: {years[0]}",
        summary,
        "## Results",
        table(f"{statement.unit.capitalize()}s of dollars" if unit else "Dollars", years, amounts),
        "## Growth",
        table("On the year before", years[:-1], growth),
        "Growth is not adjusted for years of 53 weeks. From a loss it is not meaningful (n/m).",
        "## Margins",
        table("Share of revenue", years, margins),
        "## Source",
        f'The income statement{statement.place}. Revenue is its "{labels[0]}", and net income its '
        f'"{labels[1]}". The rows between them add up.',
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
        sys.exit(f"The income statement could not be read: {reason}.")
    report, summary = write_report(find_company(text), statement)
    Path(target).write_text(report, encoding="utf-8")
    print(summary)


if __name__ == "__main__":
    main(*sys.argv[1:])
