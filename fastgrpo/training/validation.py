"""Evaluates during training, on problems apart from the final ones, and keeps the best weights."""

import logging
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from fastgrpo.core import derive_seed, ranks
from fastgrpo.core.records import Metrics, Problem
from fastgrpo.core.seeds import GENERATORS, generator_states, set_generator_states
from fastgrpo.core.textfiles import append_records, read_records
from fastgrpo.evaluation.harness import eval_sampling
from fastgrpo.evaluation.summary import problem_metrics
from fastgrpo.rollouts import RolloutWorker, means
from fastgrpo.runs import Checkpoints, RunFolder, Weights
from fastgrpo.tracking.monitors import Monitor
from fastgrpo.training import scores
from fastgrpo.training.budget import Budget
from fastgrpo.training.scores import Results

if TYPE_CHECKING:
    from fastgrpo.backends.base import Backend
    from fastgrpo.training.events import Events

log = logging.getLogger(__name__)

# Keys of `rollout`. Where validation takes the temperature too, a sweep does not vary it.
_ONLY_IN_TRAINING = {"prompts_per_step", "num_generations", "temperature", "max_lag", "steps_ahead", "oversample"}


class Validator:
    def __init__(
        self,
        worker: RolloutWorker,
        problems: Mapping[str, Sequence[Problem]],
        folder: RunFolder,
        backend: "Backend",
        monitors: Sequence[Monitor] = (),
        budget: Budget | None = None,
        first_validations: dict[str, Results] | None = None,
    ) -> None:
        self._first_validations = {} if first_validations is None else first_validations
        self._monitors = monitors
        self._budget = budget
        self._worker = worker
        self._prompts = {task: worker.renderer.render_fitting(each) for task, each in problems.items()}
        self._folder = folder
        self._backend = backend
        self._config = worker.renderer.config
        self._results: dict[int, Results] = {}  # by step, for those that this process has validated
        self._records = ranks.from_writer(lambda: read_records(folder.validation))
        self._method = ranks.from_writer(self._method_digest)
        self._best: dict[str, Metrics] | None = None  # the best weights' metrics, if they were measured this way
        bests = [record for record in self._records if record["best"]]
        if bests and bests[-1].get("method") == self._method:
            self._best = bests[-1]["tasks"]

    @property
    def best_score(self) -> float | None:
        return max((record["score"] for record in self._records), default=None)

    @property
    def last_step(self) -> int | None:
        return self._records[-1]["step"] if self._records else None

    def is_at_target(self, step: int) -> bool:
        return self.last_step == step and self._config.eval.is_reached(self._records[-1]["score"])

    def best_step(self) -> int | None:
        return ranks.from_writer(lambda: Weights(self._folder.best).step)

    def begin(self, step: int) -> None:
        """Validate the step that training starts from, if that is due and was not done, or failed."""
        self._remeasure_best()
        if not step or self.is_due(step):
            self._validate_once(step)

    def is_due(self, step: int) -> bool:
        if self._budget and self._config.eval.every is None:
            return self._budget.wants_validation(step)
        return step % self._config.validation_interval == 0 or step == self._config.train.steps

    def run(self, step: int, events: "Events") -> None:
        tasks = self.validate(step)
        events.validated(scores.score(tasks), tasks)
        if self.is_at_target(step):
            events.trainer.control.should_training_stop = True

    def validate(self, step: int) -> dict[str, Metrics]:
        """Return each task's metrics. They are shown and logged, and a new best is saved."""
        if self._budget:
            self._budget.lap()
        self._results[step] = self._measure() if step else self._measure_start()
        tasks = _means(self._results[step])
        score = scores.score(tasks)
        earlier = [record["score"] for record in self._records if record.get("method") == self._method]
        problems = sum(map(len, self._prompts.values()))
        is_best = self._best is None or scores.is_better(tasks, self._best, problems, max(earlier, default=score))
        if is_best:
            self._best = tasks
        record = {
            "step": step,
            "score": score,
            "error": scores.standard_error(self._results[step]),
            "best": is_best,
            "best_score": scores.score(self._best or tasks),
            "method": self._method,
            "tasks": tasks,
        }
        self._records.append(record)
        if is_best:
            ranks.from_writer(lambda: Checkpoints(self._folder).add_best(step, self._backend.save))
        if ranks.is_writer():
            append_records(self._folder.validation, [record])
            note = " The best so far." if is_best and step else ""
            log.info("Validation at step %d, on %d problems: %s.%s", step, problems, scores.describe(tasks), note)
            for monitor in self._monitors:
                monitor.log_validation(step, tasks)
        if self._budget:
            self._budget.validated(step, fmean(metrics.get("truncated", 0) for metrics in tasks.values()))
        return tasks

    def choose_weights(self, last_step: int) -> int:
        """Leave in the backend the weights that `eval.keep` asks for, and return their step."""
        self._remeasure_best()
        self._validate_once(last_step)  # a callback may have ended the run between validations
        choice = self._config.eval.keep
        best_step = self.best_step()
        if self.is_at_target(last_step):
            return self._keep(last_step, "which reached eval.target")
        if choice == "last" or best_step is None or best_step == last_step:
            return self._keep(last_step, "the last")
        if choice == "auto":
            last = self._results.get(last_step) or self._measure()
            best = self._results.get(best_step) or self._measure_best()
            if not scores.is_clearly_worse(last, best):
                return self._keep(last_step, f"the last, which is not clearly worse than step {best_step}")
        return self.load_best()

    def load_best(self) -> int:
        step = self.best_step() or 0
        self._backend.load(self._folder.best)
        return self._keep(step, "which validated best, in place of the last")

    def _keep(self, step: int, reason: str) -> int:
        """Say which weights the run ends with, and return their step."""
        figures = [scores.describe(record["tasks"]) for record in self._records if record["step"] == step]
        if ranks.is_writer():
            log.info("Keeping the weights of step %d, %s.", step, ": ".join([reason, *figures[-1:]]))
        return step

    def _validate_once(self, step: int) -> None:
        if self.last_step != step:
            self.validate(step)

    def _remeasure_best(self) -> None:
        """Measure the best weights again if their score came from other problems, settings or rewards."""
        step = self.best_step()
        if self._best is None and step is not None and self._records:
            self._results[step] = self._measure_best()
            self._best = _means(self._results[step])

    def _measure_start(self) -> Results:
        """Measure step 0, unless another run has. A new adapter changes nothing, whatever its shape."""
        config = self._config
        if config.warm_start.steps:
            return self._measure()
        may_draw_numbers = config.has_episodes or any(part.rewards for part in config.task.parts)
        rollout = config.rollout.model_dump(exclude=_ONLY_IN_TRAINING)
        key = repr([config.task, config.prompt, rollout, may_draw_numbers and config.train.seed, self._method])
        if key not in self._first_validations:
            self._first_validations[key] = self._measure()
        return self._first_validations[key]

    def _measure_best(self) -> Results:
        """Measure the best weights, and then return to the current ones, which the newest checkpoint must hold."""
        self._backend.load(self._folder.best)
        results = self._measure()
        self._backend.load(Checkpoints(self._folder).newest_first()[0].path)
        return results

    def _measure(self) -> Results:
        from transformers import set_seed

        # A reward that draws numbers gets the same ones each time, and must not change the training that follows.
        generators = generator_states()
        with GENERATORS:
            set_seed(self._config.train.seed)
        results = {}
        for task, prompts in self._prompts.items():
            groups = self._worker.rollout_on_all_ranks(prompts, eval_sampling(self._worker.renderer, task))
            results[task] = problem_metrics(groups)
        set_generator_states(generators)
        return results

    def _method_digest(self) -> str:
        """Return a digest of all that shapes a score. Only scores with the same one can be compared."""
        settings = self._config.eval
        digests = self._folder.digests()
        sizes = [len(prompts) for prompts in self._prompts.values()]
        rewards = sorted(digests.rewards.values()) if digests else []
        return f"{derive_seed(*sizes, settings.samples, str(settings.temperature), str(settings.top_p), *rewards):x}"


def _means(results: Results) -> dict[str, Metrics]:
    return {task: means(rows) for task, rows in results.items()}
