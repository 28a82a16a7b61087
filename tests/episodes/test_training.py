"""Whole runs on episodes, with a real sampler."""

import json
import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer, TrainerCallback

import fastgrpo
from fastgrpo.config import load_config
from fastgrpo.core.textfiles import append_records, read_records
from fastgrpo.export import export_model
from fastgrpo.problems.mix import open_mix
from fastgrpo.rollouts.worker import RolloutWorker
from fastgrpo.tracking.alerts import AlertRules
from fastgrpo.training.batches import make_batch
from tests import gradients
from tests.episodes.plays import ROWS, Echo, add
from tests.export.llama_cpp import llama_server, needs_llama_cpp
from tests.tiny import quick_settings

LETTERS = list("abcdefghijklmnopqrstuvwxyz")  # as stop texts, so that a random model's turns end


def game_settings(model, **more):
    return quick_settings(model, **{"rollout__stop": LETTERS, "rollout__max_tokens": 60} | more)


def played(trainer, problems=4):
    with open_mix(trainer.run_config) as mix:
        worker = RolloutWorker.for_tasks(trainer.run_config, mix.tasks, trainer.backend)
        prompts = [worker.renderer.render(mix.next_problem()) for _ in range(problems)]
        return worker.rollout(prompts, worker.renderer.sampling(6, 1.0, seed=0))


@pytest.mark.parametrize(
    "more",
    [{}, {"train__micro_batch_tokens": 40}, {"model__attention": "eager"}, {"rollout__episode_tokens": 90}],
    ids=["shared", "small passes", "plain", "budget"],
)
def test_the_gradient_is_the_plain_masked_one_and_the_sampler_agrees(tiny, tmp_path, more):
    config = load_config(task={"environment": Echo}, settings=game_settings(tiny(), **more))
    with gradients.open_trainer(config, tmp_path) as trainer:
        gradients.nudge(trainer.backend.trainable_parameters, 0.03)
        groups = played(trainer)
        episodes = gradients.trajectories_of(groups)
        assert max(each.outcome.turns for each in episodes) >= 3
        assert max(len(each.completion_ids) for each in episodes) <= (config.rollout.episode_tokens or 1024)
        groups = [g.with_values("score", [replace(t.score, reward=len(t.ids)) for t in g.trajectories]) for g in groups]
        assert trainer.learner.compute_gradient(make_batch(groups, config))["sampler_gap"] < 1e-5
        found = gradients.gradient(trainer.backend)
        expected = gradients.gradient_of(trainer.backend, gradients.plain_loss(trainer, groups))
        assert gradients.relative_error(found, expected) < 1e-4


def test_each_token_of_the_history_is_computed_once(tiny, tmp_path, monkeypatch):
    config = load_config(task={"environment": Echo}, settings=game_settings(tiny(), train__micro_batch_tokens=4096))
    with gradients.open_trainer(config, tmp_path) as trainer:
        passes = []
        trainer.backend.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: passes.append(x[0].numel()))
        episodes = gradients.trajectories_of(played(trainer))
        distinct = {each.ids[:end] for each in episodes for end in range(1, len(each.ids))}
        assert len(distinct) <= sum(passes) < 1.01 * len(distinct)  # two episodes can meet again by chance

        # Without room for a history, the same episodes cost more.
        passes.clear()
        monkeypatch.setattr(trainer.backend, "free_bytes", lambda: 0)
        again = gradients.trajectories_of(played(trainer))
        assert [each.ids for each in again] == [each.ids for each in episodes]
        assert sum(passes) > 1.5 * len(distinct)


