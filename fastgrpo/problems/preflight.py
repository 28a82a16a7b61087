"""Finds, before the model loads, the mistakes that would pay a perfect answer nothing.

Each is a warning and not a refusal, because each has exceptions that only the user can recognise.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from fastgrpo.config import Config
from fastgrpo.config.task import MATCHES
from fastgrpo.core import RunError, UserError
from fastgrpo.core.records import SYSTEM_ROLES, Problem
from fastgrpo.problems.episodes.episode import opened
from fastgrpo.problems.table_task import TableTask
from fastgrpo.problems.tables.table import plain, unpacked
from fastgrpo.problems.task import Task
from fastgrpo.rewards.extraction import boxes, last_box, last_number
from fastgrpo.rewards.functions import Reads, made_up
from fastgrpo.rewards.reading import example_completion, read_answer

log = logging.getLogger(__name__)

_SAMPLE = 1000  # rows
_TAG = re.compile(r"<(\w+)>")
_HASHES = re.compile(r"#### *(.+)\s*\Z")
_SENTENCE_END = re.compile(r"\S\s+\S+(?:[.!?]\s|\n)")
_WORD = re.compile(r"[^\W\d]{3}")
_REASONING = re.compile(r"step.by.step|\b(?:reason|think|explain)\b.{0,40}\b(?:first|before|then)\b", re.IGNORECASE)


def check(task: Task, config: Config, steps: int) -> None:
    """Warn of what is wrong with the task. Raises `UserError` for a reward function that fails."""
    if task.environment and not (task.environment.gives_reward or task.config.rewards or task.has_verdicts):
        raise UserError(
            f"Nothing can judge the episodes of {task.name}. Give task.rewards or task.answer_column, "
            "or give the environment a get_reward method."
        )
    doubts = []
    if isinstance(task, TableTask):
        log.info("%s: %s", task.name, task.describe())
        if task.labels.names:
            log.info("%s: %s", task.name, task.labels.describe())
        unseen = task.rows.unseen_columns
        if unseen and not (task.config.transform or task.config.environment_factory):
            log.info("%s: the model does not see the columns %.300s.", task.name, ", ".join(unseen))
        doubts += [*reference_doubts(task), *_conflicting_answers(task, unseen)]
    # A generated problem takes time to make, and needs these checks only if the user's keys change how it is scored.
    problem = None
    if task.config.rewards or task.config.extract or isinstance(task, TableTask):
        problem = task.example()
        doubts += unreadable_answer(task, problem, config)
    doubts += _layout_conflicts(task, config, problem)
    if problem and task.config.rewards:
        doubts += _blind_rewards(task, config, problem, _try_rewards(task, config, problem, steps))
    for doubt in doubts:
        log.warning("%s: %s", task.name, doubt)


def _try_rewards(task: Task, config: Config, problem: Problem, steps: int) -> Reads:
    """Call the rewards on a perfect completion, or on an episode of that one turn, whose environment they can read."""
    text = example_completion(problem.answer or "42", config.prompt.style, task.config.extract)
    if not task.environment:
        return task.rewards.dry_run(problem, made_up(text), config.rollout.num_generations, steps)
    with opened(task.environment, problem, problem.seed or 0) as (posed, outcome):
        messages = ({"role": "assistant", "content": text},)
        episode = replace(made_up(text), prompt=posed.chat, messages=messages, outcome=outcome)
        return task.rewards.dry_run(problem, episode, config.rollout.num_generations, steps)


def check_lengths(task: Task, fits: Callable[[Problem], bool]) -> None:
    """Warn of training rows that will be skipped as too long. Of much data, a random sample is measured."""
    sample = task.training_sample(_SAMPLE) if isinstance(task, TableTask) else []
    too_long = sum(not fits(problem) for problem in sample)
    if too_long:
        count = f"{too_long:,}" if len(sample) == task.epoch_size else f"about {too_long / len(sample):.1%}"
        log.warning(
            f"{task.name}: {count} of the {task.epoch_size:,} training rows are too long, and will be skipped. "
            "Raise model.max_seq_length, or lower rollout.max_tokens."
        )


def unreadable_answer(task: Task, problem: Problem, config: Config) -> Iterator[str]:
    """Yield a warning if `task.extract` and `task.match` fail on this problem's own answer, or on its shots."""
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
    """Yield reasons to think that no completion can match the references."""
    config, rows = task.config, task.rows
    if not rows.answer_cells:
        if (config.answer_pattern or config.extract or config.match != "auto") and not config.tests_column:
            yield "task.answer_pattern, task.extract and task.match have no effect without task.answer_column."
        return
    if config.match not in MATCHES or config.match == "json" or rows.answers_name_options:
        return
    sample = {row: rows.answers(row)[0] for row in islice(rows.questions, _SAMPLE)}

    def cite(found: Sequence[int], fault: str, remedy: str = "") -> Iterator[str]:
        """Yield a warning with an example, if any rows were found."""
        if found:
            example = f"{sample[found[0]]!r:.80} ({rows.table.place(found[0])})"
            yield f"{fault}: {len(found)} of the first {len(sample)}, such as {example}. {remedy}".rstrip()

    worked = [row for row, text in sample.items() if _is_worked_solution(text)]
    if 2 * len(worked) >= len(sample):
        text = sample[worked[0]]
        pattern = "boxed" if last_box(text) else "a regular expression"
        if _HASHES.search(text):
            pattern = "'#### (.+)'"
        fault = "Answers look like worked solutions, which a completion would have to match whole"
        yield from cite(worked, fault, f"Set task.answer_pattern to {pattern}.")
    elif config.extract == "last_number":
        words = [row for row in sample if _loses_its_number(task, rows.problem(row))]
        yield from cite(words, "task.extract=last_number cannot match some answers", "Try boxed or tags.")
    if config.answer_pattern == "boxed":
        several = [row for row in sample if len(set(boxes(str(rows.answer_cells[row])))) > 1]
        yield from cite(several, "task.answer_pattern=boxed takes only the last box where a cell has several")
    elif config.answer_pattern:
        cut = [row for row, text in sample.items() if text.count("{") > text.count("}")]
        yield from cite(cut, "task.answer_pattern cuts answers short", "For \\boxed{}, set it to boxed.")
    lists = [row for row, text in sample.items() if text.startswith(("['", '["')) and unpacked(text) is not text]
    fault = "Answers are lists written as text, and must be matched whole"
    if_any = "If any item is right, save them as lists in JSON or Parquet, or parse them in task.transform"
    yield from cite(lists, fault, f"{if_any}; if not, set task.match=json.")


