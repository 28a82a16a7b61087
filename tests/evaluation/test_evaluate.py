import json
import os
import resource
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastgrpo
from fastgrpo.core.textfiles import read_records
from fastgrpo.evaluation import harness
from fastgrpo.rollouts.worker import RolloutWorker
from tests.tiny import quick_settings

pytestmark = pytest.mark.usefixtures("shared_gym")

SHORT = {"rollout.max_tokens": 6, "prompt.system": ""}
SUITE = """
default_size: 3
max_tokens: 6
categories: [{category: numbers, datasets: [gcd, lcm]}, {category: text, datasets: [spell_backward]}]
"""


def records(folder="results"):
    [path] = Path(folder).glob("**/eval_problems.jsonl")
    return read_records(path)


def completions(policy, folder="results"):
    return [[s["completion"] for s in r["samples"]] for r in records(folder) if r["policy"] == policy]


def evaluate(adapter=None, output="results", size=3, **options):
    settings = SHORT | options.pop("settings", {})
    return fastgrpo.evaluate(adapter, output=output, size=size, settings=settings, **options)


def greedy(model, base, questions):
    """What transformers itself generates for the default CPU prompt, less its instructions."""
    tokenizer, texts = AutoTokenizer.from_pretrained(base), []
    for question in questions:
        prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n<answer>"
        inputs = tokenizer(prompt, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(new).removesuffix("<|im_end|>")
        texts.append(["<answer>" + "".join(text.partition("</answer>")[:2])])
    return texts


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def foreign_adapter(base, config):
    torch.manual_seed(0)
    model = peft.get_peft_model(load(base), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained("adapter")
    return model


def test_the_run_folder_is_all_that_it_takes_to_repeat_its_evaluation(cli, trained_run):
    ended = cli("eval", "--adapter", trained_run.output, "--json", "--output", "results")
    assert json.loads(ended.stdout) == json.loads(trained_run.evaluation.to_json())
    assert records() == read_records(trained_run.output / "eval_problems.jsonl")
    assert completions("base") != completions("trained")


def test_a_parent_gives_its_newest_run_and_says_so(cli, trained_run):
    for name in "abc":
        shutil.copytree(trained_run.output, f"outputs/{name}")
    os.utime("outputs/b/adapter_config.json")
    ended = cli("eval", "--adapter", "outputs", "--size", 2)
    assert "newest run, outputs/b." in ended.stderr
    assert ended.stdout.startswith("chain_sum: 2 problems")
    [report] = Path("outputs").glob("*/evals/*/report.html")
    assert report.parts[1] == "b"


def test_a_checkpoint_takes_its_runs_settings_and_its_own_weights(trained_run, tiny):
    checkpoint = trained_run.output / "checkpoints" / "best"
    assert evaluate(checkpoint).tasks["chain_sum"].training_overlap == 0
    questions = [record["question"] for record in records()[:3]]
    model = peft.PeftModel.from_pretrained(load(tiny()), checkpoint)
    assert completions("trained") == greedy(model, tiny(), questions)


def test_a_bare_model(tiny):
    task = evaluate(model=tiny(), task="gcd").tasks["gcd"]
    assert (task.n, task.trained, task.gain, task.training_overlap) == (3, None, {}, None)
    assert completions("base") == greedy(load(tiny()), tiny(), [record["question"] for record in records()])


def test_a_full_fine_tune(tiny):
    settings = quick_settings(tiny(), model__full_finetuning=True, train__steps=2, eval__size=0)
    fastgrpo.train("cpu", output="run", settings=settings)
    evaluate("run")
    questions = [record["question"] for record in records()[:3]]
    assert completions("base") == greedy(load(tiny()), tiny(), questions)
    assert completions("trained") == greedy(load("run"), tiny(), questions) != completions("base")


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=3, lora_alpha=5, target_modules=["v_proj"], use_rslora=True, lora_dropout=0.5),
        peft.LoraConfig(r=2, target_modules=["up_proj"], use_dora=True, task_type="CAUSAL_LM"),
        peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM"),
        peft.LoraConfig(r=2, target_modules=["lm_head", "embed_tokens"], task_type="CAUSAL_LM"),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.LoHaConfig(r=2, target_modules=["o_proj"], task_type="CAUSAL_LM"),
        peft.PromptTuningConfig(num_virtual_tokens=16, task_type="CAUSAL_LM"),
        peft.PrefixTuningConfig(num_virtual_tokens=16, task_type="CAUSAL_LM"),
    ],
    ids=["rslora", "dora", "saved head", "embeddings", "ia3", "loha", "prompt tuning", "prefix tuning"],
)
def test_any_peft_adapter_gives_what_peft_gives(tiny, config):
    model = foreign_adapter(tiny(), config)
    assert evaluate("adapter").tasks["chain_sum"].training_overlap is None
    questions = [record["question"] for record in records()[:3]]
    assert completions("base") == greedy(load(tiny()), tiny(), questions)
    assert completions("trained") == greedy(model, tiny(), questions) != completions("base")


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors: {name.replace("layers", "blocks"): tensor for name, tensor in tensors.items()},
        lambda tensors: {name: tensor[:1, :1].contiguous() for name, tensor in tensors.items()},
        lambda tensors: dict(list(tensors.items())[1:]),
    ],
    ids=["names", "shapes", "one missing"],
)
def test_an_adapter_whose_tensors_do_not_match_is_refused(tiny, damage):
    foreign_adapter(tiny(), peft.LoraConfig(r=2, target_modules=["v_proj"]))
    path = "adapter/adapter_model.safetensors"
    save_file(damage({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
    with pytest.raises(fastgrpo.UserError, match="does not fit"):
        evaluate("adapter")
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Give --adapter or --model"),
        ("--adapter nowhere", "no adapter folder nowhere"),
        ("--adapter empty", "no adapter in empty"),
        ("--adapter nameless", "does not name a base model"),
        ("--adapter MODEL", "Evaluate it with --model"),
        ("--model nameless", "is an adapter"),
        ("--model MODEL --size 0", "at least 1"),
        ("--model MODEL --samples 0", "eval.samples"),
        ("--model MODEL --suite quik", "Did you mean 'quick'"),
        ("--model MODEL --suite quick --task gcd", "names its own tasks"),
        ("--model MODEL --suite quick --set task.seed=1", "names its own tasks"),
        ("--model MODEL --set model.adapter=nameless", "--adapter"),
        ("--model MODEL --output nameless/adapter_config.json", "Cannot write"),
        ("--model MODEL --task string_splitting", "Set eval.size=32"),
        ("--model MODEL --size 2 --set model.max_seq_length=40", "Set model.max_seq_length="),
        ("--model MODEL --suite logic --size 0", "at least 1"),
    ],
)
def test_mistakes(cli, tiny, arguments, words):
    Path("empty").mkdir()
    Path("nameless").mkdir()
    Path("nameless/adapter_config.json").write_text("{}")
    ended = cli("eval", *(tiny() if word == "MODEL" else word for word in arguments.split()))
    assert (ended.returncode, ended.stdout) == (2, "")
    assert words in ended.stderr


def test_samples_are_seeded_and_follow_temperature_and_top_p(tiny):
    result = evaluate(model=tiny(), samples=4)
    assert {"pass@1", "pass@2", "pass@4"} < result.tasks["chain_sum"].base.keys()
    sampled = completions("base")
    assert all(len(set(group)) == 4 for group in sampled)
    evaluate(model=tiny(), samples=4)
    assert completions("base") == sampled
    evaluate(model=tiny(), samples=4, output="cold", settings={"eval.temperature": 0})
    evaluate(model=tiny(), samples=4, output="narrow", settings={"eval.top_p": 1e-6})
    assert completions("base", "narrow") == completions("base", "cold")
    assert all(len(set(group)) == 1 for group in completions("base", "cold"))


def test_overlap_with_training_is_counted(trained_run):
    shutil.copytree(trained_run.output, "run")
    Path("suite.yaml").write_text(SUITE)
    evaluate("run", suite="suite.yaml", output="first")
    with Path("run/rollouts.jsonl").open("a") as file:
        file.writelines(json.dumps({"prompt": record["question"]}) + "\n" for record in records("first")[:2])
    result = evaluate("run", suite="suite.yaml")
    assert [task.training_overlap for task in result.tasks.values()] == [2, 0, 0]
    assert list(result.categories) == ["numbers", "text"]


def test_an_interrupted_suite_goes_on_to_the_same_result(trained_run, monkeypatch):
    Path("suite.yaml").write_text(SUITE)
    options = {"adapter": trained_run.output, "suite": "suite.yaml", "samples": 2}
    rollout, batches = RolloutWorker.rollout, []

    def interrupted(worker, prompts, sampling):
        batches.append(len(prompts))
        if len(batches) == 8:
            raise KeyboardInterrupt
        return rollout(worker, prompts, sampling)

    monkeypatch.setattr(harness, "_BATCH", 4)
    monkeypatch.setattr(RolloutWorker, "rollout", interrupted)
    with pytest.raises(KeyboardInterrupt):
        evaluate(**options)
    with next(Path("results").glob("*/eval_problems.jsonl")).open("a") as file:
        file.write('{"task": "gcd", "poli')
    resumed = evaluate(**options)
    assert len(batches) == 12 + 1
    assert resumed == evaluate(**options, output="whole")
    assert records() == records("whole")


def test_changed_weights_never_take_over_earlier_results(tiny):
    for rank in (2, 3):
        foreign_adapter(tiny(), peft.LoraConfig(r=rank, target_modules=["v_proj"]))
        evaluate("adapter")
    assert len(list(Path("results").iterdir())) == 2


def test_a_suites_context_holds_the_room_to_finish_once(tiny, monkeypatch):
    spare, rollout = [], RolloutWorker.rollout

    def watched(worker, prompts, sampling):
        spare.append(worker.sampler.context - max(len(prompt.ids) for prompt in prompts))
        return rollout(worker, prompts, sampling)

    monkeypatch.setattr(RolloutWorker, "rollout", watched)
    Path("suite.yaml").write_text("categories: [{category: a, datasets: [gcd]}]")
    evaluate(model=tiny(), suite="suite.yaml")
    assert spare == [SHORT["rollout.max_tokens"] + 512]


def test_a_suite_gets_the_context_it_needs_and_names_what_the_model_cannot_hold(tiny):
    Path("suite.yaml").write_text("categories: [{category: a, datasets: [gcd, string_synthesis]}]")
    roomy = evaluate(model=tiny(), suite="suite.yaml")
    assert [(task.n, task.too_long) for task in roomy.tasks.values()] == [(3, 0), (3, 0)]
    assert len(records()[-1]["question"]) > 1024
    cramped = evaluate(model=tiny(max_position_embeddings=512), suite="suite.yaml")
    assert (list(cramped.tasks), cramped.skipped) == (["gcd"], ["string_synthesis"])
    assert "too long for the model: string_synthesis" in str(cramped)
    with pytest.raises(fastgrpo.UserError, match=r"Set model\.max_seq_length="):
        evaluate(model=tiny(), suite="suite.yaml", settings={"model.max_seq_length": 512})


def test_a_table_without_answers_is_evaluated_by_its_rewards(tiny):
    Path("topics.csv").write_text("prompt\n" + "".join(f"topic {number}\n" for number in range(20)))
    Path("rewards.py").write_text("def size(completions, **_):\n    return [len(text) for text in completions]\n")
    task = {"data": "topics.csv", "rewards": ["rewards.py:size"]}
    run = fastgrpo.train(task=task, output="run", settings=quick_settings(tiny(), train__steps=1))
    result = fastgrpo.evaluate("run", output="results")
    assert result == run.evaluation
    sizes = [len(text) for [text] in completions("trained")]
    assert result.tasks["topics"].trained["reward/size"] == pytest.approx(sum(sizes) / len(sizes))
    assert "reward/size" in str(result)
    assert "accuracy" not in str(result)
    assert "reward/size" in Path("run/report.html").read_text()


def test_the_same_evaluation_cannot_run_twice_at_once(tiny, monkeypatch):
    rollout = RolloutWorker.rollout

    def with_a_second_command(*arguments):
        monkeypatch.setattr(RolloutWorker, "rollout", rollout)
        with pytest.raises(fastgrpo.UserError, match=r"is evaluating there.*--output"):
            evaluate(model=tiny())
        return rollout(*arguments)

    monkeypatch.setattr(RolloutWorker, "rollout", with_a_second_command)
    evaluate(model=tiny())
    assert len(records()) == 3


@pytest.mark.parametrize("room", [0, 200, 4000], ids=["lock", "settings", "report"])
def test_a_full_disk_is_explained_and_the_same_command_then_finishes(tiny, capsys, room):
    expected, limits = evaluate(model=tiny(), output="roomy"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(fastgrpo.RunError, match="Free some space"):
            evaluate(model=tiny())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert evaluate(model=tiny()) == expected
    assert records() == records("roomy")
