"""Gives completions that `rollout.max_tokens` cut off the room to finish, so that skill is read from a whole answer.

Only the lenient verdict changes. The strict one, the rewards and `truncated` stay those of the run's own limit.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fastgrpo.core.records import Group, Prompt, Sampling, Tokens, Trajectory
from fastgrpo.core.seeds import derive_seed
from fastgrpo.rollouts.metrics import is_right
from fastgrpo.rollouts.scorer import TaskScorer
from fastgrpo.rollouts.worker import RolloutWorker

log = logging.getLogger(__name__)

_MIN_ROUND = 128  # tokens sampled between two looks at whether a completion is still getting anywhere
_LOOP = 128  # so many tokens of one repeated phrase are a loop
_MAX_BROKEN = 0.05  # the share of characters, in a text that can still lead somewhere


@dataclass(frozen=True)
class Continued(Trajectory):
    """A trajectory that was cut off and then given room. Its `text` is still what the run's limit allowed."""

    longer_text: str = ""
    is_out_of_room: bool = False  # it was still going when the room ran out


@dataclass
class _Unfinished:
    """A trajectory that was cut off, and how far it has got since."""

    prompt: Prompt
    trajectory: Trajectory
    ids: Tokens  # all that the model has written in its last turn
    text: str
    has_ended: bool = False
    is_right: bool = False

    @property
    def is_stuck(self) -> bool:
        """Whether it has sunk into a loop or into broken characters, which no more room would mend."""
        whole = self.text[:-1]  # the cut may have split the last character
        is_garbled = whole.count("\N{REPLACEMENT CHARACTER}") > _MAX_BROKEN * len(whole)
        earlier = (self.ids[-_LOOP - period : -period] for period in range(1, _LOOP // 2))
        return is_garbled or self.ids[-_LOOP:] in earlier

    def continued(self) -> Continued:
        score = self.trajectory.score
        # A model that never stops has no last word, so an answer that it gave within the limit stands.
        lenient = self.is_right or (not self.has_ended and is_right(score))
        fields = vars(replace(self.trajectory, score=replace(score, lenient=lenient)))
        return Continued(**fields, longer_text=self.text, is_out_of_room=not (self.has_ended or self.is_stuck))


def with_room_to_finish(
    worker: RolloutWorker, prompts: Sequence[Prompt], groups: Sequence[Group], sampling: Sampling
) -> list[Group]:
    """Return one task's groups, with the lenient verdict of each cut-off trajectory read from its finished text."""
    renderer = worker.renderer.with_context(worker.sampler.context)
    rests: dict[int, _Unfinished] = {}
    for prompt, group in zip(prompts, groups, strict=True):
        has_more_context = renderer.episode_limit(prompt) > worker.renderer.episode_limit(prompt)
        for trajectory in group.trajectories:
            rest = _Unfinished(prompt, trajectory, trajectory.sampled_ids, trajectory.text)
            has_skill_to_read = trajectory.score.correct is not None
            filled_context = trajectory.outcome and trajectory.outcome.ending == "tokens"
            could_go_on = has_more_context if filled_context else _is_cut_off(trajectory)
            if has_skill_to_read and could_go_on and not rest.is_stuck:
                rests[id(trajectory)] = rest
    if not rests:
        return list(groups)
    log.info("%d completions were cut off at %d tokens, and get room to finish.", len(rests), sampling.max_tokens)
    assert isinstance(worker.scorer, TaskScorer)
    judging = replace(worker, renderer=renderer, scorer=replace(worker.scorer, calls_rewards=False))
    finish = _replay_episodes if groups[0].trajectories[0].outcome else _continue_completions
    longest = renderer.config.rollout.max_tokens + renderer.config.rollout.room_to_finish
    sampling = replace(sampling, samples=1, max_tokens=longest, seed=derive_seed(sampling.seed, "room"))
    finish(judging, list(rests.values()), sampling)
    finished = []
    for group in groups:
        own = (rests[id(each)].continued() if id(each) in rests else each for each in group.trajectories)
        finished.append(replace(group, trajectories=tuple(own)))
    return finished


def _is_cut_off(trajectory: Trajectory) -> bool:
    return trajectory.outcome.ending in ("cut_off", "tokens") if trajectory.outcome else trajectory.truncated


def _continue_completions(worker: RolloutWorker, rests: Sequence[_Unfinished], sampling: Sampling) -> None:
    """Continue each completion from its last token, in rounds that double its length."""

    def budget(rest: _Unfinished) -> int:
        if rest.has_ended or rest.is_stuck:
            return 0
        in_context = worker.renderer.episode_limit(rest.prompt) - len(rest.prompt.ids)
        room = min(sampling.max_tokens, in_context) - len(rest.ids)
        return min(room, max(len(rest.ids), _MIN_ROUND))

    this_round = sampling
    while live := [rest for rest in rests if budget(rest) > 0]:
        budgets = tuple(map(budget, live))
        this_round = replace(sampling, max_tokens=max(budgets), budgets=budgets, seed=derive_seed(this_round.seed))
        sampled = worker.sampler.sample([rest.prompt.ids + rest.ids for rest in live], this_round)
        for rest, (more,) in zip(live, sampled, strict=True):
            rest.ids += more.ids
            rest.text = rest.prompt.opening + worker.renderer.decode(rest.ids)
            # The sampler misses a stop text that began before this round.
            rest.has_ended = not more.truncated or rest.text.endswith(sampling.stop_texts)
    unscored = [Group(rest.prompt.problem, (Trajectory(text=rest.text),)) for rest in rests]
    for rest, group in zip(rests, worker.scorer.score(unscored, None), strict=True):
        rest.is_right = is_right(group.trajectories[0].score)


def _replay_episodes(worker: RolloutWorker, rests: Sequence[_Unfinished], sampling: Sampling) -> None:
    """Play each episode anew with longer turns. It cannot be continued, because its environment is gone."""
    for rest, group in zip(rests, worker.rollout([rest.prompt for rest in rests], sampling), strict=True):
        (again,) = group.trajectories
        rest.ids, rest.text = again.sampled_ids, again.text
        rest.has_ended = not _is_cut_off(again)
        rest.is_right = is_right(again.score)
