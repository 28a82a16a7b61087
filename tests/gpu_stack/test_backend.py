"""One 4-bit model with its engine: sampling, the trainer's settings and its gradient."""

import gc
import os
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import RepetitionPenaltyLogitsProcessor

from fastgrpo import RunError
from fastgrpo.backends import room
from fastgrpo.backends.sampler import requests_for
from fastgrpo.config import algorithms, load_config
from fastgrpo.core.records import Row
from fastgrpo.training.batches import make_batch
from fastgrpo.training.trainer import GRPOTrainer
from tests import gradients
from tests.gpu_stack import runs
from tests.gpu_stack.runs import PROMPTS, ROUNDING, sampler_gap, sampling
from tests.gradients import NO_SIGNAL, SIGNAL, make_groups, nudge

_LOSS_SCALE = 1024.0


def hold_as_compiling_does(model):
    """The rig compiles nothing, so this leaves Dynamo the two references that a compiled engine leaves."""
    decoder = model.model
    decoder._bytecode_hook_handle = torch._dynamo.convert_frame.register_bytecode_hook(decoder.bytecode_hook)
    torch._dynamo.eval_frame.cached_backends[id(decoder)] = decoder


@pytest.fixture(scope="module")
def loaded(qwen, real_gpu):
    environment = dict(os.environ)
    with runs.open_backend(qwen, model__dtype="float16") as backend:
        yield backend
        model = backend.model
        if not real_gpu:
            model.vllm_engine.apply_model(hold_as_compiling_does)
        weights = [
            StorageWeakRef(weight.untyped_storage()) for weight in model.parameters() if not weight.requires_grad
        ]
    gc.collect()
    assert all(weight.expired() for weight in weights), "closing should free the weights, whoever holds the model"
    assert all(os.environ.get(name) == environment.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


@pytest.fixture
def backend(loaded):
    start = [parameter.detach().clone() for parameter in loaded.trainable_parameters]
    yield loaded
    for parameter, value in zip(loaded.trainable_parameters, start, strict=True):
        parameter.data.copy_(value)


@pytest.fixture
def full_card(backend, monkeypatch):
    monkeypatch.setattr(backend, "free_bytes", lambda: 0)


@pytest.fixture
def backward_ran(monkeypatch):
    """The names of Unsloth's autograd functions whose backward has run."""
    from unsloth.kernels.fast_lora import LoRA_MLP
    from unsloth_zoo.gradient_checkpointing import UnslothCheckpointFunction

    ran = set()
    for name, function in {"fused LoRA": LoRA_MLP, "checkpointing": UnslothCheckpointFunction}.items():

        def backward(*arguments, name=name, original=function.backward):
            ran.add(name)
            return original(*arguments)

        monkeypatch.setattr(function, "backward", staticmethod(backward))
    return ran


@pytest.fixture
def make_trainer(backend, qwen, tmp_path):
    def make(**more):
        config = load_config("gpu", None, runs.settings(qwen, **more))
        trainer = GRPOTrainer(config, backend, tmp_path)
        trainer.accelerator.scaler = torch.amp.GradScaler(backend.device.type, init_scale=_LOSS_SCALE)
        return trainer

    return make


def test_the_seven_projections_are_4_bit_with_a_float32_adapter(backend):
    layers = {name: module for name, module in backend.model.named_modules() if hasattr(module, "base_layer")}
    seven = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert {name.rpartition(".")[2] for name in layers} == seven
    assert {type(layer.base_layer).__name__ for layer in layers.values()} == {"Linear4bit"}
    assert {parameter.dtype for parameter in backend.trainable_parameters} == {torch.float32}


def test_vllm_and_the_trainer_share_one_copy_of_the_weights(backend):
    (theirs,) = backend.model.vllm_engine.apply_model(
        lambda model: model.model.layers[0].mlp.down_proj.weight.data_ptr()
    )
    assert backend.model.get_base_model().model.layers[0].mlp.down_proj.weight.data_ptr() == theirs


def test_the_engine_sleeps_for_the_update_and_wakes_to_sample(backend, make_trainer, full_card):
    engine = backend.model.vllm_engine.llm_engine
    make_trainer()
    assert engine.is_sleeping(), "TRL puts it to sleep when a trainer is made"
    for _ in range(2):
        groups = backend.sample(PROMPTS, sampling(backend))
        assert not engine.is_sleeping()
        assert sampler_gap(backend, groups) < ROUNDING
        assert engine.is_sleeping()


def test_the_prefix_cache_is_used_but_never_across_a_change_of_weights(backend, monkeypatch):
    engine, cached = backend.model.vllm_engine.llm_engine, {}
    step = engine.step

    def noting():
        results = step()
        cached.update({result.request_id: result.num_cached_tokens for result in results})
        return results

    monkeypatch.setattr(engine, "step", noting)
    stale = backend.sample(PROMPTS, sampling(backend))
    nudge(backend.trainable_parameters, 0.1)
    fresh = backend.sample(PROMPTS, sampling(backend))
    # In each stream, one row computes the prompts' common start.
    assert sorted(min(count, 32) for count in cached.values()) == [0] * 2 + [32] * 14
    assert sampler_gap(backend, fresh) < ROUNDING < sampler_gap(backend, stale) / 4


def poll(backend, requests, settings, times):
    with backend.stream(settings) as stream:
        stream.submit(requests)
        for _ in range(times):
            stream.poll()
    assert not backend.model.vllm_engine.llm_engine.has_unfinished_requests()


def test_a_carried_row_goes_on_under_the_new_weights(backend):
    settings = replace(sampling(backend), stop_ids=frozenset(), engine_slots=3)
    requests = requests_for(PROMPTS[0], 0, settings)
    poll(backend, requests, settings, 5)
    early = [request.written for request in requests]
    assert [bool(each.ids) for each in early] == [True, True, True, False]
    nudge(backend.trainable_parameters, 0.1)
    poll(backend, requests, replace(settings, version=1), 30)

    gaps = {0: [], 1: []}
    for request, before in zip(requests, early, strict=True):
        written = request.written
        assert written.ids[: len(before.ids)] == before.ids
        assert written.versions == (0,) * len(before.ids) + (1,) * (12 - len(before.ids))
        with torch.no_grad():
            [(_, [logprobs])] = backend.logprobs([gradients.row_of(request.prompt, written.ids)], settings.temperature)
        for version, sampled, trained in zip(written.versions, written.logprobs, logprobs.tolist(), strict=True):
            gaps[version].append(abs(sampled - trained))
    assert fmean(gaps[1]) < ROUNDING < fmean(gaps[0]) / 4


def test_prompts_that_the_engine_reads_in_parts_are_sampled_right(backend, monkeypatch):
    scheduler = backend.model.vllm_engine.llm_engine.engine_core.engine_core.scheduler
    monkeypatch.setattr(scheduler, "max_num_scheduled_tokens", 5)
    assert sampler_gap(backend, backend.sample(PROMPTS, sampling(backend))) < ROUNDING


def test_a_row_that_fills_the_engines_context_is_cut_off_there(backend):
    prompt = (5,) * (backend.engine.context - 3)
    [[completion]] = backend.sample([prompt], replace(sampling(backend, samples=1), stop_ids=frozenset()))
    assert (len(completion.ids), completion.truncated) == (3, True)


def test_a_stop_text_across_a_pause_ends_the_row(backend):
    greedy = replace(sampling(backend, samples=1, temperature=0), stop_ids=frozenset())
    for last in range(10, 100):  # until the model goes on with a whole character
        [request] = requests_for(PROMPTS[0], 0, greedy)
        [[rest]] = backend.sample([(*PROMPTS[0], last)], greedy)
        stop_text = backend.tokenizer.decode([last, rest.ids[0]])
        if stop_text.isascii() and len(stop_text) > 1:
            break
    request.add([last], [0.0], version=0)
    poll(backend, [request], replace(greedy, stop_texts=(stop_text,)), 5)
    assert (request.written.ids, request.written.truncated) == ((last, rest.ids[0]), False)


def test_the_base_model_is_sampled_without_the_adapter(backend):
    nudge(backend.trainable_parameters, 0.1)
    base = backend.sample(PROMPTS, replace(sampling(backend), trained=False))
    assert sampler_gap(backend, base) > 4 * ROUNDING
    with backend.reference_policy():
        assert sampler_gap(backend, base) < ROUNDING


def test_a_seed_decides_the_samples_and_each_has_its_own(backend):
    def draw(seed):
        return [c.ids for group in backend.sample(PROMPTS[:1] * 2, sampling(backend, seed=seed)) for c in group]

    first = draw(1)
    assert first == draw(1)
    assert len({*first, *draw(2)}) == 16


@pytest.mark.parametrize("cut", [{"top_p": 0.5}, {"top_k": 20}, {"min_p": 0.3}])
def test_logprobs_are_over_the_whole_vocabulary_however_it_is_cut(backend, cut):
    groups = backend.sample(PROMPTS, replace(sampling(backend), is_corrected=True, **cut))
    assert groups != backend.sample(PROMPTS, sampling(backend))
    assert sampler_gap(backend, groups) < ROUNDING


def test_a_repetition_penalty_is_transformers_own_and_is_in_the_logprobs(backend):
    groups = backend.sample(PROMPTS, replace(sampling(backend), repetition_penalty=0.2))
    assert sampler_gap(backend, groups) > 4 * ROUNDING
    penalise = RepetitionPenaltyLogitsProcessor(0.2)
    gaps = []
    for prompt, [completion, *_] in zip(PROMPTS, groups, strict=True):
        ids = torch.tensor([prompt + completion.ids], device=backend.device)
        with torch.no_grad(), backend.autocast():
            logits = backend.head.logits(backend.hidden_states(ids))
        for at, logprob in enumerate(completion.logprobs, len(prompt)):
            expected = (penalise(ids[:, :at], logits[:, at - 1]) / 0.8).log_softmax(-1)[0, ids[0, at]]
            gaps.append(abs(logprob - float(expected)))
    assert fmean(gaps) < ROUNDING


def test_an_engine_that_can_only_renormalise_is_not_corrected_for(backend, monkeypatch):
    monkeypatch.setenv("UNSLOTH_VLLM_UNTRUNCATED_LOGPROBS", "0")
    cut = replace(sampling(backend), top_p=0.5)
    assert sampler_gap(backend, backend.sample(PROMPTS, cut)) > 4 * ROUNDING
    with pytest.raises(RunError, match="vllm_importance_sampling_correction=False"):
        backend.sample(PROMPTS, replace(cut, is_corrected=True))


def test_the_engine_has_room_to_finish_past_the_context_of_training(backend):
    assert backend.context == 1024 + 512
    prompt = (*range(10, 110),) * 15
    ((completion,),) = backend.sample([prompt], replace(sampling(backend), samples=1, stop_ids=frozenset()))
    assert completion.truncated


def test_greedy_samples_are_repeated(backend):
    (group,) = backend.sample(PROMPTS[:1], sampling(backend, samples=3, temperature=0))
    assert group == group[:1] * 3


def test_every_stop_id_and_a_stop_text_of_several_tokens_end_a_completion(backend):
    free = replace(sampling(backend, samples=12), stop_ids=frozenset())
    (group,) = backend.sample(PROMPTS[:1], free)
    assert all(completion.truncated and len(completion.ids) == 12 for completion in group)
    pairs = {(row, backend.tokenizer.decode(c.ids[2:4])) for row, c in enumerate(group)}
    row, text = min((row, text) for row, text in pairs if text.isascii() and len(text) == 2)
    for stop in ({"stop_texts": ("never written", text)}, {"stop_ids": frozenset({299, group[row].ids[3]})}):
        stopped = backend.sample(PROMPTS[:1], replace(free, **stop))[0][row]
        assert (stopped.ids, stopped.truncated) == (group[row].ids[:4], False)


@pytest.mark.parametrize(
    ("algorithm", "loss", "level", "epsilon_high", "scale", "masks"),
    [
        ("grpo", "grpo", "token", 0.2, "group", False),
        ("dr_grpo", "dr_grpo", "token", 0.2, "none", False),
        ("dapo", "dapo", "token", 0.28, "group", True),
        ("gspo", "grpo", "sequence", 4e-4, "group", False),
        ("cispo", "cispo", "token", 5.0, "group", False),
    ],
)
def test_the_final_config_is_ours(make_trainer, algorithm, loss, level, epsilon_high, scale, masks):
    recipe = {"train__learning_rate": 5e-6, "train__warmup": 0.1, "train__schedule": "cosine"}
    trainer = make_trainer(train__algorithm=algorithm, **recipe)
    expected = {
        "loss_type": loss,
        "importance_sampling_level": level,
        "epsilon_high": epsilon_high,
        "scale_rewards": scale,
        "mask_truncated_completions": masks,
        "beta": 0,
        "learning_rate": 5e-6,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.1,
        "optim": "adamw_8bit",
        "adam_beta1": 0.9,
        "adam_beta2": 0.99,
        "weight_decay": 0.1,
        "max_grad_norm": 0.1,
        "seed": 42,
        "num_generations": 8,
        "gradient_accumulation_steps": 1,
        "fp16": True,
        "bf16": False,
    }
    assert {name: getattr(trainer.args, name) for name in expected} == expected
    assert "UnslothGRPOTrainer" in [parent.__name__ for parent in type(trainer).__mro__]


def test_settings_that_unsloth_would_override_are_kept(make_trainer):
    trainer = make_trainer(train__algorithm="dr_grpo", train__scale_rewards="group", train__beta=0.2)
    assert (trainer.args.scale_rewards, trainer.args.beta) == ("group", 0.2)


@torch.no_grad()
def batched_logprobs(backend, groups, temperature):
    rows = [Row(each.ids, each.mask) for each in gradients.trajectories_of(groups)]
    table = torch.zeros(len(rows), max(len(row.targets) for row in rows), device=backend.device)
    for places, logprobs in backend.logprobs(rows, temperature):
        table[places, : logprobs.shape[1]] = logprobs
    return table


def gradient_error(trainer, groups, *, off_policy=False):
    """How far the trainer's gradient is from that of one float64 loss over rows that each ran alone."""
    backend, temperature = trainer.backend, trainer.run_config.rollout.temperature
    with torch.no_grad():
        reference = gradients.plain_logprobs(backend, groups, temperature)
    nudge(backend.trainable_parameters, 0.02, seed=1)
    batch = make_batch(groups, trainer.run_config)
    metrics, old = trainer.learner.compute_gradient(batch), None
    if off_policy:
        before = batched_logprobs(backend, groups, temperature)
        nudge(backend.trainable_parameters, 0.06, seed=2)
        # Both sides get the same ratios, or 16-bit rounding could clip a token on one side only.
        with torch.no_grad():
            after = batched_logprobs(backend, groups, temperature)
            plain = gradients.plain_logprobs(backend, groups, temperature)
        assert (after - plain).abs().max() < ROUNDING
        old = plain - (after - before)
        metrics = trainer.learner.compute_gradient(batch)
    found = gradients.gradient(backend)
    expected = gradients.gradient_of(backend, gradients.plain_loss(trainer, groups, old, reference) * _LOSS_SCALE)
    return gradients.relative_error(found, expected), metrics


@pytest.mark.parametrize(("rewards", "beta"), [(SIGNAL, 0), (SIGNAL, 0.3), (NO_SIGNAL, 0.3)])
@pytest.mark.parametrize("budget", [1, 4096])
def test_the_gradient_is_the_plain_one(make_trainer, backend, monkeypatch, rewards, beta, budget):
    monkeypatch.setattr(backend, "micro_batch_tokens", budget)
    error, _ = gradient_error(make_trainer(train__beta=beta), make_groups(rewards))
    assert error < 0.01


@pytest.mark.parametrize("budget", [40, 4096])
def test_rows_are_packed_without_padding(make_trainer, backend, monkeypatch, budget):
    monkeypatch.setattr(backend, "micro_batch_tokens", budget)
    trainer, shapes = make_trainer(), []
    batch = make_batch(make_groups(SIGNAL), trainer.run_config)
    with backend.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape)):
        trainer.learner.compute_gradient(batch)
    assert sum(shape.numel() for shape in shapes) == sum(len(row.inputs) for row in set(batch.rows))
    assert all(lines == 1 and tokens <= budget for lines, tokens in shapes)
    assert len(shapes) < len(set(batch.rows))


