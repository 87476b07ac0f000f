"""Measures a folder that a box writes to. It is also run as a script, which prints the size."""

import os
import sys

# What an empty file counts for, so that a flood of them is stopped too.
MIN_FILE_SIZE = 4096


def measure(top: str) -> tuple[int, bool]:
    """Return the bytes in use, and whether this process was denied a look at something."""
    total, denied, folders = 0, False, [top]
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    try:
                        status = entry.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                        total += MIN_FILE_SIZE
                    else:
                        total += max(MIN_FILE_SIZE, status.st_blocks * 512 // max(1, status.st_nlink))
        except OSError as error:
            denied = denied or isinstance(error, PermissionError)
    return total, denied


if __name__ == "__main__":
    print(measure(sys.argv[1])[0])
