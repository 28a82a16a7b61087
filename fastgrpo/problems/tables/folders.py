"""Finds the data files in a folder or a zip archive, and the split that each belongs to."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from fastgrpo.config import TaskConfig
from fastgrpo.config.references import TABLE_SUFFIXES, is_data_file
from fastgrpo.core import UserError
from fastgrpo.problems.tables.files import SPLIT_WORDS, File, format_of

_HUB_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}.*")
# Hidden files, Excel's lock files, what macOS adds to archives, and the datasets library's records.
_LITTER = re.compile(r"\..*|~\$.*|__.*|config\.json|dataset_(info|infos|dict)\.json")
_RUNS = "outputs"
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".xlsm", ".ods", ".numbers")
_FILLERS = {"set", "data", "dataset", "split", "part", "shard", "of", "v", "questions", "problems", "prompts"}


def contents_of(folder: Path, task: TaskConfig) -> tuple[dict[str, dict[str, File]], list[str]]:
    """Return each split's files by their paths in the folder, and what could hold data too but is not read."""
    try:
        entries = dict(_walk(folder if folder.is_dir() else zipfile.Path(folder)))
    except (OSError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {folder}: {error}.") from error
    files = {name: file for name, file in entries.items() if format_of(name) in TABLE_SUFFIXES}
    # Beside other data, text files are notes.
    files = {name: file for name, file in files.items() if format_of(name) != ".txt"} or files
    others = [name for name in entries if name not in files and (is_data_file(name) or name.endswith("/"))]
    if task.has_old_reader:
        named = {name: _split_by_any_word(name) for name in files}
    else:
        converted = {_stem(name) for name in files}
        for name in others:
            other = folder / name
            if other.suffix.lower() in _OTHER_SPREADSHEETS and _stem(name) not in converted:
                raise UserError(f"Cannot read the format of {other}. Save it as .xlsx or .csv, or move it away.")
        named = _splits_by_names(files, f"{task.split} {task.eval_split}")
        unnamed = [path for path, split in named.items() if split is None]
        doubtful = [path for path in unnamed if "test" in _words(_stem(path))]
        if doubtful and doubtful != unnamed and not (task.split or task.eval_split or task.eval_data):
            raise UserError(
                f"{folder / doubtful[0]} may be a test set. To hold it out, set task.eval_split=test. "
                "To train on it, set task.split=train+test."
            )
    splits: dict[str, dict[str, File]] = defaultdict(dict)
    for name, file in files.items():
        shard = _HUB_SHARD.fullmatch(name)
        split = shard[1] if shard else named[name]
        splits[split or "train"][name] = file
    return dict(splits), others


def split_named(name: str) -> str | None:
    """Return the split, for a name that says nothing else, such as `dev-v1.1` or `Test set`."""
    words = [word.removesuffix("set") for word in _words(name) if word not in _FILLERS]
    return SPLIT_WORDS.get(words[0]) if len(words) == 1 else None


def _splits_by_names(paths: Collection[str], asked_for: str) -> dict[str, str | None]:
    """Return each path's split. A word such as dev may name a topic, unless the other files show that it does not."""
    stems = {path: _stem(path) for path in paths}
    by_word = {path: _split_by_any_word(stem) for path, stem in stems.items()}
    splits = {}
    namesakes = defaultdict(set)
    for path, stem in stems.items():
        # The file's whole name gives its split, or else that of the nearest folder that names one.
        named = [split_named(name) for name in reversed(stem.split("/"))]
        splits[path] = next((split for split in named if split), None)
        namesakes[_topic(stem)].add(by_word[path])
    missing = set(_words(asked_for)) - set(splits.values())
    names_training = _names_training(stems.values())
    for path, stem in stems.items():
        has_namesake = len(namesakes[_topic(stem)]) > 1
        is_split = names_training and _words(stem)[-1:] not in (["dev"], ["val"])  # as in web_dev
        if has_namesake or is_split or by_word[path] in missing:
            splits[path] = splits[path] or by_word[path]
    return splits


def splits_of_sheets(names: Collection[str]) -> dict[str, str | None]:
    read = _split_by_any_word if _names_training(names) else split_named
    return {name: read(name) for name in names}


def _names_training(names: Iterable[str]) -> bool:
    # Where one name says train, the words of the others are splits too.
    return any("train" in _words(name) for name in names)


def _split_by_any_word(path: str) -> str | None:
    words = re.findall("[a-z]+", path.lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def _topic(stem: str) -> tuple[str, ...]:
    return tuple(word for word in _words(stem) if word not in SPLIT_WORDS and word not in _FILLERS)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def _stem(path: str) -> str:
    return path[: path.lower().rindex(format_of(path))]


def _walk(folder: File, prefix: str = "") -> Iterator[tuple[str, File]]:
    entries: list[File] = list(folder.iterdir())
    for entry in sorted(entries, key=lambda entry: entry.name):
        if _LITTER.fullmatch(entry.name):
            continue
        if entry.name == _RUNS:
            yield f"{prefix}{_RUNS}/", entry
        elif entry.is_dir():
            yield from _walk(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry
