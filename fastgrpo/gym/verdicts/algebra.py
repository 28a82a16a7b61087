"""Rules for answers that are formulas."""

import ast
import math
import re
from fractions import Fraction
from functools import lru_cache
from string import ascii_letters

import sympy

from fastgrpo.core.arithmetic import SYMBOLS
from fastgrpo.gym.verdicts import Problem, formulas
from fastgrpo.gym.verdicts.spelling import items, number
from fastgrpo.gym.verdicts.values import are_roundings

# Small, so that an exponential cannot dwarf a wrong term, and positive, so that logarithms are real.
_SAMPLE_POINTS = [sympy.Rational(numerator, 1009) for numerator in (83, 311, 757)]


def countdown(answer: str, problem: Problem) -> bool:
    return _makes(formulas.read(answer), problem.metadata["target"], problem.metadata["numbers"])


def puzzle24(answer: str, problem: Problem) -> bool:
    tree = formulas.read(answer)
    used = {SYMBOLS[type(node.op)] for node in ast.walk(tree) if isinstance(node, ast.BinOp)}
    return used <= set(problem.dataset.config.operators) and _makes(tree, 24, problem.metadata["numbers"])


def _makes(tree: ast.expr, target: int, numbers: list[int]) -> bool:
    used = [formulas.exact_value(node) for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    return sorted(used) == sorted(numbers) and formulas.exact_value(tree) == target


def antiderivative(answer: str, problem: Problem) -> bool:
    """Compare values of the derivative, which is faster than simplifying and misses no identity."""
    x = sympy.Symbol("x", positive=True)
    constant = sympy.Symbol("C")
    variable = problem.metadata["variable"]
    # The prompt's example writes X whatever the variable is.
    symbols = {"C": constant, "c": constant, variable.lower(): x, variable.upper(): x}
    given = formulas.to_sympy(formulas.read(answer), symbols)
    integrand = formulas.to_sympy(formulas.parse(problem.metadata["integrand"]), symbols)
    derivative = given.diff(x)
    if derivative.has(constant) or given.has(sympy.nan, sympy.zoo, sympy.oo):
        return False
    for point in _SAMPLE_POINTS:
        value, expected = (each.evalf(60, subs={x: point}) for each in (derivative, integrand))
        if not value.is_finite or abs(value - expected) > abs(expected) * 1e-45:
            return False
    return True


def expanded_polynomial(answer: str, problem: Problem) -> bool:
    """Accept the same terms in any order. Nothing is multiplied out here, so the question itself does not match."""
    symbols = {letter: sympy.Symbol(letter.lower()) for letter in ascii_letters}
    given, expected = (formulas.to_sympy(formulas.read(text), symbols) for text in (answer, problem.reference))
    return given == expected


def polynomial_roots(answer: str, problem: Problem) -> bool:
    """Accept the real roots in any order, rounded or cut off at four decimals: the question allows both."""
    listing = re.sub(rf"\b{problem.metadata['variable']}(?:_\{{?\d\}}?|\d)? ?[=≈]", "", answer)
    listing = re.sub(r"± ?([\d.]+)", r"-\1, \1", listing)
    given = sorted(number(each) for each in items(listing, r",? (?:and|or) |[,;]"))
    roots = real_roots(problem.metadata["polynomial_expr"])
    cut_off = [Fraction(math.trunc(root * 10**4), 10**4) for root in roots]
    return are_roundings(given, roots, 4) or given == cut_off


@lru_cache(maxsize=256)
def real_roots(expression: str) -> list[Fraction]:
    polynomial = sympy.Poly(sympy.parse_expr(expression))  # the library's own text
    return [Fraction(str(root.evalf(20))) for root, _ in polynomial.real_roots(multiple=False)]
