"""A second model that the student learns from. It reads the student's own token ids, so their tokenizers must agree."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fastgrpo import backends
from fastgrpo.backends.hub import locate_model
from fastgrpo.config import Config
from fastgrpo.core import UserError
from fastgrpo.runs import Weights


def teacher_config(config: Config) -> Config:
    """Return the run's config with the teacher as its model: frozen, and without a vLLM engine of its own."""
    name = config.teacher.model or ""
    weights = Weights(Path(name))
    adapter = None
    if weights.is_adapter:
        adapter = name
        name = weights.base("a merged export as teacher.model")
    config = config.updated("rollout", servers=[])
    return config.updated("model", name=name, adapter=adapter, full_finetuning=False, vllm=False)


def load_teacher_tokenizer(config: Config, student: "backends.Tokenizer") -> "backends.Tokenizer":
    """Load the teacher's tokenizer, and refuse one in which the student's ids would mean other tokens."""
    model = teacher_config(config).model
    locate_model(model.name)
    tokenizer = type(student).of(model)
    own = student.pretrained.get_vocab()
    other = tokenizer.pretrained.get_vocab()
    different = [token for token, number in own.items() if other.get(token) != number]
    if different:
        raise UserError(
            f"teacher.model has another tokenizer than {config.model.name}: {len(different):,} tokens differ, such as "
            f"{min(different, key=own.__getitem__)!r}. Take a teacher of the same family, or put its answers "
            "in a file for task.solution_column."
        )
    if student.has_seen_pictures and not tokenizer.processor.agrees_with(student.processor):
        raise UserError("teacher.model makes other tokens of a picture than the model does. Take one of its family.")
    return tokenizer


@contextmanager
def open_teacher(config: Config, student: "backends.Tokenizer") -> Iterator["backends.Backend"]:
    own = teacher_config(config)
    adapter = Path(own.model.adapter) if own.model.adapter else None
    with closing(backends.load_backend(own, load_teacher_tokenizer(config, student), adapter=adapter)) as teacher:
        yield teacher
