"""The one evaluator behind the calculator, the formulas and the worked solutions."""

import ast
import random
import re
from decimal import Decimal
from fractions import Fraction

import pytest

from fastgrpo.core.arithmetic import NotArithmetic, evaluate
from fastgrpo.gym.verdicts import formulas
from fastgrpo.problems import writers
from fastgrpo.problems.episodes.built_in import calculator


def expression(rng, depth):
    """A text, and its exact value."""
    if not depth:
        text = rng.choice([str(rng.randrange(1, 30)), f"{rng.uniform(0.1, 9):.2f}"])
        return rng.choice([(text, Fraction(text)), (f"-{text}", -Fraction(text))])
    (left, a), (right, b) = (expression(rng, rng.randrange(depth)) for _ in range(2))
    values = {"+": a + b, "-": a - b, "*": a * b} | ({"/": a / b} if b else {})
    symbol = rng.choice(list(values))
    return f"({left} {symbol} {right})", values[symbol]


def test_all_three_arrive_at_the_exact_value():
    rng = random.Random(0)
    for _ in range(300):
        text, value = expression(rng, 3)
        assert formulas.exact_value(formulas.read(text)) == value
        assert float(calculator(text).split()[0]) == pytest.approx(value, rel=1e-14)
        worked = writers.arithmetic({"metadata": {"expression": text}})
        if worked:
            assert Fraction(worked[1]) == value
            assert len(worked[0].splitlines()) == len(re.findall(" [-+*/] ", text))


def test_numbers_keep_their_places_where_the_source_is_given():
    assert str(evaluate(ast.parse("1.50 + 1", mode="eval").body, Decimal, source="1.50 + 1")) == "2.50"


@pytest.mark.parametrize("text", ["x", "f(1)", "True + 1", "'1'", "1j", "1 << 2", "~1", "(1).real", "[1][0]"])
def test_anything_else_is_refused(text):
    with pytest.raises(NotArithmetic):
        evaluate(ast.parse(text, mode="eval").body, Fraction)
