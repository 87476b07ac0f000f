"""Patches of binary files, which are made in pieces."""

import io
import random
import tracemalloc

from support import trees


def test_binary_files_of_any_length_apply_with_git(box, tmp_path):
    home = trees.write(tmp_path / "home", {"gone": b"\0", "was-text": "text\n"})
    box.push(home)
    chance = random.Random(0)
    files = {f"f{size}": b"\0" + chance.randbytes(size) for size in (*range(60), 53_240, (1 << 20) + 1)}
    files["was-text"] = bytes(3 << 20)
    for name, content in files.items():
        box.files.write(name, content)
    box.files.remove("gone")
    changes = box.diff()
    changes.write_patch(tmp_path / "patch")
    trees.git(home, "apply", tmp_path / "patch")
    assert {path.name: path.read_bytes() for path in home.iterdir()} == files
    pieces = list(changes.iter_patch())
    assert all(piece.endswith(b"\n") for piece in pieces)
    assert b"".join(pieces) == changes.patch == (tmp_path / "patch").read_bytes()


def test_a_large_file_is_not_held_in_memory(box, tmp_path):
    box.push(trees.write(tmp_path / "home", {}))
    box.run("head -c 64M /dev/zero > large").check()
    box.run("head -c 12M /dev/urandom > noise").check()
    pieces = box.diff().iter_patch()
    tracemalloc.start()
    try:
        while b"noise" not in next(pieces):
            pass
        longest = max(len(next(pieces)) for _ in range(4))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert longest < 100_000
    assert peak < 8 << 20


def test_binary_files_can_be_only_named(box, tmp_path):
    box.push(trees.write(tmp_path / "home", {"changed": b"\0", "text": "1\n"}))
    box.run(r"printf '\0\1' | tee changed new; echo 2 > text").check()
    out = io.BytesIO()
    box.diff().write_patch(out, binary=False)
    assert [
        line for line in out.getvalue().decode().splitlines() if not line.startswith(("diff", "index"))
    ] == [
        "Binary files a/changed and b/changed differ",
        "new file mode 100644",
        "Binary files /dev/null and b/new differ",
        *("--- a/text", "+++ b/text", "@@ -1 +1 @@", "-1", "+2"),
    ]
