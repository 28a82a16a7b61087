"""Pictures, and what stands for them in a prompt's text and among its tokens.

Both stand-ins come from the picture's digest. So whatever compares texts or tokens, such as the held-out split or a
prefix tree, tells two prompts with different pictures apart without knowing of them.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from PIL.Image import Image

from fastgrpo.core import imagefiles
from fastgrpo.core.errors import UserError

MARK = re.compile(r"<image:([0-9a-f]{16})>")
SLOT = "<image>"  # how data sets mark the place of a picture in a question
_NUMBERED_SLOT = re.compile(r"<image[ _]?([1-9])>")  # as in MMMU
_INDEX_BITS = 20  # a picture has fewer tokens than these can count
_THUMBNAIL = (256, 256)


@dataclass(frozen=True)
class Picture:
    """A picture that is known to be whole. Its pixels are decoded again when they are needed."""

    digest: str  # of the pixels as they are shown, so the file's name and metadata do not count
    size: tuple[int, int] = field(compare=False)
    source: imagefiles.Source = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: imagefiles.Source) -> Self:
        """Raises ValueError for a source that is missing, broken or too large."""
        image = imagefiles.as_shown(source)
        return cls(imagefiles.digest(image), image.size, source)

    @classmethod
    def from_uri(cls, uri: str) -> Self:
        return cls.of(imagefiles.from_uri(uri))

    def __str__(self) -> str:
        """Return the mark that stands for the picture in a text."""
        return f"<image:{self.digest}>"

    def open(self) -> Image:
        try:
            image = imagefiles.as_shown(self.source)
        except ValueError as error:
            raise UserError(f"A picture of the data can no longer be read: {error}.") from error
        if isinstance(self.source, Path) and imagefiles.digest(image) != self.digest:
            raise UserError(f"{self.source} has changed since the data was read. Restore it, or start again.")
        return image

    def uri(self) -> str:
        """Return the whole picture as text, from which `from_uri` makes it again."""
        return imagefiles.to_uri(self.open(), "PNG")

    def thumbnail(self) -> str:
        """Return a small copy for a log or a page, as a data URI."""
        image = self.open()
        image.thumbnail(_THUMBNAIL)
        return imagefiles.to_uri(image, "JPEG")

    def tokens(self, count: int) -> tuple["PictureToken", ...]:
        tokens = tuple(PictureToken(~(int(self.digest, 16) << _INDEX_BITS | index)) for index in range(count))
        for token in tokens:
            token.picture = self
        return tokens


class PictureToken(int):
    """One of a picture's tokens. It is negative, so no model can read it without the picture's features."""

    picture: Picture

    @property
    def index(self) -> int:
        """Its place among the picture's tokens."""
        return ~self & (1 << _INDEX_BITS) - 1


def digest_of(token: int) -> str:
    return f"{~token >> _INDEX_BITS:016x}"


def pictures_of(ids: Iterable[int]) -> list[Picture]:
    """Return the pictures that begin among the tokens, in order. One that is shown twice comes twice."""
    return [token.picture for token in ids if isinstance(token, PictureToken) and token.index == 0]


def relinked(ids: Sequence[int], by_digest: Mapping[str, Picture]) -> tuple[int, ...]:
    """Give tokens that have been through JSON their pictures back."""
    tokens = list(ids)
    for place, token in enumerate(ids):
        if token < 0:
            linked = tokens[place] = PictureToken(token)
            linked.picture = by_digest[digest_of(token)]
    return tuple(tokens)


def with_pictures(texts: Sequence[str], pictures: Sequence[Picture]) -> list[str]:
    """Put the pictures' marks in the texts' slots or, where they have none, before the first text.

    Raises ValueError if there are slots, but not one for each picture.
    """
    marks = list(map(str, pictures))
    numbered = {str(number): mark for number, mark in enumerate(marks, 1)}
    filled = [_NUMBERED_SLOT.sub(lambda slot: numbered.get(slot[1], slot[0]), text) for text in texts]
    if filled != list(texts):
        texts = filled
        marks = [mark for mark in marks if mark not in "".join(texts)]
    slots = sum(text.count(SLOT) for text in texts)
    if not slots:
        return ["".join(marks) + texts[0], *texts[1:]]
    if slots != len(marks):
        raise ValueError(f"the prompt has places for {slots} pictures, and the row has {len(marks)}")
    unused = iter(marks)
    return [re.sub(SLOT, lambda _: next(unused), text) for text in texts]


def opened(cell: Any) -> Any:
    """Return a cell as users' functions get it: with Pillow images for pictures."""
    if isinstance(cell, list) and cell and isinstance(cell[0], Picture):
        return [picture.open() for picture in cell]
    return cell.open() if isinstance(cell, Picture) else cell


def as_parts(text: str) -> list[dict[str, Any]]:
    """Return a message's text as the parts that chat templates take."""
    parts: list[dict[str, Any]] = []
    for place, piece in enumerate(MARK.split(text)):
        if place % 2:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]
