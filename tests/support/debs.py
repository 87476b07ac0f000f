"""Small Debian packages, built by the tests."""

import hashlib
import subprocess
import tempfile
from pathlib import Path

from support.programs import require


def make_deb(folder, name, version="1", files=None, *, fields="", sums=True, **control_files):
    """Build a package and return its path. Files in /etc are conffiles, and those with `#!` are programs."""
    files = files or {}
    control = (
        f"Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: t <t@a.test>\nDescription: t\n"
    )
    control_files |= {"control": control + fields}
    control_files["conffiles"] = "".join(f"{path}\n" for path in files if path.startswith("/etc/"))
    if sums:
        control_files["md5sums"] = "".join(
            f"{hashlib.md5(text.encode()).hexdigest()}  {path[1:]}\n" for path, text in files.items()
        )
    deb = Path(folder, f"{name}_{version}.deb")
    with tempfile.TemporaryDirectory() as tree:
        for path, text in (files | {f"/DEBIAN/{kind}": text for kind, text in control_files.items()}).items():
            target = Path(tree + path)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text)
            target.chmod(0o755 if text.startswith("#!") else 0o644)
        for path in (Path(tree), *filter(Path.is_dir, Path(tree).rglob("*"))):
            path.chmod(0o755)
        command = [require("dpkg-deb"), "--root-owner-group", "-Zgzip", "--build", tree, deb]
        subprocess.run(command, check=True, capture_output=True)
    return deb
