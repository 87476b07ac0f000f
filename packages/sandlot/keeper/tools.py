"""Starting a box that has `tools`."""

from collections.abc import Sequence

from ..audit.activity import internal
from ..base.errors import Unsupported
from ..base.loop import in_thread
from ..base.printable import printable
from ..boxes.interface import Command
from ..model.spec import Spec
from ..providers.base import Provider
from ..toolchains.settings import HAND_OVER, first_commands, with_tool_mounts
from .interface import Keeper

_TIMEOUT = 120
_MAX_OUTPUT = 1 << 16


async def add_mounts(providers: Sequence[Provider], spec: Spec, *, restarting: bool = False) -> Spec:
    """Return the spec for the provider, with mounts that show the tools."""
    if len(providers) == 1 and "mounts" not in providers[0].capabilities:
        raise Unsupported(
            f"The {providers[0].name} provider can't show this machine's files, as tools needs. "
            "Leave out tools, and use an image that has them, or install them with setup."
        )
    return await in_thread(lambda: with_tool_mounts(spec, restarting=restarting))


async def make_ready(keeper: Keeper, spec: Spec) -> None:
    """Run what a new box needs for its tools. On a system that is not the host's, check that each starts."""
    on_image = keeper.info.provider != "bubblewrap" or bool(spec.image or "image" in (spec.snapshot or {}))
    for tool, command in first_commands(spec.tools, check=on_image):
        with internal(f"prepare {tool}"):
            result = await keeper.job(Command(command=command, cwd="/"), _MAX_OUTPUT).run(_TIMEOUT, None)
        if not result.ok:
            raise Unsupported(
                f"tools: this machine's {tool} does not start in the box. It needs Linux libraries like this "
                f"machine's, so try an image of the same distribution, or one that has {tool} itself. "
                f"It said: {printable(result.output.strip()[-500:])}"
            )


async def hand_over(keeper: Keeper, spec: Spec) -> None:
    """Give the box's user what the tools downloaded and installed during the setup, which ran as root."""
    env = {name: value for name, value in spec.env.items() if name == "HOME"}
    question = Command(command='printf "%s:%s %s" "$(id -u)" "$(id -g)" "$HOME"', env=env, user=spec.user)
    with internal("find the box's user"):
        answer = (await keeper.job(question, _MAX_OUTPUT).run(_TIMEOUT, None)).check().stdout
    owner, _, home = answer.partition(" ")
    if not owner.startswith("0:"):
        command = Command(command=["sh", "-c", HAND_OVER, "sh", home, owner])
        with internal("give the tools' files to the box's user"):
            (await keeper.job(command, _MAX_OUTPUT).run(None, None)).check()
