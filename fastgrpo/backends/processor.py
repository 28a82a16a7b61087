"""A vision-language model's own processor: how many tokens a picture takes, and the pixels that its encoder reads."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import transformers
from PIL import Image

from fastgrpo.backends.hub import download, explaining, find_file
from fastgrpo.core import UserError
from fastgrpo.core.manifest import PROCESSOR_FILES
from fastgrpo.core.pictures import Picture
from fastgrpo.core.records import Tokens

# By model type: transformers' processor, and the module and class of its image processor.
FAMILIES = {
    "idefics3": ("Idefics3Processor", "idefics3", "Idefics3ImageProcessorPil"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "qwen2_vl", "Qwen2VLImageProcessorPil"),
    "qwen3_vl": ("Qwen3VLProcessor", "qwen2_vl", "Qwen2VLImageProcessorPil"),
    "gemma3": ("Gemma3Processor", "gemma3", "Gemma3ImageProcessorPil"),
}
_IMAGE_SIZE = 512  # one tile of SmolVLM, and at most 334 tokens of Qwen
_AS_TRAINED = "image_size_as_trained"  # our own key, in the processor's files that a run saves
_TOKEN_KEYS = ("image", "video", "vision_start", "vision_end", "boi", "eoi")
_TILE_MARK = re.compile(r"<(fake_token_around_image|global-img|row_\d_col_\d)>")  # SmolVLM's


def image_token_ids(config: Any, tokenizer: Any) -> list[int]:
    """Return the tokens that only a processor may write. A model of another family has none."""
    if config.model_type not in FAMILIES:
        return []
    ids = [getattr(config, f"{key}_token_id", None) for key in _TOKEN_KEYS]
    ids += [token for text, token in tokenizer.get_added_vocab().items() if _TILE_MARK.fullmatch(text)]
    return sorted({token for token in ids if token is not None})


def check_takes_pictures(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise UserError(
            f"The prompts have pictures, which fastgrpo cannot show to a model of the type {config.model_type}. Take "
            "SmolVLM, Qwen2.5-VL, Qwen3-VL or Gemma 3, as with --model HuggingFaceTB/SmolVLM-256M-Instruct. "
            "If the questions do not need their pictures, set task.image_column=''."
        )


@dataclass(frozen=True)
class Layout:
    """What the processor makes of any picture of one size."""

    text: str  # takes the place of the template's one token for the picture
    tokens: int  # how many of that text's tokens are the picture's own
    grid: Any  # Qwen's patches, as [1, (frames, rows, columns)]


class Processor:
    def __init__(self, pretrained: Any, config: Any, source: str | None = None) -> None:
        self.pretrained = pretrained
        self.placeholder: int = config.image_token_id  # the token that the model reads for each of a picture's
        self._source = source  # None for a script's own processor
        self._layouts: dict[tuple[int, int], Layout] = {}

    @classmethod
    def load(cls, source: str, config: Any, tokenizer: Any, image_size: int | None) -> Self:
        """Load the processor with Pillow's resizing. AutoProcessor would need torchvision, if only for videos."""
        check_takes_pictures(config)
        download(source, *PROCESSOR_FILES, "chat_template.*")
        name, family, image_class = FAMILIES[config.model_type]
        kind = getattr(transformers, name)
        module = import_module(f"transformers.models.{family}.image_processing_pil_{family}")
        with explaining(f"the processor of {source}"), patch.object(kind, "check_argument_for_proper_class"):
            image_processor = getattr(module, image_class).from_pretrained(source)
            parts = [image_processor, tokenizer, None][: len(kind.get_attributes())]
            pretrained = kind.from_args_and_dict(parts, kind.get_processor_dict(source)[0])
        image_size = image_size or getattr(image_processor, _AS_TRAINED, _IMAGE_SIZE)
        setattr(image_processor, _AS_TRAINED, image_size)
        _limit_size(image_processor, family, image_size)
        return cls(pretrained, config, source)

    @property
    def slot(self) -> str:
        """The token that a chat template writes for a picture."""
        return str(self.pretrained.image_token)

    @property
    def settings(self) -> dict[str, Any]:
        """The image processor's arguments that decide how large a picture is."""
        own = self.pretrained.image_processor
        splitting = {"do_image_splitting": own.do_image_splitting} if hasattr(own, "do_image_splitting") else {}
        return {"size": dict(own.size), **splitting}

    def encode(self, text: str, pictures: Sequence[Picture]) -> Tokens:
        """Encode a chat template's text, which has a slot for each picture."""
        if text.count(self.slot) != len(pictures):
            raise UserError(
                f"A prompt has {len(pictures)} pictures, but {text.count(self.slot)} of {self.slot} after the chat "
                "template. Put pictures in the user's turns, and keep that token out of the text."
            )
        layouts = [self.layout(picture.size) for picture in pictures]
        texts = (layout.text for layout in layouts)
        expanded = re.sub(re.escape(self.slot), lambda _: next(texts), text)
        ids = self.pretrained.tokenizer(expanded, add_special_tokens=False, verbose=False)["input_ids"]
        own: list[int] = []
        for picture, layout in zip(pictures, layouts, strict=True):
            own += picture.tokens(layout.tokens)
        unused = iter(own)
        return tuple(next(unused) if token == self.placeholder else token for token in ids)

    def agrees_with(self, other: Self) -> bool:
        """Return whether both make the same tokens of the pictures that the other has seen."""
        return all(self.layout(size).text == layout.text for size, layout in other._layouts.items())

    def layout(self, size: tuple[int, int]) -> Layout:
        if size not in self._layouts:
            inputs = self._process(Image.new("RGB", size), return_text_replacement_offsets=True)
            [[slot]] = inputs["text_replacement_offsets"]
            count = int((inputs["input_ids"] == self.placeholder).sum())
            self._layouts[size] = Layout(slot["replacement"], count, inputs.get("image_grid_thw"))
        return self._layouts[size]

    def pixels(self, picture: Picture) -> dict[str, Any]:
        """Return the arguments of the model's `get_image_features`."""
        inputs = self._process(picture.open())
        names = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
        return {name: inputs[name] for name in names if name in inputs}

    def save(self, folder: Path) -> None:
        """Write the model's own processor files with our size in them, so that others see a picture as we did."""
        if self._source is None:
            self.pretrained.save_pretrained(folder)
            return
        for name in PROCESSOR_FILES:
            file = find_file(self._source, name)
            if not file:
                continue
            settings = json.loads(file.read_bytes())
            own = settings if name == "preprocessor_config.json" else settings.get("image_processor", {})
            own.update(self.settings)
            own[_AS_TRAINED] = getattr(self.pretrained.image_processor, _AS_TRAINED)
            for key in ("min_pixels", "max_pixels"):  # these would overrule the size
                own.pop(key, None)
            (folder / name).write_text(json.dumps(settings, indent=2) + "\n")

    def _process(self, image: Image.Image, **options: Any) -> Any:
        return self.pretrained(text=[self.slot], images=[[image]], return_tensors="pt", **options)


def image_size_of(processor: Any) -> int | None:
    """Return the `model.image_size` that a script's processor amounts to, if any does."""
    image_processor = getattr(processor, "image_processor", None)
    longest = getattr(getattr(image_processor, "size", None), "longest_edge", None)
    return math.isqrt(longest) if longest and hasattr(image_processor, "merge_size") else longest


def _limit_size(image_processor: Any, family: str, side: int) -> None:
    """Have pictures scaled to about `side` pixels a side, or fewer. Gemma 3 reads all of them at one size."""
    size = image_processor.size
    if family == "idefics3":
        size.longest_edge = side
    elif family == "qwen2_vl":  # in spite of their names, these count all pixels
        size.longest_edge = side * side
        size.shortest_edge = min(size.shortest_edge, size.longest_edge)
