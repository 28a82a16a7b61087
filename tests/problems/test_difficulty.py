"""The default task grows harder for a model that has nothing to learn from it."""

import re

import pytest

import fastgrpo
from fastgrpo.backends.portable.backend import PortableBackend
from fastgrpo.config import load_config
from fastgrpo.config.task import HARDER_SUMS
from fastgrpo.core.records import Completion
from fastgrpo.core.textfiles import read_records
from fastgrpo.runs.folder import RunFolder
from tests.resume.rig import Crash, During, crash, outcome
from tests.samplers import scripted_stream
from tests.tiny import quick_settings


@pytest.fixture
def can_add(monkeypatch):
    """Call it to make the model right wherever no number has more digits than that, though without the tags."""

    def up_to(digits):
        def stream(backend, sampling):
            return scripted_stream(
                lambda rows: [answer(backend.tokenizer, row.prompt, digits) for row in rows], sampling
            )

        monkeypatch.setattr(PortableBackend, "stream", stream)

    return up_to


def terms(question):
    return re.findall(r"([+-]?) (\d+)", question.rpartition("problem:")[2])


def answer(tokenizer, prompt, digits):
    asked = terms(tokenizer.decode(prompt))
    is_able = all(len(number) <= digits for _, number in asked)
    text = f"It is {sum(int(sign + number) for sign, number in asked) + (not is_able)}."
    ids = tuple(tokenizer.pretrained.encode(text))
    return Completion(ids, (-1.0,) * len(ids), truncated=False)


def settings_for(model, **more):
    return quick_settings(model, task__params={}, prompt__style="think", train__save_every=1, **more)


@pytest.mark.parametrize(("digits", "params"), [(1, {}), (5, HARDER_SUMS[1]), (99, HARDER_SUMS[-1])])
def test_training_and_evaluation_take_the_first_sums_that_leave_room(tiny, tmp_path, can_add, digits, params):
    can_add(digits)
    run = RunFolder(fastgrpo.train("cpu", output=tmp_path, settings=settings_for(tiny())).output)
    assert run.load_config().task.params == params
    for file, key in ((run.rollouts, "prompt"), (run.eval_problems, "question")):
        widths = {len(number) for line in read_records(file) for _, number in terms(line[key])}
        assert params.get("min_digits", 1) <= min(widths) <= max(widths) <= params.get("max_digits", 4)


def test_a_resumed_run_keeps_its_sums(tiny, tmp_path, can_add):
    can_add(5)
    settings = settings_for(tiny(), train__steps=4)
    whole = fastgrpo.train("cpu", output=tmp_path / "whole", settings=settings)
    with pytest.raises(Crash):
        fastgrpo.train("cpu", output=tmp_path / "run", settings=settings, callbacks=[During(3, crash)])
    assert outcome(fastgrpo.train("cpu", output=tmp_path / "run", settings=settings).output) == outcome(whole.output)


def test_a_run_that_never_took_a_step_leaves_the_next_to_find_its_own(tiny, tmp_path, can_add):
    can_add(99)
    with pytest.raises(Crash):
        fastgrpo.train("cpu", output=tmp_path, settings=settings_for(tiny()), callbacks=[During(1, crash)])
    can_add(1)
    fastgrpo.train("cpu", output=tmp_path, settings=settings_for(tiny()))
    assert RunFolder(tmp_path).load_config().task.params == {}


@pytest.mark.parametrize(
    ("task", "settings", "expected"),
    [
        ("chain_sum", {}, True),
        ("chain_sum", {"task.params.max_terms": 3}, False),
        ("chain_sum", {"task.curriculum": True}, False),
        ("gcd", {}, False),
    ],
)
@pytest.mark.parametrize("recipe", ["gpu", "t4", "24gb", "80gb"])
def test_only_a_difficulty_that_nobody_chose_is_raised(recipe, task, settings, expected):
    assert load_config(recipe, task, settings).task.finds_difficulty == expected
