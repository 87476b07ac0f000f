"""Sets the owners and modes of an unpacked image's files: `ROOT LIST`.

It is also run as a script, in the user namespace where an ordinary user may do that.
"""

import json
import os
import sys


def main(root: str, list_file: str, *, first_id: int = 0) -> None:
    """`first_id` is what the image's id 0 is here. No path in the list has a symlink in it."""
    with open(list_file, "rb") as file:
        entries = json.load(file)
    for name, uid, gid, mode in entries:
        os.chown(f"{root}/{name}", first_id + uid, first_id + gid, follow_symlinks=False)
        os.chmod(f"{root}/{name}", mode)


if __name__ == "__main__":
    main(*sys.argv[1:])
