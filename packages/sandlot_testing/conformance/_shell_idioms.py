"""Conformance tests of everyday shell scripts."""

import pytest

from sandlot import Sandbox

from ._base import Base, skip_if_waived

# What each prints in a stock Debian container. They need only a POSIX shell and its usual tools.
_IDIOMS = {
    "a_script": ("printf '#!/bin/sh\\necho $1\\n' > s; chmod +x s; ./s ran", "ran"),
    "a_here_document": ("cat > f <<'END'\n$HOME `x`\nEND\ncat f", "$HOME `x`"),
    "an_edit_in_place": ("echo old > f; sed -i s/old/new/ f; cat f", "new"),
    "links": ("echo x > f; ln f hard; ln -s hard soft; rm f; cat soft", "x"),
    "a_renamed_folder": ("mkdir -p a/b; echo x > a/b/f; mv a c; find c -type f", "c/b/f"),
    "an_archive": ("mkdir a b; echo x > a/f; tar cf t a; tar xf t -C b; cat b/a/f", "x"),
    "a_temporary_file": ('t=$(mktemp); echo x > "$t"; cat "$t"; rm "$t"', "x"),
    "a_home": ('echo x > "$HOME/.habit"; cat ~/.habit; rm ~/.habit', "x"),
    "devices": ("head -c 4 /dev/urandom | wc -c; head -c 4 /dev/zero > /dev/null", "4"),
    "a_pipe_that_closes_early": ("yes | head -n 1", "y"),
    "a_fifo": ("mkfifo p; echo x > p & cat p; rm p", "x"),
    "a_job_that_is_killed": ("sleep 30 & kill -9 $!; wait $! 2>/dev/null || echo $?", "137"),
}


class ShellIdiomTests(Base):
    """Rule 13: a box is an ordinary computer."""

    @pytest.mark.parametrize("idiom", _IDIOMS)
    def test_rule_13_what_people_type_works(self, box: Sandbox, idiom: str) -> None:
        skip_if_waived(box, 13)
        script, printed = _IDIOMS[idiom]
        result = box.run(f"set -e; {script}", timeout=60)
        assert (result.stdout.strip(), result.exit_code) == (printed, 0), result.stderr

    def test_rule_13_a_script_is_not_in_the_process_list(self, box: Sandbox) -> None:
        skip_if_waived(box, 13)
        # Or `pkill -f server.py; echo done` would kill its own shell.
        listed = box.run("cat /proc/$$/cmdline; : a-word-of-the-script").check().stdout
        assert "sh" in listed and "a-word" not in listed

    @pytest.mark.parametrize("script", ["no-such-thing", "cd no-such-thing", "cat no-such-thing"])
    def test_rule_13_what_cannot_work_says_why(self, box: Sandbox, script: str) -> None:
        result = box.run(script)
        assert not result.ok and "no-such-thing" in result.stderr
