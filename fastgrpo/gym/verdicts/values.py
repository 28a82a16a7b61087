"""Rules for answers that have one right value: words, lists, grids, and numbers that come rounded or with a unit."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from fastgrpo.gym.verdicts import Problem, Rule, formulas
from fastgrpo.gym.verdicts.spelling import bare, fraction, grid, items, list_of, literal, number, unquoted, whole


def same(read: Callable[[str], Any]) -> Rule:
    """Return the rule that the answer and the reference read as the same value."""
    return lambda answer, problem: read(answer) == read(bare(problem.reference))


def exact_text(text: str) -> list[str]:
    return unquoted(text).split()


def caseless_text(text: str) -> list[str]:
    return exact_text(text.lower())


def label(text: str) -> list[str]:
    """Read one of a few names, such as `Yes`, `Monday` or `mother-in-law`."""
    return caseless_text(re.sub(r"(?<=[^\W\d])-(?=[^\W\d])", " ", text))


def letters(text: str) -> str:
    return "".join(caseless_text(text))


def numbers(text: str) -> list[Any]:
    return [number(item) for item in items(text)]


def sentence(text: str) -> list[str]:
    """Read the words without quotes, since the source's sentences often open a quotation that they do not close."""
    return bare(text.replace('"', "")).lower().split()


def picture(text: str) -> list[str]:
    return re.sub(r"[^\S\n]|\ufe0f", "", text).split()


def partitions(text: str) -> list[list[str]]:
    return sorted(list_of(str, group) for group in list_of(list, literal(text)))


def groups(text: str) -> list[list[str]]:
    return sorted(sorted(group) for group in partitions(text))


def roles(text: str) -> list[tuple[str, ...]]:
    """Read `Zoey is a fool, and Riley is a sage`, in any order."""
    clauses = [clause.strip() for clause in re.split(r"[,.;\n]|\band\b", text.lower())]
    return sorted(whole(r"(\w+)(?: is|:| -) (?:an? )?(\w+)", clause).groups() for clause in clauses if clause)


def label_or_number(answer: str, problem: Problem) -> bool:
    return same(label if problem.reference.isalpha() else number)(answer, problem)


def futoshiki(answer: str, problem: Problem) -> bool:
    """Compare the cells. The signs between them may be left out, but not changed."""
    signs = "[<>\u2227\u2228]"
    same_cells = grid(re.sub(signs, " ", answer)) == grid(re.sub(signs, " ", problem.reference))
    return same_cells and re.findall(signs, answer) in ([], re.findall(signs, problem.reference))


def text_or_number(answer: str, problem: Problem) -> bool:
    """Judge for a user's dataset that has no scorer of its own. A leading zero marks a string of digits."""
    is_number = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", problem.reference)
    return same(number if is_number else exact_text)(answer, problem)


def codeio(answer: str, problem: Problem) -> bool:
    expected = literal(problem.reference)
    return answer == expected or _same_data(literal(answer), expected)  # a text may come without its quotes


def _same_data(given: Any, expected: Any) -> bool:
    if isinstance(given, dict) and isinstance(expected, dict):
        return given.keys() == expected.keys() and all(_same_data(given[key], expected[key]) for key in given)
    if isinstance(given, list) and isinstance(expected, list):
        return len(given) == len(expected) and all(map(_same_data, given, expected))
    return given == expected and isinstance(given, bool) == isinstance(expected, bool)


def is_rounding(given: Fraction, exact: Fraction | float, places: int) -> bool:
    """Return whether `given` is `exact` rounded to `places` decimals or more. Every digit given must be right."""
    unit = Fraction(10) ** -places
    while given % unit and unit > abs(given) / 10**14:  # a float has no more digits than that
        unit /= 10
    return abs(given - Fraction(exact)) <= unit * Fraction(5001, 10000)  # a tie may go either way


def are_roundings(given: Sequence[Fraction], exact: Sequence[Fraction | float], places: int) -> bool:
    return len(given) == len(exact) and all(is_rounding(*pair, places) for pair in zip(given, exact, strict=True))


def _is_accurate(given: Fraction, exact: Fraction, significant: int) -> bool:
    """Return whether `given` is `exact` rounded to so many significant digits or more."""
    magnitude = (Decimal(exact.numerator) / exact.denominator).adjusted()
    return given == exact or (exact != 0 and is_rounding(given, exact, significant - 1 - magnitude))


def amount(text: str) -> Fraction:
    return number(text.removeprefix("$"))


def degrees(text: str) -> Fraction:
    return number(re.sub(r"(°|degrees|\^\{?\\circ\}?)$", "", text))


