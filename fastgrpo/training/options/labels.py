"""Makes room for the labels of labelled data. A class whose name is cut off could never be right."""

from collections.abc import Iterable

from fastgrpo import backends
from fastgrpo.config import Config
from fastgrpo.config.sources import Kind
from fastgrpo.core import UserError
from fastgrpo.problems import Task
from fastgrpo.problems.table_task import TableTask
from fastgrpo.rewards.reading import example_completion
from fastgrpo.rollouts import Renderer

_SPARE_TOKENS = 2  # a model may write a space before the label, or split it otherwise
_SHORT_LISTING = 256  # tokens, which the default lengths can spare


def with_room_for_labels(config: Config, tasks: Iterable[Task], tokenizer: "backends.Tokenizer") -> Config:
    """Return the config with lengths that hold the longest label, and a long list of them. The user's own stay."""
    for task in tasks:
        if not (isinstance(task, TableTask) and task.labels.names):
            continue
        renderer = Renderer(config, tokenizer)
        prompt = renderer.render(task.example())
        lengths = {}
        for label in task.labels.names:
            completion = example_completion(label, config.prompt.style, task.config.extract)
            lengths[label] = len(renderer.encode(prompt, completion))
        label, longest = max(lengths.items(), key=lambda item: item[1])
        if longest > config.rollout.max_tokens:
            if _is_chosen(config, "rollout.max_tokens"):
                raise UserError(
                    f"The label '{label}' could never be written. Set rollout.max_tokens={longest} or more."
                )
            config = config.updated("rollout", max_tokens=longest + _SPARE_TOKENS)
        listing = len(renderer.ids(prompt.problem.listing))
        if listing > _SHORT_LISTING and not _is_chosen(config, "model.max_seq_length"):
            config = config.updated("model", max_seq_length=config.model.max_seq_length + listing)
    return config


def _is_chosen(config: Config, key: str) -> bool:
    source = config.origin.sources.get(key)
    return source is not None and source.kind in (Kind.USER, Kind.RUN)
