"""What to export and where, checked before any weights are loaded."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from fastgrpo.config import Config, objects
from fastgrpo.core.errors import UserError, suggest
from fastgrpo.runs import trust
from fastgrpo.runs.weights import Weights

K_QUANTS = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
PRECISIONS = {"merged": ("f16", "bf16"), "gguf-lora": ("f32", "f16"), "gguf": ("f16", "bf16", "q8_0", *K_QUANTS)}


@dataclass(frozen=True)
class Plan:
    format: str
    precision: str | None
    output: Path
    model: str
    """The adapter's base, or else the whole model to export."""
    adapter: Path | None
    in_4bit: bool
    """Whether to round the base as training did."""
    revision: str | None
    """The Hub commit of the base that the run trained on. None if --model names another base."""
    trust_remote_code: bool
    config: Config | None
    """The config of the run that the weights came from."""

    @property
    def modelfile(self) -> Path | None:
        return self.output.with_suffix(".Modelfile") if self.format == "gguf" else None


def plan_export(
    source: str | Path | None,
    model: str | Path | None,
    format: str,
    output: Path,
    precision: str | None,
    original_base: bool,
    trust_remote_code: bool,
) -> Plan:
    precision = precision and precision.lower()
    _check_format(format, precision)
    model = None if model is None else str(Path(model).expanduser())
    weights = None if source is None else Weights.find(Path(source).expanduser())
    is_replaced = model is not None  # what the run recorded of its base then no longer applies
    revision = weights.base_revision if weights and not is_replaced else None
    run = weights.run if weights else None
    config = run.load_config() if run else None
    if run and config and not trust_remote_code:
        unused = [*trust.SCORING_KEYS]  # the keys whose code an export does not run
        if run.prompt.is_file() and config.task.parts[0].data != objects.SCRIPT_DATA:
            unused += trust.TASK_KEYS
        if is_replaced:
            unused.append("model.trust_remote_code")
        trust.check_run(run, config, unused)
    adapter = None
    if weights and weights.is_adapter:
        adapter = weights.path
        model = model or weights.base("--model")
        weights.check_base(model)
    elif weights and model:
        raise UserError(f"{weights.path} is a whole model, so it has no base for --model to replace.")
    elif weights:
        model = str(weights.path)
    if model is None:
        raise UserError("Give the folder of a run to export, or --model.")
    if format == "gguf-lora" and adapter is None:
        raise UserError(f"{model} is a whole model, with no adapter to export. Use --format gguf.")
    in_4bit = bool(adapter and config and config.model.load_in_4bit and not original_base)
    is_trusted = trust_remote_code or bool(config and config.model.trust_remote_code and not is_replaced)
    return Plan(format, precision, output, model, adapter, in_4bit, revision, is_trusted, config)


def _check_format(format: str, precision: str | None) -> None:
    if format not in PRECISIONS:
        raise UserError(f"There is no --format {format}. {suggest(format, PRECISIONS)}")
    if precision and precision not in PRECISIONS[format]:
        choices = ", ".join(PRECISIONS[format])
        raise UserError(f"--format {format} has no --precision {precision}. Choose from: {choices}.")
    if precision in K_QUANTS and not shutil.which("llama-quantize"):
        raise UserError(f"--precision {precision} needs llama.cpp's llama-quantize on PATH. f16 and q8_0 are built in.")
