"""Cancelling a push at a chosen point."""

import asyncio
import time
from unittest import mock

from sandlot.transfer.push.send import PushSender


def cancel_push(box, home, when, **options):
    """Cancel a push just before the first path for which `when` is true. False if it ended first."""

    async def push():
        loop, task, take = asyncio.get_running_loop(), asyncio.current_task(), PushSender._send_path

        def take_or_cancel(self, path, *, send):
            if send and not self._box.cancelled and when(path):
                self._box.flush()
                loop.call_soon_threadsafe(task.cancel)
                while not self._box.cancelled:
                    time.sleep(0.001)
            return take(self, path, send=send)

        with mock.patch.object(PushSender, "_send_path", take_or_cancel):
            await box.aio.push(home, **options)

    try:
        asyncio.run(push())
    except asyncio.CancelledError:
        return True
    return False
