"""What to export and where, checked before any weights are loaded."""

import shutil
from pathlib import Path

from fastgrpo.config import objects
from fastgrpo.core import UserError, suggest
from fastgrpo.runs import Weights, trust

K_QUANTS = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
PRECISIONS = {"merged": ("f16", "bf16"), "gguf-lora": ("f32", "f16"), "gguf": ("f16", "bf16", "q8_0", *K_QUANTS)}


class Plan:
    """The arguments of `export_model`, checked and resolved against the run that they name."""

    def __init__(
        self,
        source: str | Path | None,
        model: str | Path | None,
        format: str,
        output: Path,
        precision: str | None,
        original_base: bool,
        trust_remote_code: bool,
    ) -> None:
        self.format = format
        self.output = output
        self.precision = precision and precision.lower()
        _check_format(format, self.precision)
        model = None if model is None else str(Path(model).expanduser())
        weights = None if source is None else Weights.find(Path(source).expanduser())
        # With --model, what the run recorded of its base does not apply: its Hub commit, and the trust in its code.
        self.revision = weights.base_revision if weights and not model else None
        run = self.run = weights.run if weights else None
        config = self.config = run.load_config() if run else None
        self.trust_remote_code = trust_remote_code or bool(config and config.model.trust_remote_code and not model)
        if run and config and not trust_remote_code:
            unused = [*trust.SCORING_KEYS]  # the keys whose code an export does not run
            if run.prompt.is_file() and config.task.parts[0].data != objects.SCRIPT_DATA:
                unused += trust.TASK_KEYS
            if model:
                unused.append("model.trust_remote_code")
            trust.check_run(run, config, unused)

        self.adapter = weights.path if weights and weights.is_adapter else None
        if weights and self.adapter:
            model = model or weights.base("--model")
            weights.check_base(model)
        elif weights and model:
            raise UserError(f"{weights.path} is a whole model, so it has no base for --model to replace.")
        elif weights:
            model = str(weights.path)
        if model is None:
            raise UserError("Give the folder of a run to export, or --model.")
        if format == "gguf-lora" and not self.adapter:
            raise UserError(f"{model} is a whole model, with no adapter to export. Use --format gguf.")
        self.model = model  # the adapter's base, or else the whole model to export
        # Whether to round the base as training did.
        self.in_4bit = bool(self.adapter and config and config.model.load_in_4bit and not original_base)

    @property
    def modelfile(self) -> Path | None:
        return self.output.with_suffix(".Modelfile") if self.format == "gguf" else None


def _check_format(format: str, precision: str | None) -> None:
    if format not in PRECISIONS:
        raise UserError(f"There is no --format {format}. {suggest(format, PRECISIONS)}")
    if precision and precision not in PRECISIONS[format]:
        choices = ", ".join(PRECISIONS[format])
        raise UserError(f"--format {format} has no --precision {precision}. Choose from: {choices}.")
    if precision in K_QUANTS and not shutil.which("llama-quantize"):
        raise UserError(f"--precision {precision} needs llama.cpp's llama-quantize on PATH. f16 and q8_0 are built in.")
