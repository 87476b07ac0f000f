"""Making an event fit to be stored: bounded in size, and without the value of any secret."""

import math
from collections.abc import Iterable, Mapping

from ..network.proxy.masking import spellings
from ..network.secret import Secret

LONGEST_TEXT = 4000
LONGEST_OUTPUT = 1000
_MOST_ITEMS = 100
_DEEPEST = 3
_SHORTEST_STUMP = 4
_QUOTES = ("'\\''", "'\"'\"'")
# These hold words of sandlot's own, which a secret as short as "e" must not spoil.
_OWN_WORDS = frozenset({"op", "type", "reason", "level", "secrets", "ref", "of"})


def shorten(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}[... {len(text) - 2 * half:,} characters left out ...]{text[-half:]}"


class Cleaner:
    def __init__(self) -> None:
        self._marks: dict[str, str] = {}
        self._known: set[tuple[str, bytes]] = set()

    def learn(self, secrets: Iterable[Secret]) -> None:
        """They are never forgotten: a key is no less secret once its grant has ended."""
        for secret in secrets:
            if (secret.name, secret._value) in self._known:
                continue
            self._known.add((secret.name, secret._value))
            value = secret._value.decode(errors="surrogateescape")
            forms = {form.decode(errors="surrogateescape") for form in spellings(secret._value)}
            # As a host's name, in a repr, and as a shell must be given it.
            forms |= {value.lower(), repr(value)[1:-1], *(value.replace("'", quote) for quote in _QUOTES)}
            self._marks |= dict.fromkeys(forms, f"[secret {secret.name}]")
            self._marks = dict(sorted(self._marks.items(), key=lambda item: -len(item[0])))

    def clean(self, detail: Mapping[str, object]) -> dict[str, object]:
        cleaned: dict[str, object] = {}
        for key, value in detail.items():
            if value is None or type(value) is int or key in _OWN_WORDS:
                cleaned[key] = value
            else:
                cleaned[key] = self._value(value, LONGEST_OUTPUT if key == "output" else LONGEST_TEXT, 0)
        return cleaned

    def stump(self, text: str) -> str:
        """For text that someone else has cut short, perhaps in the middle of a secret."""
        text = self._hide(text)
        for form, mark in self._marks.items():
            for length in range(min(len(form), len(text)), _SHORTEST_STUMP - 1, -1):
                if text.endswith(form[:length]):
                    return text[:-length] + mark
        return text

    def _hide(self, text: str) -> str:
        for form, mark in self._marks.items():
            text = text.replace(form, mark)
        return text

    def _value(self, value: object, room: int, depth: int) -> object:
        if isinstance(value, str):
            # In this order, or the cut could leave half of a secret.
            return shorten(self._hide(value), room)
        if isinstance(value, float):
            return round(value, 6) if math.isfinite(value) else None
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, Mapping) and depth < _DEEPEST:
            keys = list(value)[:_MOST_ITEMS]
            values = self._items([value[key] for key in keys], room, depth)
            return dict(zip((str(self._value(key, room, _DEEPEST)) for key in keys), values, strict=False))
        if isinstance(value, list | tuple | set | frozenset) and depth < _DEEPEST:
            return self._items(list(value), room, depth)
        return self._value(str(value), room, depth)

    def _items(self, items: list[object], room: int, depth: int) -> list[object]:
        kept: list[object] = []
        for item in items[:_MOST_ITEMS]:
            kept.append(self._value(item, max(room, 100), depth + 1))
            room -= len(str(kept[-1]))
            if room < -LONGEST_TEXT:
                break
        if len(kept) < len(items):
            kept.append(f"[... {len(items) - len(kept):,} more left out ...]")
        return kept
