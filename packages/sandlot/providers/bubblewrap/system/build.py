"""Fills the default box's /etc and /var."""

import glob
from pathlib import Path

from ....model import apt_sources
from . import accounts, dpkg, package_files, packages, public, stock_files

# Made on the host from its packages, or needed for a tool to start at all. These are copied on every family
# of system, even if they were changed. None of it describes users, the network or credentials.
_FROM_ETC = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "ld-musl-*.path", "os-release"),
    *("debian_version", "protocols", "services", "mime.types", "magic", "inputrc", "terminfo", "fonts"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates/extracted", "crypto-policies"),
    *("pki/tls/certs/ca-bundle*", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "pki/ca-trust/extracted"),
    *("java*/*.properties", "java*/*.cfg", "java*/security", "maven/m2.conf", "maven/logging"),
    *("perl/Net", "groff", "texmf", "ImageMagick-*", "R/Renviron", "R/Makeconf", "R/ldpaths"),
    *("ca-certificates.conf", "dpkg/origins/default", "python3/debian_config", "papersize"),
    *("manpath.config", "man_db.conf", "xml/catalog", "xml/*.xml", "sgml/catalog", "sgml/*.cat"),
)


def build(base: Path, *, home: str, venv: str, dpkg_info: str, generated: dict[str, str]) -> None:
    """`generated` has the files of /etc that are the box's own, whatever the host's packages have there."""
    root = base / "root"
    for pattern in _FROM_ETC:
        for source in glob.glob(f"/etc/{pattern}"):
            public.copy(root, source)
    users, groups = accounts.write(root, home)
    if on_host := packages.installed():
        in_box = packages.without_servers(on_host)
        package_files.copy(root, on_host, in_box)
        for path, content in apt_sources.official_files().items():
            public.write(root, path, content)
        dpkg.write(base, in_box, users, groups, dpkg_info)
    stock_files.write(root, venv)
    for name, content in generated.items():
        public.write(root, f"/etc/{name}", content)
