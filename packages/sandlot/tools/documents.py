"""What a model is told about a file that is not text, in place of its bytes."""

import posixpath
import shlex

PDF_START = "%PDF-"
_ZIP_START = b"PK\x03\x04"
OFFICE_STARTS = (_ZIP_START, b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1")
_TABLES = "pandas.read_excel({0}, sheet_name=None)"
# Each ending's kind of file, the Python that reads it, and the packages for that.
_READERS = {
    ".pdf": ("a PDF", "[page.extract_text() for page in pypdf.PdfReader({0}).pages]", "pypdf"),
    ".xlsx": ("a workbook", _TABLES, "pandas openpyxl"),
    ".xlsm": ("a workbook", _TABLES, "pandas openpyxl"),
    ".xlsb": ("a workbook", _TABLES, "pandas pyxlsb"),
    ".xls": ("a workbook", _TABLES, "pandas xlrd"),
    ".ods": ("a workbook", _TABLES, "pandas odfpy"),
    ".parquet": ("a Parquet table", "pandas.read_parquet({0})", "pandas pyarrow"),
    ".feather": ("an Arrow table", "pandas.read_feather({0})", "pandas pyarrow"),
    ".docx": ("a Word document", "[each.text for each in docx.Document({0}).paragraphs]", "python-docx"),
    ".pptx": ("a presentation", "pptx.Presentation({0}).slides", "python-pptx"),
    ".npy": ("a NumPy array", "numpy.load({0})", "numpy"),
}


def how_to_read(path: str, start: bytes, size: str) -> str:
    """Say what the file at `path`, which begins with `start`, is, and how to get at its content."""
    ending = ".pdf" if start.startswith(PDF_START.encode()) else posixpath.splitext(path)[1].lower()
    if ending in _READERS:
        kind, code, packages = _READERS[ending]
        pages = " To see a page, save it as a PNG with pypdfium2, and read that." * (ending == ".pdf")
        return (
            f"{path} is {kind} of {size}. Read it in Python with `{code.format(repr(path))}`, after "
            f"`pip install {packages}` if need be.{pages}"
        )
    if start.startswith(_ZIP_START):
        return f"{path} is a zip archive of {size}. List it with `python -m zipfile -l {shlex.quote(path)}`."
    return (
        f"{path} is a binary file of {size}, which starts with {start[:16]!r}. "
        "Inspect it with a command, such as od, or iconv if it is UTF-16 without a BOM."
    )
