"""The types that pass through the loop: Problem -> Prompt -> Trajectory -> Group -> Row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, count
from operator import ne
from pathlib import Path
from typing import Any, Literal, get_args

from fastgrpo.core.pictures import Picture

Tokens = tuple[int, ...]
Metrics = dict[str, float]
Message = dict[str, Any]
Chat = tuple[Message, ...]
Ending = Literal["finished", "cut_off", "max_turns", "tokens", "tool_output", "malformed", "environment"]
Failure = Literal["malformed", "unknown", "raised", "timeout"]  # what can go wrong with a tool call
ENDINGS: tuple[Ending, ...] = get_args(Ending)
FAILURES: tuple[Failure, ...] = get_args(Failure)
SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")


@dataclass(frozen=True)
class Problem:
    task: str
    question: str
    answer: str | None
    level: int | None = None  # its place in the task's curriculum
    reference: Any = field(default=None, repr=False, compare=False)  # whatever the task needs to judge an answer
    # The conversation, where the prompt is one. `question` then only stands for it in records.
    messages: Chat = field(default=(), repr=False, compare=False)
    columns: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # reward functions' arguments
    solution: str | None = field(default=None, repr=False, compare=False)  # a worked solution, where the data has one
    shots: tuple["Problem", ...] = field(default=(), repr=False, compare=False)  # solved problems, shown first
    tools: tuple[Mapping[str, Any], ...] = field(default=(), repr=False, compare=False)  # the schemas of its tools
    seed: int | None = None  # the seed from which an environment made the problem
    recording: Chat = field(default=(), repr=False, compare=False)  # the turns that answered it, if the data has them
    pictures: tuple[Picture, ...] = field(default=(), repr=False, compare=False)  # those whose marks its text holds
    labels: tuple[str, ...] = field(default=(), repr=False, compare=False)  # all its task's classes, if it has any
    listing: str = field(default="", repr=False, compare=False)  # names them to the model, unless the prompt does

    @property
    def chat(self) -> Chat:
        return self.messages or ({"role": "user", "content": self.question},)

    @property
    def shown_pictures(self) -> dict[str, Picture]:
        """Its own pictures and those of its shots, by their digests."""
        return {picture.digest: picture for problem in (*self.shots, self) for picture in problem.pictures}


@dataclass(frozen=True)
class Prompt:
    problem: Problem
    ids: Tokens
    opening: str  # the tag that the prompt leaves open, which the completion continues
    hint: str = ""  # The start of a worked solution, which follows the opening. Its tokens are the last of `ids`.
    episode_seed: int | None = None  # the seed of its episodes, if several ranks play parts of its group


@dataclass(frozen=True)
class Published:
    """A version of the weights, in a folder that replicas can read. The folder stays as long as this object does."""

    folder: Path


@dataclass(frozen=True)
class Sampling:
    """Every value that shapes sampling. Nothing is taken from the model's generation_config."""

    samples: int
    max_tokens: int
    temperature: float
    seed: int
    stop_ids: frozenset[int]
    stop_texts: tuple[str, ...] = ()
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the prompt's tokens too. Only vLLM's log-probs include it
    trained: bool = True  # Sample the weights as they are now. With false, sample the base model.
    is_corrected: bool = False  # whether an update corrects the sampler's rounding, so it may round more for speed
    budgets: tuple[int, ...] = ()  # for each prompt, a limit of its own, no higher than `max_tokens`
    version: int = 0  # the learner's, which each token records
    weights: Published | None = None  # to sample in place of the current ones, which may then change meanwhile
    carries: bool = False  # whether unfinished rows will go on under other weights
    has_later_turns: bool = False  # whether later prompts go on from finished rows, whose tokens are then worth keeping
    engine_slots: int | None = None  # the most rows that vLLM decodes at once, if fewer than it could
    # Gets a completion's ids each time that they grow, unless vLLM samples.
    on_tokens: Callable[[Tokens], None] | None = field(default=None, compare=False)

    def budget(self, prompt_number: int) -> int:
        return self.budgets[prompt_number] if self.budgets else self.max_tokens


@dataclass(frozen=True)
class Completion:
    """What a sampler returns for one turn."""

    ids: Tokens  # includes the token that ended it
    logprobs: tuple[float, ...]
    truncated: bool
    versions: tuple[int, ...] = ()  # for each token, the version of the weights that drew it


