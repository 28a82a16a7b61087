"""Finds a model's files, and says why when they cannot be had."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import errors

from fastgrpo.core import RunError, UserError, manifest

log = logging.getLogger(__name__)

WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")
_SECONDS = 60


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def loadable(name: str) -> str:
    """Return the name that `from_pretrained` takes. transformers' own GGUF reader gets the tokenizer wrong."""
    if not is_gguf(name):
        return name
    from fastgrpo.gguf.model import unpacked

    return str(unpacked(Path(name)))


def locate_model(name: str) -> str | None:
    """Make sure that `name` is a model, and return its revision on the Hub (None for local files)."""
    if is_gguf(name):
        if not Path(name).is_file():
            raise UserError(f"There is no file {name}.")
        return None
    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            reason = "is an adapter" if (Path(name) / "adapter_config.json").is_file() else "has no config.json"
            raise UserError(f"{name} is not a model: it {reason}.")
        return None
    try:
        return Path(hf.hf_hub_download(name, "config.json")).parent.name
    except errors.GatedRepoError as error:
        raise UserError(f"The model {name} is gated. Accept its terms, then run `hf auth login`.") from error
    except errors.HFValidationError as error:
        raise UserError(f"There is no model folder {name}.") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        status = None if response is None else response.status_code
        if status not in (None, 401, 403, 404):
            raise RunError(f"The Hub answered {status} for {name}. Try again later.") from error
        reason = "the Hub cannot be reached" if status is None else "the Hub has none by that name for you"
        raise UserError(
            f"Cannot find the model {name}: it is not a folder, and {reason}. "
            "Check model.name; a private model needs `hf auth login`."
        ) from error


def resolve_model(name: str, revision: str | None) -> tuple[str, str | None]:
    """Return what to load for the Hub commit `revision`, and that commit. It is the newest, unless one is given.

    What to load is the model's name, or a folder if the repository has moved on.
    """
    newest = locate_model(name)
    revision = revision or newest
    if not revision or newest in (None, revision):
        return name, revision
    snapshot = partial(hf.snapshot_download, name, revision=revision, local_files_only=hf.is_offline_mode())
    log.info("%s has changed since the run, so its revision %s is used.", name, revision[:10])
    files = [*manifest.MODEL_FILES, *manifest.TOKENIZER_FILES, "chat_template.json", "*.py"]
    try:
        with time_limit():
            folder = snapshot(allow_patterns=files)
            if not any(Path(folder).glob("*.safetensors")):
                snapshot(allow_patterns="pytorch_model*")
    except Exception as error:
        raise RunError(
            f"Could not download revision {revision} of {name}, which the run trained on ({type(error).__name__}). "
            f"Try again, or take the newest revision with --set model.name={name} (for export, --model)."
        ) from error
    return str(folder), revision


def download(name: str, *patterns: str) -> Path | None:
    """Fetch a Hub model's files that match, and return one of them.

    Left to itself, transformers takes a failed download for a missing file.
    """
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Shows nothing when the files are cached."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **dict(options, delay=2))

    if Path(name).exists() or hf.is_offline_mode():
        return None
    snapshot = partial(hf.snapshot_download, name, allow_patterns=list(patterns), tqdm_class=LateBar)
    try:
        with time_limit():
            try:
                folder = Path(snapshot())
            except errors.HfHubHTTPError as error:
                if error.response.status_code != 404:
                    raise
                # A mirror's index can name a commit that it does not hold. Its files name the one that it does.
                folder = Path(snapshot(revision=locate_model(name)))
    except Exception as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise RunError(
            f"Could not download {name}: {cause} Check the connection and the disk, and run the same command again. "
            "HF_HUB_OFFLINE=1 uses only what is already cached."
        ) from error
    return next((file for pattern in patterns for file in folder.glob(pattern)), None)


def find_file(source: str, name: str) -> Path | None:
    """Find a file of a folder, or one that `download` has fetched."""
    file = Path(source, name) if Path(source).is_dir() else hf.try_to_load_from_cache(source, name)
    return Path(file) if isinstance(file, str | Path) and Path(file).is_file() else None


@contextmanager
def time_limit() -> Iterator[None]:
    """Give up on a Hub request that stays silent. The client sets no limit on most of its calls."""

    def limit(request: Any) -> None:
        request.extensions["timeout"] = {stage: own or _SECONDS for stage, own in request.extensions["timeout"].items()}

    hooks = hf.get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turn transformers' failure to load `what` into an error with a remedy."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:  # each file format, quantiser and architecture has errors of its own
        cause = " ".join(str(error).strip().partition("\n")[0].split())[:300].rstrip(".")
        remedy = "Check that it is a whole checkpoint of a causal language model that this transformers knows."
        if "trust_remote_code" in str(error):
            cause = "it brings its own code"
            remedy = "If you trust that code, set model.trust_remote_code=true."
        elif isinstance(error, MemoryError) or "out of memory" in cause:
            remedy = "Set model.load_in_4bit=true, or take a smaller model."
            raise RunError(f"There is no memory for {what}. {remedy}") from error
        elif isinstance(error, ImportError):
            remedy = "Install what it needs, or name a 16-bit checkpoint."
        raise UserError(f"Cannot load {what}: {cause}. {remedy}") from error
