"""`eval --lm-eval`, against the real lm-evaluation-harness, on tasks and data made here."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fastgrpo
from fastgrpo.commands.benchmarks.results import compare
from fastgrpo.config import yaml_files
from fastgrpo.core.textfiles import append_records
from tests.export.models import make_adapter
from tests.resume.rig import table_settings

SCORER = """
def score(doc, answers):
    return {"letters": sum(character.isalpha() and character.isascii() for character in answers[0])}
"""
WRITE = """
output_type: generate_until
doc_to_target: "{{choices[label]}}"
generation_kwargs: {until: ["\\n\\n"], max_gen_toks: 12}
process_results: !function scorer.score
metric_list: [{metric: letters, aggregation: mean, higher_is_better: true}]
"""
CHOOSE = """
output_type: multiple_choice
doc_to_target: label
doc_to_choice: choices
metric_list: [{metric: acc}]
"""
GROUP = "group: both\ntask: [choose, again]\naggregate_metric_list: [{metric: acc, weight_by_size: true}]\n"


def write_task(folder, name, rest):
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    file = folder / f"{name}.yaml"
    file.write_text(yaml_files.dump(common | {"doc_to_text": "{{question}} ="}) + rest)
    return file


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [{"question": f"{n} + 7", "choices": [str(n + 7 + k - n % 3) for k in range(3)]} for n in range(10, 34)]
    append_records(folder / "rows.jsonl", [row | {"label": n % 3} for n, row in enumerate(rows, 10)])
    (folder / "scorer.py").write_text(SCORER)
    write_task(folder, "write", WRITE)
    write_task(folder, "choose", CHOOSE)
    return folder


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """A run with a prompt and a stop text of its own, a strong adapter, and a base that penalises repetition."""
    folder = tmp_path_factory.mktemp("benchmarked")
    base = shutil.copytree(tiny(), folder / "base")
    generation = base / "generation_config.json"
    generation.write_text(json.dumps(json.loads(generation.read_text()) | {"repetition_penalty": 1.5}))
    settings = table_settings(base, train__steps=2, prompt__system="Be brief.", rollout__stop=["END"])
    output = fastgrpo.train(output=folder / "run", settings=settings).output
    weights = load_file(output / "adapter_model.safetensors")
    torch.manual_seed(0)
    strong = {name: torch.randn_like(each) * 0.1 if "lora_B" in name else each for name, each in weights.items()}
    save_file(strong, output / "adapter_model.safetensors")
    return output


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it takes seconds to list the packages


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("a model was loaded"))


def saved(folder, name):
    return json.loads(Path(folder, f"{name}.json").read_text())


def answers(samples):
    return [sample["filtered_resps"] for sample in samples]


def likelihoods(samples):
    return [float(choice[0]) for sample in samples for choice in sample["filtered_resps"]]


def reproduce(command):
    """Run a printed command of the harness, and return its figures and its samples."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    shutil.rmtree("theirs", ignore_errors=True)
    subprocess.run(f"{command} --log_samples --output_path theirs", shell=True, env=environment, check=True)
    [results] = Path("theirs").glob("*/results_*.json")
    files = {file.name.split("_")[1]: file for file in results.parent.glob("samples_*")}
    samples = {name: list(map(json.loads, file.read_bytes().splitlines())) for name, file in files.items()}
    return json.loads(results.read_text())["results"], samples


@pytest.mark.slow
def test_the_figures_are_those_of_the_harness_on_the_export(cli, run, tasks):
    options = ["--chat-template", "--shots", 1, "--output", "out", "--json"]
    result = json.loads(cli("eval", "--adapter", run, "--lm-eval", tasks, *options).stdout)
    _, export, evaluate = result["commands"]
    assert cli(*shlex.split(export)[1:]).returncode == 0
    figures, samples = reproduce(evaluate)
    for task, metric in (("write", "letters"), ("choose", "acc")):
        ours = result["tasks"][task]["metrics"][f"{metric},none"]
        theirs = {"value": figures[task][f"{metric},none"], "stderr": figures[task][f"{metric}_stderr,none"]}
        assert ours["trained"] == theirs != ours["base"]
    ours = saved("out/lm-eval-1", "trained")["samples"]
    assert answers(ours["write"]) == answers(samples["write"])
    assert likelihoods(ours["choose"]) == pytest.approx(likelihoods(samples["choose"]), abs=1e-5)
    assert "Be brief." not in json.dumps(samples)


