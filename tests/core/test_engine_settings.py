"""What we tell Unsloth and vLLM, worked out without them."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from fastgrpo.backends import room, switches
from fastgrpo.backends.vllm_engine import slots
from fastgrpo.config import load_config
from fastgrpo.core.hardware import GIB
from tests.gpu_stack import rig

FLASHINFER, MERGE = "UNSLOTH_VLLM_NO_FLASHINFER", "UNSLOTH_VLLM_MERGED_ROLLOUT"


@pytest.fixture(autouse=True)
def no_variables():
    with patch.dict(os.environ, clear=True):
        yield


def test_statistics_and_block_compilation_are_off_and_merging_is_left_to_unsloth(caplog):
    switches.apply()
    assert dict(os.environ).items() >= {"VLLM_NO_USAGE_STATS": "1", "UNSLOTH_BLOCK_COMPILE": "0"}.items()
    assert "UNSLOTH_DISABLE_STATISTICS" in os.environ
    assert MERGE not in os.environ
    assert switches.allows_merging()
    assert not caplog.text


def test_a_users_value_stays(caplog):
    os.environ.update({"UNSLOTH_BLOCK_COMPILE": "1", MERGE: "0"})
    switches.apply()
    assert (os.environ["UNSLOTH_BLOCK_COMPILE"], switches.allows_merging(), caplog.text) == ("1", False, "")


def test_an_engine_that_could_only_merge_is_not_built(caplog):
    os.environ[MERGE] = "attention"
    switches.apply()
    assert MERGE not in os.environ
    assert f"Ignoring {MERGE}=attention" in caplog.text


@pytest.mark.parametrize(
    ("capability", "takes_images", "users", "expected"),
    [
        ((7, 5), False, None, "1"),
        ((7, 5), True, None, "1"),
        ((7, 5), False, "0", "0"),
        ((8, 9), False, None, "1"),
        ((8, 9), False, "0", "0"),
        ((8, 9), True, None, None),
    ],
)
def test_flashinfer(capability, takes_images, users, expected):
    os.environ.update({FLASHINFER: users} if users else {})
    assert (os.environ | switches.flashinfer(capability, takes_images)).get(FLASHINFER) == expected


def test_the_rig_sets_none_of_our_switches_and_the_docs_list_both(tmp_path):
    rigs = rig.environment("t4", tmp_path).keys() | rig.switches.WHILE_IMPORTING | rig.switches.ENGINE_ARGUMENTS.keys()
    switches.apply()
    ours = os.environ.keys() - {"PYTEST_CURRENT_TEST"} | {FLASHINFER, MERGE}
    assert not ours & rigs
    places = {"PATH", "LIBRARY_PATH", "PYTHONPATH", rig.cards.VARIABLE, *rig.containment(tmp_path)}
    for page, names in {"docs/hardware.md": ours, "CONTRIBUTING.md": rigs}.items():
        text = (Path(__file__).parents[2] / page).read_text()
        assert [name for name in names - places if f"`{name}" not in text] == []


@pytest.mark.parametrize(
    ("prompts", "problems", "gibibytes", "expected"),
    [
        (8, 0, 22.5, 64),  # a step's rows
        (4, 0, 7.8, 32),
        (4, 40, 15, 40),  # an evaluation's
        (4, 200, 15, 60),  # as many of them as is cheap
        (4, 200, 80, 200),
        (32, 0, 80, 257),  # never 256
        (200, 0, 15, 240),  # a step too large for the card takes turns
    ],
)
def test_slots(prompts, problems, gibibytes, expected):
    settings = {"rollout.prompts_per_step": prompts, "rollout.steps_ahead": 1, "eval.size": problems}
    assert slots(load_config("gpu", None, settings), True, int(gibibytes * GIB)) == expected


def test_slots_for_one_rank_and_for_evaluation_alone():
    config = load_config("gpu", None, {"rollout.prompts_per_step": 5, "rollout.steps_ahead": 1, "eval.size": 0})
    assert slots(config, False, 15 * GIB) == 60
    os.environ.update(WORLD_SIZE="2", LOCAL_RANK="0")
    assert slots(config, True, 15 * GIB) == 24


@pytest.mark.parametrize(("recipe", "card"), [("gpu", "t4"), ("t4", "t4"), ("24gb", "l4"), ("80gb", "h100")])
def test_a_recipe_has_slots_for_two_steps(recipe, card):
    config = load_config(recipe)
    step = config.rollout.prompts_per_step * config.rollout.num_generations
    assert slots(config, True, rig.CARDS[card].mebibytes * 2**20) >= config.rollout.engine_slots(1) == 2 * step


@pytest.mark.parametrize(
    ("tokens", "checkpointing", "expected"),
    [
        (2048, None, [(2048, False), (1024, False), (2048, True), (1024, True)]),
        (4096, False, [(4096, False), (2048, False), (1024, False)]),
        (256, True, [(256, True)]),
    ],
)
def test_micro_batches_shrink_before_checkpointing_comes_on(tokens, checkpointing, expected):
    assert list(room.plans(tokens, checkpointing)) == [room.Plan(*each) for each in expected]


def test_only_this_cards_default_pool_counts_as_free(monkeypatch):
    segments = [
        {"device": device, "segment_pool_id": pool, "total_size": total, "active_size": 1}
        for device, pool, total in [(0, (0, 0), 21), (0, (0, 1), 301), (0, (1, 0), 4001), (1, (0, 0), 50001)]
    ]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (5, 10**6))
    assert room.free_gpu_bytes(torch.device("cuda", 0)) == 25
