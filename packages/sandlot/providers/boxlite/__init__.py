"""The `boxlite` provider: microVMs through BoxLite's SDK, on this machine or on a BoxLite server."""

from .provider import BoxliteProvider

__all__ = ["BoxliteProvider"]
