"""Runs one contestant with one seed, and yields its validations as they come. Closing the iterator ends the run."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.accuracy.races import RECIPE, Settings
from fastgrpo import backends
from fastgrpo.config import load_config
from fastgrpo.core import hardware
from fastgrpo.core.records import Completion, Group, Prompt, Trajectory
from fastgrpo.core.textfiles import read_records
from fastgrpo.evaluation.harness import eval_sampling
from fastgrpo.problems.mix import open_mix
from fastgrpo.rollouts.worker import RolloutWorker

ROOT = Path(__file__).parents[2]
_UNTIMED_STEPS = int(hardware.has_nvidia_gpu())  # there, the first step compiles kernels
_CPU_MICRO_BATCH = 4  # rows: about 450 tokens, where TRL is fastest
_SHARED_WITH_TRL = (
    *("output_dir", "seed", "max_steps", "num_generations", "max_completion_length", "temperature"),
    *("loss_type", "learning_rate", "lr_scheduler_type", "warmup_steps"),
    *("adam_beta1", "adam_beta2", "weight_decay", "max_grad_norm"),
)


@dataclass(frozen=True)
class Validation:
    step: int
    seconds: float
    """Of training so far. Start-up and validation are left out."""
    accuracy: float


Validations = Generator[Validation, None, None]


def run_fastgrpo(source: Path, settings: Settings, folder: Path) -> Validations:
    """Train with the command line of the checkout at `source`, and follow its run folder."""
    run = folder / "run"
    flags = [f"--set={key}={each if isinstance(each, str) else json.dumps(each)}" for key, each in settings.items()]
    command = ["-m", "fastgrpo", "train", "--config", RECIPE, "--output", str(run), *flags]
    with _process([sys.executable, *command], source, folder) as process:
        seen, is_running = 0, True
        while is_running:
            time.sleep(0.5)
            is_running = process.poll() is None
            for record in read_records(run / "validation.jsonl")[seen:]:
                steps = read_records(run / "metrics.jsonl")[_UNTIMED_STEPS : record["step"]]
                [metrics] = record["tasks"].values()
                if record["step"]:  # the peers do not validate before they train
                    yield Validation(record["step"], sum(step["seconds"] for step in steps), metrics["accuracy"])
                seen += 1


def run_peer(python: str, flags: list[str], changes: Settings, folder: Path) -> Validations:
    """Train with TRL on the problems that fastgrpo would meet, under fastgrpo's rewards and validation."""
    from fastgrpo.training.trl_setup import wanted_arguments

    config = load_config(RECIPE, None, changes | {"model.backend": "portable"})
    tokenizer = backends.load_tokenizer(config.model)
    with open_mix(config) as mix, closing(backends.load_backend(config, tokenizer, trainable=True)) as backend:
        worker = RolloutWorker.for_tasks(config, mix.tasks, backend)
        renderer, rollout, [task] = worker.renderer, config.rollout, mix.tasks.values()
        held_out = renderer.render_fitting(task.held_out("validation", config.eval.validation_size))
        prompts = [renderer.render(mix.next_problem()) for _ in range(config.train.steps * rollout.prompts_per_step)]
        ours = wanted_arguments(config, backend, folder / "adapter")
        rows = ours["per_device_train_batch_size"]
        micro_batch = rows if hardware.has_nvidia_gpu() else math.gcd(rows, _CPU_MICRO_BATCH)
        # On a CPU, TRL's pass for the old log-probs costs more than sampling ahead saves it.
        steps_at_once = 1 + rollout.batches_ahead if hardware.has_nvidia_gpu() else 1
        settings = {key: ours[key] for key in _SHARED_WITH_TRL} | {
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": rows // micro_batch,
            "steps_per_generation": steps_at_once * rows // micro_batch,
        }
        targets = sorted(backend.model.active_peft_config.target_modules)
        orders: Settings = {"model": (config.model.name, config.lora.rank, config.lora.alpha, targets)}
        orders |= {"prompts": [renderer.text(prompt.problem) for prompt in prompts], "stops": list(config.stop_texts)}
        peer, its_end = Pipe()
        command = [str(Path(python).absolute()), "-m", "benchmarks.accuracy.peer", str(its_end.fileno()), *flags]
        with _process(command, ROOT, folder, pass_fds=[its_end.fileno()]), suppress(EOFError, ConnectionError):
            its_end.close()
            peer.send(orders | {"settings": settings, "every": config.eval.every, "untimed_steps": _UNTIMED_STEPS})
            while True:
                match peer.recv():
                    case "rewards", numbers, completions:
                        peer.send(_rewards(worker, [prompts[number] for number in numbers], completions))
                    case "validate", step, seconds:
                        backend.load(folder / "adapter")
                        groups = worker.rollout(held_out, eval_sampling(renderer, task.name))
                        yield Validation(step, seconds, fmean(bool(g.trajectories[0].score.correct) for g in groups))
                        peer.send(None)


def _rewards(worker: RolloutWorker, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> list[float | None]:
    groups = []
    for prompt, ids in zip(prompts, completions, strict=True):
        turn = Completion(tuple(ids), (0.0,) * len(ids), truncated=False)
        text = prompt.opening + worker.renderer.decode(turn.ids)
        groups.append(Group(prompt.problem, (Trajectory().with_turn(turn, text),)))
    return [group.trajectories[0].score.reward for group in worker.scorer.score(groups, None)]


@contextmanager
def _process(command: list[str], source: Path, folder: Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Runs in `source`, so that `-m` finds the code there. It is killed if the block is left early."""
    log = folder / "log"
    with log.open("w") as file, subprocess.Popen(command, cwd=source, stdout=file, stderr=file, **options) as process:
        try:
            yield process
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-4000:]}")
