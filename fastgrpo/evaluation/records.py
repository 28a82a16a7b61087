"""Turns a problem's scored samples into a line of eval_problems.jsonl, and back."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastgrpo.core import UserError
from fastgrpo.core.pictures import SLOT
from fastgrpo.core.records import Group, Message, Outcome, Problem, Prompt, Score, Trajectory
from fastgrpo.core.secrets import redacted_rollouts, without_known
from fastgrpo.evaluation.lines import ProblemLine, read_lines

_SCORE_KEYS = ("correct", "lenient", "format", "rewards", "reward", "gym_score", "error")
_OUTCOME_KEYS = ("ending", "turns", "calls", "failures")
_START_AGAIN = "Delete the file, and the same command evaluates from the start."


def to_record(group: Group, policy: str) -> dict[str, Any]:
    return {
        "task": group.problem.task,
        "policy": policy,
        "question": without_known(group.problem.question),
        "answer": without_known(group.problem.answer),
        "samples": redacted_rollouts([_to_sample(each, group.problem) for each in group.trajectories]),
        **thumbnails_record(group.problem),
    }


def from_record(record: dict[str, Any]) -> Group:
    problem = Problem(record["task"], record["question"], record["answer"])
    return Group(problem, tuple(map(_from_sample, record["samples"])))


def thumbnails_record(problem: Problem) -> dict[str, Any]:
    """Return what a line holds of the problem's pictures: a small copy of each, so that a report needs no data."""
    own = dict.fromkeys(problem.pictures)
    return {"thumbnails": {str(picture): picture.thumbnail() for picture in own}} if own else {}


def episode_record(trajectory: Trajectory) -> dict[str, Any]:
    """Return what a line in a run's files holds of an episode, beyond what it holds of a single turn."""
    if not trajectory.outcome:
        return {}
    record = {
        "messages": [*map(_in_text, trajectory.prompt), *trajectory.messages],
        "extracted": trajectory.score.answer,
    }
    return record | {key: getattr(trajectory.outcome, key) for key in _OUTCOME_KEYS}


def _in_text(message: Message) -> Message:
    """Spell out the parts that a script's message may have."""
    if not isinstance(message["content"], list):
        return message
    return message | {"content": "".join(part.get("text", SLOT) for part in message["content"])}


def recover_groups(saved: Path, policy: str) -> dict[str, list[Group]]:
    """Return the policy's groups that an interrupted evaluation saved, by task."""
    groups: dict[str, list[Group]] = {}
    try:
        for record in read_lines(saved, ProblemLine):
            if record["policy"] == policy:
                groups.setdefault(record["task"], []).append(from_record(record))
    except UserError as error:
        raise UserError(f"{error} {_START_AGAIN}") from None
    if saved.exists():  # a torn last line would spoil the next one that is appended
        os.truncate(saved, saved.read_bytes().rfind(b"\n") + 1)
    return groups


def check_same_problems(groups: Sequence[Group], prompts: Sequence[Prompt], saved: Path) -> None:
    """Refuse recovered groups that are not those of the first prompts."""
    questions = [without_known(prompt.problem.question) for prompt in prompts[: len(groups)]]
    if questions != [group.problem.question for group in groups]:
        raise UserError(f"{saved} holds other problems than this evaluation's. {_START_AGAIN}")


def _to_sample(trajectory: Trajectory, problem: Problem) -> dict[str, Any]:
    sample = {"completion": trajectory.text, "truncated": trajectory.truncated}
    sample |= {key: getattr(trajectory.score, key) for key in _SCORE_KEYS}
    sample |= episode_record(trajectory)
    if problem.labels:
        sample["extracted"] = trajectory.score.answer
    if trajectory.longer_text is not None:
        sample |= {"continued": trajectory.longer_text, "out_of_room": trajectory.is_out_of_room}
    return sample


def _from_sample(sample: dict[str, Any]) -> Trajectory:
    score = Score(sample.get("extracted"), **{key: sample[key] for key in _SCORE_KEYS})
    outcome = None
    if "ending" in sample:
        counts = sample.get("turns", 0), sample.get("calls"), sample.get("failures", {})  # older runs lack them
        outcome = Outcome(sample["ending"], *counts, rewards={}, success=None)
    trajectory = Trajectory(text=sample["completion"], truncated=sample["truncated"], score=score, outcome=outcome)
    return replace(trajectory, longer_text=sample.get("continued"), is_out_of_room=bool(sample.get("out_of_room")))
