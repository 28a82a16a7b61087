from types import SimpleNamespace

import pytest
from tokenizers.processors import TemplateProcessing

from fastgrpo import backends
from fastgrpo.compat.rollouts import ScriptRenderer
from fastgrpo.config import load_config
from fastgrpo.core.errors import UserError
from fastgrpo.core.records import Problem
from fastgrpo.rollouts.prompts import Renderer
from tests.tiny import make_tokenizer, quick_settings, real_template

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
PROBLEM = Problem("sums", "1+1", "2")


def renderer(template=TURNS, limit=None, settings=None, **prompt):
    pretrained = make_tokenizer()
    pretrained.chat_template = template
    pretrained.backend_tokenizer.post_processor = TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", pretrained.pad_token_id)]
    )
    config = load_config({"prompt": {"style": "none", "system": "Be brief."} | prompt}, settings=settings)
    tokenizer = SimpleNamespace(
        pretrained=pretrained, max_positions=limit, stop_texts=(), image_ids=[], decode=pretrained.decode
    )
    return Renderer(config, tokenizer)


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ({}, "[system]Be brief.[user]1+1[assistant]"),
        ({"role": "developer"}, "[developer]Be brief.[user]1+1[assistant]"),
        ({"role": "user"}, "[user]Be brief.\n\n1+1[assistant]"),
        ({"system": ""}, "[user]1+1[assistant]"),
        ({"system": None}, "[user]1+1[assistant]"),
        ({"style": "answer"}, "[system]Be brief.[user]1+1[assistant]<answer>"),
        ({"system": "", "chat_template": False}, "1+1"),
        ({"style": "answer", "chat_template": False}, "Be brief.\n\n1+1\n\n<answer>"),
    ],
)
def test_text(prompt, text):
    assert renderer(**prompt).text(PROBLEM) == text


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        ({"system": None}, "[system]S[user]A"),
        ({}, "[system]S\n\nBe brief.[user]A"),
        ({"role": "user"}, "[system]S[user]Be brief.\n\nA"),
    ],
)
def test_a_conversation_keeps_its_turns(prompt, start):
    turns = [("system", "S"), ("user", "A"), ("assistant", "B"), ("user", "C")]
    problem = Problem("chat", "C", None, messages=tuple({"role": r, "content": c} for r, c in turns))
    chat = renderer(**prompt)
    assert [chat.text(problem), chat.text(problem)] == [f"{start}[assistant]B[user]C[assistant]"] * 2


@pytest.mark.parametrize("template", ["<|endoftext|>" + TURNS, None])
def test_there_is_one_bos_with_a_template_or_without(template):
    ids, bos = renderer(template).render(PROBLEM).ids, make_tokenizer().pad_token_id
    assert (ids[0], ids.count(bos)) == (bos, 1)


def test_a_template_that_opens_the_thinking():
    template = TURNS + "<think>{{ '\\n' }}"
    assert [renderer(template, style=style).render(PROBLEM).opening for style in ("think", "none")] == ["<think>"] * 2
    assert renderer(style="think").render(PROBLEM).opening == ""
    assert renderer(template, style="answer").text(PROBLEM).endswith("<think>\n\n</think>\n<answer>")


@pytest.mark.parametrize("refusal", ["{{ raise_exception('no system role') if messages[1] }}", ""])
def test_a_template_that_refuses_or_drops_the_instructions(refusal):
    template = refusal + "{{ messages[-1].content }}"
    assert renderer(template).text(PROBLEM) == "Be brief.\n\n1+1"
    with pytest.raises(UserError, match=r"Try another prompt\.role"):
        renderer(template, role="developer").text(PROBLEM)


def test_a_template_that_drops_the_question():
    with pytest.raises(UserError, match=r"prompt\.chat_template=false"):
        renderer("{% for m in messages %}{{ m.role }}{% endfor %}")


def test_a_template_that_takes_only_parts():
    assert "User: 1+1<end_of_utterance>" in renderer(real_template("smolvlm")).text(PROBLEM)


