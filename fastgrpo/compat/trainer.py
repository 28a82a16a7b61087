"""The trainer that a TRL script gets.

TRL's constructor loads the model and the reward models, and transformers logs, saves and pushes. Between them runs
the loop in `training/trainer.py`, on TRL's batches and with its settings.
"""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
import trl
from transformers import TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput, speed_metrics

from fastgrpo import backends, tracking
from fastgrpo.backends.processor import image_size_of
from fastgrpo.backends.tokenizer import LoadedTokenizer
from fastgrpo.compat import advantages, data, fields, generation, launchers, privacy, settings
from fastgrpo.compat.batches import ScriptBatches, eval_losses
from fastgrpo.compat.events import ScriptEvents
from fastgrpo.compat.folder import ScriptFolder, ScriptSaver
from fastgrpo.compat.metrics import ScriptLog
from fastgrpo.compat.rollouts import ScriptRollouts
from fastgrpo.compat.sampler import ScriptSampler
from fastgrpo.config.algorithms import Algorithm
from fastgrpo.core import UserError, console, ranks, secrets
from fastgrpo.core.records import Metrics
from fastgrpo.core.seeds import generator_states, set_generator_states
from fastgrpo.problems.episodes.environment import Environment
from fastgrpo.runs import Checkpoint, Checkpoints, locked
from fastgrpo.tracking.live_report import LiveReport
from fastgrpo.tracking.monitors import Journal
from fastgrpo.tracking.outgoing import make_public
from fastgrpo.training import trl_setup
from fastgrpo.training.events import Events
from fastgrpo.training.learner import Learner
from fastgrpo.training.stopping import StopRequest
from fastgrpo.training.trainer import GRPOTrainer

log = logging.getLogger(__name__)


