"""Data as people have it: several columns, nested ones, conversations, test sets and a few bad rows."""

import json

import datasets
import pytest

from fastgrpo.config import load_config
from fastgrpo.config.settings import parse_settings
from fastgrpo.core.errors import UserError

USER, REPLY = {"role": "user", "content": "2 + 3?"}, {"role": "assistant", "content": "2 + 3 = 5\n#### 5"}


def sums(numbers):
    return [{"question": f"{n} + 1?", "answer": n + 1, "working": f"{n} + 1 = {n + 1}"} for n in numbers]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def training(task):
    return {task.next_problem().question for _ in range(task.epoch_size)}


def held(task, split):
    return {problem.question for problem in task.held_out(split, 10**6)}


@pytest.mark.parametrize(
    ("name", "content", "template", "question"),
    [
        (
            "a.csv",
            "My sums\nBody,Asked For,Answer\nI have 2.,How many?,2",
            "{{ Body }} {{ asked_for }}",
            "I have 2. How many?",
        ),
        (
            None,
            [{"do": "Add <1>", "input": None, "answer": 2}],
            "{{ do }}{% if input %}: {{ input }}{% endif %}",
            "Add <1>",
        ),
        ("a.csv", 'c,answer\n"[""x"", ""y""]",2', "{% for o in c %}{{ o }};{% endfor %}", "x;y;"),
        ("a.csv", "c,answer\n['x' 'y'],2", "{{ c | join('/') }}", "x/y"),
        ("a.csv", "q,zip,answer\n[1],90210,2", "{{ q }} {{ zip }}", "[1] 90210"),
        (None, [{"q": "{{ 1 }}", "answer": 2}], "{{ q }}", "{{ 1 }}"),
        (
            None,
            [{"c": ["x", "y"], "answer": 2}],
            "{% for a, b in zip('AB', c) %}{{ a }}. {{ b }}\n{% endfor %}",
            "A. x\nB. y\n",
        ),
    ],
)
def test_a_template_makes_the_prompt(table, name, content, template, question):
    problem = table(name, content, prompt_template=template).example()
    assert (problem.question, problem.answer) == (question, "2")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ bodi }}", "has no column 'bodi'. Did you mean 'body'"),
        ("{{ body", "task.prompt_template, line 1"),
        ("{body}", "names no column"),
        ("{{ gap }}", "row 1: task.prompt_template failed: a value that it prints is missing"),
        ("{{ body.title }}", "it prints a function"),
        ("{{ body.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_faulty_template_is_refused(table, template, message):
    with pytest.raises(UserError, match=message):
        table(None, [{"body": "b", "gap": None, "answer": 1}], prompt_template=template)


def test_a_transform_adds_and_changes_columns(table, tmp_path):
    (tmp_path / "t.py").write_text("def letter(row):\n    return {'answer': 'ABCD'[row['answer']], 'more': 1}\n")
    problem = table(None, sums([1]), transform=f"{tmp_path}/t.py:letter", match="choice").example()
    assert (problem.question, problem.answer, problem.columns["more"]) == ("1 + 1?", "C", 1)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda row: {"x": 1 / (row["answer"] - 2)}, r"line 2: task.transform raised Zero"),
        (len, "should return a dict"),
    ],
)
def test_a_faulty_transform_names_the_row(table, transform, message):
    with pytest.raises(UserError, match=message):
        table("a.jsonl", jsonl(sums(range(3))), transform=transform)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (None, [{"item": {"turns": ["q"]}, "gold": {"text": ["5", "five"]}}]),
        ("a.csv", '''item,gold\n"{""turns"": [""q""]}","{'text': ['5', 'five']}"'''),
    ],
)
def test_nested_columns(table, name, content):
    task = table(name, content, prompt_column="item.turns.0", answer_column="gold.text")
    assert (task.example().question, task.example().answer) == ("q", "5")
    assert [verdict.correct for verdict in task.judge([task.example()] * 2, ["five", "6"])] == [True, False]


