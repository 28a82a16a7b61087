"""TRL's `GRPOTrainer` and `GRPOConfig`, on our loop. Under Unsloth, the config is Unsloth's, with its defaults."""

import sys

from fastgrpo.backends import switches

if "unsloth" in sys.modules:
    switches.apply()

from trl import GRPOConfig

from fastgrpo.compat.trainer import ScriptTrainer as GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
