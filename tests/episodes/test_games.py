"""Text environments: users' classes, the real TextArena and a real OpenEnv server."""

import random
import threading

import numpy as np
import pytest

from fastgrpo import RunError, UserError
from fastgrpo.config import load_config
from fastgrpo.problems.episodes.moves import Move
from fastgrpo.rollouts.metrics import trajectory_metrics
from tests.episodes.openenv_server import serving
from tests.episodes.plays import Echo, play, replies, roll_out, scripted


class Dice:
    """Draws from the global generator in every step, and never seeds it."""

    def reset(self, seed=None):
        self.turns = 0
        return f"You rolled {random.random()}.", {}

    def step(self, text):
        self.turns += 1
        if text == "crash":
            raise OSError("the table fell over")
        if text == "hang":
            threading.Event().wait()
        return f"{random.random()}", 0.25, self.turns == 3, False, {"success": True} if text == "win" else {}


def test_a_group_plays_one_puzzle_and_leaves_the_global_generator_alone(tiny):
    state = random.getstate()
    first, second, other, _ = play(tiny(), {"environment": Dice}, ["a"], problems=2)
    assert (first.prompt, replies(first)) == (second.prompt, replies(second))
    assert first.prompt != other.prompt and len(set(replies(first) + replies(other))) == 4
    assert random.getstate() == state


def test_an_environment_that_ignores_its_seed_is_reported(tiny, caplog):
    class Unseeded(Echo):
        def reset(self, seed=None):
            return super().reset(seed)[0] + str(random.Random().random()), {}

    play(tiny(), {"environment": Unseeded}, ["a"])
    assert caplog.text.count("a group plays different puzzles") == 1


def test_rewards_add_up_and_a_win_is_apart_from_them(tiny):
    won, lost = play(tiny(), {"environment": Dice}, [["win", "lose"]])
    assert [(each.score.reward, each.score.correct) for each in (won, lost)] == [(0.75, True), (0.75, False)]
    assert play(tiny(), {"environment": Dice, "success_reward": 0.75}, ["lose"])[0].score.correct
    cut_short = play(tiny(), {"environment": Dice}, ["win"], rollout__max_turns=2)[0]
    assert (cut_short.score.reward, cut_short.score.correct, cut_short.outcome.ending) == (0.5, False, "max_turns")


@pytest.mark.parametrize(
    ("rewards", "info", "threshold", "is_won"),
    [
        ([1, 1], {"is_success": False}, 1, False),
        ([1, 1], {"won": False}, 1, False),
        ([1, 1], {"won": 25}, 1, True),
        ([0, 0], {"success": True, "won": 3}, 1, True),
        ([1, 1], {"success": np.False_}, 1, False),
        ([1, 1], {"success": True, "is_success": 0}, 1, False),
        ([0, -1], {"is_success": np.float32(1)}, 1, True),
        ([0, 0], {"success": None, "is_success": np.array([True])}, 1, True),
        ([2, 2, -1], {}, 1, False),
        ([2, 2, 0], None, 1, False),
        ([-1, -1, 1], {"success": None}, 1, True),
        ([0.5, 0.5], {}, 1, True),
        ([2, 2, 0], {}, 4, True),
        ([2, 1, 0], {}, 4, False),
        ([3, 4, -1], {}, 5, False),
        ([-1] * 11, {}, -10, False),
        ([-1] * 9, {}, -10, True),
    ],
)
def test_the_game_says_who_won_and_what_it_paid_on_the_way_does_not(rewards, info, threshold, is_won):
    assert Move((None, rewards[-1], np.True_, 0, info)).wins(sum(rewards), threshold) is is_won


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (None, "should return"),
        (("Go.", 0, False, False, "won"), "the info 'won', not a dict"),
        (("Go.", 0, "False", False, {}), "'False' as terminated"),
        (("Go.", 0, False, np.zeros((2, 2)), {}), "as truncated"),
        (({"board": 1}, 0, False, False, {}), "not text"),
        (("Go.", np.ones(2), True, False, {}), "not a finite number"),
        (("Go.", 1, True, False, {"is_success": "no"}), "'no' as info"),
    ],
)
def test_an_odd_step_is_named_in_one_line(result, cause):
    with pytest.raises(RunError, match=cause) as raised:
        Move(result).wins(1, 1)
    assert "\n" not in str(raised.value)


def test_stalling_does_not_beat_losing(tiny):
    class Harsh(Echo):
        def step(self, text):
            return "Go on.", -float(text == "lose"), text == "lose", False, {}

    episodes = play(tiny(), {"environment": Harsh}, [["lose", "stall", "x" * 300], "stall"], samples=3)
    assert [(each.outcome.ending, each.score.reward) for each in episodes] == [
        ("finished", -1),
        ("max_turns", -1),
        ("cut_off", -1),
    ]


def test_a_board_in_the_infos_suffix_is_shown(tiny):
    class Board(Echo):
        def reset(self, seed=None):
            return super().reset(seed)[0], {"suffix": "[ ][ ]"}

        def step(self, text):
            return *super().step(text)[:4], {"suffix": "[x][ ]"}

    episode, _ = play(tiny(), {"environment": Board}, ["a"])
    assert episode.prompt[0]["content"].endswith(".\n[ ][ ]") and replies(episode)[0] == "1 letters.\n[x][ ]"


