"""The driver's side of training: it gives the problems and the rewards, and is told of each step."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from fastgrpo.core import RunError, UserError
from fastgrpo.core.disk import staged
from fastgrpo.core.records import Group, Metrics, Problem, Prompt, Score
from fastgrpo.gguf.lora import write_adapter
from fastgrpo.gguf.vocabulary import adds_bos
from fastgrpo.qlora.options import Options
from fastgrpo.qlora.protocol import Channel, decimal, parse_prompt, parse_rewards
from fastgrpo.rollouts import Renderer

log = logging.getLogger(__name__)


class Driver(TrainerCallback):
    """The program at the other end of the channel, as the trainer's source of problems, scorer and callback."""

    def __init__(self, options: Options, channel: Channel, model: Any) -> None:
        self._options = options
        self._channel = channel
        self._model = model
        self.finished_steps = 0
        self.loss = 0.0

    def next_problem(self) -> Problem:
        prompt = parse_prompt(self._channel.ask(f"PROMPT_REQ:{self.finished_steps + 1}"))
        return Problem(self._options.config.task.title, prompt, None)

    def observe(self, groups: Sequence[Group]) -> dict[str, Metrics]:
        return {}

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Do nothing: the driver keeps its own place in the problems."""

    def score(self, groups: Sequence[Group], trainer_state: Any) -> list[Group]:
        [group] = groups
        count = len(group.trajectories)
        for number, trajectory in enumerate(group.trajectories, 1):
            self._channel.send(f"GEN:{number}/{count}", trajectory.text)
        rewards = parse_rewards(self._channel.ask(f"REWARD_REQ:{count}"), count)
        return [group.with_values("score", [Score(reward=reward) for reward in rewards])]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._channel.allow_stop(True)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._channel.allow_stop(False)  # or half of the weights would be a step ahead

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:  # the closing summary
            return
        if not math.isfinite(logs["loss"]):
            raise RunError(f"The loss of step {state.global_step} is not a number. Try a lower -lr.")
        step = self.finished_steps = state.global_step
        self.loss = logs["loss"]
        self._channel.send("PROGRESS", f"step={step}/{state.max_steps} loss={decimal(self.loss)} epoch=1/1")
        if self._options.save_every and step % self._options.save_every == 0:
            path = self._options.checkpoint(step)
            self.save(path)
            self._channel.send("CHECKPOINT", str(path))

    def save(self, path: Path) -> None:
        target = path.resolve()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with staged(target) as partial:
                write_adapter(self._model, partial)
        except OSError as error:
            raise RunError(f"Could not write {path}: {error}") from error
        log.info("Saved the adapter of step %d to %s.", self.finished_steps, path)


class DriverRenderer(Renderer):
    def render(self, problem: Problem) -> Prompt:
        """Render the prompt, and refuse one that does not fit: the protocol has no way to ask for another prompt."""
        pretrained = self._tokenizer.pretrained
        markers = tuple(token.content for token in pretrained.added_tokens_decoder.values() if token.special)
        if problem.question.startswith(markers):  # the driver has applied a chat template itself
            has_bos = adds_bos(pretrained) and problem.question.startswith(pretrained.bos_token)
            prompt = Prompt(problem, tuple(pretrained(problem.question, add_special_tokens=not has_bos).input_ids), "")
        else:
            prompt = super().render(problem)
        if not prompt.ids:
            raise UserError("The prompt is empty.")
        if not self.fits(prompt):
            raise UserError(
                f"The prompt is too long: its {len(prompt.ids)} tokens and a completion of up to "
                f"{self.config.rollout.max_tokens} do not fit in {self._context}. "
                "Raise -c, up to the model's own limit, or lower --grpo-max-tokens."
            )
        return prompt
