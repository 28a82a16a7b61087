"""`rollout.servers` against real `vllm serve` processes. The trainer runs in a process of its own, without Unsloth."""

import os
import shutil
import signal
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import requests
from transformers import AutoModelForCausalLM, TrainerCallback

import fastgrpo
from fastgrpo import UserError
from fastgrpo.config import load_config
from fastgrpo.core.textfiles import read_records
from fastgrpo.training.learner import Learner
from tests.gpu_stack import fresh, runs
from tests.gpu_stack.runs import PROMPTS, ROUNDING, sampler_gap, sampling
from tests.gpu_stack.servers import Server
from tests.gradients import nudge

STEPS, PROMPTS_PER_STEP, SAMPLES = 12, 4, 8
# In float32 on both sides: bfloat16 would round a small step of every weight, which a CPU's trainer does not.
WHOLE = {"model__full_finetuning": True, "model__load_in_4bit": False, "model__dtype": "float32"}


def on(urls, **more):
    return {"model__backend": "auto", "rollout__servers": urls, "train__optimizer": "adamw"} | more


def serve(model, environment, log, *options, **more):
    config = load_config("gpu", None, runs.settings(model, **on("http://any", rollout__max_lag=1, **more)))
    return closing(Server(config, environment, log, *options))


@pytest.fixture(scope="module")
def servers(qwen, plain_environment, tmp_path_factory):
    logs = tmp_path_factory.mktemp("servers")
    with serve(qwen, plain_environment, logs / "0") as first, serve(qwen, plain_environment, logs / "1") as second:
        first.wait()
        second.wait()
        yield first, second


def in_new_process(function, *arguments, environment):
    fresh.run(function, *map(str, arguments), backend="portable", environment=environment)


def check_weights_and_refusals(model, url, sibling):
    with runs.open_backend(model, **on(url)) as backend:
        nudge(backend.trainable_parameters, 0.05)
        earlier = backend.publish()
        before = backend.sample(PROMPTS, sampling(backend))
        assert sampler_gap(backend, before) < ROUNDING

        nudge(backend.trainable_parameters, 0.05, seed=1)
        assert sampler_gap(backend, backend.sample(PROMPTS, sampling(backend))) < ROUNDING
        again = backend.sample(PROMPTS, replace(sampling(backend), weights=earlier))
        assert sampler_gap(backend, again) > 4 * ROUNDING
        assert [group[0].ids[:2] for group in again] == [group[0].ids[:2] for group in before]

        base = backend.sample(PROMPTS, replace(sampling(backend), trained=False))
        with backend.policy(trained=False):
            assert sampler_gap(backend, base) < ROUNDING

    refusals = {
        "another base model": (sibling, {}),
        r"(?s)did not take the adapter.*--max-lora-rank 16": (model, {"lora__rank": 12}),
        "context of 1536 tokens": (model, {"model__max_seq_length": 2000}),
        "answered /v1/models with 404": (model, {"rollout__servers": f"{url}/elsewhere"}),
        r"(?s)/weight_info with 404.*VLLM_SERVER_DEV_MODE=1": (model, WHOLE),
    }
    for message, (name, more) in refusals.items():
        with pytest.raises(UserError, match=message), runs.open_backend(name, **on(url) | more):
            pass


def test_a_request_gets_the_version_that_it_names(servers, qwen, plain_environment, tmp_path):
    sibling = shutil.copytree(qwen, tmp_path / qwen.name)
    model = AutoModelForCausalLM.from_pretrained(qwen)
    nudge(model.parameters(), 0.02)
    model.save_pretrained(sibling)
    in_new_process(check_weights_and_refusals, qwen, servers[0].url, sibling, environment=plain_environment)
    assert servers[0].models() == [str(qwen)], "adapters should not pile up"


def low_tokens(completion_ids):
    return [fmean(token < 128 for token in ids) for ids in completion_ids]


