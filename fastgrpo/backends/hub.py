"""Finds a model's files, and says why when they cannot be had."""

from pathlib import Path

from fastgrpo.errors import RunError, UserError


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def source(name: str) -> dict[str, str]:
    """The arguments with which `from_pretrained` finds the model."""
    if is_gguf(name):
        return {"pretrained_model_name_or_path": str(Path(name).parent), "gguf_file": Path(name).name}
    return {"pretrained_model_name_or_path": name}


def locate_model(name: str) -> str | None:
    """Make sure that `name` is a model, and return its revision on the Hub (None for local files)."""
    if is_gguf(name):
        if not Path(name).is_file():
            raise UserError(f"There is no file {name}.")
        return None
    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            is_adapter = (Path(name) / "adapter_config.json").is_file()
            raise UserError(
                f"{name} is not a model: it {'is an adapter' if is_adapter else 'has no config.json'}."
            )
        return None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json")).parent.name
    except errors.GatedRepoError as error:
        raise UserError(f"The model {name} is gated. Accept its terms, then run `hf auth login`.") from error
    except errors.HFValidationError as error:
        raise UserError(f"There is no model folder {name}.") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is not None and response.status_code not in (401, 403, 404):
            raise RunError(f"The Hub answered {response.status_code} for {name}. Try again later.") from error
        reason = "the Hub cannot be reached" if response is None else "the Hub has none by that name for you"
        raise UserError(
            f"Cannot find the model {name}: it is not a folder, and {reason}. "
            "Check model.name; a private model needs `hf auth login`."
        ) from error