def test_rows_that_leak_into_each_other_are_not_packed(backend, monkeypatch):
    whole = backend.hidden_states
    assert backend._can_pack(1024)
    monkeypatch.setattr(backend, "hidden_states", lambda input_ids, **_: whole(input_ids))
    assert not backend._can_pack(1024)


@runs.on("l4")
@pytest.mark.parametrize("budget", [40, 4096])
@pytest.mark.parametrize("holes", [False, True])
def test_a_shared_prompt_runs_once_and_gives_the_same_gradient(make_trainer, backend, card, monkeypatch, budget, holes):
    monkeypatch.setattr(backend, "micro_batch_tokens", budget)
    monkeypatch.setattr(backend, "shares_prompts", backend._can_share_prompts())
    trainer, groups, sizes = make_trainer(), make_groups(SIGNAL, holes=holes), []
    batch = make_batch(groups, trainer.run_config)
    with backend.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel())):
        trainer.learner.compute_gradient(batch)
    rows = set(batch.rows)
    own = sum(len(row.inputs) - len(row.prompt) + 1 for row in rows)
    if budget == 4096:
        assert sizes == [own + sum(len(prompt) - 1 for prompt in {row.prompt for row in rows})]
    assert max(sizes) <= budget
    assert sum(sizes) < sum(len(row.inputs) for row in rows)
    assert gradient_error(trainer, groups)[0] < 0.01


