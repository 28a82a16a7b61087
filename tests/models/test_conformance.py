"""Every supported family, against plain transformers and PEFT."""

import logging
from contextlib import closing
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from fastgrpo import backends
from fastgrpo.commands.doctor.memory import count_parameters
from fastgrpo.config import load_config
from fastgrpo.core.records import Problem
from fastgrpo.export import export_model
from fastgrpo.rollouts.prompts import Renderer
from tests.gradients import nudge, row_of
from tests.models.families import FAMILIES, table

PROMPTS = [tuple(range(10, 30)), (*range(10, 22), 7, 8, 9), (40, 41, 42)]


@pytest.fixture(scope="module", params=FAMILIES.values(), ids=[each.architecture for each in FAMILIES.values()])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def base(family, tmp_path_factory):
    return family.save(tmp_path_factory.mktemp(family.architecture))


@pytest.fixture(scope="module")
def backend(base):
    """With an adapter that changes the model's output."""
    config = configure(base)
    with closing(backends.load_backend(config, backends.load_tokenizer(config.model), trainable=True)) as backend:
        nudge(backend.trainable_parameters, 0.05)
        yield backend


@pytest.fixture(scope="module")
def adapter(backend, tmp_path_factory):
    backend.save(folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture(scope="module")
def plain(family, base, adapter):
    """Our adapter, opened by plain PEFT on the class that the checkpoint names."""
    return PeftModel.from_pretrained(eager(family, base), adapter, is_trainable=True).eval()


def configure(base, style="none"):
    settings = {"model.name": str(base), "lora.rank": 4, "lora.alpha": 8, "rollout.max_tokens": 10}
    return load_config("cpu", None, settings | {"prompt.style": style, "prompt.system": "Be brief."})


def eager(family, folder):
    return family.loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def logprobs(model, prompt, completion):
    logits = model(input_ids=torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion)), completion]


@pytest.mark.parametrize("style", ["think", "answer", "none"])
def test_the_prompt_is_well_formed(family, base, backend, style, caplog):
    renderer, problem = Renderer(configure(base, style), backend.tokenizer), Problem("sums", "What is 1+1?", "2")
    text, prompt = renderer.text(problem), renderer.render(problem)
    ending = family.endings.get(style, "<answer>" if style == "answer" else "")
    assert text.endswith(family.reply + ending)
    assert prompt.opening == next((tag for tag in ("<answer>", "<think>") if ending.rstrip().endswith(tag)), "")
    assert text.count("Be brief.") == text.count("What is 1+1?") == 1
    assert prompt.ids.count(backend.tokenizer.pretrained.bos_token_id) == text.count("<s>") <= 1
    assert not caplog.text


@pytest.mark.parametrize(
    ("style", "text"),
    [("think", "<think>1 + 1</think>\n<answer>2</answer>"), ("answer", "<answer>2</answer>"), ("none", "2")],
)
def test_a_worked_example_reads_back_and_stops_at_its_end(base, backend, style, text):
    renderer = Renderer(configure(base, style), backend.tokenizer)
    prompt, sampling = renderer.render(Problem("sums", "What is 1+1?", "2")), renderer.sampling(1, 0, seed=0)
    ids = renderer.encode(prompt, text)
    empty_thought = "<think>\n</think>\n" if style == "none" and prompt.opening else ""
    assert prompt.opening + renderer.decode(ids) == empty_thought + text
    assert backend.tokenizer.has_stopped(ids, sampling)


