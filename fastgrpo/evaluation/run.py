"""Runs a stand-alone evaluation: of a bare model, an adapter, a checkpoint or a full fine-tune."""

import hashlib
import json
import logging
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastgrpo import backends
from fastgrpo.config import Config, yaml_files
from fastgrpo.core import UserError, disk, secrets
from fastgrpo.core.textfiles import write_text
from fastgrpo.evaluation.harness import evaluate
from fastgrpo.evaluation.plan import UNLIMITED, Plan, plan_evaluation
from fastgrpo.evaluation.provenance import TrainingPrompts, digests_of
from fastgrpo.evaluation.report import write_report
from fastgrpo.evaluation.results import EvalResult
from fastgrpo.evaluation.summary import EvalSet
from fastgrpo.rollouts import Renderer, RolloutWorker
from fastgrpo.rollouts.label_room import labelled_examples, with_room_for_labels
from fastgrpo.runs import Checkpoints, Digests, RunFolder, Weights, locked

log = logging.getLogger(__name__)

_RESUMING = "The same command then goes on from the results that were saved."
_MODEL_SUFFIXES = (".safetensors", ".bin", ".gguf", ".json", ".jinja", ".model", ".txt", ".py")


def run_evaluation(plan: Plan, output: Path | None = None) -> EvalResult:
    """Evaluate the plan's weights against their base, in a folder of its own below `output`."""
    weights = plan.weights
    run = weights.run if weights else None
    parent = output or (run or RunFolder(Path("outputs"))).evals
    disk.check_writable(parent)
    backends.check_requirements(plan.config, training=False)
    plan = plan.on_its_base()

    with disk.explaining_disk_errors(parent, _RESUMING), plan.open_eval_sets() as (tasks, asked):
        tokenizer = backends.load_tokenizer(plan.config.model, weights.path if weights else None)
        config = with_room_for_labels(plan.config, labelled_examples(tasks.values()), tokenizer)
        config, eval_sets = _fit_context(Renderer(config, tokenizer), asked, tokenizer.max_positions)
        skipped = [eval_set.name for eval_set in asked if eval_set not in eval_sets]
        digests = digests_of(config, tasks)
        if run and not plan.suite:
            _warn_of_changes(run, config, digests)
        training = TrainingPrompts.of_run(run, tasks) if run else None
        settings = _deciding_settings(plan, config, digests)
        folder = RunFolder(parent / _fingerprint(settings, config, eval_sets))

        def load_policies() -> Generator[tuple[str, RolloutWorker], None, None]:
            for own_config, source, names in _models(config, weights):
                with closing(
                    backends.load_backend(own_config, tokenizer, **source, shared=folder.published)
                ) as backend:
                    if "base" in names:  # not sooner, so that a model that cannot load costs no earlier results
                        _prepare_folder(folder, settings)
                    worker = RolloutWorker.for_tasks(config, tasks, backend)
                    for name in names:
                        yield name, worker

        with locked(folder.path, "evaluating"), closing(load_policies()) as policies:
            result = evaluate(policies, eval_sets, folder, weights, training, skipped)
            write_report([folder], folder.report)
    log.info("Each problem's results, and a report, are in %s.", folder.path)
    return result


def evaluate_run_suite(folder: RunFolder, config: Config) -> bool:
    """Evaluate a finished run on its `eval.suite`. Return False if that was already done."""
    asked = {"suite": config.eval.suite, "size": config.eval.suite_size}
    if folder.suite.exists() and json.loads(folder.suite.read_bytes()).get("asked") == asked:
        return False
    settings: dict[str, Any] = {"eval.size": config.eval.suite_size} if config.eval.suite_size else {}
    settings |= {"rollout.servers": config.rollout.servers}
    # The model is loaded anew, because a suite may need a longer context than training did.
    result = run_evaluation(plan_evaluation(folder.path, None, config.eval.suite, settings, trust_remote_code=True))
    write_text(folder.suite, json.dumps(json.loads(result.to_json()) | {"asked": asked}) + "\n")
    return True


def _fit_context(renderer: Renderer, eval_sets: list[EvalSet], positions: int | None) -> tuple[Config, list[EvalSet]]:
    """Refuse prompts that are too long. A suite instead gets the context it needs, up to the model's `positions`."""
    config = renderer.config
    if config.model.max_seq_length != UNLIMITED:
        for eval_set in eval_sets:
            renderer.render_fitting(eval_set.problems)
        return config, eval_sets
    kept, lengths, refusals = [], [], []
    for eval_set in eval_sets:
        try:
            lengths += [len(prompt.ids) for prompt in renderer.render_fitting(eval_set.problems)]
            kept.append(eval_set)
        except UserError as refusal:
            refusals.append(refusal)
    if not kept:
        raise refusals[0]
    for reason in refusals:
        log.warning("%s The task is left out.", reason)
    # The backend adds the room to finish.
    context = min(max(lengths) + config.rollout.max_tokens, positions or UNLIMITED)
    return config.updated("model", max_seq_length=context), kept


