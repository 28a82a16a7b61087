"""Builds a run's batch source, with the options that its config turns on."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.config import Config, algorithms
from fastgrpo.problems.mix import Mix
from fastgrpo.problems.solutions import Solutions
from fastgrpo.rollouts.queue import RolloutQueue
from fastgrpo.rollouts.teacher import open_teacher
from fastgrpo.rollouts.worker import RolloutWorker
from fastgrpo.training.batches import BatchSource, DrawOption, RolloutBatches
from fastgrpo.training.options.distillation import DistilledBatches
from fastgrpo.training.options.hints import Hints
from fastgrpo.training.options.overlap import OverlappingWorker
from fastgrpo.training.options.reuse import ReusedBatches
from fastgrpo.training.options.signal import PreferSignal


@contextmanager
def open_batches(
    config: Config, mix: Mix, solutions: Mapping[str, Solutions], worker: RolloutWorker, tokenizer: Tokenizer
) -> Iterator[BatchSource]:
    if config.rollout.overlap > 1:
        worker = OverlappingWorker(**vars(worker))
    queue = RolloutQueue(config, mix, worker)

    options: list[DrawOption] = []
    if config.rollout.oversample > 1 or config.rollout.dynamic_sampling:
        options.append(PreferSignal(queue))
    if config.rollout.hints:
        options.append(Hints(mix, solutions, queue))
    batches: BatchSource = RolloutBatches(config, queue, options)

    with ExitStack() as stack:
        if config.teacher.distils:
            batches = DistilledBatches(batches, stack.enter_context(open_teacher(config, tokenizer)), config)
        updates = algorithms.resolve(config.train).updates_per_batch
        if updates > 1:
            batches = ReusedBatches(batches, updates)
        yield batches
