"""What a model gets for an image, a PDF or a workbook."""

import io
import struct
import zlib

import openpyxl
import pypdf
import pytest
from PIL import Image

from sandlot import run_sync
from sandlot.tools import TOOLS
from sandlot.tools.editor import EDITOR
from support.pictures import GIF, PNG, encoded, noise

BY_NAME = {tool.name: tool for tool in TOOLS}
ROOM = 700 << 10


@pytest.fixture
def read(box):
    def read(data, path="a"):
        box.files.write(path, data)
        return run_sync(BY_NAME["read_file"].call(box, {"path": path}))

    return read


def opened(result):
    return [Image.open(io.BytesIO(image.data)) for image in result.images]


def test_an_image_that_fits_is_unchanged(read):
    for data, kind in (PNG, "png"), (GIF, "gif"), (encoded(noise(9, 9), "WEBP"), "webp"):
        result = read(data)
        assert ([(each.data, each.media_type) for each in result.images], result.text) == (
            [(data, f"image/{kind}")],
            "a",
        )


def test_a_large_image_is_scaled_down_and_keeps_its_shape(read):
    result = read(encoded(noise(2400, 1200)))
    (image,) = opened(result)
    assert len(result.images[0].data) <= ROOM and image.width > 1000
    assert image.width / image.height == pytest.approx(2, abs=0.01)
    assert f"scaled down from 2400 x 1200 to {image.width} x {image.height}" in result.text


@pytest.mark.parametrize(
    ("mode", "colour", "shown"),
    [("RGBA", (0, 0, 0, 0), (255, 255, 255)), ("I;16", 32896, (128, 128, 128)), ("1", 0, (0, 0, 0))],
)
def test_a_small_file_with_a_long_side_is_scaled_and_keeps_its_look(read, mode, colour, shown):
    (image,) = opened(read(encoded(Image.new(mode, (9000, 90), colour))))
    assert (image.size, image.getpixel((5, 5))) == ((2000, 20), shown)


def test_a_photo_stays_upright(read):
    (exif := Image.Exif())[0x0112] = 6
    (image,) = opened(read(encoded(Image.new("RGB", (4000, 100)), "JPEG", exif=exif)))
    assert image.size == (50, 2000)


def test_a_broken_or_endless_image_never_reaches_the_model(read):
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    endless = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    for data, said in (
        (encoded(noise(99, 99))[:9000], "damaged"),
        (PNG[:16], "damaged"),
        (endless, "60000 x 60000"),
    ):
        result = read(data)
        assert (result.is_error, result.images, said in result.text) == (True, (), True), result.text


@pytest.mark.slow
def test_a_cells_images_share_the_room(box):
    box.files.write("large", encoded(noise(700, 700)))
    show = f"show = lambda data: display({{'image/png': data}}, raw=True); small = {PNG!r}"
    code = f"{show}\nfor _ in range(3): show(open('large', 'rb').read())\nfor _ in range(9): show(small)"
    result = run_sync(BY_NAME["python"].call(box, {"code": code}))
    assert [image.width > 300 for image in opened(result)] == [True] * 3 + [False] * 7
    assert sum(len(image.data) for image in result.images) <= ROOM
    assert "Image 3 was" in result.text and "first 10 of 12" in result.text


def test_documents_are_described_and_never_shown_as_bytes(box, read):
    openpyxl.Workbook().save(workbook := io.BytesIO())
    (writer := pypdf.PdfWriter()).add_blank_page(10, 10)
    writer.write(pdf := io.BytesIO())
    all_ascii = bytes(byte for byte in pdf.getvalue() if byte < 128)
    for path, data, said in [
        ("a.XLSX", workbook.getvalue(), "pandas.read_excel('a.XLSX'"),
        ("a.pdf", pdf.getvalue(), "pypdf.PdfReader('a.pdf')"),
        ("download", all_ascii, "pypdf.PdfReader('download')"),
        ("a.zip", workbook.getvalue(), "python -m zipfile -l a.zip"),
    ]:
        for result in read(data, path), run_sync(EDITOR.call(box, {"command": "view", "path": path})):
            assert said in result.text and not ("%PDF" in result.text or "PK" in result.text)
    assert read("<html>Not found</html>", "failed.pdf").text == "1\t<html>Not found</html>"
