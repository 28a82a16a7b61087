from collections import Counter
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from fastgrpo import backends
from fastgrpo.config import load_config
from fastgrpo.core.records import Completion
from fastgrpo.core.textfiles import read_records
from fastgrpo.evaluation.examples import choose_examples
from fastgrpo.problems.mix import open_mix
from fastgrpo.problems.solutions import open_solutions
from fastgrpo.rollouts.prompts import Renderer
from fastgrpo.rollouts.queue import Draw
from fastgrpo.rollouts.scorer import TaskScorer
from fastgrpo.rollouts.worker import RolloutWorker
from fastgrpo.runs.folder import RunFolder
from fastgrpo.training.options.assembly import open_batches
from tests.from_zero.conftest import settings_for
from tests.samplers import Scripted


class Pupil(Scripted):
    """Gets `right` of a group's samples right once it is shown the start of a solution, and none without."""

    def __init__(self, tokenizer, right):
        self.tokenizer, self.right = tokenizer, right

    def write(self, requests, sampling):
        return [self.reply(self.tokenizer.decode(request.prompt), request.sample) for request in requests]

    def reply(self, text, number):
        question, _, hint = text.partition("assistant\n")
        answer = 2 * int(question.split()[1]) if hint and number < self.right else -1
        ids = self.tokenizer.encode(f"{'' if hint.endswith('<answer>') else '<answer>'}{answer}</answer>")
        return Completion(tuple(ids), (-1.0,) * len(ids), False)


@pytest.fixture
def batches(tiny):
    config = load_config(settings=settings_for(tiny(), rollout__hints=True, task__rewards=[]))
    renderer = Renderer(config, backends.load_tokenizer(config.model))
    with open_mix(config) as mix:
        worker = RolloutWorker(renderer, Pupil(AutoTokenizer.from_pretrained(tiny()), 2), TaskScorer(mix.tasks, config))
        with open_batches(config, mix, open_solutions(mix.tasks, config), worker, None) as batches:
            yield batches


def test_a_hint_stops_before_the_answer_and_earns_neither_gradient_nor_credit(batches):
    batch, decode = batches.next(1), batches.queue.worker.sampler.tokenizer.decode
    plain, hinted = batch.groups[:2], batch.groups[2:]
    assert [group.problem for group in hinted] == [group.problem for group in plain]
    assert [group.hint for group in hinted] == [f"<think>{each.problem.solution}</think>\n<answer>" for each in plain]
    assert (batch.metrics["accuracy"], batch.metrics["signal"]) == (0, 0)
    assert (batch.metrics["hinted_groups"], batch.metrics["hinted_accuracy"]) == (2, pytest.approx(2 / 3))
    assert len(batch.rows) == 6
    assert all(decode(row.prompt).endswith("</think>\n<answer>") for row in batch.rows)
    assert {decode(row.targets) for row in batch.rows} == {
        f"{a}</answer>" for a in (-1, *(g.problem.answer for g in plain))
    }


def test_hints_shorten_as_the_model_improves_and_grow_back(batches):
    def shares(right, steps):
        batches.queue.worker.sampler.right = right
        return [batches.next(step).metrics["hint_share"] for step in range(steps)]

    assert shares(3, 6) == pytest.approx([1, 0.9, 0.8, 0.7, 0.6, 0.5])
    hinted = batches.next(7).groups[-1]
    assert f"<think>{hinted.problem.solution}".startswith(hinted.hint)
    assert shares(0, 3) == pytest.approx([0.3, 0.4, 0.5])


def test_a_group_with_a_right_answer_gets_no_hint(batches):
    first, second = batches.next(1).groups[:2]
    scores = [replace(each.score, correct=number == 0) for number, each in enumerate(first.trajectories)]
    draw, [hints] = Draw([first.with_values("score", scores), second], Counter()), batches.options
    hints(draw, 2, None)
    assert [group.problem for group in draw.groups[2:]] == [second.problem]


def test_a_run_records_its_hints_and_evaluates_without_them(train):
    run = train(rollout__hints=True, eval__size=4, eval__every=1)
    rollouts = read_records(run.output / "rollouts.jsonl")
    assert sum("hint" in each for each in rollouts) == len(rollouts) // 2
    assert all(each["completion"].startswith(each["hint"]) for each in rollouts if "hint" in each)
    assert max(each["sampler_gap"] for each in run.metrics) < 1e-4
    evaluated = [each["samples"][0]["completion"] for each in read_records(run.output / "eval_problems.jsonl")]
    assert len(evaluated) == 8
    assert not any("2 * " in text for text in evaluated)
    run.output.joinpath("eval.json").unlink()
    shown = [answer["text"] for row in choose_examples(RunFolder(run.output)).rows for answer in row]
    assert shown
    assert not any("2 * " in text for text in shown)


def test_a_hint_never_holds_an_answer_that_its_tag_spells(batches):
    [solutions] = batches.options[0].solutions.values()
    assert solutions.before_answer("<think>so</think><answer>a</answer>") == "<think>so</think><answer>"
