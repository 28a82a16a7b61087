"""Every task against right answers in many spellings and wrong answers of every kind."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from fastgrpo.config import load_config, presets
from fastgrpo.gym import Item, Source, Verdict
from fastgrpo.rewards.extraction import lenient_answer
from tests.gym.probes import markup, right_answers, wrong_answers
from tests.gym.solutions import solution
from tests.gym.spellings import as_models_spell, dressed

DOCS = Path(__file__).parents[2] / "docs" / "tasks.md"
# Smaller puzzles, or fewer, where the default ones take long to make or to solve here.
PARAMS = {
    "futoshiki": {"max_board_size": 5},
    "rush_hour": {"max_moves": 4},
    "sudoku": {"max_empty": 35},
    "zebra_puzzles": {"num_people": 3, "num_characteristics": 3},
}
COUNTS = {"countdown": 3, "intermediate_integration": 4, "knight_swap": 2, "puzzle24": 2, "sokoban": 3}


class Trial(NamedTuple):
    item: Item
    is_right: bool
    kind: str
    text: str
    verdict: Verdict


@pytest.fixture(scope="module")
def trials(gym):
    probes = []
    shipped = [part for name in presets.shipped("tasks") for part in load_config(task=name).task.parts]
    shipped = [part for part in shipped if not gym.is_custom(part.name)]  # the audit is of the library's tasks
    sources = [Source(task.name, PARAMS.get(task.name, {}), seed=42) for task in gym.catalog()]
    sources += [Source(part.name, part.params, seed=42) for part in shipped if not (part.data or part.environment)]
    for source in sources:
        for item in gym.generate(source, range(COUNTS.get(source.task, 6))):
            answer = solution(item)
            probes += [(item, True, "The true answer", answer)]
            probes += [(item, True, "Markup", text) for text in markup(answer)]
            probes += [(item, True, *probe) for probe in right_answers(item, answer)]
            probes += [(item, True, "Markup", text) for text in as_models_spell(item, answer)]
            probes += [(item, False, "Markup", text) for text in _wrong_in_every_spelling(item, answer)]
            probes += [(item, False, *probe) for probe in wrong_answers(item, answer)]
    verdicts = gym.judge([(item, text) for item, *_, text in probes])
    return [Trial(*probe, verdict) for probe, verdict in zip(probes, verdicts, strict=True)]


def _wrong_in_every_spelling(item, answer):
    """No dress makes a flipped sign, a near value or a broken constraint right."""
    for kind, text in wrong_answers(item, answer):
        if kind.startswith(("A flipped", "A value", "A broken")):
            yield from dressed(text)


def brief(trials):
    return [(trial.item.task, trial.kind, trial.text[:80], trial.verdict.error) for trial in trials]


def test_all_105_tasks_are_tried(trials):
    assert len({trial.item.task for trial in trials}) == 105


def test_right_answers_are_accepted(trials):
    assert brief(each for each in trials if each.is_right and not each.verdict.correct) == []


def test_wrong_answers_are_refused_and_earn_at_most_half(trials):
    wrong = [each for each in trials if not each.is_right]
    assert brief(each for each in wrong if each.verdict.correct or each.verdict.partial_credit > 0.5) == []


def test_no_answer_needs_the_time_or_memory_limit(trials):
    assert brief(each for each in trials if re.match("timed|crashed|Memory", each.verdict.error or "")) == []


def test_the_lenient_reading_accepts_every_right_answer(gym, trials):
    right = [each for each in trials if each.is_right]
    pairs = [(each.item, lenient_answer(f"<answer>{each.text}</answer>", each.item.answer)) for each in right]
    assert brief(each for each, verdict in zip(right, gym.judge(pairs), strict=True) if not verdict.correct) == []


def test_the_docs_list_where_the_library_differs(trials):
    differing = defaultdict(set)
    for trial in trials:
        if trial.kind != "Markup" and (trial.verdict.gym_score == 1) != trial.is_right:
            differing[trial.kind].add(trial.item.task)
    page = DOCS.read_text(encoding="utf-8")
    tables = page.partition("## Where reasoning-gym's scores differ")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.+) \| ([a-z0-9_, ]+) \|$", tables, re.MULTILINE)
    assert dict(rows) == {kind: ", ".join(sorted(tasks)) for kind, tasks in differing.items()}


@pytest.mark.parametrize(
    ("task", "params", "index", "answer", "correct"),
    [
        ("tsumego", {}, 3, "G1", True),  # captures, and the reference does not
        ("tsumego", {}, 1, "A1", False),  # captures fewer than the reference
        ("survo", {}, 11, "8 8 9 4 29\n3 9 8 3 23\n2 8 1 7 18\n2 9 5 3 19\n15 34 23 17 89", True),
    ],
)
def test_answers_that_differ_from_a_flawed_or_not_unique_reference(gym, task, params, index, answer, correct):
    [item] = gym.generate(Source(task, params, seed=0), [index])
    [verdict] = gym.judge([(item, answer)])
    assert verdict.correct == correct
    assert verdict.gym_score < 1
