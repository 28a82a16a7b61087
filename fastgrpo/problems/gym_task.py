"""A reasoning-gym task: its stream of training problems, its held-out problems and its curriculum."""

import hashlib
import logging
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from typing import Any

from tqdm import tqdm

from fastgrpo.config import TaskConfig
from fastgrpo.core import UserError, derive_seed
from fastgrpo.core.records import Group, Problem
from fastgrpo.gym import Gym, Item, Source, Verdict
from fastgrpo.gym.workers import Failure
from fastgrpo.problems.task import HeldOut, Split, Task

log = logging.getLogger(__name__)

_PATIENCE = 1000  # items in a row with nothing of use, before a task counts as exhausted
_WINDOW = 24  # groups to see before judging a level
_IMBALANCE = 1 / 3  # the share of a window by which one kind of group must prevail, for the level to move
_FIRST_BLOCK = 4
_BLOCK = 32  # the most items in a block, and the most that may fail in a row
_BLOCKS_AHEAD = 3
_MOST_TIMEOUTS = 4  # among the failures in a row, of a source that gets no patience
_SAMPLES = 4  # items that stand for a user's own dataset


class GeneratorError(UserError):
    def __init__(self, task: str, count: int, last: Failure) -> None:
        remedy = "Make them smaller with its params" if last.timed_out else "Check its params"
        super().__init__(f"{task} failed to make {count} problems in a row. The last: {last.reason}. {remedy}.")
        self.last = last


def split_of(question: str) -> Split:
    """Assign a question to a split: 20% for the final figure, 10% for validation, and the rest for training.

    Seeds cannot separate training from evaluation, because many tasks repeat their questions. So a question's
    text alone decides: the split then holds for every seed, size, level and mix, and for every run.
    """
    tenth = derive_seed("".join(question.split())) % 10
    if tenth < 2:
        return "eval"
    return "validation" if tenth == 2 else "train"


@dataclass
class Curriculum:
    """Keeps a task at the level where its groups have signal.

    A group that is all right or all wrong teaches nothing, so when one kind prevails the level moves away from it.
    """

    levels: int
    level: int = 0
    recent: list[int] = field(default_factory=list)  # this level's latest groups: 1 all right, -1 all wrong, else 0

    def observe(self, verdicts: list[bool]) -> None:
        all_right, all_wrong = all(verdicts), not any(verdicts)
        self.recent = [*self.recent, all_right - all_wrong][-_WINDOW:]
        balance = sum(self.recent) / _WINDOW
        if len(self.recent) < _WINDOW or abs(balance) <= _IMBALANCE:
            return
        level = self.level + (1 if balance > 0 else -1)
        if 0 <= level < self.levels:
            self.level = level
            self.recent = []


