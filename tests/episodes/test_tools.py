"""Tools and environments in TRL's form, and all that can go wrong with them."""

import asyncio
import random
import signal
import sqlite3
import threading
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastgrpo import RunError, UserError
from fastgrpo.config import load_config
from fastgrpo.core.records import Group
from fastgrpo.problems.episodes.built_in import calculator
from fastgrpo.rollouts.metrics import trajectory_metrics
from fastgrpo.training.batches import make_batch
from tests.episodes.plays import ROWS, add, call, play, replies, roll_out, scripted, with_tools

ADD = call("add", a=1, b=1)


def happened(trajectory):
    return {name: value for name, value in trajectory_metrics(trajectory).items() if "/" in name and value}


def test_a_call_is_answered_and_the_last_turn_is_scored(tiny):
    right, wrong = play(tiny(), with_tools(add), [ADD, ["It is 2.", "It is 3."]])
    assert (right.score.correct, wrong.score.correct) == (True, False)
    metrics = trajectory_metrics(right)
    assert (metrics["turns"], metrics["tool_calls"], metrics["tool_failures"], metrics["void"]) == (2, 1, 0, False)


def test_finished_episodes_leave_the_batch(tiny):
    with scripted(tiny(), with_tools(add), [[ADD, "2", ADD], ["2", ADD], "2"]) as (worker, mix):
        assert [each.outcome.turns for each in roll_out(worker, mix, samples=3)] == [2, 1, 3]
        assert [len(request) for request in worker.sampler.requests] == [3, 2, 1]


def broken() -> str:
    """Raise."""
    raise KeyError("gone")


def leave() -> str:
    """Exit."""
    raise SystemExit(3)


def spin() -> str:
    """Never return."""
    while True:
        pass


async def wait() -> str:
    """Never return."""
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("turn", "kind", "told", "warned"),
    [
        ('<tool_call>{"name": "add", "arguments": {"a": 1,}</tool_call>', "malformed", "malformed", ""),
        ('<tool_call>{"arguments": {}}</tool_call>', "malformed", "no name", ""),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', "malformed", "not an object", ""),
        ("<tool_call>[1]</tool_call>", "malformed", "malformed", ""),
        ('{"name": "add"}</tool_call>', "malformed", "malformed", ""),
        (call("add", a=1), "malformed", "missing a required argument: 'b'", ""),
        (call("subtract"), "unknown", "Tool subtract not found.", ""),
        (call("broken"), "raised", "gone", "'broken' raised KeyError: 'gone' ("),
        (call("leave"), "raised", "exit(3)", "'leave' raised"),
        (call("spin"), "timeout", "did not return", "task.tool_seconds"),
        (call("wait"), "timeout", "did not return", "task.tool_seconds"),
    ],
)
def test_each_failure_is_told_to_the_model_and_counted_for_what_it_is(tiny, caplog, turn, kind, told, warned):
    seconds = 0.2 if kind == "timeout" else 60
    episode, _ = play(tiny(), with_tools(add, broken, leave, spin, wait, tool_seconds=seconds), [turn, "2"])
    assert happened(episode) == {f"tool_failures/{kind}": 1, "reward/accuracy": 1}
    assert replies(episode)[0].startswith("{'error': ") and told in replies(episode)[0]
    assert [warned in each.message for each in caplog.records if each.levelname == "WARNING"] == [True] * bool(warned)


def test_as_in_trl_a_malformed_call_may_end_the_episode(tiny):
    episode, _ = play(tiny(), with_tools(add, retry_malformed=False), ["<tool_call>{</tool_call>", "2"])
    assert (episode.outcome.turns, happened(episode)) == (1, {"ended/malformed": 1})


@pytest.mark.parametrize(("samples", "calls"), [(4, 1), (2, 2)])
def test_tools_run_side_by_side(tiny, samples, calls):
    everyone = threading.Barrier(4, timeout=20)

    def meet() -> str:
        """Return once four calls are in here together."""
        everyone.wait()
        return "met"

    episodes = play(tiny(), with_tools(meet), [calls * call("meet"), "2"], samples=samples)
    assert [replies(each) for each in episodes] == samples * [calls * ["met"]]


