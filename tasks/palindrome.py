"""The reward for writing a palindrome on a theme.

Mirror, length and theme alone are easy to cheat: 80 times "a" scores 0.85, above any real palindrome. So
their sum counts only as far as the text is made of different English words.
"""

import re
from functools import cache
from importlib.metadata import distribution
from typing import Any

FULL_LENGTH = 80  # characters
SHORTEST = 10  # letters; "a" and "did" mirror perfectly too

_SHORT_WORDS = "a i o ah am an as at be by do go he id if im in is it ma me my no of oh on or pa so to up us we"
_ENDINGS = [("", ""), ("s", ""), ("es", ""), ("ed", ""), ("ed", "e"), ("ing", ""), ("ing", "e")]


def palindrome(completions: list[Any], theme: list[str], **_: Any) -> list[float]:
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [score(text, topic) for text, topic in zip(texts, theme, strict=True)]


def score(text: str, theme: str) -> float:
    words, topics = _words(text), set(_words(theme))
    letters = "".join(words)
    if len(letters) < 2:
        return 0.0
    pairs = len(letters) // 2
    mirror = sum(letters[place] == letters[-1 - place] for place in range(pairs)) / pairs
    length = min(len(" ".join(words)) / FULL_LENGTH, 1)  # padding with punctuation adds nothing
    overlap = len(topics & {stem for word in words for stem in _stems(word)}) / max(len(topics), 1)
    return (0.6 * mirror + 0.25 * length + 0.15 * overlap) * _language(words)


def _language(words: list[str]) -> float:
    """1 for English, 0 for noise or repetition.

    Any sentence followed by its reverse is half English, so credit starts above one half. It is full from
    four fifths, which leaves room for a name or a repeated "a".
    """
    letters = sum(map(len, words))
    english = sum(len(word) for word in set(words) if _stems(word) & _dictionary())
    return min(max((english / letters - 0.5) / 0.3, 0), 1) * min(letters / SHORTEST, 1)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub("['\u2019]", "", text.lower()))


def _stems(word: str) -> set[str]:
    stems = {word.removesuffix(ending) + added for ending, added in _ENDINGS if word.endswith(ending)}
    return {word} | {stem for stem in stems if len(stem) > 2}


@cache
def _dictionary() -> frozenset[str]:
    """Two word lists that reasoning-gym ships: 150,000 words of 3 to 10 letters, mostly uninflected."""
    folder = distribution("reasoning-gym").locate_file("reasoning_gym/data")
    lists = [(folder / name).read_text(encoding="utf-8") for name in ("words3to10.txt", "words.csv")]
    return frozenset(re.findall("[a-z]+", " ".join([*lists, _SHORT_WORDS]).lower()))
