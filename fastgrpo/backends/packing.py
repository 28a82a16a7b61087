"""Lays rows end to end in one line, in the two forms that Unsloth's attention takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from fastgrpo.core.records import Row, Tokens


@dataclass
class Line:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """For each row, what to add to a target's source to find it in the line."""
    groups: list[tuple[int, list[int]]] = field(default_factory=list)
    """The length of each stem, and of each of the rows' own parts that follow it."""

    def add(self, stem: Tokens, rows: Sequence[Row]) -> None:
        """Append `stem`, with which all of these rows begin, and then the rest of each."""
        self.tokens += stem
        self.positions += range(len(stem))
        for row in rows:
            self.starts.append(len(self.tokens) - len(stem))
            self.tokens += row.inputs[len(stem) :]
            self.positions += range(len(stem), len(row.inputs))
        self.groups.append((len(stem), [len(row.inputs) - len(stem) for row in rows]))


def pack(rows: Sequence[Row], share_prompts: bool) -> Line:
    """Lay the rows end to end. With `share_prompts`, neighbours that have the same prompt hold one copy of it."""
    line = Line()
    for stem, alike in groupby(rows, lambda row: _stem(row, share_prompts)):
        line.add(stem, list(alike))
    return line


def added_tokens(rows: Sequence[Row], share_prompts: bool) -> Iterator[int]:
    """Yield by how much each row in turn makes the line longer."""
    last = None
    for row in rows:
        stem = _stem(row, share_prompts)
        yield len(row.inputs) - (len(stem) if stem == last else 0)
        last = stem


def _stem(row: Row, share_prompts: bool) -> Tokens:
    """Return what a row may share. It keeps its prompt's last token, which predicts its first target."""
    return row.prompt[:-1] if share_prompts else ()
