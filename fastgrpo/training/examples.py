"""Collects the worked examples of a warm start."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tqdm.auto import tqdm

from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.config import Config
from fastgrpo.core import UserError, derive_seed
from fastgrpo.core.records import Group, Problem, Prompt, Row, Tokens
from fastgrpo.problems import Mix, Solutions
from fastgrpo.problems.recordings import read_recordings
from fastgrpo.problems.turn_weights import is_marked_as_taught, is_muted
from fastgrpo.rollouts import Renderer, RolloutWorker
from fastgrpo.rollouts.replay import Unteachable, check_turns, replay
from fastgrpo.rollouts.teacher import open_teacher

log = logging.getLogger(__name__)

_CHUNK = 32  # problems that are solved at a time
_TEACHER_SAMPLES = 4
_PATIENCE = 128  # problems in a row without an example


class Reason(NamedTuple):
    """Why a problem gives no example."""

    cause: str
    remedy: str
    is_fault: bool = False  # the data holds something that cannot be taught as it was meant


_UNSOLVED = Reason(
    "no right solution",
    "Try one with `fastgrpo score`; a teacher may need easier problems or a higher rollout.max_tokens.",
)
_HELD_OUT = Reason("a held-out problem", "Record episodes of training problems.")
_MUTED = Reason("weight: 0, or a mark like it, on every reply", "Mark the turns to teach with weight: 1.")
_LONG_PROMPT = Reason("a prompt too long for model.max_seq_length", "Raise it.")
_LONG_SOLUTION = Reason("a solution longer than rollout.max_tokens", "Raise it.")
_LONG_EPISODE = Reason("an episode longer than model.max_seq_length or rollout.episode_tokens", "Raise it.")
_STOPPED = Reason("a rollout.stop text inside the solution, or a stop token", "Remove it from one or the other.")

Solution = str | Problem | Reason | None
"""A completion, an episode as a problem with its recording, or why the data's cannot be taught."""


@dataclass(frozen=True)
class Example:
    """A line of examples.jsonl."""

    task: str
    prompt: str
    answer: str | None
    completion: str
    prompt_ids: Tokens
    completion_ids: Tokens
    completion_mask: tuple[bool, ...] | None = None  # in an episode: which of those tokens are the model's

    @property
    def targets(self) -> int:
        return sum(self.completion_mask) if self.completion_mask else len(self.completion_ids)

    def row(self, weight: float) -> Row:
        ids = (*self.prompt_ids, *self.completion_ids)
        mask = (False,) * len(self.prompt_ids) + tuple(self.completion_mask or [True] * len(self.completion_ids))
        return Row(ids, mask, (1.0,) * len(ids), (0.0,) * len(ids), weight)


def collect_examples(
    mix: Mix, solutions: Mapping[str, Solutions], worker: RolloutWorker, tokenizer: Tokenizer
) -> list[Example]:
    """Solve the mix's next training problems, until there are enough examples or a pass over the problems ends."""
    if worker.renderer.config.warm_start.episodes:
        return _recorded(mix, worker.renderer)
    if not any(each.come_from_teacher for each in solutions.values()):
        return _collect(mix, solutions, worker.renderer, None)
    with open_teacher(worker.renderer.config, tokenizer) as teacher:
        return _collect(mix, solutions, worker.renderer, replace(worker, sampler=teacher))


def source_problems(config: Config, mix: Mix, examples: int) -> Iterator[Problem]:
    """Yield, in order, all the problems that so many examples can have come from."""
    if config.warm_start.episodes:
        yield from read_recordings(config, mix.tasks)
        return
    for _ in range(examples * (_PATIENCE + _CHUNK)):
        yield mix.next_problem()


def _collect(
    mix: Mix, solutions: Mapping[str, Solutions], renderer: Renderer, teacher: RolloutWorker | None
) -> list[Example]:
    settings = renderer.config.warm_start
    wanted = min(settings.steps * settings.batch_size, settings.examples or sys.maxsize)
    most = sum(sys.maxsize if task.epoch_size is None else task.epoch_size for task in mix.tasks.values())
    examples: list[Example] = []
    left_out: Counter[Reason] = Counter()
    drawn = misses = 0
    with tqdm(desc="Worked examples", total=min(wanted, most), delay=5) as bar:
        while len(examples) < wanted and drawn < most and misses < _PATIENCE:
            prompts = [renderer.render(mix.next_problem()) for _ in range(min(_CHUNK, most - drawn))]
            for prompt, text in zip(prompts, _solve(prompts, solutions, renderer, teacher, drawn), strict=True):
                found = _example(prompt, text, renderer)
                if isinstance(found, Reason):
                    left_out[found] += 1
                    misses += 1
                else:
                    examples.append(found)
                    misses = 0
            drawn += len(prompts)
            bar.update(min(len(examples), wanted) - bar.n)
    examples = examples[:wanted]
    _check_and_log(examples, left_out, drawn)
    return examples


def _recorded(mix: Mix, renderer: Renderer) -> list[Example]:
    """Return the examples in `warm_start.episodes`, less those of held-out problems."""
    config = renderer.config
    found = []
    for problem in read_recordings(config, mix.tasks):
        is_held_out = mix.tasks[problem.task].holds_out(problem)
        found.append(_HELD_OUT if is_held_out else _episode_example(problem, renderer))
    examples = [each for each in found if isinstance(each, Example)][: config.warm_start.examples]
    _check_and_log(examples, Counter(each for each in found if isinstance(each, Reason)), len(found))
    return examples


