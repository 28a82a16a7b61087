"""A model's tokenizer and chat template, and the tokens at which the model stops."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from fastgrpo.backends.hub import download, explaining, find_file, loadable
from fastgrpo.backends.processor import Processor, check_takes_pictures, image_token_ids
from fastgrpo.config import ModelConfig
from fastgrpo.core import UserError
from fastgrpo.core.manifest import PROCESSOR_FILES
from fastgrpo.core.records import Sampling

_GENERATION = "generation_config.json"
_AS_TRAINED = "stop_strings_as_trained"


class Tokenizer:
    """A model's tokenizer, template and stop tokens. Any that were saved with the trained `weights` come first."""

    def __init__(
        self, name: str, weights: Path | None = None, *, trust_remote_code: bool = False, image_size: int | None = None
    ) -> None:
        download(name, "tokenizer_config.json", "tokenizer.json", "chat_template.*", _GENERATION)
        source = loadable(name)
        with explaining(f"the model {name}"):
            config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
            generation = GenerationConfig.from_pretrained(source) if find_file(source, _GENERATION) else None
            declared = [generation or GenerationConfig.from_model_config(config)]
        has_own_processor = weights and any((weights / name).is_file() for name in PROCESSOR_FILES)
        self._source = str(weights) if has_own_processor else source
        self._config, self._image_size = config, image_size
        self.shape = config.get_text_config()  # the transformers config of the model's text part
        self.max_positions: int | None = getattr(self.shape, "max_position_embeddings", None)
        base = _load(source, trust_remote_code)
        self.pretrained = base
        self.added_tokens: dict[str, int] = {}  # those that only the tokenizer of `weights` has, with their ids
        if weights and (weights / "tokenizer_config.json").is_file():
            self.pretrained = _load(str(weights), trust_remote_code)
            # A padding token is often added without an embedding, and never reaches the model.
            known = {*base.get_vocab(), self.pretrained.pad_token}
            added = self.pretrained.get_added_vocab()
            self.added_tokens = {text: added[text] for text in added if text not in known}
        if weights:
            own_template = _template_file(str(weights)) if self.pretrained is base else self.pretrained.chat_template
            self.pretrained.chat_template = own_template or base.chat_template
        if weights and find_file(str(weights), _GENERATION):
            with explaining(str(weights / _GENERATION)):
                declared.append(GenerationConfig.from_pretrained(str(weights)))
        self._read_stops(declared)

    def _read_stops(self, declared: Sequence[GenerationConfig]) -> None:
        self._weights_declare_stops = len(declared) > 1
        ids = [self.pretrained.eos_token_id]
        texts: list[str] = []
        exported: list[str] = []
        for generation in declared:
            ids += _listed(generation.eos_token_id)
            texts += _listed(generation.stop_strings or [])
            exported += getattr(generation, _AS_TRAINED, [])
        self.stop_ids = frozenset(token for token in ids if token is not None)
        self.stop_texts = tuple(text for text in dict.fromkeys(texts) if text not in exported)
        self.exported_stop_texts = tuple(exported)
        """The stop texts of the run that the model is an export of. They are for other programs: a run has its own."""

    @classmethod
    def of(cls, model: ModelConfig, weights: Path | None = None) -> Self:
        if not weights and model.adapter:
            weights = Path(model.adapter)
        return cls(model.name, weights, trust_remote_code=model.trust_remote_code, image_size=model.image_size)

    @cached_property
    def processor(self) -> Processor:
        """What turns pictures into tokens. It is loaded for the first picture, so a run on text never has one."""
        return Processor.load(self._source, self._config, self.pretrained, self._image_size)

    @property
    def has_seen_pictures(self) -> bool:
        return "processor" in vars(self)

    @cached_property
    def image_ids(self) -> list[int]:
        """The tokens that mark or stand for pictures. No text may hold one, and none is ever sampled."""
        return image_token_ids(self._config, self.pretrained)

    def save(self, folder: Path) -> None:
        """Write the tokenizer, and the stops too if they are an adapter's own or the folder holds a whole model."""
        if self.has_seen_pictures:
            self.processor.save(folder)
        self.pretrained.save_pretrained(folder)
        file = folder / _GENERATION
        if not (file.exists() or self._weights_declare_stops):
            return
        settings = json.loads(file.read_text()) if file.exists() else {}
        settings.pop("_from_model_config", None)  # with this mark, transformers drops the keys that it does not know
        settings["eos_token_id"] = sorted(self.stop_ids)
        stops = {"stop_strings": self.stop_texts + self.exported_stop_texts, _AS_TRAINED: self.exported_stop_texts}
        for key, texts in stops.items():
            settings.pop(key, None)
            if texts:
                settings[key] = texts
        file.write_text(json.dumps(settings, indent=2) + "\n")

    def decode(self, ids: Sequence[int]) -> str:
        """Decode all but a final stop token. Other special tokens stay: some models have `<think>` among them."""
        kept = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self.pretrained.decode(list(kept), clean_up_tokenization_spaces=False)

    def has_stopped(self, ids: Sequence[int], sampling: Sampling) -> bool:
        """Return whether the last of `ids` ends the completion."""
        if ids[-1] in sampling.stop_ids:
            return True
        # A stop text spans at most one token per byte.
        return any(text in self.decode(ids[-len(text.encode()) :]) for text in sampling.stop_texts)


class LoadedTokenizer(Tokenizer):
    """Wraps the tokenizer of a model that a script has loaded."""

    def __init__(self, pretrained: Any, model: Any, processor: Any = None) -> None:
        self.pretrained = pretrained
        self._config, self._own_processor = model.config, processor
        self.added_tokens = {}
        self.shape = model.config.get_text_config()
        self.max_positions = getattr(self.shape, "max_position_embeddings", None)
        self._read_stops([model.generation_config])

    @cached_property
    def processor(self) -> Processor:
        check_takes_pictures(self._config)
        if not hasattr(self._own_processor, "image_processor"):
            raise UserError("The dataset has pictures, so processing_class must be the model's processor.")
        return Processor(self._own_processor, self._config)


def _load(source: str, trust_remote_code: bool) -> Any:
    with explaining(f"the tokenizer of {source}"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        tokenizer.chat_template = tokenizer.chat_template or _template_file(source)
    # Given a config alone, transformers may build a tokenizer that knows no text.
    if not tokenizer.encode("1", add_special_tokens=False):
        raise UserError(f"{source} has no tokenizer. Save one there with the tokenizer's save_pretrained.")
    return tokenizer


def _template_file(source: str) -> str | None:
    """Read a template that lies apart from any tokenizer. Some multimodal checkpoints have only their processor's."""
    file = find_file(source, "chat_template.jinja")
    if file:
        return file.read_text(encoding="utf-8")
    file = find_file(source, "chat_template.json")
    return json.loads(file.read_bytes())["chat_template"] if file else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
