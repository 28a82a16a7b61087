"""An export from start to end: check, write aside, reload and compare, then move into place."""

import operator
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastgrpo.backends.hub import locate_model
from fastgrpo.core import console, disk, hardware, manifest
from fastgrpo.core.errors import RunError
from fastgrpo.core.textfiles import write_text
from fastgrpo.export import destination
from fastgrpo.export.plan import Plan, plan_export
from fastgrpo.export.process import call_in_fresh_process


@dataclass(frozen=True)
class ExportResult:
    output: Path
    modelfile: Path | None
    """The file for Ollama, beside a GGUF model."""
    error: float
    """How far the reloaded export's logits are from the trained model's, relative to their spread."""
    effect: float | None
    """How far training moved the logits, on the same scale. None without an adapter."""

    def __str__(self) -> str:
        written = " and ".join(str(path) for path in (self.output, self.modelfile) if path)
        effect = "" if self.effect is None else f"; training moved them by {self.effect:.2%}"
        return f"Wrote {written}\nReloaded, its logits are off by {self.error:.2%}{effect}."


def export_model(
    source: str | Path | None = None,
    *,
    format: str,
    output: str | Path,
    model: str | Path | None = None,
    precision: str | None = None,
    original_base: bool = False,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> ExportResult:
    """Export the run, checkpoint or adapter in `source` as "merged", "gguf-lora" or "gguf".

    The arguments are those of `fastgrpo export`. Raises `UserError` for a mistake in the input, and
    `RunError` when the export would not act like the trained model; nothing is written in either case.
    """
    output = Path(output).expanduser()
    with console.logs_on_stderr():
        plan = plan_export(source, model, format, output, precision, original_base, trust_remote_code)
        destination.check(plan, overwrite)
        locate_model(plan.model)  # before the slow imports
        target = plan.output.resolve()  # through a link, to the folder or file that the user means
        try:
            with disk.provisional_folder(target.parent), disk.staged(target, large=True) as path:
                call = call_in_fresh_process if _must_leave_the_process() else operator.call
                error, effect, recipe = call(_write, plan, path)
                destination.set_aside_foreign(plan)
            if plan.modelfile:
                write_text(plan.modelfile, manifest.sign(recipe, plan.modelfile.suffix))
        except OSError as failure:
            raise RunError(f"Could not write {plan.output}: {failure}") from failure
    return ExportResult(plan.output, plan.modelfile, error, effect)


def _must_leave_the_process() -> bool:
    # Unsloth turns transformers' classes into GPU code for the whole process, and has to be imported before them.
    return "unsloth" in sys.modules or (hardware.is_installed("unsloth") and hardware.has_nvidia_gpu())


def _write(plan: Plan, path: Path) -> Any:
    from fastgrpo.export import formats  # imports transformers, so only in the process that does the work

    return formats.write(plan, path)
