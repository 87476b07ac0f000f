"""Draws Plotly and Altair charts as PNG.

Both are made to be drawn by JavaScript in a page. Here that runs inside the box, where the network policy
holds for the data, images and maps that a chart names, and only pixels come out.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The last version that brings a browser of its own. Later ones need Chrome, which pip can't install.
_KALEIDO = "kaleido==0.2.1"
RENDERERS = {"plotly": ("kaleido", _KALEIDO), "altair": ("vl_convert", "vl-convert-python")}
"""For each library: the module that draws its charts, and its name for pip."""
# What plotly.js uses, and that browser (Chromium 88) lacks.
_POLYFILLS = b"""
Object.hasOwn ??= (object, key) => Object.prototype.hasOwnProperty.call(object, key);
for (const type of [Array, String, Object.getPrototypeOf(Int8Array)])
  if (!type.prototype.at) Object.defineProperty(type.prototype, "at", {
    value(index) { return this[index < 0 ? this.length + index : index]; }, writable: true});
"""
_MAPS = re.compile(r"scattergeo|choropleth|(scatter|density)map")
# In a process of its own, its JavaScript engine can be interrupted, and can't crash the cell's Python.
_VEGA_PROGRAM = """
import json, sys
sys.path[:], version, spec = json.load(sys.stdin)
import vl_convert
version = version if version in vl_convert.get_vegalite_versions() else None
try:
    sys.stdout.buffer.write(vl_convert.vegalite_to_png(spec, vl_version=version, scale=1.5))
except ValueError as error:
    sys.exit(str(error))
"""


class _NeedsPackage(Exception):
    """The package that draws this kind of chart is missing. The argument is its name for pip."""


def draw(library: str, chart: Any) -> bytes | None:
    """Return the chart as PNG. If it can't be drawn, say why on stderr."""
    try:
        return _draw_plotly(chart) if library == "Plotly" else _draw_altair(chart)
    except _NeedsPackage as error:
        why = f"Run `%pip install {error}`, and show it again."
    except Exception as error:
        why = f"{type(error).__name__}: {str(error).strip()[:2000]}"
    print(f"[The {library} chart was not drawn. {why}]", file=sys.stderr)
    return None


def patch_plotly(module: Any, display: Callable[[Any], None]) -> None:
    """Make the module's ways to show a figure call `display`. They would need IPython or a browser."""

    def show(fig: Any, *_: object, **options: Any) -> None:
        figure = importlib.import_module("plotly.graph_objects").Figure(fig, skip_invalid=True)
        size = {name: options[name] for name in ("width", "height") if options.get(name)}
        display(figure.update_layout(size))

    if hasattr(module, "iplot"):
        module.iplot = lambda figure_or_data, *_, **__: show(figure_or_data)
        module.init_notebook_mode = lambda *_, **__: None
    else:
        module.show = show


def _require(module: str, package: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise _NeedsPackage(package)


def _draw_altair(chart: Any) -> bytes:
    _require(*RENDERERS["altair"])
    altair = sys.modules["altair"]
    # The limit of 5,000 rows protects a notebook's file, which the data never reaches.
    with altair.data_transformers.enable("default", max_rows=None):
        request = json.dumps(
            [sys.path, altair.SCHEMA_VERSION[1:].rpartition(".")[0], chart.to_json(indent=None)]
        )
    command = [sys.executable, "-I", "-c", _VEGA_PROGRAM]
    done = subprocess.run(command, input=request.encode(), capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace") or f"It ended with status {done.returncode}.")
    return done.stdout


def _draw_plotly(figure: Any) -> bytes:
    _require(*RENDERERS["plotly"])
    kaleido = importlib.import_module("kaleido")
    spec = json.loads(figure.to_json())
    # Only the first state of an animation is drawn.
    spec.pop("frames", None)
    if hasattr(kaleido, "calc_fig_sync"):
        return _draw_with_chrome(kaleido, spec)
    folder = os.path.dirname(str(sys.modules["plotly"].__file__))
    with tempfile.NamedTemporaryFile(suffix=".js") as script, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        with open(os.path.join(folder, "package_data", "plotly.min.js"), "rb") as file:
            script.write(_POLYFILLS + file.read())
        script.flush()
        scope = importlib.import_module("kaleido.scopes.plotly").PlotlyScope(plotlyjs=script.name)
        try:
            image: bytes = scope.transform(spec, format="png")
        finally:
            # Or the browser would hold its memory for as long as Python runs.
            scope._shutdown_kaleido()
    return image


def _draw_with_chrome(kaleido: Any, spec: dict[str, Any]) -> bytes:
    variables = dict(os.environ)
    if not (spec["layout"].get("images") or any(_MAPS.match(each.get("type", "")) for each in spec["data"])):
        # Chrome calls its makers when it starts, and each call would be a refusal or a question to the user.
        os.environ.update(dict.fromkeys(("http_proxy", "https_proxy"), "http://127.0.0.1:1"))
    try:
        # MathJax would come from the network.
        image: bytes = kaleido.calc_fig_sync(spec, opts={"format": "png"}, kopts={"mathjax": False})
    except Exception as error:
        if not type(error).__module__.startswith("choreographer.browsers"):
            raise
        # So that the version that is installed next is the one that is imported next.
        for name in [name for name in sys.modules if name.partition(".")[0] == "kaleido"]:
            del sys.modules[name]
        raise _NeedsPackage(_KALEIDO) from None
    finally:
        for name in ("http_proxy", "https_proxy"):
            os.environ.pop(name, None)
        os.environ.update(variables)
    return image
