"""Pictures of coloured shapes to count. To make a task with pictures of your own, copy this file."""

import math
import random
from dataclasses import dataclass

from PIL import Image, ImageDraw
from reasoning_gym.coaching import BaseCurriculum, ScalarAttributeDefinition
from reasoning_gym.dataset import ProceduralDataset
from reasoning_gym.factory import register_dataset

COLOURS = {"red": "#e02020", "green": "#20a030", "blue": "#2050e0", "yellow": "#f0c000"}
SHAPES = ("circle", "square", "triangle")
SIDE = 512  # pixels
GRID = 4  # cells a side. A cell holds one shape at most, so none hides another


@dataclass
class CountShapesConfig:
    max_count: int = 5  # answers are spread evenly from 0 to this, so nothing can be gained without looking
    max_others: int = 4  # shapes that do not count
    lookalikes: bool = False  # whether those may share the colour or the shape of the ones that do
    seed: int | None = None
    size: int = 500

    def validate(self) -> None:
        assert self.max_count >= 1 and self.max_others >= 1, "max_count and max_others must be at least 1"
        assert self.max_count + self.max_others <= GRID**2, f"a picture has room for {GRID**2} shapes"


class CountShapes(ProceduralDataset):
    """Count the shapes of one kind in a picture"""

    def __init__(self, config: CountShapesConfig) -> None:
        super().__init__(config, config.seed, config.size)

    def __getitem__(self, idx: int) -> dict:
        rng = random.Random(self.seed + idx)
        kinds = [(colour, shape) for colour in COLOURS for shape in SHAPES]
        colour, shape = wanted = rng.choice(kinds)
        others = [kind for kind in kinds if kind != wanted]
        if not self.config.lookalikes:
            others = [kind for kind in others if kind[0] != colour and kind[1] != shape]
        count = rng.randint(0, self.config.max_count)
        shown = [wanted] * count + rng.choices(others, k=rng.randint(1, self.config.max_others))
        return {
            "question": f"How many {colour} {shape}s are there?",
            "answer": str(count),
            "image": draw(shown, rng),
            "metadata": {"shapes": shown},
        }


def draw(shapes: list[tuple[str, str]], rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(image)
    cell = SIDE // GRID
    for place, (colour, shape) in zip(rng.sample(range(GRID**2), len(shapes)), shapes, strict=True):
        radius = rng.randint(cell * 5 // 16, cell * 7 // 16)
        room = cell // 2 - radius - 2
        x, y = (cell * line + cell // 2 + rng.randint(-room, room) for line in divmod(place, GRID))
        if shape == "circle":
            pen.circle((x, y), radius, fill=COLOURS[colour])
        elif shape == "square":
            half = round(radius * math.sqrt(math.pi) / 2)  # as large as the circle
            pen.rectangle((x - half, y - half, x + half, y + half), fill=COLOURS[colour])
        else:
            pen.polygon([(x, y - radius), (x - radius, y + radius), (x + radius, y + radius)], fill=COLOURS[colour])
    return image


class CountShapesCurriculum(BaseCurriculum):
    def __init__(self) -> None:
        super().__init__("count_shapes", CountShapesConfig)
        self._define_attributes(
            ScalarAttributeDefinition(name="count", field_name="max_count", levels=[3, 5, 7, 9]),
            ScalarAttributeDefinition(name="others", field_name="max_others", levels=[2, 4, 5, 7]),
            ScalarAttributeDefinition(name="lookalikes", field_name="lookalikes", levels=[False, False, True, True]),
        )


register_dataset("count_shapes", CountShapes, CountShapesConfig, CountShapesCurriculum)
