"""The filing example gives the right revenue and net income, or none. Every statement here is made up."""

import importlib
import random
import re

import pytest

from support.paths import ROOT

TOP = "CONSOLIDATED STATEMENTS OF INCOME\n(In millions, except per share data)\nYears ended 2023 2022\n"
EPS = "Earnings per share:\nBasic $ 1.25 $ 1.10\nSee accompanying notes.\n"
SALES = "Net sales $ 9,130 $ 8,270\n"
COSTS = "Cost of sales 6,410 5,930\nSelling and administrative 1,505 1,380\nOperating income 1,215 960\n"
TAX = "Income taxes 262 201\n"
NET = "Net income $ 953 $ 759\n"
PLAIN = TOP + SALES + COSTS + TAX + NET + EPS
MINORITY = "Less: Net income attributable to noncontrolling interests 31 (12)\n"
OWN = "Net income attributable to 7Seas Corp. $ 922 $ 771\n"
PREFERRED = "Preferred stock dividends 40 40\n"
SUBSIDIARY = f"""Power Company\n{TOP}Operating revenues $ 4,100 $ 3,900
Operating expenses 3,300 3,250\nIncome taxes 170 140\nNet income $ 630 $ 510\nSee accompanying notes.\n"""
BANK = """\
Consolidated Statements of Income
(Dollars in thousands) 2023 2022
Interest income:
Loans, including fees $ 41,200 $ 33,900
Securities 6,150 5,020
Total interest income 47,350 38,920
Interest expense:
Deposits 11,800 3,410
Borrowings 950 230
Total interest expense 12,750 3,640
Net interest income 34,600 35,280
Provision for credit losses 700 (150)
Net interest income after provision for credit losses 33,900 35,430
Noninterest income:
Mortgage banking revenue 3,310 4,120
Gain on sales of securities 85
Service charges 2,405 2,290
Total noninterest income 5,800 6,410
Noninterest expense:
Salaries 16,900 16,150
Other 9,450 8,870
Total noninterest expense 26,350 25,020
Income tax expense 2,610 3,400
Net income $ 10,740 $ 13,420
"""
MANY = [(100 + n * n * 7, 90 + n * n * 5 + n) for n in range(22)]
SPENT = [sum(each) for each in zip(*MANY, strict=True)]


def headed(years):
    return PLAIN.replace("Years ended 2023 2022", years)


def below_net(*rows):
    return TOP + SALES + COSTS + TAX + "".join(rows) + EPS


