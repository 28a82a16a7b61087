"""Find the answer in a completion: between tags, in a box, as its last number, or leniently, wherever it is stated.

Each reading gives one answer or none, so that listing guesses never pays. Each is linear in the text.
"""

import re
from collections.abc import Sequence

from fastgrpo.rewards import statements
from fastgrpo.rewards.statements import CUE, DECORATION, HEDGE, NUMBER, numbers_in, only, reader_for, short_answer

_TAGGED = re.compile(r"<answer>((?:[^<]++|<(?!/?answer>))*+)</answer>")
_ANY_TAG = re.compile(r"</?(?:think|answer)\b>?", re.IGNORECASE)
_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\boxed (?P<bare>[^\s${}]+)|\\.|[{}]")
_LATEX_TEXT = re.compile(r"\\(?:text|math)(?:bf|rm)?\{([^{}]*)\}|\\(?=[$ ])")
_LATEX_UNIT = re.compile(r"\\%|\\[,;](?!\d)|\^\{?\\circ\}?|(?<=[a-z]\})\^\{?[23]\}?$")
_LEAD_IN = re.compile(r"\b(?:is|are|at|on)\b:? |: ")
_PROSE = re.compile(r"[A-Za-z]{3}|```")
_QUANTITY = re.compile(rf"(?P<sign>[$€£¥]?)(?P<number>{NUMBER.pattern})(?P<unit> ?%| [^\W\d]+|)")
_UNIT_AFTER = r"(?!\.?\d)(?:[ *$]|\\[,;]?)*+(%|[^\W\d]+(?![\w/^]))?"
_IN_WORDS = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "%": "percent"}
_LONGEST_READ = 20_000  # characters searched for a short answer, from the end


def extract_answer(text: str) -> str | None:
    """Return the text between answer tags, or None if there is none or if several tags disagree."""
    return only(_tagged_answers(text))


def boxes(text: str) -> list[str | None]:
    """Return what each outermost \\boxed{} holds, if anything. A box that is never closed ends the list with None."""
    found: list[str | None] = []
    start = depth = 0
    for token in _BOX_OR_BRACE.finditer(text):
        if token["box"] or (depth and token[0] == "{"):
            start = start if depth else token.end()
            depth += 1
        elif depth and token[0] == "}":
            depth -= 1
            if not depth:
                found.append(text[start : token.start()].strip())
        elif token["bare"] and not depth:
            found.append(token["bare"])
    found = [content for content in found if content]
    return [*found, None] if depth else found


def last_box(text: str) -> str | None:
    return next(reversed(boxes(text)), None)


def last_number(text: str) -> str | None:
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})", ",", text)  # LaTeX's ways to group digits
    text = re.sub(r"(?<=[A-Za-z}])\^\{?[23]\b", "", text)  # the power of a unit, as in cm^2
    text = re.sub(r"(?<!\d)\u2013", "-", text)
    text = re.sub(r"(?![\x00-\x7f])[^\W\d]|__|(?<=[A-Za-z.])\.", " ", text)  # what may touch a number: Rs.5, 共5个
    text = re.sub(r"(?<!\d)(\d{1,9}) ?\\d?frac\{(\d{1,9})\}\{(\d{1,9})\}", _improper_fraction, text)
    return next(reversed(numbers_in(text.replace("\\$", ""))), None)


def _improper_fraction(mixed: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, mixed.groups())
    return f"{whole * denominator + numerator}/{denominator}"


def lenient_answer(text: str, reference: str | None, labels: Sequence[str] = (), question: str = "") -> str | None:
    """Return the one final answer that the text states, tagged or not.

    `reference` only lends its shape. `labels` are all the answers of a task that has just a few. Where the answer
    is the letter of an option in `question`, the option's own words also state it.
    """
    shape = (reference or "").strip()
    wanted = read_quantity(shape)
    if wanted:
        number = _find_answer(text, wanted["number"], ())
        if number and NUMBER.fullmatch(number) and _has_unit(text, number, wanted["sign"] or wanted["unit"].strip()):
            return wanted["sign"] + number + wanted["unit"]
    found = _find_answer(text, shape, labels)
    options = statements.options_of(question) if re.fullmatch(r"[A-Z]", shape) else {}
    if not options or found in options or HEDGE.search(_after_reasoning(text)):
        return found
    words = _find_answer(text, options["A"], list(options.values()))
    return only(letter for letter, option in options.items() if option == words) or found


def read_quantity(text: str) -> re.Match[str] | None:
    """Split $18, 25% or 5 km into its `sign`, `number` and `unit`. A bare number is no quantity."""
    found = _QUANTITY.fullmatch(text)
    return found if found and (found["sign"] or found["unit"]) else None


