"""What a pass over rows is asked for, and what it returns."""

from typing import NamedTuple

from torch import Tensor


class Wanted(NamedTuple):
    """Log-probs at this temperature, and what else to compute. What is not wanted costs nothing."""

    temperature: float
    entropies: bool = False
    routing: bool = False


class Predictions(NamedTuple):
    logprobs: Tensor  # of the rows' targets, on [rows, targets], padded with zeros
    entropies: Tensor | None = None  # of the distributions that those came from, laid out alike
    routing: Tensor | None = None  # on [rows, 2, experts]: what `Routers` records, summed over each row's inputs


MicroBatch = tuple[list[int], Predictions]  # which rows, and what the model predicts for them
