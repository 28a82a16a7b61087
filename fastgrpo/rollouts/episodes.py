"""The episode loop: the model's turns and the environment's replies, as ids that are only ever appended."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from fastgrpo.backends.sampler import Sampler as Sampler
from fastgrpo.core.errors import RunError
from fastgrpo.core.records import Group, Message, Prompt, Sampling, Trajectory
from fastgrpo.core.seeds import derive_seed
from fastgrpo.problems.episodes.environment import Environment
from fastgrpo.problems.episodes.episode import Episode
from fastgrpo.rollouts.prompts import Renderer

T = TypeVar("T")


@dataclass
class _Play:
    """An episode, with its tokens so far."""

    episode: Episode
    trajectory: Trajectory
    opening: str
    """The tag that the next turn continues."""
    limit: int
    """The most tokens that the trajectory may have."""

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
        seeded = [
            (prompt, derive_seed(sampling.seed, number) if prompt.problem.seed is None else prompt.problem.seed)
            for number, prompt in enumerate(prompts)
            for _ in range(sampling.samples)
        ]
        wave = min(self.environments[prompt.problem.task].config.max_concurrent or len(seeded) for prompt in prompts)
        trajectories = []
        for start in range(0, len(seeded), wave):
            plays = self._start(seeded[start : start + wave])
            self._play_out(plays, replace(sampling, samples=1, seed=derive_seed(sampling.seed, start), memory={}))
            outcomes = self._each(plays, [play.episode.finish for play in plays])
            trajectories += [replace(play.trajectory, outcome=own) for play, own in zip(plays, outcomes, strict=True)]
        self._report_errors(prompts, trajectories, sampling.samples)
        starts = range(0, len(trajectories), sampling.samples)
        return [
            Group(prompt.problem, _without_escapes(trajectories[at : at + sampling.samples]))
            for prompt, at in zip(prompts, starts, strict=True)
        ]

    def _start(self, seeded: Sequence[tuple[Prompt, int]]) -> list[_Play]:
        episodes = [Episode(self.environments[prompt.problem.task], prompt.problem, seed) for prompt, seed in seeded]
        for environment in self.environments.values():
            environment.each([each.reset for each in episodes if each.environment is environment], are_resets=True)
        prompts = [
            prompt if episode.problem is prompt.problem else self.renderer.render(episode.problem)
            for episode, (prompt, _) in zip(episodes, seeded, strict=True)
        ]
        if all(self.renderer.episode_limit(prompt) <= len(prompt.ids) for prompt in prompts):
            raise self.renderer.too_long(prompts)
        plays = []
        for episode, prompt in zip(episodes, prompts, strict=True):
            trajectory = Trajectory(prompt=episode.problem.chat).with_context(prompt.ids)
            plays.append(play := _Play(episode, trajectory, prompt.opening, self.renderer.episode_limit(prompt)))
            if play.room < 1 and not episode.ending:
                episode.ending = "tokens"
        return plays

    def _play_out(self, plays: Sequence[_Play], sampling: Sampling) -> None:
        max_turns = self.renderer.config.rollout.max_turns
        for number in range(1, max_turns + 1):
            if not (live := [play for play in plays if not play.episode.ending]):
                return
            budgets = tuple(min(sampling.max_tokens, play.room) for play in live)
            request = replace(sampling, seed=derive_seed(sampling.seed, number), budgets=budgets)
            sampled = self.sampler.sample([play.trajectory.ids for play in live], request)
            steps = []
            for play, (completion,) in zip(live, sampled, strict=True):
                turn = self.renderer.read_turn(play.episode.problem, play.opening, completion)
                play.trajectory = play.trajectory.with_turn(completion, turn.text).with_messages([turn.message])
                steps.append(partial(play.episode.step, turn, is_last=number == max_turns))
            for play, replies in zip(live, self._each(live, steps), strict=True):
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
            results |= zip(own, environment.each([calls[at] for at in own]), strict=True)
        return [results[at] for at in range(len(plays))]

    def _report_errors(self, prompts: Sequence[Prompt], trajectories: Sequence[Trajectory], samples: int) -> None:
        """Warn of a failed episode. A batch's worth of them in a row means that the environment is dead."""
        rollout = self.renderer.config.rollout
        for at, trajectory in enumerate(trajectories):
            environment = self.environments[prompts[at // samples].problem.task]
            if not (error := trajectory.outcome and trajectory.outcome.error):
                environment.failures_in_a_row = 0
                continue
            environment.failures_in_a_row += 1
            environment.warn_once("failed", f"{error} Such episodes get no reward, and ended/environment counts them.")
            if environment.failures_in_a_row >= rollout.prompts_per_step * rollout.num_generations:
                raise RunError(f"The environment failed in {environment.failures_in_a_row} episodes in a row. {error}")


def _without_escapes(trajectories: Sequence[Trajectory]) -> tuple[Trajectory, ...]:
    """A game that a limit ended earns no more than the group's worst loss, or stalling would beat playing."""
    outcomes = [each.outcome for each in trajectories if each.outcome]
    worst = min((each.rewards.get("environment") or 0 for each in outcomes if each.ending == "finished"), default=0)
    lowered = [
        replace(each, rewards={"environment": min(worst, reward)})
        if worst < 0 and each.ending != "finished" and (reward := each.rewards.get("environment")) is not None
        else each
        for each in outcomes
    ]
    return tuple(replace(each, outcome=outcome) for each, outcome in zip(trajectories, lowered, strict=True))
