"""The monitor that reports a run to the outside: alerts, a tracker and the Hub."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, replace

from fastgrpo.config import Config
from fastgrpo.core.public import FAILED, INTERRUPTED
from fastgrpo.core.records import Group, Metrics
from fastgrpo.core.secrets import redacted
from fastgrpo.core.textfiles import append_records, read_records
from fastgrpo.evaluation.results import EvalResult, TaskResult
from fastgrpo.runs import RunFolder
from fastgrpo.tracking.alerts import Alert, AlertRules
from fastgrpo.tracking.hub import Repository
from fastgrpo.tracking.live_report import LiveReport
from fastgrpo.tracking.monitors import Monitor
from fastgrpo.tracking.trackers import Tracker

log = logging.getLogger(__name__)


class Reporter(Monitor, AbstractContextManager["Reporter"]):
    """Raises alerts, feeds the tracker and pushes. On exit it reports what ended the run, and closes the tracker."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._folder = folder
        self._step = 0
        self._has_begun = False
        self._is_training = False
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Set the run's final config, before anything is reported."""
        self._config = config
        self._rules = AlertRules(config)
        self._repository = Repository(config, self._folder) if config.hub.repo else None
        self._tracker = Tracker(config, self._folder.path)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and self._has_begun:
            self._record_stop(error)
            LiveReport(self._folder).write(is_running=False)
        self._tracker.close(failed=error is not None)

    def begin(self, step: int) -> None:
        if self._is_training:  # a run calls this ahead of its first validation, and the loop calls it again
            return
        self._is_training = True
        if self._repository:
            self._repository.create()
        self._open(step)
        self._rules.replay(step, read_records(self._folder.metrics), read_records(self._folder.validation))
        if not any(alert["kind"] == "start" for alert in read_records(self._folder.alerts)):
            config = self._config
            length = f"{config.train.minutes:g} minutes" if config.train.minutes else f"{config.train.steps} steps"
            text = f"{config.model.name} on {config.task.title}, for {length}."
            self._announce(Alert("start", "Training started", text, level="info"))

    def log_step(self, step: int, metrics: Metrics, groups: Sequence[Group] = ()) -> None:
        self._step = step
        metrics = {key: value for key, value in metrics.items() if key not in ("step", "epoch")}
        self._tracker.log(step, metrics)
        for alert in self._rules.observe(step, metrics):
            self._announce(alert)

    def log_warm_step(self, step: int, metrics: Metrics) -> None:
        before_grpo = step - self._config.warm_start.steps
        self._open(before_grpo - 1)
        self._step = 0
        shown = ("loss", "grad_norm", "learning_rate", "seconds")
        self._tracker.log(before_grpo, {f"warm_start/{key}": metrics[key] for key in shown})

    def log_validation(self, step: int, tasks: Mapping[str, Metrics]) -> None:
        self._open(step)
        self._tracker.log(step, _flatten("validation", tasks))
        record = next(each for each in reversed(read_records(self._folder.validation)) if each["step"] == step)
        for alert in self._rules.validated(record):
            self._announce(alert)

    def log_checkpoint(self, step: int) -> None:
        if self._repository and self._config.hub.checkpoints:
            self._repository.push_checkpoint(self._folder.checkpoints / f"checkpoint-{step}")

    def publish(self) -> None:
        """Report the finished run's evaluation, unless that was done before, and push the run."""
        steps = self._folder.last_step or 0
        file = self._folder.evaluation
        evaluation = EvalResult.load(file) if file.is_file() else None
        tasks = evaluation.tasks if evaluation else {}
        text = " ".join([f"{steps} steps.", *(_outcome(name, task) for name, task in tasks.items())])
        end = Alert("end", "Training finished", text, step=steps, level="info")
        if asdict(end) not in read_records(self._folder.alerts):
            self._open(steps)
            self._tracker.log(steps, _evaluation_metrics(tasks))
            self._announce(end)
        if self._repository:
            self._repository.push_run(steps, evaluation)

    def _open(self, step: int) -> None:
        if not self._has_begun:
            self._tracker.open(step)
        self._step = step
        self._has_begun = True

    def _announce(self, alert: Alert) -> None:
        if alert.level == "info":
            log.info("%s: %s", alert.title, alert.text)
        else:
            log.warning("Alert at step %d. %s: %s", alert.step, alert.title, alert.text)
        self._tracker.alert(alert)
        append_records(self._folder.alerts, [redacted(asdict(alert))])

    def _record_stop(self, error: BaseException) -> None:
        """Report what stopped the run. The error's text stays in the run folder."""
        is_failure = isinstance(error, Exception)
        alert = Alert("stopped", "Run stopped", FAILED if is_failure else INTERRUPTED, step=self._step, level="error")
        self._tracker.alert(alert)
        if is_failure:
            first_line = redacted(str(error)).strip().partition("\n")[0]
            alert = replace(alert, text=first_line[:500] or type(error).__name__)
        with suppress(OSError):  # a full disk must not hide the error itself
            append_records(self._folder.alerts, [asdict(alert)])


@dataclass(frozen=True)
class WarmStartReporter(Monitor):
    """Passes a warm start's steps on. The alerts' rules are GRPO's, and do not see them."""

    reporter: Reporter

    def log_step(self, step: int, metrics: Metrics, groups: Sequence[Group] = ()) -> None:
        self.reporter.log_warm_step(step, metrics)


def _flatten(prefix: str, groups: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    return {f"{prefix}/{name}/{key}": value for name, group in groups.items() for key, value in group.items()}


def _evaluation_metrics(tasks: Mapping[str, TaskResult]) -> dict[str, float]:
    columns: dict[str, Metrics] = {}
    for name, task in tasks.items():
        columns |= {f"{name}/{policy}": means for policy, means in task.policies.items()}
        for column, gains in task.gains.items():
            columns[f"{name}/{column.replace(' ', '_')}"] = {key: gain.value for key, gain in gains.items()}
    return _flatten("eval", columns)


def _outcome(name: str, task: TaskResult) -> str:
    key = task.headline
    base, *warm, trained = (cell.value or "nan" for cell in task.cells(key)[: len(task.policies)])
    middle = f" to {warm[0]} by the warm start, and then" if warm else ""
    return f"Held-out {task.label(key)} on {name} went from {base}{middle} to {trained}."
