"""Reads and writes YAML 1.2, in which `5e-6` is a number, `no` is text, and a repeated key is a mistake."""

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.representer import SafeRepresenter

from fastgrpo.core import UserError
from fastgrpo.core.textfiles import read_text, unfenced

MAX_BYTES = 2**20


class _Constructor(SafeConstructor):
    """Keeps dates and a bare `=` as text."""


class _Representer(SafeRepresenter):
    """Writes what YAML 1.1 readers such as PyYAML take in the same way."""

    def represent_text(self, text: str) -> Any:
        is_ambiguous = re.fullmatch(r"(?i)yes|no|on|off|[-+.\d_:e]+", text) or "\x85" in text
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if is_ambiguous else None)

    def represent_number(self, number: float) -> Any:
        node = self.represent_float(number)
        node.value = re.sub(r"^(-?\d+)e", r"\1.0e", node.value)
        return node


for _tag in ("timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)
_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_representer(float, _Representer.represent_number)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    return yaml


def parse(text: str, origin: str) -> Any:
    try:
        return _yaml().load(text)
    except MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}" if mark else ""
        is_tab = mark is not None and text[mark.index : mark.index + 1] == "\t"
        problem = "use spaces, not tabs" if is_tab else error.problem.partition(" with value")[0]
        raise UserError(f"{origin}{place}: {problem}.") from error
    except (YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from error


def read_mapping(path: Path) -> dict[str, Any]:
    # Text pasted from a web page often has no-break spaces in its indents and after its keys.
    lead = re.compile(r"^[ \xa0]*(?:-[ \xa0]+)?(?:\w+:[ \xa0]+)?", re.MULTILINE)
    text = unfenced(read_text(path, MAX_BYTES))
    text = lead.sub(lambda found: found[0].replace("\xa0", " "), text)
    content = parse(text, str(path))
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold 'key: value' lines, such as 'train: {{steps: 100}}'.")
    return content


def dump(content: Any) -> str:
    stream = io.StringIO()
    _yaml().dump(content, stream)
    return stream.getvalue()
