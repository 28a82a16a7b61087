"""Runs on replicas that fail at chosen moments. The real vLLM is in tests/gpu_stack/test_replicas.py."""

import json
import random
import shutil
import threading
import time
from collections import Counter

import pytest

import fastgrpo
from fastgrpo import RunError, UserError
from fastgrpo.config import load_config
from fastgrpo.core.textfiles import read_records
from tests.gradients import nudge
from tests.resume.rig import Crash, During, Steps, crash, interrupt, outcome

WHOLE = {"model__full_finetuning": True, "train__learning_rate": 1e-3}
KINDS = pytest.mark.parametrize("kind", [{}, WHOLE], ids=["adapter", "whole"])


def sampled(replicas):
    return [body for replica in replicas for body in replica.requests]


def at_request(replica, number, action):
    """Have the replica call `action` as its request of that number arrives."""
    arrivals = iter(range(1, 10**6))
    replica.before_sampling = lambda _: next(arrivals) == number and action()


@KINDS
def test_without_a_lag_each_step_samples_its_own_weights(train, replicas, kind):
    result = train(rollout__max_lag=0, rollout__temperature=0.7, train__kl_every=1, **kind)
    assert max(line["sampler_gap"] for line in result.metrics) < 1e-4
    assert result.metrics[-1]["kl"] > 1e-3
    assert all(replica.requests for replica in replicas)
    assert {body["n"] for body in sampled(replicas)} == {3}, "a group is one request"
    assert [(each.adapters, each.version) for each in replicas] == [({}, "default")] * 2
    assert not (result.output / ".published").exists()


@pytest.mark.parametrize("lag", [1, 2])
def test_the_step_alone_decides_the_weights(train, replicas, lag):
    result = train(rollout__max_lag=lag, eval__size=2, eval__every=2)
    assert [line["lag"] for line in result.metrics] == [min(step, lag) for step in range(6)]
    for replica in replicas:
        assert max(Counter(replica.loads).values()) == 1
    assert len({name for replica in replicas for name in replica.loads}) <= 7, "a version is published once"

    replicas[0].before_sampling = lambda _: time.sleep(random.Random().random() / 10)
    slow = train(output="slow", on=replicas[:1], rollout__max_lag=lag, eval__size=2, eval__every=2)
    assert outcome(slow.output) == outcome(result.output)


def test_the_next_batch_is_sampled_during_the_update(train, replicas):
    class Waiting(Steps):
        def on_pre_optimizer_step(self, args, state, control, **_):
            wanted, deadline = 3 * min(state.global_step + 2, 6), time.monotonic() + 60
            while len(sampled(replicas)) < wanted and time.monotonic() < deadline:
                time.sleep(0.01)
            counts.append(len(sampled(replicas)))

    counts = []
    train(Waiting())
    assert counts == [6, 9, 12, 15, 18, 18]


@pytest.mark.parametrize(
    "more",
    [{}, WHOLE, {"rollout__max_lag": 2, "train__updates_per_batch": 2}, {"rollout__dynamic_sampling": 2}],
    ids=["adapter", "whole", "reused", "dynamic"],
)
def test_a_resumed_run_loses_and_repeats_nothing(train, more):
    if "rollout__dynamic_sampling" in more:
        more = more | {"task__rewards": [lambda completion_ids: [float(ids[0] % 4 == 0) for ids in completion_ids]]}
    more = more | {"train__save_every": 1, "train__keep_checkpoints": 1}
    for step, action, error in [
        (1, interrupt, KeyboardInterrupt),
        (3, crash, Crash),
        (4, interrupt, KeyboardInterrupt),
    ]:
        with pytest.raises(error):
            train(During(step, action), **more)
    assert outcome(train(**more).output) == outcome(train(output="unbroken", **more).output)


@pytest.mark.parametrize("first, then", [(2, 0), (0, 2)])
def test_replicas_may_come_and_go_between_two_commands(train, replicas, first, then):
    with pytest.raises(KeyboardInterrupt):
        train(During(3, interrupt), on=replicas[:first], rollout__max_tokens=12)
    runs = [train(on=replicas[:then], rollout__max_tokens=12), train(output="unbroken", rollout__max_tokens=12)]
    questions = [[(line["step"], line["prompt"]) for line in outcome(run.output)["rollouts"]] for run in runs]
    assert questions[0] == questions[1]