def test_a_misspelt_nested_column(table):
    with pytest.raises(UserError, match=r"Did you mean 'gold\.text'"):
        table(None, [{"question": "q", "gold": {"text": "5"}}], answer_column="gold.txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (None, [{"messages": [USER, REPLY]}]),
        (None, [{"conversations": [{"from": "human", "value": "2 + 3?"}, {"from": "gpt", "value": REPLY["content"]}]}]),
        (None, [{"messages": [USER | {"content": [{"type": "text", "text": "2 + 3?"}]}, REPLY]}]),
        ("a.csv", 'messages\n"{}"'.format(json.dumps([USER, REPLY]).replace('"', '""'))),
        ("a.csv", f'messages\n"{[USER, REPLY]}"'),
        ("a.csv", f'messages\n"[{USER}\n {REPLY}]"'),
    ],
    ids=["messages", "sharegpt", "parts", "json in csv", "python in csv", "numpy in csv"],
)
def test_a_final_reply_is_the_solution_and_never_in_the_prompt(table, name, content):
    problem = table(name, content, answer_pattern="#### (.+)").example()
    assert (problem.messages, problem.solution, problem.answer) == ((USER,), REPLY["content"], "5")


def test_a_solution_column_may_be_a_conversation(table):
    rows = [{"question": "2 + 3?", "answer": 5, "messages": [USER, REPLY]}]
    assert table(None, rows, solution_column="messages").example().solution == REPLY["content"]


def test_a_bad_first_conversation_is_one_bad_row(table):
    rows = [{"messages": [{"role": "user"}], "answer": 5}, *[{"messages": [USER], "answer": 5}] * 3]
    assert table(None, rows, skip_bad_rows=True).epoch_size == 3


def test_a_test_set_needs_no_solutions_and_writes_numbers_as_the_training_data_does(table):
    rows = [{"question": f"Half of {2 * n + 1}?", "answer": f"{n},5", "working": "Halve it."} for n in range(5)]
    task = table(None, rows, solution_column="working", eval_data=[{"question": "5 / 4?", "answer": "1,250"}])
    assert [verdict.correct for verdict in task.judge(task.held_out("eval", 1) * 2, ["1.25", "1250"])] == [True, False]


def test_a_video_is_refused(table):
    with pytest.raises(UserError, match="only text"):
        table(None, [{"messages": [USER | {"content": [{"type": "video", "url": "a.mp4"}]}], "answer": 1}])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl").write_text(jsonl(sums(range(50))))
    (tmp_path / "set/test.jsonl").write_text(jsonl(sums(range(48, 60))))
    return tmp_path / "set"


@pytest.mark.parametrize("source", ["files", "folder", "other folder", "DatasetDict", "lists"])
def test_a_test_set_gives_the_figure_and_none_of_it_is_trained_on(table, folder, caplog, source):
    splits = {"train": sums(range(50)), "test": sums(range(48, 60))}
    both = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    data, keys = {
        "files": (folder / "train.jsonl", {"eval_data": folder / "test.jsonl"}),
        "folder": (folder, {"eval_split": "test"}),
        "other folder": (folder / "train.jsonl", {"eval_data": folder}),
        "DatasetDict": (both, {"eval_split": "test"}),
        "lists": (splits["train"], {"eval_data": splits["test"]}),
    }[source]
    task = table(None, data, **keys)
    assert held(task, "eval") == {row["question"] for row in splits["test"]}
    assert len(held(task, "validation")) == 4
    assert training(task) ^ held(task, "validation") == {row["question"] for row in sums(range(48))}
    assert ["2 of the 12 test prompts" in record.message for record in caplog.get_records("call")].count(True) == 1


def test_the_data_s_own_test_split_gives_the_figure_unless_prompts_are_held_out(table, folder):
    assert held(table(None, folder), "eval") == {row["question"] for row in sums(range(48, 60))}
    for keys in ({"held_out": 10}, {"reader_version": 1}):
        assert held(table(None, folder, **keys), "eval") == held(table(None, sums(range(50))), "eval")


@pytest.mark.parametrize("rows", [[{"question": "?"}], [{"question": "?", "answer": -1}], sums(range(50))])
def test_a_test_split_that_can_give_no_figure_is_not_taken_unasked(table, folder, rows):
    (folder / "test.jsonl").write_text(jsonl(rows))
    assert held(table(None, folder), "eval") == held(table(None, sums(range(50))), "eval")


