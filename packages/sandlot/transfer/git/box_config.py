"""The config of the box's repository: only those of the host's settings that `git status` depends on."""

import re
from collections.abc import Iterable, Iterator

from .repository import GitConfig

# Where in `.git` sandlot's files are. The settings are apart from `config`, which is the box's to edit.
SETTINGS, ATTRIBUTES = b"sandlot/config", b"sandlot/attributes"
FILTER, FILTERED = b"sandlot/filter", b"sandlot/filtered"

_COPIED = re.compile(
    rb"""(?x)
    core\.(?:filemode|symlinks|ignorecase|autocrlf|eol|quotepath|abbrev|sparsecheckout|sparsecheckoutcone)
    | status\.\w+ | diff\.(?:renames|renamelimit|ignoresubmodules)
    | submodule\.[^:@\n]+\.ignore | branch\.[^:\n]+\.(?:remote|merge) | remote\.[^:@\n]+\.fetch
    """
)
# A word or a refspec. A branch's `remote` may be a URL with a password in it.
_PLAIN = re.compile(rb"[^:\n]*|[+^]?refs/[^:\n]*:refs/[^:\n]*")
_SUBMODULE_URL = re.compile(rb"submodule\.([^:@\n]+)\.url")

FILTER_SCRIPT = b"""# Stands in for one of the host's filters: sh filter clean|smudge DRIVER PATH
# filtered/BLOB/PATH is what the host had at PATH for that blob. All other content passes unchanged.
input=$(mktemp) || exit
trap 'rm -f "$input"' EXIT
cat >"$input" || exit
if [ "$1" = clean ]; then
    blob=$(git rev-parse -q --verify ":0:$3")
else
    blob=$(git -c "filter.$2.clean=" hash-object --stdin --path="$3" <"$input" 2>/dev/null)
fi
folder=${0%/*}/filtered/${blob:-none}
copy=$folder/$3
[ -f "$copy" ] || copy=$(find "$folder" -type f 2>/dev/null | head -n 1)
if [ -z "$copy" ]; then
    cat "$input"
elif [ "$1" = smudge ]; then
    cat "$copy"
elif [ "$(git hash-object --stdin <"$copy")" = "$(git hash-object --stdin <"$input")" ]; then
    git cat-file blob "$blob"
else
    cat "$input"
fi
"""


def algorithm(config: GitConfig) -> bytes:
    """The hash that names the repository's objects."""
    return b"sha256" if config.get(b"extensions.objectformat").lower() == b"sha256" else b"sha1"


def is_partial(config: GitConfig) -> bool:
    """Whether it is a partial clone."""
    keys = (key for key, _, _ in config.settings if key.startswith(b"remote.") and key.endswith(b".promisor"))
    return bool(config.get(b"extensions.partialclone")) or any(map(config.is_true, keys))


def main_file(config: GitConfig) -> bytes:
    """The content of `.git/config`."""
    version = [(b"core.repositoryformatversion", b"0")]
    if algorithm(config) != b"sha1":
        version = [(b"core.repositoryformatversion", b"1"), (b"extensions.objectformat", algorithm(config))]
    return _format([*version, (b"core.bare", b"false"), (b"include.path", SETTINGS)])


def settings_file(config: GitConfig, attributes: bytes, filters: Iterable[bytes] = ()) -> bytes:
    """The settings, with the path of the user's global attributes, and stand-ins for these filters."""
    # A later push compares refs file by file.
    settings = [(b"gc.packrefs", b"false"), (b"core.attributesfile", attributes), *_copied(config)]
    # The names go into a shell command.
    for name in sorted(name for name in filters if re.fullmatch(rb"[\w.-]+", name)):
        for way in (b"clean", b"smudge"):
            command = b'sh "$(git rev-parse --git-common-dir)/%s" %s %s %%f' % (FILTER, way, name)
            settings.append((b"filter.%s.%s" % (name, way), command))
    return _format(settings)


def promisor_setting() -> bytes:
    """Makes git accept that a partial clone lacks objects. The remote has no URL."""
    return _format([(b"remote.host.promisor", b"true"), (b"remote.host.skipfetchall", b"true")])


def _copied(config: GitConfig) -> Iterator[tuple[bytes, bytes]]:
    for key, value, _ in config.settings:
        if _COPIED.fullmatch(key) and _PLAIN.fullmatch(value):
            yield key, value
        elif match := _SUBMODULE_URL.fullmatch(key):
            yield b"submodule.%s.active" % match[1], b"true"


def _format(settings: Iterable[tuple[bytes, bytes]]) -> bytes:
    text = b""
    for key, value in settings:
        section, _, rest = key.partition(b".")
        subsection, _, name = rest.rpartition(b".")
        header = section + b" " + _quote(subsection) if subsection else section
        text += b"[%s]\n\t%s = %s\n" % (header, name, _quote(value))
    return text


def _quote(text: bytes) -> bytes:
    return b'"%s"' % text.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
