"""A stand-alone evaluation: of a bare model, an adapter, a checkpoint or a full fine-tune."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastgrpo import backends, runs
from fastgrpo.backends.hub import locate_model
from fastgrpo.config import Config, load_config
from fastgrpo.config.layers import Reference
from fastgrpo.errors import UserError
from fastgrpo.evaluation.harness import Exam, Examiner, run_exams
from fastgrpo.evaluation.results import EvalResult, summarise
from fastgrpo.evaluation.suites import Suite, load_suite
from fastgrpo.gym import Gym
from fastgrpo.problems.mix import open_mix
from fastgrpo.problems.prompts import Renderer
from fastgrpo.problems.task import Task
from fastgrpo.rewards.scorer import Scorer
from fastgrpo.textfiles import read_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    config: Config
    weights: Path | None
    """The trained adapter or model. None for a bare model."""
    run: runs.RunFolder | None
    suite: Suite | None
    size: int | None

    @contextmanager
    def open_exams(self) -> Iterator[tuple[Mapping[str, Task], list[Exam]]]:
        if self.suite:
            with Gym() as gym:
                tasks, exams = self.suite.open(gym, self.size)
                yield {task.name: task for task in tasks}, exams
            return
        # A run that turned evaluation off can still be evaluated afterwards.
        size = self.config.eval.size or type(self.config.eval)().size
        with open_mix(self.config) as mix:
            yield mix.tasks, [Exam(name, task.held_out("eval", size)) for name, task in mix.tasks.items()]


def plan_evaluation(
    adapter: Path | None, task: Reference | None, suite: str | Path | None, settings: Mapping[str, Any]
) -> Plan:
    if task is not None and suite is not None:
        raise UserError("Give --task or --suite, not both.")
    if settings.get("eval.size") == 0:
        raise UserError("--size should be at least 1.")
    weights = runs.find_weights(adapter) if adapter else None
    run = runs.run_of(weights) if weights else None
    if weights and weights != adapter:
        log.info("Using the newest run, %s.", weights)
    if weights and not run and "model.name" not in settings:
        settings = {"model.name": _base_model(weights), **settings}
    start = run.config if run else None
    if suite is None:
        return Plan(load_config(start, task, settings), weights, run, None, None)
    loaded = load_suite(suite)
    settings = {**loaded.settings(), **settings}
    max_tokens = load_config(start, None, {**settings, "model.max_seq_length": 2**31}).rollout.max_tokens
    config = load_config(
        start, None, {"model.max_seq_length": loaded.max_prompt_tokens + max_tokens, **settings}
    )
    return Plan(config, weights, run, loaded, settings.get("eval.size"))


def run_evaluation(plan: Plan, output: Path | None = None) -> EvalResult:
    config, weights = plan.config, plan.weights
    parent = output or (plan.run.path if plan.run else Path("outputs")) / "evals"
    runs.check_writable(parent)
    backends.check_requirements(config, training=False)
    with plan.open_exams() as (tasks, exams):
        revision = locate_model(config.model.name)
        tokenizer = backends.load_tokenizer(config.model)
        renderer, scorer = Renderer(config, tokenizer), Scorer(tasks, config.prompt.style, tokenizer.decode)
        for exam in exams:
            renderer.render_fitting(exam.problems)
        folder = _open_results(parent / _fingerprint(plan, exams, revision))
        outcomes = {}
        for loaded, adapter, policies in _models(config, weights):
            with closing(backends.load_backend(loaded, tokenizer, adapter=adapter)) as backend:
                examiner = Examiner(config, renderer, backend, scorer)
                outcomes |= {
                    policy: run_exams(examiner, exams, policy, folder.eval_problems) for policy in policies
                }
    questions = plan.run.training_questions() if plan.run else None
    result = summarise(exams, outcomes["base"], outcomes.get("trained"), questions)
    result.save(folder.evaluation)
    log.info("Each problem's results are in %s.", folder.eval_problems)
    return result


def _models(config: Config, weights: Path | None) -> list[tuple[Config, Path | None, list[str]]]:
    """What to load, one after the other: a config, an adapter, and the policies that the pair provides."""
    if weights is None:
        return [(config, None, ["base"])]
    if runs.is_adapter(weights):
        return [(config, weights, ["base", "trained"])]
    tuned = config.model_copy(update={"model": config.model.model_copy(update={"name": str(weights)})})
    return [(config, None, ["base"]), (tuned, None, ["trained"])]


def _base_model(weights: Path) -> str:
    if not runs.is_adapter(weights):
        raise UserError(f"{weights} is a whole model with no record of its base. Evaluate it with --model.")
    path = weights / "adapter_config.json"
    try:
        name = json.loads(read_text(path))["base_model_name_or_path"]
    except (json.JSONDecodeError, KeyError, TypeError):
        name = None
    if not name:
        raise UserError(f"{path} does not name a base model. Give it with --set model.name=NAME.")
    return name


def _fingerprint(plan: Plan, exams: Sequence[Exam], revision: str | None) -> str:
    """Differs whenever the results could, so that an evaluation resumes only from its own."""
    folders = [
        folder for folder in (plan.weights, Path(plan.config.model.name)) if folder and folder.is_dir()
    ]
    weights = [
        file
        for folder in folders
        for file in sorted(folder.iterdir())
        if file.suffix in (".safetensors", ".bin")
    ]
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in weights]
    questions = [(exam.name, [problem.question for problem in exam.problems]) for exam in exams]
    return hashlib.sha256(
        json.dumps([plan.config.resolved(), revision, stamps, questions]).encode()
    ).hexdigest()[:12]


def _open_results(path: Path) -> runs.RunFolder:
    """An interrupted evaluation goes on; a finished one is measured again."""
    folder = runs.RunFolder(path)
    path.mkdir(parents=True, exist_ok=True)
    if folder.evaluation.exists():
        folder.evaluation.unlink()
        folder.eval_problems.unlink(missing_ok=True)
    elif folder.eval_problems.exists():
        log.info("Going on from the interrupted evaluation in %s.", path)
    return folder
