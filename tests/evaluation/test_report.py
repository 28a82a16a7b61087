import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastgrpo import UserError
from fastgrpo.core.textfiles import append_records, read_records
from fastgrpo.evaluation.curves import draw_curves, make_charts, validation_charts
from fastgrpo.evaluation.examples import choose_examples
from fastgrpo.evaluation.report import write_report
from fastgrpo.runs.folder import RunFolder
from tests.evaluation.outcomes import make_run, outcomes, sample, with_score

MARKUP = '</pre></style><script>alert(1)</script><img src="x"> & {{ 7 * 7 }}'
STEPS = [{"step": step, "reward": step / 10, "accuracy": 0.5, "seconds": 1.0} for step in range(1, 6)]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.source = Path(path).read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def page_of(*runs):
    write_report(runs, Path("page.html"))
    return Page("page.html")


def charts_of(metrics, validation=()):
    return {chart.title: chart for chart in make_charts([(metrics, validation)])}


def test_a_run_ends_with_a_report_that_needs_nothing_else(trained_run):
    run = RunFolder(trained_run.output)
    page = Page(run.report)
    assert page.tags.count("figure") == page.tags.count("polyline") == 6
    assert not {"link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert not re.search(r"url\(|@import", page.source)
    assert "Validation at step 3" in page.text
    assert "unfinished" not in page.text
    low, high = trained_run.evaluation.tasks["chain_sum"].ci95["trained"]["format"]
    assert f"[{100 * low:.1f}, {100 * high:.1f}]" in page.text
    assert read_records(run.eval_problems)[0]["question"] in page.text


def test_text_from_the_model_and_the_user_stays_text(tmp_path):
    answers = outcomes(sample(False, MARKUP + "\ud800", **{MARKUP: 1.0}), answers=[MARKUP])
    run = make_run(tmp_path / "<img src=x>", [{"step": 1, f"reward/{MARKUP}": 1}], answers, answers, note=MARKUP)
    append_records(run.alerts, [{"step": 1, "level": "warning", "text": MARKUP}])
    for page in (page_of(run), page_of(run, make_run(tmp_path / "other", STEPS))):
        assert (page.tags.count("script"), page.tags.count("img")) == (1, 0)
        assert f"{MARKUP}?" in page.text
        assert f"Step 1: {MARKUP}" in page.text


def test_examples_show_losses_beside_gains(tmp_path):
    run = make_run(tmp_path / "run", STEPS, outcomes(*[0] * 30, 1, 1), outcomes(*[1] * 29, 0, 0, 1))
    chosen = choose_examples(run)
    assert chosen.counts == {"now right": 29, "now wrong": 1, "still right": 1, "still wrong": 1}
    assert len({(base["correct"], trained["correct"]) for base, trained in chosen.rows}) == 4
    assert all(base["question"] == trained["question"] for base, trained in chosen.rows)


def test_an_answer_that_lacks_only_its_tags_is_marked(tmp_path):
    run = make_run(tmp_path / "run", STEPS, outcomes(with_score(sample(False), lenient=True), 0), outcomes(1, 0))
    assert page_of(run).text.count("but not by the strict reading") == 1


def test_the_report_leads_with_skill_and_shows_the_finished_text(tmp_path):
    slow = replace(with_score(sample(False, "It is"), lenient=True), longer_text="It is seven")
    text = page_of(make_run(tmp_path / "run", STEPS, outcomes(slow), outcomes(1))).text
    assert re.search(r"Skill on 1 problems\s+100.0% →\s+100.0%.*Strict accuracy", text, re.DOTALL)
    assert "1 still right" in text and "[the token limit]  seven" in text


@pytest.mark.parametrize("name", ["metrics", "validation", "alerts", "warm_metrics", "eval_problems", "rollouts"])
def test_a_foreign_file_is_named(tmp_path, name):
    run = make_run(tmp_path / "run", STEPS, *[outcomes(1)] * 2 * (name != "rollouts"))
    getattr(run, name).write_text('{"step": "one"}\n')
    with pytest.raises(UserError, match=f"^{getattr(run, name)}, line 1"):
        page_of(run)


def test_a_run_without_right_answers_leads_with_its_reward(tmp_path):
    base, trained = outcomes(sample(None, rhyme=1.0)), outcomes(sample(None, rhyme=3.0))
    run = make_run(tmp_path / "run", [{"step": 1, "reward/rhyme": 2.0}], base, trained)
    assert re.search(r"1.000 →\s+3.000", page_of(run).text)
    assert "1 reward up" in page_of(run).text
    assert "+2.000" in page_of(run, run).text


def test_an_unfinished_run_shows_its_rollouts(trained_run, tmp_path):
    run, source = RunFolder(tmp_path / "run"), RunFolder(trained_run.output)
    run.path.mkdir()
    shutil.copy(source.config, run.config)
    assert "unfinished: 0 of 6 steps" in page_of(run).text
    run.metrics.write_text("".join(source.metrics.read_text().splitlines(True)[:4]) + '{"step": 5, "rew')
    run.rollouts.write_text(source.rollouts.read_text() + '{"step": 7, "gro')
    text, rollouts = page_of(run).text, read_records(run.rollouts)
    assert "unfinished: 4 of 6 steps" in text
    assert rollouts[0]["prompt"] in text
    assert rollouts[-1]["prompt"] in text


def test_runs_are_compared(cli, tmp_path):
    make_run(tmp_path / "a" / "sums", STEPS, outcomes(0, 0), outcomes(1, 0), seed=1, beta=0.5)
    make_run(tmp_path / "b" / "sums", STEPS[:2], seed=2, beta=0.5)
    assert cli("report", "a", "b/sums").stdout == "report.html\n"
    page = Page("report.html")
    assert page.source.count('<polyline class="smooth"') == 4
    assert all(words in page.text for words in ("a/sums", "b/sums", "+50.0", "No evaluation"))
    differences = page.text.split("Settings that differ")[1].split("Each run")[0]
    assert "train.seed" in differences
    assert "train.beta" not in differences
    assert cli("report", "a").stdout == "a/sums/report.html\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "no folder nowhere"),
        (["empty"], "no run in empty"),
        (["damaged"], "damaged/metrics.jsonl, line 1 is damaged"),
        (["run", "--output", "run/metrics.jsonl"], "would be lost"),
        (["run", "--output", "run/metrics.jsonl/page.html"], "Cannot write"),
    ],
)
def test_mistakes(cli, tmp_path, arguments, words):
    (tmp_path / "empty").mkdir()
    make_run(tmp_path / "damaged", STEPS).metrics.write_text("not json\n")
    run = make_run(tmp_path / "run", STEPS)
    ended = cli("report", *arguments)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert words in ended.stderr
    assert read_records(run.metrics) == STEPS


