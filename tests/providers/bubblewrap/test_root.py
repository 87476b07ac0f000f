"""What only matters when sandlot is run by root."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="these need root")


def python(prefix, script):
    return subprocess.run(
        [*prefix, sys.executable, "-c", script], capture_output=True, text=True, check=False
    )


def test_roots_private_files_under_usr_stay_private():
    # On a tmpfs in a mount namespace of the test's own, so the host's /usr is not written to.
    script = """
import os, subprocess
from sandlot import Sandbox
subprocess.run("mount -t tmpfs -o mode=755 none /usr/src && cd /usr/src && echo a > public"
               " && echo b > private && chmod 600 private", shell=True, check=True)
print(Sandbox.create().run("cat /usr/src/public /usr/src/private").output)
"""
    assert python(["unshare", "--mount"], script).stdout == "a\ncat: /usr/src/private: Permission denied\n\n"


def test_the_overlay_gives_a_box_no_say_over_the_hosts_files(box):
    assert box.run("stat -c %U /usr/bin/ls /dev/null").stdout == "nobody\nnobody\n"
    assert "not permitted" in box.run("chmod 0 /usr/bin/ls").stderr


def test_a_box_is_refused_where_it_could_only_be_the_hosts_root():
    done = python(["unshare", "--user", "--map-root-user"], "import sandlot; sandlot.Sandbox.create()")
    assert "Unavailable: This user namespace has no user but the host's root" in done.stderr
