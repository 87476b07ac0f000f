"""Changes to the network policy of a box whose keeper is in another process."""

from .client_job import SupportsCalls, forward


class RemoteNetwork:
    """Implements `NetworkHandle`."""

    allow = forward("allow")
    disallow = forward("disallow")
    watch = forward("refusals.watch")
    next_refusal = forward("refusals.next", ignore_gone=True)
    answer = forward("refusals.answer", ignore_gone=True)
    unwatch = forward("refusals.unwatch", ignore_gone=True)

    def __init__(self, keeper: SupportsCalls) -> None:
        self.call = keeper.call
