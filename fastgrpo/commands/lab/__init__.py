"""`fastgrpo lab`: the trainer's objectives at work on a policy small enough to compute exactly."""