@runs.on("l4")
def test_prompts_are_not_shared_where_rows_would_see_each_other(backend, card, monkeypatch, caplog):
    whole = backend.hidden_states
    monkeypatch.setattr(
        backend, "hidden_states", lambda input_ids, prefix_seg_info=None, **more: whole(input_ids, **more)
    )
    assert not backend._can_share_prompts()
    assert "model.share_prompts has no effect" in caplog.text


@runs.on("t4")
def test_a_t4_does_not_share_prompts(backend, card):
    assert not backend._can_share_prompts()


def test_padded_rows_give_the_same_gradient(make_trainer, backend, monkeypatch):
    monkeypatch.setattr(backend, "packs_rows", False)
    error, _ = gradient_error(make_trainer(), make_groups(SIGNAL))
    assert error < 0.01


@pytest.mark.parametrize("budget", [1, 4096])
def test_masks_with_holes(make_trainer, backend, monkeypatch, budget):
    monkeypatch.setattr(backend, "micro_batch_tokens", budget)
    error, _ = gradient_error(make_trainer(train__beta=0.3), make_groups(SIGNAL, holes=True))
    assert error < 0.01


@pytest.mark.parametrize("algorithm", algorithms.PRESETS)
def test_every_preset_off_policy(make_trainer, algorithm):
    cap = {"train__epsilon_high": 1.2} if algorithm == "cispo" else {}  # no ratio here reaches its 5
    trainer = make_trainer(train__algorithm=algorithm, train__beta=0.1, **cap)
    error, metrics = gradient_error(trainer, make_groups(SIGNAL), off_policy=True)
    assert 0 < metrics["clip_fraction"] < 1
    assert error < 0.01