def test_a_run_in_4_bits_is_measured_as_it_is_exported(cli, run, tasks):
    config = shutil.copytree(run, Path("run")) / "config.yaml"
    config.write_text(config.read_text().replace("load_in_4bit: false", "load_in_4bit: true"))
    result = fastgrpo.lm_eval([tasks / "choose.yaml"], "run", size=3)
    assert any("4-bit" in note for note in result.notes)
    assert cli(*shlex.split(result.commands[1])[1:]).returncode == 0
    fastgrpo.lm_eval([tasks / "choose.yaml"], model="merged", size=3)
    fastgrpo.lm_eval([tasks / "choose.yaml"], "run", size=3, settings={"model.load_in_4bit": False})
    files = [
        ("run/evals/lm-eval-1", "trained"),
        ("outputs/evals/lm-eval-1", "base"),
        ("run/evals/lm-eval-2", "trained"),
    ]
    rounded, exported, original = (likelihoods(saved(*file)["samples"]["choose"]) for file in files)
    assert rounded == pytest.approx(exported, abs=1e-5)
    assert rounded != pytest.approx(original, abs=0.01)


def test_a_run_is_loaded_once_and_its_base_is_the_bare_model(cli, run, tasks):
    arguments = ["eval", "--lm-eval", f"{tasks}/write.yaml,{tasks}/choose.yaml", "--size", 6, "--output", "out"]
    with patch.object(AutoModelForCausalLM, "from_pretrained", wraps=AutoModelForCausalLM.from_pretrained) as load:
        shown = cli(*arguments, "--adapter", run).stdout
    assert load.call_count == 1
    first = saved("out/lm-eval-1", "lm_eval")
    letters = first["tasks"]["write"]["metrics"]["letters,none"]
    assert "{value:.4f} ± {stderr:.4f}".format(**letters["trained"]) in shown
    assert "[{:+.4f}, {:+.4f}]".format(*letters["gain"]["ci95"]) in shown
    assert all(words in shown for words in ("6 of 24", "partial", "n-shot", first["harness"], "--limit 6"))

    bare = json.loads(cli(*arguments, "--model", run.parent / "base", "--json").stdout)
    assert bare["tasks"]["write"]["metrics"]["letters,none"] == letters | {"trained": None, "gain": None}
    assert bare["commands"] == first["commands"][:1]
    assert (saved("out/lm-eval-1", "lm_eval"), saved("out/lm-eval-2", "lm_eval")) == (first, bare)


@pytest.mark.parametrize("kind", ["checkpoint", "foreign adapter", "whole model"])
def test_each_kind_of_weights_is_compared_with_its_base(run, tiny, tasks, kind):
    if kind == "checkpoint":
        weights = run / "checkpoints/checkpoint-2"
    elif kind == "foreign adapter":
        weights = make_adapter(Path("adapter"), tiny())
    else:
        settings = table_settings(tiny(), train__steps=1, model__full_finetuning=True)
        weights = fastgrpo.train(output="whole", settings=settings).output
    result = fastgrpo.lm_eval([tasks / "choose.yaml"], weights, size=3, output="out")
    base, trained = (likelihoods(saved("out/lm-eval-1", name)["samples"]["choose"]) for name in ("base", "trained"))
    assert base != pytest.approx(trained, abs=0.01)
    assert str(weights.resolve()) in result.commands[1]


