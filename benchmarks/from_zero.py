"""`python -m benchmarks.from_zero --teacher RUN`: four ways to learn sums from zero, for the same wall time."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

import fastgrpo
from benchmarks.curriculum import Deadline
from fastgrpo import backends
from fastgrpo.core.textfiles import read_records
from fastgrpo.evaluation.harness import eval_sampling
from fastgrpo.evaluation.plan import plan_evaluation
from fastgrpo.evaluation.summary import problem_metrics
from fastgrpo.rollouts.metrics import means
from fastgrpo.rollouts.worker import RolloutWorker

_RECIPE = "cpu-few-examples"
_SHARED = {"warm_start.examples": None, "rollout.temperature": 1.0, "eval.size": 0, "train.kl_every": 0}
# These start from the base model, so they take the plain CPU recipe's higher rate, and small batches for more steps.
_ONLINE: dict[str, Any] = {"warm_start.steps": 0, "train.steps": 10_000, "train.learning_rate": 3e-4}
_ONLINE |= {"train.schedule": "constant", "train.warmup": 0, "rollout.prompts_per_step": 2}
# A teacher judges every token, and so has no use for large groups.
_SMALL_GROUPS = {"rollout.prompts_per_step": 4, "rollout.num_generations": 2}


def main(
    teacher: Annotated[Path, typer.Option(help=f"A run that has learnt the task of {_RECIPE}.")],
    seed: int = 1,
    warm_steps: int = 20,
) -> None:
    """The warm start runs first, and the time that its steps take is what each of the others gets."""
    methods: dict[str, dict[str, Any]] = {
        "warm start": {"warm_start.steps": warm_steps, "train.steps": 0},
        "GRPO alone": _ONLINE,
        "hints": _ONLINE | {"rollout.hints": True},
        "teacher": _ONLINE | _SMALL_GROUPS | {"teacher.model": str(teacher)},
    }
    budget = 0.0
    for name, settings in methods.items():
        with TemporaryDirectory() as folder:
            settings = _SHARED | settings | {"train.seed": seed}
            run = fastgrpo.train(_RECIPE, output=folder, settings=settings, callbacks=[Deadline(budget)])
            steps = run.metrics or read_records(run.output / "warm_start.jsonl")
            seconds = sum(step["seconds"] for step in steps)
            budget = budget or seconds
            figures = ", ".join(f"{key} {value:.1%}" for key, value in _held_out(run.output).items())
        print(f"seed {seed}, {name}: {len(steps)} steps in {seconds:.0f} s; {figures}", flush=True)


def _held_out(run: Path) -> dict[str, float]:
    """The trained model alone: the base is the same in every run."""
    plan = plan_evaluation(run, None, None, {})
    backend = backends.load_backend(plan.config, backends.load_tokenizer(plan.config.model), adapter=run)
    with plan.open_eval_sets() as (tasks, [eval_set]):
        worker = RolloutWorker.for_tasks(plan.config, tasks, backend)
        prompts = worker.renderer.render_fitting(eval_set.problems)
        metrics = means(problem_metrics(worker.rollout(prompts, eval_sampling(worker.renderer, eval_set.name))))
    return {key: metrics[key] for key in ("accuracy", "lenient_accuracy", "format", "truncated")}


if __name__ == "__main__":
    typer.run(main)
