"""One-line answers to Docker's commands and flags that sandlot does not have. Each names the equivalent."""

from collections.abc import Mapping

from .console import UsageError

_IMAGE = "An image is fetched on first use: sandlot run --image IMAGE -- CMD."
_PORTS = "To reach a server in a box, start it with `sandlot run -d`, and run `sandlot expose BOX PORT`."
_RESTART = "Run `sandlot stop BOX`. It keeps its files, and starts again when you use it."
_ALLOW = "A box joins no network. Name what it may reach with --allow HOST"
_ROOT = (
    "A box gets no more privileges, though you are root in it. For a kernel of its own, use --provider qemu."
)


def _table(answers: Mapping[str, str]) -> dict[str, str]:
    return {word: answer for words, answer in answers.items() for word in words.split()}


_COMMANDS = _table(
    {
        "build buildx builder": "A Dockerfile is built on first use: sandlot run --image . -- CMD.",
        "images image": f"{_IMAGE} `sandlot snapshots` lists saved boxes, and `gc` frees unused images.",
        "rmi": "`sandlot gc` deletes unused images, and `sandlot snapshots rm` deletes snapshots.",
        "commit tag": "Run `sandlot snapshot BOX --name NAME`, and start from it with --snapshot NAME.",
        "load import": "Use the file as it is: sandlot run --image ./FILE.tar -- CMD.",
        "save export": "To copy a box's files out, run `sandlot cp BOX:PATH DIR`.",
        "login logout": "sandlot uses the logins of `docker login` and `skopeo login`.",
        "inspect": "`sandlot ls --json` describes each box, and `sandlot audit BOX` shows what it did.",
        "restart pause unpause": _RESTART,
        "top stats": "`sandlot ps BOX` lists a box's processes.",
        "wait": "`sandlot logs -f BOX` follows a process until it ends.",
        "events history": "`sandlot audit BOX` shows what a box did.",
        "port": "`sandlot expose BOX PORT` prints the URL of a server in a box.",
        "rename update": "Run `sandlot snapshot BOX`, and then `create --snapshot` with the new flags.",
        "info": "`sandlot doctor` describes this machine.",
        "system prune": "`sandlot gc` frees space, and `sandlot rm $(sandlot ls -q)` removes every box.",
        "network": f"{_ALLOW}, or later with `sandlot allow BOX HOST`.",
        "volume": "A box from `sandlot create` keeps its files, and `sandlot cp` copies them in and out.",
        "compose": "A box is one computer. Start each service in it with `sandlot exec -d BOX -- CMD`.",
    }
)
_BOX_OPTIONS = _table(
    {
        "-p -P --publish --publish-all --expose": _PORTS,
        "--entrypoint": "An image's ENTRYPOINT never runs. Name the program: --image IMAGE -- PROGRAM ARGS.",
        "--gpus --device": "A box can't use this machine's GPUs or other devices.",
        "--privileged --cap-add --security-opt --sysctl --userns --pid --ipc --uts --cgroupns": _ROOT,
        "--cap-drop --read-only": "A box's writes and privileges stay in it. To drop root there, use --user.",
        "--add-host --dns --link --ip --network-alias --network --net": f"{_ALLOW}.",
        "-v --volume": "Use --mount HOST:BOX to read your files, or --push to copy them in.",
        "--volumes-from": "To start with another box's files, use `sandlot fork BOX`.",
        "--tmpfs --shm-size": "Leave it out: /tmp and /dev/shm are the box's own. See --memory and --disk.",
        "--pids-limit": "Use --pids.",
        "-c --cpu-shares --cpu-quota --cpu-period --cpuset-cpus": "Use --cpus. A command goes after --.",
        "--memory-swap --memory-reservation --ulimit": "The limits are --cpus, --memory, --disk and --pids.",
        "--storage-opt": "Use --disk.",
        "--runtime --isolation": "Use --provider, such as gvisor or kata, or --min-isolation.",
        "--platform": "A box has the architecture of the machine that runs it.",
        "--restart": "A stopped box starts again when you use it, but its commands do not.",
        "--init": "Leave it out: a box always has an init process.",
        "--hostname": "Use --name, which a shell's prompt shows.",
        "--group-add": "Use --user USER:GROUP.",
        "--cidfile": "`sandlot create` and `sandlot run -d` print the id.",
        "--rm": "`sandlot run` and `sandlot shell` remove their box. For `create`, use --ttl TIME.",
        "-i -t --interactive --tty": "Leave it out. `sandlot shell [BOX]` always has a terminal.",
        "-d --detach": "Use `sandlot run -d`, or `sandlot exec -d BOX`.",
    }
)
_OPTIONS = {
    **dict.fromkeys(("run", "create", "shell"), _BOX_OPTIONS),
    "exec": _table({"--privileged": "Use --user root.", "--env-file": "Pass each variable with -e NAME."}),
    "ls": _table(
        {
            "-f --filter": "Use --label KEY=VALUE or --provider NAME.",
            "--format": "Use --json, or -q for the ids.",
            "-l -n --last --latest": "The list is complete, and ends with the latest box.",
        }
    ),
    "claude": _table(
        {
            "--rm": "The box keeps Claude's work until `sandlot rm BOX`, or for as long as --ttl says.",
            "-i -t --interactive --tty": "Leave it out: Claude gets your terminal.",
            "--volume": _BOX_OPTIONS["--volume"],
        }
    ),
    "start": _table({"-a -i --attach --interactive": "`sandlot shell BOX` starts a box, and enters it."}),
    "cp": _table({"-a --archive": "Leave it out. Files keep their times, but never their owners."}),
}
_OPTIONS["ps"] = _OPTIONS["ls"]


def translate(arguments: list[str]) -> list[str]:
    """Return sandlot's spelling of a command line. For one that has none, raise with the equivalent."""
    first, *rest = arguments
    if first in ("pull", "push") and len(rest) == 1 and not rest[0].startswith("-"):
        if first == "pull":
            raise UsageError(
                f"REMOTE is missing: `sandlot pull BOX REMOTE` copies files out of a box. {_IMAGE}"
            )
        raise UsageError("LOCAL is missing: `sandlot push BOX LOCAL` copies files in. It uploads no images.")
    if first not in {*_COMMANDS, "container", "list", "version", "help"} or _is_plugin(first):
        return arguments
    if first in _COMMANDS:
        raise UsageError(f"There is no `sandlot {first}`. {_COMMANDS[first]}")
    if first == "container":
        return translate(rest or ["--help"])
    return {"list": ["ls", *rest], "version": ["--version"], "help": [*rest[:1], "--help"]}[first]


def answer_for_option(command: str, option: str | None) -> str | None:
    """Say what to use in place of one of Docker's options, which `command` does not have."""
    answer = _OPTIONS.get(command, {}).get(option or "")
    return answer and f"`sandlot {command}` has no {option}. {answer}"


def _is_plugin(name: str) -> bool:
    from importlib.metadata import entry_points

    return bool(entry_points(group="sandlot.commands", name=name))
