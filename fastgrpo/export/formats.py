"""Writes the trained model in each format. A writer reloads what it wrote and returns the error."""

import logging
import shutil
import subprocess
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import GenerationConfig

from fastgrpo.backends import adapters
from fastgrpo.backends.hub import download, find_file
from fastgrpo.backends.portable.loading import add_saved_adapter
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.core import RunError, UserError, disk, manifest
from fastgrpo.export.fidelity import PROBE
from fastgrpo.export.modelfile import modelfile
from fastgrpo.export.plan import K_QUANTS, Plan
from fastgrpo.export.prompt import RunPrompt
from fastgrpo.export.template import keep_prompt
from fastgrpo.export.trained import Trained
from fastgrpo.gguf import granite, lora
from fastgrpo.gguf.model import pack, unpack

log = logging.getLogger(__name__)

_BESIDES_SAMPLING = ("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens")


def write(plan: Plan, path: Path) -> tuple[float, float | None, str | None]:
    """Write the export to `path`. Returns its error, the effect of training, and a GGUF model's Modelfile."""
    writer = {"merged": _write_merged, "gguf-lora": _write_gguf_lora, "gguf": _write_gguf}[plan.format]
    try:
        trained = Trained(plan)
        if plan.config and plan.format != "gguf-lora":
            keep_prompt(trained.tokenizer, RunPrompt.of(plan.config, plan.run))
        distance = writer(trained, path)
    except UserError as error:  # loading advises on a run's config keys, and an export has flags in their place
        message = str(error).replace("set model.trust_remote_code=true", "add --trust-remote-code")
        raise UserError(message.replace("model.name", "--model")) from error
    except (RunError, OSError):
        raise
    except Exception as error:  # each architecture and each of PEFT's methods has errors of its own
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
        raise RunError(
            f"{plan.adapter or plan.model} cannot be exported as {plan.format} ({cause}). "
            f"Nothing was changed: load it as it is with {'PEFT' if plan.adapter else 'transformers'}."
        ) from error
    recipe = modelfile(plan.output.name, trained.tokenizer, plan.config) if plan.modelfile else None
    return distance, trained.reference.effect, recipe


def _write_merged(trained: Trained, path: Path) -> float:
    model = trained.take_merged()
    # Many checkpoints have sampling settings that transformers loads, and then refuses to save.
    sampling = model.generation_config
    model.generation_config = GenerationConfig()
    if trained.plan.config:  # a run samples without the base's penalties and cut-offs
        sampling = GenerationConfig(**{key: getattr(sampling, key) for key in _BESIDES_SAMPLING})
    try:
        model.save_pretrained(path)
    except SafetensorError as error:  # a full disk
        raise OSError(str(error)) from error
    sampling.to_json_file(path / "generation_config.json")
    trained.tokenizer.save(path)
    if model.config.get_text_config() is not model.config:
        _copy_processor(trained.location, path)
        if trained.plan.adapter:  # a run on pictures has saved its own, with the size at which it saw them
            _copy_processor(str(trained.plan.adapter), path)
    del model
    manifest.write(path / manifest.EXPORT)
    return _check_folder(trained, path, trained.precision)


def _write_gguf_lora(trained: Trained, path: Path) -> float:
    model = trained.take()
    precision = trained.plan.precision or "f32"
    lora.write_adapter(model, path, precision)
    _check_base_suffices(trained, model)
    if trained.plan.in_4bit:
        log.warning(
            "This adapter was trained on bitsandbytes' 4-bit weights, and a GGUF base is rounded otherwise. "
            "--format gguf keeps the very weights that it was trained on."
        )
    base = model.unload()
    vars(base).pop("peft_config", None)
    with disk.scratch_folder(path.parent) as folder:
        lora.unpack_adapter(path, base.config, folder)
        return trained.reference.check(add_saved_adapter(base, folder, trainable=False), precision)


def _write_gguf(trained: Trained, path: Path) -> float:
    name = trained.plan.output.stem
    model = granite.as_llama(trained.take_merged()) if trained.becomes_llama else trained.take_merged()
    # Quantising has no bound on its error, so the conversion is first proved in 16 bits.
    exact = trained.precision if trained.precision in ("f16", "bf16") else "f16"
    tokenizer = trained.tokenizer
    stops = [*tokenizer.stop_texts, *tokenizer.exported_stop_texts]
    if stops:
        log.info("A GGUF file has no place for stop texts, so give llama.cpp %s. The Modelfile has them.", stops)
    pack(model, tokenizer.pretrained, tokenizer.stop_ids, path, exact, name)
    if trained.precision == "q8_0":
        _check_gguf(trained, path, exact)
        pack(model, tokenizer.pretrained, tokenizer.stop_ids, path, trained.precision, name)
    del model
    if trained.precision in K_QUANTS:
        _check_gguf(trained, path, exact)
        log.info("Quantising to %s.", trained.precision)
        with disk.staged(path, large=True) as quantised:
            command = ["llama-quantize", str(path), str(quantised), trained.precision.upper()]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if done.returncode:
                raise RunError(f"llama-quantize failed with status {done.returncode}:\n{done.stderr[-800:].strip()}")
    return _check_gguf(trained, path, trained.precision)


def _check_base_suffices(trained: Trained, model: Any) -> None:
    """Refuse or warn of what a GGUF adapter cannot hold: its own tokens, embeddings, template and prompt."""
    plan = trained.plan
    own = trained.tokenizer
    assert plan.adapter
    if own.added_tokens or adapters.saved_embeddings(model, plan.adapter):
        raise UserError("A GGUF adapter cannot hold this one's own tokens or embeddings. Use --format gguf.")
    base = Tokenizer(trained.location, trust_remote_code=plan.trust_remote_code)
    if (own.pretrained.chat_template, own.stop_ids) != (base.pretrained.chat_template, base.stop_ids):
        log.warning("A GGUF adapter cannot hold this one's own chat template and stop tokens. --format gguf does.")
    elif plan.config:
        log.info("A GGUF adapter holds no prompt, so send the run's own, and its stop texts. --format gguf holds it.")


def _copy_processor(base: str, folder: Path) -> None:
    """Copy the processor's configs, without which vLLM does not start a vision-language model, even for text."""
    for name in manifest.PROCESSOR_FILES:
        file = download(base, name) or find_file(base, name)
        if file:
            shutil.copyfile(file, folder / name)


def _check_gguf(trained: Trained, path: Path, precision: str) -> float:
    with disk.scratch_folder(path.parent) as folder:
        unpack(path, folder)
        return _check_folder(trained, folder, precision)


def _check_folder(trained: Trained, folder: Path, precision: str) -> float:
    tokenizer = Tokenizer(str(folder), trust_remote_code=trained.plan.trust_remote_code)
    if tokenizer.pretrained(PROBE)["input_ids"] != trained.reference.ids:
        log.warning("The exported tokenizer splits some text differently from the one that was trained with.")
    return trained.reference.check(trained.load(folder), precision)