class Stop(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2:
            raise KeyboardInterrupt


def test_a_run_resumes_bit_for_bit_and_is_evaluated_probed_and_reported(tiny, tmp_path, cli):
    (tmp_path / "game.py").write_text(
        "from tests.episodes.plays import Echo\n\n"
        "class Loud(Echo):\n    def step(self, text):\n        return '<script>', *super().step(text)[1:]\n"
    )
    task = {"environment": f"{tmp_path}/game.py:Loud"}
    settings = game_settings(tiny(), train__steps=4, train__save_every=1, eval__every=2)
    whole = fastgrpo.train(task=task, output=tmp_path / "whole", settings=settings)
    with pytest.raises(KeyboardInterrupt):
        fastgrpo.train(task=task, output=tmp_path / "cut", settings=settings, callbacks=[Stop()])
    cut = fastgrpo.train(task=task, output=tmp_path / "cut", settings=settings)
    for name in ("adapter_model.safetensors", "rollouts.jsonl", "eval_problems.jsonl"):
        assert (whole.output / name).read_bytes() == (cut.output / name).read_bytes()
    assert all(step["grad_norm"] > 0 and step["turns"] > 2 for step in whole.metrics)

    record = read_records(whole.output / "rollouts.jsonl")[0]
    assert [each["role"] for each in record["messages"]] == ["user", "assistant"] * record["turns"]
    assert "The run trained on none of these seeds" in str(whole.evaluation)
    assert fastgrpo.evaluate(whole.output).tasks == whole.evaluation.tasks
    probe = cli("probe", "--config", whole.output / "config.yaml", "--size", 4, "--json")
    assert 0 < json.loads(probe.stdout)["levels"][0]["accuracy"] < 1
    (whole.output / "eval.json").unlink()
    assert cli("report", whole.output).returncode == 0
    page = (whole.output / "report.html").read_text()
    assert "<small>user</small><pre>&lt;script&gt;</pre>" in page and "<script>" not in page

    (tmp_path / "game.py").write_text((tmp_path / "game.py").read_text().replace("<script>", "changed"))
    with pytest.raises(fastgrpo.UserError, match=r"code of game\.py:Loud has changed"):
        fastgrpo.train(task=task, output=cut.output, settings=settings)


def test_a_mix_may_hold_episodes_and_single_turns(tiny, tmp_path):
    task = {"mix": [{"environment": Echo}, {"name": "chain_sum"}]}
    run = fastgrpo.train(task=task, output=tmp_path, settings=game_settings(tiny(), train__steps=1, eval__size=0))
    lines = read_records(run.output / "rollouts.jsonl")
    assert {(line["task"], "messages" in line) for line in lines} == {("Echo", True), ("chain_sum", False)}


def recording(row, answer=None):
    """As OpenAI's API writes one."""
    function = {"name": "add", "arguments": '{"a": 1, "b": 1}'}
    return [
        {"role": "user", "content": row["question"]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "c", "content": "RECORDED"},
        {"role": "assistant", "content": answer or row["answer"]},
    ]


def warm_settings(model, **more):
    settings = {"warm_start__steps": 2, "train__steps": 0, "prompt__style": "none", "rollout__max_tokens": 90}
    return quick_settings(model, **settings | {"eval__size": 2} | more)


def trained_on(model, run):
    decode = AutoTokenizer.from_pretrained(model).decode
    return {
        line["prompt"]: decode(torch.tensor(line["completion_ids"])[torch.tensor(line["completion_mask"])])
        for line in read_records(run.output / "examples.jsonl")
    }


@pytest.mark.parametrize("source", ["prompt column", "solution column", "writer", "file"])
def test_a_warm_start_takes_recorded_episodes_and_trains_on_the_models_turns_alone(tiny, tmp_path, source):
    rows = [row | {"messages": recording(row, "99" if row is ROWS[0] else None)} for row in ROWS]
    append_records(tmp_path / "recorded.jsonl", [row | {"correct": row is not rows[0]} for row in rows])
    keys = {
        "prompt column": {"task__prompt_column": "messages"},
        "solution column": {"task__solution_column": "messages"},
        "writer": {"task__solution_writer": lambda row: row["messages"]},
        "file": {"warm_start__episodes": str(tmp_path / "recorded.jsonl")},
    }
    settings = warm_settings(tiny(), **keys[source])
    run = fastgrpo.train(task={"data": rows, "tools": [add]}, output=tmp_path / "run", settings=settings)
    called = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 1}}\n</tool_call><|im_end|>'
    expected = {row["question"]: f"{called}{row['answer']}<|im_end|>" for row in ROWS[1:]}
    found = trained_on(tiny(), run)
    assert len(found) >= 8 and found.items() <= expected.items()
    assert run.evaluation.tasks["dataset"].training_overlap == 0


def test_a_warm_start_imitates_a_players_wins_or_a_runs(tiny, tmp_path):
    settings = warm_settings(tiny(), rollout__max_tokens=8)
    run = fastgrpo.train(task="guess_number", output=tmp_path / "player", settings=settings)
    for prompt, moves in trained_on(tiny(), run).items():
        seed = int(prompt.rpartition(" ")[2][:-1])
        assert moves.split("<|im_end|>")[-2] == str(random.Random(seed).randint(1, 15))

    settings = game_settings(tiny(), train__steps=1, eval__size=0)
    first = fastgrpo.train(task={"environment": Echo}, output=tmp_path / "first", settings=settings)
    won = [line for line in read_records(first.output / "rollouts.jsonl") if line["correct"]]
    settings |= {"warm_start.steps": 1, "warm_start.episodes": str(first.output / "rollouts.jsonl")}
    second = fastgrpo.train(task={"environment": Echo}, output=tmp_path / "second", settings=settings)
    assert 0 < len(won) == len(read_records(second.output / "examples.jsonl"))


