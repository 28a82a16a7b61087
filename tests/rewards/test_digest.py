"""Which edits to a user's function count as a change."""

import importlib
import linecache
import sys
from itertools import count

import pytest

from fastgrpo.config import TaskConfig
from fastgrpo.core.digest import code_digest
from fastgrpo.rewards.loading import load_function, loaded_digest, loaded_digests
from fastgrpo.runs.digests import Digests

SOURCE = '''
import functools, re
import helpers
from helpers import BONUS

LIMIT = 10
WEIGHTS = {"short": 1.0}
PATTERN = re.compile("a+")
CACHE, calls = {}, 0

def unused():
    return "unused"

@functools.cache
def size(text):
    return len(text)

class Judge:
    scale = 2
    def __init__(self, floor):
        self.floor, self.count = floor, 0
    def __call__(self, text):
        self.count += 1
        return max(self.floor, self.scale * len(text))

judge = Judge(0.25)

def reward(completions, margin=3):
    """Pays for brevity."""
    global calls
    calls += 1
    for text in completions:
        CACHE[text] = (size(text) < LIMIT + margin) * WEIGHTS["short"] + bool(PATTERN.search(text))
    return [CACHE[text] + judge(text) + helpers.extra(text) + BONUS for text in completions]
'''
HELPERS = "BONUS = 7\n\ndef extra(text):\n    return 0.5\n\ndef idle():\n    return 'idle'\n"
CHANGES = [
    ("< LIMIT", "> LIMIT"),
    ("LIMIT = 10", "LIMIT = 11"),
    ("1.0}", "2.0}"),
    ("a+", "b+"),
    ("return len(text)", "return len(text) + 1"),
    ("scale = 2", "scale = 3"),
    ("max(", "min("),
    ("0.25", "0.75"),
    ("margin=3", "margin=4"),
    ("return 0.5", "return 0.6"),
    ("BONUS = 7", "BONUS = 8"),
]
NO_CHANGES = [
    ("import helpers\n", "# a comment\n\n\nimport helpers\n"),
    ("    calls += 1\n", "\n    calls += 1  # counted\n\n"),
    ("Pays for brevity.", "Another docstring."),
    ('WEIGHTS["short"] + bool(', "WEIGHTS['short'] + bool(\n"),
    ('"unused"', '"edited"'),
    ("'idle'", "'edited'"),
]
_numbers = count()


@pytest.fixture(params=["file", "module", "cell"])
def load(request, tmp_path, monkeypatch):
    """Defines the reward anew, as a fresh process would, and returns a function that takes its digest."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def forget():
        for name in ("helpers", "my_rewards"):
            sys.modules.pop(name, None)

    def run(old="", new=""):
        forget()
        (folder := tmp_path / str(next(_numbers))).mkdir()
        sys.path.insert(0, str(folder))
        (folder / "helpers.py").write_text(HELPERS.replace(old, new))
        (folder / "my_rewards.py").write_text(source := SOURCE.replace(old, new))
        if request.param == "cell":
            name, scope = f"<cell {folder.name}>", {"__name__": "__main__"}
            monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
            exec(compile(source, name, "exec"), scope)
            return scope["reward"], lambda: code_digest(scope["reward"])
        reference = f"{folder}/my_rewards.py:reward" if request.param == "file" else "my_rewards:reward"
        return load_function(reference, "rewards"), lambda: digest_of(reference)

    yield run
    forget()


def digest_of(reference):
    load_function(reference, "rewards")
    return loaded_digests([TaskConfig(name="gcd", rewards=[reference])])


def test_edits_that_change_what_runs_count_and_no_others(load):
    original = load()[1]()
    assert all(old in SOURCE + HELPERS for old, _ in CHANGES + NO_CHANGES)
    assert [old for old, new in CHANGES if load(old, new)[1]() == original] == []
    assert [old for old, new in NO_CHANGES if load(old, new)[1]() != original] == []


def test_caches_and_counts_of_calls_do_not_count(load):
    reward, digest = load()
    before = digest()
    reward(["aa", "b"])
    assert digest() == before


def test_a_file_s_constants_count_as_written(tmp_path):
    def digest(layout):
        (tmp_path / "r.py").write_text(
            "import os\nfrom fastgrpo.rewards.xml import XMLReward\n"
            f"KEY = os.urandom(8)\nxml = XMLReward('{layout}')\ndef judge(completions): return KEY\n"
        )
        return [digest_of(f"{tmp_path}/r.py:{name}") for name in ("judge", "xml")]

    first, again, other = digest("<a/>"), digest("<a/>"), digest("<bb/>")
    assert first == again
    assert (first[0] == other[0], first[1] == other[1]) == (True, False)


def test_an_edited_module_counts_only_once_it_is_reloaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited.py").write_text("def reward(completions): return [1]\n")
    before = digest_of("edited:reward")
    (tmp_path / "edited.py").write_text("\ndef reward(completions): return [22]\n")
    assert digest_of("edited:reward") == before
    importlib.reload(sys.modules["edited"])
    assert digest_of("edited:reward") != before
    del sys.modules["edited"]


def test_a_function_without_source_counts_by_its_bytecode():
    def digest(source):
        exec(source, scope := {"__name__": "__main__"})
        return code_digest(scope["f"])

    assert digest("N = 1\nf = lambda x: x + N") == digest("N = 1\n\nf = lambda x: x + N  # comment")
    assert len({digest(f"N = {n}\nf = lambda x: x {sign} N") for n in (1, 2) for sign in "+-"}) == 4


def test_code_that_an_older_scheme_hashed_only_warns_and_its_data_still_counts(caplog):
    end = loaded_digest(None)
    old = Digests({"same": "a" * 16, "edited": "b" * 16, "own": "c" * 64}, {"f": "1", "g": "2"})
    now = Digests({"same": "a" * 16 + end, "edited": "d" * 16 + end, "own": "e" * 64 + end}, {"f": "1", "g": "3"})
    assert (old.changed_data(now), old.changed_rewards(now)) == (["edited"], [])
    assert [record.args for record in caplog.records] == [("own",), ("g",)]

    later = Digests(now.data | {"own": "f" * 64 + end}, {"f": "4", "g": "3"})
    assert (now.changed_data(later), now.changed_rewards(later)) == (["own"], ["f"])


def test_the_digest_of_unchanged_code_changes_only_with_the_scheme(tmp_path):
    (tmp_path / "r.py").write_text("N = 2\ndef reward(completions): return [N]\n")
    digest_of(f"{tmp_path}/r.py:reward")
    assert loaded_digest(f"{tmp_path}/r.py:reward") == "@2:cdf848481bb4fccb"
