"""Text in any encoding: one answer from every file call, and edits that change nothing else."""

import codecs
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandlot import EditFailed, InvalidArgument, NotText, SandlotError, Secret, run_sync
from sandlot.api import async_files
from sandlot.config import load
from sandlot.guest import editing
from sandlot.guest.link import RequestRefused
from sandlot.tools import TOOLS

CSV = "O\u2019Brien \u2013 Škoda;12,5 €"
RUSSIAN = "Привет, мир"
JAPANESE = "表示ソフト,data\\a.csv"
CODE = "    total = compute(items, default=None)\n"


def replaced(data, old, new, encoding="utf-8"):
    request = {"op": "edit", "old": old, "new": new, "all": True, "encoding": encoding, "most_result": 1e6}
    return bytes(editing.apply(data, request)[0])


class TestDetection:
    @pytest.mark.parametrize("provider", ["bubblewrap", "simulated"])
    def test_every_call_reads_a_file_as_it_was_typed(self, sandlot_create, provider):
        files = sandlot_create(provider).files
        for line, saved_as, word in [
            (CSV, "cp1252", "€"),
            (JAPANESE, "shift_jis", "ソフト"),
            (RUSSIAN, "cp1251", "мир"),
            ("你好\uff0c世界。这是测试", "gbk", "世界"),
            ("日本語のテキスト", "iso2022_jp", "日本"),
            ("안녕하세요 세계", "iso2022_kr", "세계"),
            ("café 世界", "utf-16", "é"),
            ("café 世界", "utf-8-sig", "é"),
            ("\x1b[31mcafé crème\x1b[0m", "cp1252", "è"),
        ]:
            files.write("a", f"{line}\n".encode(saved_as))
            whole, page, [match] = files.read_text("a"), files.read_lines("a"), files.grep(word)
            assert (whole, page.lines, match.text) == (f"{line}\n", [line], line)
            count = files.edit("a", word, word * 2)
            assert files.read("a") == f"{line}\n".replace(word, word * 2).encode(saved_as)
            [named] = {whole.encoding, page.encoding, match.encoding, count.encoding}
            assert (named == "utf-8") == (saved_as == "utf-8-sig")

    def test_a_trail_byte_is_no_backslash(self, box):
        box.files.write("a", JAPANESE.encode("shift_jis"))
        box.files.write("b", "表示ソフト".encode("shift_jis"))
        assert [match.path for match in box.files.grep("\\")] == ["/workspace/a"]
        assert box.files.edit("a", "\\", "/", replace_all=True) == 1
        assert box.files.read("a") == "表示ソフト,data/a.csv".encode("shift_jis")

    @pytest.mark.parametrize("lines", [100, 900_000])
    def test_a_few_words_after_much_ascii(self, box, lines):
        box.run(f"yes '{CODE[:-1]}' | head -{lines} > a").check()
        box.run("cat >> a", stdin="Zażółć gęślą jaźń, proszę pana\n".encode("cp1250")).check()
        assert box.files.read_lines("a", offset=lines).lines == ["Zażółć gęślą jaźń, proszę pana"]
        assert [match.line for match in box.files.grep("gęślą")] == [lines + 1]

    def test_a_stray_byte_gets_one_answer(self, box):
        box.files.write("a", "café\n".encode() + b"\xff\n")
        for encoding in (None, "utf-8"):
            whole = box.files.read_text("a", encoding=encoding)
            page = box.files.read_lines("a", encoding=encoding)
            found = box.files.grep(".", regex=True, encoding=encoding)
            assert whole.split() == page.lines == [match.text for match in found]
            assert whole.encoding == page.encoding == found[0].encoding
            assert box.files.edit("a", page.lines[0], page.lines[0], encoding=encoding) == 1
            assert box.files.read("a") == b"caf\xc3\xa9\n\xff\n"
            assert (whole, whole.encoding) == ("café\n\ufffd\n", "utf-8")
        with pytest.raises(EditFailed, match="stands for bytes"):
            box.files.edit("a", "\ufffd", "", encoding="utf-8")

    @pytest.mark.parametrize("content", ["\x1b[31mred\x1b[0m", "GIF89a is a format", "a ~{ab~} +AGE-", ""])
    def test_ascii_is_utf_8(self, box, content):
        box.files.write("a", content)
        assert (box.files.read_text("a"), box.files.read_lines("a").encoding) == (content, "utf-8")

    @pytest.mark.parametrize("content", [b"a\0b", "ab\n".encode("utf-16-le"), b"a\x01\x02\x90\x03\xfe"])
    def test_binary_is_not_text(self, box, content):
        box.files.write("a", content)
        for call in (box.files.read_text, box.files.read_lines, lambda path: box.files.edit(path, "a", "b")):
            with pytest.raises(NotText, match="name its encoding"):
                call("a")
        assert box.files.grep("a") == box.files.grep("a", "a") == []

    def test_a_search_of_mixed_files_keeps_their_order(self, box, monkeypatch):
        monkeypatch.setattr(async_files, "_GREP_BATCH", 2)
        encodings = ["cp1251", "utf-8", "koi8-r", "utf-16", "utf-8", "cp1251"]
        for number, encoding in enumerate(encodings):
            box.files.write(str(number), f"{RUSSIAN}\n" * 2, encoding=encoding)
        found = box.files.grep("мир")
        assert [(m.path[-1], m.line, m.encoding) for m in found] == [
            (str(number), line, encoding) for number, encoding in enumerate(encodings) for line in (1, 2)
        ]
        for limit in range(13):
            some = box.files.grep("мир", limit=limit)
            assert (some, some.incomplete) == (found[:limit], "limit" if limit < 12 else None)

    @pytest.mark.parametrize("sample", ["cff0e8e2e5f2", "not hex", None])
    def test_a_guest_that_only_ever_sends_samples(self, box, monkeypatch, sample):
        async def file_call(*_):
            return {"refused": "not utf-8", "sample": sample}, b""

        monkeypatch.setattr(box.aio._keeper.box, "file_call", file_call)
        for call in (box.files.read_lines, box.files.grep, box.files.stat):
            with pytest.raises(SandlotError, match=r"malformed|failed to"):
                call("a")

    def test_results_are_plain_values_too(self, box):
        box.files.write("a", RUSSIAN, encoding="cp1251")
        copies = pickle.loads(pickle.dumps((box.files.read_text("a"), box.files.edit("a", "м", "М"))))
        assert [(each, each.encoding) for each in copies] == [(RUSSIAN, "cp1251"), (1, "cp1251")]


class TestSettings:
    @pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "utf-16", "utf-32", "utf-8-sig"])
    def test_they_are_read_as_they_were_typed(self, tmp_path, encoding):
        (tmp_path / "sandlot.toml").write_bytes(f'[env]\r\nA = "{RUSSIAN}"\r\n'.encode(encoding))
        (tmp_path / ".env").write_bytes(f"# {RUSSIAN}\r\nKEY=0123456789abcdef\r\n".encode(encoding))
        assert load(tmp_path / "sandlot.toml").box["env"] == {"A": RUSSIAN}
        assert Secret.from_env("KEY", ["a.test"], file=tmp_path / ".env")._value == b"0123456789abcdef"

    @pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
    def test_an_ignore_file_that_would_match_nothing_stops_the_push(self, box, tmp_path, encoding):
        (tmp_path / "privé").touch()
        (tmp_path / ".sandlotignore").write_bytes("privé\n".encode(encoding))
        with pytest.raises(InvalidArgument, match=r"\.sandlotignore' is not UTF-8"):
            box.push(tmp_path)
        assert box.files.list() == []
        (tmp_path / ".sandlotignore").write_bytes("# à garder\n".encode("cp1252") + "privé\n".encode())
        box.push(tmp_path)
        assert [entry.name for entry in box.files.list()] == [".sandlotignore"]

    def test_one_that_is_not_text_says_so(self, tmp_path):
        (tmp_path / ".env").write_bytes("KEY=0123456789abcdef".encode("utf-16-le"))
        with pytest.raises(InvalidArgument, match="UTF-16 without a BOM"):
            Secret.from_env("KEY", ["a.test"], file=tmp_path / ".env")


class TestNamedEncoding:
    @pytest.mark.parametrize("encoding", ["cp437", "utf-16-be", "cp500"])
    def test_every_call_takes_it(self, box, encoding):
        box.files.write("a", "£ 5\nb", encoding=encoding)
        assert box.files.read_text("a", encoding=encoding) == "£ 5\nb"
        assert box.files.read_lines("a", encoding=encoding.upper()).lines == ["£ 5", "b"]
        assert [(m.line, m.encoding) for m in box.files.grep("b", encoding=encoding)] == [(2, encoding)]
        box.files.edit("a", "£", "é", encoding=encoding)
        assert box.files.read("a") == "é 5\nb".encode(encoding)

    @pytest.mark.parametrize("encoding", ["utf-9", "hex", "idna", "", 8])
    def test_one_that_is_not_known(self, box, encoding):
        with pytest.raises(InvalidArgument, match=f"encoding={encoding!r}"):
            box.files.read_lines("a", encoding=encoding)

    def test_text_that_it_cannot_hold(self, box):
        box.files.write("a", RUSSIAN, encoding="cp1251")
        with pytest.raises(EditFailed, match=r"read as cp1251.*can't hold '世'"):
            box.files.edit("a", "мир", "世")
        with pytest.raises(InvalidArgument, match="cp1251 can't hold '世'"):
            box.files.write("a", "世", encoding="cp1251")
        assert box.files.read("a") == RUSSIAN.encode("cp1251")

    def test_the_tools_take_it_and_name_it(self, box):
        def call(name, **arguments):
            [tool] = (tool for tool in TOOLS if tool.name == name)
            return run_sync(tool.call(box, {"path": "a", "encoding": "cp866", **arguments}))

        note = "[The file's encoding is taken to be cp866.]"
        call("write_file", content="да")
        edited = call("edit_file", old="да", new="нет")
        read, found = call("read_file"), call("search", pattern="нет")
        assert box.files.read("a") == "нет".encode("cp866")
        assert (edited.text, read.text) == (f"Made 1 replacement in a.\n{note}", f"1\tнет\n{note}")
        assert found.text == "a [cp866]:1:нет"
        assert {each["encoding"] for each in (edited.data, read.data, *found.data["matches"])} == {"cp866"}


class TestEdit:
    @pytest.mark.parametrize(
        ("before", "old", "new", "after"),
        [
            (b"a\r\nb\nc\r\n", "b\nc", "x\ny", b"a\r\nx\ny\r\n"),
            (b"a\r\nb", "b", "x\ny", b"a\r\nx\r\ny"),
            (b"a\r\nb", "\nb", "", b"a"),
            (b"a\rb\rc", "a\nb", "x\ny", b"x\ry\rc"),
            (b"a\r\nb", "\r\n", "\n", b"a\nb"),
            (b"\xc3\xa9\xc3\xa9 \xff a", "a", "ü", b"\xc3\xa9\xc3\xa9 \xff \xc3\xbc"),
            (b"\xc3\xa9 \xff", "é", "世", b"\xe4\xb8\x96 \xff"),
        ],
    )
    def test_mixed_files(self, before, old, new, after):
        assert replaced(before, old, new) == after

    @pytest.mark.parametrize(
        ("encoding", "before", "after"),
        [
            ("cp932", b"\x87\x90\xfa\x5c", b"\xee\xf9"),  # Characters that have two spellings.
            ("cp932", b"\x81 \xff", b"\x81"),
            ("cp1252", b"\x81", b"\x8d"),
            ("utf-16", codecs.BOM_UTF16_BE + b"\xdc\x00", b"\xd8\x00"),
            ("iso2022_jp", b"\x1b$@F|\x1b(B", b"\x1b$@K\\\x1b(J~\x1b(B"),
        ],
    )
    def test_bytes_that_would_not_be_encoded_the_same_again(self, encoding, before, after):
        codec = encoding.replace("16", "16-be")
        data = before + "a".encode(codec) + after
        assert replaced(data, "a", "bc", encoding) == before + "bc".encode(codec) + after

    @pytest.mark.parametrize(
        ("encoding", "data", "new"), [("shift_jis", b"x ", "¥"), ("shift_jis", b"\x95 ", "a")]
    )
    def test_text_that_would_read_back_as_other_text(self, encoding, data, new):
        with pytest.raises(RequestRefused, match="encoding"):
            replaced(data, " ", new, encoding)

    @pytest.mark.parametrize(
        "encoding",
        ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp932", "euc_jis_2004", "gb18030", "iso2022_jp_2", "hz"],
    )
    @given(
        st.lists(st.text("a\\表示\n", max_size=14), min_size=4, max_size=4), st.sampled_from(["\n", "\r\n"])
    )
    def test_it_agrees_with_str_replace(self, encoding, parts, ending):
        def saved(content):
            return content.replace("\n", ending).encode(encoding)

        old, new = parts[1][:3] or "a", parts[2]
        content = f"{parts[0]}\n{parts[3]}{old}{parts[0]}"
        assert replaced(saved(content), old, new, encoding) == saved(content.replace(old, new))
