"""The validated run config. load.py tells how its layers combine."""

from fastgrpo.config.layers import Reference
from fastgrpo.config.load import load_config
from fastgrpo.config.schema import Config, ModelConfig
from fastgrpo.config.secrets import with_secrets
from fastgrpo.config.task import TaskConfig
from fastgrpo.config.validation import validate

__all__ = ["Config", "ModelConfig", "Reference", "TaskConfig", "load_config", "validate", "with_secrets"]
