"""How `train.minutes` meets `train.steps` and `train.epochs`."""

from dataclasses import replace

from fastgrpo.config.schema import Config
from fastgrpo.config.sources import Kind, Source
from fastgrpo.core import UserError

NO_CEILING = 1_000_000  # the `train.steps` of a run whose length the clock alone decides


def without_default_length(config: Config) -> Config:
    """Let the clock replace a shipped number of steps or epochs. One that the user gave stays, as a ceiling."""
    train = config.train
    sources = config.origin.sources
    source = sources.get("train.epochs" if train.epochs else "train.steps")
    if not train.minutes:
        if train.steps == NO_CEILING and source and source.kind is Kind.RUN:
            raise UserError("train.minutes decided this run's length. To go on without it, give --steps.")
        return config
    if not train.steps or not source or source.kind in (Kind.USER, Kind.RUN):
        return config
    derived = dict.fromkeys(("train.steps", "train.epochs"), Source("derived: train.minutes", Kind.DERIVED))
    origin = replace(config.origin, sources={**sources, **derived})
    return config.updated("train", steps=NO_CEILING, epochs=None).with_origin(origin)
