"""A warm start teaches all that a conversation teaches and nothing else, or says why it cannot."""

import json
from types import SimpleNamespace

import pytest
from transformers import GenerationConfig

from fastgrpo.backends.tokenizer import LoadedTokenizer
from fastgrpo.config import load_config
from fastgrpo.core.errors import UserError
from fastgrpo.core.records import Completion
from fastgrpo.core.textfiles import append_records
from fastgrpo.problems.mix import open_mix
from fastgrpo.problems.solutions import open_solutions
from fastgrpo.rollouts.prompts import Renderer
from fastgrpo.training.examples import collect_examples
from tests.episodes.plays import add
from tests.tiny import make_tokenizer, real_template

STOPS = {
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "qwen3_5_nothink": ["<|im_end|>"],
    "nemotron_3_nano": ["<|im_end|>"],
    "lfm2_2_5": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>"],
    "gemma3": ["<end_of_turn>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "glm4moe": ["<|endoftext|>", "<|user|>", "<|observation|>"],
}
ASKED, ANSWER = {"role": "user", "content": "How many?"}, {"role": "assistant", "content": "<answer>7</answer>"}


def tokenizer_with(name):
    pretrained, stops = make_tokenizer(), STOPS[name]
    pretrained.add_special_tokens({"bos_token": "<s>", "eos_token": stops[0], "extra_special_tokens": stops})
    pretrained.chat_template = real_template(name)
    generation = GenerationConfig(eos_token_id=pretrained.convert_tokens_to_ids(stops))
    return LoadedTokenizer(
        pretrained,
        SimpleNamespace(config=SimpleNamespace(get_text_config=dict, model_type="any"), generation_config=generation),
    )


def examples_of(rows, template="qwen2_5", tools=(add,), **settings):
    """Each example's prompt, the whole text after it, and the part of that which is trained on."""
    task = {"data": [row | {"answer": "7"} for row in rows], "held_out": 0, "tools": list(tools)}
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    defaults = {"warm_start.steps": 9, "rollout.max_tokens": 256, "model.max_seq_length": 8000, "eval.size": 0}
    config, tokenizer = load_config(task=task, settings=defaults | settings), tokenizer_with(template)
    with open_mix(config) as mix:
        worker = SimpleNamespace(renderer=Renderer(config, tokenizer))
        examples = collect_examples(mix, open_solutions(mix.tasks, config), worker, tokenizer)
    decode = tokenizer.pretrained.decode
    return [
        SimpleNamespace(
            prompt=decode(each.prompt_ids), whole=decode(each.completion_ids), taught=decode(each.row(1).targets)
        )
        for each in examples
    ]


def example_of(messages, template="qwen2_5", **settings):
    return examples_of([{"messages": messages}], template, **settings)[0]


def calling(*numbers, **more):
    calls = [{"id": f"c{a}", "function": {"name": "add", "arguments": json.dumps({"a": a, "b": 0})}} for a in numbers]
    return {"role": "assistant", "content": None, "tool_calls": calls} | more


def result(number):
    return {"role": "tool", "tool_call_id": f"c{number}", "content": f"sum-{number}"}


def in_order(text, *parts):
    places = [text.find(part) for part in parts]
    return -1 not in places and places == sorted(places)


@pytest.mark.parametrize("template", STOPS)
def test_reasoning_text_and_parallel_calls_are_taught_and_results_are_not(template):
    turn = calling(4101, 4202, content="I will add.", reasoning_content="Two sums.")
    messages = [ASKED, turn, result(4202), result(4101), ANSWER | {"thinking": "That is all."}]
    example = example_of(messages, template, prompt__style="think")
    assert in_order(example.taught, "Two sums.", "4101", "4202", "That is all.", "<answer>7</answer>")
    assert in_order(example.taught, "Two sums.", "I will add.", "That is all.")
    assert in_order(example.whole, "sum-4101", "sum-4202")
    assert "sum-" not in example.taught
    assert example.whole.count("Two sums.") == 1


@pytest.mark.parametrize("template", ["llama3_1", "gptoss"])
def test_a_template_for_one_call_gets_a_turn_for_each_in_a_prompt_too(template):
    together = [ASKED, calling(41, 42), result(41), result(42), ANSWER]
    apart = [ASKED, calling(41), result(41), calling(42), result(42), ANSWER]
    assert example_of(together, template) == example_of(apart, template)
    assert example_of([*together, ASKED, ANSWER], template) == example_of([*apart, ASKED, ANSWER], template)
    with pytest.raises(UserError, match="parallel tool calls"):
        example_of([ASKED, calling(41, 42), result(41), ANSWER], template)


def test_glm_is_taught_the_token_that_begins_the_next_turn():
    example = example_of([ASKED, calling(1), result(1), ANSWER | {"content": "7"}], "glm4moe", prompt__style="none")
    assert example.taught.endswith("</tool_call><|observation|>7<|user|>")
    assert example.whole.count("<|observation|>") == 1


CALL = {"name": "add", "arguments": {"a": 1, "b": 0}}
SECOND = {"name": "add", "arguments": {"a": 2, "b": 0}}


def sharegpt(*turns):
    return [
        {"from": role, "value": text} for role, text in [("human", "How many?"), *turns, ("gpt", ANSWER["content"])]
    ]


def tagged(tag, *texts):
    return "\n".join(f"<{tag}>\n{text}\n</{tag}>" for text in texts)


LAYOUTS = {
    "a list": sharegpt(("function_call", json.dumps([CALL, SECOND])), ("observation", '["sum-1", "sum-2"]')),
    "a turn each": sharegpt(
        ("function_call", CALL), ("function_call", SECOND), ("observation", "sum-1"), ("observation", "sum-2")
    ),
    "hermes": sharegpt(
        ("gpt", tagged("tool_call", json.dumps(CALL), json.dumps(SECOND))),
        ("tool", tagged("tool_response", "sum-1", "sum-2")),
    ),
    "anthropic": [
        ASKED,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": f"c{a}", "name": "add", "input": {"a": a, "b": 0}} for a in (1, 2)],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": f"c{a}", "content": f"sum-{a}"} for a in (2, 1)],
        },
        {"role": "assistant", "content": [{"type": "text", "text": ANSWER["content"]}]},
    ],
    "openai's first": [
        ASKED,
        *({"role": "assistant", "content": None, "function_call": call} for call in (CALL, SECOND)),
        *({"role": "function", "name": "add", "content": f"sum-{a}"} for a in (1, 2)),
        ANSWER,
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_teaches_the_same(layout):
    expected = example_of([ASKED, calling(1, 2), result(1), result(2), ANSWER], "qwen3_5_nothink")
    assert example_of(LAYOUTS[layout], "qwen3_5_nothink") == expected


@pytest.mark.parametrize("source", ["task.data", "warm_start.episodes"])
def test_the_system_and_tools_columns_reach_the_prompt(source, tmp_path):
    tools = json.dumps([{"name": "weigh", "description": "Weighs a crate.", "parameters": {}}])
    row = {"conversations": LAYOUTS["a list"], "system": "You run a shop.", "tools": tools}
    if source == "task.data":
        (example,) = examples_of([row])
    else:
        append_records(tmp_path / "rows.jsonl", [row])
        (example,) = examples_of([{"prompt": "Other."}], warm_start__episodes=str(tmp_path / "rows.jsonl"))
    assert in_order(example.prompt, "system\nYou run a shop.", "Add two numbers", "Weighs a crate.", "How many?")


@pytest.mark.parametrize("template", ["qwen2_5", "gemma3"])
def test_a_task_without_tools_shows_its_rows_tools_and_is_not_taught_calls(template):
    row = {"messages": [ASKED, ANSWER], "tools": [{"name": "weigh", "description": "Weighs a crate."}]}
    assert "Weighs a crate." in examples_of([row], template, tools=())[0].prompt
    with pytest.raises(UserError, match=r"function_call.*task\.tools"):
        example_of(LAYOUTS["a list"], template, tools=())


@pytest.mark.parametrize(
    "reply",
    [
        *({key: "Three and four.", "content": "7"} for key in ("reasoning_content", "reasoning", "thinking")),
        {"content": [{"type": "thinking", "thinking": "Three and four."}, {"type": "text", "text": "7"}]},
    ],
)
def test_reasoning_apart_from_the_reply_is_the_working(reply):
    messages = [ASKED, {"role": "assistant", **reply}]
    example = example_of(messages, "qwen3", tools=(), prompt__style="think")
    assert example.taught == "<think>Three and four.</think>\n<answer>7</answer>"
    example = example_of(messages, "qwen3", tools=(), prompt__style="none")
    assert example.taught == "<think>Three and four.</think>\n7<|im_end|>"
    with pytest.raises(UserError, match=r"reasoning in \w+, .*prompt\.style=think"):
        example_of(messages, "qwen3", tools=(), prompt__style="answer")


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": "0.0"}, {"loss": False}, {"train": 0}, {"masked": True}])
def test_a_muted_turn_is_context(mark):
    example = example_of([ASKED, calling(666, **mark), result(666), calling(41), result(41), ANSWER])
    assert ("666" in example.whole, "666" in example.taught, "41" in example.taught) == (True, False, True)
    with pytest.raises(UserError, match="weight: 0"):
        example_of([ASKED, ANSWER | mark], tools=())


@pytest.mark.parametrize("mark", [{"weight": 0.5}, {"mask": 1}])
def test_a_mark_that_is_neither_all_nor_nothing_is_refused(mark):
    with pytest.raises(UserError, match=f"marked {next(iter(mark))}: "):
        example_of([ASKED, ANSWER | mark], tools=())


def test_an_earlier_reply_is_taught_only_if_it_is_marked():
    earlier = {"role": "assistant", "content": "5"}
    assert example_of([ASKED, earlier, ASKED, ANSWER], tools=()).taught == "7</answer>"
    assert example_of([ASKED, earlier | {"weight": 1}, ASKED, ANSWER], tools=()).taught == "5</answer>7</answer>"


def test_a_few_rows_that_cannot_be_taught_are_left_out_and_more_are_refused():
    def rows(faulty):
        critic = [{"role": "critic", "content": "Hm."}]
        middles = [[calling(n), result(n), *critic * (n < faulty)] for n in range(10)]
        return [{"messages": [ASKED | {"content": f"Row {n}?"}, *each, ANSWER]} for n, each in enumerate(middles)]

    assert len(examples_of(rows(1))) == 9
    with pytest.raises(UserError, match=r"2 of 10 .* the role 'critic'"):
        examples_of(rows(2))


def label(code: str, line: str, note: str | None, count: int, tags: list[str], urgent: bool) -> str:
    """Print a label.

    Args:
        code: A postal code.
        line: A line of a program.
        note: Any text.
        count: How many.
        tags: Words.
        urgent: Whether to hurry.
    """
    return "printed"


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "nemotron_3_nano", "glm4moe", "qwen2_5", "lfm2_2_5"])
def test_the_schema_decides_an_arguments_type(template):
    config, tokenizer = (
        load_config(task={"data": [{"prompt": "Go.", "answer": "7"}], "tools": [label]}),
        tokenizer_with(template),
    )
    renderer = Renderer(config, tokenizer)
    with open_mix(config.updated("task", held_out=0)) as mix:
        problem = mix.next_problem()
    meant = {"code": "90210", "line": "    return 2.50", "note": '{"k":3}', "count": 3, "tags": ["1"], "urgent": True}
    for written in (meant, meant | {"code": 90210, "count": "3", "tags": [1]}):
        message = {"content": "", "tool_calls": [{"function": {"name": "label", "arguments": written}}]}
        ids = renderer.ids(renderer.tool_calls.write(message, problem.tools))
        (call,) = renderer.read_turn(problem, "", Completion(ids, (), False)).calls
        assert json.dumps(call["arguments"]) == json.dumps(meant)
