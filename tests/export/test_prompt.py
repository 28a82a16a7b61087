"""An export turns a bare question into the prompt that its run trained with."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import fastgrpo
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.config import load_config
from fastgrpo.core.records import Problem
from fastgrpo.core.textfiles import append_records
from fastgrpo.export import export_model
from fastgrpo.export.modelfile import modelfile
from fastgrpo.export.prompt import RunPrompt
from fastgrpo.export.template import keep_prompt, render
from fastgrpo.problems.episodes.tools import schemas
from fastgrpo.problems.frames import Frame
from fastgrpo.rollouts.prompts import Renderer
from fastgrpo.rollouts.templates import EXPORT_END
from tests.episodes.plays import add
from tests.export.llama_cpp import llama_server, needs_llama_cpp
from tests.export.test_export import as_run
from tests.tiny import quick_settings, real_template

PROBLEM, ASKED = Problem("", "2 + 2?", None), [{"role": "user", "content": "2 + 2?"}]
TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_2", "gemma", "gemma3", "gemma4", "phi3_5", "lfm2", "gptoss"]
PROMPTS = [
    {"style": "answer"},
    {"style": "think"},
    {"style": "answer", "system": 'Say "{{ 1 }}" \\ naïvely.\n', "template_args": {"enable_thinking": False}},
    {"style": "none", "system": "Be brief.", "role": "user"},
    {"style": "answer", "chat_template": False},
]
SHOP = {"role": "system", "content": 'You run a "shop".'}
SHOTS = (Problem("", "Q: 1 + 1? (1 + 1?)", "2", solution="<answer>2</answer>"),)
FRAME, AROUND = Frame((SHOP,), SHOTS), ("Q: ", " (", ")")
POSED = Problem("", "", None, messages=(SHOP, {"role": "user", "content": "Q: 2 + 2? (2 + 2?)"}), shots=SHOTS)


def config_of(prompt):
    return load_config(settings={f"prompt.{key}": value for key, value in prompt.items()})


@pytest.fixture
def with_template(family):
    def tokenizer(name):
        made = Tokenizer(str(family()[0]))
        made.pretrained.chat_template = name and real_template(name)
        return made

    return tokenizer


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_template_gives_the_run_s_prompt_and_does_not_change_later_runs(with_template, name):
    original, exported = with_template(name), with_template(name)
    configs = list(map(config_of, PROMPTS))
    expected = [Renderer(config, original).text(PROBLEM) for config in configs]
    for config, prompt in zip(configs, expected, strict=True):  # each on the export of the one before
        assert Renderer(config, exported).text(PROBLEM) == prompt
        keep_prompt(exported, RunPrompt(config))
        assert render(exported.pretrained, ASKED) == prompt


def test_the_name_of_a_template_argument_is_no_code(with_template):
    tokenizer = with_template("qwen2_5")
    keep_prompt(tokenizer, RunPrompt(config_of({"template_args": {"x = 1 %}{{ 7 * 7 }}{% set y": 1}})))
    assert "49" not in render(tokenizer.pretrained, ASKED)


def test_any_instructions_stay_text(with_template):
    tokenizer = with_template("qwen2_5")
    own = tokenizer.pretrained.chat_template

    @given(
        st.lists(
            st.sampled_from(["{{", "%}", "{#", "#}", '"', "\\", "\r\n", "%s", EXPORT_END]) | st.text(max_size=3),
            max_size=6,
        )
    )
    def check(pieces):
        tokenizer.pretrained.chat_template = own
        config = config_of({"style": "none"}).updated("prompt", system=f"a{''.join(pieces)}")
        keep_prompt(tokenizer, RunPrompt(config))
        assert render(tokenizer.pretrained, ASKED) == Renderer(config, tokenizer).text(PROBLEM)

    check()


@pytest.mark.parametrize("name", [*TEMPLATES, None])
def test_the_template_holds_the_data_s_system_message_the_shots_and_the_prompt_template(with_template, name):
    original, exported = with_template(name), with_template(name)
    own = {"role": "system", "content": "Be long."}
    parts = [{"role": "user", "content": [{"type": "text", "text": "2 + 2?"}]}]
    for config in map(config_of, PROMPTS[::2] + PROMPTS[3:4]):
        keep_prompt(exported, RunPrompt(config, FRAME, AROUND))
        for messages, posed in [
            (ASKED, POSED),
            (parts, POSED),
            ([own, *ASKED], replace(POSED, messages=(own, POSED.chat[1]))),
        ]:
            ids = exported.pretrained.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert tuple(ids) == Renderer(config, original).render(posed).ids
        assert Renderer(config, exported).render(PROBLEM) == Renderer(config, original).render(PROBLEM)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_2", "gemma3"])
def test_the_template_shows_the_run_s_tools_unless_a_request_has_its_own(with_template, name):
    config, tools = load_config(task={"tools": [add]}), schemas({"add": add})
    expected = Renderer(config, with_template(name)).text(replace(PROBLEM, tools=tools))
    keep_prompt(tokenizer := with_template(name), RunPrompt(config, Frame(tools=tools)))
    assert render(tokenizer.pretrained, ASKED) == expected
    other = [{"type": "function", "function": tools[0]["function"] | {"description": "Another."}}]
    assert "Add two numbers" not in tokenizer.pretrained.apply_chat_template(ASKED, tools=other, tokenize=False)


def as_ollama(recipe, question, system=""):
    """What the Modelfile's TEMPLATE makes of one question."""
    template = recipe.partition('TEMPLATE """')[2].partition('"""')[0]
    given = re.search(r"(?s)if \.System }}(.*?){{ else }}(.*?){{ end }}", template)
    turn = re.search(r'(?s)"user" }}(.*?){{ if \$last }}(.*?){{ else }}', template)
    text = given[1 if system else 2] + turn[1] + turn[2]
    text = text.replace("{{ .System }}", system).replace("{{ .Content }}", question)
    return re.sub(r'{{ "\\x(..)" }}', lambda found: chr(int(found[1], 16)), text)


