"""Translates IPython's `%magic` and `!command` lines into Python, line for line."""

from __future__ import annotations

import ast
import re
import tokenize

CALL = "__sandlot_magic__"
"""The builtin that translated code calls, with the magic's name and the rest of its line."""

_ESCAPE = re.compile(r"[ \t]*(!!?|%{1,2}[A-Za-z_]\w*)")
# IPython runs any magic without its `%`. This is the one that people type that way.
_BARE_PIP = re.compile(r"[ \t]*(pip)(?= +(?:install|uninstall|list|show|freeze)\b)")

_HELP = re.compile(r"([ \t]*)(?=\?|[\w.]+\?)\?{0,2}([^\W\d][\w.]*)\?{0,2}\s*$")


def translate(lines: list[str]) -> list[str]:
    """Return as many lines as were given, with a call in place of each magic."""
    result = list(lines)
    at = 0
    while at < len(lines):
        found = _ESCAPE.match(lines[at]) or _BARE_PIP.match(lines[at])
        if asked := _HELP.match(lines[at]):
            result[at] = f"{asked[1]}help({asked[2]})\n"
        elif not found:
            at, found = _read_statement(lines, at)
        if found:
            first, parts = at, [lines[at][found.end() :].rstrip("\n")]
            while parts[-1].endswith("\\") and at + 1 < len(lines):
                at += 1
                parts[-1:] = parts[-1][:-1], lines[at].rstrip("\n")
                result[at] = "\n"
            before, name, rest = lines[first][: found.start(1)], found[1], " ".join(parts).strip()
            if name == "!" and before.strip():
                name = "!!"
            result[first] = f"{before}{CALL}({name.replace('%', '', 1)!r}, {rest!r})\n"
        at += 1
    return result


def point_at_lines(tree: ast.AST, lines: list[str]) -> None:
    """Make each magic's call end where its line does, since a traceback underlines the user's own text."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == CALL:
            node.end_col_offset = max(node.col_offset, len(lines[node.lineno - 1].rstrip().encode()))


def _read_statement(lines: list[str], start: int) -> tuple[int, re.Match[str] | None]:
    """Find the statement's last line. If it assigns a magic's result, find that magic and its line."""
    depth = 0
    rest = (lines[at] for at in range(start, len(lines)))
    try:
        for token in tokenize.generate_tokens(lambda: next(rest, "")):
            at = start + token.end[0] - 1
            if token.type == tokenize.NEWLINE or (token.type == tokenize.NL and depth <= 0):
                return at, None
            if token.type == tokenize.OP:
                depth += (token.string in "([{") - (token.string in ")]}")
                found = token.string == "=" and depth == 0 and _ESCAPE.match(lines[at], token.end[1])
                if found:
                    return at, found
    except (tokenize.TokenError, SyntaxError):
        # The compiler will report it.
        pass
    return len(lines), None
