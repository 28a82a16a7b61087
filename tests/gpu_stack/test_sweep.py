import json
import shlex

import pytest
from safetensors.torch import load_file

from fastgrpo.backends import unsloth_loading
from fastgrpo.runs import Weights
from tests.gpu_stack import runs


@runs.on("l4")
def test_a_sweep_gives_each_trial_a_new_adapter_on_one_engine(card, real_gpu, qwen, cli, tmp_path, monkeypatch):
    loads = []
    load = unsloth_loading.load_model
    monkeypatch.setattr(unsloth_loading, "load_model", lambda *given: loads.append(given) or load(*given))
    lists = {"lora__rank": "4,16", "lora__targets": "null,[attention]"}
    flags = runs.flags(qwen, **lists, train__steps=3, eval__every=1, eval__size=2, eval__keep="last")
    swept = cli("sweep", *flags, "--output", tmp_path / "sweep", "--json")
    assert (swept.returncode, len(loads)) == (0, 1), swept.stderr
    result = json.loads(swept.stdout.splitlines()[-1])  # pytest also gives it what Unsloth prints

    for setting in result["settings"]:
        trial = tmp_path / "sweep" / setting["trials"][0]
        tensors = load_file(trial / f"checkpoints/checkpoint-{setting['step']}/adapter_model.safetensors")
        assert {min(tensor.shape) for tensor in tensors.values()} == {int(setting["values"]["lora.rank"])}
        assert any("mlp" in name for name in tensors) == (setting["values"]["lora.targets"] == "null")
        assert max(runs.series(trial, "sampler_gap")) < runs.ROUNDING
        assert runs.series(trial, "kl")[0] == 0  # nothing is left of the trial before

    assert cli(*shlex.split(result["command"])[1:]).returncode == 0
    winner, again = Weights.find(tmp_path / "sweep").path, tmp_path / "sweep-winner"
    assert runs.series(winner, "kl")[-1] > 0
    if not real_gpu:  # on a card, rounding can change a sampled token
        assert runs.series(again, "grad_norm") == pytest.approx(runs.series(winner, "grad_norm"), rel=0.01)
