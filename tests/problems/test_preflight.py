"""What would pay a perfect answer nothing is named before a model loads, and what is sound raises no doubt."""

import re
from pathlib import Path

import pytest

from fastgrpo.config import load_config
from fastgrpo.core.errors import UserError
from fastgrpo.problems.mix import open_mix

WORKED = [{"question": f"Double {n}.", "answer": f"Twice {n} is {2 * n}.\n#### {2 * n}"} for n in range(5)]
SHORT = [{"question": f"Double {n}.", "answer": 2 * n} for n in range(5)]
BOXED = [{"problem": "Halve 1.", "solution": r"It is $\boxed{\frac{1}{2}}$."}]
CRATES = [{"facts": f"A crate holds {n}.", "question": "How many?", "answer": n} for n in range(3)]
PATTERN = {"answer_column": "answer", "answer_pattern": "#### (.+)"}
LAYOUT = "Reply as:\n<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>\n"


def tagged(text):
    return text.partition("<answer>")[2].partition("</answer>")[0].strip()


def raw_cell(completions, answer, **_):
    return [tagged(text) == cell for text, cell in zip(completions, answer, strict=True)]


def raw_cell_by_keyword(completions, **columns):
    return raw_cell(completions, columns["answer"])


def own_parsing(completions, answer):
    return raw_cell(completions, [cell.partition("#### ")[2] for cell in answer])


def by_reference(completions, reference):
    return raw_cell(completions, reference)


def never_reads_it(completions, answer):
    return [0.0] * len(completions)


def after_equals(completions, answer):
    return [text.endswith(f"ANSWER={cell}") for text, cell in zip(completions, answer, strict=True)]


def fussy(completions, answer):
    return [float(tagged(text)) == cell for text, cell in zip(completions, answer, strict=True)]


@pytest.fixture
def doubts(caplog):
    def find(task, **prompt):
        config = load_config({"prompt": prompt}, task)
        with open_mix(config):
            pass
        for section, key in re.findall(r"\b(task|prompt|rollout)\.(\w+)", caplog.text):
            assert key in config.resolved()[section]
        return [record.message for record in caplog.records if record.levelname == "WARNING"]

    return find


@pytest.mark.parametrize(
    ("task", "prompt", "words"),
    [
        ({"data": WORKED, "match": "exact"}, {}, "Set task.answer_pattern to '#### (.+)'"),
        ({"data": [{"question": "q", "answer": r"So \boxed{1} or \boxed{2}"}]}, {}, "Set task.answer_pattern to boxed"),
        ({"data": [{"question": "q", "answer": "We add the two of them up. " * 3}]}, {}, "worked solutions"),
        ({"data": BOXED, "answer_column": "solution", "answer_pattern": r"boxed\{(.+?)\}"}, {}, "cuts answers short"),
        ({"data": [{"question": "q", "answer": r"\boxed{1}, \boxed{2}"}], "answer_pattern": "boxed"}, {}, "last box"),
        ({"data": [{"question": "q", "answer": "$18"}], "extract": "last_number"}, {}, "task.extract=last_number"),
        ({"data": [{"question": "q", "answer": "['Oslo', 'Christiania']"}]}, {}, "lists written as text"),
        (
            {"data": CRATES, "prompt_column": "question"},
            {},
            "never sees: facts. Put those it needs in task.prompt_template",
        ),
        ({"data": SHORT}, {"style": "answer", "system": LAYOUT}, "prompt.style=answer begins every completion"),
        ({"data": SHORT}, {"style": "answer", "system": "Think step by step."}, "asks for reasoning"),
        ({"data": SHORT}, {"style": "answer", "system": r"Use \boxed{}."}, "task.extract=boxed"),
        ({"data": SHORT}, {"style": "think", "system": LAYOUT}, "stops at </answer>"),
        ({"data": SHORT}, {"style": "think", "system": "After </answer>, say why."}, "text after </answer>"),
        ({"name": "chain_sum"}, {"style": "think", "system": "Be brief."}, "does not ask for <answer> tags"),
        ({"data": SHORT}, {"style": "none", "system": LAYOUT}, "task.extract=tags"),
        ({"data": SHORT, "extract": "boxed"}, {}, "does not ask for the layout"),
        ({"name": "chain_sum", "extract": "boxed"}, {}, "does not ask for the layout"),
        ({"name": "spell_backward", "extract": "last_number"}, {}, "last_number cannot match"),
        ({"data": [{"question": "1 + 1? Let's think step by step.", "answer": 2}]}, {}, "asks for reasoning"),
        ({"data": SHORT}, {"style": "none", "system": "Think step by step."}, "task.extract=last_number"),
        ({"data": SHORT, "rollout": {"stop": "</think>"}}, {"style": "think"}, "rollout.stop ends a completion"),
        ({"data": SHORT, "match": lambda answer, reference: answer.value}, {}, "task.match raised AttributeError"),
        ({"data": WORKED, **PATTERN, "solution_column": "answer", "extract": "A: (.+)"}, {"shots": 1}, "prompt.shots"),
        ({"data": BOXED, "rewards": [by_reference]}, {}, "None until task.answer_column"),
        ({"data": BOXED, "rewards": [lambda completions, solution: raw_cell(completions, solution)]}, {}, "'solution'"),
        ({"data": WORKED, **PATTERN, "rewards": [raw_cell]}, {}, "the argument `reference`"),
        (
            {"data": WORKED, "rewards": [raw_cell_by_keyword]},
            {"system": LAYOUT},
            "'raw_cell_by_keyword' in task.rewards",
        ),
        ({"data": BOXED, "match": "math", "rewards": [lambda prompts: [0] * len(prompts)]}, {}, "no effect without"),
    ],
)
def test_each_mistake_gets_one_warning_that_names_its_key(doubts, task, prompt, words):
    [doubt] = doubts(task, **prompt)
    assert words in doubt