def test_curves_put_sparse_values_at_their_steps():
    kl = {2: 0.0, 3: None, 5: float("nan"), 10: 4.0}
    metrics = [{"step": step} | ({"kl": kl[step]} if step in kl else {}) for step in range(1, 11)]
    charts = charts_of(metrics, [{"step": 5, "tasks": {"a": {"accuracy": 0.5}, "b": {"accuracy": 1.0}}}])
    assert charts["KL"].lines[0].raw == [(20, 100), (100, 0)]
    assert charts["Accuracy"].lines[0].held_out == [((50, 25), "Validation at step 5: 75%")]
    assert charts["Reward"].lines == []
    assert draw_curves([]).count("Not measured") == 6


def test_a_mix_a_curriculum_and_rewards_get_curves_of_their_own():
    keys = ["reward/format", "reward/rhyme", "level", "task/gcd/accuracy", "task/gcd/length"]
    assert list(charts_of([dict.fromkeys(["step", *keys], 1)]))[6:] == ["rhyme", "Level", "gcd"]


def test_a_long_run_draws_no_more_than_a_short_one():
    page = draw_curves([{"step": step, "reward": step % 7} for step in range(1, 50_000)])
    assert len(page) < 30_000


@given(st.lists(st.none() | st.floats(-1e30, 1e30), max_size=40))
def test_every_point_lies_inside_its_plot(values):
    chart = charts_of([{"step": step, "reward": value} for step, value in enumerate(values, 1)])["Reward"]
    points = [point for line in chart.lines for point in line.raw + line.smooth]
    assert len(points) == 2 * sum(value is not None for value in values)
    assert all(0 <= x <= 100 and 0 <= y <= 100 for x, y in points)


def test_a_report_replaces_only_a_report(cli, tmp_path):
    runs = [make_run(tmp_path / name, STEPS).path for name in "ab"]
    assert [cli("report", *runs).returncode for _ in range(2)] == [0, 0]
    Path("report.html").write_text("<title>Mine</title>")
    refused = cli("report", *runs)
    assert (refused.returncode, Path("report.html").read_text()) == (2, "<title>Mine</title>")
    assert "would be lost" in refused.stderr


def test_validations_are_compared_by_step_and_by_time():
    def history(seconds, scores):
        metrics = [{"step": step, "seconds": seconds} for step in range(1, max(scores) + 1)]
        tasks = {"sums": {"accuracy": 0.0}}
        return metrics, [{"step": step, "score": score, "tasks": tasks} for step, score in scores.items()]

    runs = [history(30, {0: 0.0, 2: 0.5, 4: 1.0}), history(120, {0: 0.25, 1: 0.75})]
    by_step, by_time = validation_charts(runs, warm_seconds=[0, 120])
    assert [line.smooth for line in by_step.lines] == [[(0, 100), (50, 50), (100, 0)], [(0, 75), (25, 25)]]
    assert [line.smooth for line in by_time.lines] == [[(0, 100), (25, 50), (50, 0)], [(50, 75), (100, 25)]]
    assert by_time.x_ticks[-1] == (100, "4")


def test_a_legend_of_many_differences_keeps_those_that_tell_runs_apart(tmp_path):
    alike = [dict.fromkeys("abcdefg", number // 2) for number in range(4)]
    runs = [make_run(tmp_path / str(number), STEPS, **alike[number], seed=number % 2) for number in range(4)]
    legend = page_of(*runs).source.split('class="legend"')[1].split("</table>")[0]
    assert re.findall(r"train\.\w+", legend) == ["train.a", "train.seed"]


def test_a_warm_start_has_a_curve_before_grpo_begins(tmp_path):
    run = make_run(tmp_path / "run", [])
    append_records(run.warm_metrics, [{"step": 1, "loss": 2.0}, {"step": 2, "loss": 0.123}])
    page = page_of(run)
    assert page.tags.count("figure") == 1 and "0.123" in page.text