def complex_number(text: str) -> tuple[Fraction, Fraction]:
    text = re.sub(r" ?([-+]) ?", r"\1", text[1:-1] if text[:1] + text[-1:] == "()" else text).lower()
    text = re.sub(r"^([-+]?[\d.]*[ij])([-+][\d.]+)$", r"\2+\1", text).replace("+-", "-")  # 3i - 15
    if not text.endswith(("i", "j")):
        return number(text), Fraction(0)
    real, sign, imaginary = whole(r"(?:([-+]?[\d.]+)(?=[-+]))?([-+]?)([\d.]*)[ *]?[ij]", text).groups()
    return number(real or "0"), number(sign + (imaginary or "1"))


def integer_literal(text: str) -> int:
    return int(whole(r"[-+]?(0x[0-9a-f]+|[0-9]+)", text.lower())[0], 0)


def prime_factors(text: str) -> list[int]:
    factors = []
    for power in items(text.replace("**", "^"), r"[,x*·\u00d7]"):
        base, exponent = whole(r"([0-9]+)(?:\^\{?([1-9][0-9]?)\}?)?", power).groups("1")
        factors += [int(base)] * int(exponent)
    return sorted(factors)


def basic_arithmetic(answer: str, problem: Problem) -> bool:
    """Accept a whole number or, where the value is none, its reduced fraction or at least two decimals."""
    exact = Fraction(problem.reference)
    if exact.denominator == 1:
        return number(answer) == exact
    if "/" in answer or "frac" in answer:
        return fraction(answer) == exact.as_integer_ratio()
    given = number(answer)
    return given.denominator > 1 and is_rounding(given, exact, 2)  # a whole number is the library's mistake


def base_conversion(answer: str, problem: Problem) -> bool:
    base = problem.metadata["target_base"]
    digits = whole(rf"\(?([0-9a-z]+)\)?(?:_\{{?{base}\}}?)?", answer.lower())[1]
    return int(digits, base) == int(problem.reference, base)


def simple_equations(answer: str, problem: Problem) -> bool:
    return number(re.sub(f"^{problem.metadata['variable']} ?=", "", answer)) == number(problem.reference)


def coin_flip(answer: str, problem: Problem) -> bool:
    """Accept the exact probability, or at least four significant digits of it."""
    exact = Fraction(problem.metadata["rational"]["numerator"], problem.metadata["rational"]["denominator"])
    if "/" in answer or "frac" in answer:
        numerator, denominator = fraction(answer)
        return denominator != 0 and Fraction(numerator, denominator) == exact
    given = number(answer[:-1]) / 100 if answer.endswith("%") else number(answer)
    return _is_accurate(given, exact, 4)


def power_function(answer: str, problem: Problem) -> bool:
    return _is_accurate(number(answer), number(problem.reference), 3)


def decimal_arithmetic(answer: str, problem: Problem) -> bool:
    """Accept the reference, which is rounded at every step, or the exact result, rounded once."""
    if number(answer) == number(problem.reference):
        return True
    question = problem.entry["question"].split("\n")[-1].removesuffix("= ?")
    return _is_accurate(number(answer), formulas.exact_value(formulas.read(question)), problem.dataset.config.precision)


def number_format(answer: str, problem: Problem) -> bool:
    position = problem.metadata["candidates"].index(problem.metadata["solution"])
    as_shown = problem.metadata["formatted_candidates"][position]
    return number(answer) in (number(problem.reference), number(as_shown))


def advanced_geometry(answer: str, problem: Problem) -> bool:
    match problem.metadata["task_type"]:
        case "angle_measure":  # the question asks for three decimals, and the reference has two
            return is_rounding(degrees(answer), problem.metadata["angle_ABC_degrees"], 2)
        case "incircle_radius":
            return is_rounding(number(answer), problem.metadata["incircle_radius_approx"], 3)
    return are_roundings(numbers(answer), problem.metadata["orthocenter_approx"], 3)


def pool_matrix(answer: str, problem: Problem) -> bool:
    rows = [list(map(number, row)) for row in grid(answer)]
    exact = problem.metadata["solution"]
    return len(rows) == len(exact) and all(are_roundings(*pair, 2) for pair in zip(rows, exact, strict=True))


def duration(text: str) -> Fraction:
    """Read a duration in seconds. A number alone counts days."""
    clock = r"(-?\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"
    parts = whole(rf"(?=.)(?:(-?\d+)(?: days?,? ?|$))?(?:{clock})?", text.lower()).groups("0")
    days, hours, minutes, seconds = map(Fraction, parts)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