class ItemStream:
    """A source's items in order, generated in the background before they are asked for."""

    def __init__(self, gym: Gym, source: Source, position: int = 0, *, read_ahead: bool = True) -> None:
        self.position = position  # the index of the next item
        self.failures = 0  # items that were skipped because their generator hung or raised
        self._gym = gym
        self._source = source
        self._ahead = _BLOCKS_AHEAD if read_ahead else 0
        self._items = self._generate()

    def __next__(self) -> Item:
        failed = timeouts = 0
        # A source that has worked before may only be unlucky, so it gets longer, unless there is another to turn to.
        is_patient = self.position > self.failures and not self._source.hasty
        while True:
            item = next(self._items)
            self.position += 1
            if not isinstance(item, Failure):
                return item
            self.failures += 1
            failed += 1
            timeouts += item.timed_out
            if failed == _BLOCK or (timeouts == _MOST_TIMEOUTS and not is_patient):
                self.pause()
                raise GeneratorError(self._source.task, failed, item)
            if self.failures == 1:
                log.warning("A problem of %s is skipped, as later ones may be: %s.", self._source.task, item.reason)

    def _generate(self) -> Generator[Item | Failure, None, None]:
        thread = ThreadPoolExecutor(1)
        blocks: deque[Future[list[Item | Failure]]] = deque()
        first = start = self.position
        try:
            while True:
                # Blocks grow with use, because some generators take a second for each item.
                size = min(_BLOCK, _FIRST_BLOCK + (start - first) // 2)
                blocks.append(thread.submit(self._gym.attempt, self._source, range(start, start + size)))
                start += size
                if len(blocks) > self._ahead:
                    yield from blocks.popleft().result()
        finally:
            thread.shutdown(wait=False, cancel_futures=True)

    def pause(self) -> None:
        """Stop working ahead until more items are needed."""
        self._items.close()
        self._items = self._generate()


class GymTask(Task):
    def __init__(self, config: TaskConfig, gym: Gym, run_seed: int) -> None:
        super().__init__(config, run_seed)
        gym.check(config.name, config.params)
        self._gym = gym
        self._levels = gym.levels(config.name, config.params) if config.curriculum else [config.params]
        if not self._levels:
            raise UserError(f"{config.name} has no levels. Set task.curriculum=false.")
        self._curriculum = Curriculum(len(self._levels))
        self._streams: dict[int, ItemStream] = {}
        self._taken = [0] * len(self._levels)
        held_source = Source(config.name, config.params, derive_seed(config.seed, "held out"))
        self._held_stream = ItemStream(gym, held_source, read_ahead=False)
        self._held: dict[str, dict[str, Problem]] = {"eval": {}, "validation": {}}
        is_custom = gym.is_custom(config.name)
        self._digest = self._check_custom_dataset() if is_custom else f"reasoning-gym {version('reasoning-gym')}"

    def _check_custom_dataset(self) -> str:
        """Check a user's own dataset on a few items, and return a hash of those and of its code."""
        first = self.first_items(_SAMPLES)
        samples = [(problem.question, problem.answer) for problem in first]
        if samples != [(problem.question, problem.answer) for problem in self.first_items(_SAMPLES)]:
            raise UserError(
                f"{self.name} makes other problems from the same seed, so none could be held out or resumed. "
                "Draw from `random.Random(self.seed + idx)`."
            )
        solved = [problem for problem in first if problem.answer is not None]
        verdicts = self.judge(solved, [problem.answer for problem in solved])
        if verdicts and not any(verdict.correct for verdict in verdicts):
            outcome = verdicts[0].error or f"it gives {verdicts[0].gym_score}"
            log.warning("The scorer of %s does not give 1 to the dataset's own answers: %s.", self.name, outcome)
        return hashlib.sha256(ascii((self._gym.code_digest(self.config.name), samples)).encode()).hexdigest()

    def next_problem(self) -> Problem:
        while True:
            level = self._curriculum.level
            try:
                return self._draw(level)
            except GeneratorError as error:
                if level == 0:
                    raise
                log.warning("%s stays below level %d, whose problems fail: %s.", self.name, level, error.last.reason)
                self._curriculum = Curriculum(levels=level, level=level - 1)

    def _draw(self, level: int) -> Problem:
        if level not in self._streams or self._taken[level] == self.config.size:
            self._open(level, position=0)
            self._taken[level] = 0
        for _ in range(_PATIENCE):
            item = next(self._streams[level])
            if split_of(item.question) == "train":
                self._taken[level] += 1
                return self.problem(item, level if self.config.curriculum else None)
        raise UserError(f"{self.name} has so few questions that all are held out. Widen task.params.")

    def held_out(self, split: HeldOut, size: int) -> list[Problem]:
        found = self._held[split]
        misses = 0
        with tqdm(desc=f"Held-out problems of {self.name}", total=size, initial=len(found), delay=5) as bar:
            while len(found) < size and misses < _PATIENCE:
                before = len(found)
                item = next(self._held_stream)
                its_split = split_of(item.question)
                if its_split != "train":  # the two splits share one stream, so the other's items are kept too
                    self._held[its_split].setdefault(item.question, self.problem(item))
                misses = 0 if len(found) > before else misses + 1
                bar.update(len(found) - before)
        if len(found) < size and split == "eval":
            raise UserError(
                f"{self.name} is too small to hold out {size} problems: only {len(found)} were found. "
                f"Set eval.size={len(found)}, or widen task.params."
            )
        return list(found.values())[:size]

    def holds_out(self, problem: Problem) -> bool:
        return split_of(problem.question) != "train"

    def first_items(self, size: int) -> list[Problem]:
        """Return the problems that reasoning-gym itself lists for this seed, held out or not."""
        source = Source(self.config.name, self.config.params, self.config.seed)
        # A few come first, so that a generator that always hangs does not cost a time limit for every item.
        results = self._gym.attempt(source, range(min(size, _MOST_TIMEOUTS)))
        if not all(isinstance(each, Failure) and each.timed_out for each in results):
            results += self._gym.attempt(source, range(len(results), size))
        failures = [each for each in results if isinstance(each, Failure)]
        if len(failures) == len(results):
            raise GeneratorError(self.name, len(failures), failures[-1])
        if failures:
            log.warning("%s lacks %d of its %d problems: %s.", self.name, len(failures), size, failures[-1].reason)
        return [self.problem(item) for item in results if isinstance(item, Item)]

    def judge(self, problems: Sequence[Problem], answers: Sequence[str | None]) -> list[Verdict]:
        return self._gym.judge([(problem.reference, answer) for problem, answer in zip(problems, answers, strict=True)])

    def observe(self, groups: Sequence[Group]) -> dict[str, float]:
        level = self._curriculum.level
        for group in groups:
            if group.problem.level == self._curriculum.level:
                self._curriculum.observe([bool(each.score.correct) for each in group.trajectories])
        failures = sum(stream.failures for stream in self._streams.values())
        metrics = {**super().observe(groups), "failed_problems": float(failures)}
        if self.config.curriculum:
            metrics["level"] = level
        return metrics

    def digest(self) -> str:
        return self._digest

    def state(self) -> dict[str, Any]:
        streams = [[level, stream.position, stream.failures] for level, stream in self._streams.items()]
        return {"curriculum": asdict(self._curriculum), "taken": list(self._taken), "streams": streams}

    def restore(self, state: dict[str, Any]) -> None:
        self._curriculum = Curriculum(**state["curriculum"])
        self._taken = list(state["taken"])
        for stream in self._streams.values():
            stream.pause()
        self._streams = {}
        for level, position, failures in state["streams"]:
            self._open(level, position)
            self._streams[level].failures = failures

    def _open(self, level: int, position: int) -> None:
        # reasoning-gym makes item i from seed + i, so neighbouring seeds would give the same problems.
        seed = derive_seed(self.config.seed, self.run_seed, level)
        if level in self._streams:
            self._streams[level].pause()
        source = Source(self.config.name, self._levels[level], seed, hasty=level > 0)
        self._streams[level] = ItemStream(self._gym, source, position)

    def problem(self, item: Item, level: int | None = None) -> Problem:
        columns: dict[str, Any] = {"question": item.question, "answer": item.answer}
        columns["task"] = self.config.name.rpartition(":")[2]
        if item.pictures:
            columns["images"] = list(item.pictures)
        problem = Problem(self.name, item.question, item.answer, level, item, columns=columns, pictures=item.pictures)
        return self.with_tools(problem)