@pytest.mark.parametrize("name", ["qwen2_5", "gemma", "llama3_2", None])
@pytest.mark.parametrize("prompt", [PROMPTS[1], PROMPTS[3]])
def test_the_modelfile_gives_the_run_s_prompt_and_stops(with_template, name, prompt):
    config = config_of(prompt).updated("rollout", stop=["END"])
    renderer = Renderer(config, with_template(name))
    keep_prompt(tokenizer := with_template(name), RunPrompt(config, FRAME, AROUND))
    recipe = modelfile("my model.gguf", tokenizer, config)
    assert recipe.startswith('FROM "./my model.gguf"\n')
    assert as_ollama(recipe, "2 + 2?") == renderer.text(POSED)
    own = replace(POSED, messages=(SHOP | {"content": "Be long."}, POSED.chat[1]))
    assert as_ollama(recipe, "2 + 2?", "Be long.") == renderer.text(own)
    assert all(f'PARAMETER stop "{stop}"\n' in recipe for stop in config.stop_texts)


@pytest.mark.parametrize(
    ("source", "around", "cause"),
    [
        ("Q: {{ q }} ({{ q }})", AROUND, ""),
        ("{{ a }} {{ b }}", ("", ""), "reads the columns a, b"),
        ("{{ q[:80] }}", ("", ""), "does more with its column"),
    ],
)
def test_a_prompt_template_is_held_if_it_only_prints_one_column(tmp_path, caplog, source, around, cause):
    append_records(tmp_path / "rows.jsonl", [{"q": "Why?", "a": "1", "b": "2"}])
    config = load_config(task={"data": str(tmp_path / "rows.jsonl"), "prompt_template": source})
    assert RunPrompt.of(config, None).around_question == around
    assert cause in caplog.text
    assert bool(caplog.text) == bool(cause)


