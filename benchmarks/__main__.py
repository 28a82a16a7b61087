"""Runs fastgrpo and its peers in turn, and prints what each took."""

import json
import math
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from huggingface_hub import hf_hub_download
from tabulate import tabulate

from benchmarks import decoding, episodes, images, workloads
from benchmarks.accuracy import referee
from benchmarks.accuracy.races import RACES, Settings
from benchmarks.floor import Floor
from benchmarks.measure import Job, Step
from benchmarks.ours import configure
from fastgrpo import backends
from fastgrpo.backends import hub
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.config import load_config
from fastgrpo.config.settings import parse_settings
from fastgrpo.core import hardware
from fastgrpo.core.pictures import MARK
from fastgrpo.problems.mix import open_mix
from fastgrpo.rollouts.prompts import Renderer

_HEADERS = ["", "seconds", "rollout", "scoring", "update", "generated", "forwarded", "signal", "peak GB"]
_HEADERS += ["slower by", "for each token"]
_PARTS = [*RACES, *workloads.WORKLOADS, "decoding", "episodes", "images", "evaluation", "scaling", "startup"]
_UNSLOTH_PARTS = [*RACES, "think"]  # every run starts vLLM, which takes longer than its steps


@dataclass(frozen=True)
class Peer:
    """Stock TRL's Python, and any changes to its settings."""

    python: str | None
    dtype: str | None
    prompts: int | None
    micro_batch: int | None


@dataclass(frozen=True)
class Result:
    steps: list[Step]
    peak_bytes: int

    def mean(self, field: str) -> float:
        values = [getattr(step, field) for step in self.steps]
        return fmean(sum(value) if isinstance(value, list) else value for value in values)

    @property
    def seconds(self) -> float:
        return self.mean("rollout") + self.mean("scoring") + self.mean("update")

    @property
    def seconds_per_token(self) -> float:
        return self.seconds / self.mean("generated")

    def row(self, name: str, baseline: "Result", *, has_phases: bool = True) -> list[str]:
        return [
            name,
            f"{self.seconds:.2f}",
            *(f"{self.mean(phase):.2f}" if has_phases else "" for phase in ("rollout", "scoring", "update")),
            f"{self.mean('generated'):.0f}",
            f"{self.mean('rollout_passes'):.0f} + {self.mean('update_passes'):.0f}",
            f"{self.mean('signal'):.0%}",
            f"{self.peak_bytes / 1e9:.2f}",
            f"{self.seconds / baseline.seconds:.2f}x",
            f"{self.seconds_per_token / baseline.seconds_per_token:.2f}x",
        ]


def make_job(
    name: str, model: str, folder: Path, settings: Settings, scale: int = 1, micro_batch: int | None = None
) -> Job:
    workload = workloads.WORKLOADS["short" if name == "evaluation" else name]
    ahead = 1 + configure(name, model, 1, 1, settings).rollout.batches_ahead
    warm_up = 0 if workload.peer_prompts and not hardware.has_nvidia_gpu() else ahead
    steps, prompts = warm_up + math.ceil(workload.steps / ahead) * ahead, workload.prompts * scale
    model = _never_stopping(model, folder) if workload.endless else model
    on_gpu, on_cpu = prompts * workloads.GENERATIONS, workload.peer_micro_batch
    if name == "evaluation":
        on_gpu, on_cpu = workloads.EVALUATION_PROBLEMS, workloads.CPU_EVALUATION_BATCH
    micro_batch = micro_batch or (on_gpu if hardware.has_nvidia_gpu() else on_cpu)
    config = configure(name, model, steps, prompts, settings)
    renderer = Renderer(config, Tokenizer(model))
    with open_mix(config) as mix:
        if name == "evaluation":
            problems = mix.tasks["chain_sum"].held_out("eval", workloads.EVALUATION_PROBLEMS)
        else:
            problems = [mix.next_problem() for _ in range(steps * prompts)]
    texts, answers = ([renderer.text(problem) for problem in problems], [str(problem.answer) for problem in problems])
    return Job(name, model, steps, prompts, micro_batch, texts, answers, str(folder), ahead, warm_up, settings)


