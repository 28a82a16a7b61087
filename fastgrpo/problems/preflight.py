"""Finds, before the model loads, the mistakes that would pay a perfect answer nothing.

Each is a warning and not a refusal, because each has exceptions that only the user can recognise.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

from fastgrpo.config import Config, TaskConfig
from fastgrpo.config.task import MATCHES
from fastgrpo.core.errors import RunError, UserError
from fastgrpo.core.records import Problem, Trajectory
from fastgrpo.problems.episodes.episode import opened
from fastgrpo.problems.table_task import TableTask
from fastgrpo.problems.tables.rows import Rows
from fastgrpo.problems.tables.table import plain, unpacked
from fastgrpo.problems.task import Task
from fastgrpo.rewards.extraction import boxes, last_box, last_number
from fastgrpo.rewards.functions import Reads, made_up
from fastgrpo.rewards.reading import example_completion, read_answer

log = logging.getLogger(__name__)

_SAMPLE = 1000  # rows
_TAG = re.compile(r"<(\w+)>")
_HASHES = re.compile(r"#### *(.+)\s*\Z")
_REASONING = re.compile(r"step.by.step|\b(?:reason|think|explain)\b.{0,40}\b(?:first|before|then)\b", re.IGNORECASE)


def check(task: Task, config: Config, steps: int) -> None:
    """Warn of what is wrong with the task. Raises `UserError` for a reward function that fails."""
    if task.environment and not (
        task.environment.gives_reward or task.config.rewards or task.judge([], []) is not None
    ):
        raise UserError(
            f"Nothing can judge the episodes of {task.name}. Give task.rewards or task.answer_column, "
            "or give the environment a get_reward method."
        )
    doubts = []
    if isinstance(task, TableTask):
        log.info("%s: %s", task.name, task.describe())
        unseen = task.rows.unseen_columns
        if unseen and not (task.config.transform or task.config.environment_factory):
            log.info("%s: the model does not see the columns %.300s.", task.name, ", ".join(unseen))
        doubts += [*reference_doubts(task), *_unused_columns(task.rows, task.config)]
    # A generated problem takes time to make, and as it is, it needs none of these checks.
    problem = task.example() if task.config.rewards or task.config.extract or isinstance(task, TableTask) else None
    if problem:
        doubts += unreadable_answer(task, problem, config)
    doubts += _layout_conflicts(task, config, problem)
    if problem and task.config.rewards:
        perfect = example_completion(problem.answer or "42", config.prompt.style, task.config.extract)
        with _tried_on(task, problem, perfect) as trajectory:
            reads = task.rewards.dry_run(problem, trajectory, config.rollout.num_generations, steps)
        doubts += _blind_rewards(task, config, problem, reads)
    for doubt in doubts:
        log.warning("%s: %s", task.name, doubt)


@contextmanager
def _tried_on(task: Task, problem: Problem, text: str) -> Iterator[Trajectory]:
    """The text as a completion, or as an episode of one turn whose environment the rewards can read."""
    if not task.environment:
        yield made_up(text)
        return
    with opened(task.environment, problem, problem.seed or 0) as (posed, outcome):
        messages = ({"role": "assistant", "content": text},)
        yield replace(made_up(text), prompt=posed.chat, messages=messages, outcome=outcome)


def check_lengths(task: Task, fits: Callable[[Problem], bool]) -> None:
    """Warn of training rows that will be skipped as too long. Of much data, a random sample is measured."""
    if not isinstance(task, TableTask):
        return
    sample = task.training_sample(_SAMPLE)
    if too_long := sum(not fits(problem) for problem in sample):
        count = f"{too_long:,}" if len(sample) == task.epoch_size else f"about {too_long / len(sample):.1%}"
        log.warning(
            "%s: %s of the %s training rows are too long, and will be skipped. Raise model.max_seq_length, "
            "or lower rollout.max_tokens.",
            *(task.name, count, f"{task.epoch_size:,}"),
        )


def unreadable_answer(task: Task, problem: Problem, config: Config) -> Iterator[str]:
    """Whether `task.extract` and `task.match` fail on this problem's own answer, or on its shots."""
    if problem.answer is None or not (task.extract or task.config.match not in MATCHES):
        return
    extract = task.extract or partial(read_answer, style=config.prompt.style)
    try:
        extract(example_completion(problem.answer, config.prompt.style, task.config.extract))
        task.judge([problem], [problem.answer])
        wrong_shots = [shot for shot in problem.shots if not _is_right(task, shot, extract(shot.solution or ""))]
    except RunError as error:
        yield f"{error} It was tried on the answer {problem.answer!r:.60}, and would end the run."
        return
    if wrong_shots:
        yield (
            f"prompt.shots would show {wrong_shots[0].solution!r:.200}, which would not count as right. "
            "Write task.solution_column in your layout, by task.transform if need be."
        )
    if not isinstance(task, TableTask) and task.config.extract == "last_number" and _loses_its_number(task, problem):
        yield f"task.extract=last_number cannot match answers such as {problem.answer!r:.60}. Try boxed or tags."


