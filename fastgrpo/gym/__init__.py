"""reasoning-gym behind a process boundary: its problems, and our verdicts on answers to them."""

from fastgrpo.gym.client import Gym
from fastgrpo.gym.records import Item, Source, TaskInfo, Verdict

__all__ = ["Gym", "Item", "Source", "TaskInfo", "Verdict"]
