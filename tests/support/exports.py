"""A box's work that is hard to carry, a way to compare it, and archives that no export wrote."""

import gzip
import json

from support import images

# For busybox's sh. `/base` is in the image, or in an earlier snapshot.
BASE = """
set -e
mkdir -p /base/gone/deep /base/old/sub /base/emptied /base/was-folder
for name in gone/deep/a old/sub/b emptied/c was-folder/d was-file kept deleted; do
  echo $name > /base/$name
done
"""
WORK = """
set -e
cd /base
rm -r gone deleted was-folder was-file emptied
mv old renamed
mkdir emptied was-file
echo new | tee emptied/new was-folder > was-file/new
mkdir -p /work/private /work/shared /work/empty && cd /work
echo one > first && ln first second && ln first private/third
ln -s first relative && ln -s /etc/passwd absolute && ln -s nowhere broken
echo '#!/bin/sh' > script && chmod 751 script
echo secret > private/closed && chmod 0 private/closed && chmod 500 private && chmod 3777 shared
: > nothing && mkfifo pipe
echo odd > "$(printf 'caf\\303\\251 \\377\\n')" && echo long > "$(printf '%0200d' 7)"
dd if=/dev/null of=hole bs=1 seek=3000000 2>/dev/null
echo middle | dd of=holes bs=1 seek=5000000 2>/dev/null
dd if=/dev/null of=holes bs=1 seek=9000001 2>/dev/null
echo theirs > owned && mkdir owned-folder && { chown 1234:42 owned owned-folder 2>/dev/null || true; }
touch -d '2001-02-03 04:05:06' first empty
"""
_LIST = """
cd / && find base work | sort | while read -r path; do
  if [ -d "$path" ]; then stat -c '%n %F %a %u:%g %Y' "$path"
  elif [ -e "$path" ] || [ -L "$path" ]; then stat -c '%N %F %a %u:%g %Y %s %h' "$path"
  else echo "listed: $path"; fi
done
find base work -type f -exec md5sum {} + | sort
"""


def listing(box):
    """Everything about /base and /work that must travel."""
    return box.run(_LIST).check().stdout.splitlines()


def with_tools():
    """Busybox, with the programs that the scripts above need."""
    names = ("tee", "chmod", "chown", "mkfifo", "dd", "sort", "md5sum", "du", "pwd")
    return [*images.busybox(), *(images.link(f"bin/{name}", "busybox") for name in names)]


def forged(path, *layers, baselines=None, config=None, architecture=images.ARCHITECTURE, **own):
    """Write an archive with right digests. Each layer is a list of entries, or bytes."""
    members = []

    def blob(content):
        members.append(images.entry(f"blobs/{images.digest(content).replace(':', '/')}", content))
        return {"digest": images.digest(content), "size": len(content)}

    tars = [layer if isinstance(layer, bytes) else images.tar(layer) for layer in layers]
    own = {"format": 1, "sizes": list(map(len, tars)), "built": False, "host": None, "image": None} | own
    if baselines is not None:
        own |= {"baselines": blob(gzip.compress(baselines)), "baselines_size": len(baselines)}
    described = json.loads(images.configuration(tars, architecture=architecture))
    described["config"] = {**(config or {}), "Labels": {"sandlot-snapshot": json.dumps(own)}}
    manifest = {"config": blob(json.dumps(described).encode())}
    manifest["layers"] = [blob(gzip.compress(each, 1)) for each in tars]
    index = json.dumps({"manifests": [blob(json.dumps(manifest).encode())]}).encode()
    path.write_bytes(images.tar([*members, images.entry("index.json", index)]))
    return path
