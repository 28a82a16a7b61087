"""A script on several processes. The checks that run on each rank are in two_ranks.py."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import fastgrpo
from fastgrpo.core.textfiles import read_records
from tests.compat.scripts import make
from tests.torchrun import torchrun


@pytest.mark.slow
def test_under_torchrun(model, tmp_path):
    torchrun(2, "tests.compat.two_ranks", model, tmp_path, "as_trl", "resuming", "the_best", "environments")
    tables = (tmp_path / "as_trl" / "evaluation" / name / "completions" for name in ("ours", "theirs"))
    ours, theirs = (pd.read_parquet(folder / "completions_00003.parquet") for folder in tables)
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-5)


@pytest.mark.slow
def test_under_accelerate_launch_a_failure_on_one_rank_ends_both_and_is_saved(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    config = tmp_path / "accelerate.yaml"  # MULTI_CPU would need mpirun. `use_cpu` keeps these ranks on gloo
    config.write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_processes: 2\n")
    command = [Path(sys.executable).with_name("accelerate"), "launch", "--config_file", config]
    command += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    command += ["-m", "tests.compat.two_ranks", model, tmp_path, "failing"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True)
    assert done.returncode and "ZeroDivisionError" in done.stderr, done.stderr[-6000:]
    assert len(read_records(tmp_path / "failing" / "rollouts.jsonl")) == 2 * 16
    assert [path.name for path in (tmp_path / "failing").glob("checkpoint-*")] == ["checkpoint-2"]
    # One process can go on from what two have saved.
    assert make(model, tmp_path / "failing").train(resume_from_checkpoint=True).global_step == 3


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ACCELERATE_USE_FSDP": "true"}, "asks for FSDP"),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "asks for DeepSpeed"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "asks for Megatron"),
        ({"ACCELERATE_USE_PARALLELISM_CONFIG": "true"}, "asks for a parallelism config"),
        ({"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "2"}, "2 processes were launched"),
    ],
)
def test_what_a_launcher_cannot_ask_for_is_refused_before_the_model_loads(tmp_path, monkeypatch, variables, message):
    args = fastgrpo.GRPOConfig(str(tmp_path), use_cpu=True)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(fastgrpo.UserError, match=message):
        fastgrpo.GRPOTrainer("no/model", print, args)


def test_accelerates_mixed_precision_counts(model, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert make(model, tmp_path).backend.dtype == torch.bfloat16
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    with pytest.raises(fastgrpo.UserError, match="mixed_precision=fp8"):
        make(model, tmp_path)
