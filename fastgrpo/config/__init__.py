"""The validated run config, and how its layers combine."""

from fastgrpo.config.layers import load_config, validate
from fastgrpo.config.schema import Config
from fastgrpo.config.task import TaskConfig

__all__ = ["Config", "TaskConfig", "load_config", "validate"]
