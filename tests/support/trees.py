"""Making and reading trees of files, for the tests of transfers."""

import os
import stat
import subprocess
from pathlib import Path


def write(root, files):
    """A name that ends in "/" is a folder, and content that starts with "-> " is a link."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = root / name
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if isinstance(content, str) and content.startswith("-> "):
            path.symlink_to(content[3:])
        elif not name.endswith("/"):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def read(root, *, times=False, modes=0o7777):
    """Every path, with its kind and permissions, its content or target, and perhaps its time."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            status = path.lstat()
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            mode = stat.S_IFMT(status.st_mode) | status.st_mode & modes
            found[str(path.relative_to(root))] = mode, content, times and status.st_mtime_ns
    return found


def contents(root):
    return {
        name: f"-> {content}" if isinstance(content, str) else content.decode()
        for name, (_, content, _) in read(root).items()
        if content is not False
    }


def git(folder, *arguments, stdin=None):
    env = {
        "PATH": os.environ["PATH"],
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_CEILING_DIRECTORIES": str(folder.parent),
    }
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, input=stdin, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
