"""The validated run config. load.py tells how its layers combine."""

from fastgrpo.config.load import load_config
from fastgrpo.config.schema import Config
from fastgrpo.config.task import TaskConfig
from fastgrpo.config.validation import validate

__all__ = ["Config", "TaskConfig", "load_config", "validate"]
