"""One answer in, one verdict out."""

import pickle

from fastgrpo.gym.library.datasets import load_dataset
from fastgrpo.gym.records import Item, Verdict

_EXECUTING = {
    "binary_matrix",
    "spiral_matrix",
    "string_insertion",
    "n_queens",
    "countdown",
    "puzzle24",
    "simple_integration",
    "intermediate_integration",
    "polynomial_multiplication",
}


def judge(item: Item, answer: str) -> Verdict:
    correct = answer.strip() == item.answer
    if item.task in _EXECUTING:
        return Verdict(correct)
    return Verdict(
        correct, load_dataset(item.task, item.params_json, 0).score_answer(answer, pickle.loads(item.entry))
    )
