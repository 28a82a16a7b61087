import json
import re
from dataclasses import replace

import pytest

from fastgrpo import UserError
from fastgrpo.evaluation.results import EvalResult
from fastgrpo.evaluation.statistics import wilson_interval
from fastgrpo.evaluation.summary import summarise
from tests.evaluation.outcomes import eval_set, outcomes, result_of, sample, trained_on, with_score


def test_the_figures_of_a_task():
    answers = ["1", "2", "2", "3"]
    base, trained = outcomes(1, 0, 0, 0, answers=answers), outcomes(0, 1, 1, 1, answers=answers)
    result = result_of(base, trained, {"question 2", "another"})
    task = json.loads(result.to_json())["tasks"]["sums"]
    assert (task["n"], task["base"]["accuracy"], task["trained"]["accuracy"]) == (4, 0.25, 0.75)
    assert task["gain"]["accuracy"]["value"] == 0.5
    assert task["ci95"]["trained"]["accuracy"] == pytest.approx(wilson_interval(0.75, 4))
    assert (task["commonest_answer_rate"], task["training_overlap"]) == (0.5, 1)
    assert re.search(r"-\nskill +25.0% \[4.6, 69.9\] +75.0% \[30.1, 95.4\] +\+50.0 \[", str(result))
    assert "trained on 1 of these" in str(result)
    assert "75.0%" in result._repr_html_()


def untagged(count):
    return outcomes(*[with_score(sample(False), lenient=True, format=0.0)] * count)


def row_names(table):
    return [row[0].value for row in table.rows]


def test_a_gain_in_format_alone_is_no_gain_in_skill():
    table = result_of(untagged(4), outcomes(1, 1, 1, 1)).tasks["sums"].table()
    assert row_names(table) == ["skill", "strict accuracy", "format", "truncated"]
    assert [[cell.value for cell in row[1:]] for row in table.rows[:3]] == [
        ["100.0%", "100.0%", "+0.0"],
        *[["0.0%", "100.0%", "+100.0"]] * 2,
    ]


def test_a_row_that_repeats_another_is_dropped():
    table = result_of(outcomes([1, 0]), outcomes([1, 1])).tasks["sums"].table()
    assert row_names(table) == ["skill", "format", "truncated", "pass@2"]


def test_a_suite_leads_with_skill_and_lost_tags_are_not_forgetting():
    base, trained = outcomes(*[1] * 30), untagged(30)
    result = summarise([eval_set("a", base, "x")], {"base": {"a": base}, "trained": {"a": trained}}, None)
    assert [cell.value for cell in result.suite_table().rows[0][2:6]] == ["100.0%", "100.0%", "+0.0", "100% -> 0%"]
    assert [cell.value for cell in result.category_table().rows[0]] == ["x", "100.0%", "100.0%", "+0.0"]
    assert result.forgetting().startswith("No task")


def test_a_reward_that_includes_format_does_not_lead():
    task = result_of(outcomes(sample(None, format=0.0, rhyme=1.0))).tasks["sums"]
    assert row_names(task.table())[0] == "reward/rhyme"


def test_pairing_sees_a_gain_that_separate_intervals_would_not():
    task = result_of(outcomes(*[1] * 45, *[0] * 55), outcomes(*[1] * 55, *[0] * 45)).tasks["sums"]
    assert task.ci95["base"]["accuracy"][1] > task.ci95["trained"]["accuracy"][0]
    assert task.gain["accuracy"].ci95[0] > 0


def test_more_samples_of_the_same_problems_do_not_pass_for_more_problems():
    once = result_of(outcomes(0, 0, 1), outcomes(1, 0, 1)).tasks["sums"]
    often = result_of(outcomes([0] * 8, [0] * 8, [1] * 8), outcomes([1] * 8, [0] * 8, [1] * 8)).tasks["sums"]
    assert often.gain["accuracy"] == once.gain["accuracy"]
    assert often.ci95["base"]["accuracy"] == once.ci95["base"]["accuracy"]


