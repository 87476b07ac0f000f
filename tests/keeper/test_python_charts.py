"""Plotly and Altair charts in `box.python`, drawn by the real renderers in a box with no network."""

import io
import sysconfig

import pytest
from PIL import Image

from sandlot import Sandbox

pytestmark = pytest.mark.slow

CHARTS = """
import altair as alt, pandas as pd, plotly.graph_objects as go
plotly = go.Figure(go.Bar(y=[1, 3], marker_color="#ff0000"))
altair = alt.Chart(pd.DataFrame({"y": range(6000)})).mark_bar(color="#ff0000").encode(y="count()")
"""


@pytest.fixture(scope="module")
def python():
    packages = {"/packages": sysconfig.get_path("purelib")}
    with Sandbox.create("bubblewrap", mounts=packages, env={"PYTHONPATH": "/packages"}) as box:
        assert box.python(CHARTS).ok
        yield box.python


def picture(cell):
    assert (cell.error, cell.output, cell.notes) == (None, "", ())
    (display,) = cell.displays
    assert list(display.data) == ["text/plain", "image/png"]
    return Image.open(io.BytesIO(display.data["image/png"])).convert("RGB")


@pytest.mark.parametrize(
    "code",
    [
        "plotly",
        "plotly.show(renderer='notebook')",
        "from plotly.offline import init_notebook_mode, iplot\ninit_notebook_mode(); iplot([*plotly.data])",
        "altair",
        "altair.show()",
        "display(altair | altair)",
    ],
)
def test_a_chart_is_a_picture_of_its_bars(python, code):
    image = picture(python(code))
    red = {colour: count for count, colour in image.getcolors(1 << 24)}.get((255, 0, 0), 0)
    assert red > image.width * image.height / 10


def test_the_size_is_the_figures_own(python):
    assert picture(python("plotly.show(width=300, height=200)")).size == (300, 200)


@pytest.mark.parametrize(
    ("chart", "module", "package"),
    [("plotly", "kaleido", "kaleido==0.2.1"), ("altair", "vl_convert", "vl-convert-python")],
)
def test_a_missing_renderer_is_named(python, chart, module, package):
    hidden = f"with mock.patch.dict('sys.modules', {module}=None): display({chart})"
    cell = python(f"from unittest import mock\n{hidden}")
    assert (cell.ok, f"Run `%pip install {package}`" in cell.stderr) == (True, True)
    assert [list(each.data) for each in cell.displays] == [["text/plain"]]


def test_a_mistake_in_a_chart_is_explained(python):
    assert '"nope"' in python("altair.encode(x='nope')").stderr


def test_what_a_chart_names_is_subject_to_the_network_policy(python, serve):
    spy = serve()
    url = f"http://data.test:{spy.port}/a"
    for code in (
        f"alt.Chart('{url}.csv').mark_point().encode(x='a:Q')",
        f"go.Figure().add_layout_image(source='{url}.png', sizex=1, sizey=1)",
    ):
        assert "data.test" in python(code).refusals[0]
    assert spy.seen == []