def _never_stopping(model: str, folder: Path) -> str:
    """The same model, with a token that it never writes as its only end token."""
    copy = folder / "model"
    copy.mkdir()
    hub.download(model, *hub.WEIGHTS)
    source = Path(model) if Path(model).is_dir() else Path(hf_hub_download(model, "config.json")).parent
    for weights in source.glob("*.safetensors*"):
        (copy / weights.name).symlink_to(weights.resolve())
    tokenizer = Tokenizer(model).pretrained
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(max(tokenizer.added_tokens_decoder))
    tokenizer.save_pretrained(copy)
    shape = json.loads((source / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(shape | {"eos_token_id": tokenizer.eos_token_id}))
    return str(copy)


def run(job: Job, python: str, module: str, *flags: str) -> Result:
    orders = Path(job.folder, "job.json")
    orders.write_text(json.dumps(asdict(job)))
    finished = subprocess.run([python, "-m", module, orders, *flags], capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(f"{module} failed:\n{finished.stderr[-4000:]}")
    result = json.loads(Path(job.folder, "result.json").read_text())
    steps = [Step(**step) for step in result["steps"]]
    return Result(steps[job.warm_up :] or steps, result["peak_bytes"])


def compare(name: str, model: str, settings: Settings, floor: Floor, peer: Peer) -> None:
    with TemporaryDirectory() as folder:
        job, peers, script = make_job(name, model, Path(folder), settings, micro_batch=peer.micro_batch), {}, None
        job = replace(job, peer_dtype=peer.dtype)
        ours = run(job, sys.executable, "benchmarks.ours")
        if name == "think" and not _has_unsloth(model):
            script = run(job, sys.executable, "benchmarks.peer", "--fastgrpo")
        if not hardware.has_nvidia_gpu():
            job = replace(job, steps=workloads.CPU_PEER_STEPS + 1, steps_ahead=1, warm_up=1)
        if not hardware.has_nvidia_gpu() and name != "evaluation":
            prompts = peer.prompts or workloads.WORKLOADS[name].peer_prompts
            job = replace(job, steps=1, warm_up=0, prompts_per_step=prompts) if prompts else job
        if peer.python:
            peers["generate" if name == "evaluation" else "TRL"] = run(job, peer.python, "benchmarks.peer")
        if name != "evaluation" and _has_unsloth(model):
            peers["Unsloth"] = run(job, sys.executable, "benchmarks.peer", "--unsloth")
    rows = [result.row(label, ours) for label, result in {"fastgrpo": ours, **peers}.items()]
    if script:
        rows.append(script.row("TRL's script, our import", ours, has_phases=False))
    if ours.mean("rollout_passes"):  # vLLM's passes are not seen, and a floor without them would mislead
        rows.append(["floor", f"{fmean(map(floor.seconds, ours.steps)):.2f}"])
    _print_table(name, rows)


def tool_episodes(peer_python: str | None) -> None:
    with TemporaryDirectory() as folder:
        rows = episodes.PROMPTS * workloads.GENERATIONS
        micro_batch = rows if hardware.has_nvidia_gpu() else episodes.PEER_MICRO_BATCH
        job = Job("episodes", episodes.MODEL, episodes.STEPS + 1, episodes.PROMPTS, micro_batch, [], [], folder)
        results = {"fastgrpo": run(job, sys.executable, "benchmarks.episodes", "--fastgrpo")}
        if peer_python:
            results["TRL"] = run(replace(job, steps=episodes.PEER_STEPS + 1), peer_python, "benchmarks.episodes")
    labelled = {f"{name}, {result.mean('turns'):.1f} turns": result for name, result in results.items()}
    _print_table("episodes", [each.row(name, results["fastgrpo"], has_phases=False) for name, each in labelled.items()])


def pictures(peer: Peer) -> None:
    with TemporaryDirectory() as folder:
        with open_mix(load_config(task="count_shapes")) as mix:
            problems = [mix.next_problem() for _ in range((images.STEPS + 1) * images.PROMPTS)]
        for number, problem in enumerate(problems):
            problem.pictures[0].open().save(Path(folder, f"{number}.png"))
        questions = [MARK.sub("", problem.question) for problem in problems]
        rows = images.PROMPTS * workloads.GENERATIONS
        micro_batch = peer.micro_batch or (rows if hardware.has_nvidia_gpu() else images.PEER_MICRO_BATCH)
        job = Job("images", images.MODEL, images.STEPS + 1, images.PROMPTS, micro_batch, questions, [], folder)
        results = {"fastgrpo": run(job, sys.executable, "benchmarks.images", "--own")}
        results["TRL's script, our import"] = run(job, sys.executable, "benchmarks.images", "--fastgrpo")
        if peer.python:
            results["TRL"] = run(replace(job, peer_dtype=peer.dtype), peer.python, "benchmarks.images")
    _print_table("images", [each.row(name, results["fastgrpo"], has_phases=False) for name, each in results.items()])


def race(name: str, model: str, peer_python: str | None) -> None:
    unsloth = _has_unsloth(model)
    release = not unsloth and referee.has_release()
    runners = referee.contestants(peer_python, unsloth=unsloth, release=release)
    referee.hold(name, runners, {"model.name": model})


def scaling(model: str) -> None:
    results = {}
    for scale in (1, 10):
        with TemporaryDirectory() as folder:
            job = make_job("short", model, Path(folder), {}, scale)
            job = replace(job, steps=3 * job.steps_ahead)
            results[f"{job.prompts_per_step} prompts"] = run(job, sys.executable, "benchmarks.ours")
    _print_table("scaling", [result.row(label, next(iter(results.values()))) for label, result in results.items()])


def startup(model: str) -> None:
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fastgrpo", "train", "--model", model, "--output", folder]
        started, times = time.perf_counter(), []
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            seen = ""
            for step in ("step 0/", "step 1/"):
                while step not in seen:
                    seen += process.stderr.read(1) or sys.exit(f"Training failed:\n{seen}")
                times.append(time.perf_counter() - started)
            process.kill()
    print(f"startup: the first step begins after {times[0]:.1f} s and ends after {times[1]:.1f} s\n", flush=True)


def _has_unsloth(model: str) -> bool:
    return backends.uses_unsloth(configure("think", model, 1, 1).model)


def _print_table(title: str, rows: list[list[str]]) -> None:
    print(tabulate(rows, [title, *_HEADERS[1:]], disable_numparse=True), end="\n\n", flush=True)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(_PARTS)}.")] = None,
    peer_python: Annotated[str | None, typer.Option(help="The Python of the environment that has stock TRL.")] = None,
    model: str = workloads.MODEL,
    peer_micro_batch: Annotated[int | None, typer.Option(help="Another number of rows in a peer's pass.")] = None,
    peer_dtype: Annotated[str | None, typer.Option(help="Another dtype for TRL and `generate`.")] = None,
    peer_prompts: Annotated[int | None, typer.Option(help="Another number of prompts in TRL's step, on a CPU.")] = None,
    change: Annotated[list[str] | None, typer.Option("--set", help="KEY=VALUE, for fastgrpo's timed steps.")] = None,
) -> None:
    if unknown := set(parts or ()) - set(_PARTS):
        raise typer.BadParameter(f"choose from {', '.join(_PARTS)}, not {', '.join(unknown)}")
    floor = Floor.measure(model)
    rates = f"{floor.flops_per_second / 1e9:.0f} GFLOP/s, {floor.bytes_per_second / 1e9:.0f} GB/s"
    print(f"{model}; {os.cpu_count()} cores; {rates}. Per step; forwarded is rollout + update.\n", flush=True)
    peer = Peer(peer_python, peer_dtype, peer_prompts, peer_micro_batch)
    for part in parts or (_UNSLOTH_PARTS if _has_unsloth(model) else _PARTS):
        if part in RACES:
            race(part, model, peer_python)
        elif part == "decoding":
            decoding.compare(model)
        elif part == "episodes":
            tool_episodes(peer_python)
        elif part == "images":
            pictures(peer)
        elif part in ("scaling", "startup"):
            (scaling if part == "scaling" else startup)(model)
        else:
            compare(part, model, parse_settings(change or []), floor, peer)


if __name__ == "__main__":
    typer.run(main)
