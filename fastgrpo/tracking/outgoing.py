"""Makes a folder of files fit to be pushed. The files may be links, and what they point to stays as it is."""

import json
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from fastgrpo.config import yaml_files
from fastgrpo.core.disk import staged
from fastgrpo.core.public import public, public_rollouts, public_settings, without_paths
from fastgrpo.core.secrets import without_known
from fastgrpo.core.textfiles import append_records, iter_records, write_text

_LINES_AT_ONCE = 1000
_PATH_KEY = re.compile(r"(_path|_file|_dir)$")


def make_public(folder: Path) -> None:
    """Take secrets, local paths and the text of errors out of every file that can hold them."""
    for file in sorted(folder.iterdir()):
        if file.name == "config.yaml":
            write_text(file, yaml_files.dump(public_settings(yaml_files.read_mapping(file))))
        elif file.name == "rollouts.jsonl":
            _change_rollouts(file)
        elif file.name == "eval.json":
            _change_json(file, public)
        elif file.name.endswith("config.json"):
            _change_json(file, _public_model_config)
        elif file.suffix == ".md":
            write_text(file, public(file.read_text("utf-8")))
        elif file.name == "training_args.bin":  # a pickle, with the script's paths
            file.unlink()


def _public_model_config(config: dict[str, Any]) -> dict[str, Any]:
    """Shorten only the values that name a file, since a token or a chat template may look like a path too."""
    shown = without_known(config)
    for key, value in shown.items():
        if isinstance(value, dict):
            shown[key] = _public_model_config(value)
        elif isinstance(value, str) and _PATH_KEY.search(key):
            shown[key] = without_paths(value)
    return shown


def _change_rollouts(file: Path) -> None:
    records = iter_records(file)
    with staged(file) as new:
        new.touch()
        while some := list(islice(records, _LINES_AT_ONCE)):
            append_records(new, public_rollouts(some))


def _change_json(file: Path, change: Callable[[Any], Any]) -> None:
    content = json.loads(file.read_bytes())
    changed = change(content)
    if changed != content:
        write_text(file, json.dumps(changed, indent=2) + "\n")
