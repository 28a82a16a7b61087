"""The run folder: its files, its checkpoints, its lock, and where a command resumes in it."""

from fastgrpo.runs.checkpoints import Checkpoint, Checkpoints
from fastgrpo.runs.digests import Digests
from fastgrpo.runs.folder import RunFolder
from fastgrpo.runs.lock import locked
from fastgrpo.runs.weights import Weights, check_starting_adapter

__all__ = ["Checkpoint", "Checkpoints", "Digests", "RunFolder", "Weights", "check_starting_adapter", "locked"]