def _is_worked_solution(text: str) -> bool:
    has_text_before_box = last_box(text) and not text.lstrip("$ ").startswith("\\boxed")
    is_prose = len(text.split()) > 12 and _SENTENCE_END.search(text) and _WORD.search(text)
    return bool(_HASHES.search(text) or has_text_before_box or is_prose)


def _loses_its_number(task: Task, problem: Problem) -> bool:
    return not _is_right(task, problem, last_number(problem.answer or ""))


def _is_right(task: Task, problem: Problem, answer: str | None) -> bool:
    return all(verdict.correct for verdict in task.judge([problem], [answer]) or ())


def _conflicting_answers(task: TableTask, unseen: Sequence[str]) -> Iterator[str]:
    """Warn of equal prompts with different answers, which suggest that a part of the problem is in an unseen column.

    Raises `UserError` where that is so of most rows, and no key says what the prompt is.
    """
    config, rows = task.config, task.rows
    if not (unseen and rows.answer_cells):
        return
    firsts: dict[str, int] = {}
    clashes = []
    for row, question in rows.questions.items():
        first = firsts.setdefault(question, row)
        if first != row and rows.answers(first) != rows.answers(row):
            clashes.append((first, row))

    def differs(cells: Sequence[object]) -> bool:
        return any(repr(cells[first]) != repr(cells[row]) for first, row in clashes)

    differing = [name for name in unseen if differs(rows.table.columns[name])]
    if not differing:
        return
    first, row = clashes[0]
    doubt = (
        f"{len(clashes)} rows repeat another's prompt with a different answer, as {rows.table.place(row)} does "
        f"({rows.answers(row)[0]!r:.30} for {rows.answers(first)[0]!r:.30}). They differ in columns that the "
        f"model never sees: {', '.join(differing):.200}. Put those it needs in task.prompt_template."
    )
    is_chosen = config.prompt_column or config.prompt_template or config.transform or config.has_old_reader
    if 2 * len(clashes) >= len(rows.questions) and not (is_chosen or config.environment_factory):
        raise UserError(f"{doubt} If it needs none, name its own as task.prompt_column.")
    yield doubt


