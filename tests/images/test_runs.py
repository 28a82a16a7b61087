"""Pictures through whole runs and every command."""

import io
import json
import re
import shutil

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText

import fastgrpo
from fastgrpo import UserError
from fastgrpo.config import yaml_files
from fastgrpo.core import imagefiles
from fastgrpo.core.pictures import Picture, pictures_of
from fastgrpo.core.textfiles import read_records
from fastgrpo.export import export_model
from fastgrpo.training.learner import Learner
from tests.resume.rig import Crash, During, crash, noisy, outcome, table_settings
from tests.samplers import watch_requests
from tests.vlms import NAMES, SIZE, noise, plain_answer, plain_processor, write_data

TOKENS = 6
KEEN = {"initializer_range": 0.15}  # a random model whose greedy answer depends on the picture


def settings(model, data, **more):
    own = {"task__data": str(data), "model__image_size": SIZE, "rollout__max_tokens": TOKENS, "train__steps": 4}
    return table_settings(model, **own | more)


def train(model, data, output, callbacks=(), **more):
    return fastgrpo.train("cpu", output=output, settings=settings(model, data, **more), callbacks=callbacks)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def run(vlm, data, tmp_path_factory):
    return train(vlm(**KEEN), data, tmp_path_factory.mktemp("run") / "run", eval__size=4).output


def pictures_on(page):
    return [Image.open(io.BytesIO(imagefiles.from_uri(uri))) for uri in re.findall(r'<img src="(data:[^"]+)"', page)]


@pytest.mark.parametrize("name", NAMES)
def test_the_adapter_and_its_export_answer_alike_in_plain_transformers(vlm, name, data, tmp_path):
    """The run's prompt has instructions and a template, which only the export knows of."""
    prompt = {"prompt__system": "Look.", "prompt__role": "user", "task__prompt_template": "Say: {{ question }}!"}
    model = vlm(name, **KEEN)
    run = train(model, data, tmp_path / "run", **prompt).output
    images = [[noise(seed, (96, 80))] for seed in range(8)] + [[noise(8), noise(9), noise(10)]]
    ours = fastgrpo.generate([{"question": "What?", "images": each} for each in images], run, base=True)
    answers = [line["completion"] for line in ours]
    assert len(set(answers)) > 1
    assert answers != [line["base_completion"] for line in ours]

    export_model(run, format="merged", output=tmp_path / "merged", precision="f16")
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged", dtype=torch.float32)
    processor = plain_processor(tmp_path / "merged")
    assert [plain_answer(merged, processor, "What?", each, TOKENS) for each in images] == answers

    bare = {"prompt.system": "Look.", "prompt.role": "user", "rollout.max_tokens": TOKENS}
    asked = [{"question": "Say: What?!", "images": each} for each in images]
    assert [
        line["completion"] for line in fastgrpo.generate(asked, model=tmp_path / "merged", settings=bare)
    ] == answers

    base = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    adapted, processor = PeftModel.from_pretrained(base, run), plain_processor(run, model)
    assert [plain_answer(adapted, processor, "Say: What?!", each, TOKENS, "Look.\n\n") for each in images] == answers


@pytest.mark.parametrize(
    "more",
    [
        {"rollout__max_lag": 2},
        {"rollout__steps_ahead": 3},
        {"train__updates_per_batch": 3},
        {"warm_start__steps": 2, "task__solution_column": "solution", "prompt__shots": 1},
    ],
    ids=lambda more: next(iter(more)),
)
def test_a_killed_run_resumes_bit_for_bit(vlm, data, more, tmp_path):
    model = vlm("qwen3_vl")
    whole = train(model, data, tmp_path / "whole", **more).output
    with pytest.raises(Crash):
        train(model, data, tmp_path / "killed", [During(3, crash)], **more)
    assert outcome(train(model, data, tmp_path / "killed", **more).output) == outcome(whole)


def test_a_warm_start_learns_from_its_pictures_and_resumes(vlm, data, tmp_path, monkeypatch):
    warm = {"warm_start__steps": 60, "warm_start__learning_rate": 0.005, "task__solution_column": "solution"}
    warm |= {"train__steps": 0, "train__save_every": 10, "task__answer_column": "answer", "lora__rank": 16}
    whole = train(vlm("gemma3", **KEEN), data, tmp_path / "whole", **warm).output
    taught = {example["prompt"] for example in read_records(whole / "examples.jsonl")}
    lines = fastgrpo.generate(data, whole)
    marks = ["".join(str(Picture.of(data.parent / file)) for file in line["images"]) for line in lines]
    seen = [line for line, own in zip(lines, marks, strict=True) if own and own + line["question"] in taught]
    assert len(seen) > 10
    assert [line["completion"][0] for line in seen] == [line["answer"] for line in seen]  # to equal questions

    step = Learner.step
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Learner, "step", lambda self, events: crash() if self.version == 15 else step(self, events))
        train(vlm("gemma3", **KEEN), data, tmp_path / "killed", **warm)
    assert outcome(train(vlm("gemma3", **KEEN), data, tmp_path / "killed", **warm).output) == outcome(whole)