def _has_unit(text: str, number: str, symbol: str) -> bool:
    """Return whether the number's last mention in the text has this currency or unit."""
    plain = _LATEX_TEXT.sub(r" \1", text[-_LONGEST_READ:])
    mentions = re.findall(rf"([$€£¥]?)(?<![\d.]){re.escape(number)}{_UNIT_AFTER}", plain)
    sign, unit = mentions[-1] if mentions else ("", "")
    if symbol not in _IN_WORDS:
        return unit == symbol
    unit_fits = unit.removesuffix("s") in ("", symbol, _IN_WORDS[symbol])  # these may go without saying
    return sign == symbol or (sign in ("", "$") and unit_fits)


def _find_answer(text: str, shape: str, labels: Sequence[str]) -> str | None:
    """Return the answer in the tags or, without any, in the prose. Where it is one of the labels, spell it as that."""
    tagged = _tagged_answers(text)
    if tagged:
        text = "\n".join(tagged)
        found = only(_within_tags(answer, shape) for answer in tagged)
    else:
        text = _after_reasoning(text)
        found = _stated_answer(text, shape)
    if not labels:
        return found
    stated = (found or "").strip(DECORATION).lower()
    same = [label for label in labels if label.lower() == stated]
    return same[0] if same else statements.named_label(text[-_LONGEST_READ:], labels) or found


def _after_reasoning(text: str) -> str:
    for opening in ("</think>", "<answer>"):
        rest = text.partition(opening)[2]
        text = rest if _ANY_TAG.sub("", rest).strip() else text
    return _ANY_TAG.sub("\n", text).strip()


def _tagged_answers(text: str) -> list[str]:
    # Tags inside the reasoning are drafts, unless no answer follows it.
    for part in (text.rpartition("</think>")[2], text):
        answers = [found.strip() for found in _TAGGED.findall(part) if found.strip()]
        if answers:
            return list(dict.fromkeys(answers))
    return []


def _within_tags(answer: str, shape: str) -> str:
    """Cut away only words and working, so that an answer that is right as it stands stays right."""
    if reader_for(shape):
        rambles = bool(re.search(r"(?<!\\)\b[A-Za-z]{2}|=", answer))
    else:
        rambles = any(re.search(sign, answer) and not re.search(sign, shape) for sign in (CUE, "=", ":\n"))
        rambles |= statements.is_name(shape) and " is " in answer
    return (_stated_answer(answer, shape) if rambles else None) or answer


def _stated_answer(text: str, shape: str) -> str | None:
    """Return what the text boxes, or else what its prose states."""
    read = reader_for(shape)
    final = re.search("final answer.*", text, re.IGNORECASE | re.DOTALL)  # earlier boxes may hold the steps
    candidates = boxes(final[0]) if final else []
    boxed = [box for box in candidates or boxes(text) if box]
    if boxed:
        return only(_within_box(box, read) for box in boxed)
    if read:
        return short_answer(text[-_LONGEST_READ:], read)
    found = _long_answer(text, shape)
    if found and statements.is_name(shape) and len(found.split()) > len(shape.split()):
        return short_answer(text[-_LONGEST_READ:], statements.names_in)
    return found


def _within_box(box: str, read: statements.Reader | None) -> str:
    """Return a short answer without its unit, its `x =` or its font. A formula stays whole."""
    plain = _LATEX_TEXT.sub(r" \1", _LATEX_UNIT.sub(" ", box)).strip()
    if not read or re.search(r"[\\^]|\d[A-Za-z!]", plain):
        return box
    return short_answer(plain[-_LONGEST_READ:], read) or box


def _long_answer(text: str, shape: str) -> str | None:
    """Return a sentence, list, formula or grid: what follows the last lead-in, less the prose around it."""
    cued = [] if CUE.search(shape) else [each for each in CUE.split(text)[2::2] if each.strip()]
    first_lines = [each.strip().split("\n")[0].rstrip(".") for each in cued]
    if "\n" not in shape and cued and not only(first_lines):
        return None  # the cues disagree
    text = (cued[-1] if cued else text).rpartition(":\n")[2].strip()
    fenced = text.split("```")
    if len(fenced) == 3:
        return f"```{fenced[1]}```"
    lines = [line for line in text.split("\n") if line.strip()]
    if "\n" in shape:
        return "\n".join(line for line in lines if _PROSE.search(shape) or not _PROSE.search(line)) or None
    if not lines or text.startswith(("[", "{")):
        return text or None
    line = lines[0] if cued else lines[-1]
    has_only_values = not (cued or _PROSE.search(text) or "=" in text)
    if has_only_values and len(set(lines)) > 1:
        return None  # a column of guesses
    if line.count("=") == 1 and "=" not in shape:
        left, right = line.split("=")
        return (left if NUMBER.fullmatch(right.strip(DECORATION)) else right).strip() or None
    if _PROSE.search(line) and not _PROSE.search(shape) and statements.is_plain_claim(line):
        return only(_LEAD_IN.split(sentence)[-1].strip(" .*") for sentence in line.split(". ")) or line.strip()
    return line.strip()
