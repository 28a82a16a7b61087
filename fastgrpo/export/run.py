"""An export from start to end: check, write aside, reload and compare, then move into place.

Only an unchanged export of ours is ever deleted.
"""

import logging
import operator
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from fastgrpo.backends.hub import locate_model
from fastgrpo.core import RunError, UserError, console, disk, hardware, manifest
from fastgrpo.core.textfiles import write_text
from fastgrpo.export.plan import Plan
from fastgrpo.export.process import call_in_fresh_process

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportResult:
    output: Path
    modelfile: Path | None  # the file for Ollama, beside a GGUF model
    error: float  # how far the reloaded export's logits are from the trained model's, relative to their spread
    effect: float | None  # how far training moved the logits, on the same scale; None if the base is unknown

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
        plan = Plan(source, model, format, output, precision, original_base, trust_remote_code)
        _check_output(plan, overwrite)
        locate_model(plan.model)  # before the slow imports
        target = plan.output.resolve()  # through a link, to the folder or file that the user means
        try:
            with disk.provisional_folder(target.parent), disk.staged(target, large=True) as path:
                call = call_in_fresh_process if _must_leave_the_process() else operator.call
                error, effect, recipe = call(_write, plan, path)
                _set_aside_foreign(plan)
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


def _check_output(plan: Plan, overwrite: bool) -> None:
    """Refuse an output that would replace an input, a user's files or, unless asked to, anything at all."""
    output = plan.output
    trained_from = Path(plan.config.model.name) if plan.config else None
    for needed in (plan.adapter, Path(plan.model), trained_from):
        if needed and needed.exists() and needed.resolve().is_relative_to(output.resolve()):
            raise UserError(f"Writing to {output} would replace {needed}. Choose another --output.")
    found = "folder" if output.is_dir() else "file"
    wanted = "folder" if plan.format == "merged" else "file"
    if output.exists() and found != wanted:
        raise UserError(f"{output} is a {found}, and --format {plan.format} writes a {wanted}.")
    if plan.modelfile == output:
        raise UserError(f"{output} is the name of the model's Modelfile. End --output in .gguf.")
    disk.check_writable(output.parent)
    exported = manifest.read(output / manifest.EXPORT) or manifest.MODEL_FILES + manifest.TOKENIZER_FILES
    for name in manifest.list_files(output):
        if not manifest.matches(name, [manifest.EXPORT, *exported]):
            raise UserError(
                f"{output} holds more than an exported model, such as {name}. "
                "Move those files, or choose another --output."
            )
    taken = _taken_paths(plan)
    if taken and not overwrite:
        raise UserError(f"{taken[0]} already exists. Choose another --output, or add --overwrite.")


def _set_aside_foreign(plan: Plan) -> None:
    """Rename what the export is about to replace, unless we wrote it and it has not changed since."""
    for path in _taken_paths(plan):
        if not manifest.is_replaceable(path):
            real = path.resolve()
            names = (real.with_name(f"{real.name}.old{number or ''}") for number in count())
            kept = real.rename(next(name for name in names if not name.exists()))
            log.warning("%s is not recognised as an unchanged export, so it is kept as %s.", path, kept)


def _taken_paths(plan: Plan) -> list[Path]:
    existing = [path for path in (plan.output, plan.modelfile) if path and path.exists()]
    return [path for path in existing if not path.is_dir() or any(path.iterdir())]