def test_logprobs_and_gradients_equal_eager_transformers(family, base, backend, plain):
    assert backend.shares_prefixes == family.shares_prompts
    groups = backend.sample(PROMPTS, Renderer(configure(base), backend.tokenizer).sampling(2, 1.0, seed=0))
    samples = [(prompt, completion) for prompt, group in zip(PROMPTS, groups, strict=True) for completion in group]
    expected = [logprobs(plain, prompt, completion.ids) for prompt, completion in samples]
    for rows, batch in backend.logprobs([row_of(prompt, completion.ids) for prompt, completion in samples], 1.0):
        batch.sum().backward()
        for row, found in zip(rows, batch, strict=True):
            sampled = torch.tensor(samples[row][1].logprobs)
            torch.testing.assert_close(found[: len(sampled)], expected[row], atol=1e-3, rtol=0)
            torch.testing.assert_close(sampled, expected[row], atol=1e-3, rtol=0)
    torch.cat(expected).sum().backward()
    theirs = [parameter.grad for parameter in plain.parameters() if parameter.requires_grad]
    for parameter, gradient in zip(backend.trainable_parameters, theirs, strict=True):
        assert (parameter.grad - gradient).norm() < 0.01 * gradient.norm()


def test_sampling_stops_where_generate_does(base, backend, plain):
    prompts = [*PROMPTS, *((50, first) for first in range(60, 65))]
    groups = backend.sample(prompts, Renderer(configure(base), backend.tokenizer).sampling(1, 0, seed=0))
    for prompt, (completion,) in zip(prompts, groups, strict=True):
        ids = torch.tensor([prompt])
        generated = plain.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=10)
        assert list(completion.ids) == generated[0, len(prompt) :].tolist()
    assert not all(completion.truncated for (completion,) in groups)


def test_the_default_adapter_suits_the_architecture_and_the_dry_run_counts_it(family, base, backend, caplog):
    adapted = [name for name, module in backend.model.named_modules() if hasattr(module, "lora_A")]
    assert {name.rpartition(".")[2] for name in adapted} == set(family.adapted.split())
    assert not [name for name in adapted if "vis" in name]
    with caplog.at_level(logging.INFO, "fastgrpo"):
        size = count_parameters(configure(base))
    assert size.trainable == sum(parameter.numel() for parameter in backend.trainable_parameters)
    assert size.weights + size.trainable == backend.model.num_parameters()
    assert ("leaves out" in caplog.text) == bool(family.left_out)
    assert all(part in caplog.text for part in family.left_out.split(", "))
    assert ("vision" in caplog.text) == bool(family.vision)


@torch.no_grad()
def test_the_adapter_and_the_merged_export_reload(family, base, adapter, plain, tmp_path):
    prompt, completion = PROMPTS[0], PROMPTS[1]
    expected = logprobs(plain, prompt, completion)
    with plain.disable_adapter():
        effect = (logprobs(plain, prompt, completion) - expected).norm()
    plain.save_pretrained(tmp_path / "theirs")
    config = configure(base)
    tokenizer = backends.load_tokenizer(config.model)
    with closing(backends.load_backend(config, tokenizer, adapter=tmp_path / "theirs")) as ours:
        ((_, found),) = ours.logprobs([row_of(prompt, completion)], 1.0)
    assert (found[0] - expected).norm() < 0.01 * effect

    export_model(adapter, format="merged", precision="f16", output=tmp_path / "merged")
    merged = eager(family, tmp_path / "merged")
    assert (logprobs(merged, prompt, completion) - expected).norm() < 0.1 * effect
    assert set(merged.generation_config.eos_token_id) == tokenizer.stop_ids
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == tokenizer.pretrained.chat_template


def test_the_docs_list_these_families():
    assert table() + "\n\n" in (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")


def test_bfloat16_products_only_round(base, adapter, plain):
    config = configure(base).updated("model", dtype="bfloat16-mixed")
    tokenizer = backends.load_tokenizer(config.model)
    with closing(backends.load_backend(config, tokenizer, adapter=adapter, trainable=True)) as mixed:
        [[completion]] = mixed.sample(PROMPTS[:1], Renderer(config, tokenizer).sampling(1, 1.0, seed=0))
        expected = logprobs(plain, PROMPTS[0], completion.ids).detach()
        for _, found in mixed.logprobs([row_of(PROMPTS[0], completion.ids)], 1.0):
            found.sum().backward()
        assert any(parameter.grad is not None and parameter.grad.any() for parameter in mixed.trainable_parameters)
    for each in (found[0], torch.tensor(completion.logprobs)):
        assert 0 < (each - expected).abs().median() < 0.1
