"""Makes an event fit to store: limited in size, and without the value of any secret."""

import math
from collections.abc import Iterable, Mapping

from ..network.proxy.masking import Masker, spellings
from ..network.secret import Secret

_MAX_TEXT = 4000
_MAX_OUTPUT = 1000
_MAX_ITEMS = 100
_MAX_DEPTH = 3
_MIN_FRAGMENT = 4
_QUOTES = ("'\\''", "'\"'\"'")
# These hold words of sandlot's own, which a secret as short as "e" must not spoil.
_TRUSTED_KEYS = frozenset(
    {"op", "type", "reason", "level", "secrets", "ref", "of", "call", "during", "result_source"}
)


def shorten(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    half = max_length // 2
    return f"{text[:half]}[... {len(text) - 2 * half:,} characters left out ...]{text[-half:]}"


class Redactor:
    """Replaces secret values with their names, and truncates long values."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self._known: set[tuple[str, bytes]] = set()

    def learn(self, secrets: Iterable[Secret]) -> None:
        """Redact these from now on. They are never forgotten, since a key stays secret after its grant."""
        for secret in secrets:
            if (secret.name, secret._value) in self._known:
                continue
            self._known.add((secret.name, secret._value))
            value = secret._value.decode(errors="surrogateescape")
            forms = {form.decode(errors="surrogateescape") for form in spellings(secret._value)}
            # As a host's name, in a repr, and as a shell must be given it.
            forms |= {value.lower(), repr(value)[1:-1], *(value.replace("'", quote) for quote in _QUOTES)}
            self._labels |= dict.fromkeys(forms, f"[secret {secret.name}]")
            self._labels = dict(sorted(self._labels.items(), key=lambda item: -len(item[0])))

    def masker(self) -> Masker:
        """Return a masker of the same values, for bytes whose length must not change."""
        return Masker(form.encode(errors="surrogateescape") for form in self._labels)

    def redact(self, detail: Mapping[str, object]) -> dict[str, object]:
        cleaned: dict[str, object] = {}
        for key, value in detail.items():
            if value is None or type(value) is int or key in _TRUSTED_KEYS:
                cleaned[key] = value
            else:
                cleaned[key] = self._value(value, _MAX_OUTPUT if key == "output" else _MAX_TEXT, 0)
        return cleaned

    def redact_truncated(self, text: str) -> str:
        """Redact text that was already cut short, perhaps in the middle of a secret."""
        text = self._hide(text)
        for form, label in self._labels.items():
            for length in range(min(len(form), len(text)), _MIN_FRAGMENT - 1, -1):
                if text.endswith(form[:length]):
                    return text[:-length] + label
        return text

    def _hide(self, text: str) -> str:
        for form, label in self._labels.items():
            text = text.replace(form, label)
        return text

    def _value(self, value: object, budget: int, depth: int) -> object:
        if isinstance(value, str):
            # In this order, or the cut could leave half of a secret.
            return shorten(self._hide(value), budget)
        if isinstance(value, float):
            return round(value, 6) if math.isfinite(value) else None
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, Mapping) and depth < _MAX_DEPTH:
            keys = list(value)[:_MAX_ITEMS]
            values = self._items([value[key] for key in keys], budget, depth)
            return dict(
                zip((str(self._value(key, budget, _MAX_DEPTH)) for key in keys), values, strict=False)
            )
        if isinstance(value, list | tuple | set | frozenset) and depth < _MAX_DEPTH:
            return self._items(list(value), budget, depth)
        return self._value(str(value), budget, depth)

    def _items(self, items: list[object], budget: int, depth: int) -> list[object]:
        kept: list[object] = []
        for item in items[:_MAX_ITEMS]:
            kept.append(self._value(item, max(budget, 100), depth + 1))
            budget -= len(str(kept[-1]))
            if budget < -_MAX_TEXT:
                break
        if len(kept) < len(items):
            kept.append(f"[... {len(items) - len(kept):,} more left out ...]")
        return kept
