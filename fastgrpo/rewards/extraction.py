"""Find the answer in a completion: strictly, between tags, or leniently, wherever it is stated.

Both readings give one answer or none, so that listing guesses never pays. Both are linear in the text.
"""

import re
from collections.abc import Callable, Iterable

_TAGGED = re.compile(r"<answer>((?:[^<]++|<(?!/?answer>))*+)</answer>")
_ANY_TAG = re.compile(r"</?(?:think|answer)>?", re.IGNORECASE)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]++|\{[^{}]*+\})*+)\}")
_CUE = re.compile(r"\b(final )?(?:answer|result)\**(?: is\b:?| ?[:=])\**\s*", re.IGNORECASE)
_NUMBER = re.compile(
    r"(?<![\w.])[-+\u2212]?\$?(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++|(?=\.\d))(?:\.\d++)?(?:[eE][-+]?\d++)?(?:/\d++)?"
)
_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+|\n")
_EQUALS = re.compile(r"=|≈|\b(?:is|are|equals|be|gets?|gives)\b")
_ALTERNATIVE = re.compile(r"\bor\b", re.IGNORECASE)
_PROSE = re.compile(r"[A-Za-z]{3}|```")
_DECORATION = " \t\r\n*`\"'$.!"
_LONGEST_READ = 20_000  # characters of an untagged answer; its end holds the conclusion

# What a sentence states, and the words that lead up to it.
Statement = tuple[str, str]


def extract_answer(text: str) -> str | None:
    """The text between answer tags. None if there is none, or if several tags disagree."""
    return _only(_tagged_answers(text))


def lenient_answer(text: str, reference: str | None) -> str | None:
    """The one final answer that the text states, tagged or not. `reference` only lends its shape."""
    if tagged := _tagged_answers(text):
        return _only(_stated(answer, reference, tagged=True) or answer for answer in tagged)
    for opening in ("<answer>", "</think>"):
        _, found, rest = text.partition(opening)
        if found and _ANY_TAG.sub("", rest).strip():
            text = rest
            break
    return _stated(_ANY_TAG.sub("\n", text).strip(), reference, tagged=False)


def _tagged_answers(text: str) -> list[str]:
    # Tags inside the reasoning are drafts, unless no answer follows it.
    for part in (text.rpartition("</think>")[2], text):
        if answers := [answer for found in _TAGGED.findall(part) if (answer := found.strip())]:
            return list(dict.fromkeys(answers))
    return []


def _only(answers: Iterable[str | None]) -> str | None:
    distinct = set(answers)
    return distinct.pop() if len(distinct) == 1 else None


def _stated(text: str, reference: str | None, *, tagged: bool) -> str | None:
    text, shape = text[-_LONGEST_READ:], (reference or "").strip()
    if boxed := _BOXED.findall(text):
        return _only(answer.strip() for answer in boxed) or None
    if _NUMBER.fullmatch(shape.removesuffix("°")):
        return _short_answer(text, _number_in)
    if shape.replace("-", "").isalnum():
        return _short_answer(text, _word_in)
    if tagged and not _CUE.match(text.removeprefix("The ")):
        return text
    return _long_answer(text, shape)


def _short_answer(text: str, read: Callable[[str], Statement | None]) -> str | None:
    """In order of trust: "the final answer is", "the answer is", a line of its own, the last statement."""
    sentences = [each for each in _SENTENCE_END.split(_CUE.sub(r"\1answer: ", text)) if each.strip()]
    cued = [(cue, sentence) for sentence in sentences if (cue := _CUE.search(sentence))]
    for group in ([(cue, sentence) for cue, sentence in cued if cue[1]], cued):
        if group:
            found = [read(sentence[cue.end() :]) for cue, sentence in group]
            return _only(statement[1] if statement else None for statement in found)
    statements = [read(sentence) for sentence in sentences]
    return _only(each[1] for each in statements if each)


def _number_in(sentence: str) -> Statement | None:
    numbers = _NUMBER.findall(_EQUALS.split(sentence)[-1])
    return ("", numbers[0]) if len(numbers) == 1 else None


def _word_in(sentence: str) -> Statement | None:
    words = _EQUALS.split(sentence)[-1].strip(_DECORATION).split()
    return ("", words[0]) if len(words) == 1 else None


def _long_answer(text: str, shape: str) -> str | None:
    return _CUE.split(text)[-1].strip() or None
