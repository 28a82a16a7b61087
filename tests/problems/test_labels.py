"""Labelled data: its columns are found, its classes reach the model, and nothing else is taken for it."""

import csv
import io
import json

import pytest
from datasets import ClassLabel, Dataset, Features, Value
from hypothesis import given
from hypothesis import strategies as st

from fastgrpo.config import load_config
from fastgrpo.config.earlier import migrated
from fastgrpo.core import UserError
from fastgrpo.problems import Solutions, open_solutions
from fastgrpo.problems.labels import Labels
from fastgrpo.problems.tables.rows import Rows
from fastgrpo.problems.tables.table import from_records

CLASSES = ("billing", "lost_card", "question")
PAIRS = [(f"Help, please, with my matter no. {n}", CLASSES[n % 3]) for n in range(30)]
LISTING = "Answer with one of these labels:\nbilling, lost_card, question"


def rows_with(text="text", label="label", /, **more):
    made = []
    for n, pair in enumerate(PAIRS):
        made.append({name: make(n) for name, make in more.items()} | dict(zip((text, label), pair, strict=True)))
    return made


def as_csv(rows, delimiter=",", header=True):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def pairs_of(task):
    return sorted((each.question, each.answer) for each in map(task.rows.problem, task.rows.questions))


def length(completions, **_):
    return [len(each) for each in completions]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "rows",
    [
        rows_with("text", "category"),
        rows_with("v2", "v1"),
        rows_with("Customer Query", "Assigned Team"),
        rows_with("question", "coarse_label", fine=lambda n: n),
        rows_with("question", "intent", id=str),
        rows_with("question", "answer", topic=lambda n: "ab"[n % 2]),
        rows_with("reviewText", "Sentiment", ticket_id=lambda n: f"T-{n}", city=lambda n: ("Rome", "Oslo")[n % 2]),
        rows_with("Anliegen", "Abteilung", Kunde=lambda n: f"Kunde {n}"),
        rows_with("Ticket Description", "Ticket Category", **{"Ticket Priority": lambda n: ("high", "low")[n % 2]}),
        rows_with("text", "sentiment", label_source=lambda n: "ab"[n % 2], sentiment_confidence=lambda n: n % 2),
        rows_with("Tweet", "Stance", Target=lambda n: ("tax", "war")[n % 2]),
        rows_with("text", "language"),
        rows_with("How can we help you?", "Department"),
        rows_with("How can we help you?", "label"),
        rows_with("text", "label_text", label=lambda n: n % 3),
        rows_with("Description", "Class", Title=lambda n: f"Title {n}", created_at=lambda n: "May"),
    ],
    ids=lambda rows: "+".join(rows[0]),
)
def test_the_texts_and_the_labels_are_found(table, rows, delimiter):
    task = table("data.csv", as_csv(rows, delimiter))
    assert pairs_of(task) == sorted(PAIRS)
    assert (task.example().labels, task.example().listing) == (CLASSES, LISTING)


@pytest.mark.parametrize("above", ["sep=,", "Tickets of May", "Tickets of May,", "Customer,"])
def test_unusual_names_are_found_below_a_title(table, above):
    assert pairs_of(table("data.csv", f"{above}\n{as_csv(rows_with('Customer Says', 'Team'))}")) == sorted(PAIRS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (as_csv(rows_with(), header=False), "no header"),
        (as_csv(rows_with("Where is my money now?", "refund")), "no header"),
        (as_csv(rows_with("Where is my money now?", "Refund")) + "I forgot my PIN,Security", "no header"),
        (as_csv(rows_with("text", "category", intent=lambda n: "ab"[n % 2])), "intent, category. Name one"),
        (
            as_csv(rows_with("premise", "label", hypothesis=lambda n: f"So the matter {n} is settled")),
            "task.prompt_template",
        ),
        # These describe their questions, whose answers are elsewhere.
        (as_csv(rows_with("instruction", "category", response=lambda n: f"Do {n}")), "task.answer_column"),
        (as_csv(rows_with("question", "topic", gold=str)), "task.answer_column"),
        (as_csv(rows_with("input", "difficulty", output=str)), "task.answer_column"),
        (as_csv(rows_with("query", "category", response=lambda n: f"Do {n}")), "task.answer_column"),
        (as_csv(rows_with("problem", "level")), "task.answer_column"),
        (as_csv(rows_with("Message", "Department", **{"Customer Type": lambda n: "ab"[n % 2]})), "Name one"),
        (as_csv(rows_with("question", sentence=lambda n: f"It is {n}")), "'{{ sentence }} {{ question }}'"),
        (as_csv(rows_with("text", "polarity", aspect=lambda n: f"dish {n}")), "several texts"),
        (as_csv(rows_with()).replace("billing", "", 1), "line 2.*the answer is missing"),
    ],
    ids=lambda value: value.partition("\r")[0][:40],
)
def test_what_is_ambiguous_is_refused(table, content, message):
    with pytest.raises(UserError, match=message):
        table("data.csv", content)


