import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastgrpo import UserError
from fastgrpo.sweep.grid import parse_grid
from fastgrpo.sweep.plan import cut_steps

RANKS = "lora.rank=4,8"


def values_of(assignment):
    key = assignment.partition("=")[0]
    grid = parse_grid([assignment, RANKS])
    return grid.swept.get(key) or [grid.fixed[key]]


@pytest.mark.parametrize(
    ("assignment", "values"),
    [
        ("train.learning_rate=1e-4, 3e-4", ["1e-4", "3e-4"]),
        ("train.beta=null,0.1", ["null", "0.1"]),
        ("train.algorithm=grpo,dapo", ["grpo", "dapo"]),
        ("train.adam_betas=[0.9,0.99]", ["[0.9,0.99]"]),
        ("lora.targets=[attention],[q_proj, v_proj],null", ["[attention]", "[q_proj, v_proj]", "null"]),
        ("task.params={min_terms: 2, max_terms: 3}", ["{min_terms: 2, max_terms: 3}"]),
        ('rollout.stop=["],", "a"]', ['["],", "a"]']),
        ("prompt.system=Don't guess", ["Don't guess"]),
        ('prompt.system="Be brief, or else"', ["Be brief, or else"]),
        ("prompt.system='a, b',\"\",null", ["a, b", "", "null"]),
        ("prompt.template_args.enable_thinking=true,false", ["true", "false"]),
    ],
)
def test_the_schema_tells_a_list_from_a_value(assignment, values):
    assert values_of(assignment) == values


@given(st.lists(st.text("ab,'\"[]{}\\= "), min_size=2, max_size=4))
def test_quoted_texts_come_back_as_they_were(texts):
    assert values_of("prompt.system=" + ",".join(map(json.dumps, texts))) == texts


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["prompt.system=Be brief, or else"], "ambiguous"),
        (["lora.targets=q_proj,v_proj"], r"ambiguous.*\[a\],\[b\]"),
        (["train.adam_betas=0.9,0.99"], "ambiguous"),
        (["rollout.stop=a,b"], "ambiguous"),
        (["model.name=a,b"], "cannot be swept, because all trials share one loaded model"),
        (["model.load_in_4bit=true,false"], "model.load_in_4bit cannot be swept"),
        (["task.params.max_terms=2,3"], "task.params.max_terms cannot be swept"),
        (["task.format_weight=0,0.2"], "task.format_weight cannot be swept"),
        (["eval.samples=1,2"], "eval.samples cannot be swept"),
        (["train.steps=10,20"], "train.steps cannot be swept"),
        (["train={steps: 1},{steps: 2}"], "whole section"),
        (["rollout.max_tokens=1,024"], "a comma parts two values"),
        (["lora.rank=4,"], "empty value"),
        (["lora.rank=4", "lora.rank=8"], "given twice"),
        (["lora.rank=4", "train.seed=0,1"], "nothing to choose"),
        (["lora.rank"], "KEY=VALUE"),
    ],
)
def test_what_is_ambiguous_or_cannot_be_compared_is_refused(assignments, message):
    with pytest.raises(UserError, match=message):
        parse_grid(assignments)


def test_seeds_come_from_either_place():
    assert parse_grid([RANKS], ["0,1", "2"]).seeds == parse_grid([RANKS, "train.seed=0,1,2"]).seeds == ["0", "1", "2"]
    with pytest.raises(UserError, match="not both"):
        parse_grid([RANKS, "train.seed=0"], ["1"])


@given(st.integers(2, 100), st.integers(1, 2000), st.integers(1, 100))
def test_the_cuts_leave_one_setting_and_fall_on_validations(settings, steps, interval):
    cuts = cut_steps(settings, steps, interval)
    assert 2 ** (len(cuts) - 1) < settings <= 2 ** len(cuts)
    assert cuts == sorted(cuts)
    assert all(0 < cut <= steps and (cut == steps or cut % interval == 0) for cut in cuts)
