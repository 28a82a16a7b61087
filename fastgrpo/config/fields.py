"""The building blocks of config sections."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _refuse_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _as_share(value: Any) -> Any:
    """Read a share, which may be typed as a percentage."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)? ?%", value):
        if float(value[:-1]) > 100:
            raise ValueError(f"should be at most 100%, not {value}")
        return round(float(value[:-1]) / 100, 12)
    if isinstance(value, int | float) and 1 < value <= 100:
        raise ValueError(f"should be a share, not {value:g}: write {value / 100:g} or {value:g}%")
    return value


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _as_urls(value: Any) -> Any:
    """Read servers' addresses as people write them: with commas or spaces between, or with the API's /v1."""
    texts = _as_list(value)
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        return texts
    urls = " ".join(texts).replace(",", " ").split()
    for url in urls:
        if not re.fullmatch(r"https?://([^/?#]*@)?([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?(/[^?#]*)?", url):
            raise ValueError(f"should be URLs such as http://localhost:8000, not {url!r}")
    return list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in urls))


Integer = Annotated[int, BeforeValidator(_refuse_truth_value)]
Number = Annotated[float, BeforeValidator(_refuse_truth_value)]
Share = Annotated[Number, Field(gt=0, le=1), BeforeValidator(_as_share)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
Urls = Annotated[list[str], BeforeValidator(_as_urls)]
ONE_OR_MORE = BeforeValidator(_as_list)  # lets a key that takes a list of texts also take a single text, or null


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
