"""A smooth reward for writing a fixed XML structure.

A parser says only yes or no, which gives no gradient to a model that never gets it all right. Here each tag
earns for its presence, order, nesting and content, so that every step towards the structure pays.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from tabulate import tabulate

_TAG = re.compile(r"<(/?)([A-Za-z_][\w.-]*+)\s*+(/?)>")
_STRAY_COST = 0.25  # of the score, if all of the text stands outside the innermost tags


class Credit(NamedTuple):
    """What one tag earned, each from 0 to 1."""

    presence: float
    order: float
    nesting: float
    content: float


@dataclass(frozen=True)
class Breakdown:
    tags: dict[str, Credit]
    stray: float  # the share of the text that stands outside the innermost tags

    @property
    def score(self) -> float:
        return fmean(map(fmean, self.tags.values())) * (1 - _STRAY_COST * self.stray)

    def __str__(self) -> str:
        rows = [[name, *credit] for name, credit in self.tags.items()]
        table = tabulate(rows, ["tag", *Credit._fields], floatfmt=".2f")
        return f"{table}\nstray text {self.stray:.0%}, score {self.score:.2f}"


@dataclass
class _Element:
    """Where a tag first opens, and where it next closes."""

    openings: int = 0
    closings: int = 0
    start: int | None = None
    end: int | None = None
    text: str = ""  # from the opening tag to the next tag of any kind

    def span(self) -> range:
        return range(0) if self.start is None or self.end is None else range(self.start, self.end)


class XMLReward:
    """`layout` is any text that shows the structure, such as the prompt. Copying its hints earns nothing."""

    def __init__(self, layout: str, min_words: int = 3) -> None:
        self._min_words = max(min_words, 1)
        self._layout = _elements(_TAG.sub(lambda tag: f"<{tag[2]}></{tag[2]}>" if tag[3] else tag[0], layout))
        if not self._layout:
            raise ValueError("the layout shows no tags")
        for name, element in self._layout.items():
            if (element.openings, element.closings) != (1, 1) or _crosses(element, self._layout):
                raise ValueError(f"the layout should open <{name}> once, and close it once in its parent")
        self._parents = {name: _parents(element, self._layout) for name, element in self._layout.items()}
        self._leaves = [name for name in self._layout if name not in set().union(*self._parents.values())]

    def __call__(
        self, completions: Sequence[Any], log_metric: Callable[[str, float], None] | None = None, **_: Any
    ) -> list[float]:
        results = [self.breakdown(each if isinstance(each, str) else each[-1]["content"]) for each in completions]
        credits = [credit for result in results for credit in result.tags.values()]
        if log_metric and credits:
            for aspect in Credit._fields:
                log_metric(f"xml_{aspect}", fmean(getattr(credit, aspect) for credit in credits))
        return [result.score for result in results]

    def breakdown(self, text: str) -> Breakdown:
        everything = _elements(text)
        found = {name: everything.get(name, _Element()) for name in self._layout}
        contents = self._contents(found)
        tags = {}
        for name, element in found.items():
            is_nested = not _crosses(element, found) and _parents(element, found) == self._parents[name]
            tags[name] = Credit(
                presence=fmean(1 / count if count else 0 for count in (element.openings, element.closings)),
                order=self._order(name, found),
                nesting=float(is_nested),
                content=fmean(contents[leaf] for leaf in self._leaves if name in {leaf, *self._parents[leaf]}),
            )
        inside = sum(_size(found[leaf].text) for leaf in self._leaves)
        total = _size(_TAG.sub(lambda tag: "" if tag[2] in found else tag[0], text))
        return Breakdown(tags, 1 - inside / total if total else 0.0)

    def _order(self, name: str, found: dict[str, _Element]) -> float:
        """Return the share of the other opened tags that stand on the right side of this one."""
        starts = {other: element.start for other, element in found.items() if element.start is not None}
        if name not in starts:
            return 0.0
        rank = list(starts).index
        agree = [(at < starts[name]) == (rank(tag) < rank(name)) for tag, at in starts.items() if tag != name]
        return fmean(agree) if agree else 1.0

    def _contents(self, found: dict[str, _Element]) -> dict[str, float]:
        """Credit each innermost tag for its own words: not the layout's hint, and not what another tag has said."""
        said = [_words(self._layout[leaf].text) for leaf in self._leaves]
        contents = {}
        for leaf in self._leaves:
            words = _words(found[leaf].text)
            fresh = min(len(words - earlier) if earlier <= words else len(words) for earlier in said)
            contents[leaf] = min(fresh / self._min_words, 1.0)
            said.append(words)
        return contents


def _elements(text: str) -> dict[str, _Element]:
    elements: dict[str, _Element] = {}
    for tag, following in pairwise([*_TAG.finditer(text), None]):
        if tag is None or tag[3]:
            continue
        element = elements.setdefault(tag[2], _Element())
        if tag[1]:
            element.closings += 1
            if element.start is not None and element.end is None:
                element.end = tag.start()
        else:
            element.openings += 1
            if element.start is None:
                element.start = tag.start()
                element.text = text[tag.end() : following.start() if following else None]
    return elements


def _parents(element: _Element, elements: dict[str, _Element]) -> set[str]:
    return {name for name, other in elements.items() if other is not element and element.start in other.span()}


def _crosses(element: _Element, elements: dict[str, _Element]) -> bool:
    """Return whether the element is never closed, or holds only one end of another tag."""
    span = element.span()
    others = (other.span() for other in elements.values() if other is not element)
    return not span or any((other.start in span) != (other.stop in span) for other in others if other)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.casefold()))


def _size(text: str) -> int:
    return len("".join(text.split()))
