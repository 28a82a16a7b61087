"""A reward that is added to data with answers stands beside the accuracy reward."""

import pytest

from fastgrpo.config import load_config
from fastgrpo.config.earlier import migrated
from fastgrpo.config.stored import with_stored_values
from fastgrpo.core.errors import UserError
from fastgrpo.core.records import Group
from fastgrpo.problems.mix import open_mix
from fastgrpo.rewards.functions import made_up
from fastgrpo.rollouts.scorer import TaskScorer

ASKED = {"role": "user", "content": "3 + 4?"}


def flat(completions):
    return [0.5] * len(completions)


def rewards_of(config, *texts):
    with open_mix(config) as mix:
        group = Group(mix.next_problem(), tuple(map(made_up, texts)))
        return [each.score.rewards for each in TaskScorer(mix.tasks, config).score([group])[0].trajectories]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "3 + 4?", "Answer": 7},
        {"question": "3 + 4?", "answer": "Three and four make seven, as anyone can count on their two hands.\n#### 7"},
        {"question": "3 + 4?", "choices": [7, 8], "label": "7"},
        {"messages": [ASKED, {"role": "assistant", "content": "7"}]},
    ],
)
def test_the_answer_that_a_completion_states_earns_accuracy(row):
    config = load_config(task={"data": [row], "rewards": [flat]})
    found = rewards_of(config, "7", "So 3 + 4 = 7.", "<answer>7</answer>", "8", "It is 7 or 8.")
    assert found == [{"accuracy": value, "flat": 0.5} for value in (1, 1, 1, 0, 0)]


def test_with_a_style_the_tags_count_as_they_do_without_a_reward():
    config = load_config({"prompt": {"style": "answer"}}, {"data": [{"prompt": "?", "answer": 7}], "rewards": [flat]})
    assert [each["accuracy"] for each in rewards_of(config, "<answer>7</answer>", "<answer>3+4=7</answer>")] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "keys"),
    [
        (7, {"accuracy_weight": 0}),
        (7, {"rewards": [{"function": flat, "name": "accuracy"}]}),
        ({"numbers": [3, 4]}, {}),
        ([3, 4], {}),
        (None, {}),
        ("A good reply is polite, names both of the numbers, and explains how they add up.", {}),
    ],
)
def test_accuracy_is_left_out_where_it_is_switched_off_replaced_or_cannot_be_matched(answer, keys):
    config = load_config(task={"data": [{"question": "3 + 4?", "answer": answer}], "rewards": [flat], **keys})
    assert [*rewards_of(config, "7")[0].values()] == [0.5]


def test_one_missing_answer_does_not_switch_it_off(table):
    rows = [{"question": str(n), "answer": n or None} for n in range(5)]
    with pytest.raises(UserError, match="row 1, for the accuracy reward: the answer is missing"):
        table(None, rows, rewards=[flat])


def test_a_stored_run_keeps_its_rewards_prompts_and_code_page(tmp_path):
    (tmp_path / "a.csv").write_bytes("question,A,B,answer\nCafé?,x,y,B\n".encode("cp1252"))
    task = {"data": tmp_path / "a.csv", "rewards": [flat]}
    stored = load_config(task=task).resolved()
    del stored["task"]["reader_version"]
    resumed = with_stored_values(load_config(task=task), migrated(stored), names_recipe=False)
    for config in (load_config(migrated(stored)), resumed):
        assert rewards_of(config, "B") == [{"flat": 0.5}]
        with open_mix(config) as mix:
            assert mix.next_problem().question == "Café?"
