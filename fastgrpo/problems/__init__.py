"""Where problems come from: reasoning-gym, the user's tables, and mixes of them."""

from fastgrpo.problems.gym_task import GymTask
from fastgrpo.problems.mix import Mix, open_mix, open_task, with_epochs_as_steps
from fastgrpo.problems.solutions import Solutions, open_solutions
from fastgrpo.problems.task import Task

__all__ = ["GymTask", "Mix", "Solutions", "Task", "open_mix", "open_solutions", "open_task", "with_epochs_as_steps"]