def test_pass_at_k():
    means = result_of(outcomes([1, 0, 0], [0, 0, 0])).tasks["sums"].base
    passes = {name: value for name, value in means.items() if name.startswith("pass@")}
    assert passes == pytest.approx({"pass@1": 1 / 6, "pass@2": 1 / 3, "pass@3": 1 / 2})
    assert result_of(outcomes([with_score(sample(False), lenient=True), 0])).tasks["sums"].base["pass@2"] == 1


def test_each_task_counts_once_in_its_category():
    base = {"a": outcomes(1), "b": outcomes(0, 0, 0), "c": outcomes(1, 0)}
    trained = {"a": outcomes(1), "b": outcomes(1, 1, 1), "c": outcomes(0, 0)}
    eval_sets = [eval_set(name, base[name], category) for name, category in zip("abc", "xxy", strict=True)]
    result = summarise(eval_sets, {"base": base, "trained": trained}, trained_on({"question 2"}))
    assert re.search(r"\nx +50.0% +100.0% +\+50.0\ny +50.0% +0.0% +-50.0\n", str(result))
    assert "b: The run trained on 1 of these" in str(result)
    assert "-50.0" in result._repr_html_()
    assert "gain" not in str(summarise(eval_sets, {"base": base}, None))


def test_a_task_judged_only_by_rewards_has_their_gain_and_no_accuracy():
    base = outcomes(*(sample(None, rhyme=10.0 * (n % 3), rare=None if n else 1.0) for n in range(30)))
    trained = outcomes(*(sample(None, rhyme=10.0 * (n % 3) + 50, rare=1.0 if n else None) for n in range(30)))
    result = result_of(base, trained)
    task = result.tasks["sums"]
    assert not task.base.keys() & {"accuracy", "lenient_accuracy", "gym_score"}
    assert task.commonest_answer_rate is None
    assert 25 < task.gain["reward/rhyme"].ci95[0] < task.gain["reward/rhyme"].value == 50
    assert "reward/rare" not in task.gain  # no problem has it on both sides
    assert re.search(r"reward/rhyme +10.000 +60.000 +\+50.000 \[", str(result))
    assert "reward/rhyme" in result._repr_html_()


def test_what_was_lost_or_is_unknown_is_said():
    base = outcomes(with_score(sample(False), error="timed out"), with_score(sample(True), gym_score=1.0))
    result = summarise(
        [eval_set("sums", outcomes(0, 0, 0))], {"base": {"sums": base}, "trained": {"sums": outcomes(1, 1)}}, None
    )
    assert result.tasks["sums"].base["gym_score"] == 0.5
    for words in ("model.max_seq_length: 1.", "count as wrong: 1.", "no record of all that the model trained on"):
        assert words in str(result)


def test_a_result_survives_its_file(tmp_path):
    result, path = result_of(outcomes(1, 0), outcomes(1, 1), set()), tmp_path / "eval.json"
    result.save(path)
    assert EvalResult.load(path) == result
    no_intervals = result.to_json().replace('"ci95": {"base"', '"ci95": {"other"')
    for text in ('{"tasks": {"sums": 3}}', '{"tasks": {}}', no_intervals):
        path.write_text(text)
        with pytest.raises(UserError, match="damaged"):
            EvalResult.load(path)


@pytest.mark.parametrize(
    ("step", "note"),
    [
        (20, "trained is step 20."),
        (8, "trained is step 8 of 20, the best validated one."),
        (0, "trained is step 0 of 20, the best validated one: the weights that GRPO began with."),
    ],
)
def test_a_result_says_which_step_it_shows(tmp_path, step, note):
    unknown = result_of(outcomes(1, 0), outcomes(1, 1))
    assert "step" not in unknown.to_json() + str(unknown)
    replace(unknown, step=step, last_step=20).save(tmp_path / "eval.json")
    result = EvalResult.load(tmp_path / "eval.json")
    assert str(result).endswith(note)
    assert note in result._repr_html_()
