"""Prompts, completions and rewards as a TRL script expects them."""

import inspect
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any
from unittest.mock import patch

import trl
from trl.chat_template_utils import parse_response
from trl.data_utils import prepare_multimodal_messages

from fastgrpo.compat import generation
from fastgrpo.compat.data import TASK, to_problem
from fastgrpo.compat.rollout_func import call_rollout_func
from fastgrpo.core import derive_seed, ranks
from fastgrpo.core.limits import WATCHDOG
from fastgrpo.core.records import Group, Problem, Prompt, Score, Tokens, Trajectory, trajectories_of
from fastgrpo.rollouts import Renderer, RolloutWorker
from fastgrpo.rollouts.prompts import cut_at_stop
from fastgrpo.rollouts.templates import CLOCK

Texts = list[tuple[Any, Any]]  # each prompt and completion, as reward functions get them


class ScriptRollouts:
    """From a dataset's rows to scored groups, under the trainer's settings as they are now."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        trainer.chat_template_kwargs = CLOCK | trainer.chat_template_kwargs  # for the reward models' templates
        renderer = ScriptRenderer(trainer.run_config, trainer.backend.tokenizer)
        environments = {TASK: trainer.environment} if trainer.environment else {}
        self._scorer = ScriptScorer(trainer)
        self.worker = RolloutWorker(renderer, trainer.backend, self._scorer, environments)

    def roll_out(
        self, rows: Sequence[Mapping[str, Any]], samples: int, seed: int, *, is_corrected: bool = False
    ) -> list[Group]:
        """Return a group for each row, on every rank.

        As in TRL, each rank samples and scores an equal run of the completions, so a group may span several ranks.
        """
        trainer, environment = self._trainer, self._trainer.environment
        problems = [to_problem(row, bool(environment and environment.has_instances)) for row in rows]
        if environment:
            problems = [environment.with_tools(each) for each in problems]
        # Groups are cut into parts of this size, which no two ranks share.
        size = math.gcd(samples, len(rows) * samples // ranks.count())
        parts = [number // samples for number in range(0, len(rows) * samples, size)]
        own = ranks.blocks(parts)[ranks.index()]

        def play_own() -> tuple[list[Trajectory], Texts]:
            self.worker.scoring_seconds = 0.0
            if trainer.rollout_func:
                groups = self._from_script([problems[number] for number in own], size)
            else:
                groups = self._sample(problems, own, size, seed, is_corrected)
            return trajectories_of(groups), self._scorer.texts

        trajectories, texts = zip(*ranks.gather_results(play_own), strict=True)
        for prompt, completion in chain(*texts):  # for `log_completions`
            trainer._logs["prompt"].append(prompt)
            trainer._logs["completion"].append(completion)
        in_order = chain(*trajectories)
        return [Group(problem, tuple(islice(in_order, samples))) for problem in problems]

    def _sample(
        self, problems: Sequence[Problem], numbers: Sequence[int], samples: int, seed: int, is_corrected: bool
    ) -> list[Group]:
        """Sample and score a group on the problem of each of these numbers."""
        trainer, renderer = self._trainer, self.worker.renderer
        prompts = [replace(renderer.render(problems[at]), episode_seed=derive_seed(seed, at)) for at in numbers]
        own_seed = seed if ranks.is_writer() else derive_seed(seed, "rank", ranks.index())
        sampling = renderer.sampling(samples, renderer.config.rollout.temperature, own_seed)
        sampling = replace(sampling, **generation.filters(generation.settings(trainer.args)))
        sampling = replace(sampling, is_corrected=is_corrected, version=trainer.learner.version)
        return self.worker.rollout(prompts, sampling, trainer.state)

    def _from_script(self, problems: Sequence[Problem], samples: int) -> list[Group]:
        repeated = [problem for problem in problems for _ in range(samples)]
        groups = call_rollout_func(self._trainer, repeated)
        started = time.perf_counter()
        groups = self._scorer.score(groups, self._trainer.state)
        self.worker.scoring_seconds = time.perf_counter() - started
        return groups


class ScriptRenderer(Renderer):
    """The chat template for messages, none for text, and nothing of our own around either."""

    def render(self, problem: Problem) -> Prompt:
        pretrained = self._tokenizer.pretrained
        if not problem.messages:
            return Prompt(problem, tuple(pretrained(text=problem.question)["input_ids"]), "")
        options = {"tools": list(problem.tools) or None} | CLOCK | self.config.prompt.template_args
        messages = list(problem.messages)
        if problem.pictures:
            processor = self._tokenizer.processor
            options |= {"chat_template": processor.pretrained.chat_template, "tokenize": False}
            text = pretrained.apply_chat_template(messages, add_generation_prompt=True, **options)
            return Prompt(problem, processor.encode(text, problem.pictures), "")
        if self.template and self.template.needs_parts:
            messages = prepare_multimodal_messages(messages)
        encoded = pretrained.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, **options)
        return Prompt(problem, tuple(encoded["input_ids"]), "")

    def decode(self, ids: Tokens) -> str:
        return cut_at_stop(self._tokenizer.pretrained.decode(list(ids), skip_special_tokens=True), self.config)


@dataclass
class ScriptScorer:
    """Calls the reward functions and models through TRL's own method, and keeps their values under TRL's names."""

    trainer: Any
    texts: Texts = field(default_factory=list)  # of the last call

    def score(self, groups: Sequence[Group], trainer_state: Any) -> list[Group]:
        trainer = self.trainer
        rows, prompts, completions = [], [], []
        for group in groups:
            for trajectory in group.trajectories:
                prompt, completion = self._texts(group.problem, trajectory)
                rows.append(deepcopy(group.problem.columns))
                prompts.append(prompt)
                completions.append(completion)
        trajectories = trajectories_of(groups)
        instances = [each.outcome and each.outcome.instance for each in trajectories]
        trainer.environments = None if instances[0] is None else instances
        with WATCHDOG.watching("A reward function"):
            ids = [list(each.completion_ids) for each in trajectories]
            table = self._own_rewards(rows, prompts, completions, ids)
        scores = map(self._score, table, trajectories)
        self.texts = list(zip(prompts, completions, strict=True))
        return [group.with_values("score", list(islice(scores, len(group.trajectories)))) for group in groups]

    def _own_rewards(self, rows: Sequence[Any], *arguments: Any) -> Sequence[Sequence[float]]:
        """Return each function's value for each of this rank's completions."""
        calculate = self.trainer._calculate_rewards
        is_trls = getattr(calculate, "__func__", None) is trl.GRPOTrainer._calculate_rewards
        with ExitStack() as stack:
            # TRL's method ends in a collective, where the other ranks would wait in vain for one whose reward failed.
            if is_trls and ranks.count() > 1:
                stack.enter_context(patch.dict(inspect.unwrap(calculate).__globals__, gather=lambda own: own))
            table = calculate(rows, *arguments).tolist()
        return table if len(table) == len(rows) else ranks.blocks(table)[ranks.index()]

    def _texts(self, problem: Problem, trajectory: Trajectory) -> tuple[Any, Any]:
        if trajectory.outcome:
            return deepcopy(list(trajectory.prompt)), deepcopy(list(trajectory.messages))
        if not problem.messages:
            return problem.question, trajectory.text
        message = {"role": "assistant", "content": trajectory.text}
        tokenizer = self.trainer._tokenizer
        if getattr(tokenizer, "response_template", None):
            length = len(trajectory.ids) - len(trajectory.completion_ids)
            prompt = [token for token in trajectory.ids[:length] if token >= 0]
            message = parse_response(tokenizer, list(trajectory.completion_ids), prefix=prompt)
        return deepcopy(list(problem.messages)), [message]

    def _score(self, values: Sequence[float], trajectory: Trajectory) -> Score:
        """Weigh the functions' values into one reward, which is None where every function gave None."""
        trainer = self.trainer
        own = trajectory.outcome.rewards if trajectory.outcome else {}
        rewards: dict[str, float | None] = {}
        for number, (name, value) in enumerate(zip(trainer.reward_func_names, values, strict=True), 1):
            key = f"{name}_{number}" if name in rewards else name  # two functions may share a name
            rewards[key] = None if math.isnan(value) else value
        weights = [*trainer.reward_weights.tolist(), *[1.0] * len(own)]
        pairs = zip(weights, [*rewards.values(), *own.values()], strict=True)
        terms = [weight * value for weight, value in pairs if value is not None]
        answer = trajectory.text.strip() or None
        return Score(answer, rewards={**rewards, **own}, reward=sum(terms) if terms else None)