@pytest.mark.parametrize(("algorithm", "clips"), [("grpo", True), ("gspo", False)])
def test_only_bounds_wider_than_rounding_clip_against_the_sampler(make_trainer, algorithm, clips):
    trainer = make_trainer(train__algorithm=algorithm)
    batch = replace(make_batch(make_groups(SIGNAL), trainer.run_config), policy_version=-1)
    metrics = trainer.learner.compute_gradient(batch)  # the made-up sampler is far from the model
    assert (metrics["clip_fraction"] > 0) == clips
    assert "sampler_gap" not in metrics
    nudge(trainer.backend.trainable_parameters, 0.06)
    assert trainer.learner.compute_gradient(batch)["clip_fraction"] > 0


def test_without_signal_nothing_runs_and_the_gradient_is_zero(make_trainer, backend):
    trainer, calls = make_trainer(), []
    with backend.model.get_input_embeddings().register_forward_pre_hook(lambda *_: calls.append(1)):
        trainer.learner.compute_gradient(make_batch(make_groups(NO_SIGNAL), trainer.run_config))
    assert not calls
    assert not gradients.gradient(backend).any()


@pytest.mark.parametrize("packs", [True, False])
def test_memory_is_saved_only_as_far_as_the_update_needs(make_trainer, backend, backward_ran, monkeypatch, packs):
    engine, trainer, plenty = backend.model.vllm_engine.llm_engine, make_trainer(), 2**40
    monkeypatch.setattr(backend, "packs_rows", packs)
    monkeypatch.setattr(backend, "micro_batch_tokens", 128)
    monkeypatch.setattr(room, "_LEAST_TOKENS", 64)
    nudge(backend.trainable_parameters, 0.1)
    batch, sizes, found = make_batch(make_groups(SIGNAL), trainer.run_config), [], []
    for_small, for_recomputing = (backend._needed_bytes(room.Plan(64, each), batch.rows) + 1 for each in (False, True))
    for free_awake, free_asleep, expected in [
        (plenty, plenty, set()),
        (for_small, plenty, {"smaller"}),
        (for_recomputing, plenty, {"smaller", "checkpointing"}),
        (0, plenty, {"sleep"}),
        (0, 0, {"smaller", "checkpointing", "sleep"}),
    ]:
        free = {False: free_awake, True: free_asleep}
        monkeypatch.setattr(backend, "free_bytes", lambda free=free: free[engine.is_sleeping()])
        backend.sample(PROMPTS, sampling(backend))
        backward_ran.clear()
        sizes.clear()
        embedding = backend.model.get_input_embeddings()
        with embedding.register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel())):
            trainer.learner.compute_gradient(replace(batch))
        savings = {
            "smaller": max(sizes) <= 64,
            "checkpointing": "checkpointing" in backward_ran,
            "sleep": engine.is_sleeping(),
        }
        assert {name for name, is_made in savings.items() if is_made} == expected
        assert "fused LoRA" in backward_ran
        found.append(gradients.gradient(backend))
    assert found[0].any()
    assert all(gradients.relative_error(each, found[0]) < 0.01 for each in found)