@dataclass(eq=False)
class Request:
    """One row for a sampler to write, and what it has written so far."""

    prompt: Tokens
    budget: int  # the most tokens to write
    # These three fix its random numbers: its call's seed, its prompt's number there, and its own in the group.
    seed: int
    number: int
    sample: int = 0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    has_stopped: bool = False
    group: int | None = None  # in an episode, whose `number` is its own: the number of the prompt that it began with

    @property
    def ids(self) -> Tokens:
        return (*self.prompt, *self.tokens)

    @property
    def written(self) -> Completion:
        return Completion(tuple(self.tokens), tuple(self.logprobs), not self.has_stopped, tuple(self.versions))

    @property
    def remaining(self) -> int:
        return self.budget - len(self.tokens)

    @property
    def is_finished(self) -> bool:
        return self.has_stopped or self.remaining <= 0

    def add(self, tokens: Sequence[int], logprobs: Sequence[float], version: int) -> None:
        self.tokens += tokens
        self.logprobs += logprobs
        self.versions += [version] * len(tokens)

    def end(self, *, has_stopped: bool) -> None:
        """Finish the row here. An engine's context may end it before its budget does."""
        self.has_stopped = has_stopped
        self.budget = len(self.tokens)


@dataclass(frozen=True)
class Turn:
    """What the model wrote in one turn of an episode, as the environment needs it."""

    message: Message
    text: str  # What is scored if the episode ends here. Empty for a tool call, whose arguments are no answer.
    action: str  # the move that it makes in a game
    fault: str | None = None  # why its tool call cannot be read
    is_cut_off: bool = False

    @property
    def calls(self) -> list[Mapping[str, Any]]:
        return [call["function"] for call in self.message.get("tool_calls") or ()]


@dataclass(frozen=True)
class Outcome:
    """How an episode went."""

    ending: Ending
    turns: int
    calls: int | None  # None where there are no tools
    failures: Mapping[Failure, int]
    rewards: Mapping[str, float | None]  # the environment's own rewards
    success: bool | None  # whether a game was won
    error: str | None = None
    instance: Any = field(default=None, repr=False, compare=False)  # a TRL environment, until the rewards read it


@dataclass(frozen=True)
class Score:
    answer: str | None = None  # the answer as extracted from the text
    correct: bool | None = None  # None where the task has no notion of a right answer
    lenient: bool | None = None  # whether the text states the right answer, wherever it does so
    format: float = 1.0
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # before weighting; None if it does not apply
    reward: float | None = None
    gym_score: float | None = None
    error: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)  # what reward functions noted with `log_extra`


@dataclass(frozen=True)
class Trajectory:
    """One episode: the prompt, the model's turns and the environment's replies, as one sequence of tokens."""

    ids: Tokens = ()
    mask: tuple[bool, ...] = ()  # for each token, whether the model sampled it
    logprobs: tuple[float, ...] = ()  # for each token, its log-prob as the sampler saw it; 0 outside the mask
    versions: tuple[int, ...] = ()  # for each sampled token, the version of the weights that drew it
    text: str = ""  # The model's last turn, which is what is scored. It starts with the prompt's opening and hint.
    truncated: bool = False
    score: Score = field(default_factory=Score)
    advantage: float = 0.0
    prompt: Chat = ()  # in an episode: the problem's messages, as the environment posed them
    messages: Chat = ()  # in an episode: every turn and reply after the prompt
    outcome: Outcome | None = None  # None for a single turn
    longer_text: str | None = None  # in an evaluation: what a cut-off `text` grew into, given room to finish
    is_out_of_room: bool = False  # whether it was still going when that room ran out
    prompt_length: int | None = None  # where what follows the prompt may begin with tokens outside the mask

    @property
    def is_void(self) -> bool:
        """Whether a turn of the episode held neither a call that could be read nor an answer."""
        if self.outcome is None:
            return False
        gave_up = self.outcome.ending in ("finished", "malformed") and self.score.answer is None
        return gave_up or self.truncated or bool(self.outcome.failures.get("malformed"))

    @property
    def sampled_ids(self) -> Tokens:
        return tuple(compress(self.ids, self.mask))

    @property
    def completion_ids(self) -> Tokens:
        """All that follows the prompt, the environment's replies included."""
        if self.prompt_length is not None:
            return self.ids[self.prompt_length :]
        return self.ids[self.mask.index(True) :] if any(self.mask) else ()

    def with_context(self, ids: Tokens) -> "Trajectory":
        """Append tokens that the model reads and is not trained on."""
        return self._extended(ids, (False,) * len(ids), (0.0,) * len(ids))

    def with_turn(self, completion: Completion, text: str) -> "Trajectory":
        """Append a turn that the model sampled."""
        extended = self._extended(completion.ids, (True,) * len(completion.ids), completion.logprobs)
        return replace(
            extended, text=text, truncated=completion.truncated, versions=self.versions + completion.versions
        )

    def with_messages(self, messages: Sequence[Message]) -> "Trajectory":
        return replace(self, messages=(*self.messages, *messages))

    def _extended(self, ids: Tokens, mask: tuple[bool, ...], logprobs: tuple[float, ...]) -> "Trajectory":
        return replace(self, ids=self.ids + ids, mask=self.mask + mask, logprobs=self.logprobs + logprobs)


