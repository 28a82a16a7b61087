"""What watches a run and reports it: alerts, trackers and the Hub. Their clients load late."""

from typing import Any

from fastgrpo.config import Config
from fastgrpo.runs import RunFolder
from fastgrpo.tracking import hub, trackers
from fastgrpo.tracking.watch import Watch

__all__ = ["Watch", "check"]


def check(config: Config) -> None:
    """Refuse what cannot work, before any long work. Nothing is created."""
    trackers.check(config.tracking)
    hub.check(config.hub)


def callbacks(trainer: Any, folder: RunFolder) -> list[Any]:
    return Watch(trainer.config, folder).callbacks()


def publish(config: Config, folder: RunFolder) -> None:
    with Watch(config, folder) as watch:
        watch.publish()
