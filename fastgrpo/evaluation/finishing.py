"""Gives completions that `rollout.max_tokens` cut off the room to finish, so that skill is read from a whole answer.

Only the lenient verdict changes. The strict one, the rewards and `truncated` stay those of the run's own limit.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fastgrpo.core import derive_seed
from fastgrpo.core.records import Group, Prompt, Sampling, Tokens, Trajectory
from fastgrpo.rollouts import RolloutWorker
from fastgrpo.rollouts.metrics import is_right
from fastgrpo.rollouts.scorer import TaskScorer

log = logging.getLogger(__name__)

_MIN_ROUND = 128  # tokens sampled between two looks at whether a completion is still getting anywhere
_LOOP = 128  # so many tokens of one repeated phrase are a loop
_MAX_BROKEN = 0.05  # the share of characters, in a text that can still lead somewhere


@dataclass
class _Draft:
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

    def continued(self) -> Trajectory:
        """Return the trajectory with the verdict on its longer text. Its `text` stays what the limit allowed."""
        score = self.trajectory.score
        # A model that never stops has no last word, so an answer that it gave within the limit stands.
        lenient = self.is_right or (not self.has_ended and is_right(score))
        judged = replace(self.trajectory, score=replace(score, lenient=lenient))
        return replace(judged, longer_text=self.text, is_out_of_room=not (self.has_ended or self.is_stuck))


def with_room_to_finish(
    worker: RolloutWorker, prompts: Sequence[Prompt], groups: Sequence[Group], sampling: Sampling
) -> list[Group]:
    """Return one task's groups, with the lenient verdict of each cut-off trajectory read from its finished text."""
    renderer = worker.renderer.with_context(worker.sampler.context)
    drafts: dict[int, _Draft] = {}
    for prompt, group in zip(prompts, groups, strict=True):
        has_more_context = renderer.episode_limit(prompt) > worker.renderer.episode_limit(prompt)
        for trajectory in group.trajectories:
            draft = _Draft(prompt, trajectory, trajectory.sampled_ids, trajectory.text)
            has_skill_to_read = trajectory.score.correct is not None
            filled_context = trajectory.outcome and trajectory.outcome.ending == "tokens"
            could_go_on = has_more_context if filled_context else _is_cut_off(trajectory)
            if has_skill_to_read and could_go_on and not draft.is_stuck:
                drafts[id(trajectory)] = draft
    if not drafts:
        return list(groups)
    log.info("%d completions were cut off at %d tokens, and get room to finish.", len(drafts), sampling.max_tokens)
    assert isinstance(worker.scorer, TaskScorer)
    judging = replace(worker, renderer=renderer, scorer=replace(worker.scorer, calls_rewards=False))
    finish = _replay_episodes if groups[0].trajectories[0].outcome else _continue_completions
    longest = renderer.config.rollout.max_tokens + renderer.config.rollout.room_to_finish
    sampling = replace(sampling, samples=1, max_tokens=longest, seed=derive_seed(sampling.seed, "room"))
    finish(judging, list(drafts.values()), sampling)
    finished = []
    for group in groups:
        own = (drafts[id(each)].continued() if id(each) in drafts else each for each in group.trajectories)
        finished.append(replace(group, trajectories=tuple(own)))
    return finished


def _is_cut_off(trajectory: Trajectory) -> bool:
    return trajectory.outcome.ending in ("cut_off", "tokens") if trajectory.outcome else trajectory.truncated


def _continue_completions(worker: RolloutWorker, drafts: Sequence[_Draft], sampling: Sampling) -> None:
    """Continue each completion from its last token, in rounds that double its length."""

    def budget(draft: _Draft) -> int:
        if draft.has_ended or draft.is_stuck:
            return 0
        in_context = worker.renderer.episode_limit(draft.prompt) - len(draft.prompt.ids)
        room = min(sampling.max_tokens, in_context) - len(draft.ids)
        return min(room, max(len(draft.ids), _MIN_ROUND))

    this_round = sampling
    while live := [draft for draft in drafts if budget(draft) > 0]:
        budgets = tuple(map(budget, live))
        this_round = replace(sampling, max_tokens=max(budgets), budgets=budgets, seed=derive_seed(this_round.seed))
        sampled = worker.sampler.sample([draft.prompt.ids + draft.ids for draft in live], this_round)
        for draft, (more,) in zip(live, sampled, strict=True):
            draft.ids += more.ids
            draft.text = draft.prompt.opening + worker.renderer.decode(draft.ids)
            # The sampler misses a stop text that began before this round.
            draft.has_ended = not more.truncated or draft.text.endswith(sampling.stop_texts)
    unscored = [Group(draft.prompt.problem, (Trajectory(text=draft.text),)) for draft in drafts]
    for draft, group in zip(drafts, worker.scorer.score(unscored, None), strict=True):
        draft.is_right = is_right(group.trajectories[0].score)


def _replay_episodes(worker: RolloutWorker, drafts: Sequence[_Draft], sampling: Sampling) -> None:
    """Play each episode anew with longer turns. It cannot be continued, because its environment is gone."""
    for draft, group in zip(drafts, worker.rollout([draft.prompt for draft in drafts], sampling), strict=True):
        (again,) = group.trajectories
        draft.ids, draft.text = again.sampled_ids, again.text
        draft.has_ended = not _is_cut_off(again)
        draft.is_right = is_right(again.score)
