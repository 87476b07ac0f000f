"""Reading the box's sudoers, for the one rule that needs no password and no list of commands.

Whatever is not understood counts against the user, so this allows no more than the real `sudo` would.
"""

from __future__ import annotations

import os
import re
import stat

from . import accounts
from .accounts import Account

_MAIN, _FOLDER = "/etc/sudoers", "/etc/sudoers.d"
_MAX_DEPTH = 8
_INCLUDE = re.compile(r"[#@]include(dir)?\s+\"?([^\"]+)\"?")
_NOT_A_RULE = re.compile(r"Defaults\b|(User|Runas|Host|Cmnd|Cmd)_Alias\s")
_RULE = re.compile(r"(\S+)\s+([^\s=]+)\s*=\s*(?:\(([^)]*)\))?(.*)")
_ALIAS = re.compile(r"[A-Z][A-Z0-9_]*")


def allows(caller: Account, target: Account, *, group: bool) -> bool:
    """Whether `caller` may run anything as `target` without a password, and with `group`, in any group."""
    # A box has no /etc/sudoers until sudo is installed, and rules are often put in the folder all the same.
    lines = _lines(_MAIN, 0)
    if "include" not in accounts.read_text(_MAIN):
        lines = _folder_lines(_FOLDER, 0) + lines
    allowed = False
    # As in sudo, the last rule that applies is the one that counts.
    for line in lines:
        rule = _RULE.fullmatch(re.sub(r"\s*,\s*", ",", line))
        if rule is None:
            return False
        who, hosts, commands = rule[1], rule[2], "".join(rule[4].split())
        # An empty list means the caller alone.
        run_as = "root" if rule[3] is None else rule[3]
        is_named = _names(who, caller)
        if not is_named and not any(map(_is_unclear, who.split(","))):
            continue
        if not commands.startswith("NOPASSWD:") or re.search(r"!|\bPASSWD:|=", commands):
            allowed = False
        elif is_named and "ALL" in hosts.split(",") and "!" not in hosts:
            users, _, groups = "".join(run_as.split()).partition(":")
            is_everything = re.fullmatch(r"NOPASSWD:(SETENV:)?ALL", commands) is not None
            allowed |= is_everything and _names(users, target) and (not group or groups == "ALL")
    return allowed


def _names(listed: str, account: Account) -> bool:
    """Whether a list of users is sure to include the account."""

    def is_member(group: str) -> bool:
        try:
            return accounts.find_group(group.removeprefix("#")) in account.groups
        except accounts.UnknownAccount:
            return False

    return "!" not in listed and any(
        item in ("ALL", account.name, f"#{account.uid}") or (item[:1] == "%" and is_member(item[1:]))
        for item in listed.split(",")
    )


def _is_unclear(item: str) -> bool:
    return bool(_ALIAS.fullmatch(item)) or not re.fullmatch(r"%?#?[\w.$-]+", item)


def _lines(path: str, depth: int) -> list[str]:
    """The rules in a file and in those that it includes."""
    if depth > _MAX_DEPTH or not _is_roots(path):
        return []
    found = []
    for line in map(str.strip, accounts.read_text(path).replace("\\\n", " ").split("\n")):
        if include := _INCLUDE.fullmatch(line):
            read = _folder_lines if include[1] else _lines
            found += read(os.path.join(os.path.dirname(path), include[2]), depth + 1)
        elif (rule := re.sub(r"(^|\s)#(?!\d).*", "", line).strip()) and not _NOT_A_RULE.match(rule):
            found.append(rule)
    return found


def _folder_lines(folder: str, depth: int) -> list[str]:
    names = sorted(os.listdir(folder)) if _is_roots(folder) and os.path.isdir(folder) else []
    usable = [name for name in names if "." not in name and not name.endswith("~")]
    return [line for name in usable for line in _lines(os.path.join(folder, name), depth)]


def _is_roots(path: str) -> bool:
    """Whether only root can have written it."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    by_group = status.st_mode & stat.S_IWGRP and status.st_gid
    return not (status.st_uid or status.st_mode & stat.S_IWOTH or by_group)