def test_a_tool_that_needs_the_main_thread_is_given_it_on_request(tiny):
    def alarmed() -> str:
        """Set a time limit of its own."""
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return "set"

    with pytest.raises(RunError, match=r"task\.tool_workers=0"):
        play(tiny(), with_tools(alarmed), [call("alarmed"), "2"])
    assert replies(play(tiny(), with_tools(alarmed, tool_workers=0), [call("alarmed"), "2"])[0]) == ["set"]


@pytest.mark.parametrize(
    ("limit", "ending", "turns"),
    [
        ({"rollout__max_turns": 3}, "max_turns", 3),
        ({"rollout__episode_tokens": len(ADD) + 20}, "tokens", 1),
        ({"rollout__episode_tokens": len(ADD) + 80}, "tokens", 2),
        ({"model__max_seq_length": 800}, "tokens", 4),
        ({"task__max_tool_output": 1}, "tool_output", 1),
    ],
)
def test_each_limit_ends_an_episode_and_is_counted(tiny, limit, ending, turns):
    """The call holds the right answer, and must not be taken for one."""
    with scripted(tiny(), with_tools(add), [call("add", a=9, b=2)], **limit) as (worker, mix):
        episode, _ = roll_out(worker, mix)
        assert len(episode.ids) <= worker.renderer.episode_limit(worker.renderer.render(mix.next_problem()))
    assert (happened(episode), episode.outcome.turns) == ({f"ended/{ending}": 1}, turns)
    assert episode.mask[-1] and episode.messages[-1]["role"] == "assistant"


def test_void_turns_are_counted_and_can_be_masked(tiny):
    with scripted(tiny(), with_tools(add), [["2", "no idea", "<tool_call>?", "3"], "2"]) as (worker, mix):
        episodes = roll_out(worker, mix, samples=4)
        group, config = Group(mix.next_problem(), tuple(episodes)), worker.renderer.config
    assert [each.is_void for each in episodes] == [False, True, True, False]
    assert len(make_batch([group], config).rows) == 4
    rows = make_batch([group], config.updated("train", mask_void=True)).rows
    assert [row.ids for row in rows] == [episodes[0].ids, episodes[3].ids]


class Ledger:
    """As TRL's users write them: state in a database that belongs to one thread, and the global generator."""

    made = 0

    def __init__(self):
        type(self).made += 1
        self.book = sqlite3.connect(":memory:")
        self.book.execute("create table entries (amount)")

    def reset(self, answer="0", **kwargs):
        self.book.execute("delete from entries")
        self.goal, self.row = int(answer), kwargs
        return f" Ticket {random.randrange(10**6)}."

    def enter(self, amount: int) -> int:
        """Enter an amount.

        Args:
            amount: How much.
        """
        self.book.execute("insert into entries values (?)", [amount])
        return self._total()

    def _total(self):
        return self.book.execute("select total(amount) from entries").fetchone()[0]

    async def rest(self) -> str:
        """Do nothing."""
        return "rested"

    def get_reward(self):
        return float(self._total() == self.goal)


def test_an_environment_in_trls_form_works_unchanged(tiny, monkeypatch):
    seen = []

    def watch(prompts, completions, environments, **kwargs):
        seen.append((prompts, completions, [each.goal for each in environments]))
        return [0.0] * len(prompts)

    monkeypatch.setattr(Ledger, "made", 0)
    task = {"data": ROWS[1:2], "held_out": 0, "environment_factory": Ledger, "rewards": [watch], "tools": [add]}
    turns = [[2 * call("enter", amount=1), call("rest")] * 2, "Done."]
    state = random.getstate()
    with scripted(tiny(), task, turns) as (worker, mix):
        assert [tool["function"]["name"] for tool in mix.next_problem().tools] == ["add", "enter", "rest"]
        for _ in range(2):
            worker.sampler.requests.clear()
            episodes = roll_out(worker, mix, problems=2)
            assert [each.score.rewards["Ledger"] for each in episodes] == [1, 0, 1, 0]
    assert Ledger.made == 4 and random.getstate() == state
    assert [replies(each) for each in episodes[:2]] == [["1.0", "2.0"], ["rested"]]
    prompts, completions, goals = seen[-1]
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3]  # a group shares its seed
    assert prompts[0][0]["content"].startswith("What is 1 + 1? Ticket ")
    assert [message["role"] for message in completions[0]] == ["assistant", "tool", "tool", "assistant"]
    assert goals == [2] * 4


