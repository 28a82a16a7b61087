"""Gives the harness the base model as it is published, and then the trained one as `fastgrpo export` merges it."""

import gc
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from transformers import GenerationConfig

from fastgrpo.backends import adapters, hub
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.commands.benchmarks.plan import Plan
from fastgrpo.core import UserError
from fastgrpo.export.plan import Plan as Export
from fastgrpo.export.trained import Trained, fits_f16

log = logging.getLogger(__name__)

EXPORTED = "merged"  # where the commands that reproduce a figure put the export
_PRECISIONS = {"float16": "f16", "bfloat16": "bf16"}
# Those of a model's own decoding settings that the harness leaves in force.
_PENALTIES = ("repetition_penalty", "no_repeat_ngram_size", "suppress_tokens", "bad_words_ids", "num_beams")
_CUT_OFFS = ("top_k", "top_p", "min_p", "typical_p")


class Models:
    """The models of a plan, and the arguments with which the harness's own command loads the same."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._settings = plan.evaluation.config.model
        self._weights = weights = plan.evaluation.weights
        pinned = plan.evaluation.on_its_base()
        self._revision = pinned.revision
        self._base = _absolute(hub.loadable(pinned.config.model.name))
        tokenizer = Tokenizer(self._base, trust_remote_code=self._settings.trust_remote_code)
        if plan.chat_template and not tokenizer.pretrained.chat_template:
            raise UserError(f"{self._settings.name} has no chat template. Leave out --chat-template.")
        if weights and weights.is_adapter and adapters.learns_a_prompt(weights.path):
            raise UserError(f"The adapter in {weights.path} learns a prompt, and the harness needs one that merges.")

        has_gpu = torch.cuda.is_available()
        self.device = "cuda:0" if has_gpu else "cpu"
        self.batch_size = "auto" if has_gpu else "1"
        on_gpu = "float16" if fits_f16(tokenizer.shape) else "bfloat16"  # as an export has it
        self.dtype = plan.dtype or (on_gpu if has_gpu else "float32")  # most processors are slow in 16 bits
        self.export = self._plan_export() if weights and weights.is_adapter else None

    def arguments(self, policy: str) -> dict[str, Any]:
        """Return the harness's `--model_args` for "base" or "trained"."""
        arguments: dict[str, Any] = {"pretrained": self._base}
        if policy == "trained" and self._weights:
            arguments = {"pretrained": EXPORTED if self.export else str(self._weights.path.resolve())}
        elif self._revision:
            arguments = {"pretrained": self._settings.name, "revision": self._revision}
        return arguments | self._options()

    def export_command(self) -> list[str] | None:
        if not (self.export and self.export.adapter):
            return None
        command = ["fastgrpo", "export", str(self.export.adapter.resolve()), "--format", "merged", "--output", EXPORTED]
        if self._plan.names_base:
            command += ["--model", _absolute(self._settings.name)]
        if self.export.precision:
            command += ["--precision", self.export.precision]
        if self.export.config and self.export.config.model.load_in_4bit and not self.export.in_4bit:
            command.append("--original-base")
        if self.export.trust_remote_code:
            command.append("--trust-remote-code")
        return command

    def decoding(self, tasks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return the `--gen_kwargs` under which both models decode as the base does, given the tasks' own settings.

        An export drops its base's penalties, which would pass for a gain or a loss. It also holds the run's stop
        texts, which the harness cannot apply.
        """
        if not tasks:
            return {}
        has_own = hub.find_file(self._base, "generation_config.json")
        own = GenerationConfig.from_pretrained(self._base).to_diff_dict() if has_own else {}
        samples = any(task.get("do_sample", task.get("temperature")) for task in tasks)
        keys = [key for key in _PENALTIES + _CUT_OFFS * samples if not any(key in task for task in tasks)]
        return {key: own[key] for key in keys if key in own} | {"stop_strings": None}

    def load(self) -> Iterator[tuple[str, HFLM]]:
        """Yield each model in turn. An adapter is merged into the weights that are loaded already, where they fit."""
        base = self._load(self._base)
        yield "base", base
        if not self._weights:
            return
        model = base.model.cpu() if self._can_merge_into(base.model) else None
        base._model = None  # the caller still holds the wrapper
        gc.collect()
        torch.cuda.empty_cache()
        if not self.export:
            yield "trained", self._load(str(self._weights.path.resolve()))
            return
        trained = Trained(self.export, model)
        merged = trained.take_merged()
        merged.generation_config.eos_token_id = sorted(trained.tokenizer.stop_ids)
        for parameter in merged.parameters():  # not `to`, which would also round the rotary frequencies
            parameter.data = parameter.data.to(getattr(torch, self.dtype))
        options = self._options() | {"tokenizer": trained.tokenizer.pretrained, "batch_size": self.batch_size}
        yield "trained", HFLM(merged.to(self.device), **options)

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"dtype": self.dtype}
        if self._settings.trust_remote_code:
            options["trust_remote_code"] = True
        if self._plan.chat_template:  # an export's template would add its run's prompt to the harness's
            options["chat_template_args"] = {"prompt_as_trained": False}
        return options

    def _load(self, name: str) -> HFLM:
        hub.download(name, *hub.WEIGHTS)
        with hub.explaining(f"the model {name}"):
            return HFLM(name, device=self.device, batch_size=self.batch_size, **self._options())

    def _can_merge_into(self, model: Any) -> bool:
        """Return whether the harness has loaded the very weights, in the same class, that an export starts from."""
        is_plain = not getattr(model, "is_quantized", False) and type(model).__name__ in (
            model.config.architectures or ()
        )
        return bool(self.export and not self.export.in_4bit and is_plain)

    def _plan_export(self) -> Export:
        assert self._weights
        base = self._settings.name if self._plan.names_base else None
        original_base = not self._settings.load_in_4bit
        precision = _PRECISIONS.get(self.dtype)
        # The run has passed the checks of `fastgrpo eval`, which also decide on the model's code.
        export = Export(self._weights.path, base, "merged", Path(EXPORTED), precision, original_base, True)
        export.trust_remote_code = self._settings.trust_remote_code
        return export


def _absolute(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).exists() else name