@KINDS
@pytest.mark.parametrize("fault", ["dead", "hung", "cut", "restart"])
def test_a_replica_that_fails_costs_nothing(train, replicas, capfd, kind, fault):
    expected = outcome(train(output="undisturbed", **kind).output)
    victim = replicas[0]
    at_request(
        victim, 4, victim.restart if fault == "restart" and not kind else lambda: setattr(victim, "state", fault)
    )
    callbacks = []
    if fault == "restart" and kind:  # between requests, since a real restart would break a running one off
        victim.before_sampling = lambda _: None
        callbacks = [During(4, victim.restart)]
        expected = outcome(train(output="in turns", rollout__max_lag=0, **kind).output)
        kind = kind | {"rollout__max_lag": 0}
    assert outcome(train(*callbacks, rollout__server_timeout=3, **kind).output) == expected
    assert callbacks or f"The replica at {victim.url}" in capfd.readouterr().err


def test_a_replica_that_hangs_between_two_steps_is_waited_for_once(train, replicas):
    calls = []
    answer = replicas[0].answer

    def hang():
        replicas[0].state = "hung"
        replicas[0].answer = lambda path, body: (calls.append(path), answer(path, body))[1]

    train(During(3, hang), rollout__max_lag=0, rollout__prompts_per_step=16, rollout__server_timeout=2, train__steps=3)
    assert 1 <= len(calls) <= 3, "once for its eight groups, and then to see whether it is back"


def test_reading_a_whole_model_may_take_longer_than_the_timeout(train, replicas):
    reload = replicas[0]._collective_rpc
    replicas[0]._collective_rpc = lambda body: (time.sleep(2.5), reload(body))[1]
    assert len(train(on=replicas[:1], rollout__server_timeout=2, train__steps=2, **WHOLE).metrics) == 2


def test_a_replica_that_comes_back_gets_work_again(train, replicas):
    [only] = on = replicas[:1]
    expected = outcome(train(output="undisturbed", on=on).output)

    def die_for_a_while():
        only.state = "dead"
        threading.Timer(0.5, only.restart).start()

    at_request(only, 7, die_for_a_while)
    assert outcome(train(on=on).output) == expected


@pytest.fixture(scope="module")
def sibling(tiny, tmp_path_factory):
    """A model of the same name, shape and tokenizer, which has been tuned a little."""
    from transformers import AutoModelForCausalLM

    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("other") / tiny().name)
    model = AutoModelForCausalLM.from_pretrained(tiny())
    nudge(model.parameters(), 0.02)
    model.save_pretrained(folder)
    return folder


@KINDS
def test_one_that_comes_back_with_another_model_gets_none(train, replicas, sibling, kind):
    more = kind | {"rollout__max_lag": 0}
    expected = outcome(train(output="undisturbed", **more).output)
    assert outcome(train(During(3, lambda: replicas[0].restart(sibling)), **more).output) == expected


@pytest.mark.parametrize("lag", [0, 1])
def test_with_none_left_the_run_saves_and_stops(train, replicas, tmp_path, lag):
    more = {"rollout__max_lag": lag, "train__save_every": 0}

    def end_all():
        replicas[0].state, replicas[1].state = "dead", "hung"

    with pytest.raises(RunError, match=r"(?s)No replica is left.*silent for 2 s.*vllm serve"):
        train(During(3, end_all), rollout__server_timeout=2, **more)
    last = read_records(tmp_path / "run/metrics.jsonl")[-1]["step"]
    for replica in replicas:
        replica.restart()
    resumed = train(steps := Steps(), **more)
    assert steps.run[0] == last + 1 >= 3
    assert outcome(resumed.output) == outcome(train(output="unbroken", **more).output)


def test_a_request_that_brings_every_replica_down_is_not_tried_for_ever(train, replicas):
    for replica in replicas:
        replica.before_sampling = lambda _, replica=replica: replica.restart()
    with pytest.raises(RunError, match="A group has failed 7 times"):
        train()