def test_another_task_replaces_all_of_a_games_keys():
    arena = load_config("cpu-game", "textarena:FrozenLake-v0").task
    assert (arena.title, arena.params, arena.solution_writer) == ("FrozenLake-v0", {}, None)
    assert load_config({"task": {"environment": Echo, "max_concurrent": 2}}, "gcd").task == load_config(task="gcd").task
    assert load_config({"task": {"environment_factory": Echo}}, "gcd").task.environment_factory is None
    assert load_config({"task": "calculator"}, "python_functions").task.extract is None
    renamed = load_config(task="guess_number", settings={"task.name": "mine"}).task
    assert (renamed.title, renamed.params["highest"], bool(renamed.environment)) == ("mine", 15, True)


def test_held_out_seeds_are_never_trained_on(tiny):
    def seeds(run_seed):
        with scripted(tiny(), {"environment": Echo}, [], train__seed=run_seed) as (_, mix):
            (task,) = mix.tasks.values()
            splits = [
                task.held_out("eval", 50),
                task.held_out("validation", 50),
                [mix.next_problem() for _ in range(50)],
            ]
        return [{problem.seed for problem in split} for split in splits]

    first, second = seeds(1), seeds(2)
    assert first[:2] == second[:2]
    assert len(set.union(*first, second[2])) == 200
    assert [{seed % 3 for seed in split} for split in first] == [{0}, {1}, {2}]


@pytest.mark.parametrize(("move", "cause"), [("crash", "raised OSError: the table"), ("hang", "did not return")])
def test_a_failing_environment_costs_the_model_nothing_and_a_dead_one_ends_the_run(tiny, caplog, move, cause):
    task = {"environment": Dice, "tool_seconds": 1 if move == "hang" else 60}
    failed, fine = play(tiny(), task, [[move, "a"], "a"])
    assert (failed.score.reward, trajectory_metrics(failed)["ended/environment"], fine.score.reward) == (
        None,
        True,
        0.75,
    )
    assert cause in failed.score.error and cause in caplog.text
    with pytest.raises(RunError, match=f"failed in 2 episodes in a row.*{cause}"):
        play(tiny(), task, [move], rollout__prompts_per_step=1, rollout__num_generations=2)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"reset": lambda self, seed: "text alone"}, r"should return \(text, info\)"),
        ({"reset": lambda self, seed: ("Go.", "ready")}, "a dict as info"),
        ({"step": lambda self, text: ("old style", 0, True, {})}, "terminated, truncated"),
        ({"step": lambda self, text: ("", float("nan"), True, False, {})}, "not a finite number"),
    ],
)
def test_a_broken_contract_is_named(tiny, methods, message):
    with pytest.raises((UserError, RunError), match=message):
        play(tiny(), {"environment": type("Broken", (Echo,), methods)}, ["a"])


def secret(seed):
    return random.Random(seed).randint(1, 20)


def test_textarena_shows_only_what_is_new_and_giving_up_near_the_answer_earns_nothing(tiny):
    state = random.getstate()
    with scripted(tiny(), "textarena:GuessTheNumber-v0", []) as (worker, mix):
        right = secret(mix.tasks["GuessTheNumber-v0"].example().seed)
        near = right - 1 or 2
        worker.sampler.turns += [f"[{near}]", [f"I say [{right}]", "no move"], "no move"]
        won, lost = roll_out(worker, mix)
    assert "Guess The Number" in won.prompt[0]["content"]
    assert replies(won) == [f"The target number is {'higher' if near < right else 'lower'}."]
    assert (won.score.reward, won.score.correct) == (1, True)
    assert (lost.score.reward, lost.score.correct) == (0, False)
    assert random.getstate() == state


@pytest.mark.parametrize("game", ["FrozenLake", "TowerOfHanoi", "Mastermind", "Minesweeper", "2048", "Blackjack"])
def test_textarenas_games_play(tiny, game):
    first, second = play(tiny(), f"textarena:{game}-v0", ["[up]"], model__max_seq_length=8000)
    assert first.outcome.turns > 1 and not first.outcome.error and first.ids == second.ids


@pytest.mark.parametrize(("game", "message"), [("GuesTheNumber-v0", "Did you mean"), ("TicTacToe-v0", "one player")])
def test_a_game_that_cannot_be_played_is_refused(tiny, game, message):
    with pytest.raises((UserError, RunError), match=message):
        play(tiny(), f"textarena:{game}", ["a"])


def test_openenv_plays_within_the_servers_sessions(tiny):
    with serving(sessions=2) as (url, _):
        turns = [["2", "two"], ["2", "5"]] * 2
        episodes = play(tiny(), {"environment": f"openenv:{url}", "max_concurrent": 2}, turns, problems=2)
    assert [(each.score.reward, each.score.correct) for each in episodes] == [(1, True), (0, False)] * 2
    assert [replies(each) for each in episodes[:2]] == [["Now 2."], ["That is not a valid action."]]
    assert episodes[0].prompt == episodes[1].prompt != episodes[2].prompt


def test_a_full_server_and_a_dead_one_are_reported(tiny, caplog):
    with serving(sessions=1) as (url, stop), scripted(tiny(), f"openenv:{url}", ["4"]) as (worker, mix):
        assert sorted(each.outcome.ending for each in roll_out(worker, mix)) == ["environment", "finished"]
        assert "max_concurrent_envs" in caplog.text
        stop()
        with pytest.raises(RunError, match="raised ConnectionError: Failed to connect"):
            roll_out(worker, mix)
    with pytest.raises(UserError, match="ConnectionError"):
        play(tiny(), f"openenv:{url}", ["4"])
