"""Measures the base model against the trained one, on the same held-out problems with the same seeds."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fastgrpo.core import derive_seed
from fastgrpo.core.records import Group, Sampling
from fastgrpo.core.textfiles import append_records
from fastgrpo.evaluation.finishing import with_room_to_finish
from fastgrpo.evaluation.provenance import TrainingPrompts
from fastgrpo.evaluation.records import check_same_problems, from_record, recover_groups, to_record
from fastgrpo.evaluation.results import EvalResult
from fastgrpo.evaluation.summary import EvalSet, summarise
from fastgrpo.rollouts import Renderer, RolloutWorker
from fastgrpo.runs import RunFolder, Weights

log = logging.getLogger(__name__)

_BATCH = 512  # completions in one call to the sampler: the most that an interruption can lose


def evaluate(
    policies: Iterable[tuple[str, RolloutWorker]],
    eval_sets: Sequence[EvalSet],
    folder: RunFolder,
    weights: Weights | None,
    training: TrainingPrompts | None,
    skipped: Sequence[str] = (),
) -> EvalResult:
    """Roll each policy out on `eval_sets`, compare them, and save the result in `folder`.

    `policies` yields "base", "warm" or "trained" with its worker, once that policy's weights are loaded.
    It is lazy, so that only one model need be in memory. `weights` are the trained ones, `training` holds
    the prompts that they trained on, and `skipped` names a suite's tasks that were left out.
    """
    groups = {}
    for policy, worker in policies:
        groups[policy] = evaluate_policy(worker, eval_sets, policy, folder.eval_problems)

    result = replace(summarise(eval_sets, groups, training), skipped=list(skipped))
    if weights:
        result = replace(result, step=weights.step, last_step=weights.last_step)
    result.save(folder.evaluation)
    return result


def evaluate_policy(
    worker: RolloutWorker, eval_sets: Sequence[EvalSet], policy: str, saved: Path
) -> dict[str, list[Group]]:
    """Return one policy's scored groups, by task. Each batch goes to `saved`, from which an interruption resumes."""
    renderer = worker.renderer
    batch_size = max(1, _BATCH // renderer.config.eval.samples)
    recovered = recover_groups(saved, policy)
    groups = {}
    for number, eval_set in enumerate(eval_sets, 1):
        task = eval_set.name
        title = f"{task} (task {number} of {len(eval_sets)})" if len(eval_sets) > 1 else task
        prompts = renderer.render_fitting(eval_set.problems)
        done = recovered.get(task, [])
        check_same_problems(done, prompts, saved)

        for start in range(len(done), len(prompts), batch_size):
            batch = prompts[start : start + batch_size]
            span = f"problems {start + 1} to {start + len(batch)} of {len(prompts)}"
            log.info("Evaluating the %s model on %s: %s.", policy, title, span)

            # The base model is the trained one with its adapter switched off.
            sampling = replace(eval_sampling(renderer, task, start), trained=policy != "base")
            sampled = worker.rollout(batch, sampling)
            finished = with_room_to_finish(worker, batch, sampled, sampling)

            records = [to_record(group, policy) for group in finished]
            append_records(saved, records)
            done += map(from_record, records)  # without their tokens, which a large suite has no memory for
        groups[task] = done
    return groups


def eval_sampling(renderer: Renderer, task: str, first_problem: int = 0) -> Sampling:
    """Return how to sample a batch of held-out problems. By default a single sample is greedy."""
    settings = renderer.config.eval
    temperature = settings.temperature
    if temperature is None:
        temperature = 0.0 if settings.samples == 1 else renderer.config.rollout.temperature
    # Every policy gets the same seed, which takes noise out of a gain.
    seed = derive_seed("evaluation", task, first_problem)
    return replace(renderer.sampling(settings.samples, temperature, seed), top_p=settings.top_p)
