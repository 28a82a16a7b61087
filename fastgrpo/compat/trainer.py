"""The trainer that a TRL script gets.

TRL's constructor loads the model and the reward models, and transformers logs, saves and pushes. Between them runs
the loop in `training/trainer.py`, on TRL's batches and with its loss.
"""

import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput, speed_metrics

from fastgrpo import backends, tracking
from fastgrpo.backends.tokenizer import LoadedTokenizer
from fastgrpo.compat import data, fields, privacy, settings
from fastgrpo.compat.batches import ScriptBatches, ScriptLoss, eval_losses
from fastgrpo.compat.folder import ScriptFolder, ScriptSaver
from fastgrpo.compat.metrics import ScriptLog
from fastgrpo.compat.rollouts import ScriptRollouts
from fastgrpo.config.algorithms import Algorithm
from fastgrpo.core import console
from fastgrpo.core.errors import UserError
from fastgrpo.core.seeds import generator_states, set_generator_states
from fastgrpo.problems.episodes.environment import Environment
from fastgrpo.rollouts.metrics import Metrics
from fastgrpo.runs.checkpoints import Checkpoints
from fastgrpo.runs.lock import locked
from fastgrpo.tracking.monitors import Journal
from fastgrpo.tracking.outgoing import make_public
from fastgrpo.training import trainer as loop
from fastgrpo.training.stopping import StopRequest

log = logging.getLogger(__name__)


