"""The warm start: supervised steps on worked examples, through the same loop as GRPO and before it."""

import logging
import random
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastgrpo.backends.base import Backend
from fastgrpo.config import Config
from fastgrpo.core import UserError, derive_seed, ranks
from fastgrpo.core.pictures import Picture, digest_of, relinked
from fastgrpo.core.secrets import without_known
from fastgrpo.core.textfiles import append_records, read_records
from fastgrpo.rollouts import RolloutWorker
from fastgrpo.runs import Checkpoint, Checkpoints
from fastgrpo.tracking.live_report import LiveReport
from fastgrpo.tracking.monitors import Journal, ProgressBar
from fastgrpo.tracking.reporter import WarmStartReporter
from fastgrpo.training.batches import Batch, BatchSource
from fastgrpo.training.checkpointing import Checkpointer, Saver
from fastgrpo.training.events import Events
from fastgrpo.training.examples import Example, collect_examples, source_problems
from fastgrpo.training.loss import cross_entropy
from fastgrpo.training.setup import FolderCheck, Run
from fastgrpo.training.stopping import releasing_memory
from fastgrpo.training.trainer import GRPOTrainer

log = logging.getLogger(__name__)


@dataclass
class ExampleBatches(BatchSource):
    """A step's batch depends only on the examples, the seed and the step. Each epoch has an order of its own."""

    config: Config
    examples: Sequence[Example]

    def next(self, step: int, trainer_state: Any = None) -> Batch:
        size = self.config.warm_start.batch_size
        epoch, place = divmod((step - 1) * size, len(self.examples))
        from_this_epoch = chain.from_iterable(map(self._shuffled, count(epoch)))
        chosen = list(islice(from_this_epoch, place, place + size))
        tokens = sum(example.targets for example in chosen)
        rows = [example.row(1 / tokens) for example in ranks.share(chosen)]
        return Batch(rows, tokens, metrics={"tokens": tokens})

    def _shuffled(self, epoch: int) -> list[Example]:
        shuffler = random.Random(derive_seed(self.config.train.seed, "warm start", epoch))
        return shuffler.sample(self.examples, len(self.examples))


def warm_start(run: Run, backend: Backend, worker: RolloutWorker) -> Checkpoint:
    """Finish the warm start and return its checkpoint. It becomes the KL's reference, from which GRPO goes on."""
    warm = run.start.warm
    steps = run.config.warm_start.steps
    if warm is None:
        run.mix.restore(ranks.from_writer(lambda: _save_examples(run, backend, worker)))
        warm = _train(run, backend)
    elif warm.step != steps:
        log.info("Resuming the warm start from step %d of %d.", warm.step, steps)
        warm = _train(run, backend)
    backend.set_reference()
    if run.start.weights:
        backend.load(run.start.weights)
    return warm


@releasing_memory()
def try_warm_start(config: Config, backend: Backend, examples: Sequence[Example]) -> None:
    """Train the backend's weights on the examples, with no run folder, log or checkpoint."""
    with TemporaryDirectory() as scratch, closing(ProgressBar(config.warm_start.steps, "warm start")) as progress:
        trainer = GRPOTrainer(_supervised(config), backend, Path(scratch), loss=cross_entropy)
        trainer.train(ExampleBatches(config, examples), Events(trainer, [progress]), Checkpointer())


def _save_examples(run: Run, backend: Backend, worker: RolloutWorker) -> dict[str, Any]:
    """Write examples.jsonl, and return the place in the problems at which GRPO starts."""
    before = run.mix.state()
    examples = collect_examples(run.mix, run.solutions, worker, backend.tokenizer)
    append_records(run.folder.examples, without_known([vars(example) for example in examples]))
    # GRPO goes on to new problems, unless it counts epochs: those begin at the first problem.
    return run.mix.state() if run.config.train.epochs is None else before


@releasing_memory()  # the optimiser's state, before GRPO builds its own
def _train(run: Run, backend: Backend) -> Checkpoint:
    folder = run.folder
    records = ranks.from_writer(lambda: read_records(folder.examples))
    batches = ExampleBatches(run.config, _with_pictures([Example(**record) for record in records], run))
    store = Checkpoints(folder, "warm")
    trainer = GRPOTrainer(_supervised(run.config), backend, folder.checkpoints, loss=cross_entropy)
    with closing(ProgressBar(run.config.warm_start.steps, "warm start")) as progress:
        monitors = [FolderCheck(folder), WarmStartReporter(run.reporter), progress, Journal(folder.warm_metrics)]
        events = Events(trainer, [*monitors, LiveReport(folder)], run.stop)
        trainer.train(batches, events, Saver(trainer, batches, run.mix, store, run.start.warm, run.stop))
    ranks.from_writer(lambda: store.rotate(1))
    return ranks.from_writer(lambda: store.newest_first()[0])


def _with_pictures(examples: list[Example], run: Run) -> list[Example]:
    """Give the examples their pictures, which their file only names, by going through the same problems again."""
    missing = {digest_of(token) for example in examples for token in example.prompt_ids if token < 0}
    if not missing:
        return examples
    place = run.mix.state()
    run.mix.restore(run.first_place)
    problems = source_problems(run.config, run.mix, len(examples))
    pictures: dict[str, Picture] = {}
    while missing and (problem := next(problems, None)):
        pictures |= problem.shown_pictures
        missing -= problem.shown_pictures.keys()
    run.mix.restore(place)
    if missing:
        raise UserError(f"{run.folder.examples} has pictures that the data lacks. Restore the data, or add --restart.")
    return [replace(example, prompt_ids=relinked(example.prompt_ids, pictures)) for example in examples]


def _supervised(config: Config) -> Config:
    """Return the config of the warm start's trainer. GRPO then gets a new optimiser and schedule."""
    warm = config.warm_start
    config = config.updated("rollout", temperature=1.0)
    config = config.updated("train", steps=warm.steps, learning_rate=warm.learning_rate, schedule="linear", warmup=0.05)
    return config.updated("train", max_grad_norm=1.0, beta=0.0, kl_every=0, updates_per_batch=1)
