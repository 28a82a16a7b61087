"""Guards what already lies where an export goes. Only an unchanged export of ours is ever deleted."""

import logging
from itertools import count
from pathlib import Path

from fastgrpo.core import disk, manifest
from fastgrpo.core.errors import UserError
from fastgrpo.export.plan import Plan

log = logging.getLogger(__name__)


def check(plan: Plan, overwrite: bool) -> None:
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


def set_aside_foreign(plan: Plan) -> None:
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
