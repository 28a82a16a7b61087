"""The rule for propositional_logic, which asks for a conclusion and names none.

To take whatever follows would reward a guess, since a weak formula such as "P or Q" follows from most premises. So a
conclusion must be made of the premises' prime implicates: the clauses that follow, and from which no literal can be
dropped. A set of truth assignments is held as an integer, with one bit for each.
"""

import operator
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import sympy

from fastgrpo.gym.verdicts import Problem

AND, OR, FALSE = "\u2227", "\u2228", "⊥"
# Loosest first.
_CONNECTIVES = {"↔": lambda a, b: ~(a ^ b), "→": lambda a, b: ~a | b, OR: operator.or_, AND: operator.and_}
_SPELLINGS = {
    r"^(?:∴|(?i:therefore),?)": "",
    r"(?i)^(?:false|(?:a )?contradiction)$": FALSE,
    r"(?i)<[-=]>|\biff\b": "↔",
    r"(?i)[-=]>|\bimplies\b": "→",
    r"(?i)\|\|?|\bor\b": OR,
    r"(?i)&&?|,? ?\band\b|[,\n]": AND,
    r"(?i)[~!]|\bnot\b": "¬",
}


class _Claim(NamedTuple):
    excluded: int  # the assignments under which it is false
    length: int  # how many times it names a variable


def conclusion(answer: str, problem: Problem) -> bool:
    """Return whether the formula is a conjunction of prime implicates, and more than the premises restated."""
    variables = problem.metadata["variables"]
    given = _claim(answer, variables)
    premises = list({_claim(premise, variables) for premise in problem.metadata["premises"]})
    rows = 2 ** len(variables)
    everything = _conjunction(premises)
    primes = _prime_implicates(everything.excluded, rows)
    # A clause of k literals excludes one assignment in 2**k.
    clauses = [_Claim(prime, (rows // prime.bit_count()).bit_length() - 1) for prime in primes]
    if all(_is_copy(clause, premises) for clause in clauses):  # nothing new follows, so the premises are the answer
        return given.excluded == everything.excluded and given.length <= everything.length
    stated = _conjunction([clause for clause in clauses if not clause.excluded & ~given.excluded])
    return 0 < given.excluded == stated.excluded and not _is_copy(given, premises)


def _conjunction(claims: Sequence[_Claim]) -> _Claim:
    return _Claim(reduce(operator.or_, (each.excluded for each in claims), 0), sum(each.length for each in claims))


def _is_copy(claim: _Claim, premises: list[_Claim]) -> bool:
    """Return whether some of the premises, joined, say the same thing at least as briefly."""
    implied = [premise for premise in premises if not premise.excluded & ~claim.excluded]
    joined = (_conjunction(some) for some in sympy.subsets(implied) if some)
    return any(each.excluded == claim.excluded and each.length <= claim.length for each in joined)


@lru_cache(maxsize=4096)
def _prime_implicates(excluded: int, rows: int) -> frozenset[int]:
    """Return what each prime implicate excludes. It either lacks the last variable, or is prime in one half alone."""
    if excluded in (0, 2**rows - 1):
        return frozenset({excluded} - {0})
    half = rows // 2
    high, low = divmod(excluded, 2**half)
    both = _prime_implicates(low & high, half)
    in_low, in_high = (_prime_implicates(each, half) - both for each in (low, high))
    return in_low | {each << half for each in in_high} | {each << half | each for each in both}


def _claim(text: str, variables: Sequence[str]) -> _Claim:
    for spelling, symbol in _SPELLINGS.items():
        text = re.sub(spelling, symbol, text)
    rows = range(2 ** len(variables))
    true_in = {FALSE: 0}
    for place, name in enumerate(variables):
        true_in[name] = sum(1 << row for row in rows if row >> place & 1)
    holds = _evaluate(text, true_in)
    return _Claim(~holds % 2 ** len(rows), sum(map(text.count, variables)))


def _evaluate(text: str, true_in: Mapping[str, int]) -> int:
    """Return the assignments under which the formula holds, by recursive descent."""
    stack = ["end", *reversed("".join(text.split()))]

    def binary(connectives: list[str]) -> int:
        if not connectives:
            return operand()
        left = binary(connectives[1:])
        return _CONNECTIVES[stack.pop()](left, binary(connectives)) if stack[-1] == connectives[0] else left

    def operand() -> int:
        token = stack.pop()
        if token == "¬":
            return ~operand()
        if token == "(":
            inner = binary([*_CONNECTIVES])
            if stack.pop() == ")":
                return inner
        if token not in true_in or not re.fullmatch(f"[A-Z{FALSE}]", token):
            raise ValueError("not a formula")
        return true_in[token]

    holds = binary([*_CONNECTIVES])
    if stack != ["end"]:
        raise ValueError("not a formula")
    return holds
