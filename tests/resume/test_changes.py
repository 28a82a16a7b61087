"""A command that is repeated after its data, its rewards or its folder have changed."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest

import fastgrpo
from fastgrpo import RunError, UserError
from fastgrpo.runs.folder import RunFolder
from fastgrpo.runs.weights import Weights
from tests.resume.rig import Crash, During, Steps, crash, files, interrupt, outcome
from tests.tiny import quick_settings

CODE = """
def varied(completion_ids): return [sum(ids) % 7 for ids in completion_ids]
def extract(text): return text[:1]
def match(answer, reference): return answer == reference
def transform(row): return {"note": "x"}
"""
TASK = {"data": "sums.csv", "answer_column": "answer", "rewards": ["mine.py:varied"]}
TASK |= {name: f"mine.py:{name}" for name in ("extract", "match", "transform")}


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.fixture
def project(tiny, tmp_path, monkeypatch):
    """Trains on files in the current folder, into outputs/sums."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("sums.csv").write_text("prompt,answer\n" + "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(20)))
    Path("mine.py").write_text(CODE)

    def run(*callbacks, task=TASK, output=None, restart=False, model=None, **more):
        small = {"rollout__prompts_per_step": 2, "rollout__num_generations": 2, "rollout__max_tokens": 3}
        settings = quick_settings(model or tiny(), **small | {"train__steps": 2, "eval__size": 2} | more)
        return fastgrpo.train(task=task, output=output, settings=settings, callbacks=callbacks, restart=restart)

    return run


RUN = RunFolder(Path("outputs/sums"))


@pytest.mark.parametrize("is_finished", [True, False])
def test_changed_answers_are_refused(project, is_finished):
    with pytest.raises(KeyboardInterrupt):
        project(During(1, interrupt))
    if is_finished:
        project()
    before = files(RUN.path)
    edit("sums.csv", "?,7\n", "?,8\n")
    with pytest.raises(UserError, match=r"data of sums has changed.*--restart"):
        project()
    assert files(RUN.path) == before


@pytest.mark.parametrize("is_released", [False, True])
def test_another_file_of_the_same_name_is_refused_and_a_copy_is_not(project, is_released):
    project()
    if is_released:
        edit(RUN.config, "digests:", "other:")
    for name in "ab":
        Path(name).mkdir()
        shutil.copy("sums.csv", name)
    edit("b/sums.csv", "?,7\n", "?,8\n")
    project(task=TASK | {"data": "a/sums.csv"})
    with pytest.raises(UserError, match=r"project/sums.csv.*project/b/sums.csv"):
        project(task=TASK | {"data": "b/sums.csv"}, output=RUN.path)


def test_changed_code_is_refused_on_a_finished_run(project):
    first, before = project(), files(RUN.path)
    edits = {
        "varied": ("% 7", "% 5"),
        "extract": (":1]", ":2]"),
        "match": ("==", "!="),
        "transform": ('"x"', '"x" * 1'),
    }
    for name, (old, new) in edits.items():
        Path("mine.py").write_text(CODE.replace(old, new))
        for steps in (2, 3):
            with pytest.raises(UserError, match=f"code of mine.py:{name} has changed.*--restart"):
                project(train__steps=steps)
    Path("mine.py").write_text("# A comment.\n\n" + CODE)
    assert project() == first
    assert files(RUN.path) == before


def test_a_mended_reward_resumes_and_is_announced_and_recorded(project, capfd):
    with pytest.raises(KeyboardInterrupt):
        project(During(1, interrupt))
    edit("mine.py", "sum(ids) % 7", "100")
    result = project()
    assert [line["reward/varied"] == 100 for line in result.metrics] == [False, True]
    assert "mine.py:varied has changed. Steps 1 to 1 used the old code" in capfd.readouterr().err
    project(train__steps=3)
    assert "has changed" not in capfd.readouterr().err
    assert RUN.provenance()["reward_changes"] == [{"after_step": 1, "functions": ["mine.py:varied"]}]
    assert "After step 1, the code of mine.py:varied changed." in RUN.report.read_text()


def test_a_reward_that_failed_in_the_final_evaluation_may_be_mended(project):
    late = "def late(prompts, trainer_state): return [1 / (2 - trainer_state.global_step)] * len(prompts)"
    Path("mine.py").write_text(CODE + late)
    task = TASK | {"rewards": ["mine.py:late"]}
    with pytest.raises(RunError, match="ZeroDivisionError"):
        project(task=task)
    edit("mine.py", "(2 - ", "(3 - ")
    assert project(steps := Steps(), task=task).evaluation.tasks["sums"].trained["reward/late"] == 1
    assert (steps.run, RUN.provenance()["reward_changes"][0]["after_step"]) == ([], 2)


