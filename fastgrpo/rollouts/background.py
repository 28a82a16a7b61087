"""Runs a sampler's calls on a second thread, one after the other."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

from fastgrpo.problems.episodes.threads import abandoning

T = TypeVar("T")


@contextmanager
def in_background(calls: Sequence[Callable[[], T]]) -> Iterator[list[Future[T]]]:
    """Leaving the context drops the calls that have not begun. It waits for the one that has, less its tools."""
    with ThreadPoolExecutor(1, initializer=_stream_setter()) as thread:
        futures = [thread.submit(call) for call in calls]
        try:
            yield futures
        finally:
            running = [future for future in futures if not future.cancel()]
            while not all(future.done() for future in running):
                with suppress(KeyboardInterrupt), abandoning():  # or the model would be closed while it samples
                    wait(running)


def _stream_setter() -> Callable[[], None]:
    """A function that gives a new thread this one's GPU and stream. It would start on the first GPU's default."""
    import torch

    if not torch.cuda.is_initialized():
        return lambda: None
    stream = torch.cuda.current_stream()

    def take_over() -> None:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)

    return take_over
