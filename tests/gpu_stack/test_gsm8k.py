"""The gsm8k preset on each card: train, evaluate and export, on a few rows in its layout."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from fastgrpo.core.textfiles import read_records
from tests.gpu_stack import runs
from tests.tiny import make_tokenizer


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gsm8k")
    for split, numbers in {"train": range(8, 20), "test": range(20, 24)}.items():
        rows = [
            {
                "question": f"Mo has {n} figs and eats {n - 7}. How many are left?",
                "answer": f"{n} - {n - 7} = 7\n#### 7",
            }
            for n in numbers
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def guesser(qwen, tmp_path_factory):
    """A random model that mostly writes 7, 3, spaces and full stops, so that some of its answers are right."""
    folder = shutil.copytree(qwen, tmp_path_factory.mktemp("models") / "guesser")
    weights = load_file(folder / "model.safetensors")
    # The embeddings are tied: all tokens carry one large feature, and those with more of it are likelier.
    embeddings = weights["model.embed_tokens.weight"]
    embeddings[:, 0] = 4
    embeddings[make_tokenizer().encode("7 3."), 0] = 4.5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@runs.on("t4", "l4", "a100")
def test_the_preset_trains_evaluates_and_exports(card, guesser, data, cli, tmp_path):
    run, merged = tmp_path / "run", tmp_path / "merged"
    small = {"prompt__style": "none", "prompt__shots": 1, "train__steps": 4, "rollout__stop": "."}
    trained = cli(
        *("train", *runs.flags(guesser, **small, **runs.SAMPLING_AHEAD), "--task", "gsm8k", "--output", run),
        *(f"--set=task.data={data}/train.jsonl", f"--set=task.eval_data={data}/test.jsonl"),
    )
    assert trained.returncode == 0, trained.stderr
    rollouts = read_records(run / "rollouts.jsonl")
    assert {(rollout["answer"], rollout["correct"], rollout["reward"]) for rollout in rollouts} == {
        ("7", True, 1),
        ("7", False, 0),
    }
    assert max(runs.series(run, "sampler_gap")) < runs.ROUNDING
    assert max(runs.series(run, "kl")) > 0

    evaluated = cli("eval", "--adapter", run, "--json")
    assert evaluated.returncode == 0, evaluated.stderr
    result = json.loads(evaluated.stdout.splitlines()[-1])["tasks"]["gsm8k"]
    assert (result["n"], result["training_overlap"]) == (4, 0)
    assert result == json.loads((run / "eval.json").read_text())["tasks"]["gsm8k"]

    exported = cli("export", run, "--format", "merged", "--output", merged)
    assert exported.returncode == 0, exported.stderr
    name = "model.layers.0.mlp.down_proj.weight"
    base, found = (load_file(folder / "model.safetensors")[name].float() for folder in (guesser, merged))
    adapter = load_file(run / "adapter_model.safetensors")
    down, up = (adapter[f"base_model.model.{name.replace('weight', f'lora_{side}.weight')}"] for side in "AB")
    assert torch.cosine_similarity((found - base).flatten(), (up @ down).flatten(), 0) > 0.5
