"""A tool call's arguments as the audit stores them: without file content or prompts."""

from collections.abc import Mapping

from .describe import counted

# The names that sandlot's tools, deepagents, Claude and the usual MCP servers give such text.
_CONTENT = frozenset(
    """content contents filetext inserttext newsource patch plan prompt
    old new oldstr newstr oldstring newstring oldtext newtext""".split()  # noqa: SIM905
)
_MAX_DEPTH = 6
_MAX_ITEMS = 1000


def without_content(arguments: object) -> dict[str, object]:
    """`arguments` as JSON values, with only the length of any content. A model may have sent anything."""
    cleaned = _clean(arguments, 0)
    return cleaned if isinstance(cleaned, dict) else {"content": _length(arguments)}


def _clean(value: object, depth: int) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if depth > _MAX_DEPTH:
        return "[...]"
    if isinstance(value, Mapping):
        return {
            str(key): _length(item) if _is_content(key) and item is not None else _clean(item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_clean(item, depth + 1) for item in value[:_MAX_ITEMS]]
    return str(value)


def _is_content(key: object) -> bool:
    return str(key).lower().replace("_", "") in _CONTENT


def _length(value: object) -> str:
    return f"[{counted(len(value), 'character')}]" if isinstance(value, str) else "[left out]"