def test_replicas_that_do_not_suit_the_run_are_refused_before_it_starts(train, new_replica, tiny, sibling, tmp_path):
    swapped = shutil.copytree(tiny(), tmp_path / "swapped")
    content = json.loads((swapped / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["~"], vocabulary["^"] = vocabulary["^"], vocabulary["~"]
    (swapped / "tokenizer.json").write_text(json.dumps(content))
    raw, dead = new_replica(), new_replica()
    raw.ignores_temperature, dead.state = True, "dead"
    wrong = {
        "another base model": new_replica(sibling),
        "another tokenizer": new_replica(swapped),
        "context of 512 tokens": new_replica(context=512),
        "ignore the temperature": raw,
        "does not answer": dead,
    }
    for message, replica in wrong.items():
        with pytest.raises(UserError, match=rf"(?s){replica.url} .*{message}.*--enable-lora --max-lora-rank 8"):
            train(on=[new_replica(), replica])
        assert not replica.requests
        assert not (tmp_path / "run").exists()
    assert "fastgrpo-replicas" not in [thread.name for thread in threading.enumerate()]


def test_a_killed_full_fine_tune_does_not_leave_the_replica_useless(train, replicas, sibling):
    replicas[0]._collective_rpc({"kwargs": {"weights_path": sibling}})
    replicas[0].version = "fastgrpo-left-behind"
    assert train(rollout__max_lag=0, **WHOLE).metrics[0]["sampler_gap"] < 1e-4


@KINDS
def test_evaluation_on_replicas_equals_the_local_one(train, replicas, kind):
    run = train(eval__size=4, eval__keep="last", **kind).output
    before = len(sampled(replicas))
    fastgrpo.evaluate(run, output=run / "here", task={"data": [{"prompt": f"{n}?"} for n in range(40)], **REWARD})
    assert len(sampled(replicas)) == before, "the run's own replicas may be gone"
    servers = {"rollout.servers": [each.url for each in replicas]}
    task = {"data": [{"prompt": f"{n}?"} for n in range(40)], **REWARD}
    fastgrpo.evaluate(run, output=run / "there", task=task, settings=servers)
    here, there = (read_records(next((run / name).glob("*/eval_problems.jsonl"))) for name in ("here", "there"))
    assert here == there
    assert len(sampled(replicas)) > before
    assert [line["samples"] for line in there[:4]] != [line["samples"] for line in there[4:]]


def length(completion_ids):
    return [float(sum(ids) % 5) for ids in completion_ids]


REWARD = {"rewards": [length]}


def test_the_key_goes_with_every_request(train, replicas, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-key-for-this-test")
    result = train(train__steps=1)
    assert replicas[0].keys == {"Bearer a-key-for-this-test"}
    assert load_config(result.output / "config.yaml").rollout.servers == []


class Dice:
    """A game that draws from the global generator, as the reward `noisy` does."""

    def reset(self, seed=None):
        self.turns = 0
        return f"You rolled {random.randrange(10**6)}.", {}

    def step(self, action):
        self.turns += 1
        return f"Now {random.randrange(10**6)}.", random.random(), self.turns == 3, False, {}


def test_episodes_are_played_while_learning_and_a_group_stays_on_its_replica(tiny, replicas, tmp_path):
    from tests.resume.rig import noisy
    from tests.tiny import quick_settings

    def play(output, *callbacks):
        own = {"rollout__servers": [each.url for each in replicas], "rollout__max_lag": 1, "train__steps": 4}
        own |= {"rollout__num_generations": 3, "rollout__max_tokens": 4, "eval__size": 2, "eval__every": 2}
        own |= {"rollout__stop": list("aeiou!#$%&0123456789"), "prompt__style": "none"}
        task = {"environment": Dice, "rewards": [noisy]}
        return fastgrpo.train(
            task=task, output=tmp_path / output, settings=quick_settings(tiny(), **own), callbacks=callbacks
        )

    result = play("unbroken")
    assert [line["lag"] for line in result.metrics] == [0, 1, 1, 1]
    in_training = [[body for body in each.requests if body["temperature"]] for each in replicas]
    openings = [{tuple(body["prompt"][:24]) for body in bodies} for bodies in in_training]
    assert all(openings) and not openings[0] & openings[1]
    assert len(in_training[0] + in_training[1]) > 4 * 4 * 3, "some episodes had later turns"

    with pytest.raises(KeyboardInterrupt):
        play("resumed", During(2, interrupt))
    assert outcome(play("resumed").output) == outcome(result.output)
