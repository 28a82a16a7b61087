"""Measures one loaded model on the same few problems, under any settings. Nothing is written."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fastgrpo import backends
from fastgrpo.config import Config
from fastgrpo.core import UserError, derive_seed, hardware
from fastgrpo.core.records import Problem
from fastgrpo.gym import Gym
from fastgrpo.probe.results import Measurement, Settings, Trial
from fastgrpo.problems import GymTask, Mix, Task, open_mix, open_solutions
from fastgrpo.problems.table_task import TableTask
from fastgrpo.rollouts import Renderer, RolloutWorker
from fastgrpo.rollouts.label_room import labelled_examples, with_room_for_labels

log = logging.getLogger(__name__)

# Problems on a CPU, shared between the tasks.
_PROBLEMS = 16  # for their own settings; twice as many for labels, which are quick to sample
_LEVEL_PROBLEMS = 32  # for all their levels
_GPU_FACTOR = 4
_SHORT_COMPLETION = 64  # tokens; beyond this a CPU takes half the problems, to keep the answer quick
_LENGTH_STEP = 256  # tokens; rounding a length up to this leaves room for longer prompts than those that were seen
_UNLIMITED = 2**30

Planner = Callable[[Settings], Config]  # gives the config that `train` would take with these settings added


class Bench:
    def __init__(self, config: Config, plan: Planner, mix: Mix, backend: "backends.Backend", size: int | None) -> None:
        self.config = config
        self.mix = mix
        self.labelled = labelled_examples(mix.tasks.values())
        self._plan = plan
        self._backend = backend
        self._size = size
        cpu_factor = 0.5 if config.rollout.max_tokens > _SHORT_COMPLETION else 1
        self._scale = (_GPU_FACTOR if hardware.has_nvidia_gpu() else cpu_factor) / len(mix.tasks)
        self._problems = {}
        for name, task in mix.tasks.items():
            usual = _PROBLEMS * (2 if any(each.task == name for each in self.labelled) else 1)
            self._problems[name] = _draw(task, size or max(4, round(self._scale * usual)))

    def as_set(self) -> Trial:
        log.info("Probing %s.", ", ".join(self.mix.tasks))
        return Trial("as set", {}, self._measure(self.config, self.mix.tasks), is_taken=True)

    def levels(self, task: Task, gym: Gym) -> list[Measurement]:
        """Measure the task at each of its levels, with the user's settings."""
        levels = gym.levels(task.config.name, task.config.params) if isinstance(task, GymTask) else []
        size = self._size or max(2, round(self._scale * _LEVEL_PROBLEMS / max(len(levels), 1)))
        worker = RolloutWorker.for_tasks(self.config, self.mix.tasks, self._backend)
        measurements = []
        for level, params in enumerate(levels):
            log.info("Probing %s at level %d.", task.name, level)
            config = task.config.model_copy(update={"params": params, "curriculum": False, "rewards": []})
            at_level = GymTask(config, gym, self.config.train.seed)
            try:
                measurements.append(_sample(worker, at_level, _draw(at_level, size), level))
            except UserError as error:  # a level may have too few problems, or be too slow to generate
                log.warning("Level %d is left out. %s", level, error)
                measurements.append(Measurement(task.name, level, params, 0))
        return measurements

    def config_with(self, settings: Settings) -> Config:
        return with_room_for_labels(self._plan(settings), self.labelled, self._backend.tokenizer)

    def attempt(self, name: str, settings: Settings, warm_steps: int = 0) -> Trial | None:
        """Measure with these settings, or return None if `train` would refuse them. `warm_steps` change the model."""
        log.info("Trying %s.", name)
        try:
            with self._reopened(self.config_with(settings | {"model.max_seq_length": _UNLIMITED})) as (roomy, mix):
                settings = settings | self._length_for(roomy, mix.tasks, settings)
                config = self.config_with(settings)
                if warm_steps:
                    self._warm_up(config, mix, warm_steps)
                return Trial(name, settings, self._measure(config, mix.tasks))
        except UserError as error:
            log.warning("That is left out. %s", error)
            return None

    @contextmanager
    def _reopened(self, config: Config) -> Iterator[tuple[Config, Mix]]:
        """Open the tasks anew if the config poses or reads them otherwise."""
        if (config.task, config.prompt) == (self.config.task, self.config.prompt):
            yield config, self.mix
            return
        problems_log = logging.getLogger("fastgrpo.problems")
        problems_log.setLevel(logging.ERROR)  # it has all been said once
        try:
            with open_mix(config) as mix:
                yield config, mix
        finally:
            problems_log.setLevel(logging.NOTSET)

    def _length_for(self, config: Config, tasks: Mapping[str, Task], settings: Settings) -> Settings:
        """Return a longer model.max_seq_length, if the prompts that fitted would no longer do so."""
        before, now = (Renderer(each, self._backend.tokenizer) for each in (self.config, config))
        needed = 0
        for name, task in tasks.items():
            fitted = [problem for problem in self._problems[name] if before.fits(before.render(problem))]
            lengths = [len(now.render(problem).ids) for problem in _as_posed_by(task, fitted)]
            needed = max(needed, max(lengths, default=0) + config.rollout.max_tokens)
        if needed > self._backend.context:
            raise UserError(f"It needs {needed} tokens. To try it, raise model.max_seq_length.")
        if needed <= settings.get("model.max_seq_length", self.config.model.max_seq_length):
            return {}
        return {"model.max_seq_length": _LENGTH_STEP * math.ceil(needed / _LENGTH_STEP)}

    def _measure(self, config: Config, tasks: Mapping[str, Task]) -> list[Measurement]:
        worker = RolloutWorker.for_tasks(config, tasks, self._backend)
        measurements = []
        for name, task in tasks.items():
            problems = _as_posed_by(task, self._problems[name])
            worker.renderer.render_fitting(problems)  # raises what training would
            measurements.append(_sample(worker, task, problems))
        return measurements

    def _warm_up(self, config: Config, mix: Mix, steps: int) -> None:
        """Take a warm start's first steps, on other problems than those that are measured."""
        from fastgrpo.training.examples import collect_examples
        from fastgrpo.training.warm_start import try_warm_start

        measured = {problem.question for problems in self._problems.values() for problem in problems}
        wanted = steps * config.warm_start.batch_size + len(measured)
        config = config.updated("warm_start", examples=min(wanted, config.warm_start.examples or wanted))
        worker = RolloutWorker.for_tasks(config, mix.tasks, self._backend)
        examples = collect_examples(mix, open_solutions(mix.tasks, config), worker, self._backend.tokenizer)
        examples = [example for example in examples if example.prompt not in measured]
        if not examples:
            raise UserError("No problem is left to learn from, beside those that are measured. Lower --size.")
        try_warm_start(config.updated("warm_start", steps=steps), self._backend, examples)


def _draw(task: Task, size: int) -> list[Problem]:
    """Return training problems. Of a small table they are half, so that shots and examples can be others."""
    most = max(1, task.epoch_size // 2) if isinstance(task, TableTask) else task.epoch_size or size
    return [task.next_problem() for _ in range(min(size, most))]


def _as_posed_by(task: Task, problems: Sequence[Problem]) -> list[Problem]:
    """Give the problems the task's shots, and leave out any that is one of them."""
    shots = task.shots if isinstance(task, TableTask) else ()
    shown = {shot.question for shot in shots}
    return [replace(problem, shots=shots) for problem in problems if problem.question not in shown]


def _sample(worker: RolloutWorker, task: Task, problems: Sequence[Problem], level: int | None = None) -> Measurement:
    renderer = worker.renderer
    config = renderer.config
    prompts = [prompt for prompt in map(renderer.render, problems) if renderer.fits(prompt)]
    seed = derive_seed(config.train.seed, "probe", level)
    sampling = renderer.sampling(config.rollout.num_generations, config.rollout.temperature, seed)
    return Measurement.of(task.name, level, dict(task.config.params), worker.rollout(prompts, sampling))
