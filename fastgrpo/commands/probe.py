"""`fastgrpo probe`: samples a few groups as training would, and says whether GRPO has anything to learn from."""

import json
import logging
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from fastgrpo import backends
from fastgrpo.backends.hub import locate_model
from fastgrpo.config import Config, with_secrets
from fastgrpo.config.load import load_training_config
from fastgrpo.core import UserError, console, derive_seed, hardware
from fastgrpo.core.records import Group
from fastgrpo.evaluation.results import Table
from fastgrpo.gym import Gym
from fastgrpo.problems import GymTask, Solutions, Task, open_mix
from fastgrpo.rollouts import RolloutWorker, training_metrics
from fastgrpo.runs import Weights, check_starting_adapter

log = logging.getLogger(__name__)

# Problems on a CPU, shared between the tasks.
_PROBLEMS = 16  # for their own settings
_LEVEL_PROBLEMS = 32  # for all their levels
_GPU_FACTOR = 4
_SHORT_COMPLETION = 64  # tokens; beyond this a CPU takes half the problems, to keep the answer quick
_ENOUGH = 0.2  # the share of groups with both right and wrong answers at which GRPO does well alone
_SOLVED = 0.9
_WARM_STEPS = 200

Advice = tuple[str, dict[str, Any]]  # a reason, and the settings to change for it


@dataclass(frozen=True)
class Measurement:
    """The model on one task at one difficulty. The rates are None where they do not apply, or no prompt fits."""

    task: str
    level: int | None  # None for the task as it is configured
    params: dict[str, Any]
    n: int
    accuracy: float | None = None
    lenient_accuracy: float | None = None
    pass_at_k: float | None = None
    signal: float | None = None  # the share of groups whose rewards differ
    mixed: float | None = None  # the share with right and wrong answers; the rest of the signal teaches other rewards
    truncated: float | None = None
    format: float | None = None

    @property
    def skill(self) -> float | None:
        return self.accuracy if self.lenient_accuracy is None else self.lenient_accuracy


@dataclass(frozen=True)
class Recommendation:
    task: str
    reason: str
    settings: dict[str, Any]

    def __str__(self) -> str:
        flags = []
        for key, value in self.settings.items():
            text = value if isinstance(value, str) else json.dumps(value)
            flags.append("--set " + shlex.quote(f"{key}={text}"))
        reason = textwrap.fill(f"{self.task}: {self.reason}", 110)
        return f"{reason}\n    {' '.join(flags)}".rstrip()


@dataclass(frozen=True)
class ProbeResult:
    k: int  # samples for each problem
    levels: list[Measurement]
    recommendations: list[Recommendation]

    def __str__(self) -> str:
        rate_names = ["skill", "strict", f"pass@{self.k}", "signal", "mixed", "truncated", "format"]
        table = Table(["task", "level", "problems", *rate_names])
        for each in self.levels:
            level = "as set" if each.level is None else str(each.level)
            rates = each.skill, each.accuracy, each.pass_at_k, each.signal, each.mixed, each.truncated, each.format
            table.add_row(each.task, level, str(each.n), *("" if rate is None else f"{rate:.0%}" for rate in rates))
        legend = (
            "skill: right in any layout, within the token limit. strict, and the rest: right as training reads it.\n"
            "signal: groups whose rewards differ. mixed: groups with both right and wrong answers."
        )
        return console.printable("\n\n".join([f"{table}\n{legend}", *map(str, self.recommendations)]))


def plan_probe(config: str | None, task: str | None, settings: Mapping[str, Any]) -> Config:
    """Return the config that `train` would take. An adapter from a run brings that run's, without its warm start."""
    adapter = settings.get("model.adapter")
    run = Weights(Path(adapter).expanduser()).run if adapter else None
    if config is None and run:
        log.info("Probing as its run was set. To train so: --config %s --set warm_start.steps=0.", run.config)
        return with_secrets(run.load_config(task, settings), run.path).updated("warm_start", steps=0)
    return load_training_config(config, task, settings)


def run_probe(config: Config, size: int | None = None) -> ProbeResult:
    """Measure each task as it is configured and at each of its levels, on training problems. Nothing is written."""
    backends.check_requirements(config, training=False)
    check_starting_adapter(config)
    locate_model(config.model.name)
    cpu_factor = 0.5 if config.rollout.max_tokens > _SHORT_COMPLETION else 1
    scale = (_GPU_FACTOR if hardware.has_nvidia_gpu() else cpu_factor) / len(config.task.parts)
    adapter = Path(config.model.adapter) if config.model.adapter else None
    measurements: list[Measurement] = []
    recommendations: list[Recommendation] = []
    with open_mix(config) as mix, Gym() as gym:
        tokenizer = backends.load_tokenizer(config.model)
        with closing(backends.load_backend(config, tokenizer, adapter=adapter)) as backend:
            worker = RolloutWorker.for_tasks(config, mix.tasks, backend)
            for task in mix.tasks.values():
                own = _measure(worker, task, size or max(4, round(scale * _PROBLEMS)))
                levels = gym.levels(task.config.name, task.config.params) if isinstance(task, GymTask) else []
                count = size or max(2, round(scale * _LEVEL_PROBLEMS / max(len(levels), 1)))
                by_level = [_measure_level(worker, task, gym, *level, count) for level in enumerate(levels)]
                measurements += [own, *by_level]
                recommendations += recommend(config, own, by_level, Solutions(task, config))
    return ProbeResult(config.rollout.num_generations, measurements, recommendations)


