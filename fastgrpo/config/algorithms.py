"""The presets behind `train.algorithm`."""

from dataclasses import dataclass, replace
from typing import Literal

from fastgrpo.config.schema import AlgorithmName, RewardScaling, TrainConfig

Ratio = Literal["token", "sequence"]
Clip = Literal["objective", "weight"]
Average = Literal["sequence", "token", "constant"]

_ROUNDING = 0.01  # about how far two 16-bit computations of one log-prob are apart


@dataclass(frozen=True)
class Correction:
    """How the ratio of the trainer's probability to the sampler's is bounded. These are TRL's modes."""

    level: Ratio = "token"
    action: Literal["truncate", "mask"] = "truncate"
    low: float = 0.0
    high: float | None = 3.0


@dataclass(frozen=True)
class Algorithm:
    """See `fastgrpo.objectives.objective` for what ratio, clip and average mean."""

    ratio: Ratio = "token"
    clip: Clip = "objective"
    average: Average = "sequence"
    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    scale_rewards: RewardScaling = "group"
    mask_truncated: bool = False
    updates_per_batch: int = 1
    sampler_correction: bool | None = None  # None: wherever the backend's sampler differs from its trainer
    # Only TRL scripts change these two.
    correction: Correction = Correction()
    weights_kl_by_ratio: bool = False

    @property
    def clips_against_sampler(self) -> bool:
        """Whether a batch that was sampled ahead takes the sampler's log-probs as its old ones.

        It does not where the bounds are so narrow, as GSPO's are, that a 16-bit sampler's rounding alone would cross
        them. The sampler correction then makes up for the batch's age.
        """
        is_narrow = self.clip == "objective" and self.epsilon < _ROUNDING
        return not (is_narrow and self.sampler_correction)


PRESETS: dict[AlgorithmName, Algorithm] = {
    "grpo": Algorithm(),
    "dr_grpo": Algorithm(average="constant", scale_rewards="none"),
    "dapo": Algorithm(average="token", epsilon_high=0.28, mask_truncated=True),
    "gspo": Algorithm(ratio="sequence", epsilon=3e-4, epsilon_high=4e-4),
    "cispo": Algorithm(clip="weight", average="token", epsilon_high=5.0),
}


def resolve(train: TrainConfig) -> Algorithm:
    """Return the chosen preset, with the parts that the config overrides."""
    overrides = train.model_dump(include=set(Algorithm.__dataclass_fields__), exclude_none=True)
    return replace(PRESETS[train.algorithm], **overrides)
