"""The episode loop: the model's turns and the environment's replies, as ids that are only ever appended."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from fastgrpo.backends.sampler import Sampler, Stream
from fastgrpo.core import RunError, derive_seed
from fastgrpo.core.records import Completion, Group, Message, Outcome, Prompt, Request, Sampling, Trajectory
from fastgrpo.problems.episodes.environment import Environment
from fastgrpo.problems.episodes.episode import Episode
from fastgrpo.rollouts.prompts import Renderer

T = TypeVar("T")

_LEAST_PATIENCE = 16  # polls


@dataclass(eq=False)
class _Play:
    """An episode, with its tokens so far."""

    episode: Episode
    trajectory: Trajectory
    opening: str  # the tag that the next turn continues
    limit: int  # the most tokens that the trajectory may have
    group: int = 0
    turns: int = 0

    @property
    def room(self) -> int:
        return self.limit - len(self.trajectory.ids)


@dataclass(frozen=True)
class EpisodeLoop:
    renderer: Renderer
    sampler: Sampler
    environments: Mapping[str, Environment]

    def play(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Group]:
        """Play `sampling.samples` episodes from each prompt. Those of one prompt have the same seed."""
        seeded = []
        for number, prompt in enumerate(prompts):
            seeds = (prompt.problem.seed, prompt.episode_seed, derive_seed(sampling.seed, number))
            seed = next(each for each in seeds if each is not None)
            seeded += [(prompt, seed)] * sampling.samples
        wave = min(self.environments[prompt.problem.task].config.max_concurrent or len(seeded) for prompt in prompts)
        trajectories, outcomes = [], []
        for start in range(0, len(seeded), wave):
            plays = self._start(seeded[start : start + wave])
            for at, play in enumerate(plays, start):
                play.group = at // sampling.samples
            seed = derive_seed(sampling.seed, start)
            self._play_out(plays, replace(sampling, samples=1, seed=seed, has_later_turns=True))
            outcomes += self._each(plays, [play.episode.finish for play in plays])
            trajectories += [play.trajectory for play in plays]
        groups = []
        for number, prompt in enumerate(prompts):
            own = slice(number * sampling.samples, (number + 1) * sampling.samples)
            self._report_errors(self.environments[prompt.problem.task], outcomes[own])
            group = Group(prompt.problem, tuple(trajectories[own]))
            groups.append(group.with_values("outcome", _penalise_stalling(outcomes[own])))
        return groups

    def _start(self, seeded: Sequence[tuple[Prompt, int]]) -> list[_Play]:
        episodes = [Episode(self.environments[prompt.problem.task], prompt.problem, seed) for prompt, seed in seeded]
        for environment in self.environments.values():
            environment.each([each.reset for each in episodes if each.environment is environment], are_resets=True)
        prompts, plays = [], []
        for episode, (prompt, _) in zip(episodes, seeded, strict=True):
            if episode.problem is not prompt.problem:  # a reset may pose another problem
                prompt = self.renderer.render(episode.problem)
            prompts.append(prompt)
            trajectory = Trajectory(prompt=episode.problem.chat).with_context(prompt.ids)
            plays.append(_Play(episode, trajectory, prompt.opening, self.renderer.episode_limit(prompt)))
            if plays[-1].room < 1 and not episode.ending:
                episode.ending = "tokens"
        if all(play.room < 1 for play in plays):
            raise self.renderer.too_long(prompts)
        return plays

    def _play_out(self, plays: Sequence[_Play], sampling: Sampling) -> None:
        """Play in one stream. A long turn goes on while the episodes that have ended theirs take their next."""
        turns: dict[_Play, Request] = {}
        with self.sampler.stream(sampling) as stream:
            while live := [play for play in plays if not play.episode.ending]:
                for number, play in enumerate(plays):
                    if not play.episode.ending and play not in turns:
                        play.turns += 1
                        budget = min(sampling.max_tokens, play.room)
                        seed = derive_seed(sampling.seed, play.turns)
                        turns[play] = Request(play.trajectory.ids, budget, seed, number, group=play.group)
                        stream.submit([turns[play]])
                _wait_for_most(stream)
                self._step({play: turns.pop(play).written for play in live if turns[play].is_finished})

    def _step(self, completions: Mapping[_Play, Completion]) -> None:
        steps = []
        for play, completion in completions.items():
            turn = self.renderer.read_turn(play.episode.problem, play.opening, completion)
            play.trajectory = play.trajectory.with_turn(completion, turn.text).with_messages([turn.message])
            steps.append(partial(play.episode.step, turn, is_last=play.turns == self.renderer.config.rollout.max_turns))
        for play, replies in zip(completions, self._each(list(completions), steps), strict=True):
            if replies:
                self._reply(play, replies)
            elif play.episode.ending == "cut_off" and not play.room:
                play.episode.ending = "tokens"

    def _reply(self, play: _Play, replies: Sequence[Message]) -> None:
        ids, play.opening = self.renderer.encode_replies(play.episode.problem, replies, play.trajectory.ids[-1])
        if len(ids) < play.room:
            play.trajectory = play.trajectory.with_context(ids).with_messages(replies)
        else:
            play.episode.ending = "tokens"

    def _each(self, plays: Sequence[_Play], calls: Sequence[Callable[[], T]]) -> list[T]:
        """Make each play's call in the way that its environment allows."""
        results: dict[int, T] = {}
        for environment in self.environments.values():
            own = [at for at, play in enumerate(plays) if play.episode.environment is environment]
            results.update(zip(own, environment.each([calls[at] for at in own]), strict=True))
        return [results[at] for at in range(len(plays))]

    def _report_errors(self, environment: Environment, outcomes: Sequence[Outcome]) -> None:
        """Warn of a failed episode. A batch's worth of them in a row means that the environment is dead."""
        rollout = self.renderer.config.rollout
        for outcome in outcomes:
            error = outcome.error
            if not error:
                environment.failures_in_a_row = 0
                continue
            environment.failures_in_a_row += 1
            environment.warn_once("failed", f"{error} Such episodes get no reward, and ended/environment counts them.")
            if environment.failures_in_a_row >= rollout.prompts_per_step * rollout.num_generations:
                raise RunError(f"The environment failed in {environment.failures_in_a_row} episodes in a row. {error}")


def _wait_for_most(stream: Stream) -> None:
    """Decode until half of the turns have ended, and then as long again. Tools run side by side, so few rounds pay."""
    half, polls = stream.unfinished // 2, 0
    while stream.unfinished > half:
        stream.poll()
        polls += 1
    for _ in range(max(polls, _LEAST_PATIENCE)):
        if stream.unfinished:
            stream.poll()


def _penalise_stalling(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Give a game that a limit ended no more than the group's worst loss, or stalling would beat playing."""
    worst = min((each.rewards.get("environment") or 0 for each in outcomes if each.ending == "finished"), default=0)
    penalised = []
    for outcome in outcomes:
        reward = outcome.rewards.get("environment")
        if worst < 0 and outcome.ending != "finished" and reward is not None:
            outcome = replace(outcome, rewards={"environment": min(worst, reward)})
        penalised.append(outcome)
    return penalised