@dataclass(frozen=True)
class Group:
    """Trajectories on one problem, which GRPO compares with each other."""

    problem: Problem
    trajectories: tuple[Trajectory, ...]
    hint: str = ""  # the start of a worked solution that each of them was given

    @property
    def has_signal(self) -> bool:
        """Whether any trajectory did better than another, which is all that GRPO learns from."""
        return len({trajectory.score.reward for trajectory in self.trajectories} - {None}) > 1

    @property
    def is_unsolved(self) -> bool:
        """Whether every trajectory was judged wrong."""
        return all(trajectory.score.correct is False for trajectory in self.trajectories)

    def with_values(self, name: str, values: Sequence[Any]) -> "Group":
        """Set the field `name` of each trajectory to its own value."""
        pairs = zip(self.trajectories, values, strict=True)
        return replace(self, trajectories=tuple(replace(trajectory, **{name: value}) for trajectory, value in pairs))


@dataclass(frozen=True)
class Row:
    """One sequence of an update. Rows with the same ids and mask are equal, so a learner computes them once."""

    ids: Tokens
    mask: tuple[bool, ...]  # For each token, whether it is trained on. Never the first, which nothing predicts.
    advantages: tuple[float, ...] = field(default=(), compare=False)
    sampled_logprobs: tuple[float, ...] = field(default=(), compare=False)  # for each token, like `advantages`
    weight: float = field(default=1.0, compare=False)  # the factor on its summed token losses in the batch's loss
    versions: tuple[int, ...] = field(default=(), compare=False)  # for each target, as in `Trajectory`
    # In a TRL script: which of the step's accumulated micro-batches TRL would have it in, and in which process.
    micro_batch: tuple[int, int] = field(default=(0, 0), compare=False)
    is_read_whole: bool = False  # whether the model also reads what predicts nothing, as its routers count that too

    @cached_property
    def targets(self) -> Tokens:
        """The tokens that are trained on."""
        return tuple(compress(self.ids, self.mask))

    @cached_property
    def sources(self) -> tuple[int, ...]:
        """For each target, the position that predicts it: the one before its own."""
        return tuple(position - 1 for position, is_target in enumerate(self.mask) if is_target)

    @cached_property
    def prompt(self) -> Tokens:
        """The tokens before the first target."""
        return self.ids[: self.sources[0] + 1] if self.sources else self.ids

    @property
    def has_replies(self) -> bool:
        """Whether tokens that are not trained on stand between its targets."""
        return len(self.inputs) - len(self.prompt) + 1 > len(self.targets)

    @cached_property
    def inputs(self) -> Tokens:
        """What the model must read to predict every target."""
        return self.ids if self.is_read_whole or not self.sources else self.ids[: self.sources[-1] + 1]


def trajectories_of(groups: Sequence[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]


def shared_system(problems: Sequence[Problem]) -> Chat:
    """Return the system message with which all of the problems begin, if there is one."""
    first = problems[0].chat[0]
    is_shared = all(problem.chat[0] == first for problem in problems)
    return (first,) if is_shared and first["role"] in SYSTEM_ROLES else ()


def reasoning_field(message: Message) -> str | None:
    """Return the key under which the message keeps its reasoning, if it keeps any apart from its text."""
    return next((key for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key].strip()), None)


def split_reasoning(message: Message) -> tuple[str, str]:
    """Return the message's reasoning, from a field or from between <think> tags, and the rest of its text."""
    tagged, _, text = message["content"].rpartition("</think>")
    key = reasoning_field(message)
    thoughts = [message[key] if key else "", tagged]
    bare = (thought.replace("<think>", "").replace("</think>", "").strip() for thought in thoughts)
    return "\n".join(thought for thought in dict.fromkeys(bare) if thought), text.strip()


def with_reasoning(message: Message) -> Message:
    """Return the message with its reasoning in its text, if a field held it."""
    if not reasoning_field(message):
        return message
    reasoning, text = split_reasoning(message)
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return rest | {"content": f"<think>{reasoning}</think>\n{text}"}


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return how many items both sequences begin with."""
    differences = compress(count(), map(ne, first, second))
    return next(differences, min(len(first), len(second)))
