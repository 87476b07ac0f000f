"""Rich output from a box, made harmless. A notebook's page can run code on the host, so none may run there.

Nor may it load anything, since a URL would carry data out of a box that has no network.
"""

import base64
import subprocess
import sys
from pathlib import Path

from markupsafe import Markup

from sandlot import Display, printable

_RASTER_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_SVG = "image/svg+xml"
# A page that is given more stops answering.
_MAX_MARKUP = 4 << 20
_TIMEOUT = 10.0
_CLEANER = Path(__file__).with_name("_cleaner.py")


def bundle(display: Display) -> dict[str, str | bytes]:
    """Return a MIME bundle that is safe to show. Other types, such as JavaScript, are dropped."""
    data = display.data
    safe: dict[str, str | bytes] = {"text/plain": printable(_text(data.get("text/plain", repr(display))))}
    picture = next((mime for mime in _RASTER_TYPES if isinstance(data.get(mime), bytes)), None)
    if picture in ("image/png", "image/jpeg"):
        safe[picture] = data[picture]
    elif image := picture or (_SVG in data and _SVG):
        # As an image, SVG can neither run script nor load anything.
        safe["text/html"] = _image(image, data[image])
    elif markup := _markup(data):
        # MathJax would follow TeX's \href, and it also garbles prices.
        safe["text/html"] = f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
    return safe


def as_html(display: Display) -> Markup:
    mime, content = bundle(display).popitem()
    if isinstance(content, bytes):
        return Markup(_image(mime, content))
    return Markup(content) if mime == "text/html" else Markup("<pre>{}</pre>").format(content)


def _markup(data: dict[str, str | bytes]) -> str:
    """Return the HTML or Markdown as clean HTML, or "" if there is none or it could not be cleaned."""
    mime = "text/html" if data.get("text/html") else "text/markdown"
    source = _text(data.get(mime, "")).encode(errors="replace")
    if not 0 < len(source) <= _MAX_MARKUP:
        return ""
    try:
        command = [sys.executable, str(_CLEANER), mime]
        clean = subprocess.run(command, input=source, capture_output=True, timeout=_TIMEOUT, check=True)
    except subprocess.SubprocessError:
        return ""
    return clean.stdout.decode() if len(clean.stdout) <= _MAX_MARKUP else ""


def _image(mime: str, content: str | bytes) -> str:
    data = content.encode(errors="replace") if isinstance(content, str) else content
    encoded = base64.b64encode(data).decode()
    return f'<img src="data:{mime};base64,{encoded}" style="max-width:100%">'


def _text(content: str | bytes) -> str:
    return content if isinstance(content, str) else content.decode(errors="replace")