def test_recordings_of_held_out_rows_are_left_out_whatever_the_evaluations_size(tiny, tmp_path):
    rows = [
        row | {"messages": [{"role": "system", "content": f"Be {at}."}, *recording(row)]} for at, row in enumerate(ROWS)
    ]
    append_records(tmp_path / "recorded.jsonl", rows)
    settings = warm_settings(tiny(), warm_start__episodes=str(tmp_path / "recorded.jsonl"), eval__size=0)
    task = {"data": rows, "prompt_column": "messages", "tools": [add]}
    assert len(trained_on(tiny(), fastgrpo.train(task=task, output=tmp_path / "run", settings=settings))) == 9


@pytest.fixture(scope="module")
def caller(tiny, tmp_path_factory):
    """A run that has learnt to call a tool, although its template had none."""
    rows = [row | {"messages": recording(row, "2"), "answer": "2"} for row in ROWS]
    rate = {"warm_start__learning_rate": 0.01, "warm_start__steps": 120, "warm_start__batch_size": 2}
    settings = warm_settings(tiny(), **rate, lora__rank=32, train__steps=1, rollout__prompts_per_step=2)
    task = {"data": rows, "solution_column": "messages", "tools": [add]}
    return fastgrpo.train(task=task, output=tmp_path_factory.mktemp("caller"), settings=settings)


def test_a_model_learns_our_tool_calls(caller):
    result = caller.evaluation.tasks["dataset"]
    assert (result.base["tool_calls"], result.trained["tool_calls"], result.trained["tool_failures"]) == (0, 1, 0)
    assert "add({&#34;a&#34;: 1, &#34;b&#34;: 1})" in (caller.output / "report.html").read_text()


def conversation():
    messages = recording(ROWS[1])[:3]
    messages[1]["tool_calls"][0]["function"]["arguments"] = {"a": 1, "b": 1}
    return messages


def test_the_export_keeps_our_template(caller, tmp_path):
    merged = export_model(caller.output, format="merged", output=tmp_path / "merged").output
    tokenizer, line = AutoTokenizer.from_pretrained(merged), read_records(caller.output / "examples.jsonl")[0]
    messages = [{"role": "user", "content": line["prompt"]}, *conversation()[1:]]
    ids = tokenizer.apply_chat_template(messages, tools=[add], add_generation_prompt=True)["input_ids"]
    assert ids == (line["prompt_ids"] + line["completion_ids"])[:-2]


@needs_llama_cpp
def test_llama_cpp_reads_our_template(caller, tmp_path):
    from transformers.utils import get_json_schema

    model = export_model(caller.output, format="gguf", output=tmp_path / "model.gguf").output
    tools = [get_json_schema(add)]
    del tools[0]["function"]["return"]  # llama-server drops it
    expected = AutoTokenizer.from_pretrained(caller.output).apply_chat_template(
        conversation(), tools=tools, add_generation_prompt=True, tokenize=False
    )
    with llama_server(model) as server:
        assert server.call("/apply-template", messages=recording(ROWS[1])[:3], tools=tools)["prompt"] == expected


@pytest.mark.parametrize(
    ("metrics", "kind", "remedy"),
    [
        ({"void": 0.5}, "void_turns", "train.mask_void"),
        ({"tool_calls": 1, "tool_failures": 0.9, "tool_failures/timeout": 0.9}, "tool_failures", "'timeout'"),
        ({"ended/tool_output": 0.6}, "episodes_cut_short", "task.max_tool_output"),
    ],
)
def test_episodes_that_go_wrong_raise_an_alert(metrics, kind, remedy):
    healthy = {"reward": 0.5, "signal": 1, "void": 0.1, "tool_calls": 1, "tool_failures": 0.1, "ended/tool_output": 0}
    healthy |= {f"tool_failures/{each}": 0 for each in ("malformed", "unknown", "raised", "timeout")}

    def alerts(line):
        rules = AlertRules(load_config())
        return [alert for step in range(1, 12) for alert in rules.observe(step, line)]

    assert alerts(healthy) == []
    (alert,) = alerts(healthy | metrics)
    assert alert.kind == kind and remedy in alert.text
