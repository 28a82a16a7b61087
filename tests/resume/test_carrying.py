"""`rollout.max_lag`: unfinished rows go on under new weights, and none is lost or too stale."""

import json
import shutil

import pytest

import fastgrpo
from fastgrpo.backends.samplers import decode
from fastgrpo.config import load_config
from fastgrpo.core.records import trajectories_of
from fastgrpo.core.textfiles import read_records
from fastgrpo.training.batches import RolloutBatches
from tests.resume.rig import Crash, During, crash, interrupt, outcome, table_settings


@pytest.fixture(scope="module")
def ragged(tiny, tmp_path_factory):
    """A model for which one token in twelve ends a row."""
    model = shutil.copytree(tiny(), tmp_path_factory.mktemp("ragged") / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, 260, 12))}))
    return model


@pytest.fixture
def run(ragged, tmp_path, monkeypatch):
    monkeypatch.setitem(decode.SLOTS, "cpu", 8)

    def train(*callbacks, output="run", **more):
        settings = {"rollout__max_lag": 2, "rollout__max_tokens": 40, "train__steps": 9} | more
        return fastgrpo.train(
            output=tmp_path / output, settings=table_settings(ragged, **settings), callbacks=callbacks
        )

    return train


@pytest.fixture
def batches(monkeypatch):
    """Each step that took a batch, with its trajectories."""
    seen, take = {}, RolloutBatches.next

    def noted(self, step, trainer_state):
        batch = take(self, step, trainer_state)
        seen[step] = trajectories_of(batch.groups)
        return batch

    monkeypatch.setattr(RolloutBatches, "next", noted)
    return seen


@pytest.mark.parametrize("more", [{}, {"rollout__dynamic_sampling": 2}, {"rollout__overlap": 2}])
def test_rows_carry_over_within_the_bound(run, batches, more):
    result = run(train__learning_rate=0.05, **more)
    lags = [step - 1 - version for step, rows in batches.items() for row in rows for version in row.versions]
    assert (min(lags), max(lags)) == (0, 2)
    assert any(len(set(row.versions)) > 1 for rows in batches.values() for row in rows)
    for line in result.metrics:
        versions = [version for row in batches[line["step"]] for version in row.versions]
        assert line["lag"] == pytest.approx(line["step"] - 1 - sum(versions) / len(versions))
        assert len(versions) == line["tokens"]
    # The gap counts only the tokens of the current weights, which are far from the older ones.
    mixed = [line for line in result.metrics if line["lag"] and "sampler_gap" in line]
    assert mixed and all(line["sampler_gap"] < 1e-4 for line in mixed)
    assert any(line["clip_fraction"] for line in mixed)


def test_every_step_has_the_problems_of_a_plain_run_and_no_row_is_cut(run, batches):
    carried = run()
    assert all(len(row.versions) == 40 for rows in batches.values() for row in rows if row.truncated)
    assert max(len(row.versions) for rows in batches.values() for row in rows) > 25
    plain = run(output="plain", rollout__max_lag=0)
    first, second = (
        [(r["step"], r["prompt"]) for r in read_records(each.output / "rollouts.jsonl")] for each in (carried, plain)
    )
    assert first == second
    assert {line["lag"] for line in plain.metrics} == {0}


@pytest.mark.parametrize(
    "more", [{}, {"train__updates_per_batch": 2, "rollout__oversample": 1.5, "eval__size": 2, "eval__every": 2}]
)
def test_a_run_resumes_exactly_from_every_step(run, more):
    for step in range(2, 9):
        action, error = [(interrupt, KeyboardInterrupt), (crash, Crash)][step % 2]
        with pytest.raises(error):
            run(During(step, action), train__save_every=1, **more)
    assert outcome(run(train__save_every=1, **more).output) == outcome(run(output="whole", **more).output)


def test_steps_ahead_turns_a_recipes_lag_off_but_not_the_users():
    assert load_config("gpu").rollout.batches_ahead == load_config("gpu").rollout.max_lag > 0
    assert load_config("gpu", None, {"rollout.steps_ahead": 1}).rollout.batches_ahead == 0
    assert load_config("gpu", None, {"rollout.steps_ahead": 1, "rollout.max_lag": 2}).rollout.batches_ahead == 2
    assert load_config("cpu-sums", None, {"rollout.max_lag": 0}).rollout.batches_ahead == 0


def test_where_no_row_can_be_carried_a_recipe_samples_two_whole_batches():
    rollout = load_config("gpu", None, {"task.tools": ["calculator"]}).rollout
    assert (rollout.max_lag, rollout.steps_ahead) == (0, 2)
