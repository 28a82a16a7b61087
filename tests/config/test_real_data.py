"""The recipes for published data sets take a local copy, in the makers' layout or the Hub's."""

import pytest

import fastgrpo
from fastgrpo.config.load import load_training_config
from fastgrpo.core.records import Group, Trajectory
from fastgrpo.core.textfiles import append_records
from fastgrpo.problems import open_mix
from fastgrpo.rollouts.scorer import TaskScorer

INTENTS = ("age_limit", "Refund_not_showing_up", "reverted_card_payment?")


def intents(folder, column="category", each=12):
    """Made-up queries, sorted by intent as the real ones are."""
    for split, count in {"train": each, "test": 2}.items():
        lines = [f'"Query {split} {at}, on {len(name)}?",{name}' for name in INTENTS for at in range(count)]
        (folder / f"{split}.csv").write_text("\n".join([f"text,{column}", *lines]))
    return {"task.data": str(folder / "train.csv"), "task.eval_data": str(folder / "test.csv")}


def sums(folder):
    for split, numbers in {"train": range(12), "test": range(20, 26)}.items():
        rows = [{"question": f"Twice {each}?", "answer": f"Double it.\n#### {2 * each}"} for each in numbers]
        append_records(folder / f"{split}.jsonl", rows)
    return {"task.data": str(folder / "train.jsonl"), "task.eval_data": str(folder / "test.jsonl")}


@pytest.mark.parametrize(
    ("recipe", "write"),
    [("cpu-banking77", intents), ("cpu-banking77", lambda folder: intents(folder, "label_text")), ("cpu-gsm8k", sums)],
)
def test_a_recipe_trains_without_a_warm_start_and_is_evaluated_on_the_test_file(tiny, tmp_path, recipe, write):
    small = {"train.steps": 1, "rollout.prompts_per_step": 2, "rollout.max_tokens": 4, "model.max_seq_length": 4000}
    settings = write(tmp_path) | small | {"model.name": str(tiny()), "eval.every": 0}
    result = fastgrpo.train(recipe, output=tmp_path / "run", settings=settings)
    [task] = result.evaluation.tasks.values()
    assert (task.n, task.training_overlap, task.warm) == (6, 0, None)


def test_the_task_takes_its_recipe_and_lists_every_intent(tmp_path):
    config = load_training_config(None, "banking77", intents(tmp_path))
    assert config == load_training_config("cpu-banking77", None, intents(tmp_path))
    assert len(set(config.prompt.system.partition(": ")[2].split(", "))) == 77


@pytest.mark.parametrize(
    ("text", "strict", "lenient"),
    [
        ("reverted_card_payment?", True, True),
        ("The intent is reverted_card_payment? I think.", False, True),
        ("This is about a reverted card payment?", False, True),
        ("Either age_limit or reverted_card_payment?", False, False),
        ("refund not showing up", False, False),
    ],
)
def test_the_last_intent_of_a_long_sorted_file_is_read_leniently_too(tmp_path, text, strict, lenient):
    config = load_training_config("cpu-banking77", None, intents(tmp_path, each=600))
    with open_mix(config) as mix:
        problem = next(each for each in mix.tasks["banking77"].held_out("eval", 6) if each.answer == INTENTS[-1])
        [group] = TaskScorer(mix.tasks, config).score([Group(problem, (Trajectory(text=text),))])
    score = group.trajectories[0].score
    assert (score.correct, score.lenient) == (strict, lenient)
