"""Prompts, completions and rewards as a TRL script expects them."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from trl.chat_template_utils import parse_response
from trl.data_utils import prepare_multimodal_messages

from fastgrpo.compat import generation
from fastgrpo.compat.data import TASK, to_problem
from fastgrpo.core.limits import WATCHDOG
from fastgrpo.core.records import Group, Problem, Prompt, Score, Tokens, Trajectory, trajectories_of
from fastgrpo.rollouts import Renderer, RolloutWorker
from fastgrpo.rollouts.prompts import cut_at_stop
from fastgrpo.rollouts.templates import CLOCK


class ScriptRollouts:
    """From a dataset's rows to scored groups, under the trainer's settings as they are now."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        trainer.chat_template_kwargs = CLOCK | trainer.chat_template_kwargs  # for the reward models' templates
        renderer = ScriptRenderer(trainer.run_config, trainer.backend.tokenizer)
        environments = {TASK: trainer.environment} if trainer.environment else {}
        self.worker = RolloutWorker(renderer, trainer.backend, ScriptScorer(trainer), environments)

    def roll_out(
        self, rows: Sequence[Mapping[str, Any]], samples: int, seed: int, *, is_corrected: bool = False
    ) -> list[Group]:
        environment = self._trainer.environment
        renderer = self.worker.renderer
        problems = [to_problem(row, bool(environment and environment.has_instances)) for row in rows]
        prompts = [renderer.render(environment.with_tools(each) if environment else each) for each in problems]
        sampling = renderer.sampling(samples, renderer.config.rollout.temperature, seed)
        sampling = replace(sampling, is_corrected=is_corrected, **generation.filters(self._trainer.args))
        sampling = replace(sampling, version=self._trainer.learner.version)
        self.worker.scoring_seconds = 0.0
        return self.worker.rollout(prompts, sampling, self._trainer.state)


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


@dataclass(frozen=True)
class ScriptScorer:
    """Calls the reward functions and models through TRL's own method, and keeps their values under TRL's names."""

    trainer: Any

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
            table = trainer._calculate_rewards(rows, prompts, completions, ids).tolist()
        scores = map(self._score, table, trajectories)
        trainer._logs["prompt"].extend(prompts)  # for `log_completions`
        trainer._logs["completion"].extend(completions)
        return [group.with_values("score", list(islice(scores, len(group.trajectories)))) for group in groups]

    def _texts(self, problem: Problem, trajectory: Trajectory) -> tuple[Any, Any]:
        if trajectory.outcome:
            return deepcopy(list(trajectory.prompt)), deepcopy(list(trajectory.messages))
        if not problem.messages:
            return problem.question, trajectory.text
        message = {"role": "assistant", "content": trajectory.text}
        tokenizer = self.trainer._tokenizer
        if getattr(tokenizer, "response_template", None):
            prompt = [token for token in trajectory.ids[: -len(trajectory.completion_ids)] if token >= 0]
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
