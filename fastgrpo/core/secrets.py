"""Knows a token, key or password by its name or its shape, and takes it out of settings and of text.

A secret that was seen in a setting is known for the rest of the process, as are those in the environment.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "[hidden]"
# The prefix keeps someone else's config from asking for HF_TOKEN, and sending it to a server of its own.
PLACEHOLDER = re.compile(r"\$\{(FASTGRPO_\w+)\}")

_LONG = 16  # so many characters of a secret appear nowhere by chance

_PASSWORD_NAME = re.compile(r"(password|passwd|passphrase|apikey|(^|_)(pwd|db_pass))s?$")
_CREDENTIAL_NAME = re.compile(
    r"(^|_)(auth|authorization|credential|cookie"
    r"|(api|access|secret|private|subscription|licen[cs]e|auth|bearer|hub|hf|openai|anthropic|wandb)_?(key|token))s?$"
    r"|(^|_)api_key_(?!env|file|path|name|header|var)"
)
_TOKEN_NAME = re.compile(r"^(token|bearer|jwt)$|(^|_)secret$")
_KEY_NAME = re.compile(r"(^|_)(key|token|pass|pat)$")
_HARMLESS_NAME = re.compile(r"(answer|cache|public|sort|[be]os|pad|unk|sep|mask|start|stop|end|think|special)_[a-z]+$")
_QUERY_NAME = re.compile(r"(^|_)(key|token|secret|sig|signature)$")
_LABELS = ("user", "username", "login", "type", "scheme")

# What stands in a secret's place: a dummy, a vocabulary's token, a variable, a file or a function.
_STAND_IN = re.compile(
    r"(?i:|none|null|empty|dummy|true|false|basic|bearer|pass|password|your[_-].*|x+|\*+|\.+)"
    r"|<.*>|\[.*\]|\{\w*\}|\$\{?[A-Z_][A-Z\d_]*\}?|<python>:.*|.*\.(py:[\w.]+|json|pem|txt|ya?ml)"
)
_COLUMN_NAME = re.compile(r"[A-Za-z][a-z]{0,15}\d{0,2}([_./-][A-Za-z]{1,16}\d{0,2}|[A-Z][a-z]{2,15}|[_.]\d{1,4})*")

_WELL_KNOWN = (
    r"(?<!/)sk-[\w-]{16,}",  # after a slash, it may be a model's name
    r"sk-[\w-]*[A-Za-z\d]{20}[\w-]*",
    r"(?:hf|gh[pousr]|gsk|r8|[sr]k_live|[sr]k_test)_[A-Za-z\d]{20,}",
    r"(?:xai|pplx|tvly(?:-dev)?)-[A-Za-z\d]{20,}",
    r"(?:github_pat_|wandb_v1_|glpat-|nvapi-|xox[abprs]-|AIza)[\w-]{20,}",
    r"A[KS]IA[A-Z\d]{16}",
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}",
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\]+(?:-----END [A-Z ]*PRIVATE KEY-----)?",
)
_SHAPES = (
    re.compile(r":/{1,2}[^\s/:@?#]*:(?P<secret>[^\s/?#]+)@"),
    re.compile(r"://(?P<secret>[^\s/:@?#]{16,})(?::[^\s/@]*)?@"),
    re.compile(r"[?&](?P<name>[\w-]+)=(?P<secret>[^\s&#'\"<>()]{4,})"),
    re.compile(r"(?i)(?:;\s?|=\S+ )(?:password|pwd|accountkey)=(?P<secret>[^\s;'\"]+)"),
    re.compile(r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<secret>[\w/-]+)"),
    re.compile(r"\b(?:Bearer|Basic) (?P<secret>(?=[A-Za-z-]*[\d_=])[\w.~+/=-]{12,})"),
    re.compile(rf"(?<![\w-])(?P<secret>{'|'.join(_WELL_KNOWN)})"),
)

_seen: set[str] = set()


def _is_secret(name: str, value: str) -> bool:
    """Return whether a setting or variable holds a secret. The vaguer its name, the more the value counts."""
    words = _words(name)
    if _STAND_IN.fullmatch(value) or PLACEHOLDER.search(value):
        return False
    if _PASSWORD_NAME.search(words) or _CREDENTIAL_NAME.search(words):
        return True
    if words == "secret" and value.isalpha() and value.islower() and len(value) < _LONG:  # a game's word
        return False
    if _TOKEN_NAME.search(words):
        return len(value) >= 8
    if not _KEY_NAME.search(words) or _HARMLESS_NAME.search(words):
        return False
    names_column = words.endswith("key") and _COLUMN_NAME.fullmatch(value)
    return len(value) >= 12 and " " not in value and not names_column


def split(settings: Any) -> tuple[Any, dict[str, str]]:
    """Return the settings with `${FASTGRPO_ITS_PLACE}` for each secret, and the secrets by those names."""
    _take_secrets(settings)  # first, since a secret may also stand under a harmless name
    return _take_secrets(settings)


def _take_secrets(settings: Any) -> tuple[Any, dict[str, str]]:
    found: dict[str, str] = {}
    known = _known()

    def take(place: str, secret: str) -> str:
        variable = re.sub(r"[^A-Z\d]+", "_", f"FASTGRPO{place}".upper())
        while variable in found:
            variable += "_NEXT"
        found[variable] = secret
        remember(secret)
        return f"${{{variable}}}"

    def walk(value: Any, name: str, place: str) -> Any:
        if isinstance(value, Mapping):
            return {key: walk(each, _inner_name(name, str(key)), f"{place}_{key}") for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [walk(each, name, f"{place}_{at}") for at, each in enumerate(value)]
        if type(value) is int and _words(name).endswith(("password", "api_key")):
            return take(place, str(value))
        if not isinstance(value, str):
            return value
        if name.endswith("_env") and _is_secret(name.removesuffix("_env"), os.environ.get(value, "")):
            remember(os.environ[value])
        if _is_secret(name, value) or value in known:
            return take(place, value)
        value = _replace_shapes(value, partial(take, place))
        for secret in known:
            if len(secret) >= _LONG and secret in value:
                value = value.replace(secret, take(place, secret))
        return value

    return walk(settings, "", ""), found


def withheld(settings: Any) -> Any:
    """Return the settings as they may be stored or shown."""
    return split(settings)[0]


def remember(secret: str) -> None:
    """Hide this secret in all later text, also as a URL or a `repr` spells it."""
    bare = re.sub(r"^(Bearer|Basic|Token) ", "", secret)
    _seen.update(filter(_is_distinctive, (bare, quote(bare, safe=""), unquote(bare), repr(bare)[1:-1])))


def without_known(value: Any) -> Any:
    """Hide this process's own secrets in a text, or in lists and dicts. Use it on data and model text."""
    return map_text(value, partial(_hide, secrets=_known()))


