"""From problems to scored trajectories: render, sample, score."""

from fastgrpo.rollouts.lagged import LaggedQueue
from fastgrpo.rollouts.metrics import means, training_metrics
from fastgrpo.rollouts.prompts import Renderer
from fastgrpo.rollouts.queue import Draw, RolloutQueue
from fastgrpo.rollouts.worker import RolloutWorker

__all__ = ["Draw", "LaggedQueue", "Renderer", "RolloutQueue", "RolloutWorker", "means", "training_metrics"]
