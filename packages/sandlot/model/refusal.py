"""What a box's owner is asked, before a connection is refused."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """A connection that the network policy does not allow, as `box.on_refusal` passes it to a callback.

    The box chose the host, so don't trust what a name suggests. Every text is checked, and safe to print.
    """

    host: str
    """A lower-case ASCII name, or an IP address. `"localhost"` is your own machine."""
    port: int
    """A yes allows this port. For 80 or 443 it allows both, unless `host` is one word."""
    method: str | None = None
    """The method of a plain HTTP request, or `"CONNECT"` for HTTPS and any other connection."""
    name: str | None = None
    """If an allowed name has led to the private address in `host`, that name."""
    private: bool = False
    """Whether `host` is your own machine, or an address that is not on the open internet."""
    preset: str | None = None
    """The preset that has this host, such as `"@pip"`. A yes allows only the host."""
    timeout: float = 0.0
    """How many seconds are left for the answer."""

    def __str__(self) -> str:
        place = f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
        return f"{self.name} at {place}" if self.name else place
