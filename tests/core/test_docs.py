import re
from pathlib import Path

import pytest

from fastgrpo.config import Config

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
KEYS = {
    f"{section}.{key}": field
    for section, holder in Config.model_fields.items()
    for key, field in holder.annotation.model_fields.items()
}


def test_the_reference_has_every_key_with_its_help():
    rows = dict(re.findall(r"(?m)^\| `([\w.]+)` \|(.*)$", (ROOT / "docs/config.md").read_text()))
    assert rows.keys() == KEYS.keys()
    assert [key for key, field in KEYS.items() if field.description not in rows[key]] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_settings_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    assert set(re.findall(r"--set (\w+\.\w+)", text)) <= KEYS.keys()


def keys_that_start_rows(text):
    """The config keys that begin a table's body rows. A header may name a key whose values the table lists."""
    return [name for name in re.findall(r"(?m)^ *\| *`?(\w+\.\w+).*\n(?! *\|[ :]*-)", text + "\n") if name in KEYS]


def test_rows_are_told_from_headers():
    table = "| `task.match` | Meaning |\n|---|---|\n| `exact` | See `task.extract` |\n| `train.beta=0` | Off |"
    assert keys_that_start_rows(table) == ["train.beta"]


def test_only_the_reference_and_the_changelog_tabulate_keys():
    assert {page.name for page in PAGES if keys_that_start_rows(page.read_text())} <= {"config.md", "CHANGELOG.md"}


def test_pages_named_outside_the_docs_exist():
    named = {
        (str(file.relative_to(ROOT)), page)
        for folder in ("fastgrpo", "configs", "tasks", "eval", "examples", "notebooks", "benchmarks", "tests")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in {".py", ".yaml", ".ipynb"}
        for page in re.findall(r"\bdocs/[\w-]+\.md", file.read_text(encoding="utf-8"))
    }
    assert named
    assert [(file, page) for file, page in sorted(named) if not (ROOT / page).exists()] == []
