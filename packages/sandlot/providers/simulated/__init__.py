"""The `simulated` provider: bashkit's shell and files, in this process's memory. See docs/simulated.md."""

from .provider import SimulatedProvider

__all__ = ["SimulatedProvider"]