USUAL = "2023: $9,130 million, income $953 million"
OWNERS = "2023: $9,130 million, income $922 million"
READABLE = {
    "a title of its own": (PLAIN.replace("CONSOLIDATED STATEMENTS OF INCOME", "INCOME STATEMENTS"), USUAL),
    "earnings": (
        PLAIN.replace("OF INCOME", "OF CONSOLIDATED EARNINGS").replace("Net income", "Net earnings"),
        USUAL,
    ),
    "the latest year last": (headed("2022 2023"), "2023: $8,270 million, income $759 million"),
    "a year that ends in January": (headed("December 30, 2023 January 1, 2023"), USUAL),
    "dates above years": (headed("53 Weeks Ended\nJanuary 2, December 27,\n2024 2022"), USUAL),
    "the unit after the years": (
        PLAIN.replace(TOP, "Statement of Income\n2023 2022\n(Millions, except per share amounts)\n"),
        USUAL,
    ),
    "shares in another unit": (
        PLAIN.replace("In millions, except per share data", "shares in thousands, $ in millions"),
        USUAL,
    ),
    "noncontrolling interests": (below_net(NET, MINORITY, OWN), OWNERS),
    "including them": (
        below_net(NET.replace("$", "including noncontrolling interest", 1), MINORITY, OWN),
        OWNERS,
    ),
    "the company's share first": (below_net(NET, OWN, MINORITY), OWNERS),
    "a minority interest": (below_net("Minority interest (31) 12\nNet income $ 922 $ 771\n"), OWNERS),
    "other owners by another name": (below_net(NET, "Less: partners' share 31 (12)\n", OWN), OWNERS),
    "preferred stock": (
        below_net(NET, PREFERRED, "Net income attributable to common stockholders 913 719\n"),
        USUAL,
    ),
    "discontinued operations": (
        below_net(
            "Net income from continuing operations 953 759\n",
            "Discontinued operations, net of tax of $9 and $0, respectively (Note 3) (31) -\n",
            "Net income $ 922 $ 759\n",
        ),
        OWNERS,
    ),
    "comprehensive income too": (
        below_net(
            NET, MINORITY, OWN, "Translation 5 6\nComprehensive income of noncontrolling interests 33 4\n"
        ),
        OWNERS,
    ),
    "revenue beyond sales": (
        PLAIN.replace(
            SALES, "Net sales $ 9,000 $ 8,150\nMembership fees 130 120\nTotal revenues 9,130 8,270\n"
        ),
        USUAL,
    ),
    "a total with no label": (
        PLAIN.replace(SALES, "Revenues:\nProduct sales $ 9,000 $ 8,150\nServices 130 120\n9,130 8,270\n"),
        USUAL,
    ),
    "excise taxes": (
        PLAIN.replace(SALES, "Sales $ 9,900 $ 9,000\nExcise taxes (770) (730)\n" + SALES),
        USUAL,
    ),
    "a gain on sales": (
        PLAIN.replace("Operating income", "Income before gain on sales").replace(
            "Income taxes", "Tax expense"
        ),
        USUAL,
    ),
    "a loss, with costs in parentheses": (
        TOP + SALES + "Cost of sales (9,410) (8,930)\nTax benefit 60 140\nNet loss $ (220 ) $ (520 )\n" + EPS,
        "2023: $9,130 million, loss $220 million",
    ),
    "tenths, each rounded": (
        TOP + "Revenue $ 913.4 $ 827.0\nExpenses 791.5 731.2\nTaxes 16.2 20.1\nNet income 105.8 75.7\n" + EPS,
        "2023: $913.4 million, income $105.8 million",
    ),
    "whole dollars": (
        "Statements of Operations\n2023 2022\nRevenue $ 2,410,775 $ 1,902,118\nOperating expenses 3,655,020 "
        "2,870,344\nNet loss $ (1,244,245) $ (968,226)\n"
        "Loss per share $ (0.05) $ (0.04)\nShares 24,100,500 23,950,000",
        "2023: $2,410,775, loss $1,244,245",
    ),
    "a long list of costs": (
        TOP
        + "Revenues $ 30,000 $ 25,000\n"
        + "".join(f"Some cost {a:,} {b:,}\n" for a, b in MANY)
        + f"Total costs {SPENT[0]:,} {SPENT[1]:,}\nNet income {30_000 - SPENT[0]:,} {25_000 - SPENT[1]:,}\n",
        "2023: $30,000 million, income $4,623 million",
    ),
    "a small bank": (BANK + EPS, "2023: $40,400 thousand, income $10,740 thousand"),
    "a large bank": (
        TOP + "Fees $ 3,000 $ 3,100\nTrading 1,020 970\nNoninterest revenue 4,020 4,070\n"
        "Interest income 9,200 5,300\nInterest expense 4,090 1,100\nNet interest income 5,110 4,200\n"
        "Total revenues, net of interest expense 9,130 8,270\nProvision for credit losses 915 310\n"
        "Compensation 7,000 7,000\n" + TAX + NET + EPS,
        USUAL,
    ),
    "an insurer": (
        TOP
        + "Revenues\nPremiums $ 8,400 $ 7,900\nNet investment income 810 640\nInvestment losses (80) (270)\n"
        "Total revenues 9,130 8,270\nClaims\nBenefits paid 7,915 7,310\n" + TAX + NET + EPS,
        USUAL,
    ),
    "a utility and its subsidiary": (SUBSIDIARY + PLAIN + SUBSIDIARY, USUAL),
    "a segment's table": ("The Retail segment's " + SUBSIDIARY.replace("See", EPS + "See") + PLAIN, USUAL),
    "a rounded copy in the discussion": (
        "The following table has our statements of income (in billions):\n2023 2022\nRevenue $ 9.1 $ 8.3\n"
        "Expenses 8.1 7.5\nNet income 1.0 0.8\n"
        + EPS
        + "Item 8. Financial Statements. The auditors' report.\n" * 2
        + PLAIN,
        USUAL,
    ),
    "quarters in a note": (PLAIN + headed("Quarter ended 2023 2022").replace("9,130", "2,130"), USUAL),
}
DOUBTFUL = {
    "two kinds of revenue": (
        PLAIN.replace(SALES, "Product sales $ 9,000 $ 8,150\nServices 130 120\n"),
        "total revenue",
    ),
    "a finance arm": (
        below_net("Financial services:\nRevenues 500 400\nInterest 469 412\nNet income $ 984 $ 747\n"),
        "total revenue",
    ),
    "no revenue": (
        TOP + "Research $ 1,300 $ 900\nInterest 20 10\nNet loss (1,280) (890)\n" + EPS,
        "total revenue",
    ),
    "interest as revenue": (
        BANK.replace("Net interest income", "Net interest revenue") + EPS,
        "total revenue",
    ),
    "no row for the company's share": (below_net(NET, MINORITY), "own net income"),
    "the company's share misread": (
        below_net(NET, "Partners 31 (12)\n", OWN.replace("922", "822")),
        "own net income",
    ),
    "a loss without its sign": (
        TOP + SALES + "Costs 9,410 8,930\nNet loss $ 280 $ 660\n" + EPS,
        "net income",
    ),
    "two kinds of other owners last": (
        below_net(
            NET,
            OWN,
            "Attributable to redeemable noncontrolling interests 11 3\n",
            "Noncontrolling interests 20 (15)\n",
        ),
        "own net income",
    ),
    "only what is left for common stock": (
        below_net(NET, MINORITY, PREFERRED, "Net income available to common stockholders 882 731\n"),
        "own net income",
    ),
    "only a subsidiary adds up": (PLAIN.replace("953", "593") + SUBSIDIARY, "own net income"),
    "only an affiliate adds up": (
        PLAIN.replace("953", "593") + SUBSIDIARY.replace("See", EPS + "See"),
        "several",
    ),
    "two companies": (PLAIN + SUBSIDIARY.replace("See", EPS + "See"), "several"),
    "half a label": (TOP + SALES + COSTS.replace("Operating income", "income") + EPS, "net income"),
    "two units": (PLAIN.replace("In millions", "In millions or thousands"), "millions or thousands"),
    "no unit": (PLAIN.replace("In millions, ", ""), "millions or thousands"),
    "another currency": (PLAIN.replace("In millions", "Millions of Canadian dollars"), "US dollars"),
    "thirteen weeks": (headed("13 Weeks Ended 2023 2022"), "not whole"),
    "a year in two parts": (headed("Period from March 1 to December 31, 2023, and year 2022"), "not whole"),
    "percentages beside": (PLAIN.replace("9,130 $ 8,270", "9,130 100.0% $ 8,270 100.0%"), "2 years, but 4"),
}


