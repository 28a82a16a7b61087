"""What watches a run and reports it: alerts, trackers and the Hub. Their clients load late."""

from fastgrpo.config import Config
from fastgrpo.tracking import hub, trackers
from fastgrpo.tracking.watch import Watch

__all__ = ["Watch", "check"]


def check(config: Config) -> None:
    """Refuse what cannot work, before any long work. Nothing is created."""
    trackers.check(config.tracking)
    hub.check(config.hub)
