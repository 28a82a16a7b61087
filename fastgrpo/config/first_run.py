"""The name under which commands/probe.py imports `load_training_config`."""

from fastgrpo.config.load import load_training_config

__all__ = ["load_training_config"]