def test_a_header_that_reads_like_a_row_is_taken_once_its_column_is_named(table):
    task = table("data.csv", as_csv(rows_with("How can we help you?", "team")), answer_column="team")
    assert pairs_of(task) == sorted(PAIRS)
    assert task.example().labels == CLASSES


def test_a_test_set_is_read_by_the_same_columns_however_small(table):
    task = table(None, rows_with("v2", "v1"), eval_data=[{"v1": "billing", "note": "a remark", "v2": "Why this fee?"}])
    [problem] = task.held_out("eval", 5)
    assert (problem.question, problem.answer, problem.listing) == ("Why this fee?", "billing", LISTING)


def test_a_datasets_class_numbers_become_their_names(table, tmp_path):
    columns = {"text": [text for text, _ in PAIRS], "label": [CLASSES.index(label) for _, label in PAIRS]}
    data = Dataset.from_dict(columns, Features(text=Value("string"), label=ClassLabel(names=list(CLASSES))))
    data.to_parquet(tmp_path / "saved.parquet")
    assert pairs_of(table(None, data)) == sorted(PAIRS)
    assert pairs_of(table("data.parquet", (tmp_path / "saved.parquet").read_bytes())) == sorted(PAIRS)


@pytest.mark.parametrize(
    ("column", "answers", "keys", "labels"),
    [
        ("answer", ["yes", "no"], {}, ("no", "yes")),
        ("answer", ["Sci/Tech", "World", "WORLD", "World"], {}, ("Sci/Tech", "World")),
        ("label", ["10", "2"], {}, ("2", "10")),
        ("stars", [1, 5], {"answer_column": "stars"}, ("1", "5")),
        ("answer", ["0", "1"], {"labels": True}, ("0", "1")),
        ("answer", ["0", "1"], {}, ()),
        ("answer", ["A", "B"], {}, ()),
        ("answer", ["5 km", "7 km"], {}, ()),
        ("answer", ["x = 1", "x = 2"], {}, ()),
        ("answer", [f"word{n}x" for n in range(20)], {}, ()),
        ("answer", ["cat", "dog"] * 9 + ["ant", "bee", "cow", "doe", "eel", "fox"], {}, ()),
        ("answer", [["cat", "a cat"], ["dog"]], {}, ()),
        ("answer", ["cat", "dog"], {"labels": False}, ()),
        ("answer", ["cat", "dog"], {"reader_version": 1}, ()),
    ],
)
def test_which_answers_are_classes(table, column, answers, keys, labels):
    rows = [{"question": f"Item {n}?", column: answers[n % len(answers)]} for n in range(24)]
    problem = table(None, rows, **keys).example()
    assert (problem.labels, bool(problem.listing)) == (labels, bool(labels))


def test_answers_that_cannot_be_classes_are_refused_as_such(table):
    with pytest.raises(UserError, match=r"task\.labels needs"):
        table(None, [{"question": f"{n}?", "answer": n} for n in range(9)], labels=True)


def test_a_reward_of_your_own_keeps_the_labels_but_not_a_questions_topic(table):
    assert table(None, rows_with("text", "category"), rewards=[length]).example().labels == CLASSES
    assert table(None, rows_with("question", "topic"), rewards=[length]).example().answer is None
    assert table(None, rows_with("prompt", "label"), rewards=[length]).example().answer is None
    assert table(None, rows_with("prompt", "label"), rewards=[length], labels=True).example().labels == CLASSES


def test_a_label_is_right_in_any_of_its_spellings(table):
    names = ["Tier 1", "tier 1", "Tier 1", "IT", "it", "IT"]
    task = table(None, [{"text": f"Matter {n}", "label": names[n % 6]} for n in range(36)])
    problems = task.training_sample(36)
    assert {problem.solution for problem in problems} == {"Tier 1", "IT"}
    assert all(verdict.correct for verdict in task.judge(problems, [problem.solution for problem in problems]))


