"""What the entropy bonus, the router loss and a synced reference must do beside agreeing with TRL."""

import pytest
import torch
import trl
from peft import LoraConfig

import fastgrpo
from fastgrpo.backends.head import Head
from fastgrpo.compat import fields
from tests.compat.scripts import arguments, make, weights
from tests.compat.test_against_trl import make_experts
from tests.gradients import relative_error
from tests.torchrun import torchrun
from tests.two_devices import TwoDevices

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ON_ATTENTION = {"peft_config": LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")}
ALL_TERMS = {"entropy_coef": 0.1, "top_entropy_quantile": 0.5, "router_aux_loss_coef": 1.0}


def test_the_adaptive_bonus_and_the_synced_reference_survive_a_resume(model, tmp_path):
    settings = {"max_steps": 4, "save_steps": 2, "beta": 1.0, "sync_ref_model": True, "ref_model_sync_steps": 2}
    settings |= {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1}

    def trained(name, **resume):
        trainer = make(model, tmp_path / name, trainer={"peft_config": None}, **settings)
        trainer.train(**resume)
        assert trainer.entropy_coef == pytest.approx(0.4)
        return weights(trainer)

    whole = trained("whole")
    assert torch.equal(trained("resumed", resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-2")), whole)


@pytest.mark.slow
def test_the_statistics_are_trls_on_two_ranks(model, tmp_path):
    torchrun(2, "tests.compat.loss_ranks", make_experts(tmp_path / "experts", model), tmp_path)


def test_what_trl_refuses_is_refused(model, tmp_path):
    with pytest.raises(fastgrpo.UserError, match="With beta=0 there is no reference"):
        make(model, tmp_path, trainer={"peft_config": None}, sync_ref_model=True)
    with pytest.raises(fastgrpo.UserError, match="sync_ref_model needs a model that is trained whole"):
        make(model, tmp_path, sync_ref_model=True, beta=0.1)
    with pytest.raises(fastgrpo.UserError, match="vllm_importance_sampling_mode='sequence_mask'"):
        fields.check(arguments(tmp_path, loss_type="vespo", use_vllm=True))


def test_a_model_that_does_not_report_its_routing_is_refused_before_it_samples(tiny, tmp_path):
    granite = tiny("granitemoe", num_local_experts=4, num_experts_per_tok=2)
    with pytest.raises(fastgrpo.UserError, match=r"router_aux_loss_coef=0\.0"):
        make(granite, tmp_path, trainer=ON_ATTENTION)
    assert make(granite, tmp_path, trainer=ON_ATTENTION, router_aux_loss_coef=0.0, max_steps=1).train().global_step == 1


@pytest.mark.parametrize("name", ["get_high_entropy_mask", "get_off_policy_mask", "get_gamma_weights"])
def test_a_subclass_with_its_own_mask_or_weights_is_refused(tmp_path, name):
    own = type("Own", (fastgrpo.GRPOTrainer,), {name: getattr(trl.GRPOTrainer, name)})
    with pytest.raises(fastgrpo.UserError, match=f"overrides {name}"):
        make("no/model", tmp_path, own)


def test_without_a_setting_that_needs_them_there_are_no_entropies_and_no_further_pass(model, tmp_path, monkeypatch):
    passes, predict = [], Head.predict

    def noting(*given):
        found = predict(*given)
        passes.append((torch.is_grad_enabled(), found.entropies is not None))
        return found

    def kinds(**more):
        passes.clear()
        make(model, tmp_path, max_steps=1, **more).train()
        return set(passes)

    monkeypatch.setattr(Head, "predict", noting)
    assert kinds() == {(True, False)}
    assert kinds(entropy_coef=0.1) == {(True, True)}
    assert kinds(top_entropy_quantile=0.5) == {(False, True), (True, False)}


def test_running_out_of_memory_in_either_pass_changes_nothing(tiny, tmp_path, monkeypatch):
    experts = tiny("qwen3_moe", **EXPERTS)

    def trained(head):
        trainer = make(experts, tmp_path, trainer=ON_ATTENTION, optim="sgd", max_steps=1, **ALL_TERMS)
        start = weights(trainer)
        monkeypatch.setattr(Head, "predict", head)
        trainer.train()
        return weights(trainer) - start

    predict, untried = Head.predict, {True, False}
    expected = trained(predict)

    def failing_once_each(*given):
        if torch.is_grad_enabled() in untried:
            untried.remove(torch.is_grad_enabled())
            raise torch.OutOfMemoryError
        return predict(*given)

    assert relative_error(trained(failing_once_each), expected) < 1e-3 and not untried


@pytest.mark.parametrize("loss_type", ["sapo", "vespo"])
def test_every_tensor_is_on_its_device(tiny, tmp_path, loss_type):
    settings = ALL_TERMS | {"loss_type": loss_type, "off_policy_mask_threshold": 0.1, "max_completion_length": 3}
    with TwoDevices():
        trainer = make(tiny("qwen3_moe", **EXPERTS), tmp_path, trainer=ON_ATTENTION, max_steps=1, **settings)
        trainer.train()
    assert trainer.state.log_history[0]["aux_loss"] > 1


def test_a_step_whose_completions_are_all_masked_still_balances_the_experts(tiny, tmp_path):
    settings = ALL_TERMS | {"mask_truncated_completions": True, "max_completion_length": 1, "beta": 0.1}
    trainer = make(tiny("qwen3_moe", **EXPERTS), tmp_path, trainer=ON_ATTENTION, max_steps=1, **settings)
    trainer.train()
    line = trainer.state.log_history[0]
    assert line["completions/clipped_ratio"] == 1 and line["grad_norm"] > 0
    assert line["loss"] == pytest.approx(line["aux_loss"])
