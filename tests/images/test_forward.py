"""With pictures, our log-probs, samples and gradients are those of transformers' plain forward pass."""

from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from fastgrpo import backends
from fastgrpo.backends import vision
from fastgrpo.backends.samplers import decode
from fastgrpo.config import load_config
from fastgrpo.core.pictures import Picture
from fastgrpo.core.records import Problem
from fastgrpo.rollouts import Renderer
from tests.gradients import nudge, relative_error, row_of
from tests.tiny import quick_settings
from tests.vlms import NAMES, SIZE, noise, plain_inputs, plain_logprobs, plain_processor

FIRST, SECOND, TALL = noise(1), noise(2), noise(3, (32, 64))
# Equal text with other pictures, one picture with other text, several, one twice, and none.
ASKED = [
    ("What?", [FIRST]),
    ("What?", [SECOND]),
    ("Where?", [FIRST]),
    ("What?", [FIRST, TALL]),
    ("What?", [TALL, TALL]),
    ("What?", []),
]
COMPLETIONS = [(35, 36, 37), (35, 39), (38, 36, 37, 34)]  # letters, which the tiny models can write
PATHS = {
    "one tree": {"train__micro_batch_tokens": 4096},
    "nested stems": {"train__micro_batch_tokens": 8},
    "checkpointed": {"train__micro_batch_tokens": 100, "model__gradient_checkpointing": True},
    "plain": {"model__attention": "eager"},
}


@contextmanager
def opened(model, **more):
    """A backend whose adapter has an effect, and the prompts of ASKED."""
    config = load_config("cpu", None, quick_settings(model, prompt__style="none", model__image_size=SIZE, **more))
    tokenizer = backends.load_tokenizer(config.model)
    renderer = Renderer(config, tokenizer)
    prompts = []
    for text, images in ASKED:
        pictures = tuple(map(Picture.of, images))
        prompts.append(renderer.render(Problem("", "".join(map(str, pictures)) + text, None, pictures=pictures)))
    with closing(backends.load_backend(config, tokenizer, trainable=True)) as backend:
        nudge(backend.trainable_parameters, 0.02 if config.model.full_finetuning else 0.05)
        yield backend, renderer, [prompt.ids for prompt in prompts]


def plain_copy(backend, base, folder):
    """The backend's weights in a model of their own, and each prompt's inputs, by transformers alone."""
    backend.save(folder)
    model = AutoModelForImageTextToText.from_pretrained(base if backend.has_adapter else folder, dtype=torch.float32)
    if backend.has_adapter:
        model = PeftModel.from_pretrained(model, folder, is_trainable=True)
    processor = plain_processor(folder, base)
    return model, [plain_inputs(processor, text, images) for text, images in ASKED]


def gradient(model):
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return torch.cat([found[name].flatten() for name in sorted(found)])


