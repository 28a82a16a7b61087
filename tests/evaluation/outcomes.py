"""Outcomes and run folders made to order."""

from dataclasses import replace

from fastgrpo.config import yaml_files
from fastgrpo.core.records import Group, Problem, Score, Trajectory
from fastgrpo.core.textfiles import append_records
from fastgrpo.evaluation.provenance import TrainingPrompts
from fastgrpo.evaluation.records import to_record
from fastgrpo.evaluation.summary import EvalSet, summarise
from fastgrpo.runs.folder import RunFolder


def sample(correct, text="text", **rewards):
    reward = sum(value or 0 for value in rewards.values()) if rewards else float(correct)
    return Trajectory(text=text, score=Score(correct=correct, lenient=correct, rewards=rewards, reward=reward))


def with_score(trajectory, **changes):
    return replace(trajectory, score=replace(trajectory.score, **changes))


def outcomes(*problems, answers=None):
    """A group for each problem, which is given as a verdict, a sample, or a list of them."""
    groups = [problem if isinstance(problem, list) else [problem] for problem in problems]
    return [
        Group(
            Problem("sums", f"question {number}", answers[number] if answers else None),
            tuple(each if isinstance(each, Trajectory) else sample(bool(each)) for each in group),
        )
        for number, group in enumerate(groups)
    ]


def eval_set(name, own, category=None):
    return EvalSet(name, [group.problem for group in own], category)


def result_of(base, trained=None, questions=None, warm=None):
    policies = {name: {"sums": own} for name, own in {"base": base, "warm": warm, "trained": trained}.items() if own}
    return summarise([eval_set("sums", base)], policies, trained_on(questions))


def trained_on(questions):
    return questions and TrainingPrompts({"prompt": question} for question in questions)


def make_run(path, metrics, base=None, trained=None, **train):
    run = RunFolder(path)
    path.mkdir(parents=True)
    run.config.write_text(yaml_files.dump({"format_version": 1, "train": {"steps": 100, **train}}))
    append_records(run.metrics, metrics)
    if base:
        result_of(base, trained).save(run.evaluation)
        for policy, own in {"base": base, "trained": trained}.items():
            append_records(run.eval_problems, (to_record(group, policy) for group in own))
    return run
