"""sandlot in Jupyter and IPython: magics, and views of results. Use `%load_ext sandlot_notebook`."""

from importlib.util import find_spec

if not all(map(find_spec, ("IPython", "markdown_it", "nh3"))):
    raise ImportError("This needs sandlot's notebook extra. In your sandlot clone: pip install '.[notebook]'")

from ._magics import CellFailed, load_ipython_extension, unload_ipython_extension

__all__ = ["CellFailed", "load_ipython_extension", "unload_ipython_extension"]
