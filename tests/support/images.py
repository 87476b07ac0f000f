"""Small images, built by hand in each form that `image=` takes."""

import gzip
import hashlib
import io
import json
import platform
import tarfile
from pathlib import Path

from support.programs import require, unavailable

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
_APPLETS = "sh cat echo env find head id kill ln ls mkdir mv printf rm sleep stat test touch true wget which"


def entry(name, content=b"", *, kind=tarfile.REGTYPE, mode=0o644, **fields):
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.size = kind, mode, len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    return member, content


def folder(name, mode=0o755, **fields):
    return entry(name, kind=tarfile.DIRTYPE, mode=mode, **fields)


def link(name, target):
    return entry(name, kind=tarfile.SYMTYPE, linkname=str(target))


def busybox():
    """A system with no Python, bash or C library."""
    program = Path(require("busybox")).read_bytes()
    if b"/ld-linux" in program[:4096]:
        unavailable("needs a busybox that is statically linked")
    applets = [link(f"bin/{name}", "busybox") for name in _APPLETS.split()]
    return [folder("bin"), entry("bin/busybox", program, mode=0o755), *applets]


def tar(entries):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for member, content in entries:
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def configuration(layers, env=(), architecture=ARCHITECTURE):
    rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
    described = {"architecture": architecture, "os": "linux", "config": {"Env": list(env)}, "rootfs": rootfs}
    return json.dumps(described).encode()


def layout(path, *layers, tag="latest", **settings):
    """An OCI layout, or one more image in it. Each layer is a list of entries."""
    (path / "blobs/sha256").mkdir(parents=True, exist_ok=True)

    def blob(kind, content):
        (path / "blobs" / digest(content).replace(":", "/")).write_bytes(content)
        media = f"application/vnd.oci.image.{kind}"
        return {"mediaType": media, "digest": digest(content), "size": len(content)}

    tars = [tar(layer) for layer in layers]
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", configuration(tars, **settings)),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0)) for each in tars],
    }
    named = blob("manifest.v1+json", json.dumps(manifest).encode())
    named["annotations"] = {"org.opencontainers.image.ref.name": tag}
    index = path / "index.json"
    others = json.loads(index.read_bytes())["manifests"] if index.exists() else []
    others = [other for other in others if other["annotations"] != named["annotations"]]
    index.write_text(json.dumps({"schemaVersion": 2, "manifests": [*others, named]}))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return str(path)


def saved(path, *layers, **settings):
    """What `docker save` writes."""
    tars = {f"{index}/layer.tar": tar(layer) for index, layer in enumerate(layers)}
    config = configuration(tars.values(), **settings)
    manifest = [{"Config": f"{digest(config)[7:]}.json", "RepoTags": ["tiny:1"], "Layers": list(tars)}]
    files = {**tars, manifest[0]["Config"]: config, "manifest.json": json.dumps(manifest).encode()}
    path.write_bytes(tar(entry(name, content) for name, content in files.items()))
    return str(path)