def test_a_run_refuses_to_go_on_with_another_picture(vlm, data, tmp_path):
    own = shutil.copytree(data.parent, tmp_path / "data") / data.name
    train(vlm(), own, tmp_path / "run", train__steps=1)
    noise(99).save(own.parent / "pictures/0-0.png")
    with pytest.raises(UserError, match="has changed"):
        train(vlm(), own, tmp_path / "run")


def test_a_run_from_before_pictures_goes_on_without_them(tiny, data, tmp_path):
    text = {"task__prompt_column": "question", "model__image_size": None}
    whole = train(tiny(), data, tmp_path / "whole", task__image_column="", train__schedule="constant", **text).output
    train(tiny(), data, tmp_path / "run", task__image_column="", train__schedule="constant", train__steps=2, **text)
    stored = yaml_files.read_mapping(tmp_path / "run/config.yaml")
    del stored["task"]["image_column"], stored["model"]["image_size"]
    (tmp_path / "run/config.yaml").write_text(yaml_files.dump(stored))
    resumed = train(tiny(), data, tmp_path / "run", train__schedule="constant", **text).output
    assert outcome(resumed)["weights"] == outcome(whole)["weights"]

    new = [{"question": "What?", "image": noise(0)}]
    assert len(fastgrpo.generate(new, whole)) == 1  # its user chose text alone
    with pytest.raises(UserError, match="have pictures"):
        fastgrpo.generate(new, resumed)


def test_a_text_model_is_refused_before_it_loads(tiny, tmp_path):
    rows = [{"question": f"{row}?", "image": noise(0) if row == 150 else None} for row in range(300)]
    with pytest.raises(UserError, match=r"have pictures.*qwen2.*SmolVLM"):
        train(tiny(), None, tmp_path / "run", task__data=rows)
    assert not (tmp_path / "run/config.yaml").exists()


def test_rewards_get_images_and_plain_slots(vlm, data, tmp_path):
    seen = []

    def looks(prompts, images, completion_ids):
        seen.extend(zip(prompts, images, strict=True))
        return noisy(completion_ids)

    train(vlm(), data, tmp_path / "run", task__rewards=[looks])
    assert all(prompt.count("<image>") == len(images) for prompt, images in seen)
    assert {type(image) for _, images in seen for image in images} == {Image.Image}


def test_a_teacher_sees_the_pictures(vlm, data, tmp_path):
    """As its own teacher, the base model disagrees with itself only if it sees something else."""
    first = train(vlm(), data, tmp_path / "run", teacher__model=str(vlm()), train__steps=1).metrics[0]
    assert first["teacher_kl"] == pytest.approx(0, abs=1e-4)


def test_an_episode_keeps_its_picture(vlm, data, tmp_path):
    def reward(prompts, completion_ids):
        assert all("<image:" not in message["content"] for prompt in prompts for message in prompt)
        assert any("<image>" in prompt[-1]["content"] for prompt in prompts)
        return [sum(ids) % 7 for ids in completion_ids]

    more = {"task__tools": ["calculator"], "task__rewards": [reward], "model__max_seq_length": 2048}
    metrics = train(vlm("qwen3_vl"), data, tmp_path / "run", **more)
    assert max(line["sampler_gap"] for line in metrics.metrics) < 1e-4


def test_the_report_shows_each_samples_picture(run, cli, tmp_path):
    problems = [line for line in read_records(run / "eval_problems.jsonl") if line["policy"] == "base"]
    page = (run / "report.html").read_text()
    assert len(pictures_on(page)) == sum(line["question"].count("<image:") for line in problems) > 0
    assert "&lt;image:" not in page
    assert "img-src data:;" in page

    copy = shutil.copytree(run, tmp_path / "copy")  # without an evaluation, it shows rollouts
    (copy / "eval.json").unlink()
    assert cli("report", copy).returncode == 0
    page = (copy / "report.html").read_text()
    assert pictures_on(page)
    assert "&lt;image:" not in page

    log = copy / "rollouts.jsonl"
    log.write_text(log.read_text().replace("data:image/jpeg;base64,", "https://example.com/"))
    assert "rollouts.jsonl" in cli("report", copy).stderr


def test_eval_repeats_the_runs_own_answers(run):
    again = fastgrpo.evaluate(run)
    [saved] = (run / "evals").glob("*/eval_problems.jsonl")

    def completions(file):
        return [(line["question"], line["samples"][0]["completion"]) for line in read_records(file)]

    assert completions(saved) == completions(run / "eval_problems.jsonl")
    assert [task.training_overlap for task in again.tasks.values()] == [0]