def test_an_edited_lambda_is_a_changed_reward(project):
    with pytest.raises(KeyboardInterrupt):
        project(During(1, interrupt), task=TASK | {"rewards": [lambda prompts: [1] * len(prompts)]})
    result = project(task=TASK | {"rewards": [lambda prompts: [2] * len(prompts)]})
    assert [line["reward/lambda"] for line in result.metrics] == [1, 2]
    with pytest.raises(UserError, match="code of lambda has changed"):
        project(task=TASK | {"rewards": [lambda prompts: [3] * len(prompts)]})


def test_restart_sets_the_run_aside_and_leaves_other_files(project, cli):
    project()
    fastgrpo.evaluate(RUN.path)
    before = files(RUN.path)
    (RUN.path / "notes.txt").write_text("mine")
    edit("mine.py", "% 7", "% 5")
    with pytest.raises(UserError):
        project(restart=True, model="./no such model")
    assert not (RUN.path / "set-aside-1").exists()

    with pytest.raises(Crash):
        project(During(1, crash), restart=True, lora__rank=2)
    assert files(RUN.path / "set-aside-1") == before
    with pytest.raises(UserError, match="no adapter in outputs"):
        Weights.find(Path("outputs"))
    project(lora__rank=2)
    assert outcome(RUN.path) == outcome(project(output="fresh", lora__rank=2).output)

    assert cli("train", "--config", RUN.config, "--steps", 1, "--restart").returncode == 0
    assert outcome(RUN.path / "set-aside-2") == outcome(Path("fresh"))
    os.utime(RUN.path / "set-aside-1/adapter_config.json")
    assert Weights.find(Path("outputs")).path == RUN.path
    assert fastgrpo.evaluate(RUN.path / "set-aside-1").tasks["sums"].training_overlap == 0
    assert (RUN.path / "notes.txt").read_text() == "mine"


def test_restart_does_not_move_the_weights_that_it_starts_from(train, finished):
    for adapter in (finished, finished / "checkpoints/checkpoint-6"):
        settings = {"model.adapter": str(adapter)}
        with pytest.raises(UserError, match="which the new run starts from"):
            fastgrpo.train(finished / "config.yaml", output=finished, settings=settings, restart=True)


@pytest.mark.parametrize("beside_a_config", [False, True])
@pytest.mark.parametrize(
    "name",
    ["tokenizer.json", "adapter_model.safetensors", "README.md", "eval.json", "metrics.jsonl", "checkpoints/best/x"],
)
def test_a_folder_with_the_user_s_files_is_refused(train, output, undisturbed, name, beside_a_config):
    (output / name).parent.mkdir(parents=True)
    (output / name).write_text("mine")
    if beside_a_config:
        shutil.copy(undisturbed / "config.yaml", output)
    before = files(output)
    for restart in (False, True):
        with pytest.raises(UserError, match=f"already holds {name.removesuffix('/x')}"):
            fastgrpo.train(undisturbed / "config.yaml", output=output, restart=restart)
    assert files(output) == before


def test_a_copy_of_a_config_is_kept(output, undisturbed):
    output.mkdir()
    text = "# My notes.\n" + (undisturbed / "config.yaml").read_text()
    (output / "config.yaml").write_text(text)
    fastgrpo.train(output / "config.yaml", output=output)
    assert (output / "set-aside-1/config.yaml").read_text() == text
    assert outcome(output) == outcome(undisturbed)


