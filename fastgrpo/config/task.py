"""The `task` section: what to train on, and what to reward."""

import codecs
import re
from pathlib import PurePath
from typing import Annotated, Any, Final, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fastgrpo.config.fields import ONE_OR_MORE, Integer, Number, Section, Seed
from fastgrpo.config.objects import names_function, plain_name
from fastgrpo.config.references import COMPRESSIONS

EXTRACTORS = ("tags", "boxed", "last_number")
MATCHES = ("auto", "exact", "caseless", "numeric", "math", "choice", "json")

READER_VERSION: Final = 2
BEFORE_PICTURES = "(before pictures)"  # the `image_column` of an earlier release's run, which read none

BUILT_IN_TOOLS = ("calculator", "python")
HOSTED = ("textarena:", "openenv:")

# For a model that finds the default task too easy. reasoning-gym's own levels all keep the easiest sums.
HARDER_SUMS = (
    {"min_terms": 4, "max_terms": 6, "min_digits": 3, "max_digits": 5},
    {"min_terms": 5, "max_terms": 8, "min_digits": 5, "max_digits": 7},
    {"min_terms": 7, "max_terms": 10, "min_digits": 6, "max_digits": 9},
    {"min_terms": 10, "max_terms": 12, "min_digits": 8, "max_digits": 10},
)

# Each of these makes a task's problems, in place of the generator in `name`.
PROBLEM_KEYS = ("data", "mix", "environment", "environment_factory")
GYM_KEYS = frozenset({"params", "curriculum", "partial_credit"})
_DATA_KEYS = {"data", "data_config", "split", "eval_data", "eval_split", "held_out", "encoding", "skip_bad_rows"}
_COLUMN_KEYS = {"prompt_column", "image_column", "answer_column", "solution_column", "tests_column"}
TABLE_KEYS = frozenset({*_DATA_KEYS, *_COLUMN_KEYS, "transform", "prompt_template", "answer_pattern", "match"})


