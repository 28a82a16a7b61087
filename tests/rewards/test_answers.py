"""task.extract and task.match, through `fastgrpo score`."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastgrpo import RunError, UserError
from fastgrpo.commands.rescoring import score_task_lines
from fastgrpo.config import load_config
from fastgrpo.gym import Gym
from fastgrpo.rewards.extraction import boxes, last_box, last_number

EXAMPLE = Path(__file__).parents[2] / "examples/gsm8k_tags/task.yaml"
WORKED = {"question": "Ida packs 3 crates of 400 pears. How many pears?", "answer": "3 * 400 = 1200\n#### 1,200"}


@pytest.fixture(scope="module")
def gym():
    with Gym() as started:
        yield started


def write(folder, lines):
    (folder / "lines.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "lines.jsonl"


@pytest.fixture
def score(gym, tmp_path):
    def run(answer, completions, settings=None, **task):
        file = write(tmp_path, [{"answer": answer, "completion": text} for text in completions])
        config = load_config({"prompt": {"style": "none"}}, {"data": file, **task}, settings)
        return score_task_lines(file, config, gym)

    return run


@pytest.mark.parametrize(
    ("match", "answer", "right", "wrong"),
    [
        ("math", "x^2 + 2x + 1", ["(x+1)^2", "$1 + 2x + x^2$"], ["(x-1)^2"]),
        ("math", r"\frac{3}{4}", ["0.75", r"\dfrac34", "3/4", r"75\%"], ["0.7", r"\frac{4}{3}", "0.75 or 0.5"]),
        ("math", r"$1 + \sqrt{5}$", [r"\sqrt5+1"], ["3.24", r"1 - \sqrt5"]),
        ("math", "1500", ["1.5e3", "1{,}500", r"x = 1500", r"1500 \text{ cm}"], ["1499, 1500", "1$ or $1500"]),
        ("math", "(1, 2)", ["(1,2)", r"\left(1, 2\right)"], ["(2, 1)", "[1, 2]"]),
        ("math", ["2", r"\frac12"], ["2.0", "0.5"], ["1"]),
        ("math", "2ab", ["2ba"], ["2", "2a"]),
        ("math", "3m", [r"3 \cdot m"], ["3h", "3"]),
        ("math", "1101_2", ["1101_{2}", "1101"], ["1101_3"]),
        ("math", r"\text{east}", ["East", r"\text{east}."], [r"\text{seat}"]),
        ("choice", "B", ["B. John F. Kennedy", "B. E. coli", "B. X", r"\textbf{(B)}"], ["B. no wait, A"]),
        ("choice", "C", ["c", "(C)", "**C.** nine", "C) Both A and B", "Option C", "The answer is C."], ["D"]),
        ("choice", "(A)", ["A", "A: a cat"], ["A cat, so B", "A or B", "A, B", "(A) (B)", "A. one B. two", "AB"]),
        ("json", {"a": [1, True]}, ['{"a":[1.0,true]}', '```json\n{"a": [1, true]}\n```'], ['{"a": [1, 1]}']),
        ("json", "{'a': 1}", ['{"a": 1}'], ["{'a': 1}", '{"a": 2, "a": 1}', '{"a": "1"}', "[" * 5000]),
        ("json", ["x", "y"], ['["x", "y"]'], ['"x"', '["y", "x"]']),
        ("auto", ["Oslo", 4], ["Oslo", "4.0"], ["Oslo, 4"]),
        ("auto", "**New  York**.", ["New York", "`New York`"], ["York"]),
        ("auto", r"$\boxed{12}$", ["12", "12.0"], ["13"]),
        ("auto", "2\u00a0400", ["2400", "\uff12\uff14\uff10\uff10"], ["2", "400"]),
        ("exact", "$", ["$"], [".", "`"]),
        ("caseless", r"\text{Yes}", ["yes."], ["no"]),
    ],
)
def test_match(score, match, answer, right, wrong):
    lines = score(answer, right + wrong, match=match)
    assert [line["completion"] for line in lines if line["correct"]] == right


@pytest.mark.parametrize(
    ("extract", "completion", "extracted"),
    [
        ("boxed", r"First \boxed{1}, but then $\boxed{\frac{5}{2^{10}}}$.", r"\frac{5}{2^{10}}"),
        ("boxed", r"\boxed{\left\{1\right.} goes in the \boxed{}", r"\left\{1\right."),
        ("boxed", r"$\boxed 7$", "7"),
        ("boxed", r"\boxed{1} or \boxed{2", None),
        ("boxed", "It is 7.", None),
        ("last_number", "So 12 - 20 = -8.", "-8"),
        ("last_number", "From 10-12", "12"),
        ("last_number", r"She pays $\boxed{\$1{,}250.50}$", "1,250.50"),
        ("last_number", r"It is 24 \text{ cm}^2", "24"),
        ("last_number", "No idea.", None),
        ("last_number", "3个月共72个", "72"),
        ("last_number", "1, or...__Rs.500__", "500"),
        ("last_number", "It is \u20135", "-5"),
        ("last_number", r"1\frac{1}{2}", "3/2"),
        ("tags", "<reasoning>1</reasoning>\n<answer>\n2\n</answer>\n", "2"),
        ("tags", "2", None),
        ("Result: (.+)", "Result: 1\nResult: 2 ", "2"),
        (r"(?i)see a\.py:(\d+)", "See a.py:3", "3"),
    ],
)
def test_extract(score, extract, completion, extracted):
    assert score("2", [completion], extract=extract)[0]["extracted"] == extracted


formulas = st.recursive(
    st.text("ab1+", min_size=1, max_size=3) | st.sampled_from([r"\{", r"\}", r"\\ x"]),
    lambda inner: st.tuples(inner, inner).map(lambda pair: f"{pair[0]}^{{{pair[1]}}}"),
)


@given(st.text("ab {}$\n"), formulas, st.text("ab {}$\n"))
def test_a_box_comes_back_whole(before, formula, after):
    assert last_box(f"{before}\\boxed{{{formula}}}{after}") == formula


@given(st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{:,}"]), st.sampled_from(["", ".", " apples", "**"]))
def test_the_last_number_comes_back_whole(value, form, after):
    assert last_number(f"3 + 4.5 = {form.format(value)}{after}") == form.format(value)


def test_deep_boxes_are_read_in_one_pass():
    assert boxes("\\boxed{" * 100_000) == [None]
    assert len(boxes("\\boxed{" * 100_000 + "1" + "}" * 100_000)) == 1


def test_the_lenient_figure_uses_the_match(score):
    lines = score(r"\frac12", [r"<answer>0.5</answer>", r"So \boxed{0.5}", r"\boxed{2}"], extract="tags", match="math")
    assert [(line["correct"], line["lenient"], line["reward"]) for line in lines] == [
        (True, True, 1),
        (False, True, 0),
        (False, False, 0),
    ]


def test_a_match_that_fails_on_the_lenient_reading_does_not_end_the_run(score):
    own = {"extract": r"Answer: (\d+)", "match": lambda answer, reference: float(answer) == float(reference)}
    lines = score("12", ["It takes 1,200 days", "It takes 12 days", "Answer: 12"], **own)
    assert [line["lenient"] for line in lines] == [False, True, True]


def test_the_prompts_columns_may_be_left_out(score):
    assert score("2", ["2"], prompt_template="{{ body }}", solution_column="working")[0]["correct"]


def test_a_formula_without_end_is_stopped_and_the_next_is_judged(score):
    lines = score("4", ["8^{8^{8^{8^8}}}", r"\sqrt{16}"], match="math")
    assert [(line["correct"], line["error"]) for line in lines] == [
        (False, "timed out at the limit of 3 s of CPU time"),
        (True, None),
    ]


def test_no_answer_reaches_eval(monkeypatch, tmp_path):
    import math_verify
    from sympy.parsing import sympy_parser

    from fastgrpo.gym.library import maths

    evaluated = []
    monkeypatch.setattr(sympy_parser, "eval", lambda *given: evaluated.append(given) or eval(*given), raising=False)
    code = f"open('{tmp_path}/ran', 'w')"
    answers = ["41 + 1", "42.0", code, f"\\text{{{code}}}", f"f({code})", f"\\max({code}, 1)", f"1 + {code}"]
    assert [maths.equal("42", answer) for answer in answers] == [True, True] + [False] * 5
    assert (evaluated, list(tmp_path.iterdir())) == ([], [])
    math_verify.parse("43 + 1")
    assert evaluated, "by itself, math-verify does use eval"


@pytest.mark.parametrize(
    ("stop", "task", "completion"),
    [
        ("\nQ 2:", {}, "7\nQ 2: 9"),
        ("\nQ 2:", {"extract": "last_number"}, "It is 7\nQ 2: 9"),
        (["never", "</answer>"], {"extract": "tags"}, "<answer>7</answer><answer>9</answer>"),
        ("}", {"extract": "boxed"}, r"\boxed{7} \boxed{9}"),
    ],
)
def test_a_stop_text_is_no_part_of_the_answer_but_may_close_it(score, stop, task, completion):
    assert score("7", [completion], {"rollout.stop": stop}, **task)[0]["extracted"] == "7"


def test_functions_of_your_own(score, tmp_path):
    (tmp_path / "own.py").write_text(
        "def word(text):\n    return text.split()[-1]\n\ndef starts(answer, reference):\n"
        "    return reference.startswith(answer)\n"
    )
    lines = score("Lisbon", ["I say Lis", "I say Lisbonne"], extract=f"{tmp_path}/own.py:word", match=str.__eq__)
    assert [line["extracted"] for line in lines] == ["Lis", "Lisbonne"]
    lines = score("Lisbon", ["Lis", "Lisbonne"], match=f"{tmp_path}/own.py:starts")
    assert [line["correct"] for line in lines] == [True, False]


@pytest.mark.parametrize(
    ("task", "error", "message"),
    [
        ({"extract": "box"}, UserError, "task.extract: should be tags, boxed"),
        ({"extract": "(a"}, UserError, "not a regular expression"),
        ({"extract": "none.py:f"}, UserError, "task.extract: there is no file"),
        ({"match": "maths"}, UserError, "task.match: should be auto"),
        ({"match": "choice"}, UserError, "line 1: the answer '2' is not an option's letter"),
        ({"extract": lambda text: 1 / 0}, RunError, r"task.extract raised ZeroDivisionError.*line \d"),
        ({"extract": lambda text: [text]}, RunError, r"task.extract returned \['3'\]"),
        ({"match": lambda answer, reference: 0.5}, RunError, "task.match returned 0.5"),
    ],
)
def test_mistakes_name_their_key(score, task, error, message):
    with pytest.raises(error, match=message):
        score("2", ["3"], **task)


def scored(cli, folder, lines, *arguments):
    done = cli("score", write(folder, lines), *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_example_pays_a_perfect_completion_in_full(cli, tmp_path):
    perfect = "<reasoning>\n3 * 400 = 1200\n</reasoning>\n<answer>\n1200\n</answer>\n"
    texts = [perfect, perfect.replace("\n1200", "\n1300"), "It is 1200."]
    right, wrong, bare = scored(cli, tmp_path, [WORKED | {"completion": text} for text in texts], "--task", EXAMPLE)
    assert right.items() >= (WORKED | {"correct": True, "reference": "1,200", "reward": 3}).items()
    assert list(right["rewards"].values()) == [1] * 6
    assert (wrong["correct"], wrong["reward"]) == (False, 1)
    assert (bare["correct"], bare["lenient"], bare["reward"]) == (False, True, 0)


@pytest.mark.parametrize(
    ("task", "line"),
    [
        ("gsm8k", WORKED | {"completion": "She packs 3 x 400 = 1200 pears."}),
        ("math", {"problem": "Halve 1.", "solution": r"It is $\boxed{\frac{1}{2}}$.", "completion": r"\boxed{0.5}"}),
    ],
)
def test_the_presets_pay_a_right_answer_without_their_data(cli, tmp_path, task, line):
    [found] = scored(cli, tmp_path, [line], "--task", task)
    assert (found["correct"], found["rewards"]) == (True, {"accuracy": 1})


def test_a_mix_of_generated_problems_and_data(cli, tmp_path):
    (tmp_path / "mix.yaml").write_text("task: {extract: boxed, mix: [{name: chain_sum}, {data: absent.csv}]}")
    lines = [{"task": "chain_sum", "seed": 42, "index": 0}, {"task": "absent", "answer": "8"}] * 2
    lines = [line | {"completion": f"\\boxed{{{7 + at // 2}}}"} for at, line in enumerate(lines)]
    found = scored(cli, tmp_path, lines, "--task", tmp_path / "mix.yaml")
    assert [line["correct"] for line in found] == [True, False, False, True]


def test_settings_alone_take_the_file_as_the_task(cli, tmp_path):
    [found] = scored(cli, tmp_path, [{"answer": 4, "completion": "2 + 2 = 4"}], "--set", "task.extract=last_number")
    assert found["reward"] == 1
