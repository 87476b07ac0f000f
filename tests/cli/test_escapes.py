import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandlot.cli.escapes import EscapeFilter

HARMLESS = [
    "plain text, é, ¿ and 字\r\n".encode(),
    b"\x1b[?1049h\x1b[2J\x1b[38;5;174mred\x1b[0m\x1b7\x1b(B\x1b[c",
    b"\x1b]0;a title\x07",
    b"\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x1b\\",
    b"\x1b]11;?\x07",
    b"\x1b]9;Done\x07\x1b]9;4;1;50\x07",
    b"\x1b]52;c;Y29waWVk\x07",
    b"\x1bP0;0q#0;2;0;0;0~~\x1b\\",
]
REACHING = [
    b"\x1b]52;c;?\x07",
    b"\x1b]52;;?\x1b\\",
    b"\x1b]052;c;?\x07",
    b"\x1b]5522;type=read;dGV4dA==\x1b\\",
    b"\x1b]5113;ac=receive\x1b\\",
    b"\x1b]1337;File=name=eA==:eA==\x07",
    b"\x1b]9;7;calc\x07",
    b"\x1b_Ga=T,t=f;L2V0Yy9wYXNzd2Q=\x1b\\",
    b"\x1bP@kitty-cmd{}\x1b\\",
    b"\x1b]0;title\xc2\x9c\xc2\x9d52;c;?\x07",
]
PIECES = [*(bytes([byte]) for byte in b"\x1b\x1b]P_\\\x07\x00\x18\xc2\x9d\x9cx"), b"52;c;?", b"0;t"]


def filtered(*pieces):
    escapes = EscapeFilter()
    return b"".join(map(escapes.feed, pieces))


def bytewise(data):
    return filtered(*(bytes([byte]) for byte in data))


@pytest.mark.parametrize("data", HARMLESS)
def test_what_draws_is_unchanged(data):
    assert filtered(data) == bytewise(data) == data


@pytest.mark.parametrize("data", REACHING)
def test_what_reaches_beyond_the_screen_is_dropped(data):
    assert filtered(b"a" + data + b"b") == bytewise(b"a" + data + b"b") == b"ab"


@given(st.lists(st.sampled_from(PIECES), max_size=20))
def test_no_other_string_can_be_put_together(pieces):
    shown = re.sub(rb"\x1b\]0;[^\x00-\x1f]*(\x07|\x1b\\)", b"title", filtered(*pieces))
    assert not re.search(rb"\x1b[^\x20-\x7e]|\x1b[\]P_]|\xc2[\x80-\x9f]|\x1b\Z", shown)


def test_a_string_that_never_ends_is_not_held_for_ever():
    assert filtered(b"\x1b]0;", *[b"x" * (1 << 20)] * 4, b"back") == b"back"
