"""Starting the guest in any image. Its code is sent on stdin, and is never written to a file.

Where there is no Python, the same process says so, and waits for the scripts of `boxes/shell`.
"""

import base64
import functools
import zlib
from pathlib import Path

from ... import guest

NO_PYTHON = "sandlot: no usable python"
TO_SHELL = b"\n#sh\n"
"""Marks the end of what was meant for the guest. The shell answers it, and then runs one line."""

# On stdout, since some providers hold stderr back until the process has ended.
_SHELL = f"""
echo "{NO_PYTHON}"
grep -q '^#sh$' && echo "0 done" && IFS= read -r _s_request || exit 127
_s_newline='
'
eval "$_s_request"
"""
_LOADER = """
import os, sys
try:
    assert sys.version_info >= (3, 9)
    import _ctypes, binascii, zlib
except Exception:
    os.execvp("sh", ["sh", "-c", sys.argv[1]])
text = b""
while b"]\\n" not in text:
    text += os.read(0, 65536) or sys.exit()
code, _, early = text.partition(b"]\\n")
parts = zlib.decompress(binascii.a2b_base64(code.rpartition(b"[")[2])).split(b"\\0")
sources = dict(zip(map(bytes.decode, parts[::2]), parts[1::2]))
class Finder:
    def find_spec(name, *_):
        if name in sources:
            return type(sys.__spec__)(name, Finder, is_package=name == "guest")
    def create_module(spec):
        pass
    def exec_module(module):
        exec(compile(sources[module.__name__], module.__name__, "exec", optimize=2), vars(module))
sys.meta_path.insert(0, Finder)
from guest.remote import main
main(early)
"""
_FIND_PYTHON = """
for python in python3 python /usr/local/bin/python3 /usr/bin/python3; do
  [ "$python" != python ] || python -I -S -c '' 2>/dev/null || continue
  command -v "$python" >/dev/null && exec "$python" -I -S -X utf8 -c "$1" "$2"
done
eval "$2"
"""

GUEST_ARGV = ("sh", "-c", _FIND_PYTHON, "sandlot", _LOADER, _SHELL)
"""The command that `StreamBox.execute` is given, for a backend that must know it beforehand."""


@functools.cache
def payload() -> bytes:
    """The guest's source, compressed, which the process must be sent first."""
    parts = []
    for source in sorted(Path(guest.__file__).parent.glob("*.py")):
        parts += [f"guest.{source.stem}".removesuffix(".__init__").encode(), source.read_bytes()]
    return b"\n[" + base64.b64encode(zlib.compress(b"\0".join(parts))) + b"]\n"