class ScriptTrainer(GRPOTrainer):
    """Takes the arguments of TRL's `GRPOTrainer`, with their meanings. docs/python.md lists the differences."""

    args: Any
    state: TrainerState
    optimizer: Any
    lr_scheduler: Any
    reward_funcs: list[Any]
    reward_func_names: list[str]
    reward_processing_classes: list[Any]
    _made_by_us: tuple[Any, ...] = ()  # the optimiser and the schedule of an earlier `train()`
    _outgoing: Path | None = None  # the folder that is being pushed

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Any = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        name = model if isinstance(model, str) else model.config.name_or_path
        args = args or trl.GRPOConfig(f"{name.split('/')[-1]}-GRPO")
        secrets.split(vars(args))  # from here on, errors, logs and rollouts hide the secrets among them
        _check_arguments(args)
        fields.check_subclasses(type(self).__mro__[: type(self).__mro__.index(ScriptTrainer)])
        if rollout_func and (tools or environment_factory):
            raise UserError("With a rollout_func, leave out tools and environment_factory, and call them from it.")
        placeholder = trl_setup.PLACEHOLDER_DATASET  # a script's own dataset may be of any kind
        # The backend has the reference and the engine, and decides on checkpointing.
        ours = {"beta": 0.0, "use_vllm": False, "gradient_checkpointing": False, "use_liger_kernel": False}
        ours |= {"sync_ref_model": False}
        ours |= {"bf16_full_eval": False, "fp16_full_eval": False}  # Unsloth sets one, which would later be refused
        with privacy.set_for_now(args, **ours), trl_setup.protecting(model):
            trl.GRPOTrainer.__init__(
                self,
                model=model,
                reward_funcs=reward_funcs or [trl_setup.no_reward],
                args=args,
                train_dataset=placeholder,
                eval_dataset=None if eval_dataset is None else placeholder,
                processing_class=processing_class,
                reward_processing_classes=reward_processing_classes,
                callbacks=callbacks,
                optimizers=optimizers,
                quantization_config=quantization_config,
                peft_config=peft_config,
            )
        fields.check_model(self)
        launchers.check_model(self.model)
        ranks.copy_from_writer(self.model.parameters())  # as DDP does: a script may have drawn its adapter unseeded
        self.rollout_func = rollout_func
        self.use_vllm = bool(rollout_func and args.use_vllm)  # which tells that function how to sample
        self.args.beta = self.beta = args.beta
        self.args.bf16_full_eval = self.args.fp16_full_eval = False
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        if not reward_funcs:
            self.reward_funcs, self.reward_func_names, self.reward_processing_classes = [], [], []
            self.reward_weights = torch.ones(0)
        self._episodes = {"tools": list(tools or []), "environment_factory": environment_factory}

        data.check_pictures(train_dataset)
        self._read_settings()
        config = self.run_config
        tokenizer = LoadedTokenizer(self._tokenizer, self.model, self.processing_class)
        self.backend = backends.adopt_backend(config, tokenizer, self.model, launchers.precision(args))
        fields.check_routers(self)
        self.vllm_generation = ScriptSampler(self)
        self.environment = Environment(config.task, {}) if config.has_episodes else None
        self.script_log = ScriptLog(self)
        self.learner = Learner(self, self.script_log.logged_loss)
        if not (reward_funcs or (self.environment and self.environment.gives_reward)):
            raise UserError("Give reward_funcs, or an environment_factory whose environment has get_reward.")
        if args.use_vllm and not config.model.vllm:
            log.warning("use_vllm: fastgrpo samples with vLLM only where Unsloth loaded the model with fast_inference.")
        if config.model.vllm and args.vllm_importance_sampling_correction and generation.has_penalty(args):
            log.warning(
                "vLLM's log-probs include repetition_penalty, so as in TRL the correction reweights rows by it, and "
                "may leave long ones no gradient. vllm_importance_sampling_correction=False turns that off."
            )

    @property
    def algorithm(self) -> Algorithm:  # type: ignore[override]
        algorithm = settings.algorithm(self)  # anew each time: a callback may change `beta` or the bounds
        if self.use_vllm:  # a `rollout_func` may sample from a server of its own
            return replace(algorithm, sampler_correction=self.args.vllm_importance_sampling_correction)
        return algorithm

    def train(self, resume_from_checkpoint: bool | str | Path | None = None, **unsupported: Any) -> TrainOutput:  # type: ignore[override]
        """Train, and write the logs, the alerts and report.html to `output_dir`."""
        if any(value for name, value in unsupported.items() if name != "ignore_keys_for_eval"):
            raise UserError(f"train() does not support {', '.join(unsupported)}.")
        self._read_settings()
        args, config = self.args, self.run_config
        if resume_from_checkpoint is None:
            resume_from_checkpoint = args.resume_from_checkpoint
        stop = StopRequest()
        folder = ScriptFolder(Path(args.output_dir))
        rows = data.RowStream(self)
        reporter = tracking.Reporter(config, folder)
        with console.logs_on_stderr(), stop.listening(), ExitStack() as stack:
            ranks.from_writer(lambda: stack.enter_context(locked(folder.path)))
            stack.enter_context(reporter)
            start = ranks.from_writer(lambda: folder.find(resume_from_checkpoint))
            if start:
                ranks.gather_results(lambda: self._resume(start, rows))
            ranks.copy_from_writer(self.backend.trainable_parameters)
            revision = getattr(self.model.config, "_commit_hash", None)
            ranks.from_writer(lambda: folder.begin(start, config, fields.chosen(args), revision))

            self.control = TrainerControl()
            self.state = TrainerState()
            batches = ScriptBatches(self, rows, ScriptRollouts(self))
            events = ScriptEvents(self, [Journal(folder.metrics, folder.rollouts), reporter, LiveReport(folder)], stop)
            checkpoints = ScriptSaver(self, batches, rows, Checkpoints(folder), start, stop)
            checkpoints.saves_last_step = args.save_strategy in ("steps", "epoch")
            checkpoints.restores_callbacks = args.restore_callback_states_from_checkpoint
            with self._fresh_optimizer(), self.backend.borrowed():
                super().train(batches, events, checkpoints, validator=events)

            if args.load_best_model_at_end and self.state.best_model_checkpoint:
                self.backend.load(Path(self.state.best_model_checkpoint))
            ranks.from_writer(lambda: folder.report_on(reporter))
        summary = dict(next(line for line in reversed(self.state.log_history) if "train_loss" in line))
        return TrainOutput(summary.pop("step"), summary["train_loss"], summary)

    def _resume(self, start: Checkpoint, rows: data.RowStream) -> None:
        self.backend.load(start.path)
        rows.restore(start.mix_state())

    @contextmanager
    def _fresh_optimizer(self) -> Iterator[None]:
        """Drop the optimiser and the schedule that an earlier `train()` made. A script's own ones stay."""
        names = [name for name in ("optimizer", "lr_scheduler") if getattr(self, name) in (None, *self._made_by_us)]
        for name in names:
            setattr(self, name, None)
        try:
            yield
        finally:
            self._made_by_us = tuple(getattr(self, name) for name in names)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Metrics:
        """Sample and score the dataset, or each of a dict of them. The metrics are logged, and returned."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if dataset is None:
            raise UserError("evaluate() needs an eval_dataset.")
        if isinstance(dataset, Mapping):
            results: Metrics = {}
            for name, part in dataset.items():
                results |= self.evaluate(part, None, f"{metric_key_prefix}_{name}")
            return results
        began = time.time()
        generators = generator_states()
        with console.logs_on_stderr(), self.backend.borrowed():
            count, losses = eval_losses(self, dataset)
        set_generator_states(generators)  # so that evaluating does not change the training that follows
        metrics = {f"{metric_key_prefix}_loss": fmean(losses or [math.nan])}
        metrics |= speed_metrics(metric_key_prefix, began, num_samples=count, num_steps=len(losses))
        own = list(self._metrics["eval"])
        self.model.eval()
        self.log(metrics)
        # TRL gives the rewards of every dataset the prefix eval_, under which only the last one's would remain.
        metrics |= {f"{metric_key_prefix}_{name}": metrics[f"eval_{name}"] for name in own}
        Events(self).fire("on_evaluate", metrics=metrics)
        return metrics

    def _generate_single_turn(
        self, prompt_ids: Any, images: Any = None, *_: Any, **__: Any
    ) -> tuple[list[list[int]], list[list[float]]]:
        """Return the ids and the log-probs of a completion for each prompt. Only scripts call this."""
        return self.vllm_generation.single_turn(prompt_ids, images)

    def predict(self, *_: Any, **__: Any) -> None:
        raise UserError("predict() is not supported. Use evaluate(), or fastgrpo.generate on the saved model.")

    def push_to_hub(self, commit_message: str | None = "End of training", blocking: bool = True, **options: Any) -> Any:
        """Push the model and its card. The rest of `output_dir` stays here, because the logs quote the data."""
        if not ranks.is_writer():
            return None
        self.save_model(_internal_call=True)
        if self.hub_model_id is None:
            self.init_hf_repo(token=options.get("token") or self.args.hub_token)
        options.setdefault("model_name", self.hub_model_id.split("/")[-1])
        with TemporaryDirectory() as scratch, privacy.set_for_now(self.args, output_dir=scratch):
            self._outgoing = Path(scratch)
            return super().push_to_hub(commit_message, blocking=True, **options)

    def _finish_current_push(self) -> None:
        """transformers calls this between writing the files to push and uploading them."""
        super()._finish_current_push()
        if Path(self.args.output_dir) == self._outgoing:
            make_public(self._outgoing)

    def _save(self, *arguments: Any, **options: Any) -> None:
        with privacy.without_secrets(self.args):  # transformers pickles the arguments beside the weights
            super()._save(*arguments, **options)

    def _read_settings(self) -> None:
        """Read the arguments and the dataset, which a script may have changed since the last time."""
        secrets.split(vars(self.args))
        privacy.guard_trackers(self)
        _check_arguments(self.args)
        examples = data.first_problems(self, bool(self._episodes["environment_factory"]))
        self.steps_per_epoch, steps = data.count_steps(self)
        self.run_config = settings.run_config(self.args, self.model, steps, examples, self._episodes)
        side = image_size_of(self.processing_class)  # for `fastgrpo chat` and `generate`
        if side:
            self.run_config = self.run_config.updated("model", image_size=side)


def _check_arguments(args: Any) -> None:
    fields.check(args)
    launchers.check(args)
    advantages.check(args)
    generation.filters(generation.settings(args))
