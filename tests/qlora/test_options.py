import logging
import os
import shlex

import pytest

from fastgrpo import UserError
from fastgrpo.qlora.options import in_flags, parse_options


def parse(flags):
    return parse_options(["--grpo-mode", "--model", "base.gguf", *shlex.split(flags)])


def test_a_drivers_flags_reach_the_config(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fastgrpo"), "propagate", True)
    options = parse(
        "--lora-out out.gguf --lora-rank 16 --lora-alpha 8.0 -c 2048 -b 4096 -ub 512 -ngl 999 -lr 2e-4 "
        "--grad-checkpoint 48 --shuffle-dataset --n-gen 6 --n-steps 20 --grpo-temp 0.7 --grpo-max-tokens 100 "
        "--save-every 5 --lora-targets attn_q,attn_out,ffn --freeze-layers 2 -ctk q8_0 "
        "-mg 0 --seed 7 --set train.beta=0.1"
    )
    config = options.config
    assert (config.lora.rank, config.lora.alpha, config.lora.freeze_layers) == (16, 8, 2)
    assert config.lora.targets == ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    assert (config.model.name, config.model.max_seq_length) == ("base.gguf", 2048)
    assert (config.train.learning_rate, config.train.seed, config.train.steps) == (2e-4, 7, 20)
    assert config.train.beta == 0.1
    rollout = config.rollout
    assert (rollout.num_generations, rollout.temperature, rollout.max_tokens) == (6, 0.7, 100)
    assert (options.save_every, options.checkpoint(5).name) == (5, "out.ckpt5.gguf")
    assert "-b 4096 -ub 512 --grad-checkpoint 48 --shuffle-dataset -ctk q8_0 -mg 0" in caplog.text


def test_alpha_0_is_the_rank():
    assert parse("--lora-rank 4 --lora-alpha 0").config.lora.alpha == 4


@pytest.mark.parametrize(("layers", "visible"), [("0", ""), ("999", "1"), ("-1", "1")])
def test_ngl_0_hides_the_gpu(layers, visible, monkeypatch):
    monkeypatch.setattr("fastgrpo.core.hardware.has_nvidia_gpu", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    parse(f"-ngl {layers}")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--n-gen 1", "--n-gen should be"),
        ("--n-steps many", "--n-steps"),
        ("--n-steps", "--n-steps"),
        ("-lr nan", "-lr should be"),
        ("--grpo-temp 0", "--grpo-temp should be"),
        ("-c 256", "--grpo-max-tokens leaves no room for a prompt: raise -c"),
        ("--lora-targets attn_x", "cannot adapt 'attn_x'"),
        ("--lora missing.gguf", "no file missing.gguf"),
        ("--lora-out base.gguf", "replace the base"),
        ("--lora-out .", "is a folder"),
        ("--set rollout.prompts_per_step=2", "cannot be changed"),
        ("--set train.updates_per_batch=2", "one update for each prompt"),
    ],
)
def test_mistakes_are_named_by_flag(flags, message):
    with pytest.raises(UserError) as refusal:
        parse(flags)
    assert message in in_flags(str(refusal.value))


def test_an_output_that_cannot_be_written_names_our_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError) as refusal:
        parse_options(["--grpo-mode", "--model", "base.gguf", "--lora-out", str(tmp_path / "file" / "out.gguf")])
    assert "Choose another --lora-out" in in_flags(str(refusal.value))
