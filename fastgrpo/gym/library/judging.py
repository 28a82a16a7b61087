"""One answer in, one verdict out: ours, with the library's score beside it."""

import math
import pickle

from fastgrpo.gym.library.datasets import load_dataset
from fastgrpo.gym.records import Failure, Item, Verdict
from fastgrpo.gym.verdicts.problem import Problem
from fastgrpo.gym.verdicts.spelling import bare
from fastgrpo.gym.verdicts.table import RULES
from fastgrpo.gym.verdicts.vetting import is_safe_to_score


def judge(item: Item, answer: str) -> Verdict:
    problem = Problem(load_dataset(item.task, item.params_json, 0), pickle.loads(item.entry))
    answer = answer.strip()
    if len(answer) > 20_000 + 10 * len(problem.reference):
        return Verdict(False)
    correct = _is_right(item.task, answer, problem)
    if not is_safe_to_score(item.task, answer, problem.reference):
        return Verdict(correct)
    try:
        score = problem.library_score(answer)
    except Exception as error:
        return Verdict(correct, error=None if correct else Failure.of(error).reason)
    return Verdict(correct, score if math.isfinite(score) else None)


def _is_right(task: str, answer: str, problem: Problem) -> bool:
    if answer and answer == problem.reference.strip():
        return True
    try:
        return bool((text := bare(answer)) and RULES[task](text, problem))
    except (ValueError, RecursionError):
        return False
