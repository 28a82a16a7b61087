"""A program written against a release keeps working."""

import pytest
from pydantic import TypeAdapter

from fastgrpo.config import Config, load_config
from tests.release.record import HERE, surface


@pytest.mark.parametrize("listing", sorted(HERE.glob("*.txt")), ids=lambda path: path.stem)
def test_no_name_flag_or_key_is_lost(listing):
    lost = set(listing.read_text().splitlines()) - set(surface())
    lost.remove("key model.vllm_server")  # it is read under its new name
    assert load_config(None, None, {"model.vllm_server": "http://host"}).rollout.servers == ["http://host"]
    assert sorted(line for line in lost if not line.startswith("choice ")) == []
    for line in lost:  # a key may now take any text, and so list no choices
        _, key, value = line.split()
        section, name = key.split(".")
        field = Config.model_fields[section].annotation.model_fields[name]
        assert TypeAdapter(field.rebuild_annotation()).validate_python(value) == value