def _layout_conflicts(task: Task, config: Config, problem: Problem | None) -> Iterator[str]:
    """Warn where the layout that the prompt asks for is not the one that is prefilled, stopped at or read."""
    style = config.prompt.style
    extract = task.config.extract
    system = _system_text(config, problem)
    asked = f"{system}\n{problem.question}" if problem else system
    tags = [tag for tag in _TAG.findall(system) if tag != "answer" and f"</{tag}>" in system]
    other_tags = [tag for tag in tags if tag != "think"]
    wants_tags = "<answer>" in asked
    wants_box = "\\boxed" in asked and not wants_tags
    wants_reasoning = _REASONING.search(asked if task.config.data else system)
    reader = "boxed" if wants_box else "last_number, or to where the answer is"
    remedy = f"Set prompt.style=none and task.extract={'tags' if wants_tags else reader}."

    layout = "</think><answer>" if style == "think" else asked
    for stop in config.rollout.stop:
        closes_other_tag = stop.startswith("</") and stop != "</answer>" and stop in layout
        if closes_other_tag and re.search(r"<answer>|\\boxed", layout.rpartition(stop)[2]):
            yield f"rollout.stop ends a completion at {stop!r}, which the prompt asks for before the answer."

    if style == "answer" and not task.config.has_tools and (tags or wants_box or wants_reasoning):
        wanted = "a \\boxed{} answer" if wants_box else "reasoning"
        if tags:
            wanted = f"<{tags[0]}>"
        yield f"The prompt asks for {wanted}, but prompt.style=answer begins every completion with <answer>. {remedy}"
    elif style == "think" and other_tags:
        yield (
            f"The system prompt asks for <{other_tags[0]}>, but prompt.style=think rewards <think>, and stops at "
            f"</answer> so that nothing can follow it, not even a line break. {remedy}"
        )
    elif style == "think" and re.search(r"\bafter\b.{0,30}</answer>|</answer>\W+then\b", system, re.IGNORECASE):
        yield f"The system prompt asks for text after </answer>, where prompt.style=think stops. {remedy}"
    elif style == "think" and config.prompt.system is not None and not (wants_tags or extract):
        yield f"prompt.system does not ask for <answer> tags, and only tagged answers count. Ask for them, or: {remedy}"

    if not problem or problem.answer is None:
        return
    if style == "none" and not (extract or task.reads_prose) and (wants_box or wants_reasoning or wants_tags):
        yield f"The prompt asks for more than the answer, but all of a completion is compared with it. {remedy}"
    lacks_box = extract == "boxed" and "box" not in asked
    lacks_tags = extract == "tags" and style == "none" and not wants_tags
    if (lacks_box or lacks_tags) and not problem.shots:
        yield f"The prompt does not ask for the layout that task.extract={extract} reads. Ask in prompt.system."


def _system_text(config: Config, problem: Problem | None) -> str:
    messages = problem.messages if problem else ()
    own = [message["content"] for message in messages if message["role"] in SYSTEM_ROLES]
    return "\n".join([*own, config.prompt.system or ""])


def _blind_rewards(task: Task, config: Config, problem: Problem, reads: Reads) -> Iterator[str]:
    """Warn of rewards that read the answers, yet pay the right one no more than a wrong one in any layout."""
    answer_column = plain((task.config.answer_column or "answer").partition(".")[0])
    column = next((name for name in (answer_column, "solution") if name in problem.columns), None)
    cell = problem.columns.get(column or "")
    right = problem.answer
    if not right and isinstance(cell, str | int | float):
        marked = _HASHES.search(str(cell))
        right = (marked[1] if marked else last_box(str(cell)) or str(cell)).strip()
    wrong = "987654321" if last_number(right or "0") else "zzyzx"
    right_texts = _layouts(right or "0", task, config, problem)
    texts = right_texts + _layouts(wrong, task, config, problem)
    has_no_reference = problem.answer is None and task.config.data and "reference" not in problem.columns
    for name, read in reads.items():
        if has_no_reference and "reference" in read:
            yield f"The reward '{name}' reads `reference`, which is None until task.answer_column is set."
            continue
        # Only those that read the answer are called a second time, because a call may cost money.
        if not (right and any(plain(key) in (column, "reference") for key in read)):
            continue
        values = task.rewards.try_one(name, problem, texts, config.rollout.num_generations)
        if values and values[: len(right_texts)] == values[len(right_texts) :]:
            remedy = "Check how it finds the answer in a completion."
            if column and str(cell).strip() != right:
                remedy = f"The column '{column}' holds {cell!r:.60}; the argument `reference` holds the answer alone."
            yield (
                f"The reward '{name}' in task.rewards reads the answer, but in each layout that was tried pays the "
                f"same for the right one ({right!r:.40}) as for a wrong one. {remedy} Try it with `fastgrpo score`."
            )


def _layouts(answer: str, task: Task, config: Config, problem: Problem) -> list[str]:
    """Write the answer as this run asks for it, and in the other ways in which reward functions look for one."""
    asked = f"{_system_text(config, problem)}\n{problem.question}"
    blocks = [f"<{tag}>\n{answer}\n</{tag}>\n" for tag in dict.fromkeys(_TAG.findall(asked))]
    usual = ["{}", "<answer>{}</answer>", "$\\boxed{{{}}}$", "#### {}", "Answer: {}", "The final answer is {}"]
    blanks = [lead + answer for lead in re.findall(r"(\w+[=:] ?)<\w+>", asked)]  # as in ANSWER=<number>
    own = example_completion(answer, config.prompt.style, task.config.extract)
    return [own, "".join(blocks), *blanks, *(layout.format(answer) for layout in usual), f"The answer is {answer}."]
