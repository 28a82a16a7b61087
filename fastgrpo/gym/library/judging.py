"""Judges an answer by our rule for its task, and asks the library for its score where that is safe.

Some of the library's scorers evaluate the answer or loop on a number in it, so they get only text of their grammar.
"""

import math
import pickle
import re
from contextlib import suppress

from reasoning_gym.dataset import ProceduralDataset

from fastgrpo.gym import Item, Verdict
from fastgrpo.gym.library import custom
from fastgrpo.gym.library.datasets import load_dataset
from fastgrpo.gym.library.references import EMPTY
from fastgrpo.gym.verdicts import Problem, formulas, values
from fastgrpo.gym.verdicts.readings import readings
from fastgrpo.gym.verdicts.spelling import bare
from fastgrpo.gym.verdicts.table import TASKS
from fastgrpo.gym.workers import Failure

_DEFAULT_SCORER = ProceduralDataset.score_answer
_LIST = r" \n\[\],"
_UNSAFE = {
    # These call eval. With no parenthesis, dot or operator, the text can only spell a list.
    "binary_matrix": f"[^0-9{_LIST}]",
    "spiral_matrix": f"[^0-9{_LIST}]",
    "n_queens": f"[^Q_'\"{_LIST}]",
    "string_insertion": f"[^A-E'\"{_LIST}]",
    # These expand an exponent or a repeat count.
    "coin_flip": r"[eE][-+,]*[\d_,]{4}",
    "rubiks_cube": r"\d\d",
    "rush_hour": r"\d\d\d",
}
# sympy's parser calls eval.
_CALL_SYMPY = {"countdown", "puzzle24", "simple_integration", "intermediate_integration", "polynomial_multiplication"}
# codeio's scorer takes an edit distance between trees, which needs seconds for long ones.
_CODEIO_LENGTH_PRODUCT = 250_000


def judge(item: Item, answer: str) -> Verdict:
    problem = open_item(item)
    answer = answer.strip()
    if len(answer) > 20_000 + 10 * len(problem.reference):
        return Verdict(False)
    has_own_scorer = custom.is_custom(item.task) and type(problem.dataset).score_answer is not _DEFAULT_SCORER
    correct = not has_own_scorer and is_right(item.task, answer, problem)
    if not is_safe_to_score(item.task, answer, problem.reference):
        return Verdict(correct)
    try:
        with custom.working_folder(item.task):
            score = problem.library_score(answer)
    except Exception as error:
        return Verdict(correct, error=None if correct else Failure.of(error).reason)
    if not math.isfinite(score):
        return Verdict(correct)
    return Verdict(score >= 1 if has_own_scorer else correct, score)


def open_item(item: Item) -> Problem:
    dataset = load_dataset(item.task, item.params_json, 0)  # first, since the entry may hold objects of its module
    return Problem(dataset, pickle.loads(item.entry), item.answer or "")


def is_right(task: str, answer: str, problem: Problem) -> bool:
    if answer and answer == problem.reference.strip():
        return True
    if problem.reference == EMPTY:
        return bool(answer) and "" in readings(answer)
    rule = TASKS[task][0] if task in TASKS else values.text_or_number
    # codeio's answers are data, in which quotes and brackets change the value.
    for text in [bare(answer)] if task == "codeio" else readings(answer):
        with suppress(ValueError, RecursionError):
            if text and rule(text, problem):
                return True
    return False


def is_safe_to_score(task: str, answer: str, reference: str) -> bool:
    if task == "codeio":
        return answer == reference or len(answer) * len(reference) <= _CODEIO_LENGTH_PRODUCT
    if task in _CALL_SYMPY:
        try:
            formulas.parse(answer)
        except ValueError:
            return False
    return task not in _UNSAFE or not re.search(_UNSAFE[task], answer)