class GRPOTrainer(loop.GRPOTrainer):
    """Takes the arguments of TRL's `GRPOTrainer`, with their meanings. docs/trl.md lists the differences."""

    args: Any
    state: TrainerState
    optimizer: Any
    lr_scheduler: Any
    reward_funcs: list[Any]
    reward_func_names: list[str]
    reward_processing_classes: list[Any]
    _made_by_us: tuple[Any, ...] = ()
    """The optimiser and the schedule of an earlier `train()`, unless they were the script's."""
    _outgoing: Path | None = None
    """The folder that is being pushed."""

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
        privacy.note_secrets(args)
        fields.check(args)
        fields.check_subclasses(type(self).__mro__[: type(self).__mro__.index(GRPOTrainer)])
        if rollout_func:
            raise UserError("rollout_func is not supported. Use tools or environment_factory.")
        placeholder = Dataset.from_dict({"prompt": [""]})  # a script's own dataset may be of any kind
        # The backend has the reference and the engine, and decides on checkpointing.
        ours = {"beta": 0.0, "use_vllm": False, "gradient_checkpointing": False, "use_liger_kernel": False}
        ours |= {"bf16_full_eval": False, "fp16_full_eval": False}  # Unsloth sets one, which would later be refused
        with privacy.set_for_now(args, **ours), loop.keeping_precision(model), loop.allowing_an_adapted_head(model):
            trl.GRPOTrainer.__init__(
                self,
                model=model,
                reward_funcs=reward_funcs or [lambda **_: []],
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
        self.args.beta = self.beta = args.beta
        self.args.bf16_full_eval = self.args.fp16_full_eval = False
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        if not reward_funcs:
            self.reward_funcs, self.reward_func_names, self.reward_processing_classes = [], [], []
            self.reward_weights = torch.ones(0)
        self._episodes = {"tools": list(tools or []), "environment_factory": environment_factory}

        self._read_settings()
        config, precision = self.run_config, "bfloat16" if args.bf16 else "float16" if args.fp16 else None
        self.backend = backends.adopt_backend(
            config, LoadedTokenizer(self._tokenizer, self.model), self.model, precision
        )
        self._environment = Environment(config.task, {}) if config.has_episodes else None
        self._script_log = ScriptLog(self)
        self.loss = ScriptLoss(self, self._script_log, config.model.vllm)
        if not (reward_funcs or (self._environment and self._environment.gives_reward)):
            raise UserError("Give reward_funcs, or an environment_factory whose environment has get_reward.")
        if args.use_vllm and not config.model.vllm:
            log.warning("use_vllm: fastgrpo samples with vLLM only where Unsloth loaded the model with fast_inference.")

    @property
    def algorithm(self) -> Algorithm:  # type: ignore[override]
        """What the loop reads of it. A callback may change `beta` as the run goes."""
        return Algorithm(beta=abs(self.beta))

    def train(self, resume_from_checkpoint: bool | str | Path | None = None, **unsupported: Any) -> TrainOutput:  # type: ignore[override]
        """Train, and write the logs, the alerts and report.html to `output_dir`."""
        if any(value for name, value in unsupported.items() if name != "ignore_keys_for_eval"):
            raise UserError(f"train() does not support {', '.join(unsupported)}.")
        self._read_settings()
        args, config, stop = self.args, self.run_config, StopRequest()
        folder, rows = ScriptFolder(Path(args.output_dir)), data.RowStream(self)
        reporter = tracking.Reporter(config, folder)
        with console.logs_on_stderr(), stop.listening(), locked(folder.path), reporter:
            wanted = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
            if start := folder.find(wanted):
                self.backend.load(start.path)
                rows.restore(start.mix_state())
            folder.begin(start, config, fields.chosen(args), getattr(self.model.config, "_commit_hash", None))
            given = [None if each in self._made_by_us else each for each in (self.optimizer, self.lr_scheduler)]
            self.optimizer, self.lr_scheduler = given
            self.control, self.state = TrainerControl(), TrainerState()
            saver = ScriptSaver(config.train, self.backend, rows, Checkpoints(folder), start, stop)
            saver.saves_last_step = args.save_strategy in ("steps", "epoch")
            saver.restores_callbacks = args.restore_callback_states_from_checkpoint
            batches = ScriptBatches(self, rows, ScriptRollouts(self, self._environment, self._script_log))
            try:
                with stop.deferred(), saver.rescuing(self), self.backend.borrowed():
                    super().train(batches, [Journal(folder.metrics, folder.rollouts), reporter], saver=saver)
            finally:
                pairs = zip((self.optimizer, self.lr_scheduler), given, strict=True)
                self._made_by_us = tuple(used for used, own in pairs if own is None)
            if args.load_best_model_at_end and self.state.best_model_checkpoint:
                self.backend.load(Path(self.state.best_model_checkpoint))
            folder.report_on(reporter)
        summary = dict(next(line for line in reversed(self.state.log_history) if "train_loss" in line))
        return TrainOutput(summary.pop("step"), summary["train_loss"], summary)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Metrics:
        """Sample and score the dataset, or each of a dict of them. The metrics are logged, and returned."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if dataset is None:
            raise UserError("evaluate() needs an eval_dataset.")
        if isinstance(dataset, Mapping):
            results = (self.evaluate(each, None, f"{metric_key_prefix}_{name}") for name, each in dataset.items())
            return {key: value for result in results for key, value in result.items()}
        began, generators = time.time(), generator_states()
        with self.backend.borrowed():
            count, losses = eval_losses(self, dataset, ScriptRollouts(self, self._environment, self._script_log))
        set_generator_states(generators)  # so that evaluating does not change the training that follows
        metrics = {f"{metric_key_prefix}_loss": fmean(losses or [math.nan])}
        metrics |= speed_metrics(metric_key_prefix, began, num_samples=count, num_steps=len(losses))
        own = list(self._metrics["eval"])
        self.model.eval()
        self.log(metrics)
        # TRL gives the rewards of every dataset the prefix eval_, under which only the last one's would remain.
        metrics |= {f"{metric_key_prefix}_{name}": metrics[f"eval_{name}"] for name in own}
        self._fire("on_evaluate", metrics=metrics)
        return metrics

    def predict(self, *_: Any, **__: Any) -> None:
        raise UserError("predict() is not supported. Use evaluate(), or fastgrpo.generate on the saved model.")

    def push_to_hub(self, commit_message: str | None = "End of training", blocking: bool = True, **options: Any) -> Any:
        """Push the model and its card. The rest of `output_dir` stays here, because the logs quote the data."""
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
        """A script may have changed its arguments or its dataset since the last time."""
        privacy.note_secrets(self.args)
        privacy.guard_trackers(self)
        fields.check(self.args)
        examples = data.first_problems(self, bool(self._episodes["environment_factory"]))
        self.steps_per_epoch, steps = data.count_steps(self)
        self.run_config = settings.run_config(self.args, self.model, steps, examples, self._episodes)

    def _begin(self) -> None:
        if self.args.eval_on_start:
            self.evaluate()

    def _log_step(self, metrics: Metrics) -> None:
        self._script_log.add_step(metrics)
        if self.control.should_log:
            self._script_log.flush()

    def _validate(self, *_: Any) -> None:
        self._follow_requests()
        if self.state.global_step % self.steps_per_epoch == 0 and not self.control.should_training_stop:
            self._fire("on_epoch_end")
            self._follow_requests()
            self._fire("on_epoch_begin")

    def _end(self) -> None:
        self._follow_requests()

    def _follow_requests(self) -> None:
        """Log and evaluate when transformers' callbacks ask for it, as they do at a step's and an epoch's end."""
        if self.control.should_log:
            self._script_log.flush()
        if self.control.should_evaluate:
            is_best = self._determine_best_metric(metrics := self.evaluate(), None)
            self.control.should_save |= is_best and self.args.save_strategy == "best"
            ScriptFolder(Path(self.args.output_dir)).add_validation(self.state.global_step, metrics, is_best)

    def _fire(self, event: str, **details: Any) -> None:
        super()._fire(event, **details)
        if event == "on_save" and self.args.push_to_hub and self.args.hub_strategy == "every_save":
            self.push_to_hub(f"Training in progress, step {self.state.global_step}")
