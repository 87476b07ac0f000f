"""Made-up 10-K filings, and a way to write one as a PDF."""

import re

import pypdf
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

DECOYS = """\
Pear Computer, Inc.
(Exact name of registrant as specified in its charter)
Selected data, to be read with the Consolidated Statements of Operations (in millions)
2003 2002 2001 2000 1999
Net sales $ 1 $ 2 $ 3 $ 4 $ 5
Net income $ 6 $ 7 $ 8 $ 9 $ 10
Gross margin in the Consolidated Statements of Operations was as follows (in millions):
2003 2002 2001
Net sales $ 7,000 $ 5,000 $ 4,000
Cost of sales 5,000 3,700 3,200
Gross margin percentage 28.6% 26.0% 20.0%
Index
Consolidated Statements of Operations for the three fiscal years ended September 27, 2003 51
Consolidated Statements of Cash Flows for the three fiscal years ended September 27, 2003 53
"""

OLDER = """\
CONSOLIDATED STATEMENTS OF OPERATIONS
(In millions, except share amounts which are in thousands)
Three fiscal years ended September 27, 2003 2003 2002 2001
Net sales $ 7,000 $ 5,000 $ 4,000
Cost of sales (1) 5,000 3,700 3,200
Gross margin 2,000 1,300 800
Operating expenses:
Research and development (1) 500 450 400
Restructuring costs 25 -- --
Selling, general, and administrative (1) 975 750 700
Total operating expenses 1,500 1,200 1,100
Operating income (loss) 500 100 (300)
Total other income and expense 60 20 200
Income (loss) before provision for income taxes 560 120 (100)
Provision for (benefit from) income taxes 140 -- (30)
Income (loss) before accounting change 420 120 (70)
Cumulative effect of accounting change, net of income taxes of $4 -- -- 10
Net income (loss) $ 420 $ 120 $ (60)
Earnings (loss) per common share:
Basic $ 1.20 $ 0.34 $ (0.17)
"""


def named(**entries):
    return DictionaryObject({NameObject(f"/{name}"): value for name, value in entries.items()})


def write_pdf(path, pages, password=None):
    writer = pypdf.PdfWriter()
    font = named(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Courier"))
    for text in pages:
        page = writer.add_blank_page(612, 792)
        lines = re.sub(r"[()]", r"\\\g<0>", text).splitlines()
        content = DecodedStreamObject()
        content.set_data(f"BT /F 8 Tf 11 TL 30 760 Td {''.join(f'({x}) Tj T* ' for x in lines)}ET".encode())
        page.replace_contents(content)
        page[NameObject("/Resources")] = named(Font=named(F=font))
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(path)
