"""`rollout.oversample` and `rollout.dynamic_sampling`: fill a batch with groups whose rewards differ."""

from typing import Any

from fastgrpo.rollouts import Draw, RolloutQueue


def prefer_signal(queue: RolloutQueue, draw: Draw, step: int, trainer_state: Any) -> None:
    settings = queue.config.rollout

    # Oversampling drew more groups than a batch holds. Those that stay keep the order of the draw.
    groups = draw.groups
    ranked = sorted(range(len(groups)), key=lambda index: not groups[index].has_signal)
    draw.groups = [groups[index] for index in sorted(ranked[: settings.prompts_per_step])]
    draw.dropped += [groups[index] for index in sorted(ranked[settings.prompts_per_step :])]

    # Dynamic sampling replaces those that still have no signal.
    for attempt in range(1, settings.dynamic_sampling + 1):
        idle = [index for index, group in enumerate(draw.groups) if not group.has_signal]
        if not idle:
            break
        refill = queue.take(len(idle), step, attempt, trainer_state)
        draw.add_cost(refill)
        draw.drawn += refill.groups
        for index, group in zip(idle, refill.groups, strict=True):
            draw.dropped.append(draw.groups[index])
            draw.groups[index] = group
