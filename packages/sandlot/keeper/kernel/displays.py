"""Rich output: `display`, the `_repr_*_` methods that Jupyter knows, figures and charts."""

from __future__ import annotations

import io
import os
import sys

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "application/json": "_repr_json_",
    "application/pdf": "_repr_pdf_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}
_CHART_CLASSES = {"Plotly": ("plotly.basedatatypes", "BaseFigure"), "Altair": ("altair", "TopLevelMixin")}


class Displays:
    """Sends what a cell displays to the host."""

    def __init__(self, sender: wire.Sender) -> None:
        self._sender = sender
        self._pid = os.getpid()
        self.start_cell(0)
        # Not a backend named in MPLBACKEND, which children would inherit and `use("Agg")` would undo.
        patches = {
            "matplotlib.backend_bases": self._patch_matplotlib,
            "IPython.display": self._patch_ipython,
            "IPython.core.display_functions": self._patch_ipython,
            "plotly.io._renderers": self._patch_plotly,
            "plotly.offline.offline": self._patch_plotly,
            "altair": self._patch_altair,
        }
        sys.meta_path.insert(0, _PatchOnImport(patches))

    def start_cell(self, max_text: int) -> None:
        self._max_text = max_text
        self._count = 0
        self._shown: list[Any] = []

    def display(self, *objects: Any, raw: bool = False, **_: object) -> None:
        """Add each object to the cell's displays. With `raw`, each is a dict from MIME type to content."""
        for value in objects:
            if os.getpid() != self._pid:
                # A fork's messages would get mixed up with its parent's.
                print(repr(value))
            elif self._count > wire.MAX_DISPLAYS:
                return
            else:
                self._send(
                    b"display", value if raw else {"text/plain": repr(value), **self._mime_bundle(value)}
                )

    def show_value(self, value: object, text: str) -> None:
        forms = self._mime_bundle(value)
        if forms.keys() - {"text/plain"} or forms.get("text/plain", text) != text:
            self._send(b"value", {"text/plain": text, **forms})

    def close_figures(self, *, show: bool) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        # An interrupt may have left it half imported.
        if pyplot is None or not hasattr(pyplot, "close"):
            return
        try:
            for number in pyplot.get_fignums() if show else ():
                self._show_once(pyplot.figure(number))
        finally:
            pyplot.close("all")
            self._shown.clear()

    def _show_once(self, figure: Any) -> None:
        empty = len(figure.get_children()) < 2
        if not empty and (figure.stale or figure not in self._shown):
            self.display(figure)

    def _mime_bundle(self, value: Any) -> dict[str, Any]:
        figure_class = getattr(sys.modules.get("matplotlib.figure"), "Figure", ())
        if isinstance(value, figure_class):
            return {"image/png": self._draw(value)}
        for library, (module, name) in _CHART_CLASSES.items():
            if isinstance(value, getattr(sys.modules.get(module), name, ())):
                from . import charts

                image = charts.draw(library, value)
                return {"text/plain": f"<{library} chart>", **({"image/png": image} if image else {})}
        bundle = _call_repr(value, "_repr_mimebundle_", include=None, exclude=None)
        forms = dict(bundle) if isinstance(bundle, dict) else {}
        for mime, name in _METHODS.items():
            if mime not in forms and not (mime == "image/jpeg" and "image/png" in forms):
                content = _call_repr(value, name)
                if content is not None:
                    forms[mime] = content
        if "text/markdown" in forms and type(value).__name__ == "Markdown":
            # A reader of plain text, such as a model, would get only the name of IPython's class.
            forms["text/plain"] = forms["text/markdown"]
        return forms

    def _draw(self, figure: Any) -> bytes:
        image = io.BytesIO()
        figure.savefig(image, format="png", bbox_inches="tight")
        # matplotlib sets this again at the next change.
        figure.stale = False
        self._shown.append(figure)
        return image.getvalue()

    def _send(self, kind: bytes, forms: dict[str, Any]) -> None:
        fields = []
        for mime, content in list(forms.items())[: wire.MAX_MIME_TYPES]:
            data = _as_bytes(mime, content)
            fields += [
                wire.encode(mime),
                wire.shorten(data, self._max_text) if mime == "text/plain" else data,
            ]
        self._count += 1
        if sum(map(len, fields)) > wire.MAX_DISPLAY_BYTES:
            self._sender.send(b"too large")
        else:
            self._sender.send(kind, *fields)

    def _patch_matplotlib(self, module: Any) -> None:
        def show(manager: Any) -> None:
            self._show_once(manager.canvas.figure)
            module.Gcf.destroy(manager)

        # Both `plt.show()` and `figure.show()` end here, with every backend that has no window.
        module.FigureManagerBase.show = show

    def _patch_ipython(self, module: Any) -> None:
        module.display = self.display

    def _patch_plotly(self, module: Any) -> None:
        from . import charts

        charts.patch_plotly(module, self.display)

    def _patch_altair(self, module: Any) -> None:
        # A file of the user's own may have this name.
        if hasattr(module, "TopLevelMixin"):
            module.TopLevelMixin.show = module.TopLevelMixin.display = lambda chart, *_, **__: self.display(
                chart
            )


class _PatchOnImport:
    """An import finder that patches some modules once they have been loaded."""

    def __init__(self, patches: Mapping[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._patches:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is not None:
            load = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                load(module)
                if module.__name__ == name:
                    self._patches[name](module)

            spec.loader.exec_module = exec_module
        return spec


def _call_repr(value: object, name: str, **arguments: object) -> Any:
    # Looked up on the type, so that a class, or a mock that has every attribute, is left alone.
    if getattr(type(value), name, None) is None:
        return None
    try:
        content = getattr(value, name)(**arguments)
    except NotImplementedError:
        return None
    except Exception as error:
        print(f"{type(value).__name__}.{name} failed: {error!r}", file=sys.stderr)
        return None
    # The second of a pair is metadata.
    return content[0] if isinstance(content, tuple) and len(content) == 2 else content


def _as_bytes(mime: str, content: object) -> bytes:
    if isinstance(content, (bytes, bytearray, memoryview)):
        return bytes(content)
    if not isinstance(content, str):
        import json

        return wire.encode(json.dumps(content, default=repr))
    if wire.is_binary(mime):
        import binascii

        return binascii.a2b_base64(content)
    return wire.encode(content)
