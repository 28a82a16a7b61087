"""Makes room for the labels of labelled data. A class whose name is cut off could never be right."""

import logging
from collections.abc import Iterable

from fastgrpo import backends
from fastgrpo.config import Config, ModelConfig
from fastgrpo.config.sources import Kind
from fastgrpo.core.records import Problem
from fastgrpo.problems import Task
from fastgrpo.problems.table_task import TableTask
from fastgrpo.rewards.reading import example_completion
from fastgrpo.rollouts.prompts import Renderer

log = logging.getLogger(__name__)

_SPARE_TOKENS = 2  # a model may write a space before the label, or split it otherwise
_SHORT_LISTING = 256  # tokens, which the default length can spare
_DEFAULT_LENGTH = ModelConfig.model_fields["max_seq_length"].default


def labelled_examples(tasks: Iterable[Task]) -> list[Problem]:
    """Return a problem of each task that has labels."""
    return [task.example() for task in tasks if isinstance(task, TableTask) and task.labels.names]


def with_room_for_labels(config: Config, examples: Iterable[Problem], tokenizer: "backends.Tokenizer") -> Config:
    """Return the config with lengths that hold the longest label, and a long list of them. The user's own stay."""
    extracts = {part.title: part.extract for part in config.task.parts}
    for problem in examples:
        renderer = Renderer(config, tokenizer)
        prompt = renderer.render(problem)
        lengths = {}
        for label in problem.labels:
            completion = example_completion(label, config.prompt.style, extracts[problem.task])
            lengths[label] = len(renderer.encode(prompt, completion))
        label, longest = max(lengths.items(), key=lambda item: item[1])
        is_cut_off = longest > config.rollout.max_tokens
        if is_cut_off and _is_chosen(config, "rollout.max_tokens"):
            log.warning("The label '%s' is cut off, and can never be right. Set rollout.max_tokens=%d.", label, longest)
        elif is_cut_off:
            config = config.updated("rollout", max_tokens=longest + _SPARE_TOKENS)
        listing = len(renderer.ids(problem.listing))
        if listing > _SHORT_LISTING and not _is_chosen(config, "model.max_seq_length"):
            config = config.updated("model", max_seq_length=max(config.model.max_seq_length, _DEFAULT_LENGTH + listing))
    return config


def _is_chosen(config: Config, key: str) -> bool:
    source = config.origin.sources.get(key)
    return source is not None and source.kind in (Kind.USER, Kind.RUN)
