"""The last resort against one long operation that keeps the GIL, such as 9**9**9 or a runaway regular expression.

Python interrupts those on the main thread only. On any other, no thread and no signal's handler runs until they end.
So the kernel keeps the time: its timer signals that very thread, whose handler gives the GIL up and never returns.
The operation is left half done, so this is only for a thread that nothing else can reach. It needs Linux.
"""

import ctypes
import math
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

_SIGEVENT = "Piii48x"  # C's struct sigevent: a value, the signal, how to notify, the thread, and padding
_SIGEV_THREAD_ID = 4
_MOST_SECONDS = 2**31 - 1

_NEVER_RELEASED = threading.Lock()
_NEVER_RELEASED.acquire()
# A built-in method, so that no Python code runs and nothing is allocated in the middle of the operation.
_PARK = ctypes.CFUNCTYPE(None)(_NEVER_RELEASED.acquire)
# Python would free the lock as it exits. That wakes the parked threads, which then write to the freed memory.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_PARK))


@contextmanager
def parking(thread: threading.Thread, seconds: float) -> Iterator[Callable[[], float]]:
    """Stop the thread for good if it computes for `seconds` in this context. Yields a clock of that CPU time."""
    if sys.platform != "linux" or seconds > _MOST_SECONDS:
        yield lambda: 0.0
        return
    library, number = _timers()
    clock = time.pthread_getcpuclockid(thread.ident or 0)
    began = time.clock_gettime(clock)
    event = struct.pack(_SIGEVENT, 0, number, _SIGEV_THREAD_ID, thread.native_id)
    timer = ctypes.c_void_p()
    if library.timer_create(clock, event, ctypes.byref(timer)):  # a sandbox may forbid it
        yield lambda: 0.0
        return
    try:
        fraction, whole = math.modf(seconds)
        once = (ctypes.c_long * 4)(0, 0, int(whole), int(fraction * 1e9))
        library.timer_settime(timer, 0, once, None)
        yield lambda: time.clock_gettime(clock) - began
    finally:
        library.timer_delete(timer)


@cache
def _timers() -> tuple[ctypes.PyDLL, int]:
    """Return the C library's timers, and the signal that parks a thread."""
    library = ctypes.PyDLL("librt.so.1")
    number = signal.SIGRTMIN + 7  # libraries that need one take theirs from the ends of the range
    library.signal(number, _PARK)
    return library, number
