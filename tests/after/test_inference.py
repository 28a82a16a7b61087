"""`generate` and `chat` pose a prompt as the run did."""

import io
import json

import pytest

import fastgrpo
from fastgrpo.core.textfiles import read_records
from tests.compat.scripts import length, make
from tests.episodes.test_training import caller  # noqa: F401
from tests.samplers import watch_requests
from tests.tiny import make_tokenizer, quick_settings


@pytest.fixture
def prompts_seen(monkeypatch):
    seen = []
    watch_requests(monkeypatch, lambda request: seen.append(make_tokenizer().decode(list(request.prompt))))
    return seen


def evaluated(run, policy):
    records = [each for each in read_records(run.output / "eval_problems.jsonl") if each["policy"] == policy]
    return {each["question"]: each["samples"][0]["completion"] for each in records}


@pytest.mark.parametrize("name", ["new.txt", "new.jsonl", "new.csv"])
def test_generate_gives_what_the_evaluation_gave(trained_run, tmp_path, cli, name):
    trained, base = evaluated(trained_run, "trained"), evaluated(trained_run, "base")
    questions = [*trained, next(iter(trained))]
    layouts = {
        "new.txt": questions,
        "new.jsonl": [json.dumps({"prompt": each, "completion": "mine"}) for each in questions],
        "new.csv": ["\ufeffId;Question", *(f"{at};{each}" for at, each in enumerate(questions))],
    }
    (tmp_path / name).write_text("\r\n".join(layouts[name]))
    done = cli("generate", tmp_path / name, "--adapter", trained_run.output, "--base")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["completion"], line["base_completion"]) for line in lines] == [
        (trained[q], base[q]) for q in questions
    ]
    assert trained != base and all("extracted" in line for line in lines)
    assert lines[1].get("input_completion", "mine") == "mine" and str(lines[1].get("Id", 1)) == "1"


def test_the_runs_template_system_message_and_shots_are_used(tiny, tmp_path, prompts_seen, capsys):
    rows = [{"a": n, "answer": str(n), "how": f"It is {n}."} for n in range(12)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "own.py").write_text(
        "def chat(row):\n"
        "    question = {'role': 'user', 'content': 'Say %d' % row['a']}\n"
        "    return {'prompt': [{'role': 'system', 'content': 'Be brief.'}, question]}"
    )
    task = {"data": str(tmp_path / "rows.jsonl"), "transform": f"{tmp_path}/own.py:chat", "solution_column": "how"}
    settings = quick_settings(tiny(), train__steps=1, eval__size=0, prompt__shots=1)
    fastgrpo.train(task=task, output=tmp_path / "run", settings=settings)
    as_trained = prompts_seen[0].rpartition("Say ")[0] + "Say 99<|im_end|>\n<|im_start|>assistant\n<answer>"
    assert "Be brief." in as_trained and as_trained.count("Say ") == 2

    prompts_seen.clear()
    assert fastgrpo.generate([{"a": 99}], tmp_path / "run")[0]["a"] == 99
    assert "as they stand" not in capsys.readouterr().err
    fastgrpo.generate(["Say 99"], tmp_path / "run")
    assert "as they stand" in capsys.readouterr().err
    with fastgrpo.chat(tmp_path / "run") as chat:
        chat.send("Say 99")
    assert prompts_seen == [as_trained] * 3


def test_a_mixs_task_is_chosen_by_name_and_no_line_is_taken_for_a_header(tiny, tmp_path, prompts_seen):
    rows = [{"a": n, "b": n} for n in range(5)]
    parts = [{"name": name, "data": rows, "prompt_template": name + " {{ a }}", "answer_column": "b"} for name in "xy"]
    fastgrpo.train(
        task={"mix": parts}, output=tmp_path / "run", settings=quick_settings(tiny(), train__steps=1, eval__size=0)
    )
    fastgrpo.generate([{"a": 7}], tmp_path / "run", task="y")
    assert "y 7" in prompts_seen[-1]
    (tmp_path / "new.txt").write_text("What is 1 + 1?\nWhat is 2 + 2?\n")
    assert len(fastgrpo.generate(tmp_path / "new.txt", tmp_path / "run")) == 2
    with pytest.raises(fastgrpo.UserError, match="nonsense"):
        fastgrpo.generate(["a"], tmp_path / "run", task="nonsense")