class Faults(TrainerCallback):
    """Freezes the first replica's engine for a while, behind a server that still answers. Later, kills the second."""

    def __init__(self, first, second):
        self.engine = psutil.Process(int(first)).children(recursive=True)
        self.second = int(second)

    def on_step_begin(self, args, state, control, **_):
        for process in self.engine:
            if state.global_step == 2:
                process.suspend()
            if state.global_step == 4:
                process.resume()
        if state.global_step == 7:
            os.killpg(self.second, signal.SIGKILL)


def train_through_faults(model, urls, output, *processes):
    versions, gaps = {}, []
    accumulate = Learner.accumulate

    def checking(self, batch, *arguments, **options):
        """Compare the sampled log-probs with the trainer's, under the version that was asked for and the next."""
        versions[self.version] = [each.detach().clone() for each in self.backend.trainable_parameters]
        own = []
        for version in (batch.policy_version, self.version):
            with self.backend._swapped(versions[version]):
                table = self.logprobs(batch.rows)
            sampled = [
                [p for p, is_own in zip(row.sampled_logprobs, row.mask, strict=True) if is_own] for row in batch.rows
            ]
            own.append(fmean(abs(p - float(table[r, t])) for r, line in enumerate(sampled) for t, p in enumerate(line)))
        gaps.append(own)
        return accumulate(self, batch, *arguments, **options)

    Learner.accumulate = checking
    more = {"rollout__max_lag": 1, "rollout__server_timeout": 20, "train__steps": STEPS, "eval__size": 4}
    more |= {"rollout__prompts_per_step": PROMPTS_PER_STEP, "prompt__style": "none", "train__learning_rate": 0.005}
    more |= {"rollout__temperature": 0.4}
    task = {"data": [{"prompt": f"{number}?"} for number in range(100)], "rewards": [low_tokens]}
    settings = runs.settings(model, **on(urls, **more))
    fastgrpo.train("gpu", task=task, output=output, settings=settings, callbacks=[Faults(*processes)])
    assert max(asked for asked, _ in gaps) < ROUNDING
    assert all(asked < current / 3 for asked, current in gaps[1:]), gaps


def test_a_run_learns_although_one_replica_hangs_and_one_is_killed(servers, qwen, plain_environment, tmp_path):
    urls = ",".join(server.url for server in servers)
    processes = [server.pid for server in servers]
    in_new_process(train_through_faults, qwen, urls, tmp_path, *processes, environment=plain_environment)

    rewards = runs.series(tmp_path, "reward")
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.2
    assert runs.series(tmp_path, "lag") == [0] + [1] * (STEPS - 1)
    rollouts = read_records(tmp_path / "rollouts.jsonl")
    assert len(rollouts) == STEPS * PROMPTS_PER_STEP * SAMPLES
    assert len({(line["step"], line["prompt"]) for line in rollouts}) == STEPS * PROMPTS_PER_STEP
    assert len({line["prompt"] for line in rollouts}) == STEPS * PROMPTS_PER_STEP
    problems = tmp_path / "eval_problems.jsonl"
    assert runs.completions(problems, "base") != runs.completions(problems, "trained")


def check_whole_models(model, url, output):
    with runs.open_backend(model, **on(url, **WHOLE)) as backend:
        for seed in range(2):
            nudge(backend.trainable_parameters, 0.02, seed)
            trained, base = (
                backend.sample(PROMPTS, replace(sampling(backend), trained=flag)) for flag in (True, False)
            )
            assert sampler_gap(backend, trained) < ROUNDING < sampler_gap(backend, base) / 4
    more = WHOLE | {"train__steps": 3, "train__learning_rate": 2e-4, "train__beta": 0.01}  # every row is measured
    fastgrpo.train("gpu", output=output, settings=runs.settings(model, **on(url, **more)))
    runs.assert_rollouts_follow_the_weights(Path(output))


def test_a_replica_follows_full_fine_tuning(qwen, plain_environment, tmp_path):
    environment = plain_environment | {"VLLM_API_KEY": "a-key-for-this-test"}
    with serve(qwen, environment, tmp_path / "log", **WHOLE, eval__suite="quick") as server:
        server.wait()
        assert requests.get(f"{server.url}/weight_info", timeout=60).status_code == 401
        in_new_process(check_whole_models, qwen, server.url, tmp_path / "run", environment=environment)
