"""Guards what already lies where an export goes. Only an unchanged export of ours is ever deleted."""

import hashlib
import json
import logging
from contextlib import suppress
from itertools import count
from pathlib import Path

from fastgrpo.core import disk, manifest
from fastgrpo.core.errors import UserError
from fastgrpo.export.plan import Plan
from fastgrpo.gguf import MARK

log = logging.getLogger(__name__)

MODELFILE_COMMENT = "# {}"
_MANIFEST = "fastgrpo_export.json"


def check(plan: Plan, overwrite: bool) -> None:
    """Refuse an output that would replace an input, a user's files or, unless asked to, anything at all."""
    output, wants_folder = plan.output, plan.format == "merged"
    for needed in (plan.adapter, Path(plan.model), Path(plan.config.model.name) if plan.config else None):
        if needed and needed.exists() and needed.resolve().is_relative_to(output.resolve()):
            raise UserError(f"Writing to {output} would replace {needed}. Choose another --output.")
    if output.exists() and output.is_dir() != wants_folder:
        found, wanted = ("file", "folder") if wants_folder else ("folder", "file")
        raise UserError(f"{output} is a {found}, and --format {plan.format} writes a {wanted}.")
    if plan.modelfile == output:
        raise UserError(f"{output} is the name of the model's Modelfile. End --output in .gguf.")
    disk.check_writable(output.parent)
    if output.is_dir():
        exported = [_MANIFEST, *(_manifest(output) or manifest.MODEL_FILES + manifest.TOKENIZER_FILES)]
        if others := [name for name in _files(output) if not manifest.matches(name, exported)]:
            raise UserError(
                f"{output} holds more than an exported model, such as {others[0]}. "
                "Move those files, or choose another --output."
            )
    if (taken := _taken(plan)) and not overwrite:
        raise UserError(f"{taken[0]} already exists. Choose another --output, or add --overwrite.")


def write_manifest(folder: Path) -> None:
    """List the folder's files with their digests, by which a later export knows them."""
    (folder / _MANIFEST).write_text(json.dumps(_digests(folder), indent=2) + "\n")


def set_aside_foreign(plan: Plan) -> None:
    """Rename what the export is about to replace, unless we wrote it and it has not changed since."""
    for path in _taken(plan):
        if not _is_ours(path):
            real = path.resolve()
            names = (real.with_name(f"{real.name}.old{number or ''}") for number in count())
            kept = real.rename(next(name for name in names if not name.exists()))
            log.warning("%s is not recognised as an unchanged export, so it is kept as %s.", path, kept)


def _taken(plan: Plan) -> list[Path]:
    paths = filter(None, (plan.output, plan.modelfile))
    return [path for path in paths if (any(path.iterdir()) if path.is_dir() else path.exists())]


def _is_ours(path: Path) -> bool:
    if path.is_dir():
        recorded = _manifest(path)
        return bool(recorded) and _digests(path).items() <= recorded.items()
    with path.open("rb") as file:
        header = file.read(1024)
    if header.startswith(b"GGUF"):
        return MARK.encode() in header
    return path.suffix == ".Modelfile" and manifest.is_signed(path, MODELFILE_COMMENT)


def _manifest(folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _MANIFEST).read_bytes()))
    return {}


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _digests(folder: Path) -> dict[str, str]:
    digests = {}
    for name in _files(folder):
        if name != _MANIFEST:
            with (folder / name).open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
