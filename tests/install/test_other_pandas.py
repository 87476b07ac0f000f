"""Variables between this environment's pandas and an older one, which is installed from the index."""

import pytest

from sandlot import Sandbox
from support import values

pytestmark = pytest.mark.timeout(1200)


def test_values_keep_their_types_through_a_box_with_pandas_2():
    with Sandbox.create("bubblewrap", packages=["pandas>=2.3,<3"]) as box:
        given = values.everything()
        cell = box.python("import pandas; pandas.__version__[:2]", inputs={"given": given}, outputs="given")
        # There the zone is one of pytz.
        joined = "pandas.concat([times, times.dt.tz_convert('Europe/Paris')]).dt.tz.zone"
        times = given["every_dtype"]["in Europe/Paris"]
        assert box.python(joined, inputs={"times": times}).value == "'Europe/Paris'"
    assert (cell.error, cell.value) == (None, "'2.'")
    values.assert_same(cell.outputs["given"], given)
