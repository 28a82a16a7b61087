"""Settings, text and rollouts as others may see them: without secrets, local paths or the text of errors."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fastgrpo.core.secrets import HIDDEN, map_text, redacted, withheld

INTERRUPTED = "Interrupted by Ctrl-C or a signal."
FAILED = "An error stopped the run. alerts.jsonl, in its folder, says which."

# A run may come from another machine. Any other text with slashes, such as /v1/chat, is a path only if it is one here.
_USUAL_ROOTS = ("home", "Users", "root", "mnt", "data", "scratch", "content", "kaggle", "workspace", "tmp")
_HUB_CACHE = re.compile(r"/.*/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?")
_PATH_IN_PROSE = re.compile(r"(?<![\w./~<>-])(?:~|/[\w.-]{1,64})(?:/[^\s/'\",;]+)+")
_WHOLE_PATH = re.compile(r"(?:~|/[\w.-]{1,64})(?:/[^/\n]*[^/\s])+/?")  # only here can spaces be told to belong to it
_FAILED_CALL = "{'error': "


def public(value: Any) -> Any:
    """Return a text, or all texts in lists and dicts, without secrets and local paths."""
    return map_text(redacted(value), without_paths)


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config, a run's stored one or a script's arguments, with a placeholder for each secret."""
    content = withheld({name: section for name, section in settings.items() if name != "provenance"})
    provenance = settings.get("provenance")
    if provenance:
        content["provenance"] = {key: provenance[key] for key in provenance if key not in ("folder", "signatures")}
        if "arguments" in provenance:
            content["provenance"]["arguments"] = withheld(provenance["arguments"])
    return public(content)


def public_rollouts(records: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Hide what each failure said. A path in a question or an answer stays, unless it is the home folder."""
    shown = map_text(redacted(list(records)), _without_home)
    for record in shown:
        if record.get("error"):
            record["error"] = HIDDEN
        if "extra" in record:
            record["extra"] = map_text(record["extra"], without_paths)
        for message in record.get("messages", ()):
            if message["role"] == "tool":
                message["content"] = map_text(message["content"], _public_result)
    return shown


def without_paths(text: str, parts: int = 1) -> str:
    """Shorten each absolute path to `./` and its last `parts`. Without the dot, it would read as a Hub model."""
    cached = _HUB_CACHE.fullmatch(text)
    if cached:
        return f"{cached[1]}/{cached[2]}"

    def shorten(found: re.Match[str]) -> str:
        root, *rest = found[0].strip("/").split("/")
        is_path = root == "~" or root in _USUAL_ROOTS or Path("/", root).is_dir()
        return "/".join([".", *rest[-parts:]]) if is_path and rest else found[0]

    text = _without_home(text)
    whole = _WHOLE_PATH.fullmatch(text)
    return shorten(whole) if whole else _PATH_IN_PROSE.sub(shorten, text)


def _without_home(text: str) -> str:
    home = str(Path.home())
    if home == "/" or home not in text:
        return text
    return re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w-])", "~", text)


def _public_result(text: str) -> str:
    return str({"error": HIDDEN}) if text.startswith(_FAILED_CALL) else without_paths(text)