def test_a_dry_run_counts_without_a_model(cli, tasks, no_model):
    counted = json.loads(cli("eval", "--lm-eval", tasks, "--size", 30, "--dry-run", "--json").stdout)
    assert {name: task["n"] for name, task in counted["tasks"].items()} == {"choose": 24, "write": 24}
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_the_harnesss_own_tasks_and_local_groups(cli, run, tasks, tmp_path, monkeypatch):
    from lm_eval.tasks._index import TaskIndex

    folder = shutil.copytree(tasks, tmp_path / "grouped")
    write_task(folder, "again", CHOOSE)
    (folder / "both.yaml").write_text(GROUP)
    index = TaskIndex.build([Path(find_spec("lm_eval.tasks").origin).parent, folder])
    with patch.object(TaskIndex, "build", return_value=index) as build:  # once is slow enough
        result = fastgrpo.lm_eval(str(folder), run, size=5, output="out")
    assert build.call_args.args[0][1:] == [folder]
    assert {name: task.n for name, task in result.tasks.items()} == {"both": 10, "choose": 5, "again": 5, "write": 5}
    assert result.tasks["both"].metrics["acc,none"].gain.ci95

    monkeypatch.setattr(TaskIndex, "build", lambda *_: index)
    # A task that says it is unsafe, two that do not, and a group and a tag that hold one.
    unsafe = ["humaneval", "minerva_math_algebra", "score_robustness_math", "leaderboard", "math_word_problems"]
    reasons = {"gsm9k": "Did you mean 'gsm8k'", "gsm8k": "its data can be reached"}
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    for name, words in (reasons | dict.fromkeys(unsafe, "may run the model's output")).items():
        ended = cli("eval", "--adapter", run, "--lm-eval", name)
        assert (ended.returncode, words in ended.stderr) == (2, True), name


@pytest.mark.parametrize(
    "rest", [CHOOSE + "unsafe_code: true", WRITE.replace("scorer.", "runner."), WRITE.replace("letters", "code_eval")]
)
def test_a_task_that_runs_answers_is_refused_before_its_code_is_imported(cli, run, tmp_path, no_model, rest):
    Path("runner.py").write_text("open('imported', 'w')\ndef score(doc, answers):\n    return eval(answers[0])\n")
    ended = cli("eval", "--adapter", run, "--lm-eval", write_task(tmp_path, "runs", rest))
    assert (ended.returncode, "may run the model's output" in ended.stderr) == (2, True)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--lm-eval", "gone.yaml"], "there is no gone.yaml"),
        (["--lm-eval", "./empty"], "neither a .yaml file nor a folder with one"),
        (["--lm-eval", "other.yaml"], "is not a task of the harness"),
        (["--lm-eval", "no_data.yaml"], "rows.jsonl"),
        (["--lm-eval", "a,,b"], "with commas between them"),
        (["--lm-eval", "gsm8k", "--samples", 4], "Leave out --task, --suite and --samples"),
        (["--lm-eval", "gsm8k", "--set", "rollout.max_tokens=9"], "rollout.max_tokens does not apply"),
        (["--lm-eval", "gsm8k", "--size", 0], "at least 1"),
        (["--shots", 2], "go with --lm-eval"),
    ],
)
def test_mistakes(cli, run, tmp_path, no_model, arguments, words):
    Path("empty").mkdir()
    Path("other.yaml").write_text("train: {steps: 1}")
    write_task(tmp_path, "no_data", CHOOSE)
    ended = cli("eval", "--adapter", run, "--output", "out", *arguments)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert words in ended.stderr
    assert not Path("out").exists()


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setattr("fastgrpo.core.hardware.is_installed", lambda package: package != "lm_eval")
    with pytest.raises(fastgrpo.UserError, match="Install the lm-eval extra"):
        fastgrpo.lm_eval("gsm8k", run)


def test_only_a_mean_gets_an_interval_and_it_pairs_the_problems():
    def output(scores):
        samples = [{"doc_id": n, "filter": "none", "acc": each, "perplexity": -each} for n, each in enumerate(scores)]
        return {
            "results": {"t": {"acc,none": sum(scores) / 200, "perplexity,none": 7, "perplexity_stderr,none": "N/A"}},
            "samples": {"t": samples},
            "n-samples": {"t": {"original": 200, "effective": 200}},
        } | {key: {} for key in ("versions", "n-shot", "higher_is_better")}

    metrics = compare(output([1] * 100 + [0] * 100), output([1] * 110 + [0] * 90))["t"].metrics
    # Unpaired, 50% against 55% of 200 would reach from -5 to +15 points.
    assert metrics["acc,none"].gain.ci95 == pytest.approx((0.02, 0.085), abs=0.006)
    assert (metrics["perplexity,none"].gain.ci95, metrics["perplexity,none"].base.stderr) == (None, None)
