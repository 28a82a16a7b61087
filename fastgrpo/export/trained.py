"""Loads the trained model on the CPU, as training had it, and merges its adapter."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from fastgrpo.backends import adapters, hub
from fastgrpo.backends.base import check_vocabulary
from fastgrpo.backends.portable.loading import add_saved_adapter, load_pretrained
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.core import RunError, UserError, hardware
from fastgrpo.export.fidelity import PROBE, Reference, probe_logits
from fastgrpo.export.plan import Plan
from fastgrpo.gguf import granite, layout, vocabulary

log = logging.getLogger(__name__)


class Trained:
    """The trained model, its tokenizer, and the logits that its export must reproduce."""

    def __init__(self, plan: Plan, base: Any = None) -> None:
        """`base` is the adapter's base model, on the CPU, if the caller has loaded it already."""
        self.plan = plan
        if plan.adapter and adapters.learns_a_prompt(plan.adapter):
            raise UserError(f"The adapter in {plan.adapter} learns a prompt, which no export holds. Load it with PEFT.")
        name, _ = hub.resolve_model(plan.model, plan.revision if plan.adapter else None)
        self.location = hub.loadable(name)
        self.tokenizer = Tokenizer(self.location, plan.adapter, trust_remote_code=plan.trust_remote_code)
        # Not the tokenizer's shape, which is only the text part of a vision-language model's config.
        self._shape = AutoConfig.from_pretrained(self.location, trust_remote_code=plan.trust_remote_code)
        self.becomes_llama = plan.format == "gguf" and granite.is_dense(self._shape)
        if plan.format != "merged":
            self._check_fit_for_gguf()
        self.precision = plan.precision or ("f16" if fits_f16(self._shape) or self.becomes_llama else "bf16")
        self.dtype = torch.bfloat16 if self.precision == "bf16" else torch.float16

        log.info("Loading %s.", plan.model)
        ids = self.tokenizer.pretrained(PROBE)["input_ids"]
        before = None if plan.adapter else self._initial_logits(ids)
        self._model = self._load_base() if base is None else base
        if plan.adapter:
            adapters.fit_embeddings(self._model, plan.adapter)
            check_vocabulary(self.tokenizer, len(self._model.get_input_embeddings().weight))
            if adapters.saved_embeddings(self._model, plan.adapter):  # or loading would round them as the base is
                self._model.get_input_embeddings().float()
                self._model.get_output_embeddings().float()
            before = probe_logits(self._model, ids)
            self._model = add_saved_adapter(self._model, plan.adapter, trainable=False)
        self.reference = Reference(ids, probe_logits(self._model, ids), before)
        if self.reference.effect == 0:
            log.warning("Training changed nothing: the export acts like the base model.")

    def load(self, location: str | Path, dtype: torch.dtype | str = "auto", **options: Any) -> Any:
        return load_pretrained(location, dtype, "cpu", trust_remote_code=self.plan.trust_remote_code, **options)

    def take(self) -> Any:
        """Hand the model over, so that its memory is free once the caller has done with it."""
        model, self._model = self._model, None
        return model

    def take_merged(self) -> Any:
        """Hand the model over in the export's dtype, with its adapter added to its weights."""
        model = self.take()
        if not self.plan.adapter:
            return model.to(self.dtype)
        # The update stays in float32 until it is added, so that the sum is rounded once.
        for name, parameter in model.named_parameters():
            if "lora_" not in name:
                parameter.data = parameter.data.to(self.dtype)
        return _merge(model)

    def _check_fit_for_gguf(self) -> None:
        if granite.is_dense(self._shape) and not self.becomes_llama:
            raise UserError("A Granite model can be written as GGUF only as a whole. Use --format gguf.")
        try:
            layout.check_supported(granite.llama_shape(self._shape) if self.becomes_llama else self._shape)
            if self.plan.format == "gguf":
                vocabulary.check_supported(self.tokenizer.pretrained)
        except UserError as error:
            raise UserError(f"{error} {layout.REMEDY}") from error

    def _initial_logits(self, ids: list[int]) -> torch.Tensor | None:
        """Return the logits of the model that a full fine-tune started from, if it can still be loaded."""
        if not self.plan.config:
            return None
        try:
            start, _ = hub.resolve_model(self.plan.config.model.name, self.plan.revision)
            return probe_logits(self.load(hub.loadable(start)), ids)
        except (UserError, RunError):
            log.warning("%s cannot be loaded, so the effect of training is not measured.", self.plan.config.model.name)
            return None

    def _load_base(self) -> Any:
        stored = getattr(self._shape, "quantization_config", None)
        if stored and stored.get("quant_method") != "bitsandbytes":
            raise UserError(f"{self.plan.model} is quantised. Give its 16-bit original with --model.")
        hub.download(self.location, *hub.WEIGHTS)
        as_text = bool(self.plan.adapter and adapters.is_for_text_class(self.plan.adapter))
        if not (stored or self.plan.in_4bit):
            return self.load(self.location, as_text=as_text)
        if not hardware.is_installed("bitsandbytes"):
            raise UserError("The base was in 4-bit, which needs bitsandbytes. Install the 4bit extra.")
        # An adapter has learnt to work with the rounded weights, so those are its true base.
        log.info("The base was in 4-bit, so its weights are rounded in the same way.")
        model = self.load(self.location, self.dtype, in_4bit=not stored, as_text=as_text).dequantize()
        if stored:  # saving would try to undo the unpacking of the stored weights, and cannot
            model._weight_conversions = None
        return model


def fits_f16(shape: Any) -> bool:
    """Return whether the family is known not to overflow in float16, which keeps three more bits of a small update."""
    return shape.model_type in (*layout.ARCHITECTURES, "idefics3")


def _merge(adapted: Any) -> Any:
    """Add the adapter to the weights. A head that is tied to the embeddings parts from them if their updates differ."""
    head, embeddings = adapted.get_output_embeddings(), adapted.get_input_embeddings()
    is_tied = getattr(adapted.config, "tie_word_embeddings", False)
    # PEFT wraps the layers that it adapts, so a layer with no children is left as it is.
    if not (is_tied and any([*head.children(), *embeddings.children()])):
        return adapted.merge_and_unload()
    for layer in head.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(layer.weight.data.clone(), requires_grad=False)
    model = adapted.merge_and_unload()
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied = torch.equal(head.weight, embeddings.weight)
    if is_tied:
        head.weight = embeddings.weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    return model
