"""The processes that torchrun starts. Without torchrun there is one, and nothing here touches torch.

A model that is split over the ranks cannot run on one alone. So a rank first announces its `need`, and each of the
others does its part of that work: at its own next need, or while it waits in `gather`.
"""

import atexit
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from fastgrpo.core.errors import DivergedError, RunError

T = TypeVar("T")

# The others wait while the writer evaluates. A rank that dies is noticed by torchrun, not by this limit.
_PATIENCE = timedelta(hours=24)
_REACHED_ALL = "_has_reached_all_ranks"

_is_in_share = False
_is_in_pass = False  # whether this rank may be computing with the others' shards
_help: Callable[[Any], None] | None = None  # does this rank's part of another's need


def count() -> int:
    # Clusters set WORLD_SIZE for plain commands too; only a launcher sets LOCAL_RANK.
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def index() -> int:
    return int(os.environ["RANK"]) if count() > 1 else 0


def is_writer() -> bool:
    return index() == 0


def join() -> None:
    """Meet the other ranks, and make this rank's GPU the current device."""
    if count() > 1:
        import torch
        from accelerate import PartialState

        if not torch.distributed.is_initialized():
            atexit.register(torch.distributed.destroy_process_group)
        PartialState(cpu=not torch.cuda.is_available(), timeout=_PATIENCE)


def share(items: Sequence[T]) -> list[T]:
    """Return this rank's part of the items, which may be empty."""
    return list(items[index() :: count()])


def blocks(items: Sequence[T]) -> list[Sequence[T]]:
    """Cut the items, whose number the ranks divide, into a run of neighbours for each rank."""
    size = len(items) // count()
    return [items[rank * size : (rank + 1) * size] for rank in range(count())]


def gather(value: T) -> list[T]:
    """Return every rank's value, in rank order."""
    if _help:
        need(None)
        end_need()
    return _all_gather(value)


def _all_gather(value: T) -> list[T]:
    if count() == 1:
        return [value]
    from accelerate.utils import gather_object

    return gather_object([value])


def help_with_needs(helper: Callable[[Any], None] | None) -> None:
    global _help
    _help = helper
    end_need()


def need(own: Any) -> None:
    """Return once the other ranks are ready to do their part of `own`. The least of the ranks' needs goes first."""
    global _is_in_pass
    assert _help
    _is_in_pass = True
    while (first := min(filter(None, _all_gather(own)), default=None)) != own:
        _help(first)


def end_need() -> None:
    """Note that the other ranks are no longer in the middle of this one's work."""
    global _is_in_pass
    _is_in_pass = False


def gather_results(work: Callable[[], T]) -> list[T]:
    """Let each rank do the work, and return all their results.

    If one rank fails or is interrupted in that, all raise. So the writer is not left waiting, and can save.
    """
    global _is_in_share
    try:
        try:
            _is_in_share = True
            own = work()
        finally:
            _is_in_share = False
    except BaseException as error:
        if _is_in_pass:  # the others are in another collective, so only torchrun can end them
            raise
        is_signal = isinstance(error, KeyboardInterrupt | SystemExit)
        kind = DivergedError if isinstance(error, DivergedError) else RunError
        with suppress(Exception):  # the others may be gone
            gather(error if is_signal else kind(f"Rank {index()} failed: {str(error) or repr(error)}"))
            setattr(error, _REACHED_ALL, True)
        raise
    results = gather(own)
    for each in results:
        if isinstance(each, BaseException):
            setattr(each, _REACHED_ALL, True)
            raise each
    return results


def gather_shares(work: Callable[[], Sequence[T]]) -> list[T]:
    """Undo `share`: let each rank work on its own part, and return all the items in their first order."""
    shares = gather_results(work)
    return [shares[at % len(shares)][at // len(shares)] for at in range(sum(map(len, shares)))]


def from_writer(work: Callable[[], T]) -> T:
    """Let the writer do the work while the others wait, and return its result on every rank."""
    results: list[Any] = gather_results(lambda: work() if is_writer() else None)
    return results[0]


def can_fail() -> bool:
    """Return whether an exception that is raised now would reach the other ranks. In a pass, it would not."""
    return _is_in_share and not _is_in_pass


def has_reached_all(error: BaseException) -> bool:
    """Return whether every rank is handling this failure, so that they can still work together."""
    return count() == 1 or hasattr(error, _REACHED_ALL)


def copy_from_writer(parameters: Iterable[Any]) -> None:
    if count() > 1:
        from accelerate import PartialState
        from accelerate.utils import broadcast

        for parameter in parameters:
            parameter.data.copy_(broadcast(parameter.data.to(PartialState().device).contiguous()))


def sum_gradients(parameters: Iterable[Any]) -> None:
    if count() > 1:
        from accelerate.utils import reduce

        for parameter in parameters:
            parameter.grad = reduce(parameter.grad, "sum")
