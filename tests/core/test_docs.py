import re
from pathlib import Path

import pytest

from fastgrpo.config import Config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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
