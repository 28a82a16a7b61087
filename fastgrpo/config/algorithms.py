"""The presets behind `train.algorithm`."""

from dataclasses import dataclass, replace
from typing import Literal

from fastgrpo.config.schema import AlgorithmName, RewardScaling, TrainConfig

Ratio = Literal["token", "sequence"]
Clip = Literal["objective", "weight", "sigmoid", "gamma"]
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
class BySign:
    """A value for positive advantages, and another for negative ones."""

    positive: float
    negative: float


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
    # Only TRL scripts change the rest.
    correction: Correction = Correction()
    weights_kl_by_ratio: bool = False
    max_ratio: float | None = None  # caps the ratio where PPO's clipping does not: under a negative advantage
    sigmoid_temperature: BySign = BySign(1.0, 1.05)
    gamma_power: BySign = BySign(2.0, 3.0)
    gamma_rate: BySign = BySign(3.0, 2.0)
    max_drift: float | None = None  # drops a row with a negative advantage whose mean log-prob has fallen by more
    drifts_from_sampler: bool = False  # whether that fall is from the sampled log-probs, or else from the old ones
    entropy_coef: float | None = None  # the entropy bonus's weight. At 0 it is measured, and with None not even that
    top_entropy_share: float = 1.0  # only this share of the tokens, those of the highest entropy, are trained on
    router_coef: float = 0.0  # the weight of an expert model's load-balancing loss

    @property
    def counts_every_row(self) -> bool:
        """Whether the loss or its logs take a statistic to which a row adds even without an advantage or a target."""
        uses_entropy = self.entropy_coef is not None or self.top_entropy_share < 1
        return uses_entropy or bool(self.router_coef) or self.clip == "gamma"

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
