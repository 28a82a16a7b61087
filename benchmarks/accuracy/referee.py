"""Runs a race's contestants in turn, and prints how long each took to reach the target."""

import math
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from shutil import unpack_archive
from statistics import median
from tempfile import TemporaryDirectory

from tabulate import tabulate

from benchmarks.accuracy.races import PATIENCE, RACES, RELEASE, SEEDS, Settings
from benchmarks.accuracy.runners import ROOT, Validations, run_fastgrpo, run_peer

Runner = Callable[[Settings, Path], Validations]


@dataclass(frozen=True)
class Time:
    seconds: float
    has_arrived: bool
    """If not, `seconds` is only a lower bound."""
    final: float | None = None
    """The accuracy after the last step, for a run that was followed so far."""

    @classmethod
    def median(cls, times: Sequence["Time"]) -> "Time":
        least = median(time.seconds for time in times)
        return cls(least, least == median(time.seconds if time.has_arrived else math.inf for time in times))

    @property
    def sign(self) -> str:
        return "" if self.has_arrived else "> "

    def __str__(self) -> str:
        return f"{self.sign}{self.seconds:.0f}"


def contestants(trl_python: str | None, *, unsloth: bool, release: bool) -> dict[str, Runner]:
    runners: dict[str, Runner] = {"fastgrpo": partial(run_fastgrpo, ROOT)}
    if release:
        runners[RELEASE] = _run_release
    if trl_python:
        runners["TRL"] = partial(run_peer, trl_python, [])
    if unsloth:
        runners["Unsloth"] = partial(run_peer, sys.executable, ["--unsloth"])
    return runners


def hold(name: str, runners: Mapping[str, Runner], changes: Settings, seeds: Sequence[int] = SEEDS) -> None:
    """`changes` are for every contestant. The first contestant is the one that the others are compared with."""
    race = RACES[name]
    times = {label: list[Time]() for label in runners}
    for seed in seeds:  # the contestants take turns, so that a slow hour of the machine falls on all of them
        limit = math.inf
        for label, runner in runners.items():
            with TemporaryDirectory() as folder:
                title, to_the_end = f"{name}, {label}, seed {seed}", label in ("fastgrpo", RELEASE)
                validations = runner(race.settings(Path(folder)) | changes | {"train.seed": seed}, Path(folder))
                times[label].append(time := time_to_target(validations, race.target, limit, title, to_the_end))
            if time.has_arrived and limit == math.inf:
                limit = PATIENCE * time.seconds
    headers = [f"{name}: seconds to {race.target:.0%}", *(f"seed {seed}" for seed in seeds), "median", "slower by"]
    headers.insert(-2, "final accuracy")
    print(tabulate(rows(times), headers, disable_numparse=True), end="\n\n", flush=True)


def time_to_target(validations: Validations, target: float, limit: float, title: str, to_the_end: bool = False) -> Time:
    """Follow a run, and stop it at the first validation that reaches the target or is past `limit` seconds.

    With `to_the_end`, it goes on for its final accuracy.
    """
    time = Time(0.0, has_arrived=False)
    with closing(validations):
        for each in validations:
            print(f"{title}: {each.accuracy:.0%} at step {each.step}, after {each.seconds:.0f} s", file=sys.stderr)
            if not time.has_arrived:
                time = Time(each.seconds, each.accuracy >= target)
            if to_the_end:
                time = replace(time, final=each.accuracy)
            elif time.has_arrived or time.seconds > limit:
                break
    return time


def rows(times: Mapping[str, Sequence[Time]]) -> list[list[str]]:
    """Each contestant's times, their median, and its ratio to the first contestant's."""
    medians = {label: Time.median(own) for label, own in times.items()}
    first = next(iter(medians.values()))
    return [
        [
            label,
            *map(str, times[label]),
            ", ".join(f"{time.final:.0%}" for time in times[label] if time.final is not None),
            str(own),
            f"{own.sign}{own.seconds / first.seconds:.1f}x" if first.has_arrived else "",
        ]
        for label, own in medians.items()
    ]


def has_release() -> bool:
    """A zip of the repository, or a shallow clone, lacks it."""
    command = ["git", "cat-file", "-e", RELEASE]
    return (ROOT / ".git").exists() and not subprocess.run(
        command, cwd=ROOT, capture_output=True, check=False
    ).returncode


def _run_release(settings: Settings, folder: Path) -> Validations:
    subprocess.run(["git", "archive", "--output", folder / "source.tar", RELEASE], cwd=ROOT, check=True)
    unpack_archive(folder / "source.tar", folder / "source")
    settings = dict(settings)
    if "rollout.max_lag" in settings:  # its nearest setting, with the same bound on staleness
        settings["rollout.steps_ahead"] = 1 + settings.pop("rollout.max_lag")
    return run_fastgrpo(folder / "source", settings, folder)