def assert_same_update(base, folder, **more):
    with opened(base, **more) as (backend, _, prompts):
        model, inputs = plain_copy(backend, base, folder)
        placeholder = backend.tokenizer.processor.placeholder
        for ids, own in zip(prompts, inputs, strict=True):
            assert [placeholder if token < 0 else token for token in ids] == own["input_ids"][0].tolist()

        rows = [row_of(prompt, completion) for prompt in prompts for completion in COMPLETIONS]
        weights = torch.linspace(-1, 2, len(rows))
        barred = backend.head.barred
        expected = [plain_logprobs(model, own, each, barred, 0.8) for own in inputs for each in COMPLETIONS]
        sum(weight * each.sum() for weight, each in zip(weights, expected, strict=True)).backward()
        assert (expected[0] - expected[3]).abs().max() > 0.01  # so the pictures count

        backend.model.train()
        for indices, logprobs in backend.logprobs(rows, 0.8):
            (logprobs.sum(1) * weights[indices]).sum().backward()
            for index, line in zip(indices, logprobs, strict=True):
                torch.testing.assert_close(line[: len(expected[index])], expected[index], atol=1e-4, rtol=0)
        assert relative_error(gradient(backend.model), gradient(model)) < 1e-4
        return backend.shares_prefixes, {name for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", NAMES)
def test_log_probs_and_gradient(vlm, name, path, tmp_path):
    shares_prefixes, trained = assert_same_update(vlm(name), tmp_path, **PATHS[path])
    assert shares_prefixes == (path != "plain")
    assert all(".language_model." in each or ".text_model." in each for each in trained)


@pytest.mark.parametrize("more", [{"lora__targets": ["attention", "vision"]}, {"model__full_finetuning": True}])
@pytest.mark.parametrize("name", NAMES)
def test_a_vision_tower_that_is_trained_gets_its_gradient(vlm, name, more, tmp_path):
    _, trained = assert_same_update(vlm(name), tmp_path, **more)
    assert any("vis" in each for each in trained)


def test_a_window_shorter_than_the_prompt(vlm, tmp_path):
    shares_prefixes, _ = assert_same_update(vlm("gemma3", sliding_window=8), tmp_path)
    assert not shares_prefixes


@pytest.mark.parametrize("path", ["one tree", "nested stems", "plain", "as on a GPU"])
@pytest.mark.parametrize("name", NAMES)
def test_samples_have_the_plain_log_probs(vlm, name, path, tmp_path, monkeypatch):
    if path == "as on a GPU":
        monkeypatch.setitem(decode.PASSES_PER_POLL, "cpu", 4)
    with opened(vlm(name), rollout__max_tokens=6, **PATHS.get(path, {})) as (backend, renderer, prompts):
        model, inputs = plain_copy(backend, vlm(name), tmp_path)
        groups = backend.sample(prompts, renderer.sampling(3, 0.8, 0))
        groups += backend.sample(prompts[-1:], renderer.sampling(3, 0.8, 0))  # Qwen's model remembers an offset
        for own, group in zip([*inputs, inputs[-1]], groups, strict=True):
            for each in group:
                expected = plain_logprobs(model, own, each.ids, backend.head.barred, 0.8)
                torch.testing.assert_close(torch.tensor(each.logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("path", ["one tree", "plain"])
@pytest.mark.parametrize("name", NAMES)
def test_a_picture_is_encoded_once_for_rollout_and_update(vlm, name, path, monkeypatch):
    with opened(vlm(name), **PATHS[path]) as (backend, renderer, prompts):
        passes = []
        backend.vision.tower[0].register_forward_hook(lambda *_: passes.append(1))
        groups = backend.sample(prompts, renderer.sampling(4, 1.0, 0))
        rows = [row_of(prompt, each.ids) for prompt, group in zip(prompts, groups, strict=True) for each in group]
        first = [logprobs.detach() for _, logprobs in backend.logprobs(rows, 1.0)]
        assert len(passes) == 3

        monkeypatch.setattr(vision, "_KEPT_BYTES", 0)  # features that had to be dropped come back the same
        again = [logprobs.detach() for _, logprobs in backend.logprobs(rows, 1.0)]
        assert len(passes) > 3
        assert all(map(torch.equal, first, again))


def test_the_tree_reads_a_picture_once_for_its_group(vlm):
    with opened(vlm(), **PATHS["one tree"]) as (backend, _, prompts):
        read = []
        backend.decoder.text_model.norm.register_forward_hook(lambda _, inputs, output: read.append(output.shape[1]))
        list(backend.logprobs([row_of(prompts[0], (token, 2)) for token in range(8)], 1.0))
        assert read == [len(prompts[0]) + 8]


@pytest.mark.parametrize("path", ["one tree", "plain"])
@pytest.mark.parametrize("name", NAMES)
def test_image_tokens_are_never_sampled(vlm, name, path):
    with opened(vlm(name), **PATHS[path]) as (backend, renderer, prompts):
        barred = backend.tokenizer.image_ids
        assert backend.tokenizer.processor.placeholder in barred
        sampling = replace(renderer.sampling(16, 50.0, 0), max_tokens=32)  # so hot that every token is as likely
        drawn = {token for group in backend.sample(prompts, sampling) for each in group for token in each.ids}
        assert len(drawn) > 250
        assert drawn.isdisjoint(barred)


@pytest.mark.parametrize("name", NAMES)
def test_text_cannot_pass_for_a_picture(vlm, name):
    with opened(vlm(name)) as (backend, renderer, prompts):
        spelled = backend.tokenizer.pretrained.decode(backend.tokenizer.image_ids) + str(Picture.of(SECOND))
        picture = Picture.of(FIRST)
        for problem in (Problem("", spelled, None), Problem("", f"{picture}{spelled}", None, pictures=(picture,))):
            prompt = renderer.render(problem)
            expected = prompts[0] if problem.pictures else ()
            assert own_tokens(prompt.ids, backend) == own_tokens(expected, backend)
            assert not own_tokens(renderer.encode(prompt, spelled), backend)


def own_tokens(ids, backend):
    return [token for token in ids if token < 0 or token in backend.tokenizer.image_ids]
