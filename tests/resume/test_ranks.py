import pytest
import torch

import fastgrpo
from fastgrpo.core.textfiles import read_records
from tests.gradients import relative_error
from tests.resume.rig import outcome, table_settings
from tests.resume.two_ranks import BATCHES, WARM, measure_gradients
from tests.torchrun import torchrun


@pytest.mark.slow
def test_two_ranks_train_as_one(tiny, tmp_path):
    stdout = torchrun(2, "tests.resume.two_ranks", tiny(), tmp_path).stdout
    first, second = (torch.load(tmp_path / f"rank-{index}.pt") for index in range(2))

    one_rank = measure_gradients(tiny(), tmp_path / "unused")
    for name in BATCHES:
        expected, found = one_rank[name], first["gradients"][name]
        assert relative_error(found["gradient"], expected["gradient"]) < 1e-5
        assert found["metrics"] == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-6)
        assert torch.equal(found["gradient"], second["gradients"][name]["gradient"])
    assert [second["gradients"][name]["rows"] > 0 for name in BATCHES] == [True, False]

    assert torch.equal(first["weights"], second["weights"])
    assert first["rewards"] == second["rewards"]
    alone = outcome(tmp_path / "alone")
    assert [line["step"] for line in alone["metrics"]] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in alone["validation"]] == [0, 2, 4, 6]
    assert len(alone["rollouts"]) == 6 * 3 * 3

    assert first["steps"] == second["steps"] == [[1, 2, 3], [4, 5, 6]]
    assert outcome(tmp_path / "resumed") == alone
    assert "the judge is down" in first["error"]
    assert first["after the error"] == [2, 3, 4]
    assert outcome(tmp_path / "rescued") == outcome(tmp_path / "unbroken")
    assert first["saved"] == second["saved"] == [1, 2, 3]

    assert torch.equal(first["warm weights"], second["warm weights"])
    single = fastgrpo.train(output=tmp_path / "single", settings=table_settings(tiny(), **WARM)).output
    losses = [[line["loss"] for line in read_records(run / "warm_start.jsonl")] for run in (tmp_path / "warm", single)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)

    assert len(outcome(tmp_path / "command")["metrics"]) == 2
    assert stdout.count(str(tmp_path / "command")) == 1