def recommend(
    config: Config, own: Measurement, levels: Sequence[Measurement], solutions: Solutions
) -> list[Recommendation]:
    """Return the verdict on a task as it is configured, then the changes that would help, the most useful first."""
    useful = (own.signal if own.mixed is None else own.mixed) or 0.0
    kind = "rewards that differ" if own.mixed is None else "both right and wrong answers"
    seen = f"{round(useful * own.n)} of {own.n} groups have {kind}"
    is_solved = (own.accuracy or 0.0) >= _SOLVED
    if (own.skill or 0.0) >= _SOLVED and not is_solved:
        verdict = f"There is little left to learn but the layout: the model already states {own.skill:.0%} right."
        advice = [(verdict, {}), *_other_layout(config, own)]
    elif useful >= _ENOUGH:
        advice = [(f"GRPO can learn from this: {seen}.", {}), *_more_room(config, own)]
    elif is_solved:
        verdict = f"There is little left to learn: the model already gets {own.accuracy:.0%} right."
        advice = [(verdict, {}), *_other_level(config, levels)]
    elif config.warm_start.steps:
        advice = [(f"GRPO alone is unlikely to learn this: {seen}. The warm start that is set is the remedy.", {})]
    else:
        advice = [(f"GRPO alone is unlikely to learn this: {seen}.", {}), *_other_layout(config, own)]
        advice += [_warm_start(config, solutions), *_other_level(config, levels)]
        if solutions.have_room_for_working:
            advice += _more_room(config, own)
    return [Recommendation(own.task, reason, settings) for reason, settings in advice]


def _other_layout(config: Config, own: Measurement) -> Iterator[Advice]:
    settings = {"think": {"prompt.style": "answer"}, "none": {"task.extract": "last_number"}}.get(config.prompt.style)
    if settings and (own.lenient_accuracy or 0.0) > (own.accuracy or 0.0) + 0.1:
        yield f"{own.lenient_accuracy:.0%} of completions state the right answer, but where it is not read.", settings


def _warm_start(config: Config, solutions: Solutions) -> Advice:
    settings: dict[str, Any] = {"warm_start.steps": _WARM_STEPS}
    if not solutions.have_room_for_working:
        settings |= {"prompt.style": "think", "rollout.max_tokens": max(256, config.rollout.max_tokens)}
    if solutions.exist:
        return "Start with worked examples. They are far quicker from zero than hints or distillation.", settings
    key = "task.solution_column" if config.task.parts[0].data else "task.solution_writer"
    return f"Start with worked examples: give them with {key}, or name a teacher.model that can write them.", settings


def _other_level(config: Config, levels: Sequence[Measurement]) -> Iterator[Advice]:
    best = max(levels, key=lambda each: each.mixed or 0.0, default=None)
    if best and (best.mixed or 0.0) >= _ENOUGH:
        settings: dict[str, Any] = {"task.params": best.params}
        if config.task.curriculum:
            settings["task.curriculum"] = False
        yield f"Level {best.level} has groups to learn from.", {} if config.task.mix else settings


def _more_room(config: Config, own: Measurement) -> Iterator[Advice]:
    if (own.truncated or 0.0) > 0.3:
        tokens = config.rollout.max_tokens
        settings = {"rollout.max_tokens": 2 * tokens, "model.max_seq_length": config.model.max_seq_length + tokens}
        yield f"{own.truncated:.0%} of completions are cut off, and may need more room.", settings


def _measure_level(
    worker: RolloutWorker, task: Task, gym: Gym, level: int, params: dict[str, Any], size: int
) -> Measurement:
    config = task.config.model_copy(update={"params": params, "curriculum": False, "rewards": []})
    at_level = GymTask(config, gym, worker.renderer.config.train.seed)
    try:
        return _measure(worker, at_level, size, level)
    except UserError as error:  # a level may have too few problems, or be too slow to generate
        log.warning("Level %d is left out. %s", level, error)
        return Measurement(task.name, level, params, 0)


def _measure(worker: RolloutWorker, task: Task, size: int, level: int | None = None) -> Measurement:
    renderer = worker.renderer
    config = renderer.config
    problems = [task.next_problem() for _ in range(min(size, task.epoch_size or size))]
    if level is None:
        renderer.render_fitting(problems)  # raises what training would
    log.info("Probing %s%s.", task.name, "" if level is None else f" at level {level}")
    prompts = [prompt for prompt in map(renderer.render, problems) if renderer.fits(prompt)]
    seed = derive_seed(config.train.seed, "probe", level)
    sampling = renderer.sampling(config.rollout.num_generations, config.rollout.temperature, seed)
    groups = worker.rollout(prompts, sampling)
    metrics = training_metrics(groups)
    rates = {name: metrics.get(name) for name in ("accuracy", "lenient_accuracy", "signal", "truncated", "format")}
    if "accuracy" in metrics:
        rates["pass_at_k"] = fmean(True in _verdicts(group) for group in groups)
        rates["mixed"] = fmean(len(_verdicts(group)) > 1 for group in groups)
    return Measurement(task.name, level, dict(task.config.params), len(groups), **rates)


def _verdicts(group: Group) -> set[bool | None]:
    return {trajectory.score.correct for trajectory in group.trajectories}