def test_a_column_chooses_among_several_environments(tiny):
    class Quiet:
        def reset(self, **row):
            assert "environment" not in row

        def get_reward(self):
            return 0.5

    rows = [row | {"environment": name} for row, name in zip(ROWS, ["ledger", "quiet"], strict=False)]
    task = {"data": rows, "held_out": 0, "environment_factory": {"ledger": Ledger, "quiet": lambda: Quiet()}}
    episodes = play(tiny(), task, ["Done."], problems=2)
    assert sorted(each.score.reward for each in episodes) == [0.5, 0.5, 1, 1]
    with pytest.raises(UserError, match=r"'quiet', which task\.environment_factory lacks"):
        play(tiny(), task | {"environment_factory": {"ledger": Ledger}}, ["Done."], problems=2)


@pytest.mark.parametrize("prompt", [{}, {"prompt": "Enter it."}])
def test_rows_that_differ_only_in_what_the_environment_reads_are_different_problems(tiny, prompt):
    task = {"data": [prompt | {"answer": str(n)} for n in range(10)], "environment_factory": Ledger}
    with scripted(tiny(), task, ["Done."]) as (worker, mix):
        assert len(mix.tasks["dataset"].held_out("eval", 9)) == 2
        assert roll_out(worker, mix)[0].prompt[0]["content"].startswith(f"{prompt.get('prompt', '')} Ticket")


def test_a_reset_that_leaves_no_room_is_refused(tiny):
    class Wordy(Ledger):
        def reset(self, **row):
            return "x" * 5000

    with pytest.raises(UserError, match="do not fit"):
        play(tiny(), {"data": ROWS, "environment_factory": Wordy}, ["Done."])


def test_an_environment_without_data_makes_its_own_problems(tiny):
    first, second, other, _ = play(tiny(), {"environment_factory": Ledger}, ["Done."], problems=2)
    assert first.prompt == second.prompt != other.prompt
    assert first.prompt[0]["content"].startswith(" Ticket")


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (with_tools(lambda x: x), "cannot be described to the model"),
        (with_tools(Ledger), r"task\.environment_factory"),
        (with_tools("calculater"), "calculator, python, file.py:name"),
        (with_tools("nowhere.py:add"), "there is no file"),
        ({"environment": Ledger}, "no method `step`"),
        ({"environment_factory": object}, "no method `reset`"),
        ({"environment_factory": type("Mute", (), {"reset": lambda self: "Hi"})}, "Nothing can judge"),
        ({"environment": "game.py:Game", "data": ROWS}, "takes no data"),
    ],
)
def test_what_cannot_work_is_refused_at_once(tiny, task, message):
    with pytest.raises(UserError, match=message):
        play(tiny(), task, ["2"])


def test_tools_get_room_and_no_opened_answer_by_default(tiny):
    assert load_config(settings={"task.tools": ["calculator"]}).rollout.max_tokens == 256
    task = {"data": ROWS[1:2], "held_out": 0, "tools": "calculator"}
    turns = [call("calculator", expression="1 + 1"), "<answer>2</answer>"]
    assert play(tiny(), task, turns, prompt__style="answer")[0].score.reward == 1.2


@given(st.integers(-(10**30), 10**30), st.integers(1, 10**30), st.sampled_from(["+", "-", "*", "//", "%"]))
def test_the_calculator_is_exact(a, b, sign):
    assert Fraction(calculator(f"{a:,} {sign} {b}").split()[0]) == eval(f"{a} {sign} {b}")


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("0.1 + 0.2", "0.3"),
        ("2^10 =", "1024"),
        ("sqrt(16) ÷ 8", "0.5"),
        (7, "7"),
        ("sqrt(2 * 10**40)", "1.4142135623731e+20"),
        ("1001 * 1000", "1001000 (1,001,000)"),
    ],
)
def test_the_calculator_reads_what_models_write(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize("expression", ["9**9**9", "1/0", "__import__('os')", "'a' * 9", "(-8) ** 0.5", "", "1" * 2000])
def test_the_calculator_refuses_all_else(expression):
    with pytest.raises(ValueError):
        calculator(expression)