def test_an_extension_keeps_what_the_user_wrote_or_edited(train, finished):
    train(train__steps=7)
    shutil.rmtree(finished / "set-aside-1")
    mine = ["README.md", "tokenizer_config.json", "adapter_config.json", "checkpoints/checkpoint-6/model.gguf"]
    for name in mine:
        with (finished / name).open("a") as file:
            file.write("\n \n")
    texts = {name: (finished / name).read_text() for name in mine}
    train(train__steps=10)
    assert (finished / "README.md").read_text() == texts.pop("README.md")
    assert {name: next(finished.glob(f"set-aside-*/{name}")).read_text() for name in texts} == texts
    assert not (finished / "checkpoints/checkpoint-6").exists()


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_run_whose_folder_is_renamed_stops_and_goes_on_there(train, output, undisturbed, tmp_path, is_replaced):
    def rename():
        output.rename(tmp_path / "renamed")
        if is_replaced:  # by a run in another process
            shutil.copytree(undisturbed, output)
            (output / ".lock").write_text((tmp_path / "renamed/.lock").read_text().replace(str(os.getpid()), "1"))

    with pytest.raises(RunError, match=r"moved, renamed or deleted.*--output"):
        train(During(4, rename))
    assert outcome(output) == outcome(undisturbed) if is_replaced else not output.exists()
    os.utime(tmp_path / "renamed/.lock", (0, 0))  # as if its lease had run out
    train(output=tmp_path / "renamed")
    assert outcome(tmp_path / "renamed") == outcome(undisturbed)


def test_a_moved_project_evaluates_and_extends_with_its_local_model(project, tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny(), "model")
    result = project(model="model")
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "moved"))
    assert fastgrpo.evaluate(RUN.path) == result.evaluation
    assert len(project(model="model", train__steps=3).metrics) == 3
    Path("sums.csv").rename("renamed.csv")
    with pytest.raises(UserError, match=r"sums.csv. If it has moved.*--set task.data="):
        fastgrpo.evaluate(RUN.path)
    assert fastgrpo.evaluate(RUN.path, settings={"task.data": "renamed.csv"}).tasks["renamed"].n == 2


def test_an_interrupted_evaluation_is_not_continued_after_a_change(project, monkeypatch, capfd):
    project()

    def start():
        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr("fastgrpo.evaluation.harness.summarise", lambda *_: crash())
            fastgrpo.evaluate(RUN.path)
        return len(list(RUN.evals.iterdir()))

    assert (start(), start()) == (1, 1)
    edit("mine.py", "% 7", "% 5")
    assert start() == 2
    assert "code of mine.py:varied has changed since the run" in capfd.readouterr().err
    edit("sums.csv", "?,7\n", "?,8\n")
    assert start() == 3
    assert "data of sums has changed since the run" in capfd.readouterr().err
    edit(RUN.path / "adapter_config.json", '"lora_alpha": ', '"lora_alpha": 1')
    assert start() == 4


def test_a_finished_run_is_evaluated_again_with_other_settings_and_keeps_the_earlier_figures(project):
    first = project()
    before = (first.output / "eval.json").read_bytes()
    assert project().evaluation == first.evaluation
    assert not list(first.output.glob("set-aside-*"))
    assert project(eval__size=3).evaluation.tasks["sums"].n == 3
    assert (first.output / "set-aside-1/eval.json").read_bytes() == before


def overlap(result):
    return {name: task.training_overlap for name, task in result.tasks.items()}


def test_overlap_follows_the_starting_adapter(project):
    everything = {"task": TASK | {"held_out": 0}, "eval__size": 0, "train__steps": 1, "rollout__prompts_per_step": 20}
    project(output="first", **everything)
    assert overlap(project(output="second", model__adapter="first").evaluation) == {"sums": 2}
    third = partial(project, output="third", model__adapter="second/checkpoints/checkpoint-2")
    assert overlap(third().evaluation) == {"sums": 2}

    project(output="first", restart=True, eval__size=0)  # this one trains on none of them, but is no ancestor
    assert overlap(fastgrpo.evaluate("third")) == {"sums": None}
    with pytest.raises(UserError, match="first have changed since the run in second"):
        project(output="second", model__adapter="first")
    assert overlap(project(output="clean", model__adapter="first").evaluation) == {"sums": 0}

    shutil.copytree("first", "foreign", ignore=shutil.ignore_patterns("config.yaml", "*.jsonl"))
    assert "may have seen these problems" in str(project(output="fourth", model__adapter="foreign").evaluation)


@pytest.mark.parametrize(
    ("template", "expected"),
    [("{{ prompt }} Hint: it is {{ answer }}.", 2), ("Add 1 to {{ answer | int - 1 }}.", None)],
)
def test_twins_in_a_mix_are_counted_or_said_to_be_unknown(project, template, expected):
    twin = {"data": "sums.csv", "label": "twin", "prompt_template": template, "held_out": 1, "weight": 100}
    result = project(task={"mix": [{"data": "sums.csv"}, twin]}, train__steps=1, rollout__prompts_per_step=19)
    assert overlap(result.evaluation)["sums"] == expected