def test_prompts_that_mostly_cannot_tell_their_answers_are_refused(doubts):
    with pytest.raises(UserError, match="never sees: facts"):
        doubts({"data": CRATES})


def test_prompts_that_differ_in_their_tools_are_not_taken_for_a_conflict(doubts):
    rows = [{"question": "Which tool?", "tools": [{"name": name}], "answer": name} for name in ("add", "sort")]
    assert doubts({"data": rows}) == []


def test_a_system_message_in_the_data_counts_too(doubts):
    chat = [{"role": "system", "content": LAYOUT}, {"role": "user", "content": "Double 1."}]
    assert "asks for <reasoning>" in doubts({"data": [{"prompt": chat, "answer": 2}]}, style="answer")[0]


@pytest.mark.parametrize(
    ("task", "prompt"),
    [
        ({"data": SHORT}, {"style": "think"}),
        ({"data": WORKED}, {}),
        ({"data": BOXED, "solution_column": "solution"}, {}),
        ({"data": WORKED, "rewards": [own_parsing]}, {"system": LAYOUT}),
        ({"data": SHORT}, {"style": "think", "system": "Write <think>why</think>, then <answer>what</answer>."}),
        ({"data": SHORT, "extract": "tags"}, {"system": LAYOUT}),
        ({"data": SHORT, "extract": "boxed"}, {"system": r"Think step by step, and use \boxed{}."}),
        ({"data": CRATES, "prompt_template": "{{ facts }} {{ question }}"}, {}),
        ({"data": WORKED, **PATTERN, "rewards": [by_reference, own_parsing, never_reads_it]}, {}),
        ({"data": SHORT, "answer_column": "answer", "rewards": [fussy]}, {}),
        ({"preset": "gsm8k", "data": WORKED}, {}),
        ({"preset": "math", "data": BOXED}, {}),
        ({"preset": str(Path(__file__).parents[2] / "examples/gsm8k_tags/task.yaml"), "data": WORKED}, {}),
        ({"data": [{"prompt": "q", "completion": "2"}], "answer_column": "completion", "rewards": [by_reference]}, {}),
        ({"data": [{"question": "Solve it.", "answer": "1 2 3 4\n" * 4}]}, {}),
        ({"data": SHORT, "rewards": [after_equals]}, {"system": "End with ANSWER=<number>"}),
        ("palindrome", {}),
        ("query_refiner", {}),
    ],
)
def test_a_sound_task_raises_no_doubt(doubts, task, prompt):
    assert doubts(task, **prompt) == []
