"""Which text may reach the library's scorers that evaluate it or that loop on a number in it."""

import re
from collections.abc import Callable

from fastgrpo.gym.verdicts import formulas


def _only(characters: str) -> Callable[[str], bool]:
    return lambda text: re.fullmatch(f"[{characters}]*", text) is not None


def _never(pattern: str) -> Callable[[str], bool]:
    return lambda text: re.search(pattern, text) is None


def _is_formula(text: str) -> bool:
    try:
        formulas.parse(text)
    except ValueError:
        return False
    return True


_LIST = r" \n\[\],"
_GRAMMARS = {
    # These call eval. With no parenthesis, dot or operator, the text can only spell a list.
    "binary_matrix": _only(f"0-9{_LIST}"),
    "spiral_matrix": _only(f"0-9{_LIST}"),
    "n_queens": _only(f"Q_'\"{_LIST}"),
    "string_insertion": _only(f"A-E'\"{_LIST}"),
    # These call sympy's parser, which calls eval.
    "countdown": _is_formula,
    "puzzle24": _is_formula,
    "simple_integration": _is_formula,
    "intermediate_integration": _is_formula,
    "polynomial_multiplication": _is_formula,
    # These expand an exponent or a repeat count.
    "coin_flip": _never(r"[eE][-+,]*[\d_,]{4}"),
    "rubiks_cube": _never(r"\d\d"),
    "rush_hour": _never(r"\d\d\d"),
}
# codeio's scorer takes an edit distance between trees, which needs seconds for long ones.
_CODEIO_LENGTH_PRODUCT = 250_000


def is_safe_to_score(task: str, answer: str, reference: str) -> bool:
    if task == "codeio":
        return answer == reference or len(answer) * len(reference) <= _CODEIO_LENGTH_PRODUCT
    return task not in _GRAMMARS or _GRAMMARS[task](answer)