def reference_doubts(task: TableTask) -> Iterator[str]:
    """Reasons to think that no completion can match the references."""
    config, rows = task.config, task.rows
    if not rows.answer_cells:
        if (config.answer_pattern or config.extract or config.match != "auto") and not config.tests_column:
            yield "task.answer_pattern, task.extract and task.match have no effect without task.answer_column."
        return
    if config.match not in MATCHES or config.match == "json" or rows.has_options:
        return
    sample = {row: rows.answers(row)[0] for row in islice(rows.questions, _SAMPLE)}

    def first_of(found: Sequence[int]) -> str:
        return (
            f"{len(found)} of the first {len(sample)}, such as {sample[found[0]]!r:.80} ({rows.table.place(found[0])})"
        )

    if 2 * len(worked := [row for row, text in sample.items() if _is_worked_solution(text)]) >= len(sample):
        text = sample[worked[0]]
        pattern = "'#### (.+)'" if _HASHES.search(text) else "boxed" if last_box(text) else "a regular expression"
        yield (
            f"Answers look like worked solutions, which a completion would have to match whole: {first_of(worked)}. "
            f"Set task.answer_pattern to {pattern}."
        )
    elif config.extract == "last_number" and (words := [r for r in sample if _loses_its_number(task, rows.problem(r))]):
        yield f"task.extract=last_number cannot match some answers: {first_of(words)}. Try boxed or tags."
    if config.answer_pattern == "boxed":
        if several := [row for row in sample if len(set(boxes(str(rows.answer_cells[row])))) > 1]:
            yield f"task.answer_pattern=boxed takes only the last box where a cell has several: {first_of(several)}."
    elif config.answer_pattern and (cut := [row for row, text in sample.items() if text.count("{") > text.count("}")]):
        yield f"task.answer_pattern cuts answers short: {first_of(cut)}. For \\boxed{{}}, set it to boxed."
    if lists := [row for row, text in sample.items() if text.startswith(("['", '["')) and unpacked(text) is not text]:
        yield (
            f"Answers are lists written as text, and must be matched whole: {first_of(lists)}. If any item is right, "
            "save them as lists in JSON or Parquet, or parse them in task.transform; if not, set task.match=json."
        )


def _is_worked_solution(text: str) -> bool:
    has_marked_answer = _HASHES.search(text) or (last_box(text) and not text.lstrip("$ ").startswith("\\boxed"))
    sentences = re.findall(r"\S\s+\S+(?:[.!?]\s|\n)", text)
    return bool(has_marked_answer or (sentences and len(text.split()) > 12 and re.search(r"[^\W\d]{3}", text)))


def _loses_its_number(task: Task, problem: Problem) -> bool:
    return not _is_right(task, problem, last_number(problem.answer or ""))


def _is_right(task: Task, problem: Problem, answer: str | None) -> bool:
    return all(verdict.correct for verdict in task.judge([problem], [answer]) or ())


def _unused_columns(rows: Rows, config: TaskConfig) -> Iterator[str]:
    """Equal prompts with different answers suggest that a part of the problem is in another column.

    Raises `UserError` where that is so of most rows, and no key says what the prompt is.
    """
    unused = {name: cells for name, cells in rows.table.columns.items() if name not in rows.used}
    if not (unused and rows.answer_cells):
        return
    firsts: dict[str, int] = {}
    pairs = [(firsts.setdefault(question, row), row) for row, question in rows.questions.items()]
    clashes = [(first, row) for first, row in pairs if first != row and rows.answers(first) != rows.answers(row)]
    if differing := [name for name, cells in unused.items() if any(cells[a] != cells[b] for a, b in clashes)]:
        first, row = clashes[0]
        doubt = (
            f"{len(clashes)} rows repeat another's prompt with a different answer, as {rows.table.place(row)} does "
            f"({rows.answers(row)[0]!r:.30} for {rows.answers(first)[0]!r:.30}). They differ in columns that the "
            f"model never sees: {', '.join(differing):.200}. Put those it needs in task.prompt_template."
        )
        is_chosen = config.prompt_column or config.prompt_template or config.transform or config.has_old_reader
        if 2 * len(clashes) >= len(pairs) and not (is_chosen or config.environment_factory):
            raise UserError(f"{doubt} If it needs none, name its own as task.prompt_column.")
        yield doubt


