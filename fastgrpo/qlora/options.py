"""llama-finetune-qlora's flags, as our config."""

import argparse
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from fastgrpo.config import Config, algorithms, load_config
from fastgrpo.config.settings import parse_settings, with_flags
from fastgrpo.core import UserError, disk

log = logging.getLogger(__name__)

# Spellings, type, default, config key and help.
_FLAGS: list[tuple[str, type, Any, str | None, str]] = [
    ("--model -m", str, None, "model.name", "a GGUF file, a transformers folder or a model on the Hub"),
    ("--lora-out", Path, Path("adapter.gguf"), None, "where the GGUF adapter goes"),
    ("--lora", Path, None, None, "a GGUF adapter to start from; it brings its own rank, alpha and targets"),
    ("--lora-rank", int, 16, "lora.rank", "the adapter's rank"),
    ("--lora-alpha", float, 0, "lora.alpha", "the adapter's scale times its rank; 0 takes the rank"),
    ("--lora-targets", str, None, "lora.targets", "tensors to adapt, such as attn_q,ffn_up; else all seven"),
    ("--freeze-layers", int, 0, "lora.freeze_layers", "how many of the first layers get no adapter"),
    ("-c --ctx-size", int, 4096, "model.max_seq_length", "limit of prompt plus completion; 0: the model's"),
    ("-ngl --n-gpu-layers --gpu-layers", str, None, None, "0 keeps to the CPU; else a GPU is used if present"),
    ("-lr --learning-rate", float, 1e-4, "train.learning_rate", "AdamW's constant learning rate"),
    ("--seed -s", int, 42, "train.seed", "seeds the adapter and the sampler"),
    ("--n-gen", int, 8, "rollout.num_generations", "completions for each prompt"),
    ("--n-steps", int, 200, "train.steps", "prompts, each with one update"),
    ("--grpo-temp", float, 0.8, "rollout.temperature", "the sampling temperature"),
    ("--grpo-max-tokens", int, 512, "rollout.max_tokens", "the longest completion"),
    ("--save-every", int, 0, None, "steps between checkpoints; 0 turns them off"),
]
_FLAG_OF_KEY = {key: names.split()[0] for names, _, _, key, _ in _FLAGS if key}
_SWITCHES = {
    "--grpo-mode": "required: there is no other mode",
    "--no-chat-template": "give prompts to the model as they are",
}
_TENSORS = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_output": "o_proj",
    "ffn_gate": "gate_proj",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
}
_DEFAULTS = {
    "model.load_in_4bit": False,  # rounding a GGUF base again would make it another model
    "train.optimizer": "adamw",
    "train.schedule": "constant",
    "train.warmup": 0,
    "train.weight_decay": 0,
    "train.kl_every": 0,
}
_FIXED = {
    "model.adapter": None,
    "model.full_finetuning": False,
    "prompt.style": "none",
    "rollout.prompts_per_step": 1,
    "rollout.max_lag": 0,
    "rollout.steps_ahead": 1,
    "rollout.oversample": 1.0,
    "rollout.dynamic_sampling": 0,
    "rollout.skip_no_signal": False,
    "train.epochs": None,
    "train.save_every": 0,
}


@dataclass(frozen=True)
class Options:
    config: Config
    output: Path
    start: Path | None
    save_every: int

    def checkpoint(self, step: int) -> Path:
        return self.output.with_name(f"{self.output.name.removesuffix('.gguf')}.ckpt{step}.gguf")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}.")


def parser() -> argparse.ArgumentParser:
    flags = _Parser(
        prog="fastgrpo-qlora",
        description="Train a GGUF adapter with GRPO, steered by the QLORA line protocol.",
        epilog="llama.cpp's other flags are accepted, and noted on stderr.",
    )
    for name, text in _SWITCHES.items():
        flags.add_argument(name, action="store_true", help=text)
    for names, kind, default, key, text in _FLAGS:
        shown = text if default is None else f"{text} [{default}]"
        flags.add_argument(*names.split(), type=kind, default=default, help=shown, dest=key, metavar="X")
    flags.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="one of our config keys")
    return flags


def parse_options(arguments: Sequence[str]) -> Options:
    given = parser().parse_args(_known_arguments(arguments))
    if not given.grpo_mode:
        raise UserError("Add --grpo-mode: fastgrpo-qlora does no supervised fine-tuning.")
    if not getattr(given, "model.name"):
        raise UserError("Give the base model with --model.")
    if given.save_every < 0:
        raise UserError("--save-every should not be negative.")
    if given.n_gpu_layers == "0":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    config = _config(given)
    start = given.lora.expanduser() if given.lora else None
    if start and not start.is_file():
        raise UserError(f"--lora: there is no file {start}.")
    output = given.lora_out.expanduser()
    if output.is_dir():
        raise UserError(f"--lora-out should name a file, but {output} is a folder.")
    if output.resolve() == Path(config.model.name).resolve():
        raise UserError("--lora-out would replace the base model.")
    disk.check_writable(output.parent)
    return Options(config, output, start, given.save_every)


def in_flags(message: str) -> str:
    """Replace the config keys in a message, and `fastgrpo`'s --output, by this program's flags."""
    for key, flag in _FLAG_OF_KEY.items():
        message = message.replace(key, flag)
    return message.replace("another --output", "another --lora-out")


def _known_arguments(arguments: Sequence[str]) -> list[str]:
    """Drop the flags that are not ours, since argparse would read llama.cpp's `-ctk` as `-c tk`."""
    with_value = {"--set"}.union(*(names.split() for names, *_ in _FLAGS))
    kept, ignored = [], []
    waiting = iter(arguments)
    for argument in waiting:
        if argument in with_value:
            value = next(waiting, None)
            kept.append(argument if value is None else f"{argument}={value}")
        elif argument in _SWITCHES or argument.partition("=")[0] in with_value:
            kept.append(argument)
        else:
            ignored.append(argument)
    if ignored:
        log.warning("These mean nothing here, and are ignored: %s", " ".join(ignored))
    return kept


def _config(given: argparse.Namespace) -> Config:
    flags = {key: getattr(given, key) for key in _FLAG_OF_KEY}
    flags["lora.alpha"] = flags["lora.alpha"] or flags["lora.rank"]
    if flags["lora.targets"]:
        flags["lora.targets"] = _targets(flags["lora.targets"])
    flags["model.max_seq_length"] = flags["model.max_seq_length"] or 2**31  # lowered to the model's own later
    flags["train.seed"] %= 2**32
    flags["prompt.chat_template"] = not given.no_chat_template
    settings = parse_settings(given.set)
    for key in settings:
        if key in _FIXED or key.partition(".")[0] in ("task", "eval", "tracking", "hub"):
            raise UserError(f"--set {key} cannot be changed under the line protocol.")
    config = load_config(None, {"name": "driver"}, _DEFAULTS | with_flags(flags, settings) | _FIXED)
    if algorithms.resolve(config.train).updates_per_batch != 1:
        raise UserError("The line protocol makes one update for each prompt. Unset train.updates_per_batch.")
    return config


def _targets(listing: str) -> list[str]:
    """Translate tensor names into module names. As in llama.cpp, a part of a name picks every tensor that has it."""
    targets: list[str] = []
    for part in [part.strip() for part in listing.split(",") if part.strip()]:
        found = [ours for theirs, ours in _TENSORS.items() if part in f"{theirs}.weight" or part == ours]
        if not found:
            raise UserError(f"--lora-targets: cannot adapt '{part}'. Choose from: {', '.join(_TENSORS)}.")
        targets += found
    return list(dict.fromkeys(targets))
