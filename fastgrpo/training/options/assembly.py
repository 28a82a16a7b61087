"""Builds a run's batch source, with the options that its config turns on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.config import Config, algorithms
from fastgrpo.problems import Mix, Solutions
from fastgrpo.rollouts import LaggedQueue, RolloutQueue, RolloutWorker
from fastgrpo.rollouts.teacher import open_teacher
from fastgrpo.training.batches import BatchSource, DrawOption, RolloutBatches
from fastgrpo.training.options.distillation import DistilledBatches
from fastgrpo.training.options.hints import Hints
from fastgrpo.training.options.reuse import ReusedBatches
from fastgrpo.training.options.signal import prefer_signal


@contextmanager
def open_batches(
    config: Config, mix: Mix, solutions: Mapping[str, Solutions], worker: RolloutWorker, tokenizer: Tokenizer
) -> Iterator[BatchSource]:
    queue = (LaggedQueue if config.samples_while_learning else RolloutQueue)(config, mix, worker)

    options: list[DrawOption] = []
    if config.rollout.oversample > 1 or config.rollout.dynamic_sampling:
        options.append(partial(prefer_signal, queue))
    if config.rollout.hints:
        options.append(Hints(mix, solutions, queue))

    with open_teacher(config, tokenizer) if config.teacher.distils else nullcontext() as teacher:
        batches = RolloutBatches(config, queue, options)
        if teacher:
            batches = DistilledBatches(config, queue, options, teacher=teacher)
        updates = algorithms.resolve(config.train).updates_per_batch
        yield ReusedBatches(batches, updates) if updates > 1 else batches
