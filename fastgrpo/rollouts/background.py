"""Sampling on a second thread, for `rollout.overlap`. Rewards stay on the first, where signals reach them."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from queue import SimpleQueue
from threading import Event
from typing import Any, TypeVar

import torch

from fastgrpo.core.limits import abandoning

T = TypeVar("T")


@contextmanager
def in_background(parts: Generator[list[T], None, None]) -> Iterator[Iterator[list[T]]]:
    """Run the generator on another thread, and yield an iterator over its parts. On exit, wait for it to stop."""
    ready: SimpleQueue[list[T] | None] = SimpleQueue()
    has_left = Event()

    def produce() -> None:
        try:
            with closing(parts):  # on this thread, whose torch modes it has changed
                for part in parts:
                    ready.put(part)
                    if has_left.is_set():
                        return
        finally:
            ready.put(None)

    def consume() -> Iterator[list[T]]:
        yield from iter(ready.get, None)
        future.result()

    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    with ThreadPoolExecutor(1, initializer=_use_stream, initargs=(stream,)) as thread:
        future = thread.submit(produce)
        try:
            yield consume()
        finally:
            has_left.set()
            while not future.done():
                with suppress(KeyboardInterrupt), abandoning():  # or the model would be closed while it samples
                    wait([future])


def _use_stream(stream: Any) -> None:
    """Give this thread the stream and its GPU, in place of the first GPU's default."""
    if stream is not None:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)