def test_a_bare_question_goes_into_the_runs_template_once(tiny, tmp_path, prompts_seen):
    task = {"data": [{"sum": n, "answer": n} for n in range(5)], "prompt_template": "Solve: {{ sum }} ="}
    run = fastgrpo.train(task=task, output=tmp_path, settings=quick_settings(tiny(), train__steps=1, eval__size=0))
    prompts_seen.clear()
    fastgrpo.generate(["1 + 1", "Solve: 1 + 1 ="], run.output)
    with fastgrpo.chat(run.output) as chat:
        chat.send("1 + 1")
    assert prompts_seen == [prompts_seen[0]] * 3
    assert "user\nSolve: 1 + 1 =<" in prompts_seen[0]


def test_a_scripts_run_keeps_its_system_message(tiny, tmp_path, prompts_seen):
    rows = [{"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": t}]} for t in "ab"]
    trainer = make(tiny(), tmp_path, trainer={"train_dataset": rows, "reward_funcs": length}, max_steps=1)
    trainer.train()
    fastgrpo.generate(["a"], tmp_path)  # from its checkpoint
    trainer.save_model(tmp_path / "final")
    fastgrpo.generate(rows[:1], tmp_path / "final")
    assert prompts_seen[2] == prompts_seen[3] in prompts_seen[:2]


def test_a_whole_model_is_shown_beside_its_base(tiny, tmp_path):
    run = fastgrpo.train("cpu", output=tmp_path, settings=quick_settings(tiny(), model__full_finetuning=True))
    trained, base = evaluated(run, "trained"), evaluated(run, "base")
    lines = fastgrpo.generate(list(trained), tmp_path, base=True)
    assert [(line["completion"], line["base_completion"]) for line in lines] == [(trained[q], base[q]) for q in trained]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_chat_streams_and_remembers(trained_run, prompts_seen, attention):
    question, expected = next(iter(evaluated(trained_run, "trained").items()))
    with fastgrpo.chat(trained_run.output, base=True, settings={"model.attention": attention}) as chat:
        pieces = []
        assert chat.send(question, pieces.append) == "".join(pieces) == expected
        assert len(pieces) > 3
        assert chat.send(question, base=True) == evaluated(trained_run, "base")[question]
        chat.send("Sure?")
        assert question in prompts_seen[-1] and expected in prompts_seen[-1]
        assert [len(chat.messages), len(chat.base_messages)] == [4, 2]
    with pytest.raises(fastgrpo.UserError, match="closed"):
        chat.send("Hello?")


def test_the_chat_command(tiny, cli, monkeypatch, prompts_seen):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\nAgain\n/reset\nAnew\n/exit\nNever\n"))
    done = cli("chat", "--model", tiny(), "--max-tokens", 40, "--temperature", 1)
    assert prompts_seen[0] == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert ["Hello" in each for each in prompts_seen] == [True, True, False]
    assert done.returncode == 0 and "[cut off]" in done.stdout
    assert all(letter.isprintable() or letter in "\n\t" for letter in done.stdout if letter < "\x80")


def test_both_call_the_runs_tools(caller):  # noqa: F811
    (line,) = fastgrpo.generate(["What is 3 + 3?"], caller.output)
    assert [turn["role"] for turn in line["turns"]][:3] == ["assistant", "tool", "assistant"]
    pieces = []
    with fastgrpo.chat(caller.output) as chat:
        assert chat.send("What is 3 + 3?", pieces.append) == line["completion"]
    assert "</tool_call>\n[add] 2\n" in "".join(pieces)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "Give --adapter or --model"), ({"base": True}, "needs --adapter"), ({"prompts": ["x" * 9000]}, "too long")],
)
def test_mistakes_are_named(tiny, arguments, message):
    with pytest.raises(fastgrpo.UserError, match=message):
        fastgrpo.generate(**{"prompts": ["Hi"], "model": tiny() if arguments else None} | arguments)


def test_a_file_that_generate_wrote_keeps_every_column_in_valid_json(tiny):
    row = {"prompt": "Hi", "completion": "first", "input_completion": "mine", "meta": {"scores": [float("nan"), 1]}}
    [line] = fastgrpo.generate([row], model=tiny(), settings={"rollout.max_tokens": 1})
    assert (line["input_completion"], line["input_completion_2"]) == ("mine", "first")
    assert json.loads(json.dumps(line, allow_nan=False))["meta"] == {"scores": [None, 1]}