def _check_and_log(examples: list[Example], left_out: Counter[Reason], drawn: int) -> None:
    """Refuse a warm start without examples, or whose data has many faults."""
    reasons = ", ".join(f"{count:,} with {reason.cause}" for reason, count in left_out.most_common())
    if not examples:
        remedy = left_out.most_common(1)[0][0].remedy
        raise UserError(f"The warm start has no examples: of {drawn:,} problems, there were {reasons}. {remedy}")
    faults = Counter({reason: count for reason, count in left_out.items() if reason.is_fault})
    if faults.total() > drawn / 10:
        reason, count = faults.most_common(1)[0]
        raise UserError(
            f"The warm start cannot teach {faults.total():,} of {drawn:,} conversations: "
            f"there were {count:,} with {reason.cause}. {reason.remedy}"
        )
    log.info("Warm start on %s worked examples.%s", f"{len(examples):,}", f" Left out: {reasons}." if reasons else "")


def _example(prompt: Prompt, solution: Solution, renderer: Renderer) -> Example | Reason:
    """Return the example, or the reason why there is none."""
    problem = prompt.problem
    if not renderer.fits(prompt):
        return _LONG_PROMPT
    if solution is None:
        return _UNSOLVED
    if isinstance(solution, Reason):
        return solution
    if isinstance(solution, Problem):
        return _episode_example(solution, renderer)
    if renderer.stops_early(solution):
        return _STOPPED
    ids = renderer.encode(prompt, solution)
    if len(ids) > renderer.config.rollout.max_tokens:
        return _LONG_SOLUTION
    return Example(problem.task, problem.question, problem.answer, solution, prompt.ids, ids)


def _from_conversation(problem: Problem, text: str | None, renderer: Renderer) -> Solution:
    """Return the text as the solution, or the whole conversation if an earlier turn is marked to be taught too."""
    if not problem.recording:
        return text
    try:
        check_turns(renderer, problem.recording, has_tools=False)
    except Unteachable as fault:
        return Reason(fault.cause, fault.remedy, is_fault=True)
    last = problem.recording[-1]
    if text is None and not is_muted(last):
        return None
    if _first_taught(problem) == len(problem.chat):
        return text or _MUTED
    if not renderer.template:
        return Reason("an earlier turn marked to be taught", "That needs a chat template.", is_fault=True)
    return replace(problem, recording=({"role": "assistant", "content": text} if text else last,))


def _first_taught(problem: Problem) -> int:
    """Return the index of the prompt's first reply that is marked to be taught, or else the prompt's length."""
    for index, turn in enumerate(problem.chat):
        if index > 0 and turn["role"] == "assistant" and is_marked_as_taught(turn):
            return index
    return len(problem.chat)


def _episode_example(problem: Problem, renderer: Renderer) -> Example | Reason:
    chat = problem.chat
    first = _first_taught(problem)
    problem = replace(problem, messages=chat[:first], recording=(*chat[first:], *problem.recording))
    prompt = renderer.render(problem)
    try:
        episode = replay(renderer, prompt, problem.recording)
    except Unteachable as fault:
        return Reason(fault.cause, fault.remedy, is_fault=True)
    if not any(episode.mask):
        return _MUTED
    if len(episode.ids) > renderer.episode_limit(prompt):
        return _LONG_EPISODE
    ids = episode.ids[len(prompt.ids) :]
    mask = episode.mask[len(prompt.ids) :]
    return Example(problem.task, problem.question, problem.answer, episode.text, prompt.ids, ids, mask)


def _solve(
    prompts: Sequence[Prompt],
    solutions: Mapping[str, Solutions],
    renderer: Renderer,
    teacher: RolloutWorker | None,
    drawn: int,
) -> list[Solution]:
    texts: dict[int, Solution] = {}
    for name, own in solutions.items():
        asked = {at: each for at, each in enumerate(prompts) if each.problem.task == name and renderer.fits(each)}
        found: Sequence[Solution]
        if teacher and own.come_from_teacher:
            found = _ask_teacher(teacher, [*asked.values()], own, derive_seed("teacher", name, drawn))
        elif own.are_episodes:
            found = [own.record(each.problem, derive_seed("warm start", drawn, at)) for at, each in asked.items()]
        else:
            problems = [prompt.problem for prompt in asked.values()]
            found = written = own.write(problems)
            if own.come_from_data:
                found = [_from_conversation(*pair, renderer) for pair in zip(problems, written, strict=True)]
        texts |= zip(asked, found, strict=True)
    return [texts.get(at) for at in range(len(prompts))]


def _ask_teacher(teacher: RolloutWorker, prompts: list[Prompt], solutions: Solutions, seed: int) -> Sequence[Solution]:
    """Return each prompt's shortest right sample. One that is right outside the layout is put into it."""
    config = teacher.renderer.config
    sampling = teacher.renderer.sampling(_TEACHER_SAMPLES, config.rollout.temperature, seed)
    groups = teacher.rollout(prompts, replace(sampling, seed=derive_seed(seed, config.train.seed)))
    if solutions.are_episodes:
        return [_shortest_win(group) for group in groups]
    texts = []
    for group in groups:
        right = [t.text for t in group.trajectories if (t.score.lenient or t.score.correct) and not t.truncated]
        texts.append(solutions.laid_out(group.problem, min(right, key=len)) if right else None)
    return solutions.verified([group.problem for group in groups], texts)


def _shortest_win(group: Group) -> Problem | None:
    wins = [each for each in group.trajectories if each.score.correct and not each.is_void]
    if not wins:
        return None
    shortest = min(wins, key=lambda each: len(each.ids))
    return replace(group.problem, messages=shortest.prompt, recording=shortest.messages)