def _warn_of_changes(run: RunFolder, config: Config, digests: Digests) -> None:
    """Warn if the run's own task no longer has the data or the functions that it trained with."""
    recorded = run.digests()
    if not recorded or run.load_config().resolved()["task"] != config.resolved()["task"]:
        return
    for kind, names in (("data", recorded.changed_data(digests)), ("code", recorded.changed_rewards(digests))):
        if names:
            log.warning("The %s of %s has changed since the run. The new is used.", kind, ", ".join(names))


def _deciding_settings(plan: Plan, config: Config, digests: Digests) -> dict[str, Any]:
    """Return the settings that decide the results, as settings.yaml holds them."""
    resolved = config.resolved()
    del resolved["eval"]["suite"], resolved["eval"]["suite_size"]  # these are a training run's
    resolved["rollout"]["servers"] = bool(config.rollout.servers)  # it goes on with other replicas, too
    del resolved["rollout"]["server_timeout"]
    weights = str(plan.weights.path.resolve()) if plan.weights else None
    settings: dict[str, Any] = {"weights": weights, "model_revision": plan.revision}
    settings |= {section: resolved[section] for section in ("model", "prompt", "rollout", "eval")}
    if plan.suite:
        settings["suite"] = secrets.withheld(plan.suite.model_dump(mode="json"))
        settings["extract"] = config.task.extract
    else:
        settings["task"] = resolved["task"]
    settings["digests"] = asdict(digests)
    return settings


def _fingerprint(settings: Mapping[str, Any], config: Config, eval_sets: Sequence[EvalSet]) -> str:
    """Name the evaluation's folder. The name differs whenever the results could, so resuming there is safe."""
    models = [Path(name) for name in (config.model.name, settings["weights"]) if name]
    stamps = []  # in place of a local model's content, which is too large to hash
    for model in models:
        for file in sorted(model.iterdir()) if model.is_dir() else [model]:
            if file.suffix.lower() in _MODEL_SUFFIXES and file.is_file():
                stamps.append((str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns))
    problems = []
    for eval_set in eval_sets:
        problems.append((eval_set.name, [(problem.question, problem.answer) for problem in eval_set.problems]))
    return hashlib.sha256(json.dumps([settings, stamps, problems]).encode()).hexdigest()[:12]


def _prepare_folder(folder: RunFolder, settings: Mapping[str, Any]) -> None:
    """Write the settings. An interrupted evaluation's results are kept, and a finished one's are measured again."""
    write_text(folder.eval_settings, yaml_files.dump(settings))
    if folder.evaluation.exists():
        for file in (folder.eval_problems, folder.report, folder.evaluation):
            file.unlink(missing_ok=True)
    elif folder.eval_problems.exists():
        log.info("Going on from the interrupted evaluation in %s.", folder.path)


def _models(config: Config, weights: Weights | None) -> list[tuple[Config, dict[str, Any], list[str]]]:
    """List what to load, one after the other: a config, trained weights, and the policies that they provide."""
    if weights is None:
        return [(config, {}, ["base"])]
    warm = _warm_weights(weights)
    if weights.is_adapter and not warm:
        return [(config, {"adapter": weights.path}, ["base", "trained"])]
    models: list[tuple[Config, dict[str, Any], list[str]]] = [(config, {}, ["base"])]
    for policy, path in (("warm", warm), ("trained", weights.path)):
        if path and weights.is_adapter:
            models.append((config, {"adapter": path}, [policy]))
        elif path and config.rollout.servers:  # they run the base, and are then given the weights
            models.append((config.updated("model", full_finetuning=True), {"checkpoint": path}, [policy]))
        elif path:
            models.append((config.updated("model", name=str(path)), {}, [policy]))
    return models


def _warm_weights(weights: Weights) -> Path | None:
    """Return the end of the warm start that these weights went on from, if there was one."""
    run = weights.run
    if not run or not run.stored()["warm_start"]["steps"]:
        return None
    found = [checkpoint.path.resolve() for checkpoint in Checkpoints(run, "warm").newest_first()]
    if not found:
        log.warning("The run's warm start is no longer in %s, so its share of the gain is unknown.", run.checkpoints)
        return None
    return None if weights.path.resolve() in found else found[0]
