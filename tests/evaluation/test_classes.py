"""What an evaluation says of labelled data, and that every later command poses it as the run did."""

import json

import pytest
from transformers import AutoTokenizer

import fastgrpo
from fastgrpo.api import plan_eval
from fastgrpo.commands.inference.model import Prompter, plan_inference
from fastgrpo.core.records import Group, Problem, Score, Trajectory
from fastgrpo.core.textfiles import read_records
from fastgrpo.evaluation.records import from_record, to_record
from fastgrpo.evaluation.results import ClassResult, Confusion, EvalResult
from fastgrpo.evaluation.summary import EvalSet, summarise
from fastgrpo.export import export_model
from fastgrpo.rollouts import Renderer
from fastgrpo.runs import RunFolder
from tests.tiny import quick_settings

LABELS = ("cat", "dog", "guinea_pig_of_the_andes")
ROWS = [{"v1": f"Pet {n}", "v2": LABELS[n % 3]} for n in range(60)]


def group(label, text, answer, right=False):
    trajectory = Trajectory(text=text, score=Score(answer, right, right, reward=float(right)))
    made = Group(Problem("pets", text, label, labels=LABELS), (trajectory,))
    return from_record(json.loads(json.dumps(to_record(made, "base"))))


def test_each_class_and_the_commonest_confusions(tmp_path):
    trained = [
        group("cat", "cat", "cat", right=True),
        group("Cat", "<answer>Dog</answer>", "Dog"),
        group("cat", "It is a dog.", None),
        group("dog", "<answer>wolf</answer>", "wolf"),
        group("dog", "dog", "dog", right=True),
    ]
    base = [group(each.problem.answer, "hm", None) for each in trained]
    problems = [Problem("pets", "", each.problem.answer, labels=LABELS) for each in trained]
    result = summarise([EvalSet("pets", problems)], {"base": {"pets": base}, "trained": {"pets": trained}}, None)
    task = result.tasks["pets"]
    assert task.classes == {
        "cat": ClassResult(3, {"base": 0, "trained": pytest.approx(1 / 3)}),
        "dog": ClassResult(2, {"base": 0, "trained": 0.5}),
    }
    assert task.confusions == [Confusion("cat", "dog", 2, True), Confusion("dog", "wolf", 1, False)]
    lines = [line.split() for line in str(result).splitlines()]
    assert ["cat", "3", "0%", "33%"] in lines and ["dog", "no", "label:", '"wolf"', "1"] in lines
    assert "20.0% of answers are no label" in str(result)
    assert "&#34;wolf&#34;" in result._repr_html_()
    result.save(tmp_path / "eval.json")
    assert EvalResult.load(tmp_path / "eval.json").tasks["pets"].confusions == task.confusions


def test_a_labelled_run_from_its_lengths_to_its_export(tiny, tmp_path, cli):
    (tmp_path / "pets.json").write_text(json.dumps(ROWS))
    settings = quick_settings(tiny(), prompt__system=None, prompt__shots=3, warm_start__steps=1, train__steps=1)
    del settings["rollout.max_tokens"]
    result = fastgrpo.train(task=ROWS, output=tmp_path / "run", settings=settings)
    run = RunFolder(result.output)
    assert run.load_config().rollout.max_tokens == 26
    assert fastgrpo.train(task=ROWS, output=run.path, settings=settings).evaluation == result.evaluation
    assert sum(each.n for each in result.evaluation.tasks["dataset"].classes.values()) == 8
    assert "Skill by class" in run.report.read_text()

    example = read_records(run.examples)[0]
    prompter = Prompter(plan_inference(run.path, None, None, {}))
    posed = Renderer(prompter.config, prompter.tokenizer).render(prompter.prepare(Problem("", example["prompt"], None)))
    assert list(posed.ids) == example["prompt_ids"]
    export_model(run.path, format="merged", output=tmp_path / "merged")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    asked = [{"role": "user", "content": example["prompt"]}]
    exported = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    assert exported == tokenizer.decode(example["prompt_ids"]) and ", ".join(LABELS) in exported

    fewer = [row for row in ROWS if row["v2"] != "dog"]
    with plan_eval(run.path, None, fewer, None, 2, None, {"prompt.shots": 0}, False).open_eval_sets() as (_, [other]):
        assert ", ".join(LABELS) in other.problems[0].listing
    bare = Prompter(plan_inference(None, tiny(), ROWS, {}))
    assert bare.config.rollout.max_tokens == 26
    dry_run = "train", "--task", tmp_path / "pets.json", "--model", tiny(), "--dry-run"
    assert "  max_tokens: 26" in cli(*dry_run).stdout
    too_short = cli(*dry_run, "--set", "rollout.max_tokens=23")
    assert "  max_tokens: 23" in too_short.stdout and "Set rollout.max_tokens=24" in too_short.stderr

    [line] = fastgrpo.generate([{"v1": example["prompt"], "owner": "Kim"}], run.path)
    assert line["completion"] == fastgrpo.generate([example["prompt"]], run.path)[0]["completion"]
