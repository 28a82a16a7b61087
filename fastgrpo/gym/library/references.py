"""The true answers of the tasks whose reference answer is sometimes wrong."""

import itertools
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from random import Random
from typing import Any

import sympy

from fastgrpo.gym.verdicts import algebra, formulas, puzzles

Entry = Mapping[str, Any]
EMPTY = '""'  # an answer with nothing in it counts as none, so the empty text is written in quotes


def true_answer(task: str, dataset: Any, entry: Entry) -> str | None:
    answer = _CORRECTIONS[task](dataset, entry) if task in _CORRECTIONS else entry["answer"]
    return None if answer is None else str(answer) or EMPTY


def _basic_arithmetic(_: Any, entry: Entry) -> str:
    """Return the exact value. The library rounds divisions down, and without parentheses works from left to right."""
    return str(formulas.exact_value(formulas.read(entry["metadata"]["expression"])))


def _sentence_reordering(dataset: Any, entry: Entry) -> str:
    # The library sorts words by their first place in the sentence, which puts repeated ones side by side.
    return " ".join(Random(dataset.seed + entry["metadata"]["source_index"]).choice(dataset.sentences).split())


def _family_relationships(dataset: Any, entry: Entry) -> str:
    # The library names in-laws the wrong way round, and gives a niece or nephew the other person's sex.
    is_female = entry["metadata"]["person1"] in dataset.config.female_names
    if entry["answer"] in ("niece", "nephew"):
        return "niece" if is_female else "nephew"
    if entry["answer"].endswith("-in-law"):
        return "daughter-in-law" if is_female else "son-in-law"
    return entry["answer"]


def _syllogism(_: Any, entry: Entry) -> str:
    # The library takes some undistributed middles for valid. Try every world in which no term is empty.
    statements = re.findall(r"(All|No|Some) (\w+) are (not )?(\w+)", entry["question"])
    terms = {subject for _, subject, _, _ in statements} | {predicate for *_, predicate in statements}
    kinds = _subsets(sorted(terms))  # an individual is known by the terms that it falls under
    for world in _subsets(kinds):
        if set().union(*world) == terms:
            *premises, conclusion = (_holds(world, *statement) for statement in statements)
            if all(premises) and not conclusion:
                return "No"
    return "Yes"


def _holds(world: tuple[Any, ...], quantifier: str, subject: str, negation: str, predicate: str) -> bool:
    cases = [(predicate in kind) != bool(negation) for kind in world if subject in kind]
    return {"All": all(cases), "Some": any(cases), "No": not any(cases)}[quantifier]


def _subsets(members: list[Any]) -> list[tuple[Any, ...]]:
    subsets: list[tuple[Any, ...]] = []
    for size in range(1, len(members) + 1):
        subsets += itertools.combinations(members, size)
    return subsets


def _time_intervals(_: Any, entry: Entry) -> str:
    # The library often loses a millisecond to a float.
    facts = entry["metadata"]
    if facts["task_type"] != "time_ms":
        return entry["answer"]
    interval = datetime.fromisoformat(facts["end_time"]) - datetime.fromisoformat(facts["start_time"])
    return (datetime.min + interval).time().isoformat("milliseconds")


def _polynomial_equations(_: Any, entry: Entry) -> str:
    # The library leaves out real roots that sympy writes with complex radicals.
    roots = algebra.real_roots(entry["metadata"]["polynomial_expr"])
    return ", ".join(str(round(float(root), 4)) for root in roots)


def _intermediate_integration(_: Any, entry: Entry) -> str | None:
    # The library leaves some integrals unsolved.
    if "Integral" not in entry["answer"]:
        return entry["answer"]
    solved = sympy.sympify(entry["answer"].removesuffix(" + C")).doit()  # the library's own text
    return None if solved.has(sympy.Integral) else f"{solved} + C"


def _tsumego(_: Any, entry: Entry) -> str:
    # The stones that the library scatters around may save its target, or offer a greater one.
    captures = puzzles.captures(entry["metadata"]["board"])
    best = max(captures, key=captures.__getitem__)
    enough = captures[best] if "as many" in entry["question"] else min(1, captures[best])
    return entry["answer"] if captures[entry["answer"]] >= enough else best


_CORRECTIONS: dict[str, Callable[[Any, Entry], str | None]] = {
    "basic_arithmetic": _basic_arithmetic,
    "family_relationships": _family_relationships,
    "intermediate_integration": _intermediate_integration,
    "polynomial_equations": _polynomial_equations,
    "sentence_reordering": _sentence_reordering,
    "syllogism": _syllogism,
    "time_intervals": _time_intervals,
    "tsumego": _tsumego,
}
