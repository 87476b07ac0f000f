"""An event in a few words, for a terminal, a model or a page."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...base.printable import printable
from ...base.sizes import format_size
from ..event import Event

# A server that is left running until the box ends has not failed.
_NOT_OVER = ("running", "unfinished")
# What `sandlot.tools.shell` puts around each command, which would fill a line by itself.
_LASTING_SHELL = re.compile(
    r"""read -rN\d+ _sandlot; eval "\$_sandlot"; builtin eval -- ((?:'[^']*+'|"'"|[\w@%+=:,./-])++); """
    r"\{ _sandlot_save && :; \} 2>/dev/null"
)
_LEFT_UNSAID = ("level", "unobserved", "workdir")


class Words(NamedTuple):
    """`subject` and `outcome` may hold anything that the box likes."""

    subject: str
    outcome: str = ""
    trouble: bool = False


def one_line(text: object, most: int) -> str:
    """Text that can neither steer a terminal nor pass for a line of its own."""
    safe = printable(str(text)[: most + 1]).replace("\n", "\\n").replace("\t", " ")
    return safe if len(safe) <= most else f"{safe[: most - 3]}..."


def line(event: Event, most: int = 200) -> str:
    said = words(event)
    return one_line(said.subject, most) + (
        f" ({one_line(said.outcome, most * 3 // 5)})" if said.outcome else ""
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def lasting(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    for unit, name in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.0f} {name}"
    return f"{seconds:.1f} s"


def number(detail: Mapping[str, Any], key: str) -> float:
    """Logs are files, which can be damaged in ways that still parse."""
    value = detail.get(key)
    return value if isinstance(value, int | float) else 0


def strings(detail: Mapping[str, Any], key: str) -> list[str]:
    value = detail.get(key)
    return list(map(str, value)) if isinstance(value, list) else []


def place(detail: Mapping[str, Any]) -> str:
    host, port = str(detail.get("host") or "(no host)"), detail.get("port")
    return (f"[{host}]" if ":" in host else host) + ("" if port in (None, 80, 443) else f":{port}")


def traffic(sent: float, received: float) -> str:
    return f"{format_size(sent)} sent, {format_size(received)} received"


def words(event: Event) -> Words:
    detail = event.detail
    took = lasting(number(detail, "duration")) if detail.get("duration") is not None else ""
    match event.kind:
        case "command":
            code, reason = detail.get("exit_code"), detail.get("reason")
            ending = [code is not None and f"exit {code}", reason != "exited" and reason, took]
            fine = reason in _NOT_OVER or (code == 0 and reason == "exited")
            script = shlex.join(strings(detail, "command")) or _unwrapped(str(detail.get("command")))
            return Words(script, _listed(ending), not fine)
        case "python":
            reason = detail.get("reason")
            ending = [_last_line(detail.get("error")), reason != "finished" and reason, took]
            return Words(
                str(detail.get("code")), _listed(ending), not detail.get("ok") and reason not in _NOT_OVER
            )
        case "process":
            started = shlex.join(strings(detail, "argv")) or detail.get("program") or "(it could not be read)"
            return Words(str(started), f"pid {detail.get('pid')}")
        case "file":
            many = f" ({counted(int(number(detail, 'count')), 'file')})" if "count" in detail else ""
            slash = "/" * (detail.get("type") == "folder" and detail.get("path") != "/")
            size = format_size(number(detail, "size")) if detail.get("size") is not None else ""
            remark = "no later than this" if detail.get("op") == "deleted" else size
            return Words(f"{detail.get('op')} {detail.get('path')}{slash}{many}", remark)
        case "transfer":
            done = [f"{detail[key]} {key}" for key in ("copied", "deleted") if detail.get(key)]
            size = format_size(number(detail, "size")) if detail.get("size") else ""
            ending = [detail.get("error"), detail.get("dry_run") and "dry run", *done, size, took]
            return Words(
                f"{detail.get('op')} {detail.get('path')}", _listed(ending), bool(detail.get("error"))
            )
        case "snapshot" | "rollback":
            return Words(_listed([detail.get("name"), detail.get("id")]))
        case "network":
            return _request(detail)
        case "gap":
            return Words(str(detail.get("why")), trouble=True)
        case "destroy" | "stop":
            return Words(str(detail.get("why")))
    told = {key: value for key, value in detail.items() if value and key not in _LEFT_UNSAID}
    return Words(_listed([f"{key} {_plain(value)}" for key, value in told.items()]))


def _request(detail: Mapping[str, Any]) -> Words:
    subject = f"{detail.get('method') or ''} {place(detail)}{detail.get('path') or ''}".strip()
    if not detail.get("allowed"):
        return Words(subject, "refused", True)
    sent, received = number(detail, "sent"), number(detail, "received")
    outcome = [
        detail.get("error") and "failed",
        detail.get("status"),
        *(f"secret {name}" for name in strings(detail, "secrets")),
        (sent or received) and traffic(sent, received),
    ]
    return Words(subject, _listed(outcome), bool(detail.get("error")))


def _unwrapped(script: str) -> str:
    match = _LASTING_SHELL.fullmatch(script)
    return shlex.split(match[1])[0] if match else script


def _last_line(text: object) -> str:
    return str(text or "").strip().rpartition("\n")[2]


def _listed(parts: list[Any]) -> str:
    return ", ".join(str(part) for part in parts if part)


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={item}" for key, item in value.items())
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
