"""`fastgrpo compare`, on made-up runs whose truth is known."""

import json
import random

import pytest

import fastgrpo
from fastgrpo.commands.compare import compare
from fastgrpo.core.records import Group, Problem, Score, Trajectory
from fastgrpo.core.textfiles import append_records
from fastgrpo.evaluation.records import to_record


def run(folder, seed, verdicts, rate=1e-5, first=0):
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(f"format_version: 1\ntrain: {{seed: {seed}, learning_rate: {rate}}}\n")
    (folder / "eval.json").write_text("{}")
    for policy, own in {"base": [False] * len(verdicts), "trained": verdicts}.items():
        groups = [
            Group(Problem("sums", f"question {at}", "1"), (Trajectory(score=Score(correct=right, reward=right)),))
            for at, right in enumerate(own, first)
        ]
        append_records(folder / "eval_problems.jsonl", [to_record(group, policy) for group in groups])
    return folder


def side(folder, counts, **more):
    return [
        run(folder / str(seed), seed, [at < count for at in range(100)], **more) for seed, count in enumerate(counts)
    ]


@pytest.mark.parametrize(
    ("a", "b", "verdict", "reason"),
    [
        ([70, 72, 74], [50, 52, 51], "better", "A is better"),
        ([50, 52, 51], [70, 72, 74], "worse", "A is worse"),
        ([52, 52, 52], [51, 51, 51], "cannot tell", "luck of the problems"),
        ([45, 70, 99], [50, 52, 51], "cannot tell", "differ as much by their seed"),
        ([90], [50], "cannot tell", "Give each side three runs"),
    ],
)
def test_the_verdict(tmp_path, a, b, verdict, reason):
    result = compare(side(tmp_path / "a", a, rate=2e-5), side(tmp_path / "b", b))
    (difference,) = result.differences
    assert difference.difference == pytest.approx((sum(a) / len(a) - sum(b) / len(b)) / 100)
    assert difference.verdict == verdict and reason in " ".join(str(result).split())
    assert result.settings == {"train.learning_rate": {"a": ["2e-05"], "b": ["1e-05"]}}


def test_copies_of_one_seed_are_no_evidence(tmp_path):
    copies = [run(tmp_path / name, 1, [True] * 100) for name in "xyz"]
    assert compare(copies, side(tmp_path / "b", [50, 51, 52])).differences[0].verdict == "cannot tell"


def test_no_change_is_seldom_called_one(tmp_path):
    rng, verdicts = random.Random(0), []
    for trial in range(40):
        lucks = [rng.gauss(0.5, 0.1) for _ in range(6)]
        runs = [
            run(tmp_path / f"{trial}-{n}", n, [rng.random() < luck for _ in range(60)]) for n, luck in enumerate(lucks)
        ]
        verdicts.append(compare(runs[:3], runs[3:]).differences[0].verdict)
    assert verdicts.count("cannot tell") >= 38


def test_the_command(tmp_path, cli):
    side(tmp_path / "new", [70, 72, 74])
    old = [run(tmp_path / f"old{seed}", seed, [False] * 100, rate=seed, first=40) for seed in (1, 2)]
    result = json.loads(cli("compare", tmp_path / "new", "--against", *old, "--json").stdout)
    assert (len(result["a"]), result["differences"][0]["n"]) == (3, 60)
    shown = cli("compare", tmp_path / "new", f"--against={old[0]}", old[1]).stdout
    assert "only the 60 problems" in shown and "The runs of B differ in train.learning_rate" in shown
    for arguments, message in {
        (tmp_path / "new",): "both sides",
        (old[0], "--against", old[0]): "is on both sides",
        (old[0], "--against", run(tmp_path / "far", 1, [True], first=999)): "share no evaluated problem",
    }.items():
        refused = cli("compare", *arguments)
        assert (refused.returncode, message in refused.stderr) == (2, True)


def test_skill_leads_and_format_has_its_own_line(tmp_path):
    tagged, untagged = (run(tmp_path / name, 1, [True] * 30) for name in ("tagged", "untagged"))
    file = untagged / "eval_problems.jsonl"
    right = '"correct": true, "lenient": null, "format": 1.0'
    file.write_text(file.read_text().replace(right, '"correct": false, "lenient": true, "format": 0.0'))
    result = compare([tagged], [untagged])
    found = [(each.metric, each.difference) for each in result.differences]
    assert found == [("lenient_accuracy", 0), ("accuracy", 1), ("format", 1)]
    assert str(result).index("skill") < str(result).index("strict accuracy")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("eval_problems.jsonl", lambda content: b"\0\xff" + content),
        ("eval_problems.jsonl", lambda content: b'{"policy": "trained"}\n'),
        ("eval_problems.jsonl", lambda content: content.replace(b'"format": 1.0', b'"format": "good"')),
        ("eval_problems.jsonl", lambda content: content[: content.index(b'"trained"')]),
        ("eval_problems.jsonl", lambda content: b""),
        ("config.yaml", lambda content: content + b"provenance: 3\n"),
    ],
    ids=["bytes", "foreign", "types", "cut short", "empty", "config"],
)
def test_a_damaged_file_is_named(tmp_path, name, damage):
    whole, damaged = (run(tmp_path / folder, 1, [True, False]) for folder in "ab")
    (damaged / name).write_bytes(damage((damaged / name).read_bytes()))
    with pytest.raises(fastgrpo.UserError, match=f"^{damaged / name}.* is damaged"):
        compare([whole], [damaged])


def test_a_real_run_against_its_bare_model(trained_run, tiny, tmp_path):
    settings = {"prompt.system": "", "rollout.max_tokens": 24}
    fastgrpo.evaluate(model=tiny(), size=8, output=tmp_path, settings=settings)
    first = compare([trained_run.output], [tmp_path]).differences[0]
    assert (first.n, first.difference) == (8, trained_run.evaluation.tasks["chain_sum"].gain[first.metric].value)
