"""Trackio, Weights & Biases and TensorBoard behind one small interface."""

import inspect
import io
import json
import logging
import re
import secrets
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

from fastgrpo.backends.hub import time_limit
from fastgrpo.config import Config
from fastgrpo.config.tracking import TrackingConfig
from fastgrpo.core import RunError, UserError, hardware
from fastgrpo.core.public import public, public_settings
from fastgrpo.core.textfiles import write_text
from fastgrpo.tracking import hub
from fastgrpo.tracking.alerts import Alert
from fastgrpo.tracking.history import only_finite

log = logging.getLogger(__name__)

# Left to itself, W&B sends the command line, the program's path and source, its output and the git remote's URL.
WANDB_PRIVACY: dict[str, Any] = {"x_disable_meta": True, "save_code": False, "console": "off", "disable_git": True}

_LEVELS = {"info": "INFO", "warning": "WARN", "error": "ERROR"}


def check(tracking: TrackingConfig) -> None:
    if tracking.tool and not hardware.is_installed(tracking.tool):
        raise UserError(
            f"tracking.tool: {tracking.tool} is not installed. "
            f"Install the extra, fastgrpo[{tracking.tool}], or set tracking.tool=null."
        )
    if tracking.tool == "trackio" and tracking.space:
        try:
            hub.check_space(tracking.space)
        except RunError as error:  # Trackio keeps the figures locally while the Space is out of reach
            log.warning("%s The run goes on.", error)


def hiding_command_line() -> AbstractContextManager[object]:
    """Hide the command line from Trackio, which would send it with every --set and has no setting against that."""
    return patch.object(sys, "orig_argv", ["python"])


class _TrackedRun:
    """What a client is told of the run. The folder keeps the id, so that a resumed run goes on under it."""

    def __init__(self, config: Config, folder: Path, last_step: int) -> None:
        id_file = folder / "tracker_id"
        self.is_resumed = id_file.is_file()
        if not self.is_resumed:
            write_text(id_file, secrets.token_hex(8) + "\n")
        self.id = id_file.read_text("utf-8").strip()
        self.name = config.tracking.run_name or f"{folder.name}-{self.id[:6]}"
        self.settings = public_settings(config.resolved())
        self.tracking = config.tracking
        self.folder = folder
        self.last_step = last_step


class _Trackio:
    def __init__(self, run: _TrackedRun) -> None:
        import trackio

        self._levels = trackio.AlertLevel
        with redirect_stdout(sys.stderr), time_limit(), hiding_command_line():
            self._run = trackio.init(
                project=run.tracking.project,
                name=run.name,
                space_id=run.tracking.space,
                private=True,
                config=run.settings,
                resume="allow" if run.is_resumed else "never",
                embed=False,
            )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log(dict(metrics), step=step)

    def alert(self, alert: Alert) -> None:
        with redirect_stdout(io.StringIO()):  # it would print the alert a second time
            self._run.alert(alert.title, alert.text, self._levels[_LEVELS[alert.level]], step=alert.step)

    def close(self, failed: bool) -> None:
        with redirect_stdout(sys.stderr), time_limit():
            self._run.finish()


class _Wandb:
    def __init__(self, run: _TrackedRun) -> None:
        import wandb

        def start(mode: Literal["offline"] | None) -> wandb.Run:
            return wandb.init(
                project=run.tracking.project,
                name=run.name,
                id=run.id,
                resume="allow" if run.is_resumed else None,
                dir=run.folder,
                config=run.settings,
                mode=mode,
                reinit="create_new",
                # Without a limit, a lost connection would hold up the run for good.
                settings=wandb.Settings(finish_timeout=120, **WANDB_PRIVACY),
            )

        try:
            if _would_ask_for_login(wandb):
                raise wandb.Error("there is no login. Run `wandb login`, or set WANDB_API_KEY.")
            self._run = start(None)
        except wandb.Error as error:
            log.warning("W&B logs offline, for a later `wandb sync %s/wandb`: %s", run.folder, error)
            if not wandb.run:  # a failed start keeps the id in use, but this would also end a run of the user's
                wandb.teardown()
            self._run = start("offline")
        # W&B drops a step that it has passed, as after a resume, so ours is a metric of its own.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def alert(self, alert: Alert) -> None:
        self._run.alert(alert.title, f"Step {alert.step}: {alert.text}", _LEVELS[alert.level])

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _would_ask_for_login(wandb: Any) -> bool:
    """Return whether `wandb.init` would prompt for a key, for which it waits with no time limit."""
    settings = wandb.setup().settings
    if wandb.run or settings.mode not in ("online", "shared"):
        return False
    if "prompt" in inspect.signature(wandb.login).parameters:
        return not wandb.login(prompt=False, verify=False)
    return not (wandb.api.api_key or settings.identity_token_file)  # 0.28, which Colab ships


class _TensorBoard:
    def __init__(self, run: _TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        names = (re.sub(r"^\.|[^\w.-]", "_", name) for name in (run.tracking.project, run.name))
        purge_step = run.last_step + 1 if run.is_resumed else None
        self._writer = SummaryWriter(run.folder.joinpath("tensorboard", *names), purge_step=purge_step)
        self._writer.add_text("config", f"```\n{json.dumps(run.settings, indent=2)}\n```", run.last_step)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def alert(self, alert: Alert) -> None:
        self._writer.add_text(f"alerts/{alert.kind}", f"{alert.title}. {alert.text}", alert.step)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class Tracker:
    """The configured tracker, if any. Its failures cost one warning, never the run.

    Its steps count those of a warm start too, since a chart has one axis.
    """

    def __init__(self, config: Config, folder: Path) -> None:
        self._config = config
        self._folder = folder.resolve()
        self._tool = config.tracking.tool
        self._warm_steps = config.warm_start.steps
        self._client: Any = None
        self._has_warned = False

    def open(self, step: int) -> None:
        """Start the tracker's run, or go on with the one that this folder began."""
        if self._tool:
            client = {"trackio": _Trackio, "wandb": _Wandb, "tensorboard": _TensorBoard}[self._tool]
            last_step = self._warm_steps + step
            self._client = self._attempt(lambda: client(_TrackedRun(self._config, self._folder, last_step)))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = only_finite(metrics)
        if self._client and finite:
            self._attempt(self._client.log, self._warm_steps + step, finite)

    def alert(self, alert: Alert) -> None:
        if self._client:
            shown = replace(alert, step=self._warm_steps + alert.step, text=public(alert.text))
            self._attempt(self._client.alert, shown)

    def close(self, *, failed: bool) -> None:
        if self._client:
            self._attempt(self._client.close, failed)

    def _attempt(self, call: Callable[..., Any], *arguments: object) -> Any:
        try:
            return call(*arguments)
        except Exception as error:
            if not self._has_warned:
                log.warning("%s failed, and the run goes on; its folder has every figure: %s", self._tool, error)
            self._has_warned = True