def _layout_conflicts(task: Task, config: Config, problem: Problem | None) -> Iterator[str]:
    """Where the layout that the user asks the model for is not the one that is prefilled, stopped at or read."""
    style, extract, system = config.prompt.style, task.config.extract, _own_instructions(config, problem)
    asked = f"{system}\n{problem.question}" if problem else system
    tags = [tag for tag in dict.fromkeys(_TAG.findall(system)) if tag != "answer" and f"</{tag}>" in system]
    wants_box = "\\boxed" in asked and "<answer>" not in asked
    wants_reasoning = _REASONING.search(asked if task.config.data else system)
    reader = "boxed" if wants_box else "tags" if "<answer>" in asked else "last_number, or to where the answer is"
    remedy = f"Set prompt.style=none and task.extract={reader}."
    layout = "</think><answer>" if style == "think" else asked
    for stop in (stop for stop in config.rollout.stop if stop.startswith("</") and stop != "</answer>"):
        if re.search(r"<answer>|\\boxed", layout.rpartition(stop)[2]) and stop in layout:
            yield f"rollout.stop ends a completion at {stop!r}, which the prompt asks for before the answer."
    if style == "answer" and not task.config.has_tools and (tags or wants_box or wants_reasoning):
        wanted = f"<{tags[0]}>" if tags else "a \\boxed{} answer" if wants_box else "reasoning"
        yield f"The prompt asks for {wanted}, but prompt.style=answer begins every completion with <answer>. {remedy}"
    elif style == "think" and (others := [tag for tag in tags if tag != "think"]):
        yield (
            f"The system prompt asks for <{others[0]}>, but prompt.style=think rewards <think>, and stops at "
            f"</answer> so that nothing can follow it, not even a line break. {remedy}"
        )
    elif style == "think" and re.search(r"\bafter\b.{0,30}</answer>|</answer>\W+then\b", system, re.IGNORECASE):
        yield f"The system prompt asks for text after </answer>, where prompt.style=think stops. {remedy}"
    elif style == "think" and config.prompt.system is not None and "<answer>" not in asked and not extract:
        yield f"prompt.system does not ask for <answer> tags, and only tagged answers count. Ask for them, or: {remedy}"
    if not problem or problem.answer is None:
        return
    reads_prose = isinstance(task, TableTask) and task.reads_prose
    if style == "none" and not (extract or reads_prose) and (wants_box or wants_reasoning or "<answer>" in asked):
        yield f"The prompt asks for more than the answer, but all of a completion is compared with it. {remedy}"
    mark = {"boxed": "box", "tags": "<answer>" if style == "none" else ""}.get(extract or "", "")
    if mark not in asked and not problem.shots:
        yield f"The prompt does not ask for the layout that task.extract={extract} reads. Ask in prompt.system."


def _own_instructions(config: Config, problem: Problem | None) -> str:
    own = [turn["content"] for turn in (problem.messages if problem else ()) if turn["role"] in ("system", "developer")]
    return "\n".join([*own, config.prompt.system or ""])


def _blind_rewards(task: Task, config: Config, problem: Problem, reads: Reads) -> Iterator[str]:
    """The rewards that read the answers, yet pay the right one no more than a wrong one in any layout."""
    named = [task.config.answer_column or "answer", "solution"]
    column = next((root for name in named if (root := plain(name.partition(".")[0])) in problem.columns), None)
    cell = problem.columns.get(column or "")
    right = problem.answer or (_final_answer(str(cell)) if isinstance(cell, str | int | float) else None)
    wrong = "987654321" if last_number(right or "0") else "zzyzx"
    texts = [text for answer in (right or "0", wrong) for text in _layouts(answer, task, config, problem)]
    has_no_reference = problem.answer is None and task.config.data and "reference" not in problem.columns
    for name, read in reads.items():
        if has_no_reference and "reference" in read:
            yield f"The reward '{name}' reads `reference`, which is None until task.answer_column is set."
            continue
        # Only these are called a second time, because a call may cost money.
        if not (right and {*map(plain, read)} & {column, "reference"}):
            continue
        values = task.rewards.try_one(name, problem, texts, config.rollout.num_generations)
        if values and values[: len(texts) // 2] == values[len(texts) // 2 :]:
            remedy = "Check how it finds the answer in a completion."
            if column and str(cell).strip() != right:
                remedy = f"The column '{column}' holds {cell!r:.60}; the argument `reference` holds the answer alone."
            yield (
                f"The reward '{name}' in task.rewards reads the answer, but in each layout that was tried pays the "
                f"same for the right one ({right!r:.40}) as for a wrong one. {remedy} Try it with `fastgrpo score`."
            )


def _final_answer(cell: str) -> str:
    return (marked[1] if (marked := _HASHES.search(cell)) else last_box(cell) or cell).strip()


def _layouts(answer: str, task: Task, config: Config, problem: Problem) -> list[str]:
    """The answer as this run asks for it, and in the other ways in which reward functions look for one."""
    asked = f"{_own_instructions(config, problem)}\n{problem.question}"
    blocks = [f"<{tag}>\n{answer}\n</{tag}>\n" for tag in dict.fromkeys(_TAG.findall(asked))]
    usual = ["{}", "<answer>{}</answer>", "$\\boxed{{{}}}$", "#### {}", "Answer: {}", "The final answer is {}"]
    blanks = [lead + answer for lead in re.findall(r"(\w+[=:] ?)<\w+>", asked)]  # as in ANSWER=<number>
    own = example_completion(answer, config.prompt.style, task.config.extract)
    return [own, "".join(blocks), *blanks, *(layout.format(answer) for layout in usual), f"The answer is {answer}."]
