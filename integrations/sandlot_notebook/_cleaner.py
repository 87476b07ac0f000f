"""Reads HTML or Markdown, and writes HTML that can neither run script nor load anything.

It is a program of its own, because 35 KB of misnested tags cost an HTML parser a gigabyte and many seconds.
"""

import contextlib
import re
import resource
import sys

import nh3

_MAX_MEMORY = 400 << 20
_URLS = {"href": re.compile(r"https?://"), "src": re.compile(r"data:image/")}

_cleaner = nh3.Cleaner(
    tags=nh3.ALLOWED_TAGS - {"area", "map"} | {"tfoot"},
    clean_content_tags={"script", "style", "title", "svg", "noscript"},
    attributes={
        "*": {"style", "title"},
        "a": {"href"},
        "img": {"src", "alt", "width", "height"},
        "ol": {"start"},
        "td": {"colspan", "rowspan"},
        "th": {"colspan", "rowspan"},
    },
    attribute_filter=lambda _, name, value: value if name not in _URLS or _URLS[name].match(value) else None,
    url_schemes={"http", "https", "data"},
    allowed_classes={"table": {"dataframe"}},
    filter_style_properties={"color", "background-color", "font-style", "font-weight", "text-align"},
)


def main(mime: str) -> None:
    for limit, maximum in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MAX_MEMORY)):
        # It may be lower already.
        with contextlib.suppress(ValueError):
            resource.setrlimit(limit, (maximum, maximum))
    source = sys.stdin.buffer.read().decode()
    if mime == "text/markdown":
        from markdown_it import MarkdownIt

        source = MarkdownIt().enable("table").render(source)
    clean = _cleaner.clean(source)
    # Of a chart that script would have drawn, only empty tags are left.
    if "<img" in clean or re.sub(r"<[^>]*>", "", clean).strip():
        sys.stdout.buffer.write(clean.encode())


if __name__ == "__main__":
    main(sys.argv[1])
