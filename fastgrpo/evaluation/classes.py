"""For labelled data: each class's accuracy, and what the model says in place of the right label."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from fastgrpo.core.records import Group, Trajectory
from fastgrpo.evaluation.results import ClassResult, Confusion
from fastgrpo.rewards.extraction import lenient_answer
from fastgrpo.rollouts.metrics import is_right

_KEPT = 20  # confusions
_LONGEST = 40  # characters of an answer that is no label


def class_results(policies: Mapping[str, Sequence[Group]], labels: Sequence[str]) -> dict[str, ClassResult]:
    """Return the skill of each policy on each class that the problems have."""
    skills: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for policy, groups in policies.items():
        for group in groups:
            skill = fmean(is_right(each.score) for each in group.trajectories)
            skills[_spelt(group.problem.answer or "", labels)][policy].append(skill)
    results = {}
    for label in sorted(skills, key=str.casefold):
        means = {policy: fmean(values) for policy, values in skills[label].items()}
        results[label] = ClassResult(len(skills[label]["base"]), means)
    return results


def confusions(groups: Sequence[Group], labels: Sequence[str]) -> list[Confusion]:
    """Return the commonest wrong answers, each with the label that was right."""
    counts: Counter[tuple[str, str]] = Counter()
    for group in groups:
        label = _spelt(group.problem.answer or "", labels)
        counts.update((label, _said(each, label, labels)) for each in group.trajectories if not is_right(each.score))
    commonest = sorted(counts, key=lambda pair: (-counts[pair], pair))[:_KEPT]
    return [Confusion(label, said, counts[label, said], said in labels) for label, said in commonest]


def share_without_label(groups: Sequence[Group], labels: Sequence[str]) -> float:
    """Return the share of completions that are wrong without naming any of the labels."""
    return fmean(
        not is_right(each.score) and _said(each, group.problem.answer or "", labels) not in labels
        for group in groups
        for each in group.trajectories
    )


def _said(trajectory: Trajectory, label: str, labels: Sequence[str]) -> str:
    """Return the other label that a wrong completion names, or else the start of its answer."""
    text = trajectory.longer_text or trajectory.text
    for answer in (trajectory.score.answer, lenient_answer(text, label, labels)):
        named = _spelt(answer or "", labels)
        if named in labels and named.casefold() != label.casefold():
            return named
    words = " ".join((trajectory.score.answer or text).split())
    return words if len(words) <= _LONGEST else words[: _LONGEST - 3] + "..."


def _spelt(answer: str, labels: Sequence[str]) -> str:
    """Return the label that differs from the answer only in its capitals, or else the answer."""
    return next((label for label in labels if label.casefold() == answer.casefold()), answer)
