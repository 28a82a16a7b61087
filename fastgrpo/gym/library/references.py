"""The true answers of the tasks whose reference answer is sometimes wrong."""

import re
from collections.abc import Mapping
from datetime import datetime
from random import Random
from typing import Any

import sympy

from fastgrpo.gym.verdicts import algebra, formulas, puzzles

EMPTY = '""'  # an answer with nothing in it counts as none, so the empty text is written in quotes


def true_answer(task: str, dataset: Any, entry: Mapping[str, Any]) -> str | None:
    """Return the entry's answer as text, corrected where the library errs. Each case says what its mistake is."""
    answer = entry["answer"]
    facts = entry.get("metadata", {})
    match task:
        case "basic_arithmetic":
            # It rounds divisions down, and without parentheses works from left to right.
            answer = formulas.exact_value(formulas.read(facts["expression"]))
        case "family_relationships" if answer in ("niece", "nephew"):
            # It gives them the other person's sex.
            answer = "niece" if facts["person1"] in dataset.config.female_names else "nephew"
        case "family_relationships" if answer.endswith("-in-law"):
            # It names in-laws the wrong way round.
            answer = "daughter-in-law" if facts["person1"] in dataset.config.female_names else "son-in-law"
        case "intermediate_integration" if "Integral" in answer:
            # It leaves some integrals unsolved.
            solved = sympy.sympify(answer.removesuffix(" + C")).doit()  # the library's own text
            answer = None if solved.has(sympy.Integral) else f"{solved} + C"
        case "polynomial_equations":
            # It leaves out real roots that sympy writes with complex radicals.
            answer = ", ".join(str(round(float(root), 4)) for root in algebra.real_roots(facts["polynomial_expr"]))
        case "sentence_reordering":
            # It sorts words by their first place in the sentence, which puts repeated ones side by side.
            answer = " ".join(Random(dataset.seed + facts["source_index"]).choice(dataset.sentences).split())
        case "syllogism":
            # It takes some undistributed middles for valid.
            answer = "Yes" if _is_valid_syllogism(entry["question"]) else "No"
        case "time_intervals" if facts["task_type"] == "time_ms":
            # It often loses a millisecond to a float.
            interval = datetime.fromisoformat(facts["end_time"]) - datetime.fromisoformat(facts["start_time"])
            answer = (datetime.min + interval).time().isoformat("milliseconds")
        case "tsumego":
            # The stones that it scatters around may save its target, or offer a greater one.
            captures = puzzles.captures(facts["board"])
            best = max(captures, key=captures.__getitem__)
            enough = captures[best] if "as many" in entry["question"] else min(1, captures[best])
            answer = answer if captures[answer] >= enough else best
    return None if answer is None else str(answer) or EMPTY


def _is_valid_syllogism(question: str) -> bool:
    """Look for a counterexample in every world in which no term is empty."""
    statements = re.findall(r"(All|No|Some) (\w+) are (not )?(\w+)", question)
    terms = {subject for _, subject, _, _ in statements} | {predicate for *_, predicate in statements}
    kinds = [kind for kind in sympy.subsets(sorted(terms)) if kind]  # of individuals, by the terms that they fall under
    for world in sympy.subsets(kinds):
        if set().union(*world) == terms:
            *premises, conclusion = (_holds(world, *statement) for statement in statements)
            if all(premises) and not conclusion:
                return False
    return True


def _holds(world: tuple[Any, ...], quantifier: str, subject: str, negation: str, predicate: str) -> bool:
    cases = [(predicate in kind) != bool(negation) for kind in world if subject in kind]
    return {"All": all(cases), "Some": any(cases), "No": not any(cases)}[quantifier]
