"""Logs, evaluates and pushes for a script when transformers' callbacks ask for it, as its own loop would."""

from pathlib import Path

from fastgrpo.compat import controls
from fastgrpo.compat.folder import ScriptFolder
from fastgrpo.core import ranks
from fastgrpo.core.records import Metrics
from fastgrpo.training.batches import Batch
from fastgrpo.training.events import Events


class ScriptEvents(Events):
    """Also serves as the loop's `Validation`, because here the callbacks decide when to evaluate."""

    def samples_per_step(self) -> int:
        return super().samples_per_step() * ranks.count()

    def training_began(self) -> None:
        super().training_began()
        if self.trainer.args.eval_on_start:
            self.trainer.evaluate()

    def epoch_ended(self) -> None:
        super().epoch_ended()
        self._follow_requests()

    def step_ended(self, step: int, batch: Batch, update_metrics: Metrics) -> None:
        controls.after_step(self.trainer, update_metrics)
        if controls.entropy_coef(self.trainer) is not None:
            update_metrics = update_metrics | {"entropy_coef": self.trainer.entropy_coef}
        super().step_ended(step, batch, update_metrics)

    def log(self, metrics: Metrics) -> None:
        self.trainer.script_log.add_step(metrics)
        if self.trainer.control.should_log:
            self.trainer.script_log.flush()

    def saved(self, step: int) -> None:
        super().saved(step)
        if self.trainer.args.push_to_hub and self.trainer.args.hub_strategy == "every_save":
            self.trainer.push_to_hub(f"Training in progress, step {step}")

    def is_due(self, step: int) -> bool:
        return self.trainer.control.should_evaluate or step % self.trainer.steps_per_epoch == 0

    def run(self, step: int, events: Events) -> None:
        self._follow_requests()
        if step % self.trainer.steps_per_epoch == 0 and not self.trainer.control.should_training_stop:
            self.epoch_ended()
            self.fire("on_epoch_begin")

    def _follow_requests(self) -> None:
        trainer = self.trainer
        if trainer.control.should_log:
            trainer.script_log.flush()
        if trainer.control.should_evaluate:
            metrics = trainer.evaluate()
            is_best = trainer._determine_best_metric(metrics, None)
            if is_best and trainer.args.save_strategy == "best":
                trainer.control.should_save = True
            if ranks.is_writer():
                ScriptFolder(Path(trainer.args.output_dir)).add_validation(trainer.state.global_step, metrics, is_best)