def test_a_closed_think_block_is_opened_unless_the_user_closed_it(caplog):
    template = real_template("qwen3_5_nothink")
    assert renderer(template, style="think").text(PROBLEM).endswith("assistant\n<think>\n")
    assert not caplog.text
    closed = renderer(template, style="think", template_args={"enable_thinking": False})
    assert closed.render(PROBLEM).opening == ""
    assert "prompt.style=answer" in caplog.text


@pytest.mark.parametrize(
    ("template", "said", "read"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>final<|message|>2",
            "<think>Add.</think>2",
        ),
        ("gptoss", "<|channel|>final<|message|>2", "2"),
        ("gemma4", "<|channel>thought\nAdd.<channel|>2", "<think>Add.</think>2"),
        ("qwen3", "[THINK]2", "[THINK]2"),
    ],
)
def test_reasoning_is_read_in_the_familys_own_spelling(template, said, read):
    chat = renderer(real_template(template))
    assert chat.decode(make_tokenizer().encode(said)) == read


def test_a_reply_header_that_we_cannot_read_is_written_for_the_model():
    assert renderer(real_template("muse_glimmer")).text(PROBLEM).endswith("assistant to=user<|message|>")


def test_long_prompts_are_left_out_until_they_are_the_most():
    long, settings = Problem("sums", "1" * 100, "1"), {"model.max_seq_length": 64, "rollout.max_tokens": 16}
    short_context = renderer(settings=settings)
    assert [prompt.problem for prompt in short_context.render_fitting([long, PROBLEM])] == [PROBLEM]
    with pytest.raises(UserError, match=r"Set model\.max_seq_length=150,"):
        short_context.render_fitting([long, long, PROBLEM])
    assert renderer(settings=settings | {"model.max_seq_length": 150}).render_fitting([long])
    with pytest.raises(UserError, match="this model's limit"):
        renderer(limit=64).render_fitting([long])


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ({}, "[system]Be brief.[user]2+2[assistant]It is 4[user]1+1[assistant]"),
        ({"role": "user"}, "[user]Be brief.\n\n2+2[assistant]It is 4[user]1+1[assistant]"),
        ({"chat_template": False}, "Be brief.\n\n2+2\n\nIt is 4\n\n1+1\n\n"),
    ],
)
def test_shots_are_earlier_turns(prompt, text):
    shot = Problem("sums", "2+2", "4", solution="It is 4")
    assert renderer(**prompt).text(Problem("sums", "1+1", "2", shots=(shot,))) == text


def test_template_args_reach_a_real_template(caplog):
    template = real_template("qwen3")
    assert renderer(template).text(PROBLEM).endswith("assistant\n")
    settings = {"prompt.template_args.enable_thinking": False}
    assert renderer(template, settings=settings).text(PROBLEM).endswith("<think>\n\n</think>\n\n")
    assert not caplog.text
    renderer(template, settings=settings | {"prompt.template_args.thinking": False})
    assert "prompt.template_args.thinking has no effect" in caplog.text
    with pytest.raises(UserError, match=r"prompt\.template_args"):
        renderer(template, template_args={"tokenize": True}).text(PROBLEM)


@pytest.mark.parametrize(("template", "day"), [("llama3_2", "26 Jul 2024"), ("gptoss", "2024-07-26")])
def test_a_template_that_reads_the_clock_is_always_told_the_same_day(template, day):
    chat = renderer(real_template(template))
    assert day in chat.text(PROBLEM)
    script = ScriptRenderer(chat.config, chat._tokenizer)
    assert day in chat.decode(script.render(Problem("", "", None, messages=PROBLEM.chat)).ids)


def test_the_text_ends_at_a_stop_in_the_middle_of_a_token(tiny):
    config = load_config(settings=quick_settings(tiny(), rollout__stop=["</ans"]))
    renderer = Renderer(config, tokenizer := backends.load_tokenizer(config.model))
    assert renderer.decode(tuple(tokenizer.pretrained.encode("3</answer>4", add_special_tokens=False))) == "3</ans"
