"""A tool call's arguments as the audit stores them: without file content or prompts."""

from collections.abc import Mapping

from .describe import MAIN_ARGUMENTS, counted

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
    if not isinstance(cleaned, dict):
        return {"content": _length(arguments)}
    # The log cuts the last ones shortest, and a long description must not push out the command.
    return {key: cleaned[key] for key in MAIN_ARGUMENTS if key in cleaned} | cleaned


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
