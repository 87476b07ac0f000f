"""The `qemu` provider: a microvm with a kernel of its own, and no network device."""

from .provider import QemuProvider

__all__ = ["QemuProvider"]