class RewardConfig(Section):
    function: str
    """`file.py:name` or `module:name`."""
    weight: Number = 1.0
    """Multiplies the function's values. With 0 they are only logged."""
    name: str | None = Field(default=None, min_length=1)
    """The name in metrics and results. Unset: the function's."""
    args: dict[str, Any] | None = None
    """For a class or a factory: the arguments that make the function."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value

    @field_validator("function")
    @classmethod
    def _check_reference(cls, reference: str) -> str:
        place, _, name = reference.rpartition(":")
        if not (place and name):
            raise ValueError(f"should be file.py:name or module:name, not '{reference}'")
        return reference


class TaskConfig(Section):
    name: str = ""
    """A reasoning-gym task, or file.py:Class for your own. For data or a mix, a name of your choice."""
    label: str | None = None
    """The name in metrics and results, for when one task appears twice."""
    params: dict[str, Any] = Field(default_factory=dict)
    """The task's own settings, which `fastgrpo tasks NAME` shows, or the arguments of task.environment."""
    data: str | None = None
    """Your own problems: a CSV, TSV, xlsx, JSON, JSONL, Parquet or text file, a folder of them, or a Hub dataset."""
    data_config: str | None = None
    """The dataset's configuration, such as main."""
    split: str | None = None
    """The dataset's split, such as train[:5000], or a workbook's sheet. Unset: train."""
    eval_data: str | None = None
    """A test set for the final figure, in any form that data takes. Unset: prompts held out of the data."""
    eval_split: str | None = None
    """The split for the final figure: of eval_data if that is set, and else of data. Unset: test, if there is one."""
    encoding: str | None = None
    """The code page of text files that are not Unicode, such as cp1252 or cp1251. Unset: they are refused."""
    reader_version: Literal[1, 2] = READER_VERSION
    """The rules by which data is read. A run keeps those that it began with: 1 for the runs of earlier releases."""
    transform: str | None = None
    """file.py:name, a function from a row to the columns that it adds or changes, as in datasets' map."""
    skip_bad_rows: bool = False
    """Leave out and count a few rows whose prompt or answer cannot be read, instead of refusing the data."""
    prompt_column: str | None = None
    """Holds text or chat messages. Unset: one with a usual name, such as prompt, or the texts beside labels."""
    prompt_template: str | None = None
    """Makes the prompt from several columns, in Jinja: '{{ Body }} {{ Question }}'."""
    image_column: str | None = None
    """Holds each prompt's pictures, as paths or bytes. An empty text shows none. Unset: images, image or file_name."""
    answer_column: str | None = None
    """Holds the right answers. Unset: answer, or the column that names the right option, or that holds labels."""
    labels: bool | None = None
    """Whether the answers are classes, which the prompt lists and a warm start teaches. Unset: as the data shows."""
    answer_pattern: str | None = None
    """Picks the answer out of its cell: boxed, or a regular expression with a group, such as '#### (.+)'."""
    solution_column: str | None = None
    """Holds worked solutions, for a warm start, hints and shots. Unset: a final assistant turn, or the label."""
    solution_writer: str | None = None
    """file.py:name, a function from a problem's columns to its worked solution."""
    tests_column: str | None = None
    """Holds unit tests, in place of answers. Code that passes them all, in the sandbox, is right."""
    extract: str | None = None
    """Finds a completion's answer: tags, boxed, last_number, a regular expression or file.py:name. Unset: by style."""
    match: str = "auto"
    """Compares answers: auto, exact, caseless, numeric, math, choice, json or file.py:name."""
    held_out: Integer | None = Field(default=None, ge=0)
    """Prompts kept for the final figure; validation takes half as many. Unset: a fifth, at most 1000."""
    size: Integer | None = Field(default=None, ge=1)
    """How many training problems to cycle through. Unset: all of the data, or fresh ones at every step."""
    seed: Seed = 42
    """Chooses the problems, held-out ones included."""
    rewards: list[RewardConfig] = Field(default_factory=list)
    """Your own reward functions, each as file.py:name or {function: file.py:name, weight: 0.5}."""
    conversational: bool = False
    """Give reward functions chat messages, even where the prompts are plain text."""
    tools: Annotated[list[str], ONE_OR_MORE] = Field(default_factory=list)
    """What the model may call: calculator, python, or functions as file.py:name."""
    environment: str | None = None
    """A text game to play: a Gymnasium-style file.py:Class, textarena:ID or openenv:URL."""
    environment_factory: str | dict[str, str] | None = None
    """An environment in TRL's form, whose methods are tools: file.py:Class, or several by name."""
    success_reward: Number = 1.0
    """Where a game's last info has no success or is_success, a reward of this or more, there or in all, is a win."""
    tool_seconds: Number = Field(default=30, gt=0)
    """The time limit for a call of a tool or an environment."""
    tool_workers: Integer = Field(default=16, ge=0)
    """How many episodes call tools at once. With 0, calls run one by one on the main thread."""
    max_tool_output: Integer = Field(default=4000, ge=1)
    """A tool's result with more characters than this ends the episode."""
    retry_malformed: bool = True
    """Tell the model of a tool call that cannot be read. With false, such a turn is its last, as in TRL."""
    max_concurrent: Integer | None = Field(default=None, ge=1)
    """The most games that are open at once, for a server with few sessions. Unset: a whole batch."""
    accuracy_weight: Number = Field(default=1.0, ge=0)
    """The reward for a right answer."""
    format_weight: Number = Field(default=0.2, ge=0)
    """The reward for perfect tags; imperfect ones earn a part of it."""
    partial_credit: bool = False
    """Reward a wrong answer with half of reasoning-gym's partial score."""
    curriculum: bool = False
    """Move through the task's levels, to where groups still have signal."""
    weight: Number = Field(default=1.0, gt=0)
    """In a mix: this task's share of the prompts, relative to the others."""
    mix: list["TaskConfig"] = Field(default_factory=list)
    """Tasks to train on together, each with the keys of this section."""

    @property
    def title(self) -> str:
        """The name of the task in metrics, and of the default run folder."""
        if self.label:
            return self.label
        if names_function(self.name) and not (self.data or self.mix):
            return self.name.rpartition(":")[2]
        if self.name:
            return self.name
        if self.is_seeded:
            source = plain_name(self.environment or str(self.environment_factory))
            return "openenv" if source.startswith("openenv:") else _safe_name(source.rpartition(":")[2])
        path = PurePath(plain_name(self.data or "mix"))
        if path.suffix.lower() in COMPRESSIONS:
            path = path.with_suffix("")
        return _safe_name(path.stem).strip("._") or "data"

    @property
    def finds_difficulty(self) -> bool:
        """Whether this is the default task with its difficulty left open, for the run to fit to the model."""
        is_chosen = self.params or self.curriculum or self.data or self.mix or self.has_episodes
        return self.name == "chain_sum" and not is_chosen

    @property
    def has_old_reader(self) -> bool:
        """Whether the data is read as earlier releases read it, so that their runs keep their problems and rewards."""
        return self.reader_version < READER_VERSION

    @property
    def may_have_labels(self) -> bool:
        """Whether answers that are a few classes are taken for labels."""
        is_plain = self.match in ("auto", "exact", "caseless") and not (self.has_old_reader or self.has_episodes)
        return is_plain if self.labels is None else self.labels

    @property
    def reads_pictures(self) -> bool:
        return self.image_column not in ("", BEFORE_PICTURES)

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment_factory)

    @property
    def has_episodes(self) -> bool:
        return self.has_tools or self.environment is not None

    @property
    def is_seeded(self) -> bool:
        """Whether an environment makes the problems."""
        has_only_a_factory = self.environment_factory and not (self.name or self.data)
        return not self.mix and bool(self.environment or has_only_a_factory)

    @property
    def functions(self) -> list[tuple[str, str]]:
        """Each key that names code of the user's, with its reference. The solution writer counts as data."""
        factory = self.environment_factory
        factories = factory.values() if isinstance(factory, dict) else [factory]
        named: list[tuple[str, str | None]] = [("rewards", reward.function) for reward in self.rewards]
        named += [(key, getattr(self, key)) for key in ("extract", "match", "transform", "environment")]
        named += [("tools", tool) for tool in self.tools]
        named += [("environment_factory", each) for each in factories]
        return [(key, reference) for key, reference in named if reference]

    @property
    def parts(self) -> list["TaskConfig"]:
        """The tasks of a mix, or this task alone. A part inherits the settings that it does not give."""
        parts = []
        for part in self.mix:
            own = {"name", "label", "weight", "mix", *part.model_fields_set, *part._foreign_keys}
            parts.append(part.model_copy(update={key: value for key, value in self if key not in own}))
        return parts or [self]

    @property
    def _foreign_keys(self) -> frozenset[str]:
        """The keys that are for other kinds of task."""
        if self.is_seeded:
            keys = TABLE_KEYS | GYM_KEYS
            return keys - {"params"} if self.environment else keys  # they are the environment's arguments
        return GYM_KEYS if self.data else TABLE_KEYS

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("params", mode="before")
    @classmethod
    def _allow_empty(cls, params: Any) -> Any:
        return {} if params is None else params

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            b"a".decode(encoding or "ascii", "replace")  # unlike the lookup, this refuses codecs such as base64
            return codecs.lookup(encoding).name if encoding else encoding
        except (LookupError, UnicodeError):
            raise ValueError(f"should be a name such as cp1251, latin2 or shift_jis, not '{encoding}'") from None

    @field_validator("answer_pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        if pattern not in (None, "boxed") and _count_groups(pattern) != 1:
            raise ValueError("needs one group in brackets, as in '#### (.+)', or should be boxed")
        return pattern

    @field_validator("extract")
    @classmethod
    def _check_extract(cls, extract: str | None) -> str | None:
        if not (extract is None or extract in EXTRACTORS or names_function(extract) or _count_groups(extract) == 1):
            raise ValueError(
                f"should be {', '.join(EXTRACTORS)}, file.py:name, or a regular expression with one group "
                f"in brackets such as 'Answer: (.+)', not '{extract}'"
            )
        return extract

    @field_validator("match", "transform", "solution_writer")
    @classmethod
    def _check_function(cls, value: str | None, info: ValidationInfo) -> str | None:
        named = MATCHES if info.field_name == "match" else ()
        if not (value is None or value in named or names_function(value)):
            raise ValueError(f"should be {', '.join([*named, 'file.py:name'])} or module:name, not '{value}'")
        return value

    @model_validator(mode="after")
    def _check_episodes(self) -> Self:
        for key, reference in self.functions:
            is_hosted = reference.startswith(HOSTED)
            is_code = names_function(reference) and not is_hosted
            if key == "tools" and not (is_code or reference in BUILT_IN_TOOLS):
                raise ValueError(f"tools takes {', '.join(BUILT_IN_TOOLS)}, file.py:name, not '{reference}'")
            if key == "environment" and not (is_code or is_hosted):
                raise ValueError(f"environment takes file.py:Class, textarena:ID or openenv:URL, not '{reference}'")
            if key == "environment_factory" and not is_code:
                raise ValueError(f"environment_factory takes file.py:Class, not '{reference}'")
        if self.environment and (self.environment_factory or self.data):
            raise ValueError("an environment makes its own problems, so it takes no data and no environment_factory")
        if isinstance(self.environment_factory, dict) and not (self.data or self.mix):
            raise ValueError("several factories need data, whose `environment` column chooses one for each row")
        if self.max_concurrent and not (self.environment or self.mix):
            raise ValueError("max_concurrent is for task.environment. task.tool_workers limits calls of tools")
        if self.tests_column and self.answer_column:
            raise ValueError("give tests_column or answer_column, not both")
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.name or self.data or self.mix or self.is_seeded):
            raise ValueError("give a name, data, an environment or a mix")
        if re.search(r"[/\\\x00-\x1f]", self.title) or not self.title.strip(". "):
            raise ValueError(f"{self.title!r} cannot name a folder. A file or a Hub dataset goes in task.data")
        if self.data and self.mix:
            raise ValueError("a mix has no data of its own: give it to one of its parts")
        for key in sorted(self._foreign_keys):
            default = type(self).model_fields[key].get_default(call_default_factory=True)
            is_set = getattr(self, key) != default and (key != "image_column" or self.reads_pictures)
            if is_set and not self.mix:  # a mix holds any key, for its parts to inherit
                owners = "reasoning-gym's tasks, not for data" if key in GYM_KEYS else "tasks with data"
                raise ValueError(f"{key} is for {owners}")
        if self.labels and not (self.data or self.mix):
            raise ValueError("labels is for tasks with data")
        if self.prompt_column and self.prompt_template:
            raise ValueError("give prompt_column or prompt_template, not both")
        titles = [part.title for part in self.mix]
        for title in titles:
            if titles.count(title) > 1:
                raise ValueError(f"'{title}' is in the mix twice: give each its own label")
        if any(part.mix for part in self.mix):
            raise ValueError("a mix cannot hold another mix")
        reserved = ["seed"] if self.environment else ["seed", "size"]
        for key in reserved:
            if key in self.params:
                raise ValueError(f"{key} is not a param: set task.{key}")
        return self


def _safe_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)


def _count_groups(pattern: str) -> int:
    try:
        return re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from error
