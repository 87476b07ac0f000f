"""Has a released sandlot store one of everything, and archives that for `test_released_state.py`.

Run it as an ordinary user, with the release's `packages` folder on PYTHONPATH:

    python tests/contracts/record_release.py tests/contracts/stored/VERSION.tar.gz
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anthropic

from sandlot import Sandbox, Secret
from sandlot_testing import RecordedModel, ScriptedModel


def make_project(project):
    (project / "old").mkdir(parents=True)
    for name in ("edited.txt", "deleted.txt", "same.txt", "old/a.txt"):
        (project / name).write_text("one\n")
    (project / "data.bin").write_bytes(bytes(range(256)))
    (project / ".gitignore").write_text("*.log\n")
    (project / "link").symlink_to("same.txt")


def stop(box, state):
    """As a shutdown does."""
    os.kill(json.loads((state / "records" / f"{box.id}.json").read_text())["pid"], signal.SIGTERM)
    while any(each.id == box.id and each.state == "running" for each in Sandbox.list()):
        time.sleep(0.05)


def record_boxes(root):
    box = Sandbox.create(
        "bubblewrap",
        keep=True,
        name="kept",
        labels={"team": "a"},
        env={"GREETING": "hello"},
        network=["*.a.test:8000"],
        secrets=[Secret("KEY", "a-value-that-is-never-stored", ["api.test"], methods=["GET"])],
    )
    box.push(root / "project")
    box.run("echo two > edited.txt; echo outside > /opt/note; echo log > run.log").check()
    box.snapshot(name="first")
    # Each of these leaves a mark in the overlay, over the first snapshot's layer.
    box.run("rm -r deleted.txt old; mkdir old; echo new > old/b.txt; chmod +x old/b.txt").check()
    box.snapshot(name="second")
    box.run("echo three >> edited.txt; rm data.bin").check()
    placeholder = box.run("printf %s $KEY").stdout
    box.run("curl -s http://refused.test/")
    stop(box, root / "state")

    with Sandbox.create("simulated") as ended:
        ended.files.write("a.txt", "simulated\n")
        ended.run("exit 3")
        ended.snapshot(name="simulated")
    audits = {each.id: json.loads(each.audit().to_json()) for each in (box, ended)}
    return {"root": str(root), "placeholder": placeholder, "audits": audits}


def record_cassette(path):
    with (
        ScriptedModel(["Voilà: 1, 2, 3."], api_key="upstream-dummy") as api,
        RecordedModel(path, mode="record", api_key="upstream-dummy", base_url=api.url) as model,
        anthropic.Anthropic(api_key=model.api_key, base_url=model.url) as client,
    ):
        messages = [{"role": "user", "content": "Count to 3."}]
        with client.messages.stream(model="any", max_tokens=100, messages=messages) as stream:
            stream.until_done()


def main(archive):
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="release-") as scratch:
        root = Path(scratch)
        os.environ["SANDLOT_HOME"] = str(root / "state")
        make_project(root / "project")
        (root / "facts.json").write_text(json.dumps(record_boxes(root), indent=1))
        record_cassette(root / "cassette.yaml")
        # The cache and the trusted certificates are copies from this machine, and are made again on use.
        shutil.rmtree(root / "state" / "cache")
        for certificates in root.glob("state/boxes/*/shared/*.pem"):
            certificates.unlink()
        flags = ["--xattrs", "--numeric-owner", "--owner=0", "--group=0", "--sort=name"]
        subprocess.run(["tar", *flags, "-czf", archive, "-C", root, "."], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
