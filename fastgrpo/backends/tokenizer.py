"""A model's tokenizer and chat template, and the tokens at which the model stops."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from fastgrpo.backends.hub import download, explaining, loadable
from fastgrpo.config.schema import ModelConfig
from fastgrpo.core.errors import UserError
from fastgrpo.core.records import Sampling

_GENERATION = "generation_config.json"
_AS_TRAINED = "stop_strings_as_trained"


class Tokenizer:
    """The model's own, but for whatever was saved with the trained `weights`: a tokenizer, a template, stop tokens."""

    def __init__(self, name: str, weights: Path | None = None, *, trust_remote_code: bool = False) -> None:
        download(name, "tokenizer_config.json", "tokenizer.json", "chat_template.*", _GENERATION)
        source = loadable(name)
        with explaining(f"the model {name}"):
            config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
            declared = [_generation_config(source) or GenerationConfig.from_model_config(config)]
        self.shape = config.get_text_config()
        """The transformers config of the model's text part."""
        self.max_positions: int | None = getattr(self.shape, "max_position_embeddings", None)
        self.pretrained = base = _load(source, trust_remote_code)
        self.added_tokens: dict[str, int] = {}
        """Those that only the tokenizer of `weights` has, with their ids."""
        if weights and (weights / "tokenizer_config.json").is_file():
            self.pretrained = _load(str(weights), trust_remote_code)
            # A padding token is often added without an embedding, and never reaches the model.
            known = {*base.get_vocab(), self.pretrained.pad_token}
            added = self.pretrained.get_added_vocab()
            self.added_tokens = {text: added[text] for text in added if text not in known}
        if weights:
            own_template = _template_file(str(weights)) if self.pretrained is base else self.pretrained.chat_template
            self.pretrained.chat_template = own_template or base.chat_template
            with explaining(str(weights / _GENERATION)):
                declared += filter(None, [_generation_config(str(weights))])
        self._take_stops(declared)

    def _take_stops(self, declared: Sequence[GenerationConfig]) -> None:
        self._declares_stops = len(declared) > 1
        ids = [self.pretrained.eos_token_id, *(token for each in declared for token in _listed(each.eos_token_id))]
        self.stop_ids = frozenset(token for token in ids if token is not None)
        self.exported_stop_texts = tuple(text for each in declared for text in getattr(each, _AS_TRAINED, ()))
        """Those of the run that the model is an export of. They are for other programs: a run has its own."""
        texts = dict.fromkeys(text for each in declared for text in _listed(each.stop_strings))
        self.stop_texts = tuple(text for text in texts if text not in self.exported_stop_texts)

    @classmethod
    def of(cls, model: ModelConfig, weights: Path | None = None) -> Self:
        weights = weights or (Path(model.adapter) if model.adapter else None)
        return cls(model.name, weights, trust_remote_code=model.trust_remote_code)

    def context(self, model: ModelConfig) -> int:
        """Return `model.max_seq_length`, or the model's own limit if that is lower."""
        return min(model.max_seq_length, self.max_positions or model.max_seq_length)

    def save(self, folder: Path) -> None:
        """Write the tokenizer, and the stops too if they are an adapter's own or the folder holds a whole model."""
        self.pretrained.save_pretrained(folder)
        file = folder / _GENERATION
        if file.exists() or self._declares_stops:
            settings = json.loads(file.read_text()) if file.exists() else {}
            settings["eos_token_id"] = sorted(self.stop_ids)
            stops = {"stop_strings": self.stop_texts + self.exported_stop_texts, _AS_TRAINED: self.exported_stop_texts}
            # transformers drops the keys that it does not know from a file that is marked _from_model_config.
            settings = {key: value for key, value in settings.items() if key not in (*stops, "_from_model_config")}
            settings |= {key: texts for key, texts in stops.items() if texts}
            file.write_text(json.dumps(settings, indent=2) + "\n")

    def decode(self, ids: Sequence[int]) -> str:
        """Only a final stop token is dropped: some models have `<think>` among their special tokens."""
        kept = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self.pretrained.decode(list(kept), clean_up_tokenization_spaces=False)

    def has_stopped(self, ids: Sequence[int], sampling: Sampling) -> bool:
        """Whether the last of `ids` ends the completion."""
        if ids[-1] in sampling.stop_ids:
            return True
        # A stop text spans at most one token per byte.
        return any(text in self.decode(ids[-len(text.encode()) :]) for text in sampling.stop_texts)


class LoadedTokenizer(Tokenizer):
    """Of a tokenizer and a model that a script has loaded."""

    def __init__(self, pretrained: Any, model: Any) -> None:
        self.pretrained, self.added_tokens = pretrained, {}
        self.shape = model.config.get_text_config()
        self.max_positions = getattr(self.shape, "max_position_embeddings", None)
        self._take_stops([model.generation_config])


def _load(source: str, trust_remote_code: bool) -> Any:
    with explaining(f"the tokenizer of {source}"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        tokenizer.chat_template = tokenizer.chat_template or _template_file(source)
    # Given a config alone, transformers may build a tokenizer that knows no text.
    if not tokenizer.encode("1", add_special_tokens=False):
        raise UserError(f"{source} has no tokenizer. Save one there with the tokenizer's save_pretrained.")
    return tokenizer


def _template_file(source: str) -> str | None:
    """A template that lies apart from any tokenizer. Some multimodal checkpoints have only their processor's."""
    if file := _find(source, "chat_template.jinja"):
        return file.read_text(encoding="utf-8")
    file = _find(source, "chat_template.json")
    return json.loads(file.read_bytes())["chat_template"] if file else None


def _generation_config(source: str) -> GenerationConfig | None:
    return GenerationConfig.from_pretrained(source) if _find(source, _GENERATION) else None


def _find(source: str, name: str) -> Path | None:
    """A file of a folder, or one that `download` has fetched."""
    file = Path(source, name) if Path(source).is_dir() else try_to_load_from_cache(source, name)
    return Path(file) if isinstance(file, str | Path) and Path(file).is_file() else None


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
