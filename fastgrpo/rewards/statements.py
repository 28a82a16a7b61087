"""Finds the one short answer that prose states: a number, an option's letter, a word, a name or a label."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

Reader = Callable[[str], list[str]]  # finds the values of one kind in a piece of text

CUE = re.compile(r"\b(final )?answer\*{0,2}(?: is\b:?| ?[:=])(?:\*\*(?=\s))?\s*", re.IGNORECASE)
NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++|(?=\.\d))(?:\.\d++)?(?:[eE][-+]?\d++)?(?:/\d++)?"
)
HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively|could|might)\b", re.IGNORECASE)
DECORATION = " *`\"'$.!:;()[]"

_OTHER_CUES = re.compile(
    r"\b(?:correct|right|best) (?:option|choice)(?: is\b:?|:)|\banswer (?:would|should|must|will) be\b"
    r"|\banswer to (?:th\w+|your) (?:\w+ )?(?:question|problem) is\b|^#### ?(?=[-$\d][\d,.]*$)",
    re.IGNORECASE | re.MULTILINE,
)
_CUE_AFTER = re.compile(
    r"(?:\w+, )?([^=]{1,40}?) is (?:the (?:\w+ )?answer|the (?:correct|right|best) \w+|correct)\W*", re.IGNORECASE
)
_CLAUSE_END = re.compile(r"(?<=[.!?;]) |\n| (?=or\b)|, (?=[^,=\n]{1,40}=)", re.IGNORECASE)
_LIST_MARKER = re.compile(r"^ ?\d[.)] (?=\S)", re.MULTILINE)
_EQUALS = re.compile(r"=|≈|\b(?:is|are|equals?|be|gets?|gives)\b")
_PASSIVE = re.compile(r"\b[a-z]+e[dn] (?:by|in)(?= [A-Z])")
_NAMES = re.compile(rf"{_EQUALS.pattern}|:(?= |\*)|\b(?:was|were|called|say|choose|select|pick|[Ii]t's)\b")
_REASON = re.compile(r"\b(?:because|since|which)\b")
_DENIAL = re.compile(r"\b(?:not|no|never|neither|nor|than|incorrect|wrong)\b|n't\b", re.IGNORECASE)
_YES_OR_NO = re.compile(r"\W*+(yes|no|true|false)\**[,:] \w+ \w", re.IGNORECASE)
_BOLD = re.compile(r"\*\*(?!Step )([^*\n]{0,80}[^*\n:])\*\*(?!:)")
_WORKING = re.compile(r"(?<=\d) \([^()]{0,80}[-+*/=×][^()]{0,80}\)[.*]*$")  # noqa: RUF001
_SUBJECT = re.compile(r"(?!(?:It|This|That|Here|There|Which|What)\b)(\w+(?: [A-Z]\w+)*) is the \w+ \w")
_REMARK = re.compile(r"(?:it|they|this|that)\b")
_OPTION = re.compile(r"[ *`\"'$]*+(?:(?i:option|choice) \**)?[(\[]?([A-Z](?=$|[)\].:,*`\"'$/]| [-(])|[B-HJ](?= ))")
_OTHER_OPTIONS = re.compile(r"(?:[,/]|\band) *+[(*]*+([A-Z])(?=$|[).,*/])|[ (]([A-Z])\)")
_SMALL_NUMBERS = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
    "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty",
)  # fmt: skip
_SPELT = re.compile(
    rf"(?<![\w-])(?<!ty )({'|'.join(_SMALL_NUMBERS)})\b(?!-| of\b| hundred| thousand| million)",
    re.IGNORECASE | re.ASCII,
)
_LISTED_OPTION = re.compile(r"(?<!\S)\(?([A-Z])[).:] +(.{1,200}?)(?=,?\s+\(?[A-Z][).:] |$)", re.MULTILINE)
_LISTING = re.compile(r"[,/]|\band\b(?= \w+\W*$)")
_FILLER = re.compile(r"^ (?:indeed|actually|clearly|definitely|therefore|thus|mostly|probably)\b")
_SUM = re.compile(r"\d\)? ?[-+*/\u00d7\u00f7] ?\(?\$?\d")
_CONCLUSION = re.compile(r"\b(?:therefore|so|thus|hence|in total|altogether)\b", re.IGNORECASE)
_CHECK = re.compile(r"\b(?:let me|let's|to|can) (?:double-)?(?:check|verify)\b|^\W*check:", re.IGNORECASE)
# What makes a number only part of an answer: a function, a variable, a bound, a denial or a scale.
_QUALIFIER = re.compile(
    r"sqrt|[\u221a\u03c0<>\u2264\u2265]|\\(?:pi|log|ln|sin|cos|tan)\b"
    r"|\d[abnxyz]\b|\b[a-z] ?[-+*] ?\d|\d ?[-+*] ?[a-z]\b"
    r"|\b(?:not|(?:more|less|greater|fewer) than) \$?\d|\d (?:thousand|million|billion)\b"
)
_RULED_OUT = re.compile(r"(?:not|n't) (?:be|equal)$")
_VERDICTS = ("yes", "no", "true", "false", "maybe", "unknown", "uncertain")
_HEADING = re.compile(r"\W*(?:to \w+ the answer\W+|answer\W+(?=[A-Za-z']+ [a-z]))", re.IGNORECASE)
_LONGEST_NAME = 4  # words


class _Statement(NamedTuple):
    clause: str
    lead: str  # the words up to the last "is" or "="
    values: list[str]  # several make a list of guesses
    is_bold: bool = False
    is_sum: bool = False  # still to be worked out, as in "x = 10 / 2"


def only(answers: Iterable[str | None]) -> str | None:
    """Return the first answer, if the others repeat it."""
    remaining = iter(answers)
    first = next(remaining, None)
    return first if first and all(other == first for other in remaining) else None


def reader_for(shape: str) -> Reader | None:
    """Return the reader of answers that look like this one, if it is a number, a letter or a word."""
    if NUMBER.fullmatch(shape.removesuffix("°")):
        return numbers_in
    if re.fullmatch(r"[A-Z]|\([A-Z]\)", shape):
        return _options_in
    if shape.lower() in _VERDICTS:
        return _verdicts_in
    return _words_in if shape.replace("-", "").isalnum() else None


def is_name(shape: str) -> bool:
    return len(shape.split()) <= _LONGEST_NAME and re.sub(r"[-' _]", "", shape).isalpha()


def numbers_in(text: str) -> list[str]:
    text = re.sub(r"\u2212|\u2013(?=\d)|\bnegative (?=\d)", "-", text.replace("$", "").replace("{,}", ","))
    text = re.sub(r"^ ?- ", "-", text)
    text = re.sub(r"(?<=[ cdkm]m|ft|in)\^\{?[23]\b", "", text)  # the power of a unit
    return NUMBER.findall(re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text))


def names_in(text: str) -> list[str]:
    return _words_in(text, _LONGEST_NAME)


def _words_in(text: str, longest: int = 1) -> list[str]:
    """Return the words that the text lists. Prose may follow the first, after a comma."""
    parts = [re.sub(r"^(?:or|an?|the) ", "", part.strip()) for part in _LISTING.split(_FILLER.sub("", text))]
    words = [part.strip(DECORATION) for part in parts if part.strip(DECORATION)]
    short = [word for word in words if word.count(" ") < longest]
    is_led_to = text.startswith((" ", "*"))  # or the "However" that opens a sentence would be an answer
    return short if short == words or (is_led_to and short[:1] == words[:1]) else []


def _verdicts_in(text: str) -> list[str]:
    return [word for word in _words_in(text) if word.lower() in _VERDICTS]


def _options_in(text: str) -> list[str]:
    """Return the letter with which the text begins, as in `B` or `(B) Paris`, and any that are listed after it."""
    first = _OPTION.match(text.removeprefix("or "))
    if not first:
        return [word for word in _words_in(text) if len(word) == 1]
    others = _OTHER_OPTIONS.findall(first.string, first.end())
    return [first[1], *map("".join, others)]


def short_answer(text: str, read: Reader) -> str | None:
    """Return the one value that the text states, or None if it states several.

    In order of trust: "the final answer is", "the answer is", a bare first line, bold, the last statement.
    """
    statements = _numeric_statements(text) if read is numbers_in else _verbal_statements(text, read)
    if not statements:
        return None
    cued = [each for each in statements if CUE.search(each.clause)]
    if cued:
        claims = [each for each in cued if "final answer" in each.clause.lower()] or cued
    else:
        chosen = _likeliest(statements, text, read)
        # "It is 3. It is 4." and a column of bare values are lists too.
        claims = [each for each in statements if _frame(each, read) == _frame(chosen, read)]
        claims = [each for each in claims if each is chosen or not each.is_sum]
    last = max(position for position, each in enumerate(statements) if each is claims[-1])
    for position, each in enumerate(statements[last:], last):
        if HEDGE.search(each.clause):
            claims += statements[max(position - 1, 0) : position + 1]
    values = [value for each in claims for value in each.values]
    return values[0] if only(value.lower() for value in values) else None


def options_of(question: str) -> dict[str, str]:
    """Return the texts of the options that a question lists, by their letter."""
    options: dict[str, str] = {}
    for letter, text in _LISTED_OPTION.findall(question):
        if letter == chr(ord("A") + len(options)):
            options[letter] = text.strip(DECORATION)
    return options if len(options) > 1 and all(options.values()) else {}


def is_plain_claim(text: str) -> bool:
    return not (HEDGE.search(text) or _DENIAL.search(text))


def named_label(text: str, labels: Sequence[str]) -> str | None:
    """Return the one label that the text names without denying it. A space does for an underscore."""
    known = {label.lower().replace("_", " "): label for label in labels} | {label.lower(): label for label in labels}
    longest_first = sorted(known, key=len, reverse=True)
    pattern = re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, longest_first))})(?![\w-])")
    text = text.lower()
    named = []
    for mention in pattern.finditer(text):
        before = re.split(r"[.,;!\n]|\bbut\b", text[max(0, mention.start() - 24) : mention.start()])[-1]
        if not _DENIAL.search(before):
            named.append(known[mention[0]])
    return only(named)


def _statements(text: str, read: Reader) -> list[_Statement]:
    text = _OTHER_CUES.sub("answer: ", re.sub(r"[^\S\n]+", " ", text))
    text = CUE.sub(r"\1answer = ", text)
    if len(_LIST_MARKER.findall(text)) > 1:
        text = _LIST_MARKER.sub("", text)
    if read is numbers_in:
        text = _in_digits(text)
    statements = (_parse_clause(clause.strip(), read) for clause in _CLAUSE_END.split(text))
    return [each for each in statements if each.values]


def _verbal_statements(text: str, read: Reader) -> list[_Statement]:
    """Return the statements of words. The name in "written by Goethe" counts only where there is no other."""
    statements = _statements(text, read)
    direct = [each for each in statements if not any(map(_PASSIVE.search, each.values))]
    if direct:
        return direct
    active = _PASSIVE.sub("is", text)
    return statements if active == text else _statements(active, read)


def _numeric_statements(text: str) -> list[_Statement]:
    """Return the statements of numbers. A conclusion that begins with the last result states only that number."""
    heading = _HEADING.match(text)
    statements = _statements(text[heading.end() :] if heading else text, numbers_in)
    if heading and not _starts_with_working(statements):
        return _statements(text, numbers_in)  # "Answer:" is a cue after all
    results = [each.values for each in statements[:-1] if "=" in each.lead and not each.is_sum]
    if results and statements[-1].values[:1] == results[-1] and _concludes_in_prose(statements[-1]):
        statements[-1] = statements[-1]._replace(values=results[-1])
    return statements


def _starts_with_working(statements: Sequence[_Statement]) -> bool:
    """Return whether the first statement is a step of the working, and not an answer that the others explain."""
    later = [each for each in statements[1:] if not _CHECK.search(each.clause)]
    if not later:
        return False
    first = statements[0]
    is_working = "=" in first.lead or len(first.values) > 1
    is_operand = any("=" in each.lead and first.values[0] in numbers_in(each.lead) for each in later)
    is_concluded = CUE.search(later[-1].clause) or (len(later) > 1 and _CONCLUSION.search(later[-1].clause))
    return bool(is_working or is_operand or is_concluded)


def _concludes_in_prose(statement: _Statement) -> bool:
    clause = statement.clause
    is_list = statement.is_sum or re.search(r"\d\W*(?:and\W+)? \W*\d", clause)
    return bool(_CONCLUSION.search(clause) or CUE.search(clause)) and is_plain_claim(clause) and not is_list


def _in_digits(text: str) -> str:
    """Write a number in digits where its word closes a statement, or where the text has no other."""
    has_digits = any(map(str.isdigit, text))

    def digits(word: re.Match[str]) -> str:
        before = text[max(0, word.start() - 10) : word.start()]
        after = text[word.end() : word.end() + 1]
        is_stated = before.rstrip("* ").endswith(("=", " is", " equals")) and after in ".*\n"
        return str(_SMALL_NUMBERS.index(word[1].lower())) if is_stated or not has_digits else word[0]

    return _SPELT.sub(digits, text)


def _parse_clause(clause: str, read: Reader) -> _Statement:
    """Split a clause into its lead and the values that it claims. One that denies a value claims none."""
    claim = _REASON.split(clause)[0] or clause
    reversed_cue = _CUE_AFTER.fullmatch(claim)  # "4 is the answer"
    if reversed_cue and read(reversed_cue[1]):
        clause = claim = f"answer = {reversed_cue[1]}"
    verdict = _YES_OR_NO.match(CUE.split(claim)[-1])
    if verdict and read in (_words_in, _verdicts_in):
        return _Statement(clause, "", [verdict[1]])

    is_numeric = read is numbers_in
    if is_numeric:
        claim = claim if HEDGE.search(claim) else _WORKING.sub("", claim)
        tail = _EQUALS.split(claim)[-1]
    elif read is _options_in and (CUE.search(claim) or _OPTION.match(claim)):
        tail = CUE.split(claim)[-1]  # an option's own text may hold an "is"
        is_denied = tail == claim and _DENIAL.search(claim)
        return _Statement(clause, "", [] if is_denied else read(tail))
    else:
        tail = _NAMES.split(claim)[-1]
    lead = claim.removesuffix(tail).lower()
    if tail.startswith((" not ", "n't ")) or _RULED_OUT.search(lead):
        return _Statement(clause, "", [])

    values = read(tail)
    if is_numeric and len(values) == 1 and _QUALIFIER.search(tail):
        return _Statement(clause, lead, [tail.strip(DECORATION)])
    bold = []
    for words in _BOLD.findall(tail if is_numeric else claim):
        bold += read(words)
    is_list = len(values) > 1 and not (is_numeric and re.search(r"[^\W\d]{2}", tail))
    if bold and not is_list:
        contradicts_cue = values and not set(bold) <= set(values) and CUE.search(claim)
        if not contradicts_cue:
            return _Statement(clause, lead, bold, is_bold=True)
    subject = None if is_numeric else _SUBJECT.match(claim)  # "Paris is the capital of France"
    ends_in_word = values and read is _words_in
    if subject and not ends_in_word and not CUE.search(claim):
        return _Statement(clause, "is", read(subject[1]))
    return _Statement(clause, lead, values, is_sum=is_numeric and bool(_SUM.search(tail)))


def _likeliest(statements: Sequence[_Statement], text: str, read: Reader) -> _Statement:
    """Return the statement that is most likely the answer, where none says that it is."""
    first_line = text.partition("\n")[0].strip(DECORATION)
    if statements[0].values == [first_line] or (read is _options_in and _OPTION.match(text)):
        return statements[0]
    if read is numbers_in:
        statements = [each for each in statements if not _CHECK.search(each.clause)] or statements
        if len(statements[-1].values) == 1 and _CONCLUSION.search(statements[-1].clause):
            return statements[-1]
        firm = [each for each in statements if each.is_bold or "=" in each.lead]
        if firm and firm[-1].is_bold:
            return firm[-1]
        return next((each for each in reversed(statements) if each.lead), statements[-1])
    bold = [each for each in statements if each.is_bold]
    verdicts = [each for each in statements[:1] if _YES_OR_NO.match(each.clause)]
    led = [each for each in statements if each.lead]
    # "The capital is Paris. It is large." goes on to describe its answer.
    named = [each for each in led if not _REMARK.match(each.lead)]
    return (bold or verdicts or named or led or statements)[-1]


def _frame(statement: _Statement, read: Reader) -> str:
    """Return what a statement says around its value. For an option, whose text is its own, that is only the lead."""
    if statement.lead or read is _options_in:
        return statement.lead
    return statement.clause.replace(statement.values[0], "").strip(DECORATION)
