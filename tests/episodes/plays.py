"""Episodes with a real tokenizer and template, and a sampler that says what it is told to."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

from fastgrpo import backends
from fastgrpo.config import load_config
from fastgrpo.core.records import Completion
from fastgrpo.problems.mix import open_mix
from fastgrpo.rollouts.worker import RolloutWorker
from tests.samplers import Scripted
from tests.tiny import quick_settings

ROWS = [{"question": f"What is {n} + {n}?", "answer": str(2 * n)} for n in range(12)]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


class Echo:
    """Lasts as many turns as the last move's length decides, and pays for an even one."""

    def reset(self, seed=None):
        self.turns = 0
        return f"Game {seed % 3}.", {}

    def step(self, text):
        self.turns += 1
        is_over = self.turns >= 3 + len(text) % 2
        return f"{len(text)} letters.", float(is_over and len(text) % 2 == 0), is_over, False, {}


@dataclass
class Script(Scripted):
    """Each turn is a text, or a list with one for each episode that is still being played."""

    tokenizer: object
    turns: list
    requests: list = field(default_factory=list)
    context: int = 4000

    def write(self, requests, sampling):
        turn = self.turns[min(len(self.requests), len(self.turns) - 1)]
        self.requests.append([request.prompt for request in requests])
        texts = [turn] * len(requests) if isinstance(turn, str) else turn
        return [self._completion(text, sampling, each.budget) for text, each in zip(texts, requests, strict=True)]

    def _completion(self, text, sampling, budget):
        ids = self.tokenizer.pretrained.encode(text, add_special_tokens=False)
        if not self.tokenizer.has_stopped(ids or [0], sampling):
            ids.append(self.tokenizer.pretrained.eos_token_id)
        kept = tuple(ids[:budget])
        return Completion(kept, (-1.0,) * len(kept), len(kept) < len(ids))


@contextmanager
def scripted(model, task, turns, **more):
    """A worker, and the mix that it plays."""
    settings = {"prompt__style": "none", "rollout__max_tokens": 200, "model__max_seq_length": 4000} | more
    config = load_config(task=task, settings=quick_settings(model, **settings))
    with open_mix(config) as mix:
        yield RolloutWorker.for_tasks(config, mix.tasks, Script(backends.load_tokenizer(config.model), turns)), mix


def roll_out(worker, mix, samples=2, problems=1):
    prompts = [worker.renderer.render(mix.next_problem()) for _ in range(problems)]
    groups = worker.rollout(prompts, worker.renderer.sampling(samples, 1.0, seed=0))
    return [trajectory for group in groups for trajectory in group.trajectories]


def play(model, task, turns, samples=2, problems=1, **more):
    with scripted(model, task, turns, **more) as (worker, mix):
        return roll_out(worker, mix, samples, problems)


def with_tools(*tools, **more):
    return {"data": ROWS[1:2], "held_out": 0, "tools": list(tools), "extract": "last_number", **more}


def replies(trajectory):
    return [message["content"] for message in trajectory.messages if message["role"] != "assistant"]
