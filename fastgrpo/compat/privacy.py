"""Keeps a script's secrets out of what transformers saves, and its paths too out of what trackers send."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

from fastgrpo.core.public import public_settings, without_paths
from fastgrpo.core.secrets import PLACEHOLDER, map_text, split
from fastgrpo.tracking.trackers import WANDB_PRIVACY, hiding_command_line


@contextmanager
def without_secrets(args: Any) -> Iterator[None]:
    """Put None in each secret's place. A placeholder would be sent as the token by whoever loads the arguments."""
    cleared = {}
    for name, value in vars(args).items():
        stored, found = split({name: value})
        if found:
            cleared[name] = map_text(stored[name], lambda text: None if PLACEHOLDER.search(text) else text)
    with set_for_now(args, **cleared):
        yield


def guard_trackers(trainer: Any) -> None:
    """Wrap the methods in which transformers' trackers describe the run. A script's own callbacks see it as it is."""
    for callback in trainer.callback_handler.callbacks:
        kinds = [kind.__name__ for kind in type(callback).__mro__ if kind.__module__.endswith(".integration_utils")]
        if not kinds or "on_train_end" in vars(callback):
            continue
        start = "setup" if hasattr(callback, "setup") else "on_train_begin"
        setattr(callback, start, _described_publicly(trainer, "WandbCallback" in kinds)(getattr(callback, start)))
        callback.on_train_end = without_secrets(trainer.args)(callback.on_train_end)  # some upload the saved model


@contextmanager
def _described_publicly(trainer: Any, is_wandb: bool) -> Iterator[None]:
    args, model = trainer.args, trainer.model
    arguments = public_settings(args.to_dict())
    with ExitStack() as stack:
        vars(args)["to_dict"] = arguments.copy
        stack.callback(vars(args).pop, "to_dict")
        stack.enter_context(hiding_command_line())
        stack.enter_context(set_for_now(model.config, _name_or_path=without_paths(model.config.name_or_path)))
        adapters = getattr(model, "peft_config", None)
        if adapters:
            copies = {name: _public_adapter(adapter) for name, adapter in adapters.items()}
            stack.enter_context(set_for_now(model, peft_config=copies))
        if is_wandb:
            import wandb

            stack.enter_context(set_for_now(wandb.setup().settings, **WANDB_PRIVACY))
        yield


def _public_adapter(config: Any) -> Any:
    """Return a copy without local paths. The original cannot be changed for a while: Trackio reads it later."""
    shown = copy(config)
    shown.base_model_name_or_path = map_text(config.base_model_name_or_path, without_paths)
    return shown


@contextmanager
def set_for_now(target: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    for name, value in values.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)
