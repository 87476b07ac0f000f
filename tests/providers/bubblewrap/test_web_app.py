"""One box installs PostgreSQL and a browser with apt, and tests a web application with them."""

import pytest
from PIL import Image

from support.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.needs("apt-get"), pytest.mark.timeout(900)]

PACKAGES = "postgresql python3-psycopg2 chromium-headless-shell fonts-dejavu-core"
CREATE = (
    """sudo -u postgres psql -c "CREATE USER poll PASSWORD 'poll'" -c 'CREATE DATABASE poll OWNER poll'"""
)
URL = "postgresql://poll:poll@localhost/poll"


def test_a_web_application_passes_its_tests_on_postgresql_and_in_a_browser(sandlot_create, tmp_path):
    box = sandlot_create(network="@apt", env={"DATABASE_URL": URL})
    box.push(ROOT / "tests/support/poll", "/workspace")

    install = f"apt-get update && apt-get install -y --no-install-recommends {PACKAGES}"
    # A real install, whether or not the host has the server too.
    assert "Setting up postgresql-common" in box.run(install, timeout=800).check().stdout
    assert " down " in box.run("pg_lsclusters").check().stdout
    box.run(f"service postgresql start && {CREATE}").check()
    assert "Ran 4 tests" in box.run("/usr/bin/python3 -m unittest checks", timeout=180).check().stderr

    (tmp_path / "poll.png").write_bytes(box.files.read("poll.png"))
    picture = Image.open(tmp_path / "poll.png").convert("RGB")
    pixels = {color: count for count, color in picture.getcolors(1 << 24)}
    # Each vote is 50 by 40 pixels: three for tea, one for coffee and two for water.
    assert [pixels.get(color) for color in ((0, 170, 0), (170, 85, 0), (0, 85, 255))] == [6000, 2000, 4000]
    assert pixels[0, 0, 0] > 300, "the text is missing"

    box.run("service postgresql stop").check()
    with box.fork(1) as (fork,):
        count = 'service postgresql start >&2 && psql "$DATABASE_URL" -Atc "SELECT count(*) FROM votes"'
        assert fork.run(count).check().stdout == box.run(count).check().stdout == "0\n"
