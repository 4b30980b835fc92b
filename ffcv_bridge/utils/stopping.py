"""The signal that an epoch was abandoned, which ends waits and which native code can read."""

import ctypes
from queue import SimpleQueue

from ffcv_bridge.utils.futures import Future


class Stop:
    """It takes no lock, so the garbage collector may set it, and Ctrl-C may come at any line."""

    def __init__(self) -> None:
        self._flag = ctypes.c_int64()
        self.address = ctypes.addressof(self._flag)
        self._waiters: set[SimpleQueue[object]] = set()

    def set(self) -> None:
        self._flag.value = 1
        for waiter in self._waiters.copy():
            waiter.put(None)

    def done(self) -> bool:
        return bool(self._flag.value)

    def wait_for(self, future: Future[object]) -> None:
        """Return once the future is done, or this is set."""
        if future.done():
            return
        waiter: SimpleQueue[object] = SimpleQueue()
        self._waiters.add(waiter)
        future.add_done_callback(lambda _: waiter.put(None))
        if not self.done():
            waiter.get()
        self._waiters.discard(waiter)
