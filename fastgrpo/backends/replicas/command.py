"""The `vllm serve` command that suits a run."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoConfig

from fastgrpo.backends import vllm_engine
from fastgrpo.backends.hub import explaining, is_gguf
from fastgrpo.backends.replicas.guard import Guard
from fastgrpo.config import Config
from fastgrpo.core import UserError
from fastgrpo.core.shapes import longer_context

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank


@dataclass(frozen=True)
class ServeCommand:
    variables: dict[str, str]
    arguments: list[str]  # those after `vllm serve`

    def __str__(self) -> str:
        assignments = [f"{name}={value}" for name, value in self.variables.items()]
        return shlex.join([*assignments, "vllm", "serve", *self.arguments])


def serve_command(config: Config, adapter: Path | None, trainable: bool, remedy: str) -> ServeCommand:
    """Return the command, without an address. A model or an adapter that no replica could follow is refused."""
    model = config.model
    if is_gguf(model.name):
        raise UserError(f"A replica would not compute a GGUF file as the trainer does. {remedy}.")
    with explaining(f"the model {model.name}"):
        shape = AutoConfig.from_pretrained(model.name, trust_remote_code=model.trust_remote_code)
    context = longer_context(shape.get_text_config(), model.max_seq_length, config.rollout.room_to_finish)

    # The model's own sampling settings would apply, and the log-probs would ignore the temperature.
    arguments = [model.name, "--generation-config", "vllm", "--logprobs-mode", "processed_logprobs"]
    arguments += ["--max-model-len", "auto" if config.eval.suite else str(context)]  # a suite's prompts may be longer
    if model.dtype in ("float32", "bfloat16", "float16"):
        arguments += ["--dtype", model.dtype]
    if model.load_in_4bit:
        arguments += ["--quantization", "bitsandbytes"]
    if model.trust_remote_code:
        arguments += ["--trust-remote-code"]

    if model.full_finetuning:
        if shape.get_text_config() is not shape:  # its text part is saved under names that vLLM would pass over
            raise UserError(f"A replica cannot follow the full fine-tuning of a vision-language model. {remedy}.")
        arguments += ["--middleware", f"{Guard.__module__}.{Guard.__name__}"]
        return ServeCommand({"VLLM_SERVER_DEV_MODE": "1"}, arguments)

    saved = vllm_engine.check_lora(config, adapter, trainable, remedy)
    rank = saved.get("r", config.lora.rank if trainable else 0)
    if not rank:
        return ServeCommand({}, arguments)
    max_rank = min((allowed for allowed in _RANKS if allowed >= rank), default=rank)
    versions = config.rollout.max_lag + 1  # with fewer places, one version's requests would wait for another's
    arguments += ["--enable-lora", "--max-lora-rank", str(max_rank), "--max-loras", str(versions)]
    return ServeCommand({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}, arguments)
