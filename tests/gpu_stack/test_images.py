"""Pictures under the real Unsloth and vLLM. Unsloth rewrites a family's classes, so each gets a process of its own."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fastgrpo
from fastgrpo.config import load_config
from fastgrpo.core.pictures import Picture
from fastgrpo.core.records import Problem
from fastgrpo.rollouts import Renderer
from tests import gradients, vlms
from tests.gpu_stack import fresh, runs
from tests.gpu_stack.runs import ROUNDING, on
from tests.images.test_forward import ASKED, COMPLETIONS
from tests.resume.rig import During, outcome

IN_4BIT = {"model__load_in_4bit": True, "model__image_size": vlms.SIZE}


def prompts_of(backend, model):
    renderer = Renderer(load_config("gpu", None, runs.settings(model, prompt__style="none")), backend.tokenizer)
    prompts = []
    for text, images in ASKED:
        pictures = tuple(map(Picture.of, images))
        prompts.append(renderer.render(Problem("", "".join(map(str, pictures)) + text, None, pictures=pictures)).ids)
    return prompts


def logprobs(backend, rows):
    found = [None] * len(rows)
    for indices, table in backend.logprobs(rows, 0.8):
        if table.requires_grad:
            table.sum().backward()
        for index, line in zip(indices, table.detach().float().cpu(), strict=True):
            found[index] = line[: len(rows[index].targets)]
    return torch.cat(found)


def gradient(backend):
    return torch.cat([each.grad.float().flatten().cpu() for each in backend.trainable_parameters])


def save_all(folder):
    for name in vlms.NAMES:
        save_portable(vlms.make_vlm(Path(folder, name), name))


@pytest.fixture(scope="module")
def models(plain_environment, tmp_path_factory):
    """A folder with each family's model, and an adapter with what it gives on the portable backend."""
    folder = tmp_path_factory.mktemp("vlms")
    fresh.run(save_all, folder, environment=plain_environment, backend="portable")
    return folder


def save_portable(model):
    with runs.open_backend(model, model__backend="portable", model__dtype="float32", **IN_4BIT) as backend:
        gradients.nudge(backend.trainable_parameters, 0.05)
        rows = [gradients.row_of(prompt, each) for prompt in prompts_of(backend, model) for each in COMPLETIONS]
        torch.save((logprobs(backend, rows), gradient(backend)), model / "expected.pt")
        backend.save(model / "adapter")


def check_unsloth(folder, vllm):
    model = Path(folder)
    expected, expected_gradient = torch.load(model / "expected.pt")
    with runs.open_backend(model, model / "adapter", model__vllm=vllm, **IN_4BIT) as backend:
        assert bool(backend.engine) == (vllm == "true")
        assert not any("4bit" in type(each).__name__ for part in backend.vision.tower for each in part.modules())
        prompts = prompts_of(backend, model)
        rows = [gradients.row_of(prompt, each) for prompt in prompts for each in COMPLETIONS]
        assert (logprobs(backend, rows) - expected).abs().mean() < ROUNDING / 3
        assert gradients.relative_error(gradient(backend), expected_gradient) < 0.1

        sampling = replace(runs.sampling(backend), max_tokens=6)
        groups = backend.sample(prompts, sampling)

        @torch.no_grad()
        def gap(prompt, group):
            sampled = torch.tensor([value for each in group for value in each.logprobs])
            return (logprobs(backend, [gradients.row_of(prompt, each.ids) for each in group]) - sampled).abs().mean()

        gaps = list(map(gap, prompts, groups))
        assert max(gaps) < ROUNDING / 3
        assert gap(prompts[0], groups[1]) > 3 * gaps[1]  # equal text, so a cache that ignored pictures would show here

        hot = backend.sample(prompts[:1], replace(sampling, samples=32, max_tokens=16, temperature=2.0))
        assert set(backend.head.barred).isdisjoint(token for each in hot[0] for token in each.ids)


@on("l4")
@pytest.mark.parametrize(("name", "vllm"), [*((name, "true") for name in vlms.NAMES), ("idefics3", "false")])
def test_both_sides_agree_with_the_portable_backend(models, name, vllm, card_environment):
    fresh.run(check_unsloth, models / name, vllm, environment=card_environment)


def train(model, data, output, last_step="99"):
    more = {"task__data": data, "model__image_size": vlms.SIZE, "task__rewards": [letters], "prompt__style": "none"}
    settings = runs.settings(model, train__steps=4, train__save_every=2, rollout__max_lag=1, eval__size=2, **more)
    kill = During(int(last_step), lambda: os.kill(os.getpid(), signal.SIGKILL))
    fastgrpo.train("gpu", output=output, settings=settings, callbacks=[kill])


def letters(completions):
    return [sum(map(str.isupper, text)) for text in completions]


def check_export(run, folder):
    """Here torchvision is installed, so this is all that a user of transformers types."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from fastgrpo.export import export_model

    export_model(run, format="merged", output=folder, precision="f16")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    rows = [{"question": "What?", "image": vlms.noise(seed, (96, 96))} for seed in range(4)]
    settings = {"model.backend": "portable", "model.dtype": "float32", "model.load_in_4bit": False}
    ours = [
        line["completion"]
        for line in fastgrpo.generate(rows, model=folder, task=Path(run, "config.yaml"), settings=settings)
    ]
    for source in (folder, run):
        processor = AutoProcessor.from_pretrained(source)
        assert [vlms.plain_answer(model, processor, "What?", [row["image"]], runs.MAX_TOKENS) for row in rows] == ours


@on("t4")
def test_a_4bit_run_learns_resumes_after_a_kill_and_exports(models, card_environment, real_gpu, tmp_path):
    model, data = models / "qwen2_5_vl", vlms.write_data(tmp_path / "data")
    fresh.run(train, model, data, tmp_path / "whole", environment=card_environment)
    runs.assert_rollouts_follow_the_weights(tmp_path / "whole")
    assert "<img" in (tmp_path / "whole/report.html").read_text()

    fresh.run(train, model, data, tmp_path / "run", "4", environment=card_environment, status=-signal.SIGKILL)
    assert [json.loads(line)["step"] for line in (tmp_path / "run/metrics.jsonl").open()] == [1, 2, 3]
    fresh.run(train, model, data, tmp_path / "run", environment=card_environment)
    if not real_gpu:  # a card's kernels add in any order
        assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")
    fresh.run(check_export, tmp_path / "run", tmp_path / "merged", environment=card_environment, backend="portable")
