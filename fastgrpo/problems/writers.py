"""The built-in writers of worked solutions, for reasoning-gym's starter tasks.

Each works the answer out from the problem's metadata instead of copying the reference, so that the task's scorer can
check it. They are terse, a line a step: every token costs training time, and short solutions teach small models best.
"""

import ast
import calendar
import math
import re
from collections.abc import Callable, Mapping
from datetime import date
from decimal import Context, Decimal, Inexact, localcontext
from importlib import import_module
from typing import Any

from fastgrpo.core.arithmetic import OPERATIONS, evaluate

Columns = Mapping[str, Any]
Worked = tuple[str, str]  # the working, and the answer that it arrives at


def arithmetic(row: Columns) -> Worked | None:
    """Write one operation a line. Return None where a division has no end."""
    with localcontext(Context()) as context:
        value, lines = _evaluate(row["metadata"]["expression"])
    return None if context.flags[Inexact] else ("\n".join(lines), f"{value:zf}")


def countdown(row: Columns) -> Worked:
    expression = row["metadata"]["expression"]
    return "\n".join(_evaluate(expression)[1]), expression


def products(row: Columns) -> Worked:
    """Write a long multiplication, by one digit of the second factor at a time."""
    total, *factors = map(int, row["metadata"]["expression"].split("*"))
    lines = []
    for factor in factors:
        digits = str(abs(factor))
        sign = -1 if factor < 0 else 1
        places = [sign * int(digit) * 10 ** (len(digits) - at) for at, digit in enumerate(digits, 1) if digit != "0"]
        lines += [f"{total} * {place} = {total * place}" for place in places]
        value, sums = _evaluate(" + ".join(str(total * place) for place in places or [0]))
        lines += sums
        total = int(value)
    return "\n".join(lines), str(total)


def gcd(row: Columns) -> Worked:
    divisor, *numbers = row["metadata"]["numbers"]
    lines = []
    for number in numbers:
        lines += _euclid(divisor, number)
        divisor = math.gcd(divisor, number)
    return "\n".join(lines), str(divisor)


def lcm(row: Columns) -> Worked:
    multiple, *numbers = row["metadata"]["numbers"]
    lines = []
    for number in numbers:
        value, steps = _evaluate(f"{multiple} / {math.gcd(multiple, number)} * {number}")
        lines += [*_euclid(multiple, number), *steps]
        multiple = int(value)
    return "\n".join(lines), str(multiple)


def leg_counting(row: Columns) -> Worked:
    legs = import_module("reasoning_gym.arithmetic.leg_counting").ANIMALS
    animals = row["metadata"]["animals"]
    lines = [f"{name}: {count} * {legs[name]} = {count * legs[name]}" for name, count in animals.items()]
    total, sums = _evaluate(" + ".join(str(count * legs[name]) for name, count in animals.items()))
    return "\n".join(lines + sums), str(total)


def count_bits(row: Columns) -> Worked:
    number = row["metadata"]["number"]
    lines, bits = [], []
    while number:
        lines.append(f"{number} = 2 * {number // 2} + {number % 2}")
        bits.append(number % 2)
        number //= 2
    return "\n".join([*lines, f"{' + '.join(map(str, bits))} = {sum(bits)}"]), str(sum(bits))


def simple_equations(row: Columns) -> Worked | None:
    name = row["metadata"]["variable"]
    left, right = row["metadata"]["equation"].split(" = ")
    constant, _ = _evaluate(left.replace(name, "0"))
    slope = _evaluate(left.replace(name, "1"))[0] - constant
    if not slope:
        return None
    rest = Decimal(right) - constant
    sign = "+" if constant < 0 else "-"
    lines = [f"{slope}*{name} = {right} {sign} {abs(constant)} = {rest}"] if constant else []
    lines.append(f"{name} = {rest} / {slope} = {rest / slope:zf}")
    return "\n".join(lines), f"{rest / slope:zf}"


def calendar_arithmetic(row: Columns) -> Worked | None:
    metadata = row["metadata"]
    if metadata["task"] != "weekday_offset":
        return None
    start = date.fromisoformat(metadata["start_date"]).weekday()
    offset = metadata["offset_days"]
    weeks, days = divmod(abs(offset), 7)
    names = [calendar.day_name[(start + (step if offset > 0 else -step)) % 7] for step in range(days + 1)]
    lines = [f"{abs(offset)} = 7 * {weeks} + {days}"] if weeks else []
    return "\n".join([*lines, ", ".join(f"{step} {name}" for step, name in enumerate(names))]), names[-1]


def needle_haystack(row: Columns) -> Worked | None:
    asked = row["metadata"]["question"].removeprefix("Who").partition("?")[0]
    found = re.search(rf"(?:^|\. )([^.]+){re.escape(asked)}\.", row["question"])
    return (f"{found[1]}{asked}.", found[1]) if found else None


def gsm_symbolic(row: Columns) -> Worked:
    working, _, answer = row["metadata"]["answer_cot"].rpartition("####")
    return working.strip(), answer.strip()


WRITERS: dict[str, Callable[[Columns], Worked | None]] = {
    "basic_arithmetic": arithmetic,
    "calendar_arithmetic": calendar_arithmetic,
    "chain_sum": arithmetic,
    "count_bits": count_bits,
    "countdown": countdown,
    "decimal_chain_sum": arithmetic,
    "gcd": gcd,
    "gsm_symbolic": gsm_symbolic,
    "lcm": lcm,
    "leg_counting": leg_counting,
    "needle_haystack": needle_haystack,
    "products": products,
    "simple_equations": simple_equations,
}


def _evaluate(expression: str) -> tuple[Decimal, list[str]]:
    """Return the value of an arithmetic expression, and a line for each operation on the way to it."""
    lines = []

    def step(left: Decimal, symbol: str, right: Decimal) -> Decimal:
        value = OPERATIONS[symbol](left, right)
        lines.append(f"{left:zf} {symbol} {right:zf} = {value:zf}")
        return value

    source = expression.strip()
    return evaluate(ast.parse(source, mode="eval").body, Decimal, step, source=source), lines


def _euclid(first: int, second: int) -> list[str]:
    large, small = sorted((first, second), reverse=True)
    lines = []
    while small:
        lines.append(f"{large} = {large // small} * {small} + {large % small}")
        large, small = small, large % small
    return lines