def test_chat_and_generate(run, cli, tmp_path, monkeypatch):
    for seed in (0, 1):
        noise(seed).save(tmp_path / f"my {seed}.png")
    (tmp_path / "new.csv").write_text("question,image\nWhat?,my 0.png\nWhat?,my 1.png\n")
    lines = list(map(json.loads, cli("generate", tmp_path / "new.csv", "--adapter", run).stdout.splitlines()))
    assert [line["image"] for line in lines] == ["my 0.png", "my 1.png"]
    first, second = (line["completion"] for line in lines)
    assert first != second

    requests = []
    with fastgrpo.chat(run) as chat:
        assert chat.send("What?", images=noise(1)) == second
        watch_requests(monkeypatch, requests.append)
        chat.send("And?", images=[tmp_path / "my 0.png"])
        assert pictures_of(requests[-1].prompt) == [Picture.of(noise(1)), Picture.of(noise(0))]
        chat.reset()
        assert chat.send("What?", images=[tmp_path / "my 0.png"]) == first
        with pytest.raises(UserError, match="there is no file"):
            chat.send("What?", images="gone.png")

    typed = f"/image '{tmp_path}/my 1.png'\nWhat?\n/reset\n/image gone.png\nWhat?\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    ended = cli("chat", "--adapter", run)
    assert ended.stdout.startswith(second)
    assert "there is no file" in ended.stderr


def test_probe_and_the_dry_run(vlm, cli):
    flags = ["--task", "count_shapes", "--model", vlm(), "--set", f"model.image_size={SIZE}"]
    measured = json.loads(cli("probe", *flags, "--size", 2, "--set", "rollout.num_generations=2", "--json").stdout)
    assert [level["n"] for level in measured["levels"]] == [2] * 5
    assert "User:<image>How many" in cli("train", *flags, "--dry-run").stdout


def test_a_tokenizer_whose_template_is_for_text_alone(vlm, data, tmp_path):
    """As in Qwen2.5-VL's first release, only the processor's file knows of pictures."""
    model = shutil.copytree(vlm("qwen2_5_vl"), tmp_path / "model")
    template = model / "chat_template.jinja"
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    config = model / "tokenizer_config.json"
    for_text = "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": for_text}))
    found = outcome(train(model, data, tmp_path / "found").output)
    assert found["rollouts"] == outcome(train(vlm("qwen2_5_vl"), data, tmp_path / "usual").output)["rollouts"]


def test_an_adapter_on_the_tower_is_merged_too(vlm, data, tmp_path):
    run = train(vlm(**KEEN), data, tmp_path / "run", lora__targets=["attention", "vision"]).output
    answers = [line["completion"] for line in fastgrpo.generate([{"question": "A?", "image": noise(0)}], run)]
    export_model(run, format="merged", output=tmp_path / "merged")
    assert json.loads((tmp_path / "merged/config.json").read_text())["dtype"] == "float16"
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged", dtype=torch.float32)
    assert [plain_answer(merged, plain_processor(tmp_path / "merged"), "A?", [noise(0)], TOKENS)] == answers
    with pytest.raises(UserError, match="needs text layers"):
        train(vlm(), data, tmp_path / "alone", lora__targets=["vision"])


def test_a_column_of_another_name_in_every_command(vlm, cli, tmp_path):
    """The template's one column is the picture, so a typed question is not put in its place."""
    for row in range(8):
        noise(row).save(tmp_path / f"{row}.png")
    turns = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "x"}]
    lines = [{"scan": f"{row}.png", "messages": turns, "completion": "x"} for row in range(8)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (tmp_path / "wide.py").write_text("def wide(scan):\n    return [each.width for each in scan]\n")
    more = {"task__image_column": "scan", "task__prompt_template": "{{ scan }}What?", "train__steps": 1}
    more |= {"warm_start__steps": 1, "warm_start__episodes": str(tmp_path / "rows.jsonl")}
    more |= {"task__rewards": [f"{tmp_path}/wide.py:wide"], "task__accuracy_weight": 0}
    more |= {"task__tools": ["calculator"], "model__max_seq_length": 2048}
    run = train(vlm("qwen3_vl"), tmp_path / "rows.jsonl", tmp_path / "run", **more).output
    assert all(min(example["prompt_ids"]) < 0 for example in read_records(run / "examples.jsonl"))
    with fastgrpo.chat(run) as chat:
        chat.send("What?", images=noise(0))
        assert chat.messages[0]["content"] == f"{Picture.of(noise(0))}What?"
    assert "chain_sum" in fastgrpo.evaluate(run, task="chain_sum", size=1).tasks
    scored = cli("score", tmp_path / "rows.jsonl", "--config", run / "config.yaml")
    assert json.loads(scored.stdout.splitlines()[0])["rewards"]["wide"] == 48