@pytest.fixture
def summary(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def summary(text):
        (tmp_path / "in.txt").write_text(text)
        importlib.import_module("filing.analyse").main(tmp_path / "in.txt", tmp_path / "out.md")
        said = re.match(r"In (\d+), revenue was (.*?) \(.* net (\w+) was (.*?) \(", capsys.readouterr().out)
        return said.expand(r"\1: \2, \3 \4")

    return summary


@pytest.mark.parametrize("name", READABLE)
def test_the_figures_are_found(summary, name):
    text, expected = READABLE[name]
    for extracted in (text, " ".join(text.split()), "\n".join(text.upper().split())):
        assert summary(extracted) == expected


@pytest.mark.parametrize("name", DOUBTFUL)
def test_doubt_gives_no_figures(summary, name):
    text, words = DOUBTFUL[name]
    with pytest.raises(SystemExit, match=words):
        summary(text)


@pytest.mark.parametrize("name", ["noncontrolling interests", "revenue beyond sales", "a small bank"])
def test_a_misread_digit_never_changes_the_answer(summary, name):
    text, expected = READABLE[name]
    pick, start = random.Random(name).choice, text.index("$ ")
    # Not a figure's last digit, which rounding may change.
    for digit in re.finditer(r"\d(?=,?\d)", text[start:]):
        at = start + digit.start()
        try:
            assert summary(text[:at] + pick("123456789".replace(digit[0], "")) + text[at + 1 :]) == expected
        except SystemExit as error:
            assert "could not be read" in str(error)


def test_edgars_html(monkeypatch, tmp_path, summary):
    rows = re.sub(r"(?m)^(\D+?) ([$(\d].*)$", r"<tr><td>\1<sup>7</sup></td><td>\2</td></tr>", PLAIN)
    rows = rows.replace("9,130 ", "<ix:nonFraction>9,1</ix:nonFraction><b>30</b></td><td>&#160;")
    hidden = f"<ix:header>{SUBSIDIARY}{EPS}</ix:header><!-- <p>{TOP} --><style>p {{}}</style>"
    (tmp_path / "a.HTM").write_text(f"<html><body>{hidden}<table>{rows}</table></body></html>")
    assert summary(importlib.import_module("filing.document").read_filing(tmp_path / "a.HTM")) == USUAL
