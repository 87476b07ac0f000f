"""The prompt of a shell in a box names the box."""

import pytest

from sandlot import Sandbox
from support import images
from support.command_line import SANDLOT, Terminal, output
from support.programs import require


@pytest.fixture
def dev():
    with Sandbox.create(name="dev") as box:
        yield box


def converse(*arguments, prompt, typed="echo $((6 * 7))", answer="42"):
    """Check the first prompt, and that a later one is the same."""
    with Terminal(SANDLOT, *arguments) as terminal:
        terminal.expect(prompt)
        terminal.type(f"{typed}\n")
        terminal.expect(f"{answer}\r\n")
        terminal.expect(prompt)
        terminal.type("exit 5\n")
        assert terminal.wait() == 5
    assert b") (sandlot:" not in terminal.screen
    return terminal.screen


@pytest.mark.parametrize(
    "command",
    [
        ["/bin/bash"],
        ["bash", "-l"],
        ["sh"],
        ["cd /tmp && bash"],
        ["-u", "nobody", "bash"],
        ["-u", "1234", "sh"],
    ],
)
def test_every_way_to_a_shell(dev, command):
    converse("exec", "-it", "dev", *command, prompt="(sandlot:dev) ")


@pytest.mark.parametrize(
    "bashrc",
    [
        "PS1='mine> '",
        "PROMPT_COMMAND='PS1=\"mine> \"'",
        "set -u; PS1='mine> '; PROMPT_COMMAND='history -a;'",
        "PROMPT_COMMAND=(true 'PS1=\"mine> \"')",
    ],
)
def test_it_goes_before_the_prompt_that_bashrc_sets(dev, bashrc):
    dev.run("cat >~/.bashrc", stdin=f"{bashrc}; alias greet='echo hel\"\"lo'").check()
    converse("shell", "dev", prompt="(sandlot:dev) mine> ", typed="greet", answer="hello")


def test_sh_still_reads_its_own_startup_file(dev):
    dev.run("cat >~/.shrc", stdin="PS1='mine> '").check()
    arguments = "exec", "-it", "-e", "ENV=$HOME/.shrc", "dev", "sh"
    converse(*arguments, prompt="(sandlot:dev) mine> ", typed='echo "[$ENV]"', answer="[$HOME/.shrc]")


def test_an_image_without_bash(tmp_path):
    require("umoci")
    image = images.layout(tmp_path / "image", images.busybox())
    converse("run", "-it", "--rm", "--name", "tiny", "--image", image, prompt="(sandlot:tiny) ")


def test_a_hostile_name_gives_way_to_the_id():
    with Sandbox.create(name="$(touch /tmp/a)`touch /tmp/a`'\"\\e") as box:
        converse("shell", box.id, prompt=f"(sandlot:{box.id[-12:-6]}) ")
        assert not box.files.exists("/tmp/a")


@pytest.mark.parametrize("command", [["-t", "env"], ["-t", "bash", "-c", "env"], ["sh"]])
def test_other_commands_see_no_change(dev, command):
    printed = output("exec", "dev", *command, stdin=b"env\n" * (command == ["sh"]))
    assert "PATH=" in printed
    assert not any(word in printed for word in ("PS1", "PROMPT_COMMAND", "SANDLOT_RC"))