def test_an_export_gives_the_tokens_that_its_run_trained_on_with_the_data_or_without(tiny, tmp_path):
    chats = [[{"role": "user", "content": f"{n} + 1?"}, {"role": "assistant", "content": "7"}] for n in range(9)]
    append_records(data := tmp_path / "rows.jsonl", [{"messages": each, "system": SHOP["content"]} for each in chats])
    warm = {"warm_start__steps": 1, "train__steps": 0, "eval__size": 0}
    settings = quick_settings(tiny(), **warm, prompt__system="Add.", prompt__shots=2, rollout__stop=["END"])
    run = fastgrpo.train(task={"data": str(data)}, output=tmp_path / "run", settings=settings).output
    example = json.loads((run / "examples.jsonl").read_text().splitlines()[0])

    def check(output):
        tokenizer = AutoTokenizer.from_pretrained(export_model(run, format="merged", output=output).output)
        asked = [{"role": "user", "content": example["prompt"]}]
        assert tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"] == example["prompt_ids"]
        assert json.loads((output / "generation_config.json").read_text())["stop_strings"] == ["END", "</answer>"]
        assert Tokenizer(str(output)).stop_texts == ()  # a later run on it has stops of its own

    data.rename(tmp_path / "moved")
    check(tmp_path / "kept")
    (tmp_path / "moved").rename(data)
    (run / "prompt.json").unlink()  # as an earlier release left it
    check(tmp_path / "read")


def run_with(family, folder, name, prompt):
    base, adapter = family()
    run = as_run(adapter, folder, model={"name": str(base)}, prompt=prompt)
    (run / "chat_template.jinja").write_text(real_template(name))
    return run, Renderer(config_of(prompt), Tokenizer(str(base), run)).text(PROBLEM)


def test_a_merged_model_keeps_the_prompt_through_a_second_export(family, tmp_path):
    run, prompt = run_with(family, tmp_path / "run", "qwen2_5", {"style": "answer", "system": "Add."})
    merged = export_model(run, format="merged", output=tmp_path / "merged").output
    assert render(AutoTokenizer.from_pretrained(merged), ASKED) == prompt
    text = export_model(merged, format="gguf", output=tmp_path / "m.gguf").modelfile.read_text()
    assert "system\nAdd.<|im_end|>" in text
    assert "assistant\n<answer>{{ else }}" in text


@needs_llama_cpp
@pytest.mark.parametrize(("name", "prompt"), [("qwen2_5", PROMPTS[0]), *(("qwen3", prompt) for prompt in PROMPTS[1:])])
def test_llama_cpp_prompts_as_the_run_did(family, tmp_path, name, prompt):
    """Ollama 0.30 and later leaves a template that mentions tools to llama.cpp."""
    run, expected = run_with(family, tmp_path / "run", name, prompt)
    with llama_server(export_model(run, format="gguf", output=tmp_path / "m.gguf").output) as server:
        assert server.call("/apply-template", messages=ASKED)["prompt"] == expected
        if len(expected) < 300:
            reply = server.call("/v1/chat/completions", messages=ASKED, max_tokens=3, temperature=0)
            assert reply["usage"]["prompt_tokens"] == len(server.tokenize(expected))


@needs_llama_cpp
@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_llama_cpp_gives_the_run_s_date_system_message_shots_and_tools(family, tmp_path, name):
    (base, adapter), tools = family(), schemas({"add": add})
    task = {"data": "gone.csv", "prompt_template": "Q: {{ q }} ({{ q }})", "tools": ["calculator"]}
    run = as_run(adapter, tmp_path / "run", model={"name": str(base)}, task=task)
    (run / "chat_template.jinja").write_text(real_template(name))
    (run / "prompt.json").write_text(json.dumps([replace(FRAME, tools=tools).record()]))
    renderer = Renderer(load_config(run / "config.yaml"), Tokenizer(str(base), run))
    expected = renderer.text(replace(POSED, tools=tools))
    with llama_server(export_model(run, format="gguf", output=tmp_path / "m.gguf").output) as server:
        assert server.call("/apply-template", messages=ASKED)["prompt"] == expected
