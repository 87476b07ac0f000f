"""Hints: one sentence for a command that failed because it ran in a box, on why and what to do instead.

A model that sees only "Operation not permitted" concludes that the project is broken. A hint is chosen by
what the command printed, and holds none of that text, so a box can't put words into one.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ..base.sizes import format_size
from ..model.info import Info
from ..toolchains.names import PROGRAMS

MAX_READ = 4096
"""How much of the end of the output is read."""
# `make 2>&1 | tail` exits with 0 whatever happens, so the last lines of a success are read too.
_LINES_AFTER_SUCCESS = 5
_DENIED = r"(?:[Oo]peration not permitted|[Pp]ermission denied)"
_NOT_FOUND = r": (?:command )?not found"
_LOOPBACK = r"(?:localhost|127\.0\.0\.1|::1)"


@dataclass(frozen=True)
class _Rule:
    """A kind of error message, and the hint for it."""

    words: tuple[str, ...]
    """The message has one of these. Looking for them costs far less than compiling `pattern`."""
    pattern: str
    hint: str | Callable[[Info], str]
    applies: Callable[[Info], bool] = lambda _: True
    after_success: bool = True
    """False for a message that also comes before a retry that works."""
    beside_refusal: bool = True
    """False for a message that a refusal by the network policy explains better."""


def _shares_kernel(info: Info) -> bool:
    return info.isolation != "vm"


def _uses_hosts_files(info: Info) -> bool:
    return info.isolation == "namespace"


def _has_one_id(info: Info) -> bool:
    return info.users == "approximate"


def _missing_tool(tool: str) -> _Rule:
    return _Rule(
        ("not found",),
        rf"(?:^|: )(?:{'|'.join(PROGRAMS[tool])}){_NOT_FOUND}",
        f"This box has no {tool}, so install it, or ask the user to share their own with the flag "
        f"--tool {tool}, or in Python with tools=['{tool}'].",
        lambda info: "mounts" in info.capabilities,
    )


def _process_limit(info: Info) -> str:
    return (
        f"The box has reached its limit of {info.limits['pids'].value:.0f} processes and threads, so end "
        "some or run fewer at once."
    )


def _disk_limit(info: Info) -> str:
    return (
        f"The box has {format_size(info.limits['disk'].value or 0)} of disk, and less in /dev/shm, so "
        "delete files, or ask the user for a box with more."
    )


# The first that matches is used.
_RULES = (
    _Rule(
        ("ead-only file system", "ermission denied", "are you root", "superuser", "sudo: "),
        r"[Rr]ead-only file system|are you root\?|superuser privilege|lock (?:file /var/|database).*denied"
        r"|(?:EACCES|\[Errno 13\]).*'/(?:usr|opt|var)/"
        rf"|\bsudo{_NOT_FOUND}|^sudo: .*(?:no new privileges|must be setuid|effective uid)",
        "A pod has no root and can write only in /workspace, /tmp and its home folder, so install there, "
        "as pip does, or ask the user for an image that already has this.",
        lambda info: info.provider == "kubernetes" and info.users != "enforced",
    ),
    _Rule(
        ("systemd", "systemctl", "journalctl", "connect to bus"),
        rf"not been booted with systemd|(?:systemctl|journalctl){_NOT_FOUND}|^Failed to connect to bus",
        "A box has no systemd, so start a service with `service NAME start`, or run its program in the "
        "background.",
    ),
    _Rule(
        ("ocker", "podman"),
        rf"onnect to the [Dd]ocker (?:daemon|API)|\b(?:docker|docker-compose|podman){_NOT_FOUND}"
        r"|valid Docker environment|^docker\.errors\.DockerException",
        "A box has no container engine, so install the service that you need and run it directly.",
    ),
    _Rule(
        ("--no-sandbox", "usable sandbox", "to new namespace"),
        r"without --no-sandbox is not supported|No usable sandbox|Failed to move to new namespace",
        "Chromium can't make its own sandbox inside a box, so start it with --no-sandbox.",
    ),
    _Rule(
        ("unshare", "bwrap", "cannot clone", "nsenter"),
        rf"^(?:unshare|nsenter): .*{_DENIED}|^bwrap: .*namespace|^cannot clone: ",
        "A box can't make namespaces or containers, so run the program directly, since it is isolated "
        "already.",
        _shares_kernel,
    ),
    _Rule(
        ("mount", "fuse", "FUSE", "losetup"),
        rf"^u?mount: .*(?:{_DENIED}|superuser|mount failed|loop device)|^losetup: "
        r"|^(?:fuse|fusermount3?): .*(?:device not found|/dev/fuse)|AppImages require FUSE",
        "A box can't mount file systems or use FUSE, so unpack the archive or image, or use a symlink.",
        _shares_kernel,
    ),
    _Rule(
        ("ping", "traceroute"),
        rf"^(?:ping6?|traceroute): .*(?:{_DENIED}|unreachable|not supported)|\bping{_NOT_FOUND}"
        r"|^--- .* ping statistics ---\n.*100% packet loss",
        "Only TCP leaves a box, so test a host with `curl` or `nc -z HOST PORT` instead of ping.",
    ),
    _Rule(
        ("RTNETLINK", "iptables", "SIOC", "tcpdump", "/dev/net/tun"),
        rf"^(?:RTNETLINK answers|SIOC\w+): {_DENIED}|^iptables.*(?:{_DENIED}|Failed to initialize nft)"
        rf"|^tcpdump: .*(?:permission|{_DENIED}|not supported)|open.*/dev/net/tun",
        "A box can't change or capture its network, so use ports on 127.0.0.1, and ask the user to allow any "
        "other host.",
        _shares_kernel,
    ),
    _Rule(
        ("/proc/sys", "sysctl:", "cannot set date", "hostname:", "dmesg:", "modprobe:", "swapon:"),
        rf"/proc/sys/\S+: (?:Read-only|{_DENIED})|^sysctl: .*(?:Read-only|{_DENIED})|^date: cannot set date"
        rf"|^hostname: you must be root|^(?:dmesg|swapon): .*(?:{_DENIED}|failed)|^modprobe: (?:FATAL|ERROR)",
        "A box shares the host's kernel and can't change its settings, clock, modules or swap, so configure "
        "the program to do without.",
        _shares_kernel,
    ),
    _Rule(
        ("perf_event", "io_uring"),
        rf"perf_event_(?:open|paranoid)|io_uring.*(?:{_DENIED}|not implemented)",
        "A box blocks perf, BPF and io_uring, so use a profiler such as valgrind or cProfile, and the "
        "program's other I/O backend.",
        _shares_kernel,
        after_success=False,
    ),
    _Rule(
        ("display", "DISPLAY"),
        r"(?:cannot|[Cc]an't|nable to|ould not|ouldn't) (?:open|connect to) (?:X )?display"
        r"|Missing X server or \$DISPLAY|no \$DISPLAY environment variable|No X11 DISPLAY variable",
        "A box has no screen, so run the program headless or under `xvfb-run`, and save pictures to files.",
    ),
    _Rule(
        ("NVIDIA", "nvidia-smi", "CUDA"),
        rf"Found no NVIDIA driver|nvidia-smi{_NOT_FOUND}|NVIDIA-SMI has failed|No CUDA GPUs are available",
        "This box has no GPU, so run on the CPU.",
    ),
    _Rule(
        ("publickey", "could not read Username"),
        r"Permission denied \(publickey|^fatal: could not read Username for",
        "A box has none of the user's keys or logins, so ask the user to give it a token as a secret, or to "
        "do this step outside it.",
    ),
    _Rule(
        ("/dev/tty", "not a terminal", "not a TTY"),
        r"/dev/tty'?: No such device or address|open terminal failed: not a terminal|device is not a TTY",
        "This command has no terminal, so use the program's non-interactive flags, or run it in a detached "
        "tmux session.",
    ),
    _Rule(
        ("as root", '"root" execution'),
        r"(?:cannot|[Cc]an't|must not|should not|[Dd]on't|[Dd]o not) (?:be )?run (?:\w+ )?as root"
        r'|"root" execution of',
        "Commands in this box run as root, so run this one as another user: "
        "`useradd -m app; sudo -u app COMMAND`.",
        lambda info: info.users != "none",
    ),
    _Rule(
        ("su: Authentication", "must be setuid", "no new privileges", "effective uid is not 0"),
        r'su: Authentication (?:failure|token)|must be setuid|no new privileges" flag|effective uid is not 0',
        "Set-uid programs gain nothing in a box, so run this command as root, or give the user a "
        "`NOPASSWD: ALL` rule in /etc/sudoers.d and use sudo.",
    ),
    _Rule(
        ("owne", "ser id", "privileges", "uid"),
        r"wrong ownership|must (?:not )?be owned by|not owned by|[Cc]ould not change (?:user|group) id"
        r"|(?:[Ff]ailed|[Uu]nable) to (?:drop|set) (?:root )?(?:privileges|uid)|able to restore old \[e\]",
        "This box has one user id, so chown and setuid change nothing: start the program with "
        "`sudo -u USER`, or ask the user to install uidmap on their machine.",
        _has_one_id,
    ),
    _Rule(
        ("/usr/",),
        r"^(?:\S*sh: (?:line )?\d+|tee): (?:cannot create )?/usr/\S+: Permission denied"
        r"|^(?:chmod|chown|ln|touch|cp): .*'/usr/[^']+': (?:Operation not permitted|Permission denied)"
        r"|(?:PermissionError|EACCES|EPERM).*'/usr/",
        "Files that the host has in /usr can be replaced or deleted but not changed in place, so as root "
        "run `sed -i '' FILE` first, which makes a copy that is the box's own.",
        _uses_hosts_files,
    ),
    _Rule(
        ("unrecognized service",),
        r": unrecognized service$",
        "The host's servers are not set up in a box, so install this one with "
        "`apt-get update && apt-get install -y PACKAGE`.",
        _uses_hosts_files,
    ),
    _Rule(
        ("not found", ".dpkg-new"),
        rf"\b(?:apt|apt-get|dpkg){_NOT_FOUND}|\.dpkg-new.*Read-only file system",
        "apt does not work on this box's system, so install with pip, npm or conda, or ask the user for a "
        "box on a Debian image.",
    ),
    _Rule(
        ("mknod", "SOCK_RAW", "raw socket"),
        rf"^mknod: .*{_DENIED}|(?:SOCK_RAW|raw socket).*{_DENIED}",
        "A box can't make devices or raw sockets, so use those in /dev, a FIFO, or a TCP socket.",
        _shares_kernel,
    ),
    _Rule(
        ("Errno 18", "EXDEV", "cross-device"),
        r"Invalid cross-device link|EXDEV: ",
        "In a box, /usr and each shared folder are separate mounts, so move or copy the files with `mv`, "
        "`cp` or `shutil.move` instead.",
    ),
    _Rule(
        ("Interrupted system call",),
        r"Interrupted system call: .* -> ",
        "In a box, a signal can interrupt a rename before it has begun, so try it again, or call "
        "`signal.siginterrupt(NUMBER, False)` after setting the handler.",
    ),
    _Rule(
        ("sparse-checkout definition",),
        r"^outside of your sparse-checkout definition",
        "Git treats a tracked file that was left out of the box, such as a likely secret, as outside a "
        "sparse checkout, so add --sparse, and tell the user that their copy of that file is not changed.",
    ),
    _Rule(
        ("querySrv", "queryTxt", "IN SRV"),
        r"query(?:Srv|Txt) E[A-Z]+|DNS response does not contain an answer.* IN SRV",
        "A box looks up only addresses, not SRV or TXT records, so name the hosts themselves, as with "
        "mongodb:// in place of mongodb+srv://.",
    ),
    _Rule(
        ("not found", "no such command: `+"),
        rf"(?:^|: )(?:rustup|nvm|pyenv|sdk){_NOT_FOUND}|no such command: `\+",
        "A box has no version manager, so use the version that it has, or ask the user for another, as "
        "with the flag --tool NAME@VERSION.",
        lambda info: "mounts" in info.capabilities,
    ),
    *(_missing_tool(tool) for tool in PROGRAMS if tool != "python"),
    _Rule(
        ("Read-only file system", "read-only file system"),
        r": Read-only file system$|\[Errno 30\] Read-only|EROFS: read-only|\(os error 30\)",
        "What the host shares with a box is read-only, so copy it to the working folder and change the copy.",
    ),
    _Rule(
        ("fork", "new thread", "native thread", "pthread_create"),
        r"fork: (?:retry: )?Resource temporarily|[Cc]annot fork|can't start new thread"
        r"|unable to create (?:new )?native thread|pthread_create.*Resource temporarily",
        _process_limit,
        lambda info: info.limits["pids"].value is not None,
    ),
    _Rule(
        ("o space left on device",),
        r"^(?!.*(?:inotify|watch)).*[Nn]o space left on device",
        _disk_limit,
        lambda info: info.limits["disk"].value is not None,
        after_success=False,
    ),
    _Rule(
        ("onnection refused", "ECONNREFUSED", "Failed to connect to", "Connect call failed"),
        rf"{_LOOPBACK}.*(?:[Cc]onnection refused|ECONNREFUSED)"
        rf"|(?:ECONNREFUSED|Failed to connect to|Connect call failed \(') ?{_LOOPBACK}"
        # Python's sockets don't say which address it was.
        r"|^(?:ConnectionRefusedError: |\S+URLError: <urlopen error )\[Errno 111\] Connection refused",
        "In a box, localhost is the box itself, so start that server here, or ask the user to allow "
        "localhost:PORT if it runs on their machine.",
        lambda info: info.network != "host",
        after_success=False,
        beside_refusal=False,
    ),
)


def hint_for(output: str, info: Info, *, failed: bool = True, refused: bool = False) -> str:
    """Say why a command can't work in a box, and what to do instead.

    `Result.hint` and `Cell.hint` have this already. Call it for a command that something else ran in the
    box, such as an agent's own shell tool.

    Args:
        output: What the command printed.
        info: The box's `info`.
        failed: Whether the command failed. If it did not, only its last lines are read.
        refused: Whether the command has `refusals`, which then explain a failed connection.

    Returns:
        One sentence, or `""` if the output shows nothing that is due to the box.
    """
    if not output or info.isolation in ("simulated", "process"):
        return ""
    text = output[-MAX_READ:].replace("\r\n", "\n")
    if not failed:
        text = "\n".join(text.rstrip().rsplit("\n", _LINES_AFTER_SUCCESS)[-_LINES_AFTER_SUCCESS:])
    for rule in _RULES:
        if refused and not rule.beside_refusal:
            continue
        mentioned = (failed or rule.after_success) and any(word in text for word in rule.words)
        if mentioned and rule.applies(info) and re.search(rule.pattern, text, re.MULTILINE):
            return rule.hint if isinstance(rule.hint, str) else rule.hint(info)
    return ""
