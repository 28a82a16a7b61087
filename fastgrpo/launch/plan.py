"""Decides what `fastgrpo train --gpus N` starts, and refuses what it can before anything is started."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from fastgrpo.backends.hub import resolve_model
from fastgrpo.backends.replicas.command import ServeCommand, serve_command
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.commands.doctor.memory import count_parameters
from fastgrpo.config import Config
from fastgrpo.config.minutes import without_default_length
from fastgrpo.config.sources import Kind
from fastgrpo.core import UserError, hardware
from fastgrpo.core.hardware import Gpu
from fastgrpo.core.records import Problem
from fastgrpo.evaluation.provenance import digests_of
from fastgrpo.launch.division import Division, divide
from fastgrpo.problems import open_mix, with_epochs_as_steps
from fastgrpo.problems.table_task import TableTask
from fastgrpo.rollouts.label_room import labelled_examples, with_room_for_labels
from fastgrpo.runs import RunFolder, changes, check_starting_adapter, resume

log = logging.getLogger(__name__)

Planner = Callable[[dict[str, Any]], Config]
"""Returns the command's config, given further settings."""

_SOME_SERVER = "http://127.0.0.1"  # the ports are not chosen yet, and the other values only depend on there being one


@dataclass(frozen=True)
class Launch:
    config: Config  # without the addresses of the replicas that are to be started
    division: Division
    cards: list[Gpu]
    serve: ServeCommand | None
    is_finished: bool  # so that there is nothing to start

    def describe(self) -> str:
        lines = ["The cards, and an estimate of their memory:", self.division.table(self.cards)]
        if self.serve:
            lines.append(f"Each replica takes most of its cards' memory for its cache. It starts as:\n{self.serve}")
        if not self.division.fits(_least_memory(self.cards)):
            lines.append("It may not fit. Take more cards, a lower rollout.max_tokens or a smaller model.")
        return "\n".join(lines)


def plan_launch(planner: Planner, output: Path, gpus: int, replicas: int | None, *, restart: bool) -> Launch:
    asked = planner({})
    if asked.rollout.servers and replicas:
        raise UserError("Give --replicas or rollout.servers, not both.")
    folder = RunFolder(output)
    start, has_pictures, labelled = _survey(asked, folder, restart)
    if asked.rollout.servers:
        replicas = 0
    elif has_pictures and replicas is None:
        log.info("Replicas take no pictures, so every card samples and learns.")
        replicas = 0
    source = asked.origin.sources.get("train.shard")
    has_chosen_shard = source is not None and source.kind is Kind.USER

    @cache
    def config_of(has_replicas: bool, shard: bool) -> Config:
        settings: dict[str, Any] = {"rollout.servers": [_SOME_SERVER]} if has_replicas else {}
        if not has_chosen_shard:
            settings["train.shard"] = shard
        if asked.model.backend == "auto":
            settings["model.backend"] = "portable"
        config = planner(settings)
        return with_room_for_labels(config, labelled, Tokenizer.of(config.model)) if labelled else config

    name, _ = resolve_model(asked.model.name, resume.base_revision(folder, asked, start))
    size = count_parameters(config_of(replicas != 0, False).updated("model", name=name))
    cards = hardware.visible_gpus()[:gpus]
    division = divide(config_of, size, gpus, replicas, _least_memory(cards))
    config = config_of(division.replicas > 0, division.shard)
    serve = None
    if division.replicas:
        if config.model.backend == "unsloth":
            raise UserError("Unsloth runs its own vLLM engine. Unset model.backend, or add --replicas 0.")
        adapter = Path(config.model.adapter) if config.model.adapter else None
        serve = serve_command(config.updated("model", name=name), adapter, True, "Add --replicas 0")
        if division.width > 1:
            serve.arguments.extend(["--tensor-parallel-size", str(division.width)])
        config = config.updated("rollout", servers=[])
    return Launch(config, division, cards, serve, start.is_finished)


def _survey(config: Config, folder: RunFolder, restart: bool) -> tuple[resume.Start, bool, list[Problem]]:
    """Return where the run goes on, whether it has pictures, and its `labelled_examples`."""
    folder.check_available()
    check_starting_adapter(config)
    if not restart:
        changes.check_unchanged(folder, config)
    config = without_default_length(config)
    with open_mix(config) as mix:
        config = with_epochs_as_steps(config, mix)
        start = resume.find_start(folder, config, digests_of(config, mix.tasks), restart=restart)
        tables = [task for task in mix.tasks.values() if isinstance(task, TableTask)]
        problems = [task.next_problem() for task in mix.tasks.values()] + [each.first_with_picture() for each in tables]
        return start, any(problem and problem.pictures for problem in problems), labelled_examples(tables)


def _least_memory(cards: list[Gpu]) -> int | None:
    return min((card.free_memory for card in cards if card.free_memory), default=None)