def redacted(value: Any) -> Any:
    """Hide known secrets, and whatever has a secret's shape. Use it on errors and logs."""
    return map_text(without_known(value), lambda text: _replace_shapes(text, lambda _: HIDDEN))


def redacted_rollouts(records: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return rollouts as they are stored. An example of a key in the data, or in the model's words, stays."""
    stored = without_known(list(records))
    for record in stored:
        record |= {key: redacted(record[key]) for key in ("error", "extra") if record.get(key)}
        for message in record.get("messages", ()):
            if message["role"] == "tool":
                message["content"] = redacted(message["content"])
    return stored


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    """Return a copy in which each text is changed, at any depth of lists and dicts."""
    if isinstance(value, Mapping):
        return {key: map_text(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


@lru_cache(maxsize=1024)
def _words(name: str) -> str:
    """Normalise a name, so that `X-Api-Key`, `apiKey` and `API_KEY_2` all end in `api_key`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return "_".join(re.findall(r"[a-z]+", spaced.lower()))


def _inner_name(outer: str, key: str) -> str:
    """Return the name to judge a value by. All under `credentials` is secret, unless it says whose or which kind."""
    return outer if _CREDENTIAL_NAME.search(_words(outer)) and key not in _LABELS else key


def _is_distinctive(secret: str) -> bool:
    """Return whether a secret can be looked for in text. A short word or number is there for other reasons."""
    return len(secret) >= (10 if secret.isalpha() or secret.isdigit() else 6)


def _known() -> list[str]:
    """Return the known secrets, longest first, since one may hold another."""
    return sorted(_seen | _in_environment(tuple(os.environ.items())), key=lambda secret: (-len(secret), secret))


@lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    values = (value.strip() for name, value in variables if _is_secret(name, value))
    return frozenset(value for value in values if _is_distinctive(value) and not os.path.exists(value))  # noqa: PTH110


def _hide(text: str, secrets: Iterable[str]) -> str:
    """Hide each secret, and also a long start of one, since a message may be cut off in its middle."""
    for secret in secrets:
        start = secret[:_LONG]
        if start in text:
            first, *rests = text.split(start)
            ends = (rest.removeprefix(os.path.commonprefix([rest, secret[_LONG:]])) for rest in rests)  # noqa: RUF071
            text = HIDDEN.join([first, *ends])
    return text


def _replace_shapes(text: str, stand_in: Callable[[str], str]) -> str:
    def replace(found: re.Match[str]) -> str:
        secret = found["secret"]
        name = found.groupdict().get("name")  # only a URL's query has one
        has_secret_name = name and _QUERY_NAME.search(_words(name)) and not _HARMLESS_NAME.search(_words(name))
        is_secret = not name or has_secret_name or _is_secret(name, secret)
        if _STAND_IN.fullmatch(secret) or not is_secret:
            return found[0]
        before, _, after = found[0].rpartition(secret)
        return before + stand_in(secret) + after

    for shape in _SHAPES:
        text = shape.sub(replace, text)
    return text
