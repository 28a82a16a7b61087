"""`fastgrpo train --gpus N` with a real `vllm serve` and a real torchrun."""

import subprocess
import sys

import psutil
import pytest

from fastgrpo.core import hardware
from tests.gpu_stack import rig, runs


def test_one_command_starts_and_stops_a_4_bit_replica_and_two_ranks(qwen, plain_environment, real_gpu, tmp_path):
    if real_gpu and len(hardware.visible_gpus()) < 3:
        pytest.skip("this needs three GPUs")
    cards = {} if real_gpu else {"CUDA_VISIBLE_DEVICES": rig.cards.devices(3)}
    more = {"model__backend": "auto", "model__load_in_4bit": True, "train__shard": True, "train__optimizer": "adamw"}
    flags = runs.flags(qwen, **more, train__steps=4)
    command = [sys.executable, "-m", "fastgrpo", "train", *flags, "--gpus=3", "--replicas=1", f"--output={tmp_path}"]
    ended = subprocess.run(command, env=plain_environment | cards, capture_output=True, text=True, timeout=1500)
    assert ended.returncode == 0, ended.stderr[-5000:]
    assert "rank 1: learns, with 1/2 of the weights" in ended.stderr
    assert ended.stdout.count("The run is in") == 1
    runs.assert_rollouts_follow_the_weights(tmp_path)

    log = str(tmp_path / "replicas/replica-0.log")
    for process in psutil.process_iter(["open_files"]):
        assert log not in [file.path for file in process.info["open_files"] or ()]