def test_after_running_out_of_memory_the_estimate_is_ignored(make_trainer, backend, backward_ran, monkeypatch):
    engine, trainer, tokens = backend.model.vllm_engine.llm_engine, make_trainer(), backend.micro_batch_tokens
    monkeypatch.setattr(backend, "free_bytes", lambda: 2**40)
    monkeypatch.setattr(backend, "_has_run_out", False)  # so that it is put back

    def run_out_unless_asleep(*_):
        if not engine.is_sleeping():
            raise torch.OutOfMemoryError

    backend.sample(PROMPTS, sampling(backend))
    with backend.model.get_input_embeddings().register_forward_pre_hook(run_out_unless_asleep):
        trainer.learner.compute_gradient(make_batch(make_groups(SIGNAL), trainer.run_config))
    assert backward_ran == {"fused LoRA", "checkpointing"}
    assert backend.micro_batch_tokens == tokens


def test_the_hidden_states_switch_is_honoured_and_put_back(backend):
    before = os.environ.get("UNSLOTH_RETURN_HIDDEN_STATES")
    with torch.no_grad(), backend.autocast():
        assert backend.hidden_states(backend.tensor(range(5))[None]).shape == (1, 5, 128)
    assert os.environ.get("UNSLOTH_RETURN_HIDDEN_STATES") == before