def test_a_rows_own_words_are_no_header(table):
    content = 'question,answer\n"Which is a key?\nid, title, category, price\nPick one.",id\nAnd 2 + 2?,4\n'
    assert [answer for _, answer in pairs_of(table("data.csv", content))] == ["4", "id"]
    rows = rows_with()
    rows[:3] = [row | {"label": "billing"} for row in rows[:3]]
    rows[6:] = [row | {"label": "lost_card"} for row in rows[6:]]
    assert len(pairs_of(table("data.csv", as_csv(rows)))) == 30  # one row's label is "question"


def test_one_line_is_scored_as_its_row_is_in_training(cli, tmp_path):
    columns = {"review": [text for text, _ in PAIRS], "mood": [CLASSES.index(label) for _, label in PAIRS]}
    data = Dataset.from_dict(columns, Features(review=Value("string"), mood=ClassLabel(names=list(CLASSES))))
    data.to_parquet(tmp_path / "data.parquet")
    (tmp_path / "one.jsonl").write_text(json.dumps({"mood": 1, "completion": "<answer>LOST_card</answer>"}))
    line = json.loads(cli("score", tmp_path / "one.jsonl", "--task", tmp_path / "data.parquet").stdout)
    assert (line["reference"], line["correct"]) == ("lost_card", True)


def test_a_run_from_before_labels_goes_on_without_them(tmp_path):
    for name in ("old", "new"):
        (tmp_path / f"{name}.csv").write_text(as_csv(rows_with("question", "answer")) + f"{name}?,billing")
    stored = load_config(task=str(tmp_path / "old.csv")).resolved()
    del stored["task"]["labels"]
    assert not load_config(migrated(stored)).task.may_have_labels
    del stored["task"]["reader_version"]
    assert load_config(migrated(stored), str(tmp_path / "new.csv")).task.may_have_labels


@pytest.mark.parametrize(
    ("system", "keys", "listing"),
    [
        ("Sort the message.", {}, LISTING),
        ("Say billing or lost_card.", {}, LISTING),
        ("Say Billing, lost_card or question.", {}, ""),
        ("", {}, ""),
        (None, {"prompt_template": "{{ text }} Is it billing, lost_card or a question?"}, ""),
    ],
)
def test_labels_are_listed_unless_the_prompt_names_them_all(table, system, keys, listing):
    assert table(None, rows_with(), settings={"prompt.system": system}, **keys).example().listing == listing


def test_shots_need_no_key_and_cover_a_rare_class(table):
    rows = [{"text": f"Matter {n}", "label": "usual" if n % 20 else ("rare", "odd")[n % 40 > 0]} for n in range(200)]
    task = table(None, rows, settings={"prompt.shots": 3})
    assert sorted(shot.solution for shot in task.shots) == [f"<answer>{x}</answer>" for x in ("odd", "rare", "usual")]
    assert {shot.question for shot in task.shots}.isdisjoint(each.question for each in task.training_sample(200))


@given(st.lists(st.sampled_from(["ant", "bee", "cow", "doe"]), min_size=8).filter(lambda names: len(set(names)) > 1))
def test_every_class_has_its_turn_before_any_has_another(names):
    config = load_config(task={"data": [{"text": "x", "label": "y"}]}).task
    rows = Rows(from_records("rows", [{"text": f"Row {n}", "label": x} for n, x in enumerate(names)]), config)
    order = Labels(rows, config).in_turns(range(len(names)))
    assert sorted(order) == list(range(len(names)))
    turns = [[names[row] for row in order[:at]].count(names[order[at]]) for at in range(len(order))]
    assert turns == sorted(turns)


def test_a_label_is_a_warm_starts_example_but_no_hint(table):
    task = table(None, rows_with())
    problem = task.example()
    config = load_config(settings={"warm_start.steps": 1, "prompt.style": "answer"})
    assert Solutions(task, config).write([problem]) == [f"<answer>{problem.answer}</answer>"]
    assert Solutions(task, config.updated("teacher", model="big")).come_from_teacher
    with pytest.raises(UserError, match="worked solutions"):
        open_solutions({"data": task}, config.updated("rollout", hints=True).updated("prompt", style="think"))