@pytest.mark.parametrize(
    ("file", "split", "message"),
    [("train.jsonl", "test", "Give the test file as task.eval_data"), ("", "dev", "task.eval_split")],
)
def test_a_missing_test_split_is_refused(table, folder, file, split, message):
    with pytest.raises(UserError, match=message):
        table(None, folder / file, eval_split=split)


def test_which_layers_keep_the_test_set(folder):
    def test_set(config, task, *assignments):
        found = load_config(config, task, parse_settings(assignments)).task
        return found.eval_data, found.eval_split

    train, test = f"task.data={folder}/train.jsonl", f"task.eval_data={folder}/test.jsonl"
    assert test_set(None, "gsm8k") == test_set(None, "gsm8k", f"task.data={folder}") == (None, "test")
    assert test_set(None, "gsm8k", train) == (None, None)
    for order in ((train, test), (test, train), (test,)):
        assert test_set(None, "gsm8k", *order) == (f"{folder}/test.jsonl", None)
    assert test_set({"task": {"data": "a.csv", "eval_data": "b.csv"}}, "c.csv") == (None, None)


def test_a_few_bad_rows_are_skipped_and_counted_on_request(table, caplog):
    rows = [*sums(range(20)), {"question": "", "answer": 1}, {"question": "no answer"}]
    with pytest.raises(UserError, match=r"line 21.*2 of its 22 rows cannot be used; task\.skip_bad_rows=true"):
        table("a.jsonl", jsonl(rows))
    task = table("a.jsonl", jsonl(rows), skip_bad_rows=True)
    assert "Left out 2 of the 22 rows" in caplog.text
    assert task.state() == table(None, sums(range(20))).state()
    with pytest.raises(UserError, match="6 of its 26 rows cannot be used, which is too many"):
        table(None, rows + rows[-1:] * 4, skip_bad_rows=True)


@pytest.mark.parametrize(
    ("content", "value", "doubt"),
    [
        ('question,answer\na,"14,400"\nb,"2,5"\nc,7', "14400", "line 2: the comma in the answer 14,400"),
        ('question,answer\na,"3,125"\nb,"2,5"\nc,"0,75"', "3.125", "line 2: the comma in the answer 3,125"),
        ('question,answer\na,"1,250"\nb,"0,125"\nc,"2,375"\nd,"3,5"\ne,"4,125"', "1.25", "It is read as 1.25"),
        ("question;answer\na;12.000\nb;7", "12", "line 2: the dot in the answer 12.000"),
        ("question;answer\na;12.000\nb;2,5", "12000", None),
        ("question;answer\na;12.000\nb;2.5", "12", None),
        ('question,answer\na,"14,400"\nb,7', "14400", None),
    ],
)
def test_a_doubt_about_decimal_marks_is_named(table, caplog, content, value, doubt):
    task = table("a.csv", content)
    assert task.judge([task.example()], [value])[0].correct
    assert doubt in caplog.text if doubt else not caplog.text


@pytest.mark.parametrize(
    ("style", "extract", "solution"),
    [
        ("none", "last_number", "{working}"),
        ("none", "boxed", "{working}\n\\boxed{{{answer}}}"),
        ("none", None, "{answer}"),
        ("think", None, "<think>{working}</think>\n<answer>{answer}</answer>"),
        ("answer", None, "<answer>{answer}</answer>"),
    ],
)
def test_shots_show_the_rewarded_layout_and_are_not_trained_on(table, style, extract, solution):
    keys = {"solution_column": "working", "extract": extract}
    plain = table(None, sums(range(40)), **keys)
    task = table(None, sums(range(40)), settings={"prompt.shots": 3, "prompt.style": style}, **keys)
    shots = task.next_problem().shots
    assert [shot.solution for shot in shots] == [solution.format(**shot.columns) for shot in shots]
    assert len({shot.question for shot in shots}) == 3
    assert training(task) == training(plain) - {shot.question for shot in shots}
    assert {shot.question for shot in shots} <= training(plain)
    assert held(task, "eval") == held(plain, "eval")
    assert task.held_out("eval", 1)[0].shots == shots


@pytest.mark.parametrize(
    ("keys", "message"), [({}, "task.solution_column"), ({"solution_column": "working"}, "only 4")]
)
def test_shots_need_enough_solutions(table, keys, message):
    with pytest.raises(UserError, match=message):
        table(None, sums(range(5)), settings={"prompt.shots": 8}, **keys)
