"""The `bubblewrap` provider: Linux namespaces around a copy-on-write root, with no daemon or image."""

from .provider import BubblewrapProvider

__all__ = ["BubblewrapProvider"]
