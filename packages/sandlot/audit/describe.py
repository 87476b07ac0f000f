"""Describes an event in a few words, for a terminal, a model or a page."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..base.printable import printable
from ..base.sizes import format_size

# A server that is left running until the box ends has not failed.
_UNFINISHED = ("running", "unfinished")
# What `sandlot.tools.shell` puts around each command, which would fill a line by itself.
_SHELL_WRAPPER = re.compile(
    r"""read -rN\d+ _sandlot; eval "\$_sandlot"; builtin eval -- ((?:'[^']*+'|"'"|[\w@%+=:,./-])++); """
    r"\{ _sandlot_save && :; \} 2>/dev/null"
)
MAIN_ARGUMENTS = ("command", "code", "pattern", "query", "url", "file_path", "notebook_path", "path")
"""The arguments that say what a tool call is about, in the order that they are shown."""
_HIDDEN_KEYS = ("level", "unobserved", "workdir")


class Description(NamedTuple):
    """An event's subject and outcome. Both may hold any text from the box."""

    subject: str
    outcome: str = ""
    is_problem: bool = False

    def line(self, max_length: int = 200) -> str:
        outcome = f" ({one_line(self.outcome, max_length * 3 // 5)})" if self.outcome else ""
        return one_line(self.subject, max_length) + outcome


def one_line(text: object, max_length: int) -> str:
    """`text` as one line of limited length, without terminal escapes."""
    safe = printable(str(text)[: max_length + 1]).replace("\n", "\\n").replace("\t", " ")
    return safe if len(safe) <= max_length else f"{safe[: max_length - 3]}..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    for unit, name in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.0f} {name}"
    return f"{seconds:.1f} s"


def number(detail: Mapping[str, Any], key: str) -> float:
    """A number from `detail`, or 0. A damaged log may still parse, with the wrong types."""
    value = detail.get(key)
    return value if isinstance(value, int | float) else 0


def strings(detail: Mapping[str, Any], key: str) -> list[str]:
    value = detail.get(key)
    return list(map(str, value)) if isinstance(value, list) else []


def format_host(detail: Mapping[str, Any]) -> str:
    host, port = str(detail.get("host") or "(no host)"), detail.get("port")
    return (f"[{host}]" if ":" in host else host) + ("" if port in (None, 80, 443) else f":{port}")


def format_traffic(sent: float, received: float) -> str:
    return f"{format_size(sent)} sent, {format_size(received)} received"


def describe(kind: str, detail: Mapping[str, Any]) -> Description:
    took = format_duration(number(detail, "duration")) if detail.get("duration") is not None else ""
    match kind:
        case "command":
            code, reason = detail.get("exit_code"), detail.get("reason")
            ending = [code is not None and f"exit {code}", reason != "exited" and reason, took]
            fine = reason in _UNFINISHED or (code == 0 and reason == "exited")
            script = shlex.join(strings(detail, "command")) or unwrapped(str(detail.get("command")))
            return Description(script, _join(ending), not fine)
        case "python":
            reason = detail.get("reason")
            crossed = [_variables("in", detail.get("inputs")), _variables("out", detail.get("outputs"))]
            ending = [_last_line(detail.get("error")), reason != "finished" and reason, *crossed, took]
            return Description(
                str(detail.get("code")), _join(ending), not detail.get("ok") and reason not in _UNFINISHED
            )
        case "tool":
            return _tool_call(detail, took)
        case "internal":
            code = detail.get("exit_code")
            what = " ".join(str(detail[key]) for key in ("op", "path") if detail.get(key))
            return Description(
                str(detail.get("purpose")), _join([what, code is not None and f"exit {code}", took])
            )
        case "process":
            argv = shlex.join(map(unwrapped, strings(detail, "argv")))
            started = argv or detail.get("program") or "(it could not be read)"
            return Description(str(started), f"pid {detail.get('pid')}")
        case "file":
            many = f" ({counted(int(number(detail, 'count')), 'file')})" if "count" in detail else ""
            slash = "/" * (detail.get("type") == "folder" and detail.get("path") != "/")
            size = format_size(number(detail, "size")) if detail.get("size") is not None else ""
            remark = "no later than this" if detail.get("op") == "deleted" else size
            return Description(f"{detail.get('op')} {detail.get('path')}{slash}{many}", remark)
        case "transfer":
            done = [f"{detail[key]} {key}" for key in ("copied", "deleted") if detail.get(key)]
            if detail.get("commits"):
                branch = f" to {detail['branch']}" if detail.get("branch") else ""
                done.append(counted(int(number(detail, "commits")), "commit") + branch)
            size = format_size(number(detail, "size")) if detail.get("size") else ""
            ending = [detail.get("error"), detail.get("dry_run") and "dry run", *done, size, took]
            return Description(
                f"{detail.get('op')} {detail.get('path')}", _join(ending), bool(detail.get("error"))
            )
        case "snapshot" | "rollback":
            return Description(_join([detail.get("name"), detail.get("id")]))
        case "setup":
            return Description(str(detail.get("id")), "from the cache" if detail.get("cached") else "built")
        case "network":
            return _request(detail)
        case "gap":
            return Description(str(detail.get("why")), is_problem=True)
        case "destroy" | "stop":
            return Description(str(detail.get("why")))
    shown = {key: value for key, value in detail.items() if value and key not in _HIDDEN_KEYS}
    return Description(_join([f"{key} {_plain(value)}" for key, value in shown.items()]))


def _tool_call(detail: Mapping[str, Any], took: str) -> Description:
    arguments = detail.get("arguments")
    arguments = arguments if isinstance(arguments, dict) else {}
    main = [arguments[key] for key in MAIN_ARGUMENTS if key in arguments]
    about = _plain(main) if main else arguments.get("description") or _plain(arguments)
    reason, failed = detail.get("reason"), detail.get("ok") is False
    if reason in _UNFINISHED and "model_host" in detail:
        # The box may never have run it.
        reason = "no result"
    ending = [str(detail.get("error") or "").removesuffix("."), reason != "finished" and reason, took]
    return Description(f"{detail.get('name')} {about}".strip(), _join(ending), failed)


def _request(detail: Mapping[str, Any]) -> Description:
    subject = f"{detail.get('method') or ''} {format_host(detail)}{detail.get('path') or ''}".strip()
    if not detail.get("allowed"):
        return Description(subject, "refused", True)
    sent, received = number(detail, "sent"), number(detail, "received")
    outcome = [
        detail.get("error") and "failed",
        detail.get("status"),
        *(f"secret {name}" for name in strings(detail, "secrets")),
        (sent or received) and format_traffic(sent, received),
    ]
    return Description(subject, _join(outcome), bool(detail.get("error")))


def unwrapped(script: str) -> str:
    """The command that a persistent shell was given, if `script` is its wrapper."""
    match = _SHELL_WRAPPER.fullmatch(script)
    return shlex.split(match[1])[0] if match else script


def _variables(direction: str, sizes: object) -> str:
    items = sizes.items() if isinstance(sizes, dict) else ()
    return _join([f"{name} {direction} ({format_size(size)})" for name, size in items if type(size) is int])


def _last_line(text: object) -> str:
    return str(text or "").strip().rpartition("\n")[2]


def _join(parts: list[Any]) -> str:
    return ", ".join(str(part) for part in parts if part)


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={item}" for key, item in value.items())
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
