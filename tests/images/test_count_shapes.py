"""The built-in task's answers are what its pictures show, and cannot be had without them."""

import re
from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from fastgrpo.config import load_config
from fastgrpo.gym import Gym, Source
from fastgrpo.problems import open_mix

COLOURS = {"red": (224, 32, 32), "green": (32, 160, 48), "blue": (32, 80, 224), "yellow": (240, 192, 0)}
FILLED = {"triangle": 0.5, "circle": np.pi / 4, "square": 1.0}  # the share of its bounding box


def count(picture, colour, shape):
    labels, _ = ndimage.label((np.array(picture.open()) == COLOURS[colour]).all(-1))
    shares = [(labels[box] > 0).mean() for box in ndimage.find_objects(labels)]
    return sum(abs(share - FILLED[shape]) < 0.06 for share in shares)


@pytest.mark.parametrize("level", range(4))
def test_the_answer_can_be_counted_in_the_pixels(level):
    name = load_config(task="count_shapes").task.name
    with Gym() as gym:
        levels = gym.levels(name, {})
        assert len(levels) == 4
        for item in gym.generate(Source(name, levels[level], 0), range(12)):
            colour, shape = re.search(r"How many (\w+) (\w+)s", item.question).groups()
            assert str(count(*item.pictures, colour, shape)) == item.answer


def test_answers_are_even_and_held_out_pictures_are_never_trained_on():
    with open_mix(load_config(task="count_shapes")) as mix:
        task = mix.tasks["count_shapes"]
        held = task.held_out("eval", 20)
        trained = [task.next_problem() for _ in range(120)]
    assert {each.pictures for each in held}.isdisjoint(each.pictures for each in trained)
    answers = Counter(each.answer for each in trained)
    assert len(answers) == 6
    assert max(answers.values()) < 32
