"""A question's options and context reach the model, and its answer means the same from every source."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from fastgrpo.core.errors import UserError
from fastgrpo.problems.frames import Frame

ANIMALS = ["cat", "E. coli", "owl", "eel"]
LISTING = "A. cat\nB. E. coli\nC. owl\nD. eel"


def apart(names):
    return dict(zip(names, ANIMALS, strict=True))


LAYOUTS = {
    "MMLU": lambda q, n: {"question": q, "subject": "zoo", "choices": ANIMALS, "answer": n},
    "MMLU-Pro": lambda q, n: {"question": q, "options": ANIMALS, "answer": "ABCD"[n], "answer_index": n},
    "ARC": lambda q, n: {
        "question": q,
        "choices": {"text": ANIMALS, "label": [*("ABCD" if n else "1234")]},
        "answerKey": "1BCD"[n],
    },
    "ARC as published": lambda q, n: {
        "question": {"stem": q, "choices": [{"label": a, "text": b} for a, b in apart("ABCD").items()]},
        "answerKey": "ABCD"[n],
    },
    "AQuA": lambda q, n: {
        "question": q,
        "options": [f"{a}){b}" for a, b in apart("ABCD").items()],
        "correct": "ABCD"[n],
    },
    "MathQA": lambda q, n: {
        "Problem": q,
        "options": " , ".join(f"{a} ) {b}" for a, b in apart("abcd").items()),
        "correct": "abcd"[n],
    },
    "HellaSwag": lambda q, n: {"ctx": q, "endings": ANIMALS, "label": str(n)},
    "MedMCQA": lambda q, n: {"question": q, **apart(["opa", "opb", "opc", "opd"]), "cop": n},
    "MedQA": lambda q, n: {"question": q, "options": apart("ABCD"), "answer": ANIMALS[n], "answer_idx": "ABCD"[n]},
    "letters": lambda q, n: {"question": q, **apart("ABCD"), "E": None, "answer": f"({'ABCD'[n]})"},
    "from 1": lambda q, n: {"question": q, **apart([f"Option {a}" for a in "ABCD"]), "answer": n + 1},
    "numbered": lambda q, n: {"question": q, **apart([f"choice{a}" for a in "1234"]), "answer": ANIMALS[n].upper()},
    "ReClor": lambda q, n: {"question": q, "answers": ANIMALS, "label": n},
    "Belebele": lambda q, n: {"question": q, **apart([f"mc_answer{a}" for a in "1234"]), "answer": n + 1},
    "DREAM": lambda q, n: {"question": q, "choice": ANIMALS, "answer": ANIMALS[n]},
    "a line each": lambda q, n: {"question": q, "options": LISTING, "answer": "ABCD"[n]},
    "one cell": lambda q, n: {"question": q, "choices": " | ".join(ANIMALS), "answer": f"{'ABCD'[n]}. {ANIMALS[n]}"},
}


@pytest.fixture
def sources(tmp_path):
    def each(rows):
        frame = pd.DataFrame(rows)
        frame.to_csv(tmp_path / "a.csv", index=False)
        frame.to_excel(tmp_path / "a.xlsx", index=False)
        (tmp_path / "set").mkdir()
        (tmp_path / "set/a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
        files = [tmp_path / name for name in ("a.csv", "a.xlsx", "set", "a.parquet")]
        return [*files, frame, datasets.Dataset.from_list(rows)]

    return each


def problems_of(task):
    return sorted(task.training_sample(99), key=lambda problem: problem.question)


def accepted(task, problem, replies):
    verdicts = task.judge([problem] * len(replies), replies)
    return [reply for reply, verdict in zip(replies, verdicts, strict=True) if verdict.correct]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_options_are_shown_and_the_right_one_counts_by_letter_or_text(table, sources, layout):
    replies = [*"ABCDE", *"01234", *ANIMALS, "B. owl", "A or B"]
    for data in sources([LAYOUTS[layout](f"Which is {n}?", n) for n in range(4)]):
        task = table(None, data, held_out=0)
        found = [(each.question, accepted(task, each, replies)) for each in problems_of(task)]
        assert found == [(f"Which is {n}?\n\n{LISTING}", ["ABCD"[n], ANIMALS[n]]) for n in range(4)]


def quiz(choices, answers):
    return [{"question": f"q{n}", "choices": choices, "answer": answer} for n, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("rows", "right"),
    [
        (quiz([2, 4, 6], [2, 4, 6]), "A"),
        (quiz([2, 4, 6], [2, 0, 1]), "C"),
        (quiz([2, 4, 6], [2, 3, 1]), "B"),
        (quiz(["B", "A", "O"], "AC"), "A"),
        (quiz(["x", "y", "z"], [["A", "x"]]), "A"),
    ],
)
def test_the_whole_column_tells_how_answers_name_their_options(table, rows, right):
    task = table(None, rows, held_out=0)
    assert accepted(task, problems_of(task)[0], "ABC") == [*right]


def test_a_test_set_counts_options_as_the_training_rows_do(table):
    task = table(None, quiz(ANIMALS, [0, 1]), eval_data=[{"question": "?", "choices": ANIMALS, "answer": 2}])
    assert task.held_out("eval", 1)[0].answer == "C"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (quiz(ANIMALS, [1, 2]), "row 1: the answer 1 could name its option counted from 0 or counted from 1"),
        (quiz([3, 1, 2], [1, 3]), "by its text or counted from 1"),
        (quiz(ANIMALS, "ABF"), "row 3: the answer 'F' names none of the row's 4 options"),
        ([{"question": "What is this?", "audio": "cat.wav", "answer": "cat"}], "never see the column 'audio'"),
    ],
)
def test_what_cannot_be_known_or_shown_is_refused(table, rows, message):
    with pytest.raises(UserError, match=message):
        table(None, rows)


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"question": "Pick: (A) x (B) y", "choices": ["x", "y"], "answer": "B"}, {}),
        ({"question": "Pick:\n1. x\n2. y", "choices": ["x", "y"], "answer": "2"}, {}),
        ({"question": "max(1, 2)?", "a": 1, "b": 2, "answer": "2"}, {}),
        ({"question": "3 + 4?", "A": 3, "B": 4, "answer": "7"}, {}),
        ({"prompt": "q", "question": "q", "story": "What it should write.", "answer": "2"}, {}),
        ({"question": "q", "options": {"depth": 2, "fast": True}, "answer": "2"}, {}),
        ({"question": "Tom has three cats. How many?", "context": "Tom has three cats.", "answer": "3"}, {}),
        ({"question": "q", "context": "c", "choices": ANIMALS, "answer": "0"}, {"prompt_template": "{{ question }}"}),
        ({"question": "q", "context": "c", "choices": ANIMALS, "answer": "0"}, {"reader_version": 1}),
    ],
)
def test_a_prompt_that_needs_nothing_more_stays_as_it_is(table, row, keys):
    problem = table(None, [row], **keys).example()
    assert (problem.question, problem.answer) == (row["question"], row["answer"])


def test_options_join_the_last_turn_of_a_conversation(table):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Which?"}]
    problem = table(None, [{"prompt": chat, "choices": ANIMALS, "answer": "B"}]).example()
    assert [turn["content"] for turn in problem.chat] == ["Be brief.", f"Which?\n\n{LISTING}"]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"Context": "Tom has 3.", "question": "How many?"}, "Tom has 3.\n\nHow many?"),
        ({"passages": ["Tom has 1.", "Ida has 2."], "question": "Sum?"}, "Tom has 1.\n\nIda has 2.\n\nSum?"),
        ({"instruction": "Add 1 to it.", "input": 1}, "Add 1 to it.\n\n1"),
        ({"instruction": "Name a prime.", "input": None}, "Name a prime."),
    ],
)
def test_a_question_is_shown_in_its_context(table, sources, row, prompt):
    assert {table(None, data).example().question for data in sources([row | {"answer": 3}])} == {prompt}


def test_the_nulls_that_arrow_adds_to_a_json_answer_are_not_asked_for(table, sources):
    answers = [{"to": "Oslo", "note": None, "legs": [{"by": "air"}]}, {"days": 2, "note": None, "legs": [{"km": 5}]}]
    replies = [*map(json.dumps, answers), '{"to": "Oslo", "legs": [{"by": "air"}]}']
    for data in sources([{"question": str(n), "answer": answer} for n, answer in enumerate(answers)]):
        task = table(None, data, match="json", held_out=0)
        assert [accepted(task, problem, replies) for problem in problems_of(task)] == [replies[:1], replies[1:2]]
        assert [
            json.loads(problem.answer.replace("None", "null").replace("'", '"')) for problem in problems_of(task)
        ] == answers


@pytest.mark.parametrize(
    ("row", "has_options"),
    [
        ({"answer": "NYC", "alternatives": ["NYC", "New York City"]}, False),
        ({"answer": "B", "alternatives": ["Rome", "Oslo"]}, True),
        ({"sol1": "Rome", "sol2": "Oslo", "label": 1}, True),
        ({"answer_1": "a b", "answer_2": "c d", "answer_3": "e f", "answer_4": "g h"}, False),
        ({"a": 1, "b": 3, "c": 4, "d": 6}, False),
    ],
)
def test_vaguely_named_columns_are_options_only_if_the_answers_name_them(table, row, has_options):
    rows = [{"question": "Which?", **row}, {"question": "And which?", **row} | ({"label": 0} if "label" in row else {})]
    task = table(None, rows, held_out=0, rewards=[lambda prompts: [0] * len(prompts)])
    assert ("A. " in task.example().question) is has_options


def test_a_context_that_all_rows_share_is_kept_for_the_export(table):
    rows = [{"system": "In French.", "question": f"{n}?", "answer": "1"} for n in range(3)]
    assert Frame.of(table(None, rows, held_out=0)).around_question == ("In French.\n\n", "")
    rows[0]["system"] = "In Polish."
    assert Frame.of(table(None, rows, held_out=0)).around_question is None


def test_conversations_that_differ_in_their_system_column_are_different_prompts(table):
    def row(system):
        return {
            "system": system,
            "conversations": [{"from": "human", "value": "Hi?"}, {"from": "gpt", "value": system}],
        }

    assert len(set(table(None, [row("Yes"), row("No")], held_out=0).rows.questions.values())) == 2


def test_a_stored_run_still_reads_a_reply_of_weight_0_as_its_answer(table):
    messages = [{"role": "user", "content": "Hi?"}, {"role": "assistant", "content": "7", "weight": 0}]
    assert table(None, [{"messages": messages}], held_out=0, reader_version=1).example().answer == "7"


def test_a_short_date_in_json_and_square_angstroms_are_not_damage(table):
    task = table("a.jsonl", '{"question": "When was it 63.6 Å²?", "answer": "Mar-21"}\n', held_out=0)
    assert task.example().answer == "Mar-21"
